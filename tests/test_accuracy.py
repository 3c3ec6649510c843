"""Every activator's value and gradient against mpmath, from the smallest to the largest floats."""

import math
from functools import cache

import mpmath as mp
import numpy as np
import pytest

import canter as ct

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}
NEAR_SMALLEST = 4096
"""Results below this many times the smallest normal number may be flushed to 0."""
OSCILLATING = {"gcu", "ssu", "dsu"}


def clip(x, low, high):
    return min(max(x, low), high)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x)) if abs(x) < 1e4 else mp.mpf(x > 0)


def softplus(x):
    return mp.log1p(mp.exp(x)) if abs(x) < 1e4 else max(x, 0)


def tanh(x):
    return mp.tanh(clip(x, -1e4, 1e4))


def leak(x, alpha):
    return x if x > 0 else alpha * x


def elu(x, alpha=1):
    return x if x > 0 else alpha * mp.expm1(max(x, -1e4))


def gelu(x, approximate="sigmoid"):
    if approximate == "none":
        return x * mp.ncdf(clip(x, -100, 100))
    if approximate == "tanh":  # (1 + tanh u) / 2 is σ(2u)
        return x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))
    return x * sigmoid(mp.mpf("1.702") * x)


EXACT = {
    "identity": lambda x: x,
    "exp": lambda x: mp.exp(x) if x < 1e4 else x * mp.mpf(10) ** 999,
    "sigmoid": sigmoid,
    "logsigmoid": lambda x: -softplus(-x),
    "hardsigmoid": lambda x, offset=3: clip((x + offset) / 6, 0, 1),
    "hardtanh": lambda x: clip(x, -1, 1),
    "tanh": tanh,
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: clip(x, 0, 6),
    "leakyrelu": lambda x, alpha=0.01: leak(x, alpha),
    "elu": elu,
    "selu": lambda x: (
        mp.mpf("1.0507009873554804934193349852946")
        * elu(x, mp.mpf("1.6732632423543772848170429916717"))
    ),
    "celu": lambda x, alpha=1: x if x > 0 else elu(x / alpha, alpha),
    "gelu": gelu,
    "swish": lambda x, beta=1: x * sigmoid(beta * x),
    "softplus": softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "logcosh": lambda x: mp.log(mp.cosh(x)) if abs(x) < 1e4 else abs(x) - mp.log(2),
    "mish": lambda x: x * tanh(softplus(x)),
    "tanhshrink": lambda x: x - tanh(x),
    "one_minus_tanh": lambda x: 1 - tanh(x),
    "softshrink": lambda x, lambd=0.5: x - clip(x, -lambd, lambd),
    "trelu": lambda x, theta=1: x if x > theta else 0,
    "lisht": lambda x: x * tanh(x),
    "hardswish": lambda x: x * clip((x + 3) / 6, 0, 1),
    "gaussian": lambda x: mp.exp(-min(x * x, 1e4)),
    "gcu": lambda x: x * mp.cos(x),
    "squ": lambda x: x**2 + x,
    "ncu": lambda x: x - x**3,
    "ssu": lambda x: mp.pi * mp.sinc(x - mp.pi),
    "dsu": lambda x: mp.pi / 2 * (mp.sinc(x - mp.pi) - mp.sinc(x + mp.pi)),
    "rrelu": lambda x, lower=1 / 8, upper=1 / 3: leak(x, (lower + upper) / 2),
    "prelu": lambda x, alpha=0.25: leak(x, alpha),
}

OTHER_SETTINGS = {
    "hardsigmoid": [{"offset": 2.5}],
    "leakyrelu": [{"alpha": 0.3}],
    "elu": [{"alpha": 0.3}],
    "celu": [{"alpha": 0.3}],
    "gelu": [{"approximate": "none"}, {"approximate": "tanh"}],
    "swish": [{"beta": 0.3}, {"beta": -1.7}],
    "softshrink": [{"lambd": 0.3}],
    "trelu": [{"theta": -0.3}],
    "rrelu": [{"lower": 0.001, "upper": 0.1}],
    "prelu": [{"alpha": 0.1}],
}
VARIANTS = [
    pytest.param(name, tuple(settings.items()), id="-".join([name, *map(str, settings.values())]))
    for name in ct.activators
    for settings in [{}, *OTHER_SETTINGS.get(name, [])]
]


def sizes_of_terms(name, x, value, slope):
    """What errors are measured against: the result itself, unless it is a sum that can cancel."""
    size, wave = abs(x), np.pi / np.maximum(abs(abs(x) - np.pi), 1)
    if name in ("gelu", "swish", "mish", "hardswish"):
        return abs(value), abs(value / x) + abs(slope - value / x)
    return {
        "tanhshrink": (size, np.ones_like(x)),
        "softshrink": (size, abs(slope)),
        "squ": (size * size + size, 2 * size + 1),
        "ncu": (size**3 + size, 3 * size * size + 1),
        "gcu": (size, size + 1),
        "ssu": (np.minimum(size, wave), wave),
        "dsu": (np.minimum(size, wave), wave),
    }.get(name, (abs(value), abs(slope)))


def points():
    """All but the last group are float32 numbers, so that both types share the exact results."""
    spread = np.random.default_rng(0).uniform
    sizes = [10 ** spread(-37, 38, 24), 10 ** spread(-4, 4, 32), spread(0, 12, 48)]
    tails = [spread(8, 14, 24), spread(14, 90, 24), spread(300, 710, 8), [1.3e-38, 3.4e38]]
    wide = [*10 ** spread(-307, 308, 4), 2.3e-308, 1.79e308, 1e-160, 1e160]
    positive = np.concatenate([np.concatenate(sizes + tails).astype(np.float32), wide])
    return np.concatenate([positive, -positive])


