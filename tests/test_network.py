"""`Network`: its layers, its edge in each layout, its derivatives, and its compiled programs."""

import multiprocessing
import os
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import canter as ct
from canter.runtime import compiler

X = np.random.default_rng(0).normal(size=(5, 3))
Y = np.random.default_rng(1).normal(size=(5, 2))


def mlp(seed=0, **options):
    return ct.Network(ct.Dense(3, 4, ct.tanh), ct.Dense(4, 2), seed=seed, **options)


def by_hand(net, x):
    return np.tanh(x @ net[0].weight.T + net[0].bias) @ net[1].weight.T + net[1].bias


def close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def test_importing_canter_imports_no_extra():
    code = "import sys, canter; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "canter" in loaded
    assert {"sklearn", "onnx", "torch", "matplotlib", "mpi4py", "pandas"}.isdisjoint(loaded)


def test_every_public_name_exists():
    assert all(hasattr(ct, name) for name in ct.__all__)
    assert ct.NetWork is ct.Network


def test_the_estimators_are_imported_when_first_named(monkeypatch):
    module = pytest.importorskip("canter.sklearn")
    monkeypatch.delattr(ct, "sklearn")
    assert ct.sklearn is module and not hasattr(ct, "scikit")


# The layers


def test_freezing_a_slice_or_a_network_freezes_its_layers(tmp_path):
    net = ct.Network(ct.Dense(1, 2), ct.tanh, ct.Dense(2, 1), seed=0)

    def trained(net):
        before = {key: array.copy() for key, array in net.parameters().items()}
        net.step([1], [5], loss=ct.mse, optimizer=ct.Descent(0.01))
        return {key[0] for key, array in net.parameters().items() if (array != before[key]).any()}

    net[:2].trainable = False
    assert trained(net) == {"2"} and net.trainable and not net[:2].trainable
    ct.Network(net[:2], ct.Dense(2, 1)).save(tmp_path / "model")
    loaded = ct.load(tmp_path / "model")
    assert trained(loaded) == {"1"}
    loaded[0].trainable = True
    assert trained(loaded) == {"0", "1"}
    net.trainable = False
    net[0].trainable = True
    assert trained(net) == {"0"}


def test_indexing():
    layers = [ct.Dense(10, 5, ct.relu), ct.Dropout(0.5), ct.Dense(5, 1)]
    net = ct.Network(*layers)
    assert (len(net), list(net), net[0], net[-1]) == (3, layers, layers[0], layers[2])
    assert repr(net) == "Network(Dense(10 => 5, relu), Dropout(0.5), Dense(5 => 1))"
    with pytest.raises(IndexError, match="no layer 3: the network has 3"):
        net[3]


def test_a_slice_shares_its_layers_and_gives_hidden_outputs():
    net = mlp()
    head = net[:1]
    assert isinstance(head, ct.Network) and head[0] is net[0]
    before = head(X)
    net.step(X, Y, loss=ct.mse, optimizer=ct.Descent())
    assert not np.array_equal(head(X), before)
    close(head(X), np.tanh(X @ net[0].weight.T + net[0].bias))
    close(net[1:](head(X)), net(X))


def test_a_slice_keeps_the_type_and_the_layout():
    hidden = mlp(dtype=np.float64, layout="WHCB")[:1](X.T)
    assert (hidden.shape, hidden.dtype) == ((4, 5), np.float64)


def test_add_layer_keeps_trained_weights():
    net = mlp()
    net.step(X, Y, loss=ct.mse, optimizer=ct.Adam())
    before = net(X)
    net.add_layer(ct.relu, ct.Dense(2, 1, set_w=[[1, 1]]))
    close(net(X), np.maximum(before, 0).sum(1, keepdims=True))
    net.step(X, Y[:, 0])
    assert net[-1].weight[0, 0] != 1


def test_deleting_layers_keeps_the_others_and_training_goes_on():
    net = mlp().add_layer(ct.Dense(2, 2), ct.relu, ct.Dense(2, 2))
    net.step(X, Y, loss=ct.mse, optimizer=ct.Adam())
    kept, before = net[:2](X), net(X)
    with pytest.raises(IndexError, match="no layer 5: the network has 5"):
        del net[5]
    assert_array_equal(net(X), before)
    del net[-1], net[2:]
    assert_array_equal(net(X), kept)
    assert net.step(X, Y) == pytest.approx(ct.mse(kept, Y), rel=1e-5)
    assert not np.array_equal(net(X), kept)


