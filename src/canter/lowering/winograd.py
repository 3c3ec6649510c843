"""Convolutions with fewer multiplications: tiles are transformed, mixed, and transformed back.

With samples in the lanes, the transforms are plain vector arithmetic, and the mixing is a dense
product for each point of the transformed tile. Rounding errors spread within a tile, so float64,
which people choose for its digits, is left alone.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from canter.codegen.values import FLOAT32
from canter.formula.expr import apply
from canter.graph import nodes
from canter.graph.window import Padding
from canter.kernels.nest import TOTAL, Axis, Index
from canter.kernels.protocol import Space
from canter.lowering.builder import Builder
from canter.lowering.layout import Buffer, Layout, strides_of
from canter.lowering.toom import POINTS, matrices, transformed
from canter.memory import Array, Shape

_MOVE_CYCLES = 7
"""To transform a vector, and to pass it through the outer caches."""
_WORTHWHILE = 0.85


@dataclass(frozen=True)
class Tiles:
    """Outputs of `sizes` in tiles of shape `tile`."""

    kernel: Shape
    sizes: Shape
    tile: Shape

    @classmethod
    def best(cls, b: Builder, product: nodes.Product, sizes: Shape) -> "Tiles | None":
        """For `product` or its input gradient, if that is estimated to be the faster way."""
        window, (outputs, channels) = product.window, product.inputs[1].shape[:2]
        plain = product.groups == 1 and set(window.stride + window.dilation) == {1}
        inside = all(max(pair) < taps for pair, taps in zip(window.padding, window.kernel))
        if not (plain and inside and b.batching.in_lanes and b.graph.dtype == FLOAT32):
            return None
        # Errors multiply across axes, so only a single one gets the most points.
        most = 8 if sum(taps > 1 for taps in window.kernel) == 1 else 6
        choices = (
            [n - taps + 1 for n in POINTS if taps <= n <= most and n - taps < 5]
            for taps in window.kernel
        )
        options = [cls(window.kernel, sizes, tile) for tile in itertools.product(*choices)]

        def cycles(tiles: Tiles) -> float:
            each = channels * outputs / 2 + (channels + outputs) * _MOVE_CYCLES
            weights = channels * outputs / b.batching.panels
            copying = 4 * outputs * math.prod(sizes) * any(tiles.overhang)
            return tiles.points * (math.prod(tiles.counts) * each + weights) + copying

        best = min(options, key=cycles, default=None)
        direct = math.prod(sizes + window.kernel) * channels * outputs / 2
        return best if best and cycles(best) < _WORTHWHILE * direct else None

    @property
    def counts(self) -> Shape:
        return tuple(-(-size // length) for size, length in zip(self.sizes, self.tile))

    @property
    def overhang(self) -> Shape:
        return tuple(-size % length for size, length in zip(self.sizes, self.tile))

    @property
    def points(self) -> int:
        return math.prod(length + taps - 1 for length, taps in zip(self.tile, self.kernel))

    @property
    def axes(self) -> list[Axis]:
        return [Axis(f"tile {number}", count) for number, count in enumerate(self.counts)]

    def matrices(self, kind: str) -> list[Array]:
        return [getattr(matrices(*pair), kind) for pair in zip(self.tile, self.kernel)]

    def margins(self, padding: Padding | None = None) -> Padding:
        """`padding`, and zeros for the tiles that stick out."""
        pairs = padding or ((0, 0),) * len(self.tile)
        return tuple(
            (before, after + extra) for (before, after), extra in zip(pairs, self.overhang)
        )

    def corner(self, offsets: Sequence[Index | int]) -> list[Index]:
        parts = zip(self.axes, self.tile, offsets)
        return [Index.of(axis) * length + offset for axis, length, offset in parts]


def _allocate(b: Builder, tiles: Tiles, channels: int) -> Layout:
    """`(points, channels, *counts)`, with odd strides that spread its streams over the cache's sets."""
    line = math.prod(tiles.counts) | 1
    whole = b.allocate((tiles.points, channels | 1, line), True)
    strides = (*whole.strides[:2], *strides_of(tiles.counts, whole.strides[2]))
    return replace(whole, shape=(tiles.points, channels, *tiles.counts), strides=strides)


def _place(tiles: Tiles, point: Index, channel: Axis) -> list[Index]:
    return [point, Index.of(channel), *map(Index.of, tiles.axes)]


def _spectrum(b: Builder, tiles: Tiles, source: Layout, by: list[Array]) -> Layout:
    channel, target = Axis("channel", source.shape[0]), _allocate(b, tiles, source.shape[0])
    values = np.empty([matrix.shape[1] for matrix in by], object)
    for offsets in np.ndindex(values.shape):
        values[offsets] = b.element(source, [Index.of(channel), *tiles.corner(offsets)])
    stage = b.nest("transform", b.loops([channel, *tiles.axes]))
    for point, value in enumerate(transformed(values, by).flat):
        b.store(stage, target, value, _place(tiles, Index((), point), channel))
    return target


