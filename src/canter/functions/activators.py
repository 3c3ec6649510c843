"""The built-in activators."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from canter import checks
from canter.formula.composed import polynomial, sine_ratio, sine_ratio_parts
from canter.formula.tracing import Formula, call, gate
from canter.functions import activator as base
from canter.functions.activator import Activator, BiasStart, activator
from canter.functions.special import PReLU, RReLU, Softmax
from canter.functions.traced import Traced
from canter.layers.base import Layer

Activation = Layer | str | Callable[..., Any]

_SECOND_NAMES = {"σ": "sigmoid", "hardσ": "hardsigmoid", "logσ": "logsigmoid", "silu": "swish"} | {
    f"{name}_activator": name for name in ("elu", "exp", "identity", "relu", "sigmoid")
}


class _Registry(dict[str, Any]):
    """Lists each elementwise activator once. Also answers to second names, and to softmax."""

    def __missing__(self, name: str) -> Any:
        return softmax if name == "softmax" else self[_SECOND_NAMES[name]]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in _SECOND_NAMES or name == "softmax"

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


ACTIVATORS = _Registry()


def _builtin(function: Callable[..., Any], start: BiasStart | None = None) -> Activator:
    made = Activator(Traced.of(function, ("x",), builtin=True), start)
    ACTIVATORS[made.name] = made
    return made


def _link(*start: Any) -> Callable[[Callable[..., Any]], Activator]:
    """A built-in activator whose bias starts from the targets: see `BiasStart`."""
    return lambda function: _builtin(function, BiasStart(*start))


def named(name: str, settings: dict[str, Any] | None = None) -> base.Activation:
    if name not in ACTIVATORS:
        raise ValueError(
            f"There is no activator {name!r}. These exist: {', '.join(ACTIVATORS)}, softmax."
        )
    found: Activator = ACTIVATORS[name]
    return found.with_settings(**settings) if settings else found


def as_activator(given: Any) -> Layer:
    """From an activator, its name, or a plain function."""
    if isinstance(given, str):
        given = named(given)
    for kind in (PReLU, RReLU):
        if given is kind or given is ACTIVATORS[kind.name]:
            return kind()  # each use has fields and a slope of its own
    if isinstance(given, Layer):
        return given
    if isinstance(given, type) or not callable(given):
        hint = " Give settings by name: leakyrelu(alpha=0.2)." * isinstance(given, np.floating)
        raise TypeError(
            f"An activation is an activator, its name or a function, not {given!r}.{hint}"
        )
    return activator(given)


def erf(x: Any) -> Any:
    """The error function, for formulas and for arrays."""
    return _erf(x)


_erf = Activator(Traced("erf", ("x",), lambda x: call("erf", x)))


@_link(lambda mean, rows: mean)
def identity(x: Formula) -> Any:
    """x"""
    return x


@_link(lambda mean, rows: np.log(mean + 1 / rows), 0, np.inf)
def exp(x: Formula) -> Any:
    """eˣ"""
    return np.exp(x)


@_link(lambda mean, rows: np.log((mean * rows + 1) / ((1 - mean) * rows + 1)), 0, 1)
def sigmoid(x: Formula) -> Any:
    """1 / (1 + e⁻ˣ)"""
    return call("sigmoid", x)


@_link(lambda mean, rows: (mean + 1 / rows) + np.log(-np.expm1(-(mean + 1 / rows))), 0, np.inf)
def softplus(x: Formula) -> Any:
    """log(1 + eˣ)"""
    return call("softplus", x)


@_builtin
def logsigmoid(x: Formula) -> Any:
    """log σ(x)"""
    return -softplus(-x)


@_builtin
def hardsigmoid(x: Formula, offset: float = 3) -> Any:
    """clip((x + offset) / 6, 0, 1)"""
    return np.clip((x + offset) * (1 / 6), 0, 1)


@_builtin
def hardtanh(x: Formula) -> Any:
    """clip(x, −1, 1)"""
    return np.clip(x, -1, 1)


@_builtin
def tanh(x: Formula) -> Any:
    """tanh x"""
    return np.tanh(x)


@_builtin
def relu(x: Formula) -> Any:
    """max(0, x). Nair and Hinton (2010)."""
    return np.maximum(x, 0)


@_builtin
def relu6(x: Formula) -> Any:
    """clip(x, 0, 6)"""
    return np.clip(x, 0, 6)


@_builtin
def leakyrelu(x: Formula, alpha: float = 0.01) -> Any:
    """x if x > 0, else αx"""
    return np.where(x <= 0, alpha * x, x)


@_builtin
def elu(x: Formula, alpha: float = 1) -> Any:
    """x if x > 0, else α(eˣ − 1). Clevert, Unterthiner and Hochreiter (2015)."""
    return np.where(x <= 0, alpha * np.expm1(x), x)


@_builtin
def selu(x: Formula) -> Any:
    """1.0507 · elu(x, 1.6733). Klambauer et al. (2017)."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@_builtin
