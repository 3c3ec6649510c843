"""The program under construction: which node lies where, and which stage computes it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from canter.codegen.target import Target
from canter.codegen.values import FLOAT64, INT32, DType
from canter.formula.expr import ONE, ZERO, Expr, apply, leaf
from canter.graph import nodes
from canter.graph.nodes import Node
from canter.graph.trace import Graph
from canter.graph.window import Padding
from canter.kernels.nest import FIRST_ROW, SHARD, Access, Axis, Draw, Index, Place, Word
from canter.kernels.protocol import Context, Routine, Space
from canter.kernels.transfer import ROWS_AHEAD, Gather
from canter.kernels.transpose import Transpose
from canter.lowering.batching import Batching
from canter.lowering.feeds import Feed, Form
from canter.lowering.layout import Buffer, Layout, squeezed, strides_of
from canter.lowering.tasks import Phase, Stage, Task
from canter.memory import Shape, allocate_copy, round_up

_PLACES_BY_PANEL = 16
"""A sum over the batch and at least so many places in each sample is first taken for each panel."""


class Builder:
    def __init__(
        self, graph: Graph, forms: Mapping[int, Form], batching: Batching, target: Target
    ) -> None:
        self.graph, self.forms, self.batching, self.target = graph, forms, batching, target
        self.lanes = target.lanes(graph.dtype)
        # A process may run out of rows before the others, and then has no panel at all.
        varies = batching.panels > 1 or graph.distributed
        self.panel = Axis("panel", batching.panels, Context.PANELS if varies else None)
        self.sample = Axis("sample", batching.panel)
        self.row = (Index.of(self.panel), Index.of(self.sample))
        self.feeding: list[Task] = []
        self.work: list[Stage | Task] = []
        self.writers: dict[Buffer, int] = {}
        self.layouts: dict[Node, Layout] = {}
        self.feeds: dict[Node, Feed] = {}
        self.gathered: list[Feed] = []
        self.margins: dict[Node, Padding] = {}
        """The zeros that a node's readers would like to find around it."""
        self.unjoined: list[Buffer] = []
        """Sums that still lack the other processes' parts."""
        self.settings = Buffer(1 + graph.settings, FLOAT64, Space.STEP)
        self.in_rows: dict[Node, Layout] = {}
        self.indices: dict[tuple[Node, int], Layout] = {}
        self.spectra: dict[Node, Layout] = {}
        """For each convolution by Winograd's method, its transformed input."""
        self._framed: dict[tuple[Node, Padding], Layout] = {}

    # Memory

    def allocate(
        self, shape: Shape, batched: bool, in_lanes: bool | None = None, dtype: DType | None = None
    ) -> Layout:
        size, panel, dtype = math.prod(shape), self.batching.panel, dtype or self.graph.dtype
        if not batched:
            return Layout(Buffer(size, dtype, Space.COMMON), shape, strides_of(shape))
        if self.batching.in_lanes if in_lanes is None else in_lanes:
            buffer = Buffer(size * self.batching.chunk, dtype, Space.TEAM)
            return Layout(buffer, shape, strides_of(shape, panel), (size * panel, 1))
        stride = 1 if size == 1 else round_up(size, self.lanes)
        if stride % (8 * self.lanes) == 0:
            stride += self.lanes  # or the rows would all fall into the same few cache sets
        buffer = Buffer(stride * self.batching.chunk, dtype, Space.TEAM)
        return Layout(buffer, shape, strides_of(shape), (stride * panel, stride))

    def allocate_framed(self, shape: Shape, batched: bool, margins: Padding) -> Layout:
        """With zeros around the axes after the first."""
        if not any(map(any, margins)):
            return self.allocate(shape, batched)
        whole = self.allocate(
            (shape[0], *(n + sum(pair) for n, pair in zip(shape[1:], margins))), batched
        )
        whole.buffer.zeroed = True
        return replace(whole.widened(tuple((-a, -b) for a, b in margins)), zeros=margins)

    def constant(self, values: np.ndarray, dtype: DType | None = None) -> Layout:
        array = allocate_copy(values, dtype or self.graph.dtype)
        return Layout(Buffer.of(array), array.shape, strides_of(array.shape))

    # Reading nodes

    def layout(self, node: Node) -> Layout:
        if node not in self.layouts:
            if node in self.feeds:
                self.layouts[node] = self.from_rows(self.rows(node), self.feeding)
            elif isinstance(node, nodes.Stored):
                self.layouts[node] = Layout(
                    Buffer.of(node.array), node.shape, strides_of(node.shape)
                )
            elif isinstance(node, nodes.Constant):
                self.layouts[node] = self.constant(node.values)
            else:
                stage = self.stage(node)
                self.define(stage, node, self.read(node, stage.at(node.shape)))
        return self.layouts[node]

    def read(self, node: Node, coordinates: Sequence[Index]) -> Expr:
        """An element of `node` in the current row. Some nodes take no memory: they are formulas."""
        own = [
            c if n > 1 else Index()
            for c, n in zip(coordinates[len(coordinates) - len(node.shape) :], node.shape)
        ]
        row = self.row[0] * self.batching.panel + self.row[1]
        match node:
            case nodes.Setting():
                return leaf(Access(self.settings, Index((), 1 + node.column)))
            case nodes.Position():
                return leaf(Place(own[0]))
            case nodes.RowCount():
                return leaf(Word(Context.COUNT))
            case nodes.RealRow():
                return apply(
                    "where", apply("lt", leaf(Place(row)), leaf(Word(Context.ROWS))), ONE, ZERO
                )
            case nodes.Noise():
                element = sum((c * s for c, s in zip(own, strides_of(node.shape))), Index())
                counter = (row + Index.of(FIRST_ROW)) * math.prod(node.shape) + element
                return leaf(Draw(self.layout(node.inputs[0]).buffer, counter))
        return self.element(self.layout(node), coordinates)

    def element(self, layout: Layout, coordinates: Sequence[Index]) -> Expr:
        return leaf(layout.at(self.row, coordinates))

    def ready(self, sources: Iterable[Node]) -> list[Layout]:
        """The layouts of those `sources` that lie in memory, once all that makes them is listed."""
        layouts = [self.layout(node) for node in sources if not isinstance(node, _FORMULAS)]
        if any(layout.buffer in self.unjoined for layout in layouts):
            self.join_processes()
        return layouts

    def padded(self, node: Node, padding: Padding) -> Layout:
        """`node` with zeros around it: where it lies if they are there, or else in a copy."""
        (layout,) = self.ready([node]) or [self.layout(node)]
        if padding and (np.array(layout.zeros or 0) < np.array(padding)).any():
            if (node, padding) not in self._framed:
                frame = self.allocate_framed(node.shape, node.batched, padding)
                self._framed[node, padding] = self.copy(layout, frame)
            layout = self._framed[node, padding]
        return layout.widened(padding)

    def dense(self, layout: Layout) -> Layout:
        """The same elements with no gaps, in a buffer of their own."""
        fresh = self.allocate(layout.shape, layout.buffer.space is Space.TEAM)
        flat, size = layout.reshaped((math.prod(layout.shape),)), math.prod(layout.shape)
        if (
            flat
            and (flat.offset, flat.row_strides) == (0, fresh.row_strides)
            and (size == 1 or flat.strides[0] == fresh.strides[-1])
        ):
            return layout
        return self.copy(layout, fresh)

    def rows(self, node: Node) -> Layout:
        """`node` with each sample in one piece."""
        if node not in self.in_rows:
            if node in self.feeds:
                self.in_rows[node] = self.gather(self.feeds[node])
            else:
                self.in_rows[node] = self._turned(self.dense(self.layout(node)), False, self.work)
        return self.in_rows[node]

    def from_rows(self, rows: Layout, listed: list[Task] | None = None) -> Layout:
        return self._turned(rows, True, self.work if listed is None else listed)

    def _turned(
        self, source: Layout, to_panels: bool, listed: list[Task] | list[Stage | Task]
    ) -> Layout:
        size = math.prod(source.shape)
        if size == 1 or not self.batching.in_lanes:
            return source
        target = self.allocate(source.shape, True, to_panels)
        rows, panels = (source, target) if to_panels else (target, source)
        routine = Transpose(
            size, rows.row_strides[1], self.batching.panel, self.batching.panels, to_panels
        )
        task = Task(
            "transpose", Phase.SWEEP, routine, [rows.buffer, panels.buffer], {target.buffer}
        )
        if listed is self.feeding:
            self.feeding.append(task)
        else:
            self.add(task)
        return target

    def gather(self, feed: Feed, count: int | None = None) -> Layout:
        """Read from the caller; with a `count`, as indices below it."""
        if count is not None:
            feed = replace(feed, valid=(0, count - 1), whole=True)
        offsets = feed.offsets()
        contiguous = bool((np.diff(offsets) == feed.form.dtype.itemsize).all())
        rows = self.allocate(feed.elements.shape, True, False, None if count is None else INT32)
        counting = np.arange(self.batching.chunk + ROWS_AHEAD)
        arrays = (counting, offsets[: 1 if contiguous else None], *feed.scaling)
        tables = [self.constant(array, array.dtype).buffer for array in arrays]
        routine = Gather(
            feed.source.slot, feed.form.dtype, offsets.size, rows.row_strides[1], self.batching.chunk,
            self.batching.panel, contiguous, feed.valid, feed.whole,
        )  # fmt: skip
        self.gathered.append(feed)
        self.feeding.append(
            Task("gather", Phase.SWEEP, routine, [rows.buffer, *tables], {rows.buffer})
        )
        return rows

    # Adding work

    def add(self, task: Task) -> None:
        self.work.append(task)
        self.writers |= dict.fromkeys(task.writes, len(self.work) - 1)

    def call(self, label: str, routine: Routine, buffers: list[Buffer], *writes: Buffer) -> None:
        self.add(Task(label, Phase.SWEEP, routine, buffers, set(writes)))

    def loops(self, axes: Sequence[Axis], batched: bool = True) -> tuple[Axis, ...]:
        """`axes` with those of the batch, in the order of memory."""
        if not batched:
            return tuple(axes)
        return (
            (self.panel, *axes, self.sample)
            if self.batching.in_lanes
            else (self.panel, self.sample, *axes)
        )

    def phase(self, batched: bool, sources: Iterable[Layout]) -> Phase:
        if batched or self.batching.chunks == 1:
            return Phase.SWEEP
        written = (
            self.work[self.writers[s.buffer]].phase for s in sources if s.buffer in self.writers
        )
        return max(written, default=Phase.BEFORE)

    def open(self, label: str, shape: Shape, batched: bool, phase: Phase = Phase.SWEEP) -> Stage:
        """A new stage with one loop for each axis of `shape`."""
        axes = [Axis(f"axis {number}", size) for number, size in enumerate(squeezed(shape))]
        stage = Stage(
            label,
            phase,
            self.loops(axes, batched),
            squeezed(shape),
            batched,
            tuple(map(Index.of, axes)),
        )
        self.work.append(stage)
        return stage

    def nest(self, label: str, axes: tuple[Axis, ...], phase: Phase = Phase.SWEEP) -> Stage:
        """A new stage with these loops, which nothing joins unless it is aimed."""
        self.work.append(stage := Stage(label, phase, axes, None, True, ()))
        return stage

    def stage(self, node: Node) -> Stage:
        sources = self.ready(node.inputs)
        phase = Phase.SWEEP if nodes.sums_rows(node) else self.phase(node.batched, sources)
        return self.open(type(node).__name__, node.shape, node.batched, phase)

    def host(self, node: Node, inputs: Sequence[Node]) -> Stage:
        """The stage that makes the last of `inputs`, if `node` can be computed there; or a new one."""
        sources = self.ready(inputs)
        writers = [
            self.writers[layout.buffer] for layout in sources if layout.buffer in self.writers
        ]
        last = max(writers, key=lambda place: (self.work[place].phase, place), default=None)
        stage = None if last is None else self.work[last]
        if (
            isinstance(stage, Stage)
            and (stage.shape, stage.batched) == (squeezed(node.shape), node.batched)
            and stage.phase == self.phase(node.batched, sources)
            and (node.batched or not self._has_ragged_rows(stage))
            and all(
                source in stage.values
                and node.shape[len(node.shape) - len(source.shape) :] == source.shape
                for source in inputs
                if source in self.layouts and self.writers.get(self.layouts[source].buffer) == last
            )
        ):
            return stage
        return self.open(
            type(node).__name__, node.shape, node.batched, self.phase(node.batched, sources)
        )

    def _has_ragged_rows(self, stage: Stage) -> bool:
        """Rows that end inside a vector are slow to update. In the cache, a flat pass is faster."""
        shape = stage.shape or ()
        if len(shape) < 2 or stage.phase == Phase.AFTER or not stage.aimed:
            return False
        cached = 8 * math.prod(shape) * self.graph.dtype.itemsize <= self.target.second_cache
        return shape[-1] % self.lanes > 0 and (cached or shape[-1] < 4 * self.lanes)

    def store(
        self, stage: Stage, layout: Layout, value: Expr, coordinates: Sequence[Index] | None = None
    ) -> None:
        stage.stores[
            layout.at(self.row, stage.at(layout.shape) if coordinates is None else coordinates)
        ] = value
        place = len(self.work) - 1 if self.work[-1] is stage else self.work.index(stage)
        self.writers[layout.buffer] = place

    def define(self, stage: Stage, node: Node, value: Expr) -> None:
        """`stage` computes `node`. If that is a sum over rows, see that it takes in all of them."""
        places = math.prod(axis.size for axis in stage.reduced[1:]) // self.sample.size
        if nodes.sums_rows(node) and self.panel.size > 1 and places >= _PLACES_BY_PANEL:
            stage, value = self._sum_by_panel(stage, node, value)
        if nodes.sums_rows(node) and self.batching.chunks > 1:
            partial = self.partial_sums(node.shape, self.batching.shards)
            access = partial.at(self.row, [Index.of(SHARD), *stage.at(node.shape)])
            self.store(
                stage,
                partial,
                self.continued(access, value),
                [Index.of(SHARD), *stage.at(node.shape)],
            )
            stage, value = self.add_shards(partial)
        self.hold(stage, node, value)

    def _sum_by_panel(self, stage: Stage, node: Node, value: Expr) -> tuple[Stage, Expr]:
        """Let each thread sum the panels that it has computed, which are in its own cache."""
        partial = self.partial_sums(node.shape, self.panel.size, Space.TEAM)
        stage.axes, stage.reduced, stage.shape = (self.panel, *stage.axes), stage.reduced[1:], None
        self.store(stage, partial, value, [self.row[0], *stage.at(node.shape)])
        stage = self.open("sum of panels", node.shape, False)
        share = self.element(partial, [self.row[0], *stage.at(node.shape)])
        return stage, stage.loop([self.panel], share)

    def hold(self, stage: Stage, node: Node, value: Expr) -> None:
        self.layouts[node] = layout = self.allocate_framed(
            node.shape, node.batched, self.margins.get(node, ())
        )
        self.store(stage, layout, value)
        stage.values[node] = value
        if nodes.sums_rows(node) and self.graph.distributed:
            self.unjoined.append(layout.buffer)

    def partial_sums(self, shape: Shape, count: int, space: Space = Space.COMMON) -> Layout:
        """Memory for `count` sums, along a new first axis."""
        stride = round_up(math.prod(shape), 2 * self.lanes)
        buffer = Buffer(count * stride, self.graph.dtype, space)
        return Layout(buffer, (count, *shape), (stride, *strides_of(shape)))

    def continued(self, partial: Access, value: Expr) -> Expr:
        """`value` added to what the shard's earlier chunks have left."""
        if self.batching.chunks == self.batching.shards:
            return value
        fresh = apply("lt", ZERO, leaf(Word(Context.FRESH)))
        return apply("add", apply("where", fresh, ZERO, leaf(partial)), value)

    def add_shards(self, partial: Layout) -> tuple[Stage, Expr]:
        stage = self.open("sum of shards", partial.shape[1:], False, Phase.AFTER)
        shard = Axis("shard", self.batching.shards, Context.SHARDS)
        return stage, stage.loop(
            [shard], self.element(partial, [Index.of(shard), *stage.at(partial.shape[1:])])
        )

    def copy(self, source: Layout, target: Layout, phase: Phase | None = None) -> Layout:
        if source.buffer in self.unjoined:
            self.join_processes()
        batched = target.buffer.space is Space.TEAM
        stage = self.open(
            "copy", target.shape, batched, self.phase(batched, [source]) if phase is None else phase
        )
        self.store(stage, target, self.element(source, stage.at(target.shape)))
        stage.shape = None
        return target

    def join_processes(self) -> None:
        buffers, self.unjoined = self.unjoined, []
        phase = Phase.SWEEP if self.batching.chunks == 1 else Phase.AFTER
        self.add(Task("join processes", phase, None, buffers, set(buffers)))


_FORMULAS = (nodes.Setting, nodes.Position, nodes.RowCount, nodes.RealRow, nodes.Noise)
