"""Dense products and convolutions, with both gradients: one sum, with its axes in three roles."""

import math
from dataclasses import dataclass

from canter.formula.expr import ZERO, Expr, apply, leaf
from canter.graph import nodes
from canter.graph.window import Padding, Window
from canter.kernels.nest import Axis, Index
from canter.lowering.builder import Builder
from canter.lowering.layout import Layout
from canter.lowering.rules import lower
from canter.lowering.tasks import Stage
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
        return cls(
            window, places, tuple(Axis(f"tap {n}", size) for n, size in enumerate(window.kernel))
        )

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
    """`y[group, output, places] += x[group, channel, places + taps] * w[group, output, channel, taps]`."""

    def __init__(self, node: nodes.Product, sizes: Shape | None = None) -> None:
        outputs, channels = node.inputs[1].shape[:2]
        self.group = Axis("group", node.groups)
        self.output, self.channel = (
            Axis("output", outputs // node.groups),
            Axis("channel", channels),
        )
        self.sliding = Sliding.over(node.window, sizes or node.shape[1:])
        self.places, self.taps = self.sliding.places, self.sliding.taps
        output, channel = (
            Index.of(self.group) * a.size + Index.of(a) for a in (self.output, self.channel)
        )
        self.x = [channel, *self.sliding.input]
        self.y = [output, *self.sliding.output]
        self.w = [output, Index.of(self.channel), *self.sliding.kernel]


def aim(stage: Stage, shape: Shape, axes: tuple[Axis, ...], coordinates: list[Index]) -> None:
    """Let `stage` reach the elements of `shape` through other loops than its own."""
    stage.axes = axes
    stage.coordinates = tuple(c for c, size in zip(coordinates, shape) if size != 1)


def _loop_order(b: Builder, a: _Axes, made: Axis, read: Layout, weight: Layout) -> tuple[Axis, ...]:
    """The larger factor is outermost: it is read once, and each thread reads only its part."""
    if weight.buffer.size > read.buffer.size:
        return (a.group, made, b.panel, *a.places, b.sample)
    return (b.panel, a.group, *a.places, made, b.sample)


def _product(b: Builder, *factors: tuple[Layout, list[Index]]) -> Expr:
    return apply("mul", *(b.element(*factor) for factor in factors))


def gradient_margins(node: nodes.Product) -> Padding | None:
    """The zeros around the result's gradient that let each input collect its own.

    None where most terms would be zeros, and it is better to hand the gradient out.
    """
    window, x = node.window, node.inputs[0]
    waste = math.prod(x.shape[1:]) / math.prod(node.shape[1:])
    if any(stride > 1 for stride in window.stride) or waste > 1.1 + 4 * node.groups / node.shape[0]:
        return None
    return tuple(
        (max(span - 1 - a, 0), max(span - 1 - z, 0))
        for span, (a, z) in zip(window.spans, window.padding)
    )


@lower.register
def _(node: nodes.Product, b: Builder) -> None:
    x, weight, a = (
        b.padded(node.inputs[0], node.window.padding),
        b.layout(node.inputs[1]),
        _Axes(node),
    )
    stage = b.stage(node)
    aim(stage, node.shape, _loop_order(b, a, a.output, x, weight), a.y)
    b.define(stage, node, stage.loop((a.channel, *a.taps), _product(b, (x, a.x), (weight, a.w))))


@lower.register
def _(node: nodes.WeightGradient, b: Builder) -> None:
    change, source = b.layout(node.inputs[0]), node.inputs[1]
    x = b.rows(source) if _wants_rows(b, node) else b.padded(source, node.of.window.padding)
    stage, a = b.stage(node), _Axes(node.of)
    aim(stage, node.shape, (a.group, a.output, a.channel, *a.taps), a.w)
    b.define(stage, node, stage.loop(b.loops(a.places), _product(b, (change, a.y), (x, a.x))))


def _wants_rows(b: Builder, node: nodes.WeightGradient) -> bool:
    """Whether a dense layer's input is worth transposing, to spare adding up lanes for each weight."""
    if node.of.window.kernel or not b.batching.in_lanes:
        return False
    (outputs, inputs), vectors = node.shape, b.batching.chunk / b.lanes
    turning = 0 if node.inputs[1] in b.feeds else 3 * vectors / outputs
    return vectors / 2 * round_up(inputs, b.lanes) / inputs + turning < 1.1 * vectors / 2 + 1.75


@lower.register
def _(node: nodes.InputGradient, b: Builder) -> None:
    weight, window, margins = b.layout(node.inputs[1]), node.of.window, gradient_margins(node.of)
    if margins is None:
        change, a = b.layout(node.inputs[0]), _Axes(node.of)
        stage = hand_out(b, node, window, (a.group, *a.places, *a.taps, a.channel), a.sliding)
        add_to(
            b,
            stage,
            node,
            window,
            a.x,
            stage.loop([a.output], _product(b, (change, a.y), (weight, a.w))),
        )
        return
    change, a = b.padded(node.inputs[0], margins), _Axes(node.of, node.shape[1:])
    parts = zip(a.sliding.output, a.sliding.kernel, window.dilation, window.padding, margins)
    origin = [
        a.y[0],
        *(place + tap * -gap + pad[0] + margin[0] for place, tap, gap, pad, margin in parts),
    ]
    stage = b.stage(node)
    aim(
        stage, node.shape, _loop_order(b, a, a.channel, change, weight), [a.x[0], *a.sliding.output]
    )
    b.define(
        stage, node, stage.loop((a.output, *a.taps), _product(b, (change, origin), (weight, a.w)))
    )


def hand_out(
    b: Builder, node: nodes.Node, window: Window, axes: tuple[Axis, ...], sliding: Sliding
) -> Stage:
    """A stage in which each window adds to the inputs that it covers, which start from zero."""
    whole = b.allocate((node.shape[0], *window.padded(node.shape[1:])), node.batched)
    b.layouts[node] = whole.widened(tuple((-a, -z) for a, z in window.padding))
    phase = b.phase(node.batched, b.ready(node.inputs))
    b.store(b.open("clear", whole.shape, node.batched, phase), whole, ZERO)
    stage = b.stage(node)
    stage.axes, stage.shape, stage.serial = (
        b.loops(axes, node.batched),
        None,
        sliding.places + sliding.taps,
    )
    return stage


def add_to(
    b: Builder, stage: Stage, node: nodes.Node, window: Window, where: list[Index], share: Expr
) -> None:
    whole = b.layouts[node].widened(window.padding)
    b.store(stage, whole, apply("add", leaf(whole.at(b.row, where)), share), where)
