"""Symbolic derivatives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.formula.expr import ONE, ZERO, Expr, walk
from canter.formula.primitives import CONDITIONS
from canter.formula.tracing import Formula, call, expression, gate

Slope = Callable[[Any, Any], Any]


def _sigmoid_slope(x: Any) -> Any:
    return call("sigmoid", x) * call("sigmoid", -x)


# The slope of y = f(x), from x and y.
_SLOPES: dict[str, Slope] = {
    "neg": lambda x, y: -1,
    "abs": lambda x, y: np.where(x > 0, 1, np.where(x < 0, -1, 0)),
    "sqrt": lambda x, y: 0.5 / y,
    "exp": lambda x, y: y,
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "tanh": lambda x, y: 1 - y * y,
    "sigmoid": lambda x, y: y * (1 - y),
    "softplus": lambda x, y: call("sigmoid", x),
    "sin": lambda x, y: np.cos(x),
    "cos": lambda x, y: -np.sin(x),
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * np.exp(-x * x),
    "normal_cdf": lambda x, y: np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
}

# A slope taken from the rounded result is cheap, but loses its digits where the result saturates.
_PRECISE_SLOPES: dict[str, Slope] = _SLOPES | {
    "expm1": lambda x, y: np.exp(x),
    "tanh": lambda x, y: 4 * _sigmoid_slope(2 * x),
    "sigmoid": lambda x, y: _sigmoid_slope(x),
}


def derivative(root: Expr, variable: Expr, precise: bool = False) -> Expr:
    """d root / d variable. `precise` keeps the relative accuracy of slopes that are nearly 0."""
    slopes = _PRECISE_SLOPES if precise else _SLOPES
    found = {variable: ONE}
    for expr in walk(root):
        changes = [found.get(arg, ZERO) for arg in expr.args]
        if expr in found or expr.op in CONDITIONS or all(change is ZERO for change in changes):
            continue
        y, args, steps = Formula(expr), [*map(Formula, expr.args)], [*map(Formula, changes)]
        if expr.op in slopes:
            # A flat tail stays flat, however steep the inner function is.
            found[expr] = expression(gate(steps[0], slopes[expr.op](args[0], y)))
        else:
            found[expr] = expression(_chain(expr.op, y, args, steps))
    return found.get(root, ZERO)


def _chain(op: str, y: Formula, args: list[Formula], changes: list[Formula]) -> Any:
    (a, b), (da, db) = args[-2:], changes[-2:]
    match op:
        case "add" | "sub":
            return call(op, da, db)
        case "mul":
            return da * b + a * db
        case "gate":
            return gate(da, b) + gate(a, db)
        case "div":
            # 1 / (1 + e⁻ˣ) stays flat where its denominator overflows.
            return (da - gate(db, y)) / b
        case "pow":
            return da * b * a ** (b - 1) + db * gate(np.log(a), y)
        case "where":
            return np.where(args[0], da, db)
        case "max" | "min" if b.expr.op == "constant":
            # Asking the result spares the backward pass from keeping the argument.
            return np.where(y > b if op == "max" else y < b, da, 0)
        case "max" | "min":
            return np.where(a == b, (da + db) / 2, np.where(y == a, da, db))
    raise NotImplementedError(op)