def celu(x: Formula, alpha: float = 1) -> Any:
    """x if x > 0, else α(e^(x/α) − 1). Barron (2017)."""
    if isinstance(alpha, Real) and alpha == 0:
        raise ValueError("alpha must not be 0, as celu divides by it.")
    return np.where(x <= 0, alpha * np.expm1(x * (1 / alpha)), x)


@_builtin
def gelu(x: Formula, approximate: str = "sigmoid") -> Any:
    """x · σ(1.702x); with "none", x · Φ(x); or "tanh". Hendrycks and Gimpel (2016)."""
    openings = {
        "sigmoid": sigmoid(1.702 * x),
        "none": call("normal_cdf", x),
        "tanh": sigmoid(_gelu_cubic(x)),
    }
    if approximate not in list(openings):
        raise ValueError(f"approximate must be one of {list(openings)}, but is {approximate!r}.")
    return gate(x, openings[approximate])


def _gelu_cubic(x: Formula) -> Any:
    """√(8/π) (x + 0.044715 x³), around x² = 96, where float32's tail needs every digit of it."""
    linear, cubic = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)
    return x * (cubic * (x * x - 96) + (linear + 96 * cubic - 8)) + 8 * x


@_builtin
def swish(x: Formula, beta: float = 1) -> Any:
    """x · σ(βx). Ramachandran, Zoph and Le (2017)."""
    return gate(x, sigmoid(beta * x))


@_builtin
def softsign(x: Formula) -> Any:
    """x / (1 + |x|)"""
    rest = 1 / (1 + abs(x))  # far out, this form keeps the slope's digits
    return np.where(x > 1, 1 - rest, np.where(x < -1, rest - 1, x * rest))


_LOGCOSH_SERIES = [-929569 / 10216206000, 10922 / 42567525, -691 / 935550, 31 / 14175]
_LOGCOSH_SERIES += [-17 / 2520, 1 / 45, -1 / 12, 1 / 2]  # Taylor's, in x², from the highest power


@_builtin
def logcosh(x: Formula) -> Any:
    """log cosh x"""
    far = abs(x) + (softplus(-2 * abs(x)) - math.log(2))  # which cancels near 0
    return np.where(abs(x) < 0.25, x * x * polynomial(x * x, _LOGCOSH_SERIES), far)


@_builtin
def mish(x: Formula) -> Any:
    """x · tanh(softplus x). Misra (2019)."""
    grown = np.exp(np.minimum(x, 20))
    square = grown * (grown + 2)  # tanh(log(1 + e)) is a fraction in e
    return gate(x, square / (square + 2))


@_builtin
def tanhshrink(x: Formula) -> Any:
    """x − tanh x"""
    return x - np.tanh(x)


@_builtin
def one_minus_tanh(x: Formula) -> Any:
    """1 − tanh x"""
    return 2 * sigmoid(-2 * x)


@_builtin
def softshrink(x: Formula, lambd: float = 0.5) -> Any:
    """x − λ above λ, x + λ below −λ, else 0"""
    checks.number(lambd, "lambd", 0)
    return np.where(abs(x) <= lambd, 0, np.where(x > 0, x - lambd, x + lambd))


@_builtin
def trelu(x: Formula, theta: float = 1) -> Any:
    """x if x > θ, else 0"""
    return np.where(x <= theta, 0, x)


@_builtin
def lisht(x: Formula) -> Any:
    """x · tanh x. Roy et al. (2019)."""
    return gate(x, np.tanh(x))


@_builtin
def hardswish(x: Formula) -> Any:
    """x · hardsigmoid x. Howard et al. (2019)."""
    return gate(x, hardsigmoid(x))


@_builtin
def gaussian(x: Formula) -> Any:
    """e^(−x²)"""
    return np.exp(-(x * x))


@_builtin
def gcu(x: Formula) -> Any:
    """x · cos x. Noel et al. (2021)."""
    return x * np.cos(x)


@_builtin
def squ(x: Formula) -> Any:
    """x² + x"""
    return x * (x + 1)


@_builtin
def ncu(x: Formula) -> Any:
    """x − x³"""
    return x * (1 - x * x)


@_builtin
def ssu(x: Formula) -> Any:
    """π · s(x − π), with s(t) = sin t / t"""
    return np.where(abs(x) == math.inf, 0, math.pi * sine_ratio(-np.sin(x), x - math.pi))


@_builtin
def dsu(x: Formula) -> Any:
    """(π / 2)(s(x − π) − s(x + π)), with s(t) = sin t / t"""
    # The difference in closed form, which does not cancel far from 0.
    pi = np.where(x < 0, -math.pi, math.pi)  # the nearer of the two
    top, bottom = sine_ratio_parts(np.sin(x), pi - x)
    return np.where(abs(x) == math.inf, 0, math.pi**2 * top / (bottom * (pi + x)))


rrelu, prelu, softmax = RReLU, PReLU, Softmax()
ACTIVATORS.update(rrelu=rrelu(), prelu=prelu())
