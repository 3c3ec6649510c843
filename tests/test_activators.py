"""Activators as users call them: alone, in layers, with settings, and for starting biases."""

import copy
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import canter as ct
from canter.runtime import compiler

X = np.linspace(-4, 4, 24).reshape(4, 6)
FLOATS = [np.float32, np.float64]
INF = np.inf


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "x", "value", "slope"),
    [
        ("tanh", 400, 1, 0),
        ("tanh", -400, -1, 0),
        ("sigmoid", -800, 0, 0),
        ("tanh", 2**-20, 9.5367431640596e-7, 1 - 2**-40),
        ("softplus", -30, 9.3576229688397e-14, 9.3576229688393e-14),
        ("sigmoid", -60, 8.7565107626965e-27, 8.7565107626965e-27),
        ("elu", 150, 150, 1),
        ("celu", 150, 150, 1),
        ("softplus", 120, 120, 1),
        ("mish", 100, 100, 1),
        ("elu", -30, -0.99999999999991, 9.3576229688402e-14),
        ("sigmoid", 25, 0.99999999998611, 1.3887943864578e-11),
        ("tanh", 12, 0.9999999999245, 1.5100538175976e-10),
        *[(name, INF, INF, 1) for name in ("gelu", "swish", "mish")],
        *[(name, -INF, 0, 0) for name in ("gelu", "swish", "mish")],
        ("logcosh", 200, 199.30685281944, 1),
        ("logcosh", 2**-14, 1.8626451480745e-9, 6.1035156174209e-5),
    ],
)
def test_values_that_other_libraries_got_wrong(name, x, value, slope, dtype):
    found = ct.activators[name].f(dtype(x)), ct.activators[name].grad(dtype(x))
    np.testing.assert_allclose(found, (value, slope), rtol=1e-5 if dtype is np.float32 else 1e-12)


