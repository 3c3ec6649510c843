"""The operations that a traced formula consists of."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Primitive(NamedTuple):
    arity: int
    evaluate: Callable[..., Any]
    cost: int = 1
    """Roughly, the vector instructions that it takes."""


CONDITIONS = frozenset({"lt", "le", "eq", "and", "or", "not"})
"""The operations that give a truth value."""
CONDITIONS_TAKEN = {"where": 1, "not": 1, "and": 2, "or": 2}
"""How many of an operation's first arguments are truth values."""

_erfc = np.vectorize(math.erfc, otypes=[float])


def _power(base: Any, exponent: Any) -> Any:
    if np.ndim(exponent) and not np.ndim(base) and 0 < base < 1:
        # βᵗ for thousands of steps at once. np.power is slow at that, above all once it underflows.
        return np.exp(np.maximum(exponent * math.log(base), -700))
    return np.power(base, exponent)


PRIMITIVES = {
    "add": Primitive(2, np.add),
    "sub": Primitive(2, np.subtract),
    "mul": Primitive(2, np.multiply),
    "div": Primitive(2, np.divide, 6),
    "neg": Primitive(1, np.negative),
    "abs": Primitive(1, np.abs),
    "sqrt": Primitive(1, np.sqrt, 8),
    "max": Primitive(2, np.maximum),
    "min": Primitive(2, np.minimum),
    "lt": Primitive(2, np.less),
    "le": Primitive(2, np.less_equal),
    "eq": Primitive(2, np.equal),
    "and": Primitive(2, np.logical_and),
    "or": Primitive(2, np.logical_or),
    "not": Primitive(1, np.logical_not),
    "where": Primitive(3, np.where),
    "gate": Primitive(2, lambda a, b: np.where(b == 0, 0.0, a * b), 2),
    "pow": Primitive(2, _power, 50),
    "exp": Primitive(1, np.exp, 14),
    "expm1": Primitive(1, np.expm1, 15),
    "log": Primitive(1, np.log, 24),
    "log1p": Primitive(1, np.log1p, 26),
    "tanh": Primitive(1, np.tanh, 20),
    "sigmoid": Primitive(1, lambda x: 1 / (1 + np.exp(-x)), 22),
    "softplus": Primitive(1, lambda x: np.logaddexp(x, 0), 36),
    "sin": Primitive(1, np.sin, 20),
    "cos": Primitive(1, np.cos, 20),
    "erf": Primitive(1, np.vectorize(math.erf, otypes=[float]), 44),
    "normal_cdf": Primitive(1, lambda x: _erfc(-x / math.sqrt(2)) / 2, 36),
}
