"""How Python, the driver and the kernels talk: records of 64-bit words, and operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, IntFlag, auto
from typing import NamedTuple, Protocol

from canter.codegen.kernel import Kernel
from canter.codegen.target import Target
from canter.codegen.values import DType, Integer, Value
from canter.codegen.views import Bounds, View
from canter.memory import SLACK

SLOTS = 4
"""How many of the caller's arrays a job can read or write."""
WHOLE_SHARE = 1 << 20
"""A power of two, so that kernels need no division to find their part."""


class Job(IntEnum):
    """One native call."""

    # What to do
    STEPS = 0
    ROWS = auto()  # in an epoch
    BATCH = auto()
    EPOCH_STEPS = auto()
    PLACE = auto()  # the steps of the epoch that are done already
    ORDER = auto()  # the address of ROWS row numbers for each epoch, or 0 for the natural order
    TABLE = auto()  # the address of a line of doubles for each step: its loss, then its settings
    THREADS = auto()
    SEED = auto()
    STEP = auto()  # the first step's number, for random draws
    ROW_OFFSET = auto()  # the rows of each batch that other processes hold before ours
    TIMED = auto()  # 1 to count the calling thread's clock ticks in each instruction
    # The program
    TABLE_STRIDE = auto()
    PANEL = auto()
    CHUNK = auto()
    SHARDS = auto()
    TEAMS = auto()
    TEAM_BYTES = auto()
    BARRIERS = auto()
    BEFORE = auto()  # the addresses of the three phases' instructions, and of their end
    SWEEP = auto()
    AFTER = auto()
    END = auto()
    # The caller's arrays
    DATA = 32  # an address for each slot
    STRIDE = DATA + SLOTS  # and the bytes from row to row
    # What came of it, on a cache line of its own
    DONE = 40
    BAD_DATA = auto()
    STRAYED = auto()
    SIZE = 48


class Context(IntEnum):
    """Where one thread stands in a job."""

    JOB = 0
    TIMED = auto()
    SHARE_START = auto()  # this thread's part of a kernel's work, in fractions of WHOLE_SHARE
    SHARE_STOP = auto()
    STEP = auto()
    TABLE = auto()
    ORDER = auto()
    COUNT = auto()  # rows in the batch
    FIRST = auto()  # the chunk's first place in the epoch
    FIRST_ROW = auto()  # and in the batch
    OWN_ROW = auto()  # and in this process's part of the batch
    ROWS = auto()  # in the chunk
    PANELS = auto()
    FRESH = auto()  # 1 for the first chunk of a shard
    SHARD = auto()
    SHARDS = auto()
    BAND_0 = auto()  # from the instruction: which part of an image it is for, along each axis
    BAND_1 = auto()
    SCRATCH = auto()  # the bytes from the first team's scratch memory to this team's
    SIZE = auto()


class Instruction(IntEnum):
    FUNCTION = 0
    OPERANDS = auto()
    FLAGS = auto()
    BAND_0 = auto()
    BAND_1 = auto()
    WAITING_TICKS = auto()
    WORKING_TICKS = auto()
    SIZE = auto()


class Flag(IntFlag):
    WAIT = 1  # meet the other members first
    CHECK = 2  # then end the job if the data was bad or the loss is not finite
    SOLO = 4  # too small to share: the first member does it all


class Space(Enum):
    COMMON = auto()
    TEAM = auto()  # each team has a copy
    STEP = auto()  # the step's line of the table


class Operand(NamedTuple):
    size: int
    dtype: DType
    space: Space


class Routine(Protocol):
    """A kernel's description. Routines that are equal share their machine code."""

    def emit(self, call: "Call") -> None: ...

    def cycles(self, target: Target) -> float:
        """An estimate for a full chunk on one core."""


@dataclass
class Call:
    """What a routine emits its code with."""

    k: Kernel
    context: View
    operands: list[View]

    @classmethod
    def enter(cls, k: Kernel, operands: Sequence[Operand]) -> "Call":
        addresses, context = map(k.view, k.arguments)
        call = cls(k, context, [])
        for number, operand in enumerate(operands):
            start = context[Context.TABLE] if operand.space is Space.STEP else addresses[number]
            if operand.space is Space.TEAM:
                start += context[Context.SCRATCH]
            bounds = None
            if k.target.checked:
                stop = start + operand.size * operand.dtype.itemsize
                bounds = Bounds(start, stop, stop + SLACK, call.job.at(Job.STRAYED))
            call.operands.append(View(k, k.view(start).pointer, operand.dtype, bounds))
        return call

    @property
    def job(self) -> View:
        return self.k.view(self.context[Context.JOB])

    def share(self, count: Integer) -> tuple[Value, Value]:
        """This thread's part of `range(count)`."""
        start, stop = self.context[Context.SHARE_START], self.context[Context.SHARE_STOP]
        return start * count // WHOLE_SHARE, stop * count // WHOLE_SHARE
