"""A compiled graph, and the memory that one call of it works in."""

import ctypes
from collections.abc import Callable, Mapping
from time import perf_counter

import numpy as np

from canter.codegen import target as targets
from canter.graph.trace import Graph
from canter.kernels.driver import BARRIER_BYTES
from canter.kernels.protocol import Instruction, Job, Space
from canter.lowering.feeds import Form
from canter.lowering.layout import Buffer
from canter.lowering.lower import Lowered, lower_graph
from canter.lowering.schedule import place_scratch, schedule
from canter.lowering.tasks import Phase, Task
from canter.memory import Array, address_of, allocate
from canter.runtime import cores
from canter.runtime.compiler import Signature, compile_all
from canter.runtime.native import runtime
from canter.runtime.pace import Pace

Join = Callable[[list[Array], bool], bool]
"""Sums arrays over all processes, in place. Is told and tells whether anyone's data was bad."""

_Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def form_of(array: Array) -> Form:
    return Form(
        array.dtype, tuple(s if n > 1 else 0 for s, n in zip(array.strides[1:], array.shape[1:]))
    )


def signature(task: Task) -> Signature:
    assert task.routine
    return task.routine, tuple(buffer.operand for buffer in task.buffers)


class Program:
    def __init__(
        self, lowered: Lowered, target: targets.Target, cycles: float | None = None
    ) -> None:
        self.lowered, self.target = lowered, target
        self.entries = schedule(lowered, target)
        tasks = [entry.task for entry in self.entries if entry.task.routine]
        self.functions = dict(zip(tasks, compile_all([signature(task) for task in tasks], target)))
        self.cycles = lowered.cycles(target) if cycles is None else cycles
        self.pace = Pace(self.cycles)
        self.idle: list[Frame] = []
        self.graph: Graph | None = None

    @classmethod
    def compile(cls, graph: Graph, forms: Mapping[int, Form], rows: int) -> "Program":
        """For batches of up to `rows`, from arrays of the given forms."""
        target = targets.current()
        program = cls(lower_graph(graph, forms, rows, target), target)
        program.graph = graph
        return program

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
        self.pace, self.cap, self.checked = program.pace, cores.cap, program.target.checked
        self.runtime, self.enter = runtime(), runtime().enter
        self.job = allocate((Job.SIZE,), np.int64)
        self.words = self.job.data
        self.join: Join | None = None
        self.failure: BaseException | None = None
        self._kept: list[object] = [program.functions]
        self._addresses: dict[Buffer, int] = {}
        self._memory: dict[Space, Array] = {}
        batching = program.lowered.batching
        teams = min(batching.shards, self.cap)
        self.table = allocate((1, 1 + program.lowered.settings), np.float64)
        barriers = allocate((teams + 1, BARRIER_BYTES), np.uint8)
        self._kept.append(barriers)
        self._reserve(program, Space.COMMON, 1)
        self.set({
            Job.STEPS: 1, Job.EPOCH_STEPS: 1, Job.BATCH: 1 << 62, Job.THREADS: 1,
            Job.TABLE: address_of(self.table), Job.TABLE_STRIDE: self.table.strides[0],
            Job.PANEL: batching.panel, Job.CHUNK: batching.chunk, Job.SHARDS: batching.shards,
            Job.TEAMS: teams, Job.TEAM_BYTES: self._reserve(program, Space.TEAM, teams),
            Job.BARRIERS: address_of(barriers),
        })  # fmt: skip
        self._write_instructions(program)

    def set(self, words: Mapping[Job, int]) -> None:
        for name, value in words.items():
            self.words[name] = value

    def _reserve(self, program: Program, space: Space, copies: int) -> int:
        offsets, size = place_scratch(program.entries, space, program.lowered.batching.shards == 1)
        self._memory[space] = memory = allocate((copies, size), np.uint8)
        start = address_of(memory)
        self._addresses |= {buffer: start + offset for buffer, offset in offsets.items()}
        if self.checked:
            memory[:] = 0xFF  # a NaN in either float type
            for buffer in (buffer for buffer in offsets if buffer.zeroed):
                memory[:, offsets[buffer] :][:, : buffer.size * buffer.dtype.itemsize] = 0
        return size

    def _address(self, buffer: Buffer) -> int:
        return self._addresses.get(buffer, 0) if buffer.array is None else address_of(buffer.array)

    def _write_instructions(self, program: Program) -> None:
        entries = program.entries
        operands = np.array(
            [self._address(b) for entry in entries for b in entry.task.buffers], np.int64
        )
        table, place = np.zeros((len(entries), Instruction.SIZE), np.int64), address_of(operands)
        for line, entry in zip(table, entries):
            task = entry.task
            function = program.functions[task].address if task.routine else self._callback(task)
            words = (function, place, entry.flags, *task.band)
            line[: len(words)] = words
            place += 8 * len(task.buffers)
        for word, phase in zip((Job.BEFORE, Job.SWEEP, Job.AFTER, Job.END), range(len(Phase) + 1)):
            self.words[word] = address_of(table) + table.strides[0] * sum(
                e.task.phase < phase for e in entries
            )
        self._kept.append(operands)
        self.instructions = table

    def _callback(self, task: Task) -> int:
        """A kernel that is Python: it runs on the calling thread, while the others wait."""
        memory = self._memory[Space.COMMON][0]
        starts = [self._addresses[buffer] - address_of(memory) for buffer in task.buffers]
        last = task.buffers[-1]
        arrays = [memory[starts[0] : starts[-1] + last.size * last.dtype.itemsize].view(last.dtype)]

        def join(operands: int, context: int) -> int:
            try:
                assert self.join
                self.words[Job.BAD_DATA] = self.join(arrays, bool(self.words[Job.BAD_DATA]))
            except BaseException as failure:  # it cannot pass through native code
                self.failure, self.words[Job.BAD_DATA] = failure, 1
            return 0

        callback = _Kernel(join)
        self._kept.append(callback)
        return ctypes.cast(callback, ctypes.c_void_p).value or 0

    def run(self, work: float, *arrays: Array, threads: int = 0) -> int:
        """Do the job. Gives the steps done, or -1 less that number if the data was bad."""
        pace = self.pace
        if pace.most == 1 and not (cores.insist or self.checked or self.join):
            return self.enter(self.job, *arrays)
        self.words[Job.THREADS] = threads = threads or pace.threads()
        if threads > self.runtime.threads:
            self.runtime.grow(threads)
        start = perf_counter()
        done = self.enter(self.job, *arrays)
        pace.record(threads, perf_counter() - start, work)
        self.words[Job.THREADS] = 1
        assert not self.words[Job.STRAYED], "a kernel went out of bounds"
        if self.failure:
            failure, self.failure = self.failure, None
            raise failure
        return done
