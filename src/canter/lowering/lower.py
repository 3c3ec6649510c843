"""A graph's tasks, in an order that computes it."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from canter.codegen.target import Target
from canter.codegen.values import FLOAT64
from canter.graph import nodes
from canter.graph.trace import OUTPUT, Graph
from canter.kernels.protocol import Space
from canter.kernels.transfer import Deliver
from canter.lowering import pools, products, views  # noqa: F401 - they add their rules
from canter.lowering.assignments import assign, report
from canter.lowering.batching import Batching, candidates
from canter.lowering.builder import Builder
from canter.lowering.feeds import Feed, Form
from canter.lowering.layout import Buffer, Layout
from canter.lowering.rules import lower
from canter.lowering.tasks import Phase, Stage, Task


@dataclass(frozen=True)
class Lowered:
    batching: Batching
    tasks: list[Task]
    guard: Buffer | None = None
    """The loss, if it has to be checked before any lasting array is written."""
    settings: int = 0
    feeds: tuple[Feed, ...] = ()

    def cycles(self, target: Target) -> float:
        """An estimate for one full batch on one core."""
        turns = {Phase.SWEEP: self.batching.chunks}
        work = ((task.routine, turns.get(task.phase, 1)) for task in self.tasks)
        return sum(routine.cycles(target) * count for routine, count in work if routine)


def lower_graph(graph: Graph, forms: Mapping[int, Form], rows: int, target: Target) -> Lowered:
    """For batches of up to `rows`, in the layout that is estimated to be the faster one."""
    options = [
        _lower(Builder(graph, forms, batching, target))
        for batching in candidates(graph, forms, rows, target)
    ]
    return min(options, key=lambda option: option.cycles(target)) if options[1:] else options[0]


def _lower(b: Builder) -> Lowered:
    graph, order = b.graph, b.graph.nodes()
    _find_margins(b, order)
    for node in order:
        fed = b.feeds.get(node.inputs[0]) if node.inputs else None
        if feed := fed and fed.through(node):
            b.feeds[node] = feed
        else:
            lower(node, b)
    if graph.output:
        rows = b.rows(graph.output)
        routine = Deliver(OUTPUT, math.prod(rows.shape), rows.row_strides[1], b.batching.chunk)
        b.call("deliver", routine, [rows.buffer])
    loss = Layout(Buffer(1, FLOAT64, Space.STEP), (), ())
    reported = report(b, loss, graph.loss) if graph.loss else None
    targets = {b.layout(stored): value for stored, value in graph.assignments.items()}
    assign(b, targets, reported if graph.guarded else None)
    tasks = _needed(b, {loss.buffer, *(target.buffer for target in targets)})
    guard = loss.buffer if graph.guarded else None
    return Lowered(b.batching, tasks, guard, graph.settings, tuple(b.gathered))


def _find_margins(b: Builder, order: list[nodes.Node]) -> None:
    for node in order:
        for source, wanted in products.wanted_margins(b, node).items():
            widest = np.maximum(b.margins.get(source, 0), wanted).tolist()
            b.margins[source] = tuple(map(tuple, widest))


def _needed(b: Builder, needed: set[Buffer]) -> list[Task]:
    """The tasks without the stores that no one reads."""
    tasks = []
    listed: list[Stage | Task] = [*b.feeding, *b.work]
    for item in sorted(listed, key=lambda item: item.phase)[::-1]:
        task = item.task(b.graph.dtype, needed) if isinstance(item, Stage) else item
        if task and (not task.writes or task.writes & needed):
            tasks.append(task)
            needed |= task.reads
    return list(_unrolled(tasks[::-1]))


def _unrolled(tasks: list[Task]) -> Iterator[Task]:
    for _, neighbours in itertools.groupby(tasks, key=lambda task: id(task.bands)):
        group = list(neighbours)
        for band in group[0].bands or [()]:
            yield from (replace(task, band=band) for task in group)
