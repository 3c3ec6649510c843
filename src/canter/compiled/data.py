"""Arrays with the batch first, as programs read them, and why a kernel has refused them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from canter.arrays import describe_cell
from canter.graph.trace import INPUT, TARGET, WEIGHT
from canter.lowering.feeds import Feed, Form
from canter.memory import Array
from canter.runtime.program import Program, form_of
from canter.sparse import SparseRows, Table

_BLOCK_ELEMENTS = 1 << 18
_NAMES = {INPUT: "x", TARGET: "y", WEIGHT: "sample_weight"}


class DataError(ValueError):
    """A value in the data cannot be used."""


@dataclass(frozen=True)
class Data:
    x: Table
    y: Array | None = None
    weights: Array | None = None
    subset: Array | None = None
    """The numbers of the rows to use, if not all."""
    columns: list[str] | None = None
    """The names of x's columns, for errors."""

    def __len__(self) -> int:
        return len(self.x if self.subset is None else self.subset)

    @property
    def slots(self) -> dict[int, Table]:
        arrays = {INPUT: self.x, TARGET: self.y, WEIGHT: self.weights}
        return {slot: array for slot, array in arrays.items() if array is not None}

    def forms(self) -> dict[int, Form]:
        return {slot: form_of(array) for slot, array in self.slots.items()}

    def key(self) -> tuple[Any, ...]:
        """Equal for data that the same program can read."""
        return tuple((slot, array.shape[1:], form_of(array)) for slot, array in self.slots.items())

    def arguments(self, output: Array | None = None) -> tuple[Array, ...]:
        """One array for each slot. `x` fills those that the program does not touch."""
        x = self.x.lines if isinstance(self.x, SparseRows) else self.x
        return tuple(x if array is None else array for array in (x, output, self.y, self.weights))

    def numbers(self, block: Any) -> Array:
        """Of the rows in one of the `blocks`."""
        return np.arange(*block.indices(len(self))) if isinstance(block, slice) else block

    def blocks(self, array: Table) -> Iterator[Any]:
        """Indices of the rows in use, so few at a time that a copy of those rows is small."""
        size = max(_BLOCK_ELEMENTS // max(array[:1].size, 1), 1)
        for start in range(0, len(self), size):
            rows = slice(start, start + size)
            yield rows if self.subset is None else self.subset[rows]


def blame(program: Program, data: Data, dtype: np.dtype[Any]) -> NoReturn:
    """Raise an error that names the first cell which the program's kernels refuse."""
    for feed in program.plan.lowered.feeds:
        array = data.slots[feed.source.slot]
        for rows in _suspects(data, feed, dtype).blocks(array) if feed.valid else ():
            block = array[rows]
            cells = block.reshape(len(block), -1)[:, feed.elements.ravel()]
            for row, place in np.argwhere(_refused(cells, feed, dtype))[:1]:
                within = np.unravel_index(feed.elements.flat[place], array.shape[1:])
                columns = data.columns if feed.source.slot == INPUT else None
                cell = describe_cell((data.numbers(rows)[row], *within), columns)
                raise DataError(
                    f"{_NAMES[feed.source.slot]} holds {cells[row, place]} at {cell}, "
                    f"but must hold {_wanted(feed, dtype)}."
                )
    raise DataError("The data changed while it was being read, or another process has bad data.")


def _suspects(data: Data, feed: Feed, dtype: np.dtype[Any]) -> Data:
    """The rows worth a look. Sparse ones may be far too long to look through them all."""
    array = data.slots[feed.source.slot]
    if not isinstance(array, SparseRows) or _refused(np.zeros(1), feed, dtype).any():
        return data
    rows, places, values = array.entries_in(feed.elements.ravel())
    scaling = tuple(each.ravel()[places] for each in feed.scaling)
    rows = np.unique(rows[_refused(values, replace(feed, scaling=scaling), dtype)])
    return replace(data, subset=rows if data.subset is None else np.intersect1d(rows, data.subset))


def _refused(cells: Array, feed: Feed, dtype: np.dtype[Any]) -> Array:
    assert feed.valid
    with np.errstate(all="ignore"):
        values = cells.astype(np.float64)
        if feed.scaling:
            values = (values - feed.scaling[0].ravel()) * feed.scaling[1].ravel()
        values = values if feed.whole else values.astype(dtype)
        good = np.isfinite(values) & (values >= feed.valid[0]) & (values <= feed.valid[1])
        refused: Array = ~(good & (values == np.round(values)) if feed.whole else good)
    return refused


def _wanted(feed: Feed, dtype: np.dtype[Any]) -> str:
    assert feed.valid
    low, high = feed.valid
    if feed.whole:
        return f"whole numbers from {low} to {high}"
    if np.isfinite(high):
        return f"numbers from {low} to {high}"
    least = f"of at least {low} " if np.isfinite(low) else ""
    return f"finite numbers {least}that fit {dtype}, and no NaN"
