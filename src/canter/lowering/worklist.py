"""The stages and tasks of a program under construction, in an order that computes it."""

import math
from collections.abc import Iterable, Sequence

from canter.codegen.target import Target
from canter.formula.expr import ZERO, Expr, apply, leaf
from canter.graph.trace import Graph
from canter.kernels.nest import Axis, Index
from canter.kernels.protocol import Context, Routine, Space
from canter.kernels.transpose import Transpose
from canter.lowering.allocation import Allocator
from canter.lowering.batching import Batching
from canter.lowering.layout import Buffer, Layout, squeezed
from canter.lowering.tasks import Phase, Stage, Task
from canter.memory import Shape


class Worklist(Allocator):
    def __init__(self, graph: Graph, batching: Batching, target: Target) -> None:
        super().__init__(graph.dtype, batching, target)
        # A process may run out of rows before the others, and then has no panel at all.
        varies = batching.panels > 1 or graph.distributed
        self.panel = Axis("panel", batching.panels, Context.PANELS if varies else None)
        self.sample = Axis("sample", batching.panel)
        self.row = (Index.of(self.panel), Index.of(self.sample))
        self.work: list[Stage | Task] = []
        self.writers: dict[Buffer, int] = {}
        """The place in `work` of the last item that writes each buffer."""
        self.unjoined: list[Buffer] = []
        """Sums that still lack the other processes' parts."""
        self.last_phase = Phase.SWEEP if batching.chunks == 1 else Phase.AFTER

    def writer(self, layout: Layout) -> Stage | Task | None:
        return self.work[self.writers[layout.buffer]] if layout.buffer in self.writers else None

    def phase(self, batched: bool, sources: Iterable[Layout]) -> Phase:
        """The earliest in which something can be computed from `sources`."""
        if batched or self.batching.chunks == 1:
            return Phase.SWEEP
        return max((item.phase for item in map(self.writer, sources) if item), default=Phase.BEFORE)

    # Tasks

    def add(self, task: Task) -> None:
        self.work.append(task)
        self.writers |= dict.fromkeys(task.writes, len(self.work) - 1)

    def call(self, label: str, routine: Routine, buffers: list[Buffer], *writes: Buffer) -> None:
        self.add(Task(label, Phase.SWEEP, routine, buffers, set(writes)))

    def join_processes(self, sources: Iterable[Layout]) -> None:
        """If any of `sources` is an unjoined sum, join all that there are in one exchange."""
        if any(layout.buffer in self.unjoined for layout in sources):
            buffers, self.unjoined = self.unjoined, []
            self.add(Task("join processes", self.last_phase, None, buffers, set(buffers)))

    def turning(
        self, source: Layout, to_panels: bool, by_columns: bool = False
    ) -> tuple[Layout, list[Task]]:
        """Rows in the batching's own layout, or the other way round; and the tasks for that."""
        size, batching = math.prod(source.shape), self.batching
        if size == 1 or not batching.in_lanes:
            return source, []
        target = (self.allocate_panels if to_panels else self.allocate_rows)(source.shape)
        rows, panels = (source, target) if to_panels else (target, source)
        sizes = size, rows.row_strides[1], batching.panel, batching.panels
        routine = Transpose(*sizes, to_panels, by_columns)
        buffers = [rows.buffer, panels.buffer]
        return target, [Task("transpose", Phase.SWEEP, routine, buffers, {target.buffer})]

    def turned(self, source: Layout, to_panels: bool) -> Layout:
        target, tasks = self.turning(source, to_panels)
        for task in tasks:
            self.add(task)
        return target

    # Stages

    def loops(self, axes: Sequence[Axis], batched: bool = True) -> tuple[Axis, ...]:
        """`axes` with those of the batch, in the order of memory."""
        if not batched:
            return tuple(axes)
        if self.batching.in_lanes:
            return (self.panel, *axes, self.sample)
        return (self.panel, self.sample, *axes)

    def open(self, label: str, shape: Shape, batched: bool, phase: Phase = Phase.SWEEP) -> Stage:
        """A new stage with one loop for each axis of `shape`."""
        axes = [Axis(f"axis {number}", size) for number, size in enumerate(squeezed(shape))]
        loops, coordinates = self.loops(axes, batched), tuple(map(Index.of, axes))
        self.work.append(stage := Stage(label, phase, loops, squeezed(shape), batched, coordinates))
        return stage

    def nest(self, label: str, axes: tuple[Axis, ...], phase: Phase = Phase.SWEEP) -> Stage:
        """A new stage with these loops, which nothing joins unless it is aimed."""
        self.work.append(stage := Stage(label, phase, axes, None, True, ()))
        return stage

    def element(self, layout: Layout, coordinates: Sequence[Index]) -> Expr:
        return leaf(layout.at(self.row, coordinates))

    def store(
        self, stage: Stage, layout: Layout, value: Expr, where: Sequence[Index] | None = None
    ) -> None:
        where = stage.at(layout.shape) if where is None else where
        stage.stores[layout.at(self.row, where)] = value
        latest = self.work[-1] is stage
        self.writers[layout.buffer] = len(self.work) - 1 if latest else self.work.index(stage)

    def clear(self, layout: Layout, phase: Phase = Phase.SWEEP) -> None:
        stage = self.open("clear", layout.shape, layout.buffer.space is Space.TEAM, phase)
        self.store(stage, layout, ZERO)
        stage.shape = None

    def add_to(self, stage: Stage, layout: Layout, share: Expr, where: Sequence[Index]) -> None:
        self.store(stage, layout, apply("add", self.element(layout, where), share), where)

    def copy(self, source: Layout, target: Layout, phase: Phase | None = None) -> Layout:
        self.join_processes([source])
        batched = target.buffer.space is Space.TEAM
        phase = self.phase(batched, [source]) if phase is None else phase
        stage = self.open("copy", target.shape, batched, phase)
        self.store(stage, target, self.element(source, stage.at(target.shape)))
        stage.shape = None
        return target

    def dense(self, layout: Layout) -> Layout:
        """The same elements as `allocate` would lay them out: where they are, or in a copy."""
        fresh = self.allocate(layout.shape, layout.buffer.space is Space.TEAM)
        steps = zip(layout.strides, fresh.strides, layout.shape)
        alike = all(stride == wanted or size == 1 for stride, wanted, size in steps)
        if alike and (layout.offset, layout.row_strides) == (0, fresh.row_strides):
            return layout
        return self.copy(layout, fresh)
