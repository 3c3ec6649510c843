"""Convolutions with fewer multiplications: tiles are transformed, mixed, and transformed back.

With samples in the lanes, the transforms are plain vector arithmetic, and the mixing is a dense
product for each point of the transformed tile. Rounding errors spread within a tile, so it serves
only float32 training steps, and callers who have asked for less precision.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

import numpy as np

from canter.formula.expr import ZERO, Expr, apply, leaf
from canter.graph import nodes
from canter.graph.window import Padding
from canter.kernels.nest import BANDS, TOTAL, Axis, Index, Place
from canter.kernels.protocol import Space
from canter.lowering.builder import Builder
from canter.lowering.layout import Buffer, Layout, strides_of
from canter.lowering.tasks import Spread
from canter.lowering.toom import transformed
from canter.lowering.winograd_pools import Image, padded_image
from canter.lowering.winograd_tiles import Tiles
from canter.memory import Array

_LEAST_MIXED, _LEAST_SUMMED = 4, 8
"""Tiles in a band: to fill a register tile, and to make adding up a total's lanes worthwhile."""


def correlate(b: Builder, node: nodes.Node, tiles: Tiles, margins: Padding) -> None:
    """A product, or its input's gradient: for which the kernel is flipped and transposed."""
    x, weight = padded_image(b, node.inputs[0], tiles, margins), b.layout(node.inputs[1])
    backwards = isinstance(node, nodes.InputGradient)
    point, slide = Axis("point", tiles.points), Axis("slide", tiles.slide)
    made, read = Axis("made", node.shape[0]), Axis("read", node.inputs[0].shape[0])
    pair = [read, made] if backwards else [made, read]
    factor = _transform_weights(b, tiles, weight, [point, slide, *pair], backwards)
    tiles = tiles.banded(b, made.size + read.size, _LEAST_MIXED)
    with _for_each_band(b, tiles):
        inputs = _transform(b, tiles, [read, *tiles.input_axes], x, tiles.matrices("input"))
        mixed = _allocate(b, tiles, tiles.axes, made.size)
        term = apply("mul", b.element(inputs, _slid(tiles, point, read, slide)), factor)
        stage = b.nest("mix", b.loops([point, *tiles.axes, made]))
        b.store(stage, mixed, stage.loop([slide, read], term), _at(point, made, *tiles.axes))
        _transform_back(b, node, tiles, mixed)
    if tiles.band == tiles.counts:
        b.spectra[node] = inputs


def hand_back(b: Builder, node: nodes.InputGradient, tiles: Tiles) -> None:
    """The adjoint of `correlate` in its input, where collecting would mostly add zeros."""
    point, slide = Axis("point", tiles.points), Axis("slide", tiles.slide)
    made, read = Axis("made", node.of.shape[0]), Axis("read", node.shape[0])
    axes = [point, slide, made, read]
    factor = _transform_weights(b, tiles, b.layout(node.inputs[1]), axes, flipped=False)
    change = padded_image(b, node.inputs[0], tiles, tiles.margins())
    changes = _transform_change(b, tiles, node.inputs[0], change)
    mixed = _allocate(b, tiles, tiles.input_axes, read.size)
    b.clear(mixed)
    stage = b.nest("mix back", b.loops([point, *tiles.axes[1:], tiles.axes[0], slide, read]))
    stage.serial, where = (tiles.axes[0], slide), _slid(tiles, point, read, slide)
    term = apply("mul", b.element(changes, _at(point, made, *tiles.axes)), factor)
    b.add_to(stage, mixed, stage.loop([made], term), where)

    whole = b.start_from_zero(node, tiles.margins(node.of.window.padding))
    adjoint = [matrix.T for matrix in tiles.matrices("input")]
    values = _points(b, mixed, [read, *tiles.input_axes], adjoint)
    stage = b.nest("hand back", b.loops([read, *tiles.input_axes]))
    stage.serial = tuple(tiles.input_axes)
    for offsets, share in np.ndenumerate(transformed(values, adjoint)):
        b.add_to(stage, whole, share, [Index.of(read), *tiles.corner(tiles.input_axes, offsets)])


