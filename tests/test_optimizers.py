"""Optimizers against PyTorch and their formulas; their settings, their state, and users' rules."""

import copy
import pickle

import numpy as np
import pytest

import canter as ct
from canter.optimizers.base import OPTIMIZERS
from canter.runtime import compiler

RANDOM = np.random.default_rng(0)
X, Y, START = RANDOM.normal(size=(8, 3)), RANDOM.normal(size=(8, 2)), RANDOM.normal(size=(2, 3))


def network():
    return ct.Network(ct.Dense(3, 2, ct.tanh, set_w=START), dtype=np.float64)


def train(net, optimizer, steps=50):
    options = {"batch_size": None, "init_bias": False, "shuffle": False, "progress": False}
    net.fit(X, Y, loss=ct.mse, optimizer=optimizer, epochs=steps, **options)
    return flat(net.parameters())


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays.values()])


@ct.loss
def push(output, gradient):
    return output * gradient


def walk(optimizer, gradients, net=None):
    """The values of one weight that starts at 0 and is given these gradients."""
    if net is None:
        net = ct.Network(ct.Dense(1, 1, set_w=[[0]], set_b=None), dtype=np.float64)
    values = []
    for gradient in gradients:
        net.step([[1]], [gradient], loss=push, optimizer=optimizer)
        values.append(net[0].weight.item())
    return values


PYTORCH = {
    "Descent": ("SGD", {"lr": 0.1}),
    "Momentum": ("SGD", {"lr": 0.01, "momentum": 0.9}),
    "AdaGrad": ("Adagrad", {"lr": 0.01, "eps": 1e-8}),
    "Adam": ("Adam", {"lr": 0.01, "betas": (0.9, 0.99)}),
    "RMSProp": ("RMSprop", {}),
    "AdamW": ("AdamW", {}),
}
OPTIONS = [{}, {"weight_decay": 0.1, "clip_norm": 0.5}]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, options) for name in OPTIMIZERS for options in OPTIONS],
        *[("Momentum", options | {"nesterov": True}) for options in OPTIONS],
    ],
    ids=str,
)
def test_fifty_steps_agree_with_pytorch(name, options):
    torch = pytest.importorskip("torch")
    weight, bias = (torch.tensor(start, requires_grad=True) for start in (START, np.zeros(2)))
    kind, settings = PYTORCH[name][0], PYTORCH[name][1] | options
    norm = settings.pop("clip_norm", np.inf)
    theirs = getattr(torch.optim, kind)([weight, bias], **settings)
    for _ in range(50):
        theirs.zero_grad()
        ((torch.tanh(torch.tensor(X) @ weight.T + bias) - torch.tensor(Y)) ** 2).mean().backward()
        torch.nn.utils.clip_grad_norm_([weight, bias], norm)
        theirs.step()
    wanted = torch.cat([weight.ravel(), bias]).detach()
    np.testing.assert_allclose(train(network(), OPTIMIZERS[name](**options)), wanted, rtol=1e-10)