@cache
def exact(name, settings):
    """The points, and the values and gradients there, rounded to float64."""
    rows = []
    for x in points():
        if name in OSCILLATING and abs(x) > 1e4:
            continue
        # Enough bits for a central difference, even where the function is all but flat.
        with mp.workprec(int(150 + 2 * abs(math.log2(abs(x))) + 8 * min(abs(x), 140))):
            at, step = mp.mpf(x), mp.ldexp(min(abs(x), 1), -40)
            low, high = (EXACT[name](at + shift, **dict(settings)) for shift in (-step, step))
            rows.append((x, float((low + high) / 2), float((high - low) / (2 * step))))
    return np.array(rows).T


def assert_within(found, wanted, allowed, x):
    wanted = np.where(abs(wanted) > np.finfo(found.dtype).max, wanted * np.inf, wanted)
    wrong = ~((found == wanted) | (np.isfinite(wanted) & (abs(found - wanted) <= allowed)))
    assert not wrong.any(), np.column_stack([x, found, wanted])[wrong][:5]


def test_each_activator_with_settings_is_tested_with_other_values():
    for name, activator in ct.activators.items():
        has_settings = activator.fields() or activator.traced.defaults
        assert bool(has_settings) == (name in OTHER_SETTINGS)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("name", "settings"), VARIANTS)
@np.errstate(all="ignore")
def test_alone_it_is_right_to_a_relative_error(name, settings, dtype):
    activator, table = ct.activators[name](**dict(settings)), exact(name, settings)
    x, value, slope = table[:, table[0].astype(dtype) == table[0]]
    least = NEAR_SMALLEST * np.finfo(dtype).tiny
    terms = sizes_of_terms(name, x, value, slope)
    for function, wanted, size in zip((activator.f, activator.grad), (value, slope), terms):
        found = function(x.astype(dtype))
        assert found.dtype == dtype
        assert_within(found, wanted, np.maximum(TOLERANCE[dtype] * size, least), x)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("name", "settings"), VARIANTS)
@np.errstate(all="ignore")
def test_in_a_network_it_is_right_to_an_absolute_error(name, settings, dtype):
    net, table = (
        ct.Network(ct.activators[name](**dict(settings)), dtype=dtype),
        exact(name, settings),
    )
    x, value, slope = table[:, table[0].astype(dtype) == table[0]]
    rows = x.astype(dtype)[:, None]
    found = net(rows), net.vjp(rows, np.ones_like(rows))[0]
    terms = sizes_of_terms(name, x, value, slope) if name in OSCILLATING else (value, slope)
    for result, wanted, size in zip(found, (value, slope), terms):
        assert_within(result[:, 0], wanted, TOLERANCE[dtype] * np.maximum(abs(size), 1), x)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_at_infinity_it_gives_its_limit(name, settings, dtype):
    activator, x = ct.activators[name](**dict(settings)), np.array([-np.inf, np.inf], dtype)
    with mp.workprec(2000):
        far = [mp.mpf(sign) * 10**400 for sign in (-1, 1)]
        values = [[EXACT[name](at + shift, **dict(settings)) for at in far] for shift in (0, 1)]
        limits = [[float(v) for v in values[0]], [float(b - a) for a, b in zip(*values)]]
    limits = np.full((2, 2), np.nan) if name == "gcu" else limits
    np.testing.assert_allclose([activator.f(x), activator.grad(x)], limits, rtol=1e-6)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_a_nan_shows_at_its_place_and_only_there(name, settings, dtype):
    activator, places = ct.activators[name](**dict(settings)), np.eye(37, dtype=bool)
    rows = np.where(places, np.nan, np.linspace(-4, 4, 37)).astype(dtype)
    for function in (activator.f, activator.grad):
        np.testing.assert_array_equal([np.isnan(function(row)) for row in rows], places)


def test_the_far_tail_of_gelu_by_tanh_at_every_float32(instruction_set):
    bits = np.float32([-9, -9.9]).view(np.uint32)
    x = np.arange(*bits, dtype=np.uint32).view(np.float32)
    wide = x.astype(np.float64)
    wanted = wide / (1 + np.exp(-math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)))
    found = ct.activator(lambda x: ct.gelu(x, "tanh"))(x)
    assert abs(found / wanted - 1).max() < 1e-5


@pytest.mark.parametrize("name", ct.activators)
def test_float32_keeps_its_promise_between_the_sampled_points(name):
    """Worst cases are rare, so this looks at many points, against the float64 checked above."""
    spread = np.random.default_rng(1).uniform
    ranges = [(-1, 1), (-14, 14), (-10.5, -9), (-100, 100), (-1e4, 1e4)]
    x = np.concatenate([spread(*ends, 40_000) for ends in ranges]).astype(np.float32)
    wide, least = x.astype(np.float64), NEAR_SMALLEST * np.finfo(np.float32).tiny
    for settings in [{}, *OTHER_SETTINGS.get(name, [])]:
        activator = ct.activators[name](**settings)
        wanted = activator.f(wide), activator.grad(wide)
        with np.errstate(all="ignore"):
            terms = sizes_of_terms(name, wide, *wanted)
            for function, result, size in zip((activator.f, activator.grad), wanted, terms):
                assert_within(function(x), result, np.maximum(1e-5 * size, least), x)
