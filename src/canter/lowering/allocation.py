"""Memory for the values of one batching."""

import math
from dataclasses import replace

from canter.codegen.target import Target
from canter.codegen.values import DType
from canter.graph.window import Padding
from canter.kernels.protocol import Space
from canter.lowering.batching import Batching
from canter.lowering.layout import Buffer, Layout, strides_of
from canter.memory import Array, Shape, allocate_copy, round_up


class Allocator:
    def __init__(self, dtype: DType, batching: Batching, target: Target) -> None:
        self.dtype, self.batching, self.target = dtype, batching, target
        self.lanes = target.lanes(dtype)

    def allocate(self, shape: Shape, batched: bool) -> Layout:
        if not batched:
            buffer = Buffer(math.prod(shape), self.dtype, Space.COMMON)
            return Layout(buffer, shape, strides_of(shape))
        return self.allocate_panels(shape) if self.batching.in_lanes else self.allocate_rows(shape)

    def allocate_panels(self, shape: Shape) -> Layout:
        """`[panel][*shape][sample]`."""
        size, panel = math.prod(shape), self.batching.panel
        buffer = Buffer(size * self.batching.chunk, self.dtype, Space.TEAM)
        return Layout(buffer, shape, strides_of(shape, panel), (size * panel, 1))

    def allocate_rows(self, shape: Shape, dtype: DType | None = None) -> Layout:
        """`[row][*shape]`, each row starting on a vector. Rows of one value are panels too."""
        stride = 1 if math.prod(shape) == 1 else round_up(math.prod(shape), self.lanes)
        if stride % (8 * self.lanes) == 0:
            stride += self.lanes  # or the rows would all fall into the same few cache sets
        buffer = Buffer(stride * self.batching.chunk, dtype or self.dtype, Space.TEAM)
        return Layout(buffer, shape, strides_of(shape), (stride * self.batching.panel, stride))

    def allocate_framed(self, shape: Shape, batched: bool, margins: Padding) -> Layout:
        """With zeros around the axes after the first. `margins` are empty if no window reads it."""
        if not margins:
            return self.allocate(shape, batched)
        sizes = tuple(size + sum(pair) for size, pair in zip(shape[1:], margins))
        # A tile reads the same place in many channels, which must not share a set of the cache.
        plane = math.prod(sizes)
        spare = batched and self.batching.in_lanes and plane % 16 == 0
        flat = self.allocate((shape[0], plane + spare), batched)
        flat.buffer.zeroed = any(map(any, margins))
        strides = flat.strides[0], *strides_of(sizes, flat.strides[1])
        whole = replace(flat, shape=(shape[0], *sizes), strides=strides)
        return replace(whole.widened(tuple((-a, -z) for a, z in margins)), zeros=margins)

    def allocate_parts(self, shape: Shape, count: int, space: Space = Space.COMMON) -> Layout:
        """For `count` partial sums, along a new first axis."""
        stride = round_up(math.prod(shape), 2 * self.lanes)
        buffer = Buffer(count * stride, self.dtype, space)
        return Layout(buffer, (count, *shape), (stride, *strides_of(shape)))

    def constant(self, values: Array, dtype: DType | None = None) -> Layout:
        return Layout.of(allocate_copy(values, dtype or self.dtype))
