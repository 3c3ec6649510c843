"""Which columns are badly scaled, and the shift and scale that mend them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from canter.layers.normalization import Standardize
from canter.memory import Array
from canter.sklearn.rows import blocks, dense

_LARGE = 4.0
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
        shares = weights / weights.sum()

        def columns(rows: slice) -> Array:
            """Reductions are quickest along the last axis."""
            block = dense(table[rows])
            block = block if shares[rows].all() else block[shares[rows] > 0]
            return np.array(block.T, np.float64, order="C")

        parts = [rows for rows in blocks(table) if shares[rows].any()]
        ends = np.array([(part.min(1), part.max(1)) for part in map(columns, parts)])
        low, high = ends[:, 0].min(0), ends[:, 1].max(0)
        # Mapped to [-1, 1] first, timestamps keep their digits and no square overflows.
        middle, radius = low / 2 + high / 2, high / 2 - low / 2
        sums = np.zeros((3, table.shape[1]))
        for rows in parts:
            values, share = columns(rows), shares[rows][shares[rows] > 0]
            sums[2] += np.einsum("cr,r->c", values != 0, share)
            values -= middle[:, None]
            values /= np.where(radius > 0, radius, 1)[:, None]
            sums[0] += np.einsum("cr,r->c", values, share)
            sums[1] += np.einsum("cr,cr,r->c", values, values, share)
        std = radius * np.sqrt(np.maximum(sums[1] - sums[0] ** 2, 0))
        return cls(middle + radius * sums[0], std, high - low, sums[2])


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
