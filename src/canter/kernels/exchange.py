"""Adding up an array over processes from inside a step."""

import math
from collections.abc import Iterator
from enum import IntEnum, auto
from functools import reduce
from operator import add

from canter.codegen.jit import Module
from canter.codegen.kernel import Kernel
from canter.codegen.values import DType, Value
from canter.codegen.views import View
from canter.kernels.driver import Waiting
from canter.kernels.protocol import Context, Job
from canter.memory import CACHE_LINE

_PIECE_BYTES = 1 << 18
"""Arrays pass through shared memory in pieces, which stay in the cache and need little of it."""
_SEAT_BYTES = 2 * CACHE_LINE
_TURNS_UNATTENDED = 1024


class Exchange(IntEnum):
    """The operands of both kernels."""

    ARRAY = 0
    COUNT = auto()
    ADD = auto()  # "add", or another function of these operands that does its job
    ATTEND = auto()  # a function to call now and then during a long wait
    MEMORY = auto()  # `shared_bytes` that start as zeros
    RANK = auto()


def shared_bytes(ranks: int) -> int:
    """For each rank: its count of pieces so far, and two cells."""
    return ranks * (_SEAT_BYTES + 2 * _PIECE_BYTES)


def emit_join(module: Module, dtype: DType) -> None:
    """The kernel "join". Bad data spoils the sums, so every process stops at the same check."""
    k = module.kernel("join", 2)
    operands, context = map(k.view, k.arguments)
    array, job = k.view(operands[Exchange.ARRAY], dtype), k.view(context[Context.JOB])
    with k.when(job[Job.BAD_DATA] > 0), k.loop(0, operands[Exchange.COUNT]) as place:
        array[place] = math.nan
    k.call(operands[Exchange.ADD], operands.address)
    k.finish()


def emit_add(module: Module, dtype: DType, ranks: int, waiting: Waiting) -> None:
    """The function "add", for ranks that share memory. All add in one order, for equal bits."""
    k = module.kernel("add", 1)
    operands = k.view(k.arguments[0])
    memory, rank, count = (operands[w] for w in (Exchange.MEMORY, Exchange.RANK, Exchange.COUNT))
    length, seat = _PIECE_BYTES // dtype.itemsize, k.view(memory + rank * _SEAT_BYTES)
    with k.loop(0, count, length) as start:
        piece = k.view(operands[Exchange.ARRAY], dtype).at(start)
        size, number = (count - start).at_most(length), seat[0]
        # Two sets of cells take turns, so a rank that is ahead spoils none that is being read.
        cells = k.view(memory + ranks * _SEAT_BYTES, dtype).at(number % 2 * (ranks * length))
        # Cells change hands too: writing to one that this core has just read moves no line.
        own, *parts = (cells.at((n + number // 2) % ranks * length) for n in (rank, *range(ranks)))
        addresses = (rank.equals(n).select(piece.address, p.address) for n, p in enumerate(parts))
        parts = [k.view(address, dtype) for address in addresses]
        for place, width in _vectors(k, size, dtype):
            own.at(place).store(piece.at(place).load(width))
        seat.atomic("add", 1)
        with k.loop(0, ranks) as other:
            _await(k, k.view(memory + other * _SEAT_BYTES), number, operands, waiting)
        for place, width in _vectors(k, size, dtype):
            piece.at(place).store(reduce(add, (part.at(place).load(width) for part in parts)))
    k.finish()


def _await(k: Kernel, seat: View, number: Value, operands: View, waiting: Waiting) -> None:
    def arrived(turns: Value) -> Value:
        with k.when(((turns + 1) % _TURNS_UNATTENDED).equals(0)):
            k.call(operands[Exchange.ATTEND], operands.address)
        return seat.atomic_load() > number

    waiting.until(k, arrived)


def _vectors(k: Kernel, size: Value, dtype: DType) -> Iterator[tuple[Value, int]]:
    """A loop over whole cache lines and one over the rest, each open while the caller has it."""
    line = CACHE_LINE // dtype.itemsize
    whole = size // line * line
    for start, stop, width in ((0, whole, line), (whole, size, 1)):
        with k.loop(start, stop, width) as place:
            yield place, width
