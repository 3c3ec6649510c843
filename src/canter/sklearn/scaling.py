"""Which columns are badly scaled, and the shift and scale that mend them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from canter.layers.normalization import Standardize
from canter.memory import Array

_BLOCK_ELEMENTS, _LEAST_ROWS, _LONG_ROW = 1 << 15, 16, 32
_LARGE = 4.0001
"""Rounding must not decide for a column whose entries are all 4, as a count's often are."""
_NARROW = 0.5
"""Columns scaled to [0, 1] span more than this, even in a part of their rows."""
_FAR = 2.0
"""In standard deviations from 0."""
_TINY = 1e-3
"""Below the faintest pixel, 1/255."""
_FLOAT32_REACH = 1e3
"""With a shift of more scales than this, float32 would keep under four digits of what varies."""


class Statistics(NamedTuple):
    """Of each column, over the rows that have weight."""

    mean: Array
    std: Array
    span: Array
    filled: Array
    """The share of values that are not 0."""

    @classmethod
    def of(cls, table: Any, weights: Array | None) -> "Statistics":
        weights = np.ones(table.shape[0]) if weights is None else weights
        kind = _SparseColumns if sparse.issparse(table) else _DenseColumns
        columns = kind(table, weights / weights.sum())
        low, high = columns.ends()
        # Mapped to [-1, 1] first, timestamps keep their digits and no square overflows.
        middle, radius = low / 2 + high / 2, high / 2 - low / 2
        mean, square, filled = columns.means(middle, np.where(radius > 0, radius, 1))
        std = radius * np.sqrt(np.maximum(square - mean**2, 0))
        return cls(middle + radius * mean, std, high - low, filled)


class _DenseColumns:
    def __init__(self, table: Array, shares: Array) -> None:
        self.table, self.shares = table, shares

    def _blocks(self) -> Iterator[tuple[Array, Array]]:
        """The columns of some rows that have weight, and those rows' shares."""
        size = max(_BLOCK_ELEMENTS // self.table.shape[1], _LEAST_ROWS)
        for start in range(0, len(self.table), size):
            block, shares = self.table[start : start + size], self.shares[start : start + size]
            if not shares.all():
                block, shares = block[shares > 0], shares[shares > 0]
            if len(block):  # NumPy is slow where the axis that lies in one piece is short
                order: Any = "C" if block.shape[1] < _LONG_ROW else "F"
                yield np.asarray(block.T, np.float64, order), shares

    def ends(self) -> tuple[Array, Array]:
        low, high = np.full(self.table.shape[1], np.inf), np.full(self.table.shape[1], -np.inf)
        for block, _ in self._blocks():
            low, high = np.minimum(low, block.min(1)), np.maximum(high, block.max(1))
        return low, high

    def means(self, middle: Array, radius: Array) -> Array:
        """Of `(value - middle) / radius`, of its square, and of `value != 0`."""
        sums = np.zeros((3, len(middle)))
        for block, shares in self._blocks():
            values = block - middle[:, None]
            values /= radius[:, None]
            sums[0] += np.einsum("cr,r->c", values, shares)
            sums[1] += np.einsum("cr,r->c", np.square(values, values), shares)
            sums[2] += np.einsum("cr,r->c", np.not_equal(block, 0, values), shares)
        return sums


class _SparseColumns:
    """The same, from the entries alone."""

    def __init__(self, table: Any, shares: Array) -> None:
        if not (shares.all() and table.has_canonical_format):
            table, shares = table[shares > 0], shares[shares > 0]  # a copy
            table.sum_duplicates()
        self.values, self.count = np.asarray(table.data[: table.nnz], np.float64), table.shape[1]
        self.columns = table.indices[: table.nnz].astype(np.intp)
        self.shares = np.repeat(shares, np.diff(table.indptr))
        self.has_gaps = np.bincount(self.columns, minlength=self.count) < table.shape[0]

    def ends(self) -> tuple[Array, Array]:
        low, high = (np.where(self.has_gaps, 0, end) for end in (np.inf, -np.inf))
        np.minimum.at(low, self.columns, self.values)
        np.maximum.at(high, self.columns, self.values)
        return low, high

    def means(self, middle: Array, radius: Array) -> Array:
        def summed(values: Any) -> Array:
            return np.bincount(self.columns, values * self.shares, self.count)

        values = (self.values - middle[self.columns]) / radius[self.columns]
        gaps, zero = 1 - summed(1), np.where(self.has_gaps, -middle, 0) / radius
        mean, square = summed(values) + gaps * zero, summed(values**2) + gaps * zero**2
        return np.array([mean, square, summed(self.values != 0)])


@dataclass(frozen=True)
class Scaling:
    """The network sees `(value - shift) / scale`."""

    shift: Array
    scale: Array
    dtype: np.dtype[Any]
    """Of results in the user's units."""

    @classmethod
    def unless_idle(cls, shift: Array, scale: Array, dtype: np.dtype[Any]) -> "Scaling | None":
        if not shift.any() and (scale == 1).all():
            return None
        far = (abs(shift) / _FLOAT32_REACH > scale).any() or (abs(np.log10(scale)) > 30).any()
        return cls(shift, scale, np.dtype(np.float64) if far else dtype)

    def apply(self, values: Array) -> Array:
        scaled: Array = (values - self.shift) / self.scale
        return scaled

    def undo(self, values: Array) -> Array:
        restored: Array = values * self.scale + self.shift
        return restored.astype(self.dtype, copy=False)

    def layer(self) -> Standardize:
        return Standardize(self.shift, self.scale)

    def inverse_layer(self) -> Standardize:
        return Standardize(-self.shift / self.scale, 1 / self.scale)


def column_scaling(
    table: Any, weights: Array | None, dtype: np.dtype[Any], glimpse: bool
) -> Scaling | None:
    """The rule of docs/scikit-learn.md. A `glimpse` is too few rows to show a column's spread."""
    mean, std, span, filled = Statistics.of(table, weights)
    size = np.hypot(mean, std)
    varies = (std > 2 * np.finfo(table.dtype).eps * abs(mean)) & (not glimpse)
    # Rounding must not decide for a column that is exactly half zeros.
    mostly_zero = filled < 0.5 - 1e-9
    typical = size / np.sqrt(np.where(filled > 0, filled, 1))
    resized = mostly_zero & ((typical > _LARGE) | (varies & (typical < _TINY)))
    cramped = (span < _NARROW) | (abs(mean) > np.maximum(_FAR * std, 1))
    centred = ~mostly_zero & ((size > _LARGE) | (varies & cramped))
    scale = np.select([resized, centred & varies, centred], [typical, std, size], 1.0)
    return Scaling.unless_idle(np.where(centred, mean, 0.0), scale, dtype)


def count_scaling(
    counts: Array, weights: Array | None, dtype: np.dtype[Any], glimpse: bool
) -> Scaling | None:
    """Counts have to stay positive, so they are only divided by their mean."""
    mean = np.average(counts, axis=0, weights=weights)
    resized = (mean > _LARGE) | ((mean > 0) & (mean < 1 / _LARGE) & (not glimpse))
    return Scaling.unless_idle(np.zeros_like(mean), np.where(resized, mean, 1.0), dtype)