def test_layers_added_one_by_one_start_as_if_given_at_once():
    net = ct.Network(seed=0)
    with pytest.raises(ValueError, match="no layers"):
        net(X)
    net.add_layer(ct.Dense(3, 4, ct.tanh))
    net.add_layer(ct.Dense(4, 2))
    assert_array_equal(net(X), mlp()(X))


@pytest.mark.parametrize("item", [3, None, ct.Flatten, "no such name"])
def test_what_is_no_layer_is_refused_and_changes_nothing(item):
    net = mlp()
    with pytest.raises((TypeError, ValueError), match=r"layer|activator"):
        net.add_layer(ct.relu, item)
    assert len(net) == 2


def test_a_network_cannot_contain_itself():
    net = mlp()
    with pytest.raises(ValueError, match="contain itself"):
        net.add_layer(ct.Residual(net))
    close(net(X), by_hand(net, X))


def test_activators_softmax_and_networks_stand_as_layers():
    inner = mlp()
    net = ct.Network(inner, "relu", lambda x: 2 * x, ct.softmax)
    grown = np.exp(2 * np.maximum(inner(X), 0))
    close(net(X), grown / grown.sum(1, keepdims=True))
    assert list(net.parameters()) == ["0.0.weight", "0.0.bias", "0.1.weight", "0.1.bias"]


