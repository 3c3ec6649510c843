"""The order in which tasks run, where threads meet, and which buffers share memory."""

from collections import defaultdict
from dataclasses import dataclass

from canter.codegen.target import Target
from canter.kernels.protocol import Flag, Space
from canter.lowering.layout import Buffer
from canter.lowering.lower import Lowered
from canter.lowering.tasks import Phase, Task
from canter.memory import CACHE_LINE, SLACK, round_up

_SOLO_CYCLES = 1500
"""Less work than this is done sooner by one thread than a meeting of several would take."""


@dataclass(frozen=True)
class Entry:
    task: Task
    flags: Flag
    round: int
    """Entries of one round may run at the same time, on different threads."""


def schedule(lowered: Lowered, target: Target) -> list[Entry]:
    """Each task as early as its data allows, so that independent ones share a meeting."""
    levels: dict[Task, int] = {}
    written: dict[Buffer | None, int] = defaultdict(int)
    used: dict[Buffer, int] = defaultdict(int)
    level = 0
    for task in lowered.tasks:
        waits = [written[buffer] for buffer in task.reads]
        waits += [used[buffer] for buffer in task.writes]
        if lowered.guard and _commits(task):
            waits.append(written[lowered.guard])
        # Done early, a band's results would leave the cache, and a shard's team is small.
        if task.bands and lowered.batching.shards > 1:
            waits.append(level - 1)
        if task.routine is None:  # every process has to join its sums in the same order
            waits.append(written[None])
            written[None] = max(waits) + 1
        levels[task] = level = 1 + max(waits, default=0)
        written |= dict.fromkeys(task.writes, level)
        used |= {buffer: max(used[buffer], level) for buffer in task.buffers}
    in_time = sorted(levels, key=lambda task: (task.phase, levels[task]))
    return _with_meetings(in_time, lowered, target)


def _commits(task: Task) -> bool:
    return any(buffer.stored is not None for buffer in task.writes)


def _with_meetings(tasks: list[Task], lowered: Lowered, target: Target) -> list[Entry]:
    entries: list[Entry] = []
    unmet: list[Entry] = []
    unchecked, number = lowered.guard is not None, 0
    for task in tasks:
        solo = task.routine is None or task.routine.cycles(target) < _SOLO_CYCLES
        flags = Flag.SOLO if solo else Flag(0)
        if entries and entries[-1].task.phase != task.phase:
            unmet, number = [], number + 1
        if task.routine is None:  # it tells the other processes what all our threads have found
            flags |= Flag.WAIT
        if unchecked and _commits(task):
            flags, unchecked = flags | Flag.WAIT | Flag.CHECK, False
        # One thread does all solo tasks, in order, so it need not wait for itself.
        others = (other.task for other in unmet if not flags & other.flags & Flag.SOLO)
        if any(_conflict(task, other) for other in others):
            flags |= Flag.WAIT
        if flags & Flag.WAIT:
            unmet, number = [], number + 1
        entries.append(Entry(task, flags, number))
        unmet.append(entries[-1])
    return entries


def _conflict(a: Task, b: Task) -> bool:
    return not (a.writes.isdisjoint(b.buffers) and b.writes.isdisjoint(a.buffers))


def place_scratch(
    entries: list[Entry], space: Space, shared: bool
) -> tuple[dict[Buffer, int], int]:
    """A byte offset for each scratch buffer of `space`, and the bytes that they take in all.

    Where threads have `shared` a chunk, memory is reused only by buffers of the same size: those
    are cut up alike, so their lines stay with the same cores.
    """
    offsets: dict[Buffer, int] = {}
    blocks: list[tuple[int, int, int]] = []  # start, stop, and the last round of use
    for buffer, (first, last) in sorted(
        _lives(entries, space).items(), key=lambda item: item[1][0]
    ):
        size, start = round_up(buffer.size * buffer.dtype.itemsize, CACHE_LINE), 0
        for block_start, block_stop, end in sorted(blocks):
            if end >= first or (shared and block_stop - block_start != size):
                if start + size <= block_start:
                    break
                start = max(start, block_stop)
        offsets[buffer] = start
        blocks = [block for block in blocks if block[:2] != (start, start + size)]
        blocks.append((start, start + size, last))
    size = max((stop for _, stop, _ in blocks), default=0)
    return offsets, round_up(size + SLACK, 2 * CACHE_LINE)


def _lives(entries: list[Entry], space: Space) -> dict[Buffer, tuple[int, int]]:
    """The first and the last round in which each scratch buffer of `space` is in use."""
    lives: dict[Buffer, tuple[int, int]] = {}
    # Sums that processes join come first, and so lie side by side.
    for entry in sorted(entries, key=lambda entry: entry.task.routine is not None):
        for_one_chunk = space is Space.TEAM and entry.task.phase == Phase.SWEEP
        for buffer in entry.task.buffers:
            if buffer.space is space and buffer.is_scratch:
                first = lives.get(buffer, (entry.round,))[0]
                lasting = buffer.zeroed or not for_one_chunk
                lives[buffer] = (-1, len(entries) + 1) if lasting else (first, entry.round)
    return lives