def _transform_change(b: Builder, tiles: Tiles, node: nodes.Node, change: Image) -> Layout:
    """The adjoint of the transform back, which both gradients start from."""
    if kept := b.spectra.get((node, tiles)):
        return kept
    adjoint = [matrix.T for matrix in tiles.matrices("output")]
    changes = _transform(b, tiles, [Axis("made", node.shape[0]), *tiles.axes], change, adjoint)
    if tiles.band == tiles.counts:
        b.spectra[node, tiles] = changes
    return changes


def _points(b: Builder, spectra: Layout, axes: list[Axis], by: list[Array]) -> Array:
    """The elements of one tile, in the shape that the matrices `by` apply to."""
    values = np.empty([matrix.shape[1] for matrix in by], object)
    for point in range(values.size):
        values.flat[point] = b.element(spectra, [Index((), point), *_at(*axes)])
    return values


def weight_gradient(b: Builder, node: nodes.WeightGradient, tiles: Tiles) -> None:
    """The adjoint of `correlate` in its weights."""
    point, slide = Axis("point", tiles.points), Axis("slide", tiles.slide)
    made, read = Axis("made", node.shape[0]), Axis("read", node.shape[1])
    summed = _mix_gradient(b, node, tiles, (point, slide, made, read))
    stage, (taps, share) = b.stage(node), _kernel_share(b, tiles, point)
    where = [*_at(made, read), Index.of(slide) + Index.of(taps[0]), *_at(*taps[1:])]
    stage.aim(node.shape, (made, read, slide, *taps), where)
    b.define(stage, node, stage.loop([b.panel, point], apply("mul", share, summed)))


def _mix_gradient(
    b: Builder, node: nodes.WeightGradient, tiles: Tiles, axes: tuple[Axis, ...]
) -> Expr:
    """An element of each panel's gradient of the transformed weights."""
    change = padded_image(b, node.inputs[0], tiles, tiles.margins())
    x = padded_image(b, node.inputs[1], tiles, tiles.margins(node.of.window.padding))
    (point, slide, made, read), shape = axes, tuple(axis.size for axis in axes)
    strides = (math.prod(shape[1:]) + b.lanes, *strides_of(shape[1:]))
    buffer = Buffer(b.panel.size * point.size * strides[0], b.graph.dtype, Space.TEAM)
    sums = Layout(buffer, shape, strides, (point.size * strides[0], 0))
    summed, kept = b.element(sums, _at(*axes)), b.spectra.get(node.of)
    least = math.prod(tiles.counts) if kept else _LEAST_SUMMED
    tiles = tiles.banded(b, made.size + read.size, least)
    with _for_each_band(b, tiles):
        inputs = kept or _transform(b, tiles, [read, *tiles.input_axes], x, tiles.matrices("input"))
        changes = _transform_change(b, tiles, node.inputs[0], change)
        factor = b.element(changes, _at(point, made, *tiles.axes))
        term = apply("mul", factor, b.element(inputs, _slid(tiles, point, read, slide)))
        stage = b.nest("mix gradient", (b.panel, *axes))
        total = stage.loop([*tiles.axes, b.sample], term)
        if tiles.band != tiles.counts:
            begun = apply("lt", ZERO, leaf(Place(sum(map(Index.of, BANDS), Index()))))
            total = apply("add", total, apply("where", begun, summed, ZERO))
        b.store(stage, sums, total, _at(*axes))
    return summed


def _slid(tiles: Tiles, point: Axis, channel: Axis, slide: Axis) -> list[Index]:
    first, *rest = _at(*tiles.axes)
    return [*_at(point, channel), first + Index.of(slide), *rest]


def _at(*axes: Axis) -> list[Index]:
    return [Index.of(axis) for axis in axes]


@contextmanager
def _for_each_band(b: Builder, tiles: Tiles) -> Iterator[None]:
    start, bands = len(b.work), tiles.bands()
    yield
    for stage in b.work[start:]:
        stage.bands = bands


