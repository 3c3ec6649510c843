"""Users' data as arrays that kernels can read, with no copy wherever that is possible."""

import mmap
import reprlib
from typing import Any, Literal, get_args

import numpy as np

from canter.memory import Array

AxisOrder = Literal["BCHW", "BHWC", "WHCB"]

_MOST_COPIED_BYTES = 256 << 20
_COPIED_ROWS = 256
"""At a time, so that the lines which are being read stay in the cache."""


def as_array(data: Any, name: str = "x") -> Array:
    """`data` as real numbers of at most 64 bits, in whatever type, order and memory it has."""
    array: Array = data if type(data) is np.ndarray else _unwrapped(data, name)
    if array.dtype.kind in "biuf":
        return array if array.itemsize <= 8 else array.astype(np.float64)
    if array.dtype.kind == "O":
        return _from_objects(array, name, column_names(data))
    kinds = {"c": "complex numbers", "M": "dates", "m": "durations", "V": "records"}
    raise TypeError(
        f"{name} holds {kinds.get(array.dtype.kind, 'text')} ({array.dtype}), "
        "but must hold real numbers. Convert or encode it first."
    )


def _unwrapped(data: Any, name: str) -> Array:
    if data is None:
        raise TypeError(f"{name} is None, but must be an array of numbers.")
    if hasattr(type(data), "tocsr"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    if hasattr(type(data), "get_columns"):  # beside numbers, polars gives dates as bare counts
        for column in (column for column in data.get_columns() if column.dtype.is_temporal()):
            raise TypeError(
                f"{name} holds dates or times ({column.dtype}) in column {column.name!r}, "
                "but must hold real numbers. Convert or encode it first."
            )
    if isinstance(data, list | tuple) and any(map(_is_masked, data)):
        data = np.ma.array(data)  # np.asarray would drop the rows' masks
    if _is_masked(data):
        place = describe_cell(np.argwhere(np.ma.getmaskarray(data))[0])
        raise ValueError(f"{name} has masked values, the first at {place}. Fill or drop them.")
    try:
        return np.asarray(data)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(f"{name} is ragged: its rows must all have the same length.") from error


def _is_masked(data: Any) -> bool:
    return isinstance(data, np.ndarray) and hasattr(data, "mask") and bool(np.ma.is_masked(data))


def _from_objects(array: Array, name: str, columns: list[str] | None) -> Array:
    """Frames with mixed or nullable columns arrive as Python objects."""
    if strange := [kind for kind in set(map(type, array.flat)) if not _is_real(kind)]:
        place, cell = next(item for item in np.ndenumerate(array) if type(item[1]) in strange)
        what = "a ragged row" if isinstance(cell, list | tuple | np.ndarray) else "no real number"
        raise ValueError(
            f"{name} holds {'text' if isinstance(cell, str | bytes) else what} at "
            f"{describe_cell(place, columns)}: {reprlib.repr(cell)}. Encode, fill or drop it."
        )
    return array.astype(np.float64)


def _is_real(kind: type) -> bool:
    others = (np.flexible, np.complexfloating, np.datetime64, np.timedelta64, np.ndarray)
    return hasattr(kind, "__float__") and not issubclass(kind, others)


def with_whole_rows(array: Any) -> Any:
    """`array`, or a copy if it lies column by column, as a frame does, and is of modest size.

    Shuffled rows of such an array cost a trip to memory for each value.
    """
    if not isinstance(array, np.ndarray):  # sparse rows lie in one piece
        return array
    inner = (abs(stride) for stride, size in zip(array.strides[1:], array.shape[1:]) if size > 1)
    scattered = 0 < abs(array.strides[0]) < max(inner, default=0)
    if not scattered or array.nbytes > _MOST_COPIED_BYTES or _is_mapped(array):
        return array
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, len(array), _COPIED_ROWS):
        copy[start : start + _COPIED_ROWS] = array[start : start + _COPIED_ROWS]
    return copy


def _is_mapped(owner: Any) -> bool:
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, mmap.mmap)


def describe_cell(place: Any, columns: list[str] | None = None) -> str:
    row, *rest = [int(index) for index in place] or [0]
    if len(rest) > 1:
        return f"row {row}, element {tuple(rest)}"
    if not rest:
        return f"row {row}"
    named = columns[rest[0]] if columns and rest[0] < len(columns) else rest[0]
    return f"row {row}, column {named!r}"


def column_names(data: Any) -> list[str] | None:
    """The names of a pandas or polars frame's columns."""
    columns = getattr(data, "columns", None)
    return None if columns is None else [str(name) for name in columns]


def column_order(data: Any, expected: list[str] | None) -> list[int] | None:
    """Where a frame, or one row of it, has the `expected` columns. None if they are in order."""
    if expected is None:
        return None
    names = column_names(data) or _row_labels(data, expected)
    if names is None or names == expected:
        return None
    places = {column: place for place, column in enumerate(names)}
    if len(places) < len(names) or sorted(names) != sorted(expected):
        raise ValueError(
            f"x has the columns {_listed(names)}, but the network was fitted on "
            f"{_listed(expected)}. Rename them, or pass an array."
        )
    return [places[column] for column in expected]


def _row_labels(data: Any, expected: list[str]) -> list[str] | None:
    """A pandas Series is a row of a frame if it is labelled with several of its columns."""
    if len(expected) < 2 or not hasattr(data, "iloc"):
        return None
    labels = [str(label) for label in data.index]
    return None if set(expected).isdisjoint(labels) else labels


def _listed(names: list[str]) -> str:
    return str(names) if len(names) <= 20 else f"{names[:20]} and {len(names) - 20} more"


def check_order(layout: str) -> None:
    if layout not in get_args(AxisOrder):
        raise ValueError(f"layout must be one of {get_args(AxisOrder)}, but is {layout!r}.")


def to_batch_first(array: Array, layout: str) -> Array:
    """A view in the order (batch, channels, …)."""
    if layout == "WHCB":
        return array.T
    return np.moveaxis(array, -1, 1) if layout == "BHWC" and array.ndim > 2 else array


def from_batch_first(array: Array, layout: str) -> Array:
    """The reverse. Channels-last results are made contiguous, as image libraries expect."""
    if layout == "BHWC" and array.ndim > 2:
        return np.ascontiguousarray(np.moveaxis(array, 1, -1))
    return array.T if layout == "WHCB" else array