@pytest.mark.parametrize(
    ("activator", "x", "slopes"),
    [
        (ct.relu, [0], [0]),
        (ct.relu6, [0, 6], [0, 0]),
        (ct.hardtanh, [-1, 1], [0, 0]),
        (ct.hardsigmoid, [-3, 3], [0, 0]),
        (ct.hardswish, [-3, 3], [0, 1]),
        (ct.leakyrelu(alpha=0.25), [0], [0.25]),
        (ct.elu(alpha=2), [0], [2]),
        (ct.softshrink, [-0.5, 0.5], [0, 0]),
        (ct.trelu, [1], [0]),
        (ct.prelu(), [0], [0.25]),
        (ct.softsign, [-1, 0, 1], [0.25, 1, 0.25]),
        (ct.softplus, [0], [0.5]),
        (ct.logcosh, [0], [0]),
        (ct.ssu, [0, np.pi], [1, 0]),
        (ct.dsu, [0], [1]),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_slopes_at_kinks_and_seams(activator, x, slopes, dtype):
    np.testing.assert_allclose(activator.grad(np.array(x, dtype)), slopes, rtol=1e-6)


@pytest.mark.parametrize("name", ct.activators)
def test_each_has_its_name_and_survives_pickle(name):
    activator = ct.activators[name]
    assert activator.name == getattr(ct, name).name == name
    for twin in (pickle.loads(pickle.dumps(activator)), copy.deepcopy(activator)):
        np.testing.assert_array_equal(twin(X), activator.f(X))


@pytest.mark.parametrize("name", ct.activators)
def test_each_trains_inside_a_layer_with_its_own_gradient(name):
    activator, weight = ct.activators[name], np.array([[0.5, -1.0], [2.0, 0.3]])
    x, y = X.reshape(12, 2) / 2, np.cos(X).reshape(12, 2)
    net = ct.Network(ct.Dense(2, 2, name, set_w=weight), dtype=np.float64)
    loss, gradients = net.gradients(x, y, loss=ct.mse)
    before = x @ weight.T
    error = activator(before) - y
    assert loss == pytest.approx(np.mean(error**2), rel=1e-12)
    wanted = (2 * error * activator.grad(before)).T @ x / error.size
    np.testing.assert_allclose(gradients["0.weight"], wanted, rtol=1e-10, atol=1e-14)


def test_second_names():
    pairs = {"σ": ct.sigmoid, "hardσ": ct.hardsigmoid, "logσ": ct.logsigmoid, "silu": ct.swish}
    pairs |= {f"{a.name}_activator": a for a in (ct.elu, ct.exp, ct.identity, ct.relu, ct.sigmoid)}
    for name, activator in (pairs | {"softmax": ct.softmax}).items():
        assert name in ct.activators
        assert getattr(ct, name) is ct.activators[name] is ct.activators.get(name) is activator
    with pytest.raises(ValueError, match=r"no activator 'rleu'\. These exist: identity"):
        ct.Dense(2, 2, "rleu")


@pytest.mark.parametrize(
    "x",
    [
        -2,
        -2.0,
        True,
        np.float32(-2),
        np.array(-2, np.float32),
        [],
        np.empty((3, 0), np.float32),
        [[-1, 2], [3, -4]],
        X.astype(np.float16),
        X.astype(">f4"),
        X.astype(np.int8),
        X.astype(np.uint8).clip(0, 9),
        X.astype(np.longdouble),
        X.astype(np.float32)[::-1, ::2],
        np.asfortranarray(X.reshape(2, 3, 4)),
        np.broadcast_to(X[0], (3, 6)),
        np.frombuffer(b"\0" + X.tobytes(), np.float64, offset=1),
    ],
    ids=lambda x: f"{type(x).__name__}-{np.asarray(x).dtype}-{np.shape(x)}",
)
def test_any_array_gives_its_shape_and_only_float32_stays(x):
    given = np.array(x)
    dtype = np.float32 if given.dtype.str[1:] == "f4" else np.float64
    trained = ct.prelu()
    trained.weight = [0.5]
    for activator in (ct.leakyrelu(alpha=0.5), ct.rrelu(0.25, 0.75), trained):
        value, slope = activator(x), activator.grad(x)
        assert (value.dtype, slope.dtype) == (dtype, dtype)
        assert value.shape == slope.shape == given.shape
        np.testing.assert_array_equal(slope, np.where(given > 0, 1, 0.5))
        np.testing.assert_array_equal(value, slope * given.astype(dtype))
    np.testing.assert_array_equal(x, given)


def test_results_are_new_arrays():
    first = ct.identity(X)
    ct.identity(-X)
    assert not np.shares_memory(first, X)
    np.testing.assert_array_equal(first, X)


@pytest.mark.parametrize("x", ["text", [1j], None, [[1], [1, 2]]], ids=repr)
def test_what_is_no_real_number_is_refused(x):
    with pytest.raises((TypeError, ValueError), match=r"text|complex|None|ragged"):
        ct.relu(x)


def test_a_large_array_on_threads(threads):
    x = np.linspace(-5, 5, 100_003)
    np.testing.assert_allclose(ct.tanh(x), np.tanh(x), rtol=1e-13)


def test_the_caller_keeps_its_subnormal_numbers():
    ct.exp(np.float32([-100] * 37))
    ct.mse(X, X)
    assert np.float32(2.0**-126) / np.float32(2) == 2.0**-127


def test_settings_by_place_by_name_or_ahead():
    wanted = np.where(X > 0, X, 2 * np.expm1(X))
    for found in (
        ct.elu(X, 2),
        ct.elu(x=X, alpha=np.float32(2)),
        ct.elu.f(X, alpha=np.array(2.0)),
        ct.elu(alpha=2)(X),
        ct.elu(alpha=5)(X, 2),
        ct.elu(X, 2, layout="WHCB", training=True),
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-13)
    assert ct.elu.grad(0, 2) == 2
    assert ct.elu(-INF) == -1
    assert ct.relu() is ct.relu
    assert repr(ct.gelu("tanh")) == "gelu(approximate='tanh')"
    assert repr(ct.Dense(3, 2, ct.leakyrelu(alpha=0.2))) == "Dense(3 => 2, leakyrelu(alpha=0.2))"


def test_a_setting_given_in_each_call_compiles_once():
    ct.elu(X, 1.25)
    before = compiler.compilations
    assert ct.elu(-INF, 1.25) == ct.elu(-INF, np.array(1.25)) == -1.25
    assert compiler.compilations == before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ct.relu(X, 2), "relu has no settings"),
        (lambda: ct.elu(beta=2), r"settings \['alpha'\], but got \['beta'\]"),
        (lambda: ct.elu(X, 1, alpha=2), r"settings \['alpha'\]"),
        (lambda: ct.elu(X, [1, 2]), "alpha must be a number"),
        (lambda: ct.elu(alpha=np.nan), "alpha must be a finite number"),
        (lambda: ct.celu(alpha=0), "alpha must not be 0"),
        (lambda: ct.softshrink(lambd=-1), "lambd"),
        (lambda: ct.gelu("erf"), "approximate must be one of"),
        (lambda: ct.rrelu(0.5, 0.1), "upper"),
        (lambda: ct.Dense(2, 2, 0.5), "An activation is"),
    ],
)
def test_bad_settings_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_rrelu_alone_draws_a_slope_for_each_element_only_in_training():
    activator, x = ct.rrelu(0.1, 0.3), np.full(2000, -2, np.float32)
    np.testing.assert_allclose(activator(x), -0.4, rtol=1e-6)
    for slopes in (activator.f(x, training=True) / -2, activator.grad(x, training=True)):
        assert slopes.dtype == np.float32
        assert 0.0999 < slopes.min() < 0.11 < 0.29 < slopes.max() < 0.3001
    found = activator([INF, -INF, np.nan, 3], training=True)
    np.testing.assert_array_equal(found, [INF, -INF, np.nan, 3])


