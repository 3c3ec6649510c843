"""A large dense layer's weight gradient, taken once for the whole batch.

Keeping both factors of every chunk then moves less memory than a sum for each shard would.
"""

import math

from canter.formula.expr import ZERO, apply, leaf
from canter.graph import nodes
from canter.kernels.nest import OWN_ROW, Axis, Index, Word
from canter.kernels.protocol import Context
from canter.lowering import halves
from canter.lowering.builder import Builder
from canter.lowering.layout import Layout
from canter.lowering.tasks import Phase


def suits(b: Builder, node: nodes.WeightGradient) -> bool:
    batching = b.batching
    if node.of.window.kernel or node.of.groups > 1 or halves.pays(b, node.shape):
        return False
    kept = batching.chunks * batching.rows * sum(node.shape)
    sums = batching.shards * math.prod(node.shape)
    cached = b.target.second_cache // b.dtype.itemsize
    return batching.shards > 1 and sums > 2 * max(kept, cached)


def weight_gradient(b: Builder, node: nodes.WeightGradient) -> None:
    change, x = (_kept(b, factor) for factor in node.inputs)
    stage = b.open("WeightGradient", node.shape, False, Phase.AFTER)
    row, (output, column) = Axis("row", x.shape[0], Context.COUNT), stage.at(node.shape)
    stage.aimed = True
    factors = b.element(change, [Index.of(row), output]), b.element(x, [Index.of(row), column])
    total = stage.loop([row], apply("mul", *factors))
    if b.graph.distributed:  # a process that has run out of rows still adds up one
        total = apply("where", apply("lt", ZERO, leaf(Word(Context.COUNT))), total, ZERO)
    b.hold(stage, node, total)


def _kept(b: Builder, node: nodes.Node) -> Layout:
    """`(rows of the batch, features)`, to which each chunk copies its own."""
    source, rows = b.rows(node), b.batching.rows
    stride, shape = source.row_strides[1], (b.batching.chunks * rows, *node.shape)
    whole = Layout(b.allocate((shape[0], stride), False).buffer, shape, (stride, 1))
    row, feature = Axis("row", rows, Context.ROWS), Axis("feature", node.shape[0])
    value = leaf(source.at((Index(), Index.of(row)), [Index.of(feature)]))
    where = [Index.of(row) + Index.of(OWN_ROW), Index.of(feature)]
    b.store(b.nest("keep", (row, feature)), whole, value, where)
    return whole