def _allocate(b: Builder, tiles: Tiles, axes: list[Axis], channels: int) -> Layout:
    """`(points, channels, *axes)`, with odd strides that spread it over the cache's sets."""
    sizes = tuple(axis.size for axis in axes)
    whole = b.allocate((tiles.points, channels | 1, math.prod(sizes) | 1), True)
    strides = (*whole.strides[:2], *strides_of(sizes, whole.strides[2]))
    return replace(whole, shape=(tiles.points, channels, *sizes), strides=strides)


def _kernel_share(
    b: Builder, tiles: Tiles, point: Axis, flipped: bool = False
) -> tuple[list[Axis], Expr]:
    """The axes of the taps, and how much of each tap goes into each point."""
    taps = [Axis(f"tap {number}", size) for number, size in enumerate(tiles.kernel)]
    table = reduce(np.kron, tiles.matrices("kernel"))[:, :: -1 if flipped else 1]
    return taps, b.element(b.constant(table.reshape(-1, *tiles.kernel)), _at(point, *taps))


def _transform_weights(
    b: Builder, tiles: Tiles, weight: Layout, axes: list[Axis], flipped: bool
) -> Expr:
    point, slide, *pair = axes
    key = weight, tiles.kernel, tiles.tile, flipped
    if kept := b.spectra.get(key):
        return b.element(kept, _at(*axes))
    b.spectra[key] = target = b.allocate(tuple(axis.size for axis in axes), False)
    taps, share = _kernel_share(b, tiles, point, flipped)
    row = Index.of(slide) * -1 + (slide.size - 1) if flipped else Index.of(slide)
    tap = b.element(weight, [*_at(*pair), row + Index.of(taps[0]), *_at(*taps[1:])])
    stage = b.nest("transform weights", (slide, *pair, point), b.phase(False, [weight]))
    b.store(stage, target, stage.loop(taps, apply("mul", share, tap)), _at(*axes))
    return b.element(target, _at(*axes))


def _transform(b: Builder, tiles: Tiles, axes: list[Axis], image: Image, by: list[Array]) -> Layout:
    """`axes` are those of the channels and the tiles."""
    channel, axes = axes[0]._replace(name="channel"), axes[1:]
    target = _allocate(b, tiles, axes, channel.size)
    values = np.empty([matrix.shape[1] for matrix in by], object)
    for offsets in np.ndindex(values.shape):
        values[offsets] = image([Index.of(channel), *tiles.corner(axes, offsets)])
    stage = b.nest("transform", b.loops([channel, *axes]))
    for point, value in enumerate(transformed(values, by).flat):
        b.store(stage, target, value, [Index((), point), *_at(channel, *axes)])
    return target


def _transform_back(b: Builder, node: nodes.Node, tiles: Tiles, mixed: Layout) -> None:
    channel, by = Axis("channel", node.shape[0]), tiles.matrices("output")
    values = _points(b, mixed, [channel, *tiles.axes], by)
    within = [Axis(f"within {number}", length) for number, length in enumerate(tiles.tile)]
    coordinates = [Index.of(channel), *tiles.corner(tiles.axes, _at(*within))]
    stage = b.nest("transform back", b.loops([channel, *tiles.axes]))
    for place, result in np.ndenumerate(transformed(values, by)):
        places = {axis: Index((), n) for axis, n in zip(within, place)}
        stage.spread.append(Spread(places, {TOTAL: result}))
    if any(tiles.overhang):  # what sticks out must not reach any other array, so nothing can join
        whole = b.allocate((channel.size, *np.add(tiles.sizes, tiles.overhang).tolist()), True)
        b.store(stage, whole, TOTAL, coordinates)
        b.layouts[node] = replace(whole, shape=node.shape)
    else:
        stage.aim(node.shape, stage.axes, coordinates)
        b.define(stage, node, TOTAL)
        b.tilings[node] = tiles.tile