def _kernel_table(b: Builder, tiles: Tiles, flipped: bool = False) -> Layout:
    """`(points, *kernel)`: how much of each tap goes into each point."""
    table = reduce(np.kron, tiles.matrices("kernel"))
    return b.constant((table[:, ::-1] if flipped else table).reshape(-1, *tiles.kernel))


def correlate(
    b: Builder, node: nodes.Node, tiles: Tiles, x: Layout, weight: Layout, backwards: bool = False
) -> None:
    """Compute `node` from the padded `x`; `backwards`, with the kernel flipped and its roles swapped."""
    point, made, read = (
        Axis("point", tiles.points),
        Axis("made", node.shape[0]),
        Axis("read", x.shape[0]),
    )
    taps = [Axis(f"tap {number}", size) for number, size in enumerate(tiles.kernel)]
    pair = [read, made] if backwards else [made, read]
    weights, where = (
        b.allocate((tiles.points, *weight.shape[:2]), False),
        [*map(Index.of, [point, *pair])],
    )
    share = b.element(_kernel_table(b, tiles, backwards), [*map(Index.of, [point, *taps])])
    term = apply("mul", share, b.element(weight, [*map(Index.of, pair + taps)]))
    stage = b.nest("transform weights", (*pair, point), b.phase(False, [weight]))
    b.store(stage, weights, stage.loop(taps, term), where)

    b.spectra[node] = inputs = _spectrum(b, tiles, x, tiles.matrices("input"))
    mixed = _allocate(b, tiles, made.size)
    term = apply(
        "mul", b.element(inputs, _place(tiles, Index.of(point), read)), b.element(weights, where)
    )
    stage = b.nest("mix", b.loops([point, *tiles.axes, made]))
    b.store(stage, mixed, stage.loop([read], term), _place(tiles, Index.of(point), made))
    _transform_back(b, node, tiles, mixed)


def _transform_back(b: Builder, node: nodes.Node, tiles: Tiles, mixed: Layout) -> None:
    channel, by = Axis("channel", node.shape[0]), tiles.matrices("output")
    values = np.empty(tiles.points, object)
    values[:] = [
        b.element(mixed, _place(tiles, Index((), n), channel)) for n in range(tiles.points)
    ]
    results = transformed(values.reshape([matrix.shape[1] for matrix in by]), by)
    within = [Axis(f"within {number}", length) for number, length in enumerate(tiles.tile)]
    coordinates = [Index.of(channel), *tiles.corner([Index.of(axis) for axis in within])]
    stage = b.nest("transform back", b.loops([channel, *tiles.axes]))
    stage.spread = [
        ({axis: Index((), n) for axis, n in zip(within, place)}, results[place])
        for place in np.ndindex(results.shape)
    ]
    if any(tiles.overhang):  # what sticks out must not reach any other array, so nothing can join
        whole = b.allocate((channel.size, *np.add(tiles.sizes, tiles.overhang).tolist()), True)
        b.store(stage, whole, TOTAL, coordinates)
        b.layouts[node] = replace(whole, shape=node.shape)
    else:
        stage.aim(node.shape, stage.axes, coordinates)
        b.define(stage, node, TOTAL)


def weight_gradient(b: Builder, node: nodes.WeightGradient, tiles: Tiles) -> None:
    """The adjoint of `correlate`, from the transformed input that it has kept."""
    change = b.padded(node.inputs[0], tiles.margins())
    changes = _spectrum(b, tiles, change, [matrix.T for matrix in tiles.matrices("output")])
    point, made, read = (
        Axis("point", tiles.points),
        Axis("made", node.shape[0]),
        Axis("read", node.shape[1]),
    )
    shape, where = (point.size, made.size, read.size), [*map(Index.of, (point, made, read))]
    strides = (made.size * read.size + b.lanes, read.size, 1)
    size = point.size * strides[0]
    sums = Layout(Buffer(b.panel.size * size, b.graph.dtype, Space.TEAM), shape, strides, (size, 0))
    factors = (
        b.element(a, _place(tiles, where[0], axis))
        for a, axis in ((changes, made), (b.spectra[node.of], read))
    )
    stage = b.nest("mix gradient", (b.panel, point, made, read))
    b.store(stage, sums, stage.loop([*tiles.axes, b.sample], apply("mul", *factors)), where)

    taps = [Axis(f"tap {number}", size) for number, size in enumerate(tiles.kernel)]
    share = b.element(_kernel_table(b, tiles), [*map(Index.of, [point, *taps])])
    stage = b.stage(node)
    stage.aim(node.shape, (made, read, *taps), [*map(Index.of, [made, read, *taps])])
    b.define(stage, node, stage.loop([b.panel, point], apply("mul", share, b.element(sums, where))))
