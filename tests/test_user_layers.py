"""Layers that users write: they train, change and are saved as the built-in ones are."""

import itertools
import pickle
from dataclasses import field

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import canter as ct

X = np.random.default_rng(0).normal(size=(4, 3))
SEEDS = itertools.count()


class Scale(ct.Layer):
    features: int | None
    start: float = 2.0

    def build(self):
        self.gain = ct.Parameter((self.features,), self.start)

    def forward(self, x):
        return self.gain * x


class Handwritten(ct.Layer):
    """In PyTorch's manner, with draws that a second `__init__` would not repeat."""

    def __init__(self, width, squash=np.tanh, norm=ct.LayerNorm):
        super().__init__()
        random = np.random.default_rng(next(SEEDS))
        self.offsets, self._signs = random.normal(size=width), random.normal(size=width)
        self.parts = {"in": [ct.Standardize(), ct.Dense(None, width)], "norm": norm(width)}
        self.squash = squash

    def forward(self, x):
        for layer in self.parts["in"]:
            x = layer(x)
        return self.squash(self.parts["norm"](x) * self._signs + self.offsets)


class Block(ct.Residual):
    """Adds nothing, and so keeps its parent's way of taking layers."""


class Model(ct.Network):
    def __init__(self, width):
        super().__init__(ct.Dense(3, width, ct.tanh), ct.Dense(width, 3), dtype=np.float64)


class Mixture(ct.Layer):
    shares: dict = field(default_factory=lambda: {"a": 0.5, 2: [float("inf")]})
    shape: object = np.sin

    def build(self):
        self.expert = ct.Dense(3, 3)

    def forward(self, x):
        return self.shares["a"] * self.shape(self.expert(x))


def test_a_users_layer_has_a_repr_an_inferred_size_and_gradients():
    net = ct.Network(Scale(None, start=3))
    assert_allclose(net(X), 3 * X, rtol=1e-6)
    assert repr(net[0]) == "Scale(3, start=3)"
    assert_allclose(net.vjp(X, X)[1]["0.gain"], (X * X).sum(0), rtol=1e-6)
    net[0].gain = [1, 0, 0]
    assert_allclose(net[0](X), X * [1, 0, 0], rtol=1e-6)


def test_inner_layers_are_found_in_dicts_and_lists():
    keys = ct.Network(Handwritten(2)).parameters()
    assert list(keys) == ["0.parts.norm.weight", "0.parts.norm.bias"]


MAKERS = {
    "fields": lambda: ct.Network(Scale(None)),
    "handwritten": lambda: ct.Network(Handwritten(3, np.sin, norm=ct.BatchNorm)),
    "subclass of a container": lambda: ct.Network(Block(ct.Dense(3, 3), ct.relu)),
    "subclass of Network": lambda: Model(2),
    "containers and functions": lambda: ct.Network(Mixture()),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_users_layers_go_on_after_a_load_or_pickle(make, tmp_path):
    def train(net):
        net.fit(X, X, loss=ct.mse, epochs=1, progress=False)
        return net

    net = make()
    net.reseed(0)
    train(net)
    net.save(tmp_path / "model")
    copies = [ct.load(tmp_path / "model"), pickle.loads(pickle.dumps(net))]
    train(net)
    for copy in map(train, copies):
        assert type(copy) is type(net) and list(copy.parameters()) == list(net.parameters())
        for key, array in net.parameters().items():
            assert_array_equal(copy.parameters()[key], array)
        assert_array_equal(copy(X), net(X))


def test_changes_to_inner_layers_are_saved(tmp_path):
    net = ct.Network(Mixture())
    net[0].expert = ct.Dense(3, 1, ct.exp)
    net[0].expert.trainable = False
    net.save(tmp_path / "model")
    loaded = ct.load(tmp_path / "model")
    assert_array_equal(loaded(X), net(X))
    assert not loaded[0].expert.trainable and loaded[0].shares == net[0].shares


def namesake(module, factor):
    members = {"forward": lambda self, x: factor * x, "__module__": module}
    return type("Namesake", (ct.Layer,), members)


def test_classes_of_one_name_are_told_apart_by_their_module(tmp_path):
    ct.Network(namesake("first", 2)(), namesake("second", 3)()).save(tmp_path / "model")
    assert ct.load(tmp_path / "model")([1]) == 6


def test_a_class_must_be_defined_before_loading_and_may_have_moved(tmp_path, monkeypatch):
    ct.Network(namesake("notebook", 2)()).save(tmp_path / "model")
    monkeypatch.setattr("canter.files.classes.USER_LAYERS", known := {})
    with pytest.raises(ct.ModelFileError, match=r"'Namesake', which is not registered.*import"):
        ct.load(tmp_path / "model")
    known["package", "Namesake"] = namesake("package", 2)
    assert ct.load(tmp_path / "model")([1]) == 2


def test_a_function_that_is_no_formula_is_asked_for_after_a_load(tmp_path):
    net = ct.Network(Mixture(shape=lambda x: x.sum()))
    net.save(tmp_path / "model")
    loaded = ct.load(tmp_path / "model")
    with pytest.raises(ValueError, match="Mixture's shape was a Python function"):
        loaded(X)
    loaded[0].shape = net[0].shape
    assert_array_equal(loaded(X), net(X))


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    late = Scale(3)
    late.extra = ct.Parameter((1,))
    for layer, cause in [(late, "no layer has a place for.*0.extra"), (Mixture({1}), "shares")]:
        with pytest.raises((ct.ModelFileError, TypeError), match=cause):
            ct.Network(layer).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


class Hidden(ct.Layer):
    def build(self):
        self._inner = ct.Dense(3, 2)

    def forward(self, x):
        return self._inner(x)


class Forgetful(ct.Layer):
    def forward(self, x):
        return ct.Dense(3, 2)(x)


class Constant(ct.Layer):
    def forward(self, x):
        return 1.0


class Clashing(ct.Layer):
    bias: bool = True

    def build(self):
        self.bias = ct.Parameter((3,))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Hidden, "neither trained nor saved"),
        (Forgetful, "neither trained nor saved"),
        (Constant, "computed from its input"),
        (Clashing, "another name"),
    ],
)
def test_mistakes_that_would_pass_in_silence_are_refused(kind, cause):
    with pytest.raises(TypeError, match=cause):
        kind()(X)
