"""Rows of a table by their numbers, and the gradient of that table."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from canter.codegen.kernel import Kernel
from canter.codegen.target import Target
from canter.codegen.values import INT64, Value
from canter.codegen.views import View
from canter.kernels.protocol import Call, Context
from canter.kernels.transfer import pieces


@dataclass(frozen=True)
class _Indexed:
    """Operands: table `[count][size]`, indices `[row][index_stride]`, values `[row][stride]`."""

    count: int
    size: int
    indices: int
    index_stride: int
    stride: int
    capacity: int
    panel: int

    def cycles(self, target: Target) -> float:
        return self.capacity * self.indices * (4 + self.size / 4)

    @contextmanager
    def _entries(self, call: Call, row: Value) -> Iterator[tuple[Value, View]]:
        """Each index of one row, with its values."""
        _, indices, values = call.operands
        with call.k.loop(0, self.indices) as place:
            index = indices[row * self.index_stride + place].to(INT64)
            yield index, values.at(row * self.stride + place * self.size)


class Lookup(_Indexed):
    def emit(self, call: Call) -> None:
        k, table = call.k, call.operands[0]
        with (
            k.loop(*call.share(call.context[Context.PANELS] * self.panel)) as row,
            self._entries(call, row) as (index, values),
        ):
            for start, width in pieces(k, self.size, k.target.lanes(table.dtype)):
                values.at(start).store(table.at(index * self.size + start).load(width))


@dataclass(frozen=True)
class LookupGradient(_Indexed):
    """Adds the values to the shard's table. Each thread owns some rows, so the order is fixed."""

    shard_stride: int = 0

    def emit(self, call: Call) -> None:
        k, table = call.k, call.operands[0].at(call.context[Context.SHARD] * self.shard_stride)
        first, stop = call.share(self.count)
        with (
            k.loop(0, call.context[Context.ROWS]) as row,
            self._entries(call, row) as (index, values),
            k.when((index >= first) & (index < stop)),
        ):
            _add(k, table.at(index * self.size), values, self.size)


def _add(k: Kernel, target: View, source: View, size: int) -> None:
    """`target += source`, in ever narrower vectors."""
    width, done = k.target.lanes(target.dtype), 0
    while done < size:
        if stop := (size - done) // width * width:
            with k.loop(done, done + stop, width) as start:
                target.at(start).store(target.at(start).load(width) + source.at(start).load(width))
        width, done = width // 2, done + stop
