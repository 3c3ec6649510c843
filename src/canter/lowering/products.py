"""Dense products and convolutions, with both gradients: one sum, with its axes in three roles."""

import math
from dataclasses import dataclass, replace

from canter.formula.expr import Expr, apply
from canter.graph import nodes
from canter.graph.window import Padding, Window
from canter.kernels.nest import Axis, Index, at
from canter.kernels.protocol import Context
from canter.lowering import columns, deferred, halves, sparse, winograd
from canter.lowering.builder import Builder
from canter.lowering.feeds import entries_read
from canter.lowering.layout import Layout
from canter.lowering.rules import lower
from canter.lowering.tasks import Stage
from canter.lowering.winograd_pools import pooled_margins
from canter.lowering.winograd_tiles import Tiles
from canter.memory import Shape, round_up


@dataclass(frozen=True)
class Sliding:
    """The axes of a window's places and of the kernel's taps."""

    window: Window
    places: tuple[Axis, ...]
    taps: tuple[Axis, ...]

    @classmethod
    def over(cls, window: Window, sizes: Shape) -> "Sliding":
        places = tuple(Axis(f"place {n}", size) for n, size in enumerate(sizes))
        taps = tuple(Axis(f"tap {n}", size) for n, size in enumerate(window.kernel))
        return cls(window, places, taps)

    @property
    def output(self) -> list[Index]:
        return [Index.of(axis) for axis in self.places]

    @property
    def kernel(self) -> list[Index]:
        return [Index.of(axis) for axis in self.taps]

    @property
    def input(self) -> list[Index]:
        """In the padded input."""
        parts = zip(self.output, self.window.stride, self.kernel, self.window.dilation)
        return [place * stride + tap * dilation for place, stride, tap, dilation in parts]