@pytest.mark.parametrize(
    "options", [{"dtype": np.float16}, {"dtype": int}, {"layout": "NCHW"}, {"seed": -1}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ct.Network(**options)


def test_parameters_are_keyed_by_layer_index():
    net = ct.Network(ct.Dense(3, 4), ct.relu, ct.BatchNorm(4), ct.Dense(4, 2, set_b=None))
    shapes = [(key, array.shape) for key, array in net.parameters().items()]
    assert shapes == [
        ("0.weight", (4, 3)),
        ("0.bias", (4,)),
        ("2.weight", (4,)),
        ("2.bias", (4,)),
        ("3.weight", (2, 4)),
    ]


# Seeds


def test_the_seed_decides_the_weights_whenever_they_are_drawn():
    first, second = mlp(), mlp()
    np.random.seed(1)
    assert_array_equal(second[1].weight, first.parameters()["1.weight"])
    assert_array_equal(second[0].weight, first[0].weight)
    assert not np.array_equal(mlp(1)[0].weight, first[0].weight)
    assert not np.array_equal(mlp(None)[0].weight, mlp(None)[0].weight)
    with pytest.raises(AttributeError, match="seed is given when"):
        first.seed = 1


def test_layers_of_one_shape_start_differently():
    net = ct.Network(ct.Dense(3, 3), ct.Residual(ct.Dense(3, 3), ct.Dense(3, 3)), seed=0)
    assert len({a.tobytes() for k, a in net.parameters().items() if "weight" in k}) == 3


def test_both_float_types_start_from_the_same_numbers():
    assert_array_equal(mlp(dtype=np.float64)[0].weight.astype(np.float32), mlp()[0].weight)


# Calls


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_outputs_have_the_networks_type(dtype):
    net = mlp(dtype=dtype)
    assert net(X).dtype == net[0].weight.dtype == net[0](X).dtype == dtype
    close(net.predict(X), by_hand(net, X), 10 * np.finfo(dtype).eps)


def test_results_are_never_views_of_reused_memory():
    net = mlp()

    def results(x):
        change, pulled = net.vjp(x, Y)
        gradients = net.gradients(x, Y, loss=ct.mse)[1]
        return [net(x), net(x), net.jacobian(x), change, *pulled.values(), *gradients.values()]

    kept = results(X)
    copies = [array.copy() for array in kept]
    results(X + 1)
    for array, copy in zip(kept, copies):
        assert_array_equal(array, copy)


def test_many_rows_need_no_more_memory_than_their_outputs():
    net = ct.Network(ct.Dense(3, 256, ct.relu), ct.Dense(256, 1), seed=0)
    x = np.broadcast_to(X[0], (400_000, 3))
    net(x[:20_000])
    tracemalloc.start()
    outputs = net(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * outputs.nbytes
    close(outputs[[0, -1], 0], net(X[0]).repeat(2))


def test_a_flat_array_is_one_sample():
    net = mlp()
    close(net(X[1]), net(X)[1])
    close(net.jacobian(X[1]), net.jacobian(X)[1])
    close(net.vjp(X[1], Y[1])[0], net.vjp(X, Y)[0][1])
    loss = net.gradients(X[1], Y[1], loss=ct.mse)[0]
    assert loss == pytest.approx(((net(X[1]) - Y[1]) ** 2).mean())


@pytest.mark.parametrize("inputs", [1, None])
def test_with_one_input_a_flat_array_is_rows(inputs):
    net, x = ct.Network(ct.Dense(inputs, 1, set_w=[[2]])), np.array([1.0, 2.0, 4.0])
    assert net.evaluate(x, 2 * x, loss=ct.mse) == {"loss": 0}
    assert_array_equal(net(x), [[2], [4], [8]])
    assert_array_equal(net(3), [6])
    assert_array_equal(net.vjp(x, x)[0], 2 * x)
    assert_array_equal(net.jacobian(x), np.full((3, 1, 1), 2))


def test_the_first_layer_with_a_size_decides_what_a_flat_array_is():
    assert ct.Network(ct.Reshape(1, 4), ct.Conv((2,), 1, 2))(np.ones(4)).shape == (2, 3)
    later = ct.Network(ct.Dense(3, 4), ct.Dense(None, 3))
    assert later.gradients(X[0], X[1], loss=ct.mse)[1]["1.weight"].shape == (3, 4)


def test_training_switches_random_layers_on_and_changes_nothing():
    def make():
        return ct.Network(ct.BatchNorm(3), ct.Dropout(0.5), seed=0)

    net, twin = make(), make()
    plain, draws = net(X), [net(X, training=True) for _ in range(2)]
    assert not np.array_equal(*draws)
    close(draws[0], np.where(draws[0], 2 * plain, 0))
    assert_array_equal(twin(X, training=True), draws[0])
    assert_array_equal(net(X), plain)
    assert net.step(X, X, loss=ct.mse) == twin.step(X, X, loss=ct.mse)


def test_new_slices_do_not_repeat_their_random_draws():
    net = ct.Network(ct.Dropout(0.5), ct.relu, seed=0)
    assert not np.array_equal(net[:1](X, training=True), net[:1](X, training=True))


def test_step_returns_the_loss_before_its_update():
    net = mlp(dtype=np.float64)
    before = {key: array.copy() for key, array in net.parameters().items()}
    loss, gradients = net.gradients(X, Y, loss=ct.mse)
    assert loss == pytest.approx(((by_hand(net, X) - Y) ** 2).mean())
    assert net.step(X, Y, loss=ct.mse, optimizer=ct.Descent(0.5)) == pytest.approx(loss)
    for key, array in net.parameters().items():
        close(array, before[key] - 0.5 * gradients[key], 1e-12)


def test_gradients_have_random_layers_off_and_change_nothing():
    net = ct.Network(ct.BatchNorm(3), ct.Dropout(0.5))
    loss, gradients = net.gradients(X, 0 * X, loss=ct.mse)
    assert loss == pytest.approx(1, abs=1e-3)
    assert list(gradients) == list(net.parameters())
    assert not net[0].running_mean.any() and net.optimizer is None


def test_evaluate_gives_the_loss_and_each_metric():
    net = ct.Network(ct.Dense(2, 2, set_w=np.eye(2)))
    scores = net.evaluate([[0, 1], [1, 0]], [1, 1], loss="cross_entropy", metrics=["accuracy"])
    assert scores == pytest.approx({"loss": np.log(1 + np.e) - 0.5, "accuracy": 0.5})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_a_thread_draws_weights_in_a_step_can_train():
    drawing, forked, parent = threading.Event(), threading.Event(), os.getpid()

    def slowly(shape):
        if os.getpid() == parent:
            drawing.set()
            forked.wait()
        return np.ones(shape)

    net = ct.Network(ct.Dense(None, 2, set_w=slowly))
    thread = threading.Thread(target=net.step, args=(X, Y, ct.mse))
    child = multiprocessing.get_context("fork").Process(target=net.step, args=(X, Y, ct.mse))
    thread.start()
    drawing.wait()
    child.start()
    forked.set()
    thread.join()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


# Layouts

ARRANGE = {
    "BHWC": lambda array: np.moveaxis(array, 1, -1),
    "WHCB": np.transpose,
}


def convolution(layout):
    """The same function in each layout, with nothing alike in its two directions."""
    order = slice(None, None, -1 if layout == "WHCB" else 1)
    weight = np.random.default_rng(2).normal(size=(3, 2, 2, 3))
    conv = ct.Conv(
        (2, 3)[order],
        2,
        3,
        ct.tanh,
        stride=(1, 2)[order],
        padding=((0, 1), 2)[order],
        dilation=(2, 1)[order],
        set_w=weight.swapaxes(2, 3) if layout == "WHCB" else weight,
    )
    pool = ct.MeanPool((1, 2)[order], stride=(2, 1)[order])
    return ct.Network(conv, pool, dtype=np.float64, layout=layout)


@pytest.fixture(scope="module")
def images():
    random = np.random.default_rng(3)
    return convolution("BCHW"), random.normal(size=(6, 2, 5, 7)), random.normal(size=(6, 3, 2, 4))


@pytest.mark.parametrize("layout", ARRANGE)
def test_layouts_apply_to_inputs_targets_and_outputs(images, layout):
    (plain, x, y), net, arrange = images, convolution(layout), ARRANGE[layout]
    close(net(arrange(x)), arrange(plain(x)), 1e-12)
    close(plain(arrange(x), layout=layout), arrange(plain(x)), 1e-12)
    loss, gradients = net.gradients(arrange(x), arrange(y), loss=ct.mse)
    assert loss == pytest.approx(((plain(x) - y) ** 2).mean())
    expected = plain.gradients(x, y, loss=ct.mse)[1]["0.weight"]
    close(gradients["0.weight"], expected.swapaxes(2, 3) if layout == "WHCB" else expected, 1e-12)
    assert net[0].weight.shape == (3, 2, *net[0].kernel)


@pytest.mark.parametrize("layout", ARRANGE)
def test_layouts_apply_to_derivatives(images, layout):
    (plain, x, y), net, arrange = images, convolution(layout), ARRANGE[layout]
    change = net.vjp(arrange(x), arrange(y))[0]
    close(change, arrange(plain.vjp(x, y)[0]), 1e-12)
    pulled = "bijk,bijklmn->blmn" if layout == "BHWC" else "ijkb,ijklmnb->lmnb"
    close(np.einsum(pulled, arrange(y), net.jacobian(arrange(x))), change, 1e-12)


@pytest.mark.parametrize("layout", ARRANGE)
def test_layouts_apply_to_a_label_for_each_pixel(images, layout):
    plain, x, y = images
    labels, outputs = y.argmax(1), plain(x)
    chosen = np.take_along_axis(outputs, labels[:, None], 1)[:, 0]
    given = labels.T if layout == "WHCB" else labels
    scores = convolution(layout).evaluate(ARRANGE[layout](x), given, loss=ct.cross_entropy)
    assert scores["loss"] == pytest.approx((np.log(np.exp(outputs).sum(1)) - chosen).mean())


@pytest.mark.parametrize("layout", ARRANGE)
def test_layouts_apply_to_the_image_that_one_sample_gives(layout):
    net, x = ct.Network(ct.Reshape(2, 3, 4), layout=layout), np.arange(24)
    image = ARRANGE[layout](x.reshape(1, 2, 3, 4)).squeeze()
    assert_array_equal(net(x), image)
    assert_array_equal(net.vjp(x, image)[0], x)


def test_dense_layers_take_features_by_batch_under_whcb():
    net, plain = mlp(layout="WHCB"), mlp()
    close(net(X.T), plain(X).T)
    close(net(X[0]), plain(X[0]))
    close(net.jacobian(X[0]), plain.jacobian(X[0]))
    for network, x, y in ((net, X.T, Y.T), (plain, X, Y)):
        network.fit(x, y, loss=ct.mse, epochs=2, batch_size=2, progress=False)
    close(net[0].weight, plain[0].weight)
    with pytest.raises(ValueError, match="last axis"):
        net.step(X.T, Y)


# Derivatives


def test_vjp_and_jacobian_agree_with_finite_differences():
    net, step = mlp(dtype=np.float64), 1e-6
    slopes = [(by_hand(net, X + d) - by_hand(net, X - d)) / (2 * step) for d in step * np.eye(3)]
    close(net.jacobian(X), np.stack(slopes, axis=-1), 1e-8)
    change, gradients = net.vjp(X, Y)
    close(change, np.einsum("bo,ibo->bi", Y, slopes), 1e-8)
    assert list(gradients) == list(net.parameters())
    for key, array in net.parameters().items():
        before = (by_hand(net, X) * Y).sum()
        array.flat[1] += step
        close(gradients[key].flat[1], ((by_hand(net, X) * Y).sum() - before) / step)


def test_derivatives_follow_the_call_through_standardize_and_batch_norm():
    net = ct.Network(ct.Standardize(1, [1, 2, 4]), ct.BatchNorm(3, eps=0), ct.Dropout(0.5))
    net[1].running_var = [4, 4, 4]
    close(net.jacobian(X), np.tile(np.diag([1 / 2, 1 / 4, 1 / 8]), (5, 1, 1)))


def test_indices_have_no_gradient():
    change, gradients = ct.Network(ct.Embedding(3, 1)).vjp([0, 2, 2], [[1], [2], [3]])
    assert_array_equal(change, [0, 0, 0])
    assert_array_equal(gradients["0.weight"], [[1], [0], [5]])


def test_a_cotangent_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"cotangent.*\(3,\).*\(2,\)"):
        mlp().vjp(X, X)


# No stale programs

CHANGES = {
    "assigned": lambda net: setattr(net[0], "weight", np.ones((4, 3))),
    "in place": lambda net: net[1].weight.fill(2),
    "through parameters": lambda net: net.parameters()["0.bias"].fill(1),
    "layer": lambda net: net.__setitem__(1, ct.Dense(4, 7)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls_takes_effect(change):
    net = mlp()
    net(X), net(X)
    change(net)
    close(net(X), by_hand(net, X))


def test_a_changed_setting_takes_effect_in_every_network_that_has_the_layer():
    layer = ct.Dense(3, 3, set_w=np.eye(3))
    nets = [ct.Network(ct.Network(layer)), ct.Network(layer)[:1], layer]
    for net in nets:
        close(net(X), X)
    layer.activation = "relu"
    for net in nets:
        close(net(X), np.maximum(X, 0))


def test_lr_and_trainable_take_effect_between_steps():
    net, optimizer = mlp(), ct.Descent()

    def moved():
        before = [layer.weight.copy() for layer in net]
        net.step(X, Y, loss=ct.mse, optimizer=optimizer)
        return [not np.array_equal(layer.weight, old) for layer, old in zip(net, before)]

    assert moved() == moved() == [True, True]
    net[0].trainable = False
    assert moved() == [False, True]
    net[0].trainable = True
    assert moved() == [True, True]
    optimizer.lr = 0
    assert moved() == [False, False]


def test_new_weights_and_other_networks_compile_nothing():
    net = mlp()
    net(X)
    program, count = net.programs(), compiler.compilations
    net[0].weight = np.ones((4, 3))
    mlp(1)(X)
    close(net(X), by_hand(net, X))
    assert (net.programs(), compiler.compilations) == (program, count)


# Summaries


def test_summary():
    net = ct.Network(ct.Conv((3, 3), 1, 8, ct.relu), ct.Flatten(), ct.Dense(None, 10))
    net[0].trainable = False
    assert "80 + ?" in net.summary()
    assert repr(net.summary((1, 28, 28))).splitlines() == [
        "   Layer                       Output shape         Parameters",
        "--------------------------------------------------------------",
        "0  Conv((3, 3), 1 => 8, relu)  (batch, 8, 26, 26)  80 (frozen)",
        "1  Flatten()                   (batch, 5408)                 0",
        "2  Dense(5408 => 10)           (batch, 10)              54,090",
        "--------------------------------------------------------------",
        "   Total                                                54,170",
        "   Trainable                                            54,090",
    ]


def test_summary_follows_the_layout():
    assert "(batch, 2, 4, 3)" in convolution("BHWC").summary((5, 7, 2))
    assert "(4, 2, 3, batch)" in convolution("WHCB").summary((7, 5, 2))


def test_summary_finds_the_shape_from_a_dense_layer_or_the_last_fit():
    assert "(batch, 2)" in mlp().summary()
    net = ct.Network(ct.Columns([0, 2]), ct.Dense(2, 2))
    assert "batch" not in net.summary()
    net.fit(X, Y, loss=ct.mse, epochs=1, progress=False)
    assert "(batch, 2)" in net.summary()
    with pytest.raises(ct.ShapeError, match="Layer 1, Dense"):
        ct.Network(ct.relu, ct.Dense(2, 2)).summary(3)


def test_the_html_summary_escapes_names():
    def hostile(x):
        return 2 * x

    hostile.__name__ = "<script>&"
    page = ct.Network(ct.Dense(3, 2, hostile)).summary()._repr_html_()
    assert page.startswith("<table>") and "Dense(3 =&gt; 2, &lt;script&gt;&amp;)" in page
    assert "<script>" not in page


def test_a_slice_of_layers_cannot_be_assigned():
    net = ct.Network(ct.Dense(2, 2), ct.relu)
    with pytest.raises(TypeError, match="one at a time"):
        net[1:] = [ct.tanh]
    assert net[1] is ct.relu
