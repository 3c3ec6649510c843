"""Adding up an array over MPI ranks, in place, with the same bits for all of them."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from canter.codegen import target
from canter.codegen.jit import Function, Module, load
from canter.codegen.values import DType
from canter.extras import require
from canter.kernels.driver import Waiting
from canter.kernels.exchange import Exchange, emit_add, emit_join, shared_bytes
from canter.memory import Array, address_of
from canter.runtime.native import address_of_function, give_way
from canter.runtime.program import Joining

MPI = require("mpi4py.MPI", "mpi")

_MOST_NEIGHBOURS = 4
"""Each reads what all the others have written, so for more ranks MPI's own sum moves less."""
_Function = ctypes.CFUNCTYPE(None, ctypes.c_int64)


@cache
def _kernels(dtype: DType, neighbours: int) -> dict[str, Function]:
    module = Module(target.native())
    emit_join(module, dtype)
    if neighbours:
        emit_add(module, dtype, neighbours, Waiting(give_way()))
    return load([module])


class Sums:
    """A few ranks on one host meet in shared memory, without Python. Others go through MPI.

    `fail` gets MPI's errors, which cannot pass through native code.
    """

    def __init__(self, comm: Any, one_host: bool, fail: Callable[[BaseException], Any]) -> None:
        self._comm, self._fail, self._window, self._memory = comm.Dup(), fail, None, 0
        if one_host and comm.size <= _MOST_NEIGHBOURS:
            size = 0 if comm.rank else shared_bytes(comm.size)
            self._window = MPI.Win.Allocate_shared(size, comm=self._comm)
            memory = np.frombuffer(self._window.Shared_query(0)[0], np.uint8)
            memory[:size], self._memory = 0, address_of(memory)
            self._window.Fence()

    def close(self) -> None:
        if self._window is not None:
            self._window.Free()
        self._comm.Free()

    def joining(self, array: Array) -> Joining:
        """The kernel that replaces `array` by its sum over all ranks."""
        comm, shared = self._comm, self._window is not None
        kernels = _kernels(array.dtype, comm.size * shared)

        def call_mpi(_: int) -> None:
            try:
                if shared:  # the rank that is late may be waiting for MPI to send a message of ours
                    comm.Iprobe()
                else:
                    comm.Allreduce(MPI.IN_PLACE, array)
            except BaseException as error:
                self._fail(error)

        callback = _Function(call_mpi)
        words = {
            Exchange.ARRAY: address_of(array),
            Exchange.COUNT: array.size,
            Exchange.ADD: kernels["add"].address if shared else address_of_function(callback),
            Exchange.ATTEND: address_of_function(callback),
            Exchange.MEMORY: self._memory,
            Exchange.RANK: comm.rank,
        }
        operands = np.array([words[name] for name in Exchange], np.int64)
        return Joining(kernels["join"].address, operands, callback)

    def adder(self, array: Array) -> Callable[[], None]:
        """The same sum, for Python to call."""
        joining = self.joining(array)
        add = _Function(int(joining.operands[Exchange.ADD]))
        return partial(lambda address, _: add(address), address_of(joining.operands), joining)
