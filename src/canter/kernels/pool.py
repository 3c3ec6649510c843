"""The native side of the thread pool: helpers that never enter Python, and the entry from it."""

from dataclasses import dataclass
from enum import IntEnum

from canter.codegen.jit import Module
from canter.codegen.kernel import Kernel
from canter.codegen.values import Integer, Value
from canter.codegen.views import View
from canter.kernels import driver
from canter.kernels.protocol import Job
from canter.kernels.random import shuffle

_IDLE, _ASLEEP = 0, 1
_PATIENCE = 2000
"""Turns of the waiting loop, about half a millisecond, before an idle helper goes to sleep."""
_ARRAY_DATA, _ARRAY_STRIDES = (object.__basicsize__ // 8 + field for field in (0, 3))
"""Words of NumPy's PyArrayObject, whose layout is part of its binary interface."""


class Seat(IntEnum):
    """One record for each thread. The caller's, the first, describes the pool."""

    MAIL = 0  # a job's address, idle or asleep; for the caller, 1 while the pool is in use
    THREADS = 1  # in that job; for the caller, in the pool
    NUMBER = 2
    LOCK = 3  # what the helper sleeps on
    SIZE = 16


@dataclass(frozen=True)
class Host:
    """Addresses in this process."""

    seats: int
    give_way: int
    acquire_lock: int
    release_lock: int
    save_thread: int
    restore_thread: int
    make_integer: int


def emit_runtime(module: Module, host: Host) -> None:
    """The functions "serve" (a helper's life), "enter" (called from Python) and "shuffle"."""
    waiting = driver.Waiting(host.give_way)
    work = driver.worker(module, waiting)
    _serve(module.kernel("serve", 1), host, waiting, work)
    _enter(module.kernel("enter", 3), host, waiting, work)
    shuffle(module.kernel("shuffle", 5))


def _serve(k: Kernel, host: Host, waiting: driver.Waiting, work: Kernel) -> None:
    seat = k.view(k.arguments[0])
    mail = seat.at(Seat.MAIL)
    with k.repeat(lambda turns: turns < 0):
        waiting.until(k, lambda turns: (mail.atomic_load() > _ASLEEP) | (turns > _PATIENCE))
        with k.when(mail.atomic_replace(_IDLE, _ASLEEP)):
            k.call(k.value(host.acquire_lock), seat[Seat.LOCK], 1)
        k.call(work, mail.atomic_load(), seat[Seat.NUMBER], seat[Seat.THREADS])
        mail.atomic("xchg", _IDLE)
    k.finish()


def _enter(k: Kernel, host: Host, waiting: driver.Waiting, work: Kernel) -> None:
    """A METH_FASTCALL function of NumPy arrays: the job, then one for each slot in use.

    It gives the number of steps done, or -1 less that number if the data was bad.
    """
    arrays, count = k.view(k.arguments[1]), k.arguments[2]
    job = k.view(k.view(arrays[0])[_ARRAY_DATA])
    with k.loop(0, count - 1) as slot:
        array = k.view(arrays[slot + 1])
        job[slot + Job.DATA] = array[_ARRAY_DATA]
        job[slot + Job.STRIDE] = k.view(array[_ARRAY_STRIDES])[0]
    job[Job.DONE] = job[Job.BAD_DATA] = 0
    python = k.call(k.value(host.save_thread))
    _run(k, host, waiting, work, job)
    k.call(k.value(host.restore_thread), python)
    outcome = (job[Job.BAD_DATA] > 0).select(-1 - job[Job.DONE], job[Job.DONE])
    k.finish(k.call(k.value(host.make_integer), outcome))


def _run(k: Kernel, host: Host, waiting: driver.Waiting, work: Kernel, job: View) -> None:
    """A caller that finds the pool in use works alone, which gives the same results."""

    def seat(number: Integer) -> View:
        return k.view(k.value(host.seats)).at(number * Seat.SIZE)

    def idle(helper: Value) -> Value:
        return seat(helper).at(Seat.MAIL).atomic_load() <= _ASLEEP

    claim = k.stack(1)
    claim[0], wanted = 1, job[Job.THREADS].at_most(seat(0)[Seat.THREADS])
    with k.when(wanted > 1):
        claim[0] = seat(0).at(Seat.MAIL).atomic_replace(0, 1).select(wanted, 1)
    threads = claim[0]
    with k.loop(1, threads) as helper:
        seat(helper)[Seat.THREADS] = threads
        with k.when(seat(helper).at(Seat.MAIL).atomic("xchg", job.address).equals(_ASLEEP)):
            k.call(k.value(host.release_lock), seat(helper)[Seat.LOCK])
    k.call(work, job.address, 0, threads)
    with k.loop(1, threads) as helper:
        waiting.until(k, lambda _: idle(helper))
    with k.when(threads > 1):
        seat(0).at(Seat.MAIL).atomic("xchg", 0)
