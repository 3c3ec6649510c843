"""Kernels that read the caller's sparse rows: making them dense, and multiplying them as they are.

The caller's array has three words for each row: the addresses of its columns and of its values,
and their number. Columns may come in any order, and more than once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from canter.codegen.target import Target
from canter.codegen.values import FLOAT64, INT64, UINT64, DType, Integer, Value
from canter.codegen.views import View
from canter.kernels.protocol import Call, Context, Job
from canter.kernels.transfer import check_range, decode, pieces

Body = Callable[[Value, Value, list[Value]], Sequence[Value]]
"""(column, value, state) to the next state."""

_ROWS_AT_ONCE = 8
"""Of the weights: enough to hide a sum's latency, and no more than a set of the cache holds."""
_VECTORS_AT_ONCE = 8


@dataclass(frozen=True)
class Entries:
    """How to read a row of the chunk.

    Its operands come after a kernel's own: if `scaled`, a factor for each column; and if some
    columns are `filled` in every row, their numbers and their values `[row][stride]`.
    """

    slot: int
    dtype: DType
    column_dtype: DType
    columns: int
    typical: int = field(compare=False)
    """In a whole chunk. It changes no code."""
    scaled: bool = False
    filled: int = 0
    stride: int = 0

    def fold(
        self, call: Call, operands: list[View], row: Value, state: list[Value], body: Body
    ) -> list[Value]:
        k, line = call.k, self._line(call, row)
        columns, values = k.view(line[0], self.column_dtype), k.view(line[1], self.dtype)

        def given(n: Value, state: list[Value]) -> Sequence[Value]:
            # The columns have been checked, but the caller may have changed them since.
            column = columns[n].to(INT64).to(UINT64).at_most(self.columns - 1).to(INT64)
            value = decode(values.at(n), self.dtype, 0).to(FLOAT64)
            if self.scaled:  # a filled column's factor is 0, which has to hold against infinity
                factor = operands[0][column]
                value = factor.equals(0).select(factor, value * factor)
            return body(column, value, state)

        def filled(n: Value, state: list[Value]) -> Sequence[Value]:
            return body(operands[1][n], operands[2][row * self.stride + n], state)

        state = k.fold(line[2], state, given)
        return k.fold(self.filled, state, filled) if self.filled else state

    def each(
        self, call: Call, operands: list[View], row: Value, do: Callable[[Value, Value], None]
    ) -> None:
        def body(column: Value, value: Value, state: list[Value]) -> list[Value]:
            do(column, value)
            return state

        self.fold(call, operands, row, [], body)

    def _line(self, call: Call, row: Value) -> View:
        order, place = call.context[Context.ORDER], call.context[Context.FIRST] + row
        listed = call.k.view((order > 0).select(order + place * 8, call.context.address))[0]
        offset = (order > 0).select(listed, place) * call.job[Job.STRIDE + self.slot]
        return call.k.view(call.job[Job.DATA + self.slot] + offset)


@dataclass(frozen=True)
class Scatter:
    """Operands: the target `[row][stride]`; and each column's place in it, or -1 for none."""

    entries: Entries
    size: int
    stride: int
    capacity: int

    def cycles(self, target: Target) -> float:
        return 4 * self.entries.typical + self.capacity * self.size / 4

    def emit(self, call: Call) -> None:
        k, (target, places) = call.k, call.operands

        def put(column: Value, value: Value) -> None:
            place = places[column].to(INT64)
            with k.when(place >= 0):
                dense[place] += value

        with k.loop(*call.share(call.context[Context.ROWS])) as row:
            dense = target.at(row * self.stride)
            _clear(call, dense, self.size)
            self.entries.each(call, [], row, put)


@dataclass(frozen=True)
class Check:
    """Whether all entries are `valid` numbers of `dtype`."""

    entries: Entries
    valid: tuple[float, float]
    dtype: DType

    def cycles(self, target: Target) -> float:
        return 4 * self.entries.typical

    def emit(self, call: Call) -> None:
        def check(column: Value, value: Value) -> None:
            check_range(call, value.splat(1), self.valid, self.dtype)

        with call.k.loop(*call.share(call.context[Context.ROWS])) as row:
            self.entries.each(call, call.operands, row, check)


class _Groups(NamedTuple):
    """How a kernel goes through the outputs: in groups of `size` steps."""

    width: int
    """Of a step's vector, or 0 for one output."""
    steps: int
    number: int
    size: int
    across: int
    """In the weights, from one output to the next."""
    down: int
    """And from one column to the next."""

    @property
    def step(self) -> int:
        return self.width or 1


