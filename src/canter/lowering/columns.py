"""A dense layer on very wide data: each thread keeps to its own columns of the batch.

It gathers them, multiplies them and updates their weights, so only partial sums pass between cores.
"""

from canter.formula.expr import apply
from canter.graph import nodes
from canter.kernels.nest import Axis, Index
from canter.lowering import halves
from canter.lowering.batching import is_wide
from canter.lowering.builder import Builder

_LOPSIDED = 32
"""Columns for each output from which adding up lanes costs less than transposing a large batch."""
_RUN_BYTES = 4096
"""Of each row, at a time: a tile's weights then stay in the first cache."""


def suit(b: Builder, node: nodes.Product) -> bool:
    whole = b.batching.in_lanes and b.batching.shards == 1 and node.inputs[0] in b.feeds
    return whole and is_wide(node) and not halves.pays(b, node.inputs[1].shape)


def multiply(b: Builder, node: nodes.Product) -> None:
    """In parts whose inputs stay in the cache, and one more for the columns that are left."""
    b.by_columns.add(node.inputs[0])
    (weight,) = b.ready(node.inputs[1:])
    output, columns = Axis("output", weight.shape[0]), weight.shape[1]
    if columns >= _LOPSIDED * output.size and b.batching.rows >= output.size:
        x, count = b.rows(node.inputs[0]), 2 * -(-columns * b.dtype.itemsize // (2 * _RUN_BYTES))
        length = columns // count // b.lanes * b.lanes
    else:
        x = b.layout(node.inputs[0])
        count = 2 * -(-2 * x.buffer.size * b.dtype.itemsize // b.target.second_cache)
        length = max(columns // count, 1)
    count, left = divmod(columns, length)
    sums = b.allocate((count + bool(left), output.size), True)
    for first, parts, width in [(0, count, length), *[(count, 1, left)] * bool(left)]:
        part, column = Axis("part", parts), Axis("column", width)
        number = Index.of(part) + first
        place = number * length + Index.of(column)
        term = apply("mul", b.element(x, [place]), b.element(weight, [Index.of(output), place]))
        stage = b.nest("Product part", (part, output, b.panel, b.sample))
        b.store(stage, sums, stage.loop([column], term), [number, Index.of(output)])
    stage, part = b.stage(node), Axis("part", sums.shape[0])
    share = b.element(sums, [Index.of(part), *stage.at(node.shape)])
    b.define(stage, node, stage.loop([part], share))
