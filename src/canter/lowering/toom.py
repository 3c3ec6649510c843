"""The matrices of minimal filtering, after Toom, Cook and Winograd (Lavin and Gray, 2016).

For a kernel g and inputs d, `outputs` results are `output @ ((kernel @ g) * (input @ d))`: one
multiplication for each point at which two polynomials are evaluated.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from canter.formula.expr import ZERO, Expr, apply, constant
from canter.memory import Array

POINTS = {
    1: (),
    4: (0, 1, -1),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}
"""By their number, counting infinity. Points near 1 in size keep rounding errors small."""


class Matrices(NamedTuple):
    input: Array
    kernel: Array
    output: Array


@cache
def matrices(outputs: int, taps: int) -> Matrices:
    points = np.array(POINTS[outputs + taps - 1], float)
    others = [np.delete(points, place) for place in range(len(points))]

    def powers(count: int) -> Array:
        return np.vstack([points[:, None] ** np.arange(count), np.eye(count)[-1]])

    def with_roots(roots: Array) -> Array:
        return np.pad(np.atleast_1d(np.poly(roots))[::-1], (0, len(points) - len(roots)))

    scales = np.array([*(np.prod(point - rest) for point, rest in zip(points, others)), 1])
    basis = np.array([with_roots(roots) for roots in (*others, points)])
    return Matrices(basis, powers(taps) / scales[:, None], powers(outputs).T)


def transformed(values: Array, by: Sequence[Array]) -> Array:
    """An array of expressions with one matrix applied along each axis."""
    for axis, matrix in enumerate(by):
        lines = np.moveaxis(values, axis, -1)
        result = np.empty((*lines.shape[:-1], len(matrix)), object)
        for place in np.ndindex(result.shape):
            result[place] = _combination(matrix[place[-1]], lines[place[:-1]])
        values = np.moveaxis(result, -1, axis)
    return values


def _combination(factors: Array, values: Array) -> Expr:
    """Rows for the points p and -p differ only in the sign of every other term.

    So the even terms and the odd ones are summed apart, and both rows share the two sums.
    """
    parts = []
    for start in (0, 1):
        terms = [(f, v) for f, v in zip(factors[start::2], values[start::2]) if abs(f) > 1e-12]
        if terms:
            scale = min((factor for factor, _ in terms), key=lambda factor: abs(abs(factor) - 1))
            parts.append((scale, _sum([(factor / scale, value) for factor, value in terms])))
    return _sum(parts)


def _sum(terms: list[tuple[float, Expr]]) -> Expr:
    """Starting with a term that needs no multiplication makes each other one a fused operation."""
    total = ZERO
    for factor, value in sorted(terms, key=lambda term: (term[0] != 1, term[0] < 0)):
        multiple = apply("mul", constant(abs(factor)), value)
        total = apply("add" if factor > 0 else "sub", total, multiple)
    return total
