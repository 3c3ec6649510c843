"""How each operation that slides no window is computed."""

import math
from functools import singledispatch

from canter.formula.expr import ZERO, Expr, replace_leaves
from canter.graph import nodes
from canter.graph.nodes import Node
from canter.kernels.lookup import Lookup, LookupGradient
from canter.kernels.nest import Axis, Index
from canter.lowering import sums
from canter.lowering.builder import Builder
from canter.lowering.feeds import Feed
from canter.lowering.layout import Buffer, Layout, squeezed
from canter.lowering.tasks import Stage, is_short
from canter.memory import Shape


@singledispatch
def lower(node: Node, b: Builder) -> None:
    """Add the work that computes `node`."""
    assert not node.inputs or isinstance(node, nodes.Noise), f"no rule for {node}"


@lower.register
def _(node: nodes.Input, b: Builder) -> None:
    b.feeds[node] = Feed.of(node, b.forms[node.slot])


def _spelled_out(b: Builder, stage: Stage, formula: Expr, coordinates: list[Index]) -> Expr:
    return replace_leaves(
        formula, lambda source: stage.values.get(source) or b.read(source, coordinates)
    )


@lower.register
def _(node: nodes.Map, b: Builder) -> None:
    stage = b.host(node)
    b.define(stage, node, _spelled_out(b, stage, node.formula, stage.at(node.shape)))


@lower.register
def _(node: nodes.Reduce, b: Builder) -> None:
    pairs = enumerate(zip(node.domain, node.shape))
    axes = {place: Axis(f"reduced {place}", size) for place, (size, kept) in pairs if size != kept}
    reduced = b.loops(list(axes.values()), node.over_batch)
    joins = not node.over_batch and is_short(reduced, node.formula)
    stage = b.host(node) if joins else b.stage(node)
    coordinates = [
        Index.of(axes[place]) if place in axes else c
        for place, c in enumerate(stage.at(node.shape))
    ]
    term = _spelled_out(b, stage, node.formula, coordinates)
    total = (
        stage.unroll(reduced, term, node.kind) if joins else stage.loop(reduced, term, node.kind)
    )
    b.define(stage, node, total)


@lower.register(nodes.Reshape)
@lower.register(nodes.Detach)
def _(node: Node, b: Builder) -> None:
    (source,) = node.inputs
    layout = b.layout(source)
    view = layout.reshaped(node.shape) or b.dense(layout).reshaped(node.shape)
    assert view
    b.layouts[node] = view
    stage = b.writer(view)
    if isinstance(stage, Stage) and source in stage.values and squeezed(node.shape) == stage.shape:
        stage.values[node] = stage.values[source]


@lower.register
def _(node: nodes.Transpose, b: Builder) -> None:
    b.layouts[node] = b.layout(node.inputs[0]).transposed(node.order)


@lower.register
def _(node: nodes.Take, b: Builder) -> None:
    source, runs = b.layout(node.inputs[0]), []
    places, start = node.places, 0
    while start < len(places):
        stop = min(start + 2, len(places))
        step = places[stop - 1] - places[start]
        while stop < len(places) and places[stop] - places[stop - 1] == step:
            stop += 1
        runs.append(source.sliced(places[start], step, stop - start))
        start = stop
    b.layouts[node] = runs[0] if len(runs) == 1 else _joined(b, node, runs)


@lower.register
def _(node: nodes.Concat, b: Builder) -> None:
    b.layouts[node] = _joined(b, node, [b.layout(part) for part in node.inputs])


def _joined(b: Builder, node: Node, parts: list[Layout]) -> Layout:
    whole, start = b.allocate_framed(node.shape, node.batched, b.margins.get(node, ())), 0
    phase = b.phase(node.batched, parts)
    for part in parts:
        b.copy(part, whole.sliced(start, 1, part.shape[0]), phase)
        start += part.shape[0]
    return whole


def _table_work(
    b: Builder, indices: Node, table: Shape, values: Layout
) -> tuple[list[Buffer], list[int]]:
    """The operands but for the table, and the sizes, which both table kernels share."""
    rows = b.indices(indices, table[0])
    strides = rows.row_strides[1], values.row_strides[1]
    sizes = [*table, math.prod(indices.shape), *strides, b.batching.chunk, b.batching.panel]
    return [rows.buffer, values.buffer], sizes


@lower.register
def _(node: nodes.Lookup, b: Builder) -> None:
    table, values = b.dense(b.layout(node.inputs[0])), b.allocate_rows(node.shape)
    buffers, sizes = _table_work(b, node.inputs[1], table.shape, values)
    b.call("Lookup", Lookup(*sizes), [table.buffer, *buffers], values.buffer)
    b.in_rows[node], b.layouts[node] = values, b.turned(values, to_panels=True)


@lower.register
def _(node: nodes.LookupGradient, b: Builder) -> None:
    buffers, sizes = _table_work(b, node.inputs[1], node.shape, b.rows(node.inputs[0]))
    parts = sums.for_shard(b, b.open("clear", node.shape, False), node.shape, ZERO)
    routine = LookupGradient(*sizes, *parts.strides[:1])
    b.call("LookupGradient", routine, [parts.buffer, *buffers], parts.buffer)
    stage, total = sums.over_shards(b, parts)
    b.hold(stage, node, total)
