"""The native loop over steps, shards, chunks and instructions. One copy serves every program."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from canter.codegen.instructions import clock, flushing_subnormals, pause
from canter.codegen.jit import Module
from canter.codegen.kernel import Kernel
from canter.codegen.values import FLOAT64, Integer, Value
from canter.codegen.views import View
from canter.kernels.protocol import WHOLE_SHARE, Context, Flag, Instruction, Job

BARRIER_BYTES = 128
_SPINS = 64
"""Turns of a waiting loop before it offers its core to others, which may be what it waits for."""
_GENERATION = 1 << 16


@dataclass(frozen=True)
class Waiting:
    """Emits waiting loops. `give_way` is the address of the system's yield function."""

    give_way: int

    def until(self, k: Kernel, done: Callable[[Value], Value]) -> None:
        """Wait until `done(turns so far)`."""
        with k.repeat(done) as turns:
            pause(k)
            with k.when(turns > _SPINS):
                k.call(k.value(self.give_way))


def worker(module: Module, waiting: Waiting) -> Kernel:
    """(job, thread, threads): one thread's part in all the steps of a job."""
    meet = _barrier(module, waiting)
    phase = _phase(module, meet)
    k = module.kernel("work", 3)
    address, thread, threads = k.arguments
    job, context = k.view(address), k.stack(Context.SIZE)
    context[Context.JOB], stopped = address, k.stack(1)
    stopped[0], context[Context.TIMED] = 0, thread.equals(0).select(job[Job.TIMED], 0)

    def run(start: Job, member: Integer, members: Integer, barrier: Integer) -> None:
        with k.when((job[start] < job[start + 1]) & stopped[0].equals(0)):
            meeting = job[Job.BARRIERS] + barrier * BARRIER_BYTES
            span = job[start], job[start + 1]
            stopped[0] = k.call(phase, context.address, *span, member, members, meeting)

    with (
        flushing_subnormals(k),
        k.repeat(lambda n: (n >= job[Job.STEPS]) | (stopped[0] > 0)) as step,
    ):
        first = _start_step(k, job, context, step)
        chunks = context[Context.COUNT].ceil_div(job[Job.CHUNK]).at_least(1)
        context[Context.SHARDS] = shards = chunks.at_most(job[Job.SHARDS])
        teams = shards.at_most(threads).at_most(job[Job.TEAMS])
        team = thread % teams
        context[Context.SCRATCH] = team * job[Job.TEAM_BYTES]
        member, members = thread // teams, (threads - team).ceil_div(teams)
        run(Job.BEFORE, thread, threads, 0)
        with k.loop(team * shards // teams, (team + 1) * shards // teams) as shard:
            context[Context.SHARD], opening = shard, shard * chunks // shards
            with k.loop(opening, (shard + 1) * chunks // shards) as chunk:
                context[Context.FRESH] = chunk.equals(opening)
                _start_chunk(job, context, first, chunk * job[Job.CHUNK])
                run(Job.SWEEP, member, members, team + 1)
        with k.when(teams > 1):
            k.call(meet, job[Job.BARRIERS], threads)
        run(Job.AFTER, thread, threads, 0)
        with k.when(thread.equals(0) & stopped[0].equals(0)):
            job[Job.DONE] = step + 1
    k.finish()
    return k


def _start_step(k: Kernel, job: View, context: View, step: Value) -> Value:
    """Gives the batch's first place in its epoch."""
    turn, rows, order = job[Job.PLACE] + step, job[Job.ROWS], job[Job.ORDER]
    first = turn % job[Job.EPOCH_STEPS] * job[Job.BATCH]
    context[Context.ORDER] = (order > 0).select(order + turn // job[Job.EPOCH_STEPS] * rows * 8, 0)
    context[Context.COUNT] = (rows - first).at_least(0).at_most(job[Job.BATCH])
    context[Context.STEP] = job[Job.STEP] + step
    context[Context.TABLE] = job[Job.TABLE] + step * job[Job.TABLE_STRIDE]
    return first


def _start_chunk(job: View, context: View, first: Value, row: Value) -> None:
    context[Context.FIRST], context[Context.FIRST_ROW] = first + row, job[Job.ROW_OFFSET] + row
    context[Context.OWN_ROW] = row
    context[Context.ROWS] = rows = (context[Context.COUNT] - row).at_most(job[Job.CHUNK])
    context[Context.PANELS] = rows.ceil_div(job[Job.PANEL])


def _phase(module: Module, meet: Kernel) -> Kernel:
    """(context, start, end, member, members, barrier): runs instructions; 1 if a check failed."""
    k = module.kernel("phase", 6)
    address, start, end, member, members, barrier = k.arguments
    context, in_company = k.view(address), members > 1
    context[Context.SHARE_START] = (member * WHOLE_SHARE).ceil_div(members)
    share_stop = ((member + 1) * WHOLE_SHARE).ceil_div(members)

    @contextmanager
    def timed(ticks: View) -> Iterator[None]:
        with k.when(context[Context.TIMED] > 0):
            ticks[0] -= clock(k)
        yield
        with k.when(context[Context.TIMED] > 0):
            ticks[0] += clock(k)

    with k.loop(start, end, 8 * Instruction.SIZE) as place:
        instruction = k.view(place)
        flags = instruction[Instruction.FLAGS]
        with (
            k.when(in_company & (flags & Flag.WAIT > 0)),
            timed(instruction.at(Instruction.WAITING_TICKS)),
        ):
            k.call(meet, barrier, members)
        with k.when(flags & Flag.CHECK > 0):
            finite = k.view(context[Context.TABLE], FLOAT64)[0].call("fabs") < math.inf
            with k.when(~finite | (k.view(context[Context.JOB])[Job.BAD_DATA] > 0)):
                k.finish(1)
        solo = flags & Flag.SOLO > 0
        context[Context.BAND_0] = instruction[Instruction.BAND_0]
        context[Context.BAND_1] = instruction[Instruction.BAND_1]
        context[Context.SHARE_STOP] = solo.select(WHOLE_SHARE, share_stop)
        with k.when(~solo | member.equals(0)), timed(instruction.at(Instruction.WORKING_TICKS)):
            k.call(instruction[Instruction.FUNCTION], instruction[Instruction.OPERANDS], address)
    with k.when(in_company):
        k.call(meet, barrier, members)
    k.finish(0)
    return k


def _barrier(module: Module, waiting: Waiting) -> Kernel:
    """(word, members). The word's low bits count arrivals, and the rest count generations."""
    k = module.kernel("meet", 2)
    word, members = k.view(k.arguments[0]), k.arguments[1]
    before = word.atomic("add", 1)
    with k.either((before % _GENERATION + 1).equals(members)) as (last, early):
        with last:
            word.atomic("add", _GENERATION - members)
        with early:
            waiting.until(k, lambda _: word.atomic_load() // _GENERATION > before // _GENERATION)
    k.finish()
    return k
