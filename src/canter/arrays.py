"""Users' data as arrays that kernels can read, with no copy wherever that is possible."""

from typing import Any, Literal, get_args

import numpy as np

from canter.memory import Array

AxisOrder = Literal["BCHW", "BHWC", "WHCB"]


def as_array(data: Any, name: str = "x") -> Array:
    """`data` as real numbers of at most 64 bits, in whatever type, order and memory it has."""
    if type(data) is not np.ndarray:
        data = _unwrapped(data, name)
    array: Array = data
    if array.dtype.kind in "biuf":
        return array if array.itemsize <= 8 else array.astype(np.float64)
    if array.dtype.kind == "O":
        return _from_objects(array, name)
    kinds = {"c": "complex numbers", "M": "dates", "m": "durations", "V": "records"}
    raise TypeError(
        f"{name} holds {kinds.get(array.dtype.kind, 'text')} ({array.dtype}), "
        "but must hold real numbers. Convert or encode it first."
    )


def _unwrapped(data: Any, name: str) -> Array:
    if data is None:
        raise TypeError(f"{name} is None, but must be an array of numbers.")
    if hasattr(data, "tocsr"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray(), or use canter.sklearn.")
    if hasattr(data, "mask") and np.ma.is_masked(data):
        place = describe_cell(np.argwhere(np.ma.getmaskarray(data))[0])
        raise ValueError(f"{name} has masked values, the first at {place}. Fill or drop them.")
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its rows must all have the same length.") from error


def _from_objects(array: Array, name: str) -> Array:
    """Frames with mixed or nullable columns arrive as Python objects."""
    strange = [
        kind
        for kind in set(map(type, array.flat))
        if not hasattr(kind, "__float__")
        or issubclass(kind, np.flexible | np.complexfloating | np.ndarray)
    ]
    if strange:
        place, cell = next(item for item in np.ndenumerate(array) if type(item[1]) in strange)
        what = (
            "text"
            if isinstance(cell, str | bytes)
            else "a ragged row"
            if np.ndim(cell)
            else "no real number"
        )
        raise ValueError(
            f"{name} holds {what} at {describe_cell(place)}: {cell!r}. Encode, fill or drop it."
        )
    return array.astype(np.float64)


def describe_cell(place: Any) -> str:
    row, *rest = [int(index) for index in place] or [0]
    within = (
        "" if not rest else f", column {rest[0]}" if len(rest) == 1 else f", element {tuple(rest)}"
    )
    return f"row {row}{within}"


def column_names(data: Any) -> list[str] | None:
    """The names of a pandas or polars frame's columns."""
    columns = getattr(data, "columns", None)
    return None if columns is None else [str(name) for name in columns]


def with_columns(data: Any, expected: list[str] | None, name: str = "x") -> Array:
    """`data` as an array. If it is a frame, its columns are put in the `expected` order."""
    array, names = as_array(data, name), column_names(data)
    if names is None or expected is None or names == expected:
        return array
    if sorted(names) != sorted(expected) or len(set(names)) < len(names):
        raise ValueError(
            f"{name} has the columns {names}, but the network was fitted on {expected}. "
            "Rename them, or pass an array."
        )
    return array[:, [names.index(column) for column in expected]]


def check_order(layout: str) -> None:
    if layout not in get_args(AxisOrder):
        raise ValueError(f"layout must be one of {get_args(AxisOrder)}, but is {layout!r}.")


def to_batch_first(array: Array, layout: str) -> Array:
    """A view in the order (batch, channels, …)."""
    if layout == "WHCB":
        return array.T
    return np.moveaxis(array, -1, 1) if layout == "BHWC" and array.ndim > 2 else array


def from_batch_first(array: Array, layout: str) -> Array:
    if layout == "BHWC" and array.ndim > 2:
        return np.ascontiguousarray(np.moveaxis(array, 1, -1))
    return array.T if layout == "WHCB" else array
