"""Writing results to memory that lasts: in the stage that computes them, wherever that is safe."""

from collections.abc import Mapping

from canter.graph.nodes import Node
from canter.kernels.nest import indexed
from canter.lowering.builder import Builder
from canter.lowering.layout import Buffer, Layout
from canter.lowering.tasks import Phase, Stage, Task

Moment = tuple[Phase, int]
"""A phase, and a place in the list of work."""


def report(b: Builder, target: Layout, loss: Node) -> Moment:
    """Write the loss as early as possible, since updates wait for it. Gives that moment."""
    joining = b.writer(b.layout(loss))
    assign(b, {target: loss})
    if isinstance(joining, Task) and joining.routine is None:
        place = b.work.index(joining) + 1
        b.work.insert(place, b.work.pop())
        b.writers = {buffer: old + (old >= place) for buffer, old in b.writers.items()}
        b.writers[target.buffer] = place
    return b.last_phase, b.writers[target.buffer]


def assign(b: Builder, targets: Mapping[Layout, Node], after: Moment | None = None) -> None:
    """No target is written before the work `after` is done, or while its old values are needed."""
    sources = {target: b.layout(value) for target, value in targets.items()}
    for target, source in sources.items():
        if not source.buffer.is_scratch:  # it might be overwritten itself
            sources[target] = b.copy(source, b.allocate(source.shape, False))
    earliest = (after[0], after[1] + 1) if after else (b.last_phase, 0)
    last_read = _last_reads(b)
    for target, value in targets.items():
        source = sources[target]
        stage = b.writer(source)
        if (
            isinstance(stage, Stage)
            and value in stage.values
            and source.buffer not in b.unjoined
            and (stage.phase, b.writers[source.buffer])
            >= max(earliest, last_read.get(target.buffer, earliest))
            and _reads_in_step(b, stage, target)
        ):
            b.store(stage, target, stage.values[value])
        else:
            b.copy(source, target, b.last_phase)


def _last_reads(b: Builder) -> dict[Buffer, Moment]:
    in_time = sorted(enumerate(b.work), key=lambda pair: pair[1].phase)
    return {buffer: (item.phase, place) for place, item in in_time for buffer in item.reads}


def _reads_in_step(b: Builder, stage: Stage, target: Layout) -> bool:
    """Whether `stage` reads nothing of `target` but the element that it is about to write."""
    own = target.at(b.row, stage.at(target.shape))
    summed = (getattr(value, "operand", None) for value in indexed(stage.update))
    reads = (access for access in stage.accesses() if access.operand is target.buffer)
    return target.buffer not in summed and all(access == own for access in reads)
