"""A plan bound to its weights, and the memory that one call of it works in."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from canter.graph.structure import structure
from canter.graph.trace import Graph
from canter.kernels.driver import BARRIER_BYTES
from canter.kernels.protocol import Instruction, Job, Space
from canter.lowering.feeds import Form, Sparsity
from canter.lowering.layout import Buffer
from canter.memory import Array, address_of, allocate
from canter.runtime import cores
from canter.runtime.native import runtime
from canter.runtime.plans import Plan, shared
from canter.sparse import SparseRows, Table


class Joining(NamedTuple):
    """A kernel that sums one array over all processes, in place."""

    function: int
    operands: Array
    needs: Any
    """What must stay alive for it."""


Join = Callable[[Array], Joining]


def form_of(array: Table) -> Form:
    if isinstance(array, SparseRows):
        return Form(array.values.dtype, (), Sparsity(array.columns.dtype, array.entries))
    steps = zip(array.strides[1:], array.shape[1:])
    return Form(array.dtype, tuple(stride if size > 1 else 0 for stride, size in steps))


class Program:
    """A plan, with the arrays that it reads and updates."""

    def __init__(self, plan: Plan, arrays: Sequence[Array] = ()) -> None:
        self.plan, self.arrays = plan, arrays
        self.idle: list[Frame] = []

    @classmethod
    def compile(cls, graph: Graph, forms: Mapping[int, Form], rows: int) -> "Program":
        plan = shared((structure(graph), *forms.items(), rows), lambda: Plan.of(graph, forms, rows))
        return cls(plan, [node.array for node in graph.stored()])

    def frame(self) -> "Frame":
        """Memory for one call, to be put back in `idle` afterwards."""
        try:
            frame = self.idle.pop()
        except IndexError:
            return Frame(self)
        return frame if frame.cap >= cores.cap else Frame(self)


class Frame:
    """Scratch memory, the instructions that point into it, and the job that describes a call."""

    def __init__(self, program: Program) -> None:
        self.plan, self._arrays, batching = program.plan, program.arrays, program.plan.batching
        self.pace, self.cap, self.checked = self.plan.pace, cores.cap, self.plan.target.checked
        self.runtime, self.enter = runtime(), runtime().enter
        self._join: Join | None = None
        self.job = allocate((Job.SIZE,), np.int64)
        self.words = self.job.data
        self.table = allocate((1, 1 + self.plan.lowered.settings), np.float64)
        teams = min(batching.shards, self.cap)
        self._barriers = allocate((teams + 1, BARRIER_BYTES), np.uint8)
        self._memory = {
            Space.COMMON: self._scratch(Space.COMMON, 1),
            Space.TEAM: self._scratch(Space.TEAM, teams),
        }
        self.set(
            {
                Job.STEPS: 1,
                Job.EPOCH_STEPS: 1,
                Job.THREADS: 1,
                Job.BATCH: 1 << 62,
                Job.TABLE: address_of(self.table),
                Job.TABLE_STRIDE: self.table.strides[0],
                Job.PANEL: batching.panel,
                Job.CHUNK: batching.rows,
                Job.SHARDS: batching.shards,
                Job.TEAMS: teams,
                Job.TEAM_BYTES: self._memory[Space.TEAM].shape[1],
                Job.BARRIERS: address_of(self._barriers),
            }
        )
        self._write_instructions()

    def set(self, words: Mapping[Job, int]) -> None:
        for name, value in words.items():
            self.words[name] = value

    def _scratch(self, space: Space, copies: int) -> Array:
        offsets, size = self.plan.scratch[space]
        memory = allocate((copies, size), np.uint8)
        if self.checked:
            memory[:] = 0xFF  # a NaN in either float type
            for buffer in (buffer for buffer in offsets if buffer.zeroed):
                memory[:, offsets[buffer] :][:, : buffer.size * buffer.dtype.itemsize] = 0
        return memory

    def _write_instructions(self) -> None:
        entries, functions = self.plan.entries, self.plan.functions
        starts = {space: address_of(memory) for space, memory in self._memory.items()}

        @cache
        def address(buffer: Buffer) -> int:
            if buffer.stored is not None:
                return address_of(self._arrays[buffer.stored])
            if buffer.constant is not None:
                return address_of(buffer.constant)
            if buffer.space is Space.STEP:
                return 0
            return starts[buffer.space] + self.plan.scratch[buffer.space][0][buffer]

        self._operands = np.array([address(b) for e in entries for b in e.task.buffers], np.int64)
        self.instructions = table = np.zeros((len(entries), Instruction.SIZE), np.int64)
        place = address_of(self._operands)
        for line, entry in zip(table, entries):
            task = entry.task
            function = functions[task].address if task.routine else 0
            words = (function, place, entry.flags, *task.band)
            line[: len(words)] = words
            place += 8 * len(task.buffers)
        for phase, word in enumerate((Job.BEFORE, Job.SWEEP, Job.AFTER, Job.END)):
            earlier = sum(entry.task.phase < phase for entry in entries)
            self.words[word] = address_of(table) + earlier * 8 * Instruction.SIZE

    def connect(self, join: Join) -> None:
        """Fill in the instructions that sum over processes."""
        if join == self._join:
            return
        self._join, self._joinings = None, []
        offsets, memory = self.plan.scratch[Space.COMMON][0], self._memory[Space.COMMON][0]
        for line, entry in zip(self.instructions, self.plan.entries):
            if not entry.task.routine:
                first, last = entry.task.buffers[0], entry.task.buffers[-1]
                stop = offsets[last] + last.size * last.dtype.itemsize
                self._joinings.append(
                    joining := join(memory[offsets[first] : stop].view(last.dtype))
                )
                line[Instruction.FUNCTION] = joining.function
                line[Instruction.OPERANDS] = address_of(joining.operands)
        self._join = join

    def run(self, work: float, *arrays: Array, threads: int = 0) -> int:
        """Do the job. Gives the steps done, or -1 less that number if the data was bad."""
        pace = self.pace
        if pace.most == 1 and not (cores.insist or self.checked):
            return self.enter(self.job, *arrays)
        self.words[Job.THREADS] = threads = threads or pace.threads()
        if threads > self.runtime.threads:
            self.runtime.grow(threads)
        start = perf_counter()
        done = self.enter(self.job, *arrays)
        pace.record(threads, perf_counter() - start, work)
        self.words[Job.THREADS] = 1
        assert not self.words[Job.STRAYED], "a kernel went out of bounds"
        return done
