"""The rule that lowers a node, and its cases for inputs, formulas, reductions and tables."""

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
from canter.lowering.layout import Buffer, Layout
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
    coordinates = stage.at(node.shape)
    for place, axis in axes.items():
        coordinates[place] = Index.of(axis)
    term = _spelled_out(b, stage, node.formula, coordinates)
    total = (stage.unroll if joins else stage.loop)(reduced, term, node.kind)
    b.define(stage, node, total)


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
