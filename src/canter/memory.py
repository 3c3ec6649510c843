"""Arrays that generated code may read in whole vectors."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

CACHE_LINE = 64
SLACK = 256
"""The bytes past an array's end that a kernel may read, and then discards."""


def plain_integers(numbers: Any) -> Shape:
    """One whole number or several, of any type, as a tuple of Python's own."""
    return tuple(map(operator.index, numbers if np.iterable(numbers) else [numbers]))


def round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def allocate(shape: Shape, dtype: DTypeLike) -> Array:
    """Zeros in C order that start on a cache line and are followed by `SLACK`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE + SLACK, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def allocate_copy(values: Array, dtype: DTypeLike) -> Array:
    array = allocate(values.shape, dtype)
    array[...] = values
    return array


def address_of(array: Array) -> int:
    return array.ctypes.data