class _Axes:
    """In each group, y[output, places] += x[channel, places + taps] w[output, channel, taps]."""

    def __init__(self, node: nodes.Product, sizes: Shape | None = None) -> None:
        outputs, channels = node.inputs[1].shape[:2]
        self.group = Axis("group", node.groups)
        self.output = Axis("output", outputs // node.groups)
        self.channel = Axis("channel", channels)
        self.sliding = Sliding.over(node.window, sizes or node.shape[1:])
        self.places, self.taps = self.sliding.places, self.sliding.taps
        output = Index.of(self.group) * self.output.size + Index.of(self.output)
        channel = Index.of(self.group) * self.channel.size + Index.of(self.channel)
        self.x = [channel, *self.sliding.input]
        self.y = [output, *self.sliding.output]
        self.w = [output, Index.of(self.channel), *self.sliding.kernel]


def _loop_order(b: Builder, a: _Axes, made: Axis, read: Layout, weight: Layout) -> tuple[Axis, ...]:
    """The larger factor is outermost: it is read once, and each thread reads only its part.

    So are dense weights that would crowd the cache, which must not pass through it for each panel.
    """
    crowding = b.target.second_cache // 2 // b.dtype.itemsize
    if weight.buffer.size > (read.buffer.size if a.places else min(read.buffer.size, crowding)):
        return (a.group, made, b.panel, *a.places, b.sample)
    return b.loops([a.group, *a.places, made])


def _product(b: Builder, *factors: tuple[Layout, list[Index]]) -> Expr:
    return apply("mul", *(b.element(*factor) for factor in factors))


def _gradient_padding(node: nodes.Product) -> Padding:
    """The zeros around the result's gradient that let each input collect its own."""
    pairs = zip(node.window.spans, node.window.padding)
    return tuple((max(span - 1 - a, 0), max(span - 1 - z, 0)) for span, (a, z) in pairs)


def _hands_out(node: nodes.Product) -> bool:
    """Whether inputs that collected their own gradients would add up too many zeros."""
    waste = math.prod(node.inputs[0].shape[1:]) / math.prod(node.shape[1:])
    return max(node.window.stride, default=1) > 1 or waste > 1.1 + 4 * node.groups / node.shape[0]


def _tiles(b: Builder, node: nodes.Node) -> Tiles | None:
    if isinstance(node, nodes.Product):
        return Tiles.best(b, node, node.shape[1:])
    if isinstance(node, nodes.InputGradient):
        return Tiles.best(b, node.of, node.shape[1:])
    return _tiles(b, node.of) if isinstance(node, nodes.WeightGradient) else None


def wanted_margins(b: Builder, node: nodes.Node) -> dict[nodes.Node, Padding]:
    """The zeros that `node` would like to find around what it reads."""
    if not (margins := _margins(b, node)):
        return {}
    source, tiles = node.inputs[0], _tiles(b, node)
    pooled = pooled_margins(source, tiles, margins) if tiles else ()
    return dict.fromkeys(source.inputs, pooled) if pooled else {source: margins}


def _margins(b: Builder, node: nodes.Node) -> Padding:
    """For its first input."""
    tiles, padding = _tiles(b, node), None
    if isinstance(node, nodes.Product | nodes.Pool):
        padding = node.window.padding
    elif isinstance(node, nodes.InputGradient) and (tiles or not _hands_out(node.of)):
        padding = _gradient_padding(node.of)
    return tiles.margins(padding) if tiles else padding or ()


def _define(b: Builder, stage: Stage, node: nodes.Node, weight: nodes.Node, total: Expr) -> None:
    if halves.pays(b, weight.shape):
        halves.halve(b, stage)
    b.define(stage, node, total)


@lower.register
def _(node: nodes.Product, b: Builder) -> None:
    if entries_read(node, b.forms, b.lanes):
        return sparse.multiply(b, node)
    if columns.suit(b, node):
        return columns.multiply(b, node)
    if tiles := _tiles(b, node):
        return winograd.correlate(b, node, tiles, _margins(b, node))
    x, weight = b.padded(node.inputs[0], _margins(b, node)), b.layout(node.inputs[1])
    stage, a = b.stage(node), _Axes(node)
    stage.aim(node.shape, _loop_order(b, a, a.output, x, weight), a.y)
    total = stage.loop((a.channel, *a.taps), _product(b, (x, a.x), (weight, a.w)))
    _define(b, stage, node, node.inputs[1], total)


@lower.register
def _(node: nodes.WeightGradient, b: Builder) -> None:
    if entries_read(node.of, b.forms, b.lanes):
        return sparse.weight_gradient(b, node)
    if tiles := _tiles(b, node):
        return winograd.weight_gradient(b, node, tiles)
    if deferred.suits(b, node):
        return deferred.weight_gradient(b, node)
    change, source = b.layout(node.inputs[0]), node.inputs[1]
    turned = _wants_rows(b, node)
    x = b.rows(source) if turned else b.padded(source, node.of.window.padding)
    stage, a = b.stage(node), _Axes(node.of)
    pair = (a.channel, a.output) if source in b.by_columns else (a.output, a.channel)
    stage.aim(node.shape, (a.group, *pair, *a.taps), a.w)
    summed, term = b.loops(a.places), _product(b, (change, a.y), (x, a.x))
    if turned and not b.panel.limit and not halves.pays(b, node.shape):
        row = Axis("row", b.batching.rows, Context.ROWS)  # spares the rows that fill the panel
        summed, term = (row,), at(term, {b.sample: Index.of(row)})
    total = stage.loop(summed, term)
    _define(b, stage, node, node, total)


def _wants_rows(b: Builder, node: nodes.WeightGradient) -> bool:
    """Whether transposing a dense layer's input costs less than adding up each weight's lanes."""
    if node.of.window.kernel or not b.batching.in_lanes:
        return False
    (outputs, inputs), vectors = node.shape, b.batching.chunk / b.lanes
    turning = 0 if node.inputs[1] in b.feeds else 5 * vectors / outputs
    return vectors / 2 * round_up(inputs, b.lanes) / inputs + turning < 1.1 * vectors / 2 + 1.75


@lower.register
def _(node: nodes.InputGradient, b: Builder) -> None:
    if tiles := _tiles(b, node):
        return winograd.correlate(b, node, tiles, _margins(b, node))
    if _hands_out(node.of) and (tiles := _tiles(b, node.of)):
        tiles = tiles.banded(b, node.shape[0] + node.of.shape[0], 1)
        if tiles.band == tiles.counts:
            return winograd.hand_back(b, node, tiles)
    weight, window = b.layout(node.inputs[1]), node.of.window
    change = b.padded(node.inputs[0], zeros := _margins(b, node))
    if _hands_out(node.of):
        a = _Axes(node.of)
        stage = hand_out(b, node, window, (a.group, *a.places, *a.taps, a.channel), a.sliding)
        share = stage.loop([a.output], _product(b, (change, a.y), (weight, a.w)))
        return b.add_to(stage, b.layouts[node].widened(window.padding), share, a.x)
    weight = _spread_out(b, weight)
    stage, a = b.stage(node), _Axes(node.of, node.shape[1:])
    parts = zip(a.sliding.output, a.sliding.kernel, window.dilation, window.padding, zeros)
    places = (place + tap * -gap + pad[0] + zero[0] for place, tap, gap, pad, zero in parts)
    order = _loop_order(b, a, a.channel, change, weight)
    stage.aim(node.shape, order, [a.x[0], *a.sliding.output])
    term = _product(b, (change, [a.y[0], *places]), (weight, a.w))
    _define(b, stage, node, node.inputs[1], stage.loop((a.output, *a.taps), term))


def _spread_out(b: Builder, weight: Layout) -> Layout:
    """A copy with longer rows, where a column is read often but could not stay in the cache."""
    size, (outputs, *rest) = weight.buffer.dtype.itemsize, weight.shape
    crowding = math.gcd(weight.strides[0] * size, 4096) // 2048  # the fewer sets, the higher
    crowded = len(rest) == 1 and weight.buffer.size * size * crowding > b.target.second_cache
    if not crowded or b.batching.chunk < 8 * b.lanes or halves.pays(b, weight.shape):
        return weight
    wider = b.allocate((outputs, rest[0] + b.lanes), False)
    return b.copy(weight, replace(wider, shape=weight.shape))


def hand_out(
    b: Builder, node: nodes.Node, window: Window, axes: tuple[Axis, ...], sliding: Sliding
) -> Stage:
    """A stage in which each window adds to the inputs that it covers, which start from zero."""
    b.start_from_zero(node, window.padding)
    stage = b.stage(node)
    stage.axes, stage.shape = b.loops(axes, node.batched), None
    stage.serial = sliding.places + sliding.taps
    return stage