@dataclass(frozen=True)
class _Dense:
    """Operands: weights or their gradient, and for each row the outputs or their gradient."""

    entries: Entries
    outputs: int
    panel: int
    strides: tuple[int, int, int]
    """Of the second operand: for a panel, a sample and an output."""
    table_stride: int
    """Unless 0, the first operand is `[column][table_stride]`, and the second is in rows."""

    def cycles(self, target: Target) -> float:
        return self.entries.typical * self.outputs / (4 if self.table_stride else 1)

    def _groups(self, call: Call, most_vectors: int) -> _Groups:
        width = call.k.target.lanes(call.operands[0].dtype) if self.table_stride else 0
        steps = -(-self.outputs // (width or 1))
        count = -(-steps // (most_vectors if width else _ROWS_AT_ONCE))
        strides = (1, self.table_stride) if width else (self.entries.columns, 1)
        return _Groups(width, steps, count, -(-steps // count), *strides)

    def _of_row(self, call: Call, row: Value, output: Integer) -> View:
        panel, sample, step = self.strides
        place = row // self.panel * panel + row % self.panel * sample
        return call.operands[1].at(place + output * step)


class SparseProduct(_Dense):
    def emit(self, call: Call) -> None:
        k, (weights, _, *own), context = call.k, call.operands, call.context
        g, rows = self._groups(call, k.target.registers - 4), context[Context.PANELS] * self.panel
        zeros = [k.constant(0, weights.dtype, g.width)] * g.size

        def add(block: View, column: Value, value: Value, totals: list[Value]) -> list[Value]:
            start, factor = block.at(column * g.down), totals[0].match(value.to(weights.dtype))
            terms = (start.at(n * g.step * g.across).load(g.width) * factor for n in range(g.size))
            return [total + term for total, term in zip(totals, terms)]

        with k.loop(*call.share(g.number * rows)) as unit:
            first, row = (unit // rows * g.size).at_most(g.steps - g.size) * g.step, unit % rows
            real, result = row.at_most(context[Context.ROWS] - 1), self._of_row(call, row, first)
            body = partial(add, weights.at(first * g.across))
            for n, total in enumerate(self.entries.fold(call, own, real, zeros, body)):
                result.at(n * g.step * self.strides[2]).store(total)


@dataclass(frozen=True)
class SparseGradient(_Dense):
    """Adds to the shard's gradient. Each thread owns some outputs, so the order is fixed."""

    shard_stride: int

    def cycles(self, target: Target) -> float:
        return 2 * super().cycles(target) + self.outputs * self.entries.columns / 4

    def emit(self, call: Call) -> None:
        k, g = call.k, self._groups(call, _VECTORS_AT_ONCE)
        whole, rest = divmod(g.steps, g.size)
        with k.loop(*call.share(whole + bool(rest))) as group:
            for size, wanted in ((g.size, group < whole), (rest, group >= whole))[: 1 + bool(rest)]:
                with k.when(wanted):
                    self._add(call, g._replace(size=size), group * (g.size * g.step))

    def _add(self, call: Call, g: _Groups, first: Value) -> None:
        k, (sums, _, *own), context = call.k, call.operands, call.context
        block = sums.at(context[Context.SHARD] * self.shard_stride + first * g.across)
        columns, outputs = self.entries.columns, range(0, g.size * g.step, g.step)
        runs, length = (columns, outputs.stop) if g.width else (1, g.size * columns)
        with k.when(context[Context.FRESH] > 0), k.loop(0, runs) as run:
            _clear(call, block.at(run * g.down), length)

        def add(column: Value, value: Value) -> None:
            start, factor = block.at(column * g.down), changes[0].match(value.to(sums.dtype))
            for output, change in zip(outputs, changes):
                total = start.at(output * g.across)
                total.store(total.load(g.width) + change * factor)

        with k.loop(0, context[Context.ROWS]) as row:
            gradient = self._of_row(call, row, first)
            changes = [gradient.at(n * self.strides[2]).load(g.width) for n in outputs]
            self.entries.each(call, own, row, add)


def _clear(call: Call, memory: View, size: int) -> None:
    for start, width in pieces(call.k, size, call.k.target.lanes(memory.dtype)):
        memory.at(start).store(call.k.constant(0, memory.dtype, width))
