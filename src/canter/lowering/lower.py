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
from canter.kernels.nest import indexed
from canter.kernels.protocol import Space
from canter.kernels.transfer import Deliver
from canter.lowering import pools, products  # noqa: F401 - both add their rules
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
        return sum(
            t.routine.cycles(target) * turns.get(t.phase, 1) for t in self.tasks if t.routine
        )


def lower_graph(graph: Graph, forms: Mapping[int, Form], rows: int, target: Target) -> Lowered:
    """For batches of up to `rows`, in the layout that is estimated to be the faster one."""
    options = [
        _lower(Builder(graph, forms, batching, target))
        for batching in candidates(graph, rows, target)
    ]
    return min(options, key=lambda option: option.cycles(target)) if options[1:] else options[0]


def _lower(b: Builder) -> Lowered:
    graph, order = b.graph, b.graph.nodes()
    loss = Layout(Buffer(1, FLOAT64, Space.STEP), (), ())
    _find_margins(b, order)
    for node in order:
        feed = (
            b.feeds[node.inputs[0]].through(node)
            if node.inputs and node.inputs[0] in b.feeds
            else None
        )
        if feed:
            b.feeds[node] = feed
        else:
            lower(node, b)
    if graph.output:
        rows = b.rows(graph.output)
        b.call(
            "deliver",
            Deliver(OUTPUT, math.prod(rows.shape), rows.row_strides[1], b.batching.chunk),
            [rows.buffer],
        )
    reported = _assign(b, {loss: graph.loss}, -1) if graph.loss else -1
    targets = {b.layout(stored): value for stored, value in graph.assignments.items()}
    _assign(b, targets, reported if graph.guarded else -1)
    tasks = _needed(b, {loss.buffer, *(target.buffer for target in targets)})
    return Lowered(
        b.batching, tasks, loss.buffer if graph.guarded else None, graph.settings, tuple(b.gathered)
    )


def _find_margins(b: Builder, order: list[nodes.Node]) -> None:
    for node in order:
        if wanted := products.margins(b, node):
            widest = np.maximum(b.margins.get(node.inputs[0], 0), wanted).tolist()
            b.margins[node.inputs[0]] = tuple(map(tuple, widest))


def _assign(b: Builder, targets: Mapping[Layout, nodes.Node], after: int) -> int:
    """Write values to lasting memory: in the stage that computes them, where that is safe.

    It is safe once the work up to `after` is done, and no one else needs the old values any more.
    Gives the place of the last stage that was used.
    """
    sources = {target: b.layout(value) for target, value in targets.items()}
    for target, source in sources.items():
        if source.buffer.array is not None:  # it might be overwritten itself
            sources[target] = b.copy(source, b.allocate(source.shape, False))
    last_reader: dict[Buffer, tuple[Phase, int]] = {}
    for place, item in enumerate(b.work):
        for buffer in item.reads:
            last_reader[buffer] = max(
                last_reader.get(buffer, (item.phase, place)), (item.phase, place)
            )
    last_phase = Phase.SWEEP if b.batching.chunks == 1 else Phase.AFTER
    for target, value in targets.items():
        source = sources[target]
        place = b.writers[source.buffer]
        stage = b.work[place]
        if (
            isinstance(stage, Stage)
            and value in stage.values
            and source.buffer not in b.unjoined
            and (stage.phase, place)
            >= max((last_phase, after + 1), last_reader.get(target.buffer, (last_phase, 0)))
            and _reads_in_step(b, stage, target)
        ):
            b.store(stage, target, stage.values[value])
        elif (
            isinstance(stage, Task) and stage.routine is None and target.buffer.space is Space.STEP
        ):
            _copy_after(b, place, source, target)
        else:
            b.copy(source, target, last_phase)
    return max((b.writers[target.buffer] for target in targets), default=-1)


def _copy_after(b: Builder, place: int, source: Layout, target: Layout) -> None:
    """Like `Builder.copy`, but listed right after the work at `place`."""
    b.copy(source, target, b.work[place].phase)
    b.work.insert(place + 1, b.work.pop())
    b.writers = {buffer: old + (old > place) for buffer, old in b.writers.items()} | {
        target.buffer: place + 1
    }


def _reads_in_step(b: Builder, stage: Stage, target: Layout) -> bool:
    """Whether `stage` reads nothing of `target` but the element that it is about to write."""
    own = target.at(b.row, stage.at(target.shape))
    summed = (getattr(value, "operand", None) for value in indexed(stage.update))
    return target.buffer not in summed and all(
        a == own for a in stage.accesses() if a.operand is target.buffer
    )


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