FIRST_STEPS = {
    "Descent": [-0.2, -0.1],
    "Momentum": [-0.02, -0.028],
    "AdaGrad": [-0.01, -0.01 + 0.01 / 5**0.5],
    "Adam": [-0.01, -0.01 - 0.01 * (0.08 / 0.19) / (0.0496 / 0.0199) ** 0.5],
    "RMSProp": [-0.1, -0.1 + 0.01 / 0.0496**0.5],
    "AdamW": [-0.001, -0.001 * (1 - 1e-5) - 0.00026633703297569],
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_two_steps_worked_out_by_hand(name):
    np.testing.assert_allclose(walk(getattr(ct, name)(), [2, -1]), FIRST_STEPS[name], rtol=1e-6)


def test_eps_is_added_outside_the_root():
    for optimizer in (ct.Adam(1, eps=1), ct.AdaGrad(1, eps=1), ct.RMSProp(1, 0, eps=1)):
        assert walk(optimizer, [3]) == [pytest.approx(-0.75)]


def test_momentum_keeps_the_rate_of_each_step_in_its_velocity():
    rates = [1, 0.1].__getitem__
    assert walk(ct.Momentum(rates, 0.5), [1, 1]) == pytest.approx([-1, -1.6])
    assert walk(ct.Momentum(rates, 0.5, nesterov=True), [1, 1]) == pytest.approx([-1.5, -1.9])


def test_a_starting_velocity():
    given = {"0.weight": np.array([[2.0]])}
    assert walk(ct.Momentum(1, 0.5, given), [0, 1]) == [1, 0.5]
    assert given["0.weight"] == 2


@pytest.mark.parametrize(
    ("velocity", "message"),
    [
        ({"0.weights": [[1]]}, r"keys \['0.weights'\], but lacks \['0.weight'\]"),
        ({"0.weight": [1, 2]}, "shape"),
        ({"0.weight": [[np.nan]]}, "NaN"),
        ([[1]], "dict of arrays"),
    ],
)
def test_a_velocity_that_does_not_fit_is_refused(velocity, message):
    with pytest.raises((TypeError, ValueError), match=message):
        walk(ct.Momentum(velocity=velocity), [1])


class Lion(ct.Optimizer):
    lr: float = 0.01
    betas: tuple[float, float] = (0.9, 0.99)

    def update(self, weight, gradient, mean):
        first, second = self.betas
        direction = np.sign(first * mean + (1 - first) * gradient)
        return weight - self.lr * direction, second * mean + (1 - second) * gradient


EVERY_KIND = pytest.mark.parametrize("kind", [*OPTIMIZERS.values(), Lion])


@EVERY_KIND
def test_changed_numbers_take_effect_and_compile_nothing(kind):
    net, optimizer = network(), kind(weight_decay=0, clip_norm=9)
    train(net, optimizer, 2)
    changes = {"lr": 0.02, "weight_decay": 3, "clip_norm": 0.01, "eps": 0.1, "alpha": 0.5}
    changes = [*changes.items(), ("betas", (0.1, 0.5)), ("lr", ct.schedules.cosine(0.1, 30))]
    twin = copy.deepcopy(net)
    for name, value in [*changes, ("lr", lambda step: 1 / step)]:
        if hasattr(optimizer, name):
            setattr(optimizer, name, value)
            before = compiler.compilations
            found = train(net, optimizer, 2)
            assert compiler.compilations == before
            setattr(twin.optimizer, name, value)
            twin = copy.deepcopy(twin)  # which has no programs that could be stale
            np.testing.assert_array_equal(found, train(twin, None, 2))


def test_switches_take_effect_too():
    net, optimizer = ct.Network(ct.Dense(1, 1, set_w=[[0]], set_b=None)), ct.Momentum(1, 0.5)
    assert walk(optimizer, [4], net) == [-4]
    optimizer.nesterov = np.True_
    assert walk(optimizer, [0], net) == [-5]
    optimizer.clip_norm, optimizer.alpha = 1, 0
    assert walk(optimizer, [100], net) == [pytest.approx(-6)]


@EVERY_KIND
def test_the_state_lives_in_the_optimizer_and_travels_with_the_network(kind, tmp_path):
    net = network()
    train(net, kind(weight_decay=0.1), 3)
    net.save(tmp_path / "model")
    twins = ct.load(tmp_path / "model"), pickle.loads(pickle.dumps(net)), net
    wanted = train(network(), kind(weight_decay=0.1), 6)
    for twin in twins:
        assert repr(twin.optimizer) == repr(net.optimizer)
        np.testing.assert_array_equal(train(twin, twin.optimizer, 3), wanted)


def test_a_new_optimizer_starts_afresh_and_one_can_serve_two_networks():
    net, shared = ct.Network(ct.Dense(1, 1, set_w=[[0]], set_b=None)), ct.Adam()
    walk(shared, [5, 1, -7], net)
    assert walk(shared, [2, -1]) == pytest.approx(FIRST_STEPS["Adam"])
    before = net[0].weight.item()
    assert walk(ct.Adam(), [2], net) == [pytest.approx(before - 0.01)]


def test_the_count_of_steps_may_be_set_back(tmp_path):
    fresh, used = (ct.Adam(ct.schedules.cosine(0.01, 3)) for _ in range(2))
    train(network(), used, 5)
    twin, net = network(), network()
    for each, optimizer in [(twin, fresh), (net, used)]:
        each.step(X, Y, ct.mse, optimizer)
        each[0].weight, each[0].bias, optimizer.steps = START, [0, 0], 0
    net.save(tmp_path / "model")
    wanted = train(twin, fresh, 3)
    assert not np.allclose(wanted, flat(network().parameters()), atol=0.005)
    for each in (net, ct.load(tmp_path / "model")):
        np.testing.assert_array_equal(train(each, each.optimizer, 3), wanted)
    with pytest.raises(ValueError, match="steps"):
        used.steps = -1


def test_a_lambda_as_rate_never_stops_a_copy(monkeypatch):
    net = network()
    train(net, ct.Adam(lambda step: 0.1 / (1 + step)), 2)
    assert copy.deepcopy(net).optimizer.lr is net.optimizer.lr
    monkeypatch.setattr("canter.optimizers.pickling._PICKLERS", ())
    twin = pickle.loads(pickle.dumps(net))
    with pytest.raises(ValueError, match="lr was a Python function"):
        train(twin, None, 1)
    twin.optimizer.lr = net.optimizer.lr
    np.testing.assert_array_equal(train(twin, None, 2), train(net, None, 2))


def test_a_lambda_as_rate_reaches_the_workers_of_dask_and_joblib():
    cloudpickle = pytest.importorskip("cloudpickle")
    assert pickle.loads(cloudpickle.dumps(ct.Adam(lambda step: step / 4))).lr(2) == 0.5


def test_repr_shows_the_settings_in_the_order_that_they_are_given():
    assert repr(ct.Adam()) == "Adam(lr=0.01, betas=(0.9, 0.99), eps=1e-08)"
    optimizer = ct.Momentum(1, velocity={}, nesterov=True, clip_norm=2)
    assert repr(optimizer) == "Momentum(lr=1.0, alpha=0.9, clip_norm=2.0, nesterov=True)"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1),
        ("lr", np.nan),
        ("lr", "0.1"),
        ("lr", ct.schedules.cosine),
        ("betas", 0.9),
        ("betas", (0.9, 1)),
        ("eps", -1),
        ("alpha", 1.5),
        ("nesterov", "yes"),
        ("weight_decay", -1),
        ("clip_norm", 0),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(name, value):
    for kind in (kind for kind in OPTIMIZERS.values() if hasattr(kind, name)):
        optimizer = kind()
        with pytest.raises((TypeError, ValueError), match=name):
            kind(**{name: value})
        with pytest.raises((TypeError, ValueError), match=name):
            setattr(optimizer, name, value)
        assert optimizer.settings() == kind().settings()


