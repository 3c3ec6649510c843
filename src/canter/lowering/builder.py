"""Which node lies where, and which stage computes it."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from canter.codegen.target import Target
from canter.codegen.values import FLOAT64, INT32
from canter.formula.expr import ONE, ZERO, Expr, apply, leaf
from canter.graph import nodes
from canter.graph.nodes import Node
from canter.graph.trace import Graph
from canter.graph.window import Padding
from canter.kernels.nest import FIRST_ROW, Access, Draw, Index, Place, Word
from canter.kernels.protocol import Context, Space
from canter.kernels.sparse import Entries, Scatter
from canter.kernels.transfer import ROWS_AHEAD, Gather
from canter.lowering import sums
from canter.lowering.batching import Batching
from canter.lowering.feeds import Feed, Form
from canter.lowering.layout import Buffer, Layout, squeezed, strides_of
from canter.lowering.tasks import Phase, Stage, Task
from canter.lowering.worklist import Worklist
from canter.memory import Array, Shape

_FORMULAS = (nodes.Setting, nodes.Position, nodes.RowCount, nodes.RealRow, nodes.Noise)
"""Nodes that take no memory, and are worked out wherever they are read."""


class Builder(Worklist):
    def __init__(
        self, graph: Graph, forms: Mapping[int, Form], batching: Batching, target: Target
    ) -> None:
        super().__init__(graph, batching, target)
        self.graph, self.forms = graph, forms
        self.layouts: dict[Node, Layout] = {}
        self.in_rows: dict[Node, Layout] = {}
        self.margins: dict[Node, Padding] = {}
        """The zeros that a node's readers would like to find around it."""
        self.spectra: dict[Hashable, Layout] = {}
        """What Winograd's method has transformed whole, for the gradients to use again."""
        self.tilings: dict[Node, Shape] = {}
        """For a result of that method, the shape of its tiles."""
        self.feeds: dict[Node, Feed] = {}
        self.by_columns: set[Node] = set()
        """Fed nodes of which each thread reads some columns, and not some rows."""
        self.feeding: list[Task] = []
        """Reading the caller's arrays comes before all other work."""
        self.gathered: list[Feed] = []
        self.sparse: dict[Node, tuple[Entries, list[Buffer]]] = {}
        """How dense layers read sparse data, and with which operands."""
        self._copies: dict[tuple[Node, Padding | int], Layout] = {}
        self._stored = {node: number for number, node in enumerate(graph.stored())}
        self._settings = Buffer(1 + graph.settings, FLOAT64, Space.STEP)

    # Reading nodes

    def layout(self, node: Node) -> Layout:
        """Nodes without a rule of their own are placed when they are first needed."""
        if node in self.layouts:
            pass
        elif node in self.feeds:
            self.layouts[node], tasks = self.turning(self.rows(node), True, node in self.by_columns)
            self.feeding += tasks
        elif isinstance(node, nodes.Stored):
            self.layouts[node] = Layout.of(node.array, self._stored[node])
        elif isinstance(node, nodes.Constant):
            self.layouts[node] = self.constant(node.values)
        else:
            stage = self.stage(node)
            self.define(stage, node, self.read(node, stage.at(node.shape)))
        return self.layouts[node]

    def read(self, node: Node, coordinates: Sequence[Index]) -> Expr:
        """An element of `node` in the current row."""
        row = self.row[0] * self.batching.panel + self.row[1]
        steps = zip(coordinates[::-1], node.shape[::-1], strides_of(node.shape)[::-1])
        element = sum((place * stride for place, size, stride in steps if size > 1), Index())
        match node:
            case nodes.Setting():
                return leaf(Access(self._settings, Index((), 1 + node.column)))
            case nodes.Position():
                return leaf(Place(element))
            case nodes.RowCount():
                return leaf(Word(Context.COUNT))
            case nodes.RealRow():
                real = apply("lt", leaf(Place(row)), leaf(Word(Context.ROWS)))
                return apply("where", real, ONE, ZERO)
            case nodes.Noise():
                counter = (row + Index.of(FIRST_ROW)) * math.prod(node.shape) + element
                return leaf(Draw(self.layout(node.inputs[0]).buffer, counter))
        return self.element(self.layout(node), coordinates)

    def ready(self, sources: Iterable[Node]) -> list[Layout]:
        """The layouts of those `sources` that lie in memory, once all that makes them is listed."""
        layouts = [self.layout(node) for node in sources if not isinstance(node, _FORMULAS)]
        self.join_processes(layouts)
        return layouts

    def padded(self, node: Node, padding: Padding) -> Layout:
        """`node` with zeros around it: where it lies if they are there, or else in a copy."""
        layout = self.layout(node)
        if padding and (np.array(layout.zeros or 0) < np.array(padding)).any():
            if (node, padding) not in self._copies:
                frame = self.allocate_framed(node.shape, node.batched, padding)
                self._copies[node, padding] = self.copy(layout, frame)
            layout = self._copies[node, padding]
        return layout.widened(padding)

    def start_from_zero(self, node: Node, margins: Padding) -> Layout:
        """Clear memory for a node that is added up in place. Gives it with its `margins`."""
        sizes = (size + sum(pair) for size, pair in zip(node.shape[1:], margins))
        whole = self.allocate((node.shape[0], *sizes), node.batched)
        self.layouts[node] = whole.widened(tuple((-a, -z) for a, z in margins))
        self.clear(whole, self.phase(node.batched, self.ready(node.inputs)))
        return whole

    def rows(self, node: Node) -> Layout:
        """`node` with each sample in one piece."""
        if node not in self.in_rows and node in self.feeds:
            rows = self.allocate_rows(node.shape)
            self.in_rows[node] = self.gather(self.feeds[node], rows, node in self.by_columns)
        elif node not in self.in_rows:
            self.in_rows[node] = self.turned(self.dense(self.layout(node)), to_panels=False)
        return self.in_rows[node]

    def indices(self, node: Node, count: int) -> Layout:
        """A fed node in rows of integers, checked to lie below `count`."""
        if (node, count) not in self._copies:
            feed = replace(self.feeds[node], valid=(0, count - 1), whole=True)
            self._copies[node, count] = self.gather(feed, self.allocate_rows(node.shape, INT32))
        return self._copies[node, count]

    def gather(self, feed: Feed, rows: Layout, by_columns: bool = False) -> Layout:
        batching, (staged, offsets) = self.batching, self._source(feed)
        dtype = FLOAT64 if staged else feed.form.dtype
        contiguous = bool((np.diff(offsets) == dtype.itemsize).all())
        counting = np.arange(batching.chunk + ROWS_AHEAD)
        arrays = (counting, offsets[: 1 if contiguous else None], *feed.scaling)
        buffers = [rows.buffer, *(self.constant(array, array.dtype).buffer for array in arrays)]
        sizes = offsets.size, rows.row_strides[1], batching.chunk, batching.panel
        source = feed.source.slot, dtype
        routine = Gather(*source, *sizes, contiguous, feed.valid, feed.whole, by_columns)
        if staged:
            routine = replace(routine, staged=staged.row_strides[1] * dtype.itemsize)
            buffers.append(staged.buffer)
        self.gathered.append(feed)
        self.feeding.append(Task("gather", Phase.SWEEP, routine, buffers, {rows.buffer}))
        return rows

    def _source(self, feed: Feed) -> tuple[Layout | None, Array]:
        """For sparse data, dense rows of the columns in use. And the elements' bytes into a row."""
        if not feed.form.sparsity:
            return None, feed.offsets()
        used, places = np.unique(feed.elements), np.full(feed.source.shape, -1)
        places[used], rows = np.arange(len(used)), self.allocate_rows(used.shape, FLOAT64)
        routine = Scatter(self.entries(feed), len(used), rows.row_strides[1], self.batching.chunk)
        buffers = [rows.buffer, self.constant(places, INT32).buffer]
        self.feeding.append(Task("scatter", Phase.SWEEP, routine, buffers, {rows.buffer}))
        return rows, places[feed.elements.ravel()] * FLOAT64.itemsize

    def entries(self, feed: Feed) -> Entries:
        """Of a sparse feed, as the caller has them."""
        form, source = feed.form, feed.source
        assert form.sparsity
        column_dtype, typical = form.sparsity
        columns, rows = source.shape[0], self.batching.rows
        return Entries(source.slot, form.dtype, column_dtype, columns, typical * rows)

    # Computing nodes

    def stage(self, node: Node) -> Stage:
        """A new stage for `node`."""
        phase = self.phase(node.batched or nodes.sums_rows(node), self.ready(node.inputs))
        return self.open(type(node).__name__, node.shape, node.batched, phase)

    def host(self, node: Node) -> Stage:
        """The stage that makes the last of its inputs, if `node` can be computed there too."""
        sources = self.ready(node.inputs)
        writers = [self.writers[each.buffer] for each in sources if each.buffer in self.writers]
        last = max(writers, key=lambda place: (self.work[place].phase, place), default=None)
        stage = None if last is None else self.work[last]
        if (
            isinstance(stage, Stage)
            and stage.phase == self.phase(node.batched, sources)
            and self._can_join(node, stage)
        ):
            return stage
        return self.stage(node)

    def _can_join(self, node: Node, stage: Stage) -> bool:
        if (stage.shape, stage.batched) != (squeezed(node.shape), node.batched):
            return False
        placed = (source for source in node.inputs if source in self.layouts)
        made_there = (source for source in placed if self.writer(self.layouts[source]) is stage)
        return not self._has_ragged_rows(stage) and all(
            source in stage.values
            and node.shape[len(node.shape) - len(source.shape) :] == source.shape
            for source in made_there
        )

    def _has_ragged_rows(self, stage: Stage) -> bool:
        """Weights whose rows end inside a vector: in the cache, a flat pass updates them faster."""
        shape = stage.shape or ()
        if stage.batched or len(shape) < 2 or not stage.aimed:
            return False
        cached = 8 * math.prod(shape) * self.dtype.itemsize <= self.target.second_cache
        return shape[-1] % self.lanes > 0 and (cached or shape[-1] < 4 * self.lanes)

    def define(self, stage: Stage, node: Node, value: Expr) -> None:
        """`stage` computes `node`; or, if that is a sum over rows, one chunk's part of it."""
        if nodes.sums_rows(node):
            stage, value = sums.completed(self, stage, node.shape, value)
        self.hold(stage, node, value)

    def hold(self, stage: Stage, node: Node, value: Expr) -> None:
        margins = self.margins.get(node, ())
        self.layouts[node] = layout = self.allocate_framed(node.shape, node.batched, margins)
        self.store(stage, layout, value)
        stage.values[node] = value
        if nodes.sums_rows(node) and self.graph.distributed:
            self.unjoined.append(layout.buffer)
