"""Training on the ranks of an MPI communicator."""

import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import numpy as np

from canter.codegen import target
from canter.compiled.data import DataError
from canter.extras import require
from canter.files.errors import ModelFileError
from canter.files.state import decode_state, encode_state
from canter.interop.sums import MPI, Sums
from canter.layers.normalization import Standardize
from canter.network import Network
from canter.runtime import cores
from canter.training.company import ALONE, Company
from canter.training.standing import Snapshot

T = TypeVar("T")

_SECONDS_TO_BE_HEARD = 10.0
"""A rank that has failed waits this long to tell the others, and then ends the job."""
_PASSED_ON = (DataError, ModelFileError, ValueError, TypeError, OSError, KeyboardInterrupt)
"""Other errors reach the other ranks as `RuntimeError`."""


def company(comm: Any) -> Company:
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD, but is {comm!r}.")
    return Ranks(comm) if comm.size > 1 else ALONE


class _Channels(NamedTuple):
    """Separate, so that neither the user's messages nor sums are mistaken for talk."""

    talk: Any
    sums: Sums
    threads: int
    """This rank's share of its host."""


def _channels(comm: Any) -> _Channels:
    """They are slow to open, so they stay with `comm` until that is freed."""
    channels: _Channels | None = comm.Get_attr(_channels_key())
    if channels is None:
        neighbours = comm.Split_type(MPI.COMM_TYPE_SHARED)
        # In a sum, the others are inside a step, and cannot be told of an error.
        sums = Sums(comm, neighbours.size == comm.size, partial(_abort, comm))
        channels = _Channels(comm.Dup(), sums, _share_of_cores(neighbours))
        neighbours.Free()
        comm.Set_attr(_channels_key(), channels)
    return channels


@cache
def _channels_key() -> Any:
    def close(comm: Any, key: int, channels: _Channels) -> None:
        channels.sums.close()
        channels.talk.Free()

    return MPI.Comm.Create_keyval(delete_fn=close)


class Ranks(Company):
    """Each exchange has room for an error, so a rank that fails can answer whichever comes next."""

    def __init__(self, comm: Any) -> None:
        self.rank, self.size = comm.rank, comm.size
        self._given, self._exits = comm, ExitStack()
        self._signals: list[Callable[[], Any]] = []
        self._all_know = False

    def __enter__(self) -> Self:
        _end_job_on_uncaught_error()
        with ExitStack() as exits:
            exits.enter_context(_deferring_signals(self._signals))
            self._talk, sums, threads = _channels(self._given)
            self.join = sums.joining
            exits.callback(cores.set_threads, cores.cap)
            cores.set_threads(min(cores.cap, threads))
            self._exits = exits.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        with self._exits:
            if error is None:
                self._exchange(None)
            elif not self._all_know:
                self._tell(error)

    def gather(self, value: T) -> list[T]:
        while self._signals:
            self._signals.pop(0)()
        return self._exchange(value)

    def _exchange(self, value: T) -> list[T]:
        answers = self._talk.allgather((None, value))
        for rank, (kind, message) in enumerate(answers):
            if kind:
                self._all_know = True
                raise kind(f"On rank {rank}: {message}")
        return [answer for _, answer in answers]

    def _tell(self, error: BaseException) -> None:
        kind = next((kind for kind in _PASSED_ON if isinstance(error, kind)), None)
        message = str(error) if kind else f"{type(error).__name__}: {error}"
        alarm = threading.Timer(_SECONDS_TO_BE_HEARD, _abort, [self._given, error])
        alarm.start()
        try:
            self._talk.allgather((kind or RuntimeError, message))
        finally:
            alarm.cancel()

    def from_first(self, make: Callable[[], T]) -> T:
        value = None if self.rank else make()
        self.gather(None)
        shared: T = self._talk.bcast(value)
        return shared

    def agree(self, facts: Callable[[], Mapping[str, Any]]) -> None:
        first, *others = self.gather({name: _portable(fact) for name, fact in facts().items()})
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if other[name] != first[name]):
                raise ValueError(
                    f"All ranks must have the same {name}, but rank 0 has {first[name]} "
                    f"and rank {rank} has {other[name]}."
                )

    def share_state(self, network: Network) -> None:
        layers = [layer for _, layer in network.walk()]
        self.agree(
            lambda: {
                "network": (network, network.dtype, [layer.trainable for layer in layers]),
                "sample shape": network.standing.sample_shape,
                "instruction set": target.current(),
            }
        )
        scalers: list[Any] = [layer for layer in layers if isinstance(layer, Standardize)]
        self._share_arrays(network)
        statistics = self.from_first(lambda: [(layer.mean, layer.std) for layer in scalers])
        for layer, (mean, std) in zip(scalers, statistics):
            if not (np.array_equal(layer.mean, mean) and np.array_equal(layer.std, std)):
                layer.mean, layer.std = mean, std

    def _share_arrays(self, network: Network) -> None:
        """Straight into a rank's own where its counts are the first's, as after an earlier fit."""
        now = Snapshot.of(network, network.optimizer, list(network.state().values()))
        record, arrays = encode_state(now, network, "")
        own = record, [(key, array.shape, array.dtype) for key, array in arrays.items()]
        record, forms = first = self.from_first(lambda: own)
        if behind := bool(self.rank) and first != own:
            arrays = {key: np.empty(shape, dtype) for key, shape, dtype in forms}
        self.gather(None)
        for array in arrays.values():
            self._talk.Bcast(array)
        if behind:
            decode_state(record, arrays, network, "").restore(network, network.optimizer)


def _share_of_cores(neighbours: Any) -> int:
    """`neighbours` are the ranks on this host. Those that are bound to other cores do not count."""
    affinity = getattr(os, "sched_getaffinity", None)
    own = set(affinity(0) if affinity else range(os.cpu_count() or 1))
    sharing = len([cpus for cpus in neighbours.allgather(own) if cpus & own])
    # That variable is meant for each process, and a container's quota for all of them.
    usable = len(own) if "OMP_NUM_THREADS" in os.environ else cores.available()
    return max(usable // sharing, 1)


def _portable(fact: Any) -> str:
    """Without the addresses of functions, which differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", fact if isinstance(fact, str) else repr(fact))


@contextmanager
def _deferring_signals(waiting: list[Callable[[], Any]]) -> Iterator[None]:
    """A handler that raised inside a step would leave the other ranks in the middle of a sum."""

    def defer(number: int, frame: Any) -> None:
        waiting.append(lambda: handlers[number](number, frame))

    in_charge = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in signal.Signals} if in_charge else {}
    handlers: dict[int, Any] = {n: handler for n, handler in found.items() if callable(handler)}
    for number in handlers:
        signal.signal(number, defer)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        while waiting:
            waiting.pop(0)()


def _abort(comm: Any, error: BaseException) -> NoReturn:
    traceback.print_exception(error)
    _let_the_report_out()
    comm.Abort(1)
    raise error


def _let_the_report_out() -> None:
    """Once a job is aborted, the launcher drops the output that it has not yet passed on."""
    sys.stderr.flush()
    time.sleep(0.5)


@cache
def _end_job_on_uncaught_error() -> None:
    """Python would otherwise wait at its exit for ranks that are waiting for this one."""
    report = sys.excepthook

    def report_and_abort(kind: Any, error: BaseException, trace: Any) -> None:
        report(kind, error, trace)
        _let_the_report_out()
        require("mpi4py.run", "mpi").set_abort_status(1)

    sys.excepthook = report_and_abort
