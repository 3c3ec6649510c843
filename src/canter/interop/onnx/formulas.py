"""ONNX nodes for formulas."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from canter.formula.elementary import PRECISIONS, Precision
from canter.formula.expr import Expr, rewrite, walk
from canter.formula.primitives import PRIMITIVES
from canter.formula.tracing import Formula, expression
from canter.interop.onnx.writer import Value, Writer

OPERATORS = {
    "lt": "Less",
    "le": "LessOrEqual",
    "eq": "Equal",
    **{op: op.capitalize() for op in ("add", "sub", "mul", "div", "neg", "abs", "max", "min")},
    **{op: op.capitalize() for op in ("and", "or", "not", "where")},
    **{op: op.capitalize() for op in ("sqrt", "pow", "exp", "log", "tanh", "sin", "cos", "erf")},
}


class _Spelling(Precision):
    """The primitives that ONNX lacks, in terms of its Exp and Log, with their digits kept."""

    def exp(self, x: Any) -> Any:
        return np.exp(x)

    def expm1(self, x: Any) -> Any:
        # Kahan's way: the rounding error of the exponential cancels against its own logarithm's.
        grown = np.exp(x)
        near = np.where(grown == 1, x, (grown - 1) * (x / np.log(grown)))
        return np.where(abs(x) < 1, near, grown - 1)

    def log1p(self, x: Any) -> Any:
        whole = 1 + x
        return np.where((whole == 1) | (x == math.inf), x, np.log(whole) * (x / (whole - 1)))

    def sigmoid(self, x: Any) -> Any:
        # ONNX Runtime's Sigmoid has no digits in its lower tail, which a formula may magnify.
        return 1 / (1 + np.exp(-x))

    def softplus(self, x: Any) -> Any:
        return np.maximum(x, 0) + self.log1p(np.exp(-abs(x)))


def _in_operators(formula: Expr, bits: int) -> Expr:
    spelling = _Spelling(**vars(PRECISIONS[bits]))

    def spell_out(expr: Expr, args: tuple[Expr, ...]) -> Expr | None:
        # ONNX Runtime has no Erf for float64.
        if not args or (expr.op in OPERATORS and (expr.op, bits) != ("erf", 64)):
            return None
        expansion: Callable[..., Any] = getattr(spelling, expr.op)
        return expression(expansion(*map(Formula, args)))

    return rewrite([formula], spell_out)[0]


def write_formula(w: Writer, formula: Expr, leaves: Mapping[Any, Value]) -> Value:
    """The formula's value. Whatever depends on known arrays alone is worked out here."""
    values: dict[Expr, Value] = {}
    steps = walk(_in_operators(formula, 8 * w.dtype.itemsize))
    for expr in steps:
        args = [values[arg] for arg in expr.args]
        if not args:
            values[expr] = leaves[expr.value] if expr.op == "leaf" else np.array(expr.value)
        elif any(isinstance(arg, str) for arg in args):
            values[expr] = w.add(OPERATORS[expr.op], *args)
        else:
            with np.errstate(all="ignore"):
                values[expr] = np.asarray(PRIMITIVES[expr.op].evaluate(*args))
    return values[steps[-1]]
