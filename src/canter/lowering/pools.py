"""Pooling and its gradient."""

import math
from functools import reduce
from typing import Any

import numpy as np

from canter.formula.expr import Expr, constant, leaf
from canter.formula.tracing import Formula, expression
from canter.graph import nodes
from canter.kernels.nest import Axis, Index, Place
from canter.lowering.builder import Builder
from canter.lowering.products import Sliding, hand_out
from canter.lowering.rules import lower
from canter.lowering.tasks import Stage, is_short
from canter.lowering.winograd_pools import join_transform, tap_rank


class _Axes:
    def __init__(self, node: nodes.Pool) -> None:
        self.node, self.channel = node, Axis("channel", node.shape[0])
        self.sliding = Sliding.over(node.window, node.shape[1:])
        self.x = [Index.of(self.channel), *self.sliding.input]
        self.y = [Index.of(self.channel), *self.sliding.output]

    def stage(self, b: Builder, node: nodes.Node) -> Stage:
        stage = b.stage(node)
        stage.aim(node.shape, b.loops([self.channel, *self.sliding.places], node.batched), self.y)
        return stage

    def candidate(self, b: Builder) -> Any:
        return Formula(b.element(b.padded(self.node.inputs[0], self.node.window.padding), self.x))

    def unless_padding(self, value: Any) -> Expr:
        """`value`, or minus infinity where the tap lies in the padding."""
        sizes, padding = self.node.inputs[0].shape[1:], self.node.window.padding
        for index, size, (before, after) in zip(self.sliding.input, sizes, padding):
            if before or after:
                place = Formula(leaf(Place(index)))
                value = np.where((place >= before) & (place < before + size), value, -math.inf)
        return expression(value)

    def rank(self) -> Any:
        return Formula(leaf(Place(tap_rank(self.sliding.kernel, self.node.window.kernel))))

    def share(self, b: Builder) -> Any:
        """1 over the number of real inputs in the window."""
        window, sizes = self.node.window, self.node.inputs[0].shape[1:]
        if not any(map(any, window.padding)):
            return Formula(constant(1 / math.prod(window.kernel)))
        counts = []
        for axis, size in enumerate(sizes):
            starts = np.arange(self.node.shape[1 + axis]) * window.stride[axis]
            taps = np.arange(window.kernel[axis]) * window.dilation[axis] - window.padding[axis][0]
            places = np.add.outer(starts, taps)
            counts.append(((places >= 0) & (places < size)).sum(1))
        return Formula(b.element(b.constant(1 / reduce(np.multiply.outer, counts)), self.y))


@lower.register
def _(node: nodes.Pool, b: Builder) -> None:
    a = _Axes(node)
    x = a.candidate(b)
    stage = a.stage(b, node)
    if node.kind == "max":
        if is_short(a.sliding.taps, x.expr):
            join_transform(b, stage, node, a.sliding.places, a.sliding.taps, x.expr)
        b.define(stage, node, stage.fold(a.sliding.taps, a.unless_padding(x), "max"))
    else:
        total = Formula(stage.fold(a.sliding.taps, x.expr, "add"))
        b.define(stage, node, expression(total * a.share(b)))


@lower.register
def _(node: nodes.Winner, b: Builder) -> None:
    (pool,) = node.inputs
    assert isinstance(pool, nodes.Pool)
    a, stage = _Axes(pool), b.writer(b.layout(pool))
    x = a.candidate(b)

    def ranks(best: Expr) -> Expr:
        return a.unless_padding(np.where((x == Formula(best)) | np.isnan(x), a.rank(), -math.inf))

    if isinstance(stage, Stage) and not stage.reduced and is_short(a.sliding.taps, x.expr):
        b.define(stage, node, stage.unroll(a.sliding.taps, ranks(stage.values[pool]), "max"))
    else:
        stage = a.stage(b, node)
        b.define(stage, node, stage.loop(a.sliding.taps, ranks(b.read(pool, a.y)), "max"))


@lower.register
def _(node: nodes.PoolGradient, b: Builder) -> None:
    a, window = _Axes(node.of), node.of.window
    change, *winner = (Formula(b.element(b.layout(source), a.y)) for source in node.inputs)
    share = np.where(winner[0] == a.rank(), change, 0) if winner else change * a.share(b)
    share = expression(share)
    axes = (a.channel, *(axis for pair in zip(a.sliding.places, a.sliding.taps) for axis in pair))
    if window.overlaps or any(map(any, window.padding)):
        stage = hand_out(b, node, window, axes, a.sliding)
        return b.add_to(stage, b.layouts[node].widened(window.padding), share, a.x)
    stage = b.stage(node)
    stage.aim(node.shape, b.loops(axes, node.batched), a.x)
    b.define(stage, node, share)
    if math.prod(node.of.shape + window.kernel) < math.prod(node.shape):
        # What no window covers stays zero, and the stage does not come by it.
        b.layouts[node].buffer.zeroed, stage.shape = True, None
