"""Users' own formulas: what they can use, how they fail, and the elementary functions in them."""

import copy
import math
import pickle
from functools import partial

import numpy as np
import pytest
from scipy import special

import canter as ct
from canter.formula.primitives import PRIMITIVES
from canter.formula.tracing import call

X = np.linspace(-3, 3, 38)
INF = np.inf

FORMULAS = {
    "arithmetic": lambda x: (2 - x) * (x + 1) / (5 + x) - 3 / (4 - x) + -x + (+x) / 4,
    "comparisons": lambda x: 1 * (x > 0) + 2 * (x >= 1) + x * (x < -1) + (x <= 2) * x + (x == x),
    "logic": lambda x: np.where((x > -1) & (x < 1) | ~(x != x) & (x > 2), x * x, np.float32(2) * x),
    "clip": lambda x: np.clip(x, -1, 2) + np.clip(x, None, 1) + x.clip(min=0.5),
    "extremes": lambda x: np.maximum(x, 0.5) + np.minimum(1, x) + np.maximum(x, x * x),
    "abs, sign, sqrt": lambda x: np.sign(x) * np.sqrt(np.abs(x)) + abs(x),
    "whole powers": lambda x: x**3 + np.power(x, -2) + x**0 + np.square(x) + np.reciprocal(x),
    "other powers": lambda x: abs(x) ** 1.5 + 2**x + abs(x) ** x + (x * x) ** -0.5 + (x / 3) ** 71,
    "exp": lambda x: np.exp(x) + np.expm1(-x) + np.exp2(x),
    "log": lambda x: np.log(x + 4) + np.log1p(x * x) + np.log2(x + 5) + np.log10(x + 6),
    "hyperbolic": lambda x: np.tanh(x) + np.sinh(x) + np.cosh(x / 2) + np.logaddexp(x, 1 - x),
    "circular": lambda x: np.sin(x) + np.cos(2 * x) + np.tan(x / 3) + np.sinc(x),
    "inverses": lambda x: np.arctan(x) + np.arcsinh(2 * x) + np.arctanh(x / 4),
    "masks": lambda x: (x > 0).astype(float) * x.astype(float) + np.heaviside(x - 1, 0.5),
    "erf": lambda x: ct.erf(x) + special.erf(2 * x) + special.erfc(x / 2),
    "scipy": lambda x: special.expit(x) + special.ndtr(x),
    "activators": lambda x: ct.elu(x, 2) * ct.sigmoid(x) + ct.tanh.grad(x),
    "constant": lambda x: np.ones_like(x) + np.zeros_like(x),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_computes_what_numpy_does_and_its_derivative(name):
    formula, step = FORMULAS[name], 1e-6
    activator = ct.activator(formula)
    np.testing.assert_allclose(activator(X), formula(X), rtol=1e-12, atol=1e-14)
    slope = (formula(X + step) - formula(X - step)) / (2 * step)
    np.testing.assert_allclose(activator.grad(X), slope, rtol=1e-6, atol=1e-7)


ELEMENTARY = [name for name, each in PRIMITIVES.items() if each.arity == 1 and each.cost > 1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize("name", ELEMENTARY)
@np.errstate(all="ignore")
def test_elementary_functions(name, dtype, tolerance, instruction_set):
    spread, limits = np.random.default_rng(0).uniform, np.finfo(dtype)
    most = 4 if name in ("sin", "cos") else np.log10(limits.max) - 0.01
    sizes = [10 ** spread(np.log10(limits.tiny) + 1, most, 3000), spread(0, 10, 3000)]
    sizes += [spread(0, np.log(limits.max) + 1, 1000), [0, 1, INF, np.nan]]
    x = np.concatenate([*sizes, -np.concatenate(sizes)]).astype(dtype)
    wanted = PRIMITIVES[name].evaluate(x.astype(np.float64))
    found = ct.activator(partial(call, name))(x)
    if name == "normal_cdf":  # its tail feels the rounding of x²
        tolerance *= 5 if dtype is np.float32 else 50
    least = tolerance if name in ("sin", "cos") else 4 * limits.tiny
    np.testing.assert_allclose(found, wanted.astype(dtype), rtol=tolerance, atol=least)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(("function", "power"), [(np.arctan, -1), (np.arcsinh, -0.5)])
def test_inverse_functions_keep_their_digits(function, power, dtype, tolerance):
    sizes = np.concatenate([np.geomspace(1e-30, 1e15, 500), np.linspace(0, 2, 101), [INF, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    activator, exact = ct.activator(function), x.astype(np.float64)
    np.testing.assert_allclose(activator(x), function(exact), rtol=tolerance)
    np.testing.assert_allclose(activator.grad(x), (1 + exact * exact) ** power, rtol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tanh_never_passes_one_and_reaches_it(dtype, instruction_set):
    x = np.linspace(6, 24, 200_000, dtype=dtype)
    found = ct.activator(np.tanh)(np.stack([x, -x]))
    assert abs(found).max() == 1
    assert (found[:, x > (9 if dtype is np.float32 else 20)] == [[1], [-1]]).all()


@pytest.mark.parametrize("function", [np.sin, np.cos])
def test_sines_of_huge_numbers_stay_within_one(function):
    x = np.geomspace(1e4, 3e38, 5000)
    for dtype in (np.float32, np.float64):
        assert (abs(ct.activator(function)(x.astype(dtype))) <= 1).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@np.errstate(all="ignore")
def test_powers_follow_numpy_at_the_edges(dtype, tolerance):
    bases = [-INF, -2.5, -1, 0, 1e-9, 0.7, 1, 3, 1e9, INF, np.nan]
    exponents = [-1e30, -3, -0.3, 0, 1, 2, 3.7, 5, 2**23 + 1, 2**24 + 2, 1e30]
    base, exponent = (grid.ravel().astype(dtype) for grid in np.meshgrid(bases, exponents))
    found = ct.loss(lambda output, target: output**target)(base, exponent, reduction="none")
    np.testing.assert_allclose(found, base**exponent, rtol=tolerance, atol=np.finfo(dtype).tiny)


@pytest.mark.parametrize(
    ("formula", "x", "value", "slope"),
    [
        (lambda x: np.where(x > 0, x, np.exp(x) - 1), 1000, 1000, 1),
        (lambda x: np.where(x > 0, np.log(x), 0), -1, 0, 0),
        (lambda x: np.where(x > 0, np.sqrt(x), x), 0, 0, 1),
        (lambda x: np.sqrt(np.maximum(x, 0)), -1, 0, 0),
        (lambda x: abs(x) ** 1.5, 0, 0, 0),
        (lambda x: np.minimum(x, 2), 2, 2, 0),
        (lambda x: 1 / (1 + np.exp(-x)), -800, 0, 0),
        (lambda x: x / (1 + np.exp(-x)), -800, 0, 0),
        (lambda x: x * np.tanh(np.log(1 + np.exp(x))), 800, 800, 1),
        (lambda x: x * (x > 0), np.nan, np.nan, np.nan),
        (lambda x: np.maximum(0, x), np.nan, np.nan, np.nan),
    ],
)
def test_values_and_slopes_at_the_edges(formula, x, value, slope):
    activator = ct.activator(formula)
    np.testing.assert_array_equal([activator(x), activator.grad(x)], [value, slope])


def assigns(x):
    x[x < 0] = 0
    return x


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (lambda x: x if x > 0 else 0, r"np.where\(x > 0, a, b\)"),
        (lambda x: max(x, 0), r"np.maximum\(x, 0\)"),
        (lambda x: np.where(0 < x < 1, x, 0), r"\(x > 0\) & \(x < 1\)"),
        (lambda x: math.exp(x), r"np.exp\(x\)"),
        (lambda x: np.array(x), r"np.exp\(x\)"),
        (lambda x: np.floor(x), "cannot use floor.*can use: absolute"),
        (lambda x: x.astype(int), "cannot use astype"),
        (lambda x: x - np.mean(x), "cannot use mean. It acts on one number at a time"),
        (lambda x: x - x.max(), "methods of arrays"),
        (assigns, "indexing.*np.where"),
        (lambda x: x * np.ones(3), "cannot hold a ndarray"),
        (lambda x: None, "lack a `return`"),
        (lambda x: x + np.random.default_rng().normal(), "random numbers"),
        (lambda x: ct.rrelu()(x), "Use it as a layer"),
    ],
)
def test_what_cannot_be_traced_shows_the_working_form(formula, advice):
    with pytest.raises(ct.TraceError, match=advice):
        ct.activator(formula)


def test_a_plain_function_is_traced_where_it_is_given():
    with pytest.raises(ct.TraceError, match=r"np.exp\(x\)"):
        ct.Dense(2, 2, math.tanh)
    layer = ct.Dense(1, 1, lambda x: x * x, set_w=[[3]])
    assert layer([[2]]) == 36


@ct.activator
def snake(x, a=1.0):
    """Ziyin, Hartwig and Ueda (2020)."""
    return x + np.sin(a * x) ** 2 / a


def test_an_activator_of_ones_own_has_all_members():
    assert (snake.name, repr(snake(a=2))) == ("snake", "snake(a=2)")
    assert snake.__doc__.startswith("Ziyin")
    np.testing.assert_allclose(snake(X, 2), X + np.sin(2 * X) ** 2 / 2, rtol=1e-13)
    np.testing.assert_allclose(snake.grad(X, a=2), 1 + np.sin(4 * X), atol=1e-13)
    assert snake.initialize_activator_biases(X) == 0
    assert copy.deepcopy(snake)(1.0, a=2) == snake(1.0, a=2)


def test_it_trains_saves_and_pickles_without_its_function(tmp_path):
    x, y = X[:, None], np.sin(X)
    net = ct.Network(ct.Dense(1, 8, snake(a=2)), ct.Dense(8, 1), seed=0)
    history = net.fit(x, y, loss=ct.mse, optimizer=ct.Adam(0.03), epochs=200, progress=False)
    assert history["loss"][-1] < 0.02
    net.save(tmp_path / "model")
    for twin in (ct.load(tmp_path / "model"), pickle.loads(pickle.dumps(net))):
        assert repr(twin[0]) == "Dense(1 => 8, snake(a=2))"
        np.testing.assert_array_equal(twin(x), net(x))
        with pytest.raises(TypeError, match="since it was loaded"):
            twin[0].activation(a=3)


def test_the_same_formula_as_a_built_in_is_the_same_expression():
    assert ct.activator(lambda z: np.maximum(0, z)).key is ct.relu.key


def test_a_setting_may_be_a_list():
    series = ct.activator(lambda x, terms=(1,): sum(c * x**n for n, c in enumerate(terms)))
    assert series(2, terms=[1, 2, 3]) == series(2, np.array([1, 2, 3])) == 17


def test_a_formula_keeps_the_values_that_its_variables_had():
    scale = 2
    scaled = ct.activator(lambda x, shift=0: scale * x + shift)
    scale = 3
    assert scaled(1) == 2
    with pytest.raises(ct.TraceError, match=r"variable that changes\. Make that a setting"):
        scaled(1, shift=1)