def test_a_misspelt_setting_is_refused():
    with pytest.raises(AttributeError, match=r"no 'learning_rate'.*'lr'"):
        ct.Adam().learning_rate = 0.1


def test_a_rule_of_ones_own_gets_decay_and_clipping():
    net, mean = network(), 0
    weights = flat(net.parameters())
    optimizer = Lion(weight_decay=0.3, clip_norm=0.2)
    for _ in range(20):
        gradient = flat(net.gradients(X, Y, loss=ct.mse)[1])
        gradient = gradient * min(1, 0.2 / (np.linalg.norm(gradient) + 1e-6)) + 0.3 * weights
        weights, mean = Lion().update(weights, gradient, mean)
        np.testing.assert_allclose(train(net, optimizer, 1), weights, rtol=1e-12, atol=1e-15)


def slow_down(self, weight, gradient):
    return weight - self.lr * gradient / self.steps**self.power


class Annotated(ct.Optimizer):
    lr: float
    power: float = 1
    update = slow_down


class Bare(ct.Optimizer):
    lr = 0.1
    power: float = 1
    update = slow_down


class Handwritten(ct.Optimizer):
    def __init__(self, rate, power=1):
        self.lr, self.power = rate, power

    update = slow_down


class Inherited(Handwritten):
    pass


class Extended(ct.Descent):
    def __init__(self, lr, power):
        super().__init__(lr)
        self.power = power

    update = slow_down


@pytest.mark.parametrize("kind", [Annotated, Bare, Handwritten, Inherited, Extended])
def test_settings_of_ones_own_rule_however_they_are_written(kind, tmp_path):
    net, optimizer = ct.Network(ct.Dense(1, 1, set_w=[[0]], set_b=None)), kind(4, 1)
    assert walk(optimizer, [1, 1], net) == [-4, -6]
    net.save(tmp_path / "model")
    for twin in (net, ct.load(tmp_path / "model")):
        twin.optimizer.lr, twin.optimizer.power = 9, 2
        assert walk(twin.optimizer, [1], twin) == [-7]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"lr": 1}, "must define update"),
        ({"update": lambda self, w, g: w - g}, "needs a setting `lr`"),
        ({"lr": 1, "update": lambda self, w, g, mean: w - g}, "must return: weight, mean"),
        ({"lr": 1, "update": lambda self, w, g: w - g if g > 0 else w}, "np.where"),
        ({"lr": 1, "update": lambda self, w, g: w - g / np.linalg.norm(g)}, "one number at a"),
        ({"lr": 1, "steps": 5}, "cannot have a setting 'steps'"),
    ],
)
def test_mistakes_in_a_rule_are_named(members, message):
    with pytest.raises((TypeError, NotImplementedError), match=message):
        walk(type("Mine", (ct.Optimizer,), members)(), [1])
