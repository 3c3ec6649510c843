"""Buffers, and where in them the elements of a node lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from canter.codegen.values import DType
from canter.graph.window import Padding
from canter.kernels.nest import Access, Index
from canter.kernels.protocol import Operand, Space
from canter.memory import Array, Shape

Row = tuple[Index, Index]
"""A panel, and a sample in it."""


@dataclass(eq=False)
class Buffer:
    size: int
    dtype: DType
    space: Space
    stored: int | None = None
    """Its number in `Graph.stored`, if it is one of those."""
    constant: Array | None = None
    zeroed: bool = False
    """It starts as zeros, and no other buffer shares its memory."""

    @property
    def is_scratch(self) -> bool:
        return self.stored is None and self.constant is None

    @property
    def operand(self) -> Operand:
        return Operand(self.size, self.dtype, self.space)


def strides_of(shape: Shape, last: int = 1) -> Shape:
    return tuple(last * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    buffer: Buffer
    shape: Shape
    strides: Shape
    row_strides: tuple[int, int] = (0, 0)
    offset: int = 0
    zeros: Padding = ()
    """The margins around the axes after the first that are known to hold zeros."""

    @classmethod
    def of(cls, array: Array, stored: int | None = None) -> "Layout":
        """For a stored array with that number, or else for a constant."""
        constant = array if stored is None else None
        buffer = Buffer(array.size, array.dtype, Space.COMMON, stored, constant)
        return cls(buffer, array.shape, strides_of(array.shape))

    def at(self, row: Row, coordinates: Sequence[Index]) -> Access:
        """Coordinates of a larger shape broadcast."""
        index = row[0] * self.row_strides[0] + row[1] * self.row_strides[1] + self.offset
        from_last = zip(coordinates[::-1], self.shape[::-1], self.strides[::-1])
        for coordinate, size, stride in from_last:
            index += coordinate * (stride if size > 1 else 0)
        return Access(self.buffer, index)

    def widened(self, margins: Padding) -> "Layout":
        """With margins around the axes after the first; negative ones cut."""
        if not margins:
            return self
        sizes = (size + sum(pair) for size, pair in zip(self.shape[1:], margins))
        lead = sum(before * stride for (before, _), stride in zip(margins, self.strides[1:]))
        return replace(self, shape=(self.shape[0], *sizes), offset=self.offset - lead, zeros=())

    def sliced(self, start: int, step: int, length: int) -> "Layout":
        """Along the first axis."""
        shape, strides = (length, *self.shape[1:]), (self.strides[0] * step, *self.strides[1:])
        offset = self.offset + start * self.strides[0]
        return replace(self, shape=shape, strides=strides, offset=offset)

    def transposed(self, order: Sequence[int]) -> "Layout":
        shape = tuple(self.shape[axis] for axis in order)
        strides = tuple(self.strides[axis] for axis in order)
        return replace(self, shape=shape, strides=strides, zeros=())

    def reshaped(self, shape: Shape) -> "Layout | None":
        """The same memory in another shape, if that needs no copy."""
        sizes = squeezed(self.shape)
        strides = [stride for stride, size in zip(self.strides, self.shape) if size > 1]
        if sizes == squeezed(shape):
            remaining = iter(strides)
            new = tuple(next(remaining) if size > 1 else 0 for size in shape)
        elif tuple(strides) == strides_of(sizes, strides[-1]):
            new = strides_of(shape, strides[-1])
        else:
            return None
        return replace(self, shape=shape, strides=new, zeros=())


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
