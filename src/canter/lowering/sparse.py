"""A dense layer on sparse data multiplies only the entries that are there."""

from dataclasses import replace

import numpy as np

from canter.codegen.values import FLOAT64, INT64
from canter.graph import nodes
from canter.kernels.sparse import Check, Entries, SparseGradient, SparseProduct
from canter.lowering import sums
from canter.lowering.builder import Builder
from canter.lowering.layout import Buffer, Layout
from canter.lowering.tasks import Phase, Task
from canter.memory import round_up

_USES_FOR_A_TABLE = 4
"""Where a batch uses each weight this often, a copy in which outputs lie side by side pays."""


def _entries(b: Builder, x: nodes.Node) -> tuple[Entries, list[Buffer]]:
    """How to read `x`, and the operands for that.

    Centring fills a column, so such columns are gathered like dense data.
    """
    if x in b.sparse:
        return b.sparse[x]
    feed = b.feeds[x]
    entries, operands = b.entries(feed), []
    if feed.scaling:
        shift, scale = feed.scaling
        entries = replace(entries, scaled=True)
        operands.append(b.constant(np.where(shift == 0, scale, 0), FLOAT64).buffer)
    if feed.valid:
        b.gathered.append(feed)
        check = Check(entries, feed.valid, b.dtype)
        b.feeding.append(Task("check", Phase.SWEEP, check, operands.copy(), set()))
    if feed.scaling and len(filled := np.flatnonzero(shift)):
        part = replace(feed, elements=filled, scaling=(shift[filled], scale[filled]))
        rows = b.gather(part, b.allocate_rows(filled.shape))
        entries = replace(entries, filled=len(filled), stride=rows.row_strides[1])
        operands += b.constant(filled, INT64).buffer, rows.buffer
    b.sparse[x] = entries, operands
    return entries, operands


def _sizes(b: Builder, values: Layout) -> tuple[int, int, tuple[int, int, int]]:
    return values.shape[0], b.batching.panel, (*values.row_strides, values.strides[0])


def _table_stride(b: Builder, entries: Entries, outputs: int) -> int:
    """The length of a line of the transposed weights, if they pay. Else 0."""
    uses = entries.typical * b.batching.chunks / entries.columns
    return round_up(outputs, b.lanes) if uses >= _USES_FOR_A_TABLE and outputs >= b.lanes else 0


def multiply(b: Builder, node: nodes.Product) -> None:
    (entries, operands), (weight,) = _entries(b, node.inputs[0]), b.ready(node.inputs[1:])
    outputs, columns = weight.shape
    if stride := _table_stride(b, entries, outputs):
        table = replace(b.allocate((columns, stride), False), shape=(columns, outputs))
        weight, result = b.copy(weight.transposed((1, 0)), table), b.allocate_rows(node.shape)
    else:
        weight, result = b.dense(weight), b.allocate(node.shape, True)
    routine = SparseProduct(entries, *_sizes(b, result), stride)
    b.call("sparse Product", routine, [weight.buffer, result.buffer, *operands], result.buffer)
    b.layouts[node] = b.turned(result, to_panels=True) if stride else result


def weight_gradient(b: Builder, node: nodes.WeightGradient) -> None:
    (entries, operands), (outputs, columns) = _entries(b, node.inputs[1]), node.shape
    stride = _table_stride(b, entries, outputs)
    change = b.rows(node.inputs[0]) if stride else b.dense(b.layout(node.inputs[0]))
    parts = b.allocate_parts((columns, stride) if stride else node.shape, b.batching.shards)
    routine = SparseGradient(entries, *_sizes(b, change), stride, parts.strides[0])
    b.call("sparse gradient", routine, [parts.buffer, change.buffer, *operands], parts.buffer)
    if stride and b.batching.shards > 1:  # added up as they lie, and turned round only once
        summed, (stage, total) = b.allocate_parts((columns, stride), 1), sums.over_shards(b, parts)
        b.store(stage, parts := summed, total)
    if stride:
        parts = replace(parts, shape=(1, columns, outputs)).transposed((0, 2, 1))
    stage, total = sums.over_shards(b, parts)
    b.hold(stage, node, total)
