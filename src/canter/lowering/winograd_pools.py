"""Max pooling inside Winograd's transforms: no image of the full size passes through memory.

It takes windows that cover the image exactly once, and lie within the tiles.
"""

from collections.abc import Callable, Sequence

import numpy as np

from canter.formula.expr import ZERO, Expr, apply, constant
from canter.graph import nodes
from canter.graph.window import Padding
from canter.kernels.nest import TOTAL, Axis, Index, at
from canter.lowering.builder import Builder
from canter.lowering.layout import strides_of
from canter.lowering.tasks import Spread, Stage
from canter.lowering.winograd_tiles import Tiles
from canter.memory import Shape

Image = Callable[[list[Index]], Expr]
"""Gives the element at a channel and a place."""


def tap_rank(tap: Sequence[Index], kernel: Shape) -> Index:
    """A `Winner`'s value: the tap's number, negated, so the first of equal maxima is greatest."""
    return sum((index * -stride for index, stride in zip(tap, strides_of(kernel))), Index())


def _fits(pool: nodes.Pool, tile: Shape) -> bool:
    window = pool.window
    plain = window.kernel == window.stride == window.spans and not any(map(any, window.padding))
    whole = not np.mod([tile, pool.inputs[0].shape[1:]], window.stride).any()
    return pool.kind == "max" and plain and whole


def _split(places: Sequence[Index], kernel: Shape) -> tuple[tuple[Index, ...], Shape]:
    """The window that a place lies in, and its tap there."""
    windows = (
        Index(tuple((axis, stride // size) for axis, stride in place.terms), place.offset // size)
        for place, size in zip(places, kernel)
    )
    return tuple(windows), tuple(place.offset % size for place, size in zip(places, kernel))


def join_transform(
    b: Builder, stage: Stage, pool: nodes.Pool, axes: Sequence[Axis], taps: Sequence[Axis], x: Expr
) -> None:
    """If it can, let the latest `stage` take the place of the transform that makes its input.

    `axes` are those of the pool's places, and `x` is the input at these and `taps`.
    """
    (source,) = pool.inputs
    maker, tiles = b.writer(b.layout(source)), b.tilings.get(source)
    if not (tiles and isinstance(maker, Stage) and maker.values.get(source) is TOTAL):
        return
    if not _fits(pool, tiles) or maker is not b.work[-2]:
        return
    spread: dict[tuple[Index, ...], Spread] = {}
    for places, known in maker.spread:
        place = [index.given(places) for index in maker.at(source.shape)[1:]]
        window, tap = _split(place, pool.window.kernel)
        point = spread.setdefault(window, Spread(dict(zip(axes, window)), {}))
        element = at(x, {axis: Index((), n) for axis, n in zip(taps, tap)})
        point.known[at(element, point.places)] = known[TOTAL]
    stage.axes, stage.bands, stage.spread = maker.axes, maker.bands, list(spread.values())


def pooled_margins(node: nodes.Node, tiles: Tiles, margins: Padding) -> Padding:
    """If a transform reads `node` with `margins` straight from its inputs: their margins."""
    if not (isinstance(node, nodes.PoolGradient) and _fits(node.of, tiles.tile)):
        return ()
    return tuple((-(-a // n), -(-z // n)) for (a, z), n in zip(margins, node.of.window.kernel))


def padded_image(b: Builder, node: nodes.Node, tiles: Tiles, margins: Padding) -> Image:
    """`node` with zeros around it."""
    if not (pooled := pooled_margins(node, tiles, margins)):
        layout = b.padded(node, margins)
        return lambda where: b.element(layout, where)
    assert isinstance(node, nodes.PoolGradient)
    change, winner = (b.padded(source, pooled) for source in node.inputs)
    kernel = node.of.window.kernel

    def element(where: list[Index]) -> Expr:
        channel, *places = where
        moved = (
            p + (wide[0] * n - own[0]) for p, wide, own, n in zip(places, pooled, margins, kernel)
        )
        window, tap = _split(list(moved), kernel)
        rank = constant(tap_rank([Index((), n) for n in tap], kernel).offset)
        wins = apply("eq", b.element(winner, [channel, *window]), rank)
        return apply("where", wins, b.element(change, [channel, *window]), ZERO)

    return element
