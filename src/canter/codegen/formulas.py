"""Vector code for expressions."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from canter.codegen.instructions import add_pair_products, pack_pair
from canter.codegen.kernel import Kernel
from canter.codegen.values import INT32, DType, Value
from canter.formula.elementary import PRECISIONS, expand
from canter.formula.expr import Expr, walk


def maximum(a: Value, b: Value) -> Value:
    """NaN if either is."""
    return b.equals(b).select(a.at_least(b), b)


def _minimum(a: Value, b: Value) -> Value:
    return b.equals(b).select(a.at_most(b), b)


def _bits(x: Value) -> tuple[Value, int]:
    """The bits of `x` as integers, and how many of them hold the fraction."""
    size = x.dtype.itemsize
    return x.bits_as(np.dtype(f"i{size}")), PRECISIONS[8 * size].fraction_bits


def _power_of_two(shifted: Value) -> Value:
    bits, fraction = _bits(shifted)
    return (bits << fraction).bits_as(shifted.dtype)


def _exponent_bits(x: Value) -> Value:
    bits, fraction = _bits(x)
    return (bits - _bits(x.match(math.sqrt(0.5)))[0]) >> fraction


def _mantissa(x: Value) -> Value:
    bits, fraction = _bits(x)
    return (bits - (_exponent_bits(x) << fraction)).bits_as(x.dtype)


_EMITTERS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": Value.select,
    "max": maximum,
    "min": _minimum,
    "abs": lambda x: x.call("fabs"),
    "sqrt": lambda x: x.call("sqrt"),
    "power_of_two": _power_of_two,
    "exponent": lambda x: _exponent_bits(x).to(INT32).to(x.dtype),
    "mantissa": _mantissa,
    "pack_pair": pack_pair,
    "add_pair_products": add_pair_products,
}
_AGAINST_CONSTANT: dict[str, Callable[..., Value]] = {"max": Value.at_least, "min": Value.at_most}


class VectorFormulas:
    """Expressions that are prepared once, and then emitted at any number of places."""

    def __init__(self, roots: Sequence[Expr], dtype: DType) -> None:
        self.dtype = dtype
        self.roots = expand(tuple(roots), 8 * dtype.itemsize)
        self.steps = walk(*self.roots)

    def emit(
        self, k: Kernel, width: int, reads: Sequence[Callable[[Any], Value]]
    ) -> Iterator[list[Value]]:
        """Each root's values as soon as they are known: one for each way to read the leaves.

        The copies advance in step, so that the core always has independent work at hand.
        """
        values: dict[Expr, list[Value]] = {}
        steps = iter(self.steps)
        for root in self.roots:
            while root not in values:
                expr = next(steps)
                if expr.op == "leaf":
                    values[expr] = [read(expr.value) for read in reads]
                elif expr.op == "constant":
                    values[expr] = [k.constant(expr.value, self.dtype, width)] * len(reads)
                else:
                    bounded = expr.op in _AGAINST_CONSTANT and expr.args[1].op == "constant"
                    emitter = (_AGAINST_CONSTANT if bounded else _EMITTERS)[expr.op]
                    values[expr] = list(map(emitter, *(values[arg] for arg in expr.args)))
            yield values[root]