def test_rrelu_in_a_network_uses_the_same_slope_forward_and_backward():
    net = ct.Network(ct.Dense(1, 500, ct.rrelu(0.1, 0.3), set_w=np.ones((500, 1))), seed=0)
    x, y = np.full((1, 1), -1.0), np.zeros((1, 500))
    np.testing.assert_allclose(net(x), -0.2, rtol=1e-6)
    assert np.ptp(net(x, training=True)) > 0.19
    loss = net.step(x, y, loss=ct.mse, optimizer=ct.Descent(250))
    squared_slopes = net[0].bias
    assert squared_slopes.mean() == pytest.approx(loss, rel=1e-5)
    assert 0.0099 < squared_slopes.min() < 0.012 < 0.085 < squared_slopes.max() < 0.0901


def test_assigning_prelus_alpha_sets_its_slope():
    prelu = ct.prelu(0.25)
    net = ct.Network(prelu)
    assert net([[-1.0]]) == -0.25
    prelu.alpha = 0.5
    assert prelu(-1.0) == net([[-1.0]]) == -0.5


def test_prelu_learns_its_slope_and_keeps_it_in_a_file(tmp_path):
    net, x = ct.Network(ct.prelu()), X.reshape(-1, 1)
    y = np.where(x > 0, x, 0.6 * x)
    net.fit(x, y, loss=ct.mse, optimizer=ct.Descent(0.1), epochs=40, progress=False)
    net.save(tmp_path / "model")
    for learned in (net[0], ct.load(tmp_path / "model")[0], copy.deepcopy(net)[0]):
        np.testing.assert_allclose(learned([-1, 2, INF]), [-0.6, 2, INF], rtol=1e-5)
        assert learned.grad(-1) == pytest.approx(0.6, rel=1e-5)
    assert ct.activators["prelu"](-1) == -0.25


@pytest.mark.parametrize("given", ["prelu", ct.prelu, "rrelu", ct.rrelu])
def test_each_use_of_a_name_or_a_builder_is_an_activator_of_its_own(given):
    assert ct.Dense(1, 1, given).activation is not ct.Dense(1, 1, given).activation


def test_a_slope_of_zero_gives_zero_at_minus_infinity():
    trained = ct.prelu()
    trained.weight = [0]
    for activator in (ct.leakyrelu(alpha=0), ct.prelu(0), ct.rrelu(0, 0), trained):
        assert activator(-INF) == 0


def test_softmax():
    wanted = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    np.testing.assert_allclose(ct.softmax(X + 1000), wanted, rtol=1e-11)
    np.testing.assert_allclose(ct.softmax.f(X[0]), wanted[0], rtol=1e-13)
    np.testing.assert_allclose(ct.softmax(X.T, layout="WHCB"), wanted.T, rtol=1e-13)
    np.testing.assert_allclose(ct.softmax.grad(X), wanted * (1 - wanted), rtol=1e-13)
    found = ct.softmax(np.float32([[-600, 0, 600], [-INF, 0, 0]]))
    np.testing.assert_array_equal(found, np.float32([[0, 0, 1], [0, 0.5, 0.5]]), strict=True)


def test_a_layer_can_feed_its_parameter_to_a_setting():
    class LearnedSwish(ct.Layer):
        def build(self):
            self.beta = ct.Parameter((1,), 2.0)

        def forward(self, x):
            return ct.swish(x, beta=self.beta)

    np.testing.assert_allclose(LearnedSwish()(X), ct.swish(X, 2), rtol=1e-5)


COUNTS = np.array([[0, 1, 0], [3, 1, 0], [1, 1, 0], [0, 1, 0]])


