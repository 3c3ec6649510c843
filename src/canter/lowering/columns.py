"""A dense layer on very wide data: each thread keeps to its own columns of the batch.

It gathers them, multiplies them and updates their weights, so only partial sums pass between cores.
"""

from canter.formula.expr import apply
from canter.graph import nodes
from canter.kernels.nest import Axis, Index
from canter.lowering import halves
from canter.lowering.batching import is_wide
from canter.lowering.builder import Builder


def suit(b: Builder, node: nodes.Product) -> bool:
    whole = b.batching.in_lanes and b.batching.shards == 1 and node.inputs[0] in b.feeds
    return whole and is_wide(node) and not halves.pays(b, node.inputs[1].shape)


def multiply(b: Builder, node: nodes.Product) -> None:
    """In parts whose inputs stay in the cache, and one more for the columns that are left."""
    b.by_columns.add(node.inputs[0])
    x, weight = b.ready(node.inputs)
    output, columns = Axis("output", weight.shape[0]), weight.shape[1]
    count = min(2 * -(-2 * x.buffer.size * b.dtype.itemsize // b.target.second_cache), columns)
    length, left = divmod(columns, count)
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
