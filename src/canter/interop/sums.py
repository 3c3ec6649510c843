"""Adding up an array over MPI ranks, in place, with the same bits for all of them."""

import math
from typing import Any

import numpy as np

from canter.extras import require
from canter.memory import CACHE_LINE, Array, round_up

MPI = require("mpi4py.MPI", "mpi")

_LEAST_SHARED_BYTES = 1 << 14
_PIECE_BYTES = 1 << 18
"""Arrays pass through shared memory in pieces, which stay in the cache and need little of it."""


class Sums:
    """On one host, large arrays meet in shared memory, which takes fewer copies than MPI's sum."""

    def __init__(self, comm: Any, one_host: bool) -> None:
        self._comm, self._one_host = comm.Dup(), one_host
        self._window: Any = None
        self._memory = np.empty((0, 0, 0), np.uint8)

    def close(self) -> None:
        if self._window is not None:
            self._window.Free()
        self._comm.Free()

    def add(self, array: Array) -> None:
        if not self._one_host or array.nbytes < _LEAST_SHARED_BYTES:
            self._comm.Allreduce(MPI.IN_PLACE, array)
            return
        if self._window is None:
            self._share_memory()
        cells = self._memory.view(array.dtype)
        piece = len(cells) * cells.shape[2]
        with np.errstate(all="ignore"):
            for start in range(0, len(array), piece):
                self._add_piece(array[start : start + piece], cells)

    def _share_memory(self) -> None:
        comm, size = self._comm, self._comm.size
        shape = size, size, round_up(_PIECE_BYTES // size, CACHE_LINE)
        self._window = MPI.Win.Allocate_shared(0 if comm.rank else math.prod(shape), comm=comm)
        memory = np.frombuffer(self._window.Shared_query(0)[0], np.uint8, math.prod(shape))
        self._memory = memory.reshape(shape)

    def _add_piece(self, piece: Array, cells: Array) -> None:
        """Rank r adds up part r. `cells[a, r]` carries a's share of it, and `cells[r, r]` the sum.

        Cells never move, so a rank that is ahead writes to none that another is still reading.
        """
        rank, size = self._comm.rank, len(cells)
        length = -(-len(piece) // size)
        others = {r: piece[r * length : (r + 1) * length] for r in range(size)}
        own = others.pop(rank)
        for other, part in others.items():
            cells[rank, other, : len(part)] = part
        self._window.Fence()
        for other in others:
            own += cells[other, rank, : len(own)]
        cells[rank, rank, : len(own)] = own
        self._window.Fence()
        for other, part in others.items():
            part[:] = cells[other, other, : len(part)]