def logit(p):
    return np.log(p / (1 - p))


@pytest.mark.parametrize(
    ("activator", "y", "trials", "wanted"),
    [
        (ct.identity, COUNTS, 1, [1, 1, 0]),
        (ct.identity, [1, 2], 7, [1.5]),
        (ct.exp, COUNTS, 3, np.log([1.25, 1.25, 0.25])),
        (ct.exp, [[-1, 1], [5, 1]], 1, [0, np.log(1.5)]),
        (ct.softplus, COUNTS, 1, np.log(np.expm1([1.25, 1.25, 0.25]))),
        (ct.softplus, [1e6, 1e6], 1, [1e6 + 0.5]),
        (ct.sigmoid, COUNTS, 1, [0, np.log(5), -np.log(5)]),
        (ct.sigmoid, COUNTS, 4, logit(np.array([2, 2, 1]) / 6)),
        (ct.sigmoid, COUNTS, [1, 3, 2, 2], logit(np.array([2.5, 10 / 3, 1]) / 6)),
        (ct.sigmoid, COUNTS, [4, 1, 2], logit(np.array([2, 5, 1]) / 6)),
        (ct.sigmoid, [1, 1], [[2], [4]], logit(np.array([1.75 / 4]))),
        (ct.sigmoid, [True, True], 1, [np.log(3)]),
    ],
)
def test_bias_starts(activator, y, trials, wanted):
    found = activator.initialize_activator_biases(y, trials)
    np.testing.assert_allclose(found, np.array(wanted, float), rtol=1e-13, strict=True)


@pytest.mark.parametrize("name", [*ct.activators, "softmax"])
def test_bias_starts_are_finite_and_zero_without_a_link(name):
    y = [[0, 1, np.nan, INF, 1e308, 0.25], [0, 1, 0, 0, 1e308, 0.5]]
    found = ct.activators[name].initialize_activator_biases(y)
    assert found.shape == (6,)
    assert np.isfinite(found).all()
    assert found.any() == (name in ("identity", "exp", "sigmoid", "softplus"))


@pytest.mark.parametrize(("y", "trials"), [([], 1), (COUNTS, 0), (COUNTS, [1, 2])])
def test_bias_starts_refuse_what_has_no_answer(y, trials):
    with pytest.raises(ValueError, match=r"y is empty|trials"):
        ct.sigmoid.initialize_activator_biases(y, trials)


@pytest.mark.parametrize(
    ("ending", "loss", "link"),
    [
        (ct.identity, ct.mse, ct.identity),
        (ct.identity, ct.binary_cross_entropy, ct.sigmoid),
        (ct.sigmoid, ct.mse, ct.sigmoid),
        (ct.exp, ct.poisson, ct.exp),
        (ct.softplus, ct.poisson, ct.softplus),
        (ct.tanh, ct.mse, ct.tanh),
    ],
    ids=repr,
)
def test_fit_starts_the_last_bias_through_the_link(ending, loss, link):
    x, y = X[:, :2], COUNTS / 3
    net = ct.Network(ct.Dense(2, 3, ending))
    net.fit(x, y, loss=loss, optimizer=ct.Descent(0), epochs=1, progress=False)
    np.testing.assert_allclose(net[0].bias, link.initialize_activator_biases(y), rtol=1e-6)


def test_plot_draws_value_and_gradient():
    figure = ct.plot_activators(ct.elu, "relu", ct.rrelu(0.1, 0.3), np.sin)
    assert [panel.get_title() for panel in figure.axes] == ["elu", "relu", "rrelu(0.1, 0.3)", "sin"]
    value, slope = figure.axes[3].lines[:2]
    np.testing.assert_allclose(value.get_ydata(), np.sin(value.get_xdata()), atol=1e-14)
    np.testing.assert_allclose(slope.get_ydata(), np.cos(slope.get_xdata()), atol=1e-14)
    with pytest.raises(TypeError, match="softmax is no function of one number"):
        ct.plot_activators(ct.softmax)


def test_the_manual_shows_every_activator_as_it_is():
    from PIL import Image

    tool = runpy.run_path(str(Path(__file__).parents[1] / "tools/describe_activators.py"))
    advice = "Run tools/describe_activators.py."
    assert tool["table"]() in tool["PAGE"].read_text(encoding="utf-8"), advice
    with Image.open(tool["PICTURE"]) as picture:
        assert picture.info["Description"] == tool["table"](), advice
