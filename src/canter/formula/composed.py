"""Functions that are spelled out in simpler ones, and so need no primitive of their own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Horner's rule, from the highest power down."""
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def sine_ratio(sine: Any, angle: Any) -> Any:
    """`sine / angle`, where `sine` is the sine of `angle`: smooth through 0."""
    top, bottom = sine_ratio_parts(sine, angle)
    return top / bottom


def sine_ratio_parts(sine: Any, angle: Any) -> tuple[Any, Any]:
    """Its numerator and denominator, for formulas that divide only once."""
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(6))]
    near = abs(angle) < 0.4
    return np.where(near, polynomial(angle * angle, series), sine), np.where(near, 1, angle)


def _arctan(x: Any) -> Any:
    """The angle is folded to within 45° and halved twice, so that a short series will do."""
    far = abs(x) > 1
    tangent = np.where(far, -1 / x, x)
    for _ in range(2):
        tangent = tangent / (1 + np.sqrt(1 + tangent * tangent))
    series = [4 * (-1) ** n / (2 * n + 1) for n in reversed(range(11))]
    fold = np.where(far, np.sign(x) * (math.pi / 2), 0)
    return fold + tangent * polynomial(tangent * tangent, series)


def _arcsinh(x: Any) -> Any:
    size = np.where(x < 0, -x, x)  # abs would give the slope 0 at 0
    near = np.log1p(size + size * size / (1 + np.sqrt(1 + size * size)))
    value = np.where(size > 1e8, np.log(size) + math.log(2), near)
    return np.where(x < 0, -value, value)


COMPOSED: dict[str, Callable[..., Any]] = {
    "isnan": lambda x: x != x,
    "positive": lambda x: x,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, np.where(x == 0, 0, math.nan))),
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, (np.sign(x) + 1) / 2),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "zeros_like": lambda x: x * 0,
    "ones_like": lambda x: x * 0 + 1,
    "exp2": lambda x: np.exp(x * math.log(2)),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "arcsinh": _arcsinh,
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arctan": _arctan,
    "sinc": lambda x: sine_ratio(np.sin(math.pi * x), math.pi * x),
}
