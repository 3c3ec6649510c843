"""Adding up an array over MPI ranks, in place, with the same bits for all of them."""

import itertools
import math
from typing import Any

import numpy as np

from canter.extras import require
from canter.memory import Array

MPI = require("mpi4py.MPI", "mpi")

_MOST_NEIGHBOURS = 4
"""Each reads what all the others have written, so for more ranks MPI's own sum moves less."""
_LEAST_SHARED_BYTES = 1 << 14
_PIECE_BYTES = 1 << 18
"""Arrays pass through shared memory in pieces, which stay in the cache and need little of it."""


class Sums:
    """A few ranks on one host meet in shared memory, which takes fewer copies than MPI's sum."""

    def __init__(self, comm: Any, one_host: bool) -> None:
        self._comm, self._window = comm.Dup(), None
        if one_host and comm.size <= _MOST_NEIGHBOURS:
            shape = 2, comm.size, _PIECE_BYTES
            size = math.prod(shape)
            self._window = MPI.Win.Allocate_shared(0 if comm.rank else size, comm=self._comm)
            memory = np.frombuffer(self._window.Shared_query(0)[0], np.uint8, size)
            # Two sets of cells take turns, so a rank that is ahead spoils none that is being read.
            self._cells = itertools.cycle(memory.reshape(shape))
        self._rank = comm.rank

    def close(self) -> None:
        if self._window is not None:
            self._window.Free()
        self._comm.Free()

    @np.errstate(all="ignore")
    def add(self, array: Array) -> None:
        if self._window is None or array.nbytes < _LEAST_SHARED_BYTES:
            self._comm.Allreduce(MPI.IN_PLACE, array)
            return
        length = _PIECE_BYTES // array.itemsize
        for start in range(0, len(array), length):
            piece = array[start : start + length]
            cells = next(self._cells)[:, : piece.nbytes].view(array.dtype)
            cells[self._rank] = piece
            self._window.Fence()
            np.add(cells[0], cells[1], piece)
            for rank in range(2, len(cells)):
                piece += cells[rank]
