"""Operations that only rearrange elements: as views of the same memory, wherever that can be."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from canter.codegen.values import INT64
from canter.graph import nodes
from canter.graph.nodes import Node
from canter.kernels.picking import Pick
from canter.lowering.builder import Builder
from canter.lowering.layout import Layout, squeezed
from canter.lowering.rules import lower
from canter.lowering.tasks import Stage, Task

_MOST_RUNS = 4
"""Each evenly spaced run of places takes a kernel. For more, one kernel reads them from a table."""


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
    source = b.layout(node.inputs[0])
    runs = [source.sliced(*run) for run in _runs(node.places)]
    if len(runs) > _MOST_RUNS:
        b.layouts[node] = _picked(b, node, b.dense(source))
    else:
        b.layouts[node] = runs[0] if len(runs) == 1 else _joined(b, node, runs)


@lower.register
def _(node: nodes.Concat, b: Builder) -> None:
    b.layouts[node] = _joined(b, node, [b.layout(part) for part in node.inputs])


def _runs(places: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The first place, the step and the length of each evenly spaced run."""
    start = 0
    while start < len(places):
        stop = min(start + 2, len(places))
        step = places[stop - 1] - places[start]
        while stop < len(places) and places[stop] - places[stop - 1] == step:
            stop += 1
        yield places[start], step, stop - start
        start = stop


def _joined(b: Builder, node: Node, parts: list[Layout]) -> Layout:
    whole, start = b.allocate_framed(node.shape, node.batched, b.margins.get(node, ())), 0
    phase = b.phase(node.batched, parts)
    for part in parts:
        b.copy(part, whole.sliced(start, 1, part.shape[0]), phase)
        start += part.shape[0]
    return whole


def _picked(b: Builder, node: nodes.Take, source: Layout) -> Layout:
    target, batching = b.allocate(node.shape, node.batched), b.batching
    count, size = node.shape[0], math.prod(node.shape[1:])
    by_panel, by_row = zip(source.row_strides, target.row_strides)
    if not node.batched:
        routine = Pick(count, size)
    elif batching.in_lanes:
        routine = Pick(count, size * batching.panel, *by_panel, 1, batching.panels)
    else:
        routine = Pick(count, size, *by_row, batching.panel, batching.panels)
    buffers = [source.buffer, target.buffer, b.constant(np.array(node.places), INT64).buffer]
    b.join_processes([source])
    b.add(Task("pick", b.phase(node.batched, [source]), routine, buffers, {target.buffer}))
    return target
