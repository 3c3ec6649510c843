"""The kernels that touch the caller's dense arrays, and never read or write past a row's end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from canter.codegen.formulas import VectorFormulas
from canter.codegen.kernel import Kernel
from canter.codegen.target import Target
from canter.codegen.values import FLOAT32, FLOAT64, INT64, UINT32, UINT64, DType, Integer, Value
from canter.codegen.views import View
from canter.formula.expr import Expr
from canter.kernels.protocol import Call, Context, Job
from canter.kernels.tiling import operation_count
from canter.memory import CACHE_LINE

_BYTE = np.dtype(np.uint8)
_PREFETCH_BYTES = 4096
ROWS_AHEAD = 64


def pieces(
    k: Kernel, size: int, lanes: int, shared: Call | None = None
) -> Iterator[tuple[Integer, int]]:
    """The start and width of vectors that cover `size` elements. The last may overlap.

    Many are covered by a loop, which is open while the caller handles its one piece. The
    threads of a `shared` call each get some.
    """
    width = min(lanes, 1 << size.bit_length() - 1)
    if size <= 2 * width:
        yield from ((start, width) for start in sorted({0, size - width}))
    else:
        first, stop = (n * width for n in shared.share(-(-size // width))) if shared else (0, size)
        with k.loop(first, stop, width) as start:
            yield start.at_most(size - width) if size % width else start, width


def decode(view: View, dtype: DType, width: int) -> Value:
    """Numbers of any real type and byte order."""
    size = dtype.itemsize
    bits = view.as_type(np.dtype(f"u{size}")).load(width)
    if not dtype.isnative:
        bits = bits.call("bswap")
    if (dtype.kind, size) == ("f", 2):
        return _widen_half(bits.to(UINT32))
    return (bits > 0).to(_BYTE) if dtype.kind == "b" else bits.bits_as(dtype.newbyteorder("="))


def _widen_half(bits: Value) -> Value:
    """By hand: for processors without the instruction LLVM calls a library that may be absent."""
    size = bits & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).select(size.match(224 << 23), 112 << 23)
    subnormal = (size.to(FLOAT32) * 2.0**-24).bits_as(UINT32)
    return ((size < 0x400).select(subnormal, normal) | (bits >> 15 << 31)).bits_as(FLOAT32)


@dataclass(frozen=True)
class Gather:
    """Copies the chunk's rows from the caller's array, converting and checking them.

    Operands: the target `[row][stride]`; 0, 1, 2, … for `capacity + ROWS_AHEAD` rows; the byte
    offset of each element in the caller's row; and perhaps a shift and a scale for each.
    The last row is repeated to fill its panel.
    """

    slot: int
    dtype: DType
    size: int
    stride: int
    capacity: int
    panel: int
    contiguous: bool
    valid: tuple[float, float] | None
    whole: bool
    by_columns: bool
    """Threads share out the columns, and not the rows."""
    staged: int = 0
    """Unless 0, the rows come from a last operand, in which they lie so many bytes apart."""

    def cycles(self, target: Target) -> float:
        return self.capacity * (4 + self.size * (0.25 if self.contiguous else 2))

    def emit(self, call: Call) -> None:
        k, context, (target, counting, offsets, *scaling) = call.k, call.context, call.operands
        first, last = context[Context.FIRST], context[Context.ROWS] - 1
        order, stride = context[Context.ORDER], call.job[Job.STRIDE + self.slot]
        # Without an order, the rows are found the same way: by counting from the chunk's first.
        numbers = k.view((order > 0).select(order + first * 8, counting.address))
        skipped = (order > 0).select(0, first * stride)
        data = k.view(call.job[Job.DATA + self.slot], _BYTE).at(skipped)
        if self.staged:
            numbers, stride, data = counting, k.value(self.staged), scaling.pop().as_type(_BYTE)
        ahead = min(max(_PREFETCH_BYTES // (self.size * self.dtype.itemsize), 2), ROWS_AHEAD)
        upcoming = numbers.at((call.job[Job.ROWS] - 1 - first - last).at_most(ahead))
        data = data.at(offsets[0]) if self.contiguous else data
        lanes = k.target.lanes(target.dtype) if self.contiguous else 1
        rows = context[Context.PANELS] * self.panel
        with k.loop(*(0, rows) if self.by_columns else call.share(rows)) as row:
            real = row.at_most(last)
            source, later = data.at(numbers[real] * stride), data.at(upcoming[real] * stride)
            if self.contiguous and self.size > 1:  # a row seldom ends with a cache line
                later.at(self.size * self.dtype.itemsize - 1).prefetch()
            for start, width in pieces(k, self.size, lanes, call if self.by_columns else None):
                offset = start * self.dtype.itemsize if self.contiguous else offsets[start]
                for line in range(0, width * self.dtype.itemsize, CACHE_LINE):
                    later.at(offset + line).prefetch()
                value = decode(source.at(offset), self.dtype, width)
                if scaling:
                    shift, scale = (view.at(start).load(width) for view in scaling)
                    value = (value.to(FLOAT64) - shift) * scale
                target.at(row * self.stride + start).store(self._checked(call, value, target.dtype))

    def _checked(self, call: Call, value: Value, dtype: DType) -> Value:
        if self.valid is None:
            return value
        if not self.whole:
            return check_range(call, value, self.valid, dtype)
        good, value = _whole_within(value, *map(int, self.valid))
        _insist(call, good)
        return value


def check_range(call: Call, value: Value, valid: tuple[float, float], dtype: DType) -> Value:
    """`value` in `dtype`, in which it has to be finite and `valid`."""
    value, largest = value.to(dtype), float(np.finfo(dtype).max)
    low, high = max(valid[0], -largest), min(valid[1], largest)
    _insist(call, value.call("fabs") <= high if low == -high else (value >= low) & (value <= high))
    return value


def _insist(call: Call, good: Value) -> None:
    with call.k.when((~good).any()):
        call.job[Job.BAD_DATA] = 1


def _whole_within(value: Value, low: int, high: int) -> tuple[Value, Value]:
    """Which values are whole numbers in the range; and all, made safe to use as indices."""
    if value.dtype.kind == "f":
        value = value.to(FLOAT64)
        inside = (value >= low) & (value <= high)
        whole = inside.select(value, low).to(INT64)
        return inside & whole.to(FLOAT64).equals(value), whole
    lowest = max(low, 0) if value.dtype.kind == "u" else low
    inside = (value.to(INT64) - lowest).to(UINT64) <= high - lowest
    return inside, inside.select(value.to(INT64), low)


@dataclass(frozen=True)
class Deliver:
    """Copies the chunk's rows from the operand `[row][stride]` to the caller's array."""

    slot: int
    size: int
    stride: int
    capacity: int

    def cycles(self, target: Target) -> float:
        return self.capacity * (2 + self.size / 4)

    def emit(self, call: Call) -> None:
        k, (source,), first = call.k, call.operands, call.context[Context.FIRST]
        data, stride = call.job[Job.DATA + self.slot], call.job[Job.STRIDE + self.slot]
        with k.loop(*call.share(call.context[Context.ROWS])) as row:
            target = k.view(data + (first + row) * stride, source.dtype)
            for start, width in pieces(k, self.size, k.target.lanes(source.dtype)):
                target.at(start).store(source.at(row * self.stride + start).load(width))


@dataclass(frozen=True)
class Elementwise:
    """`formula` of each element of the caller's first array, into the second: a row is one."""

    formula: Expr
    dtype: DType

    def cycles(self, target: Target) -> float:
        return math.inf  # the length is not known yet

    def element_cycles(self, target: Target) -> float:
        return max(operation_count(self.formula) / 3, 3) / target.lanes(self.dtype)

    def emit(self, call: Call) -> None:
        k, count, lanes = call.k, call.context[Context.ROWS], call.k.target.lanes(self.dtype)
        source, target = (k.view(call.job[Job.DATA + slot], self.dtype) for slot in (0, 1))
        formula = VectorFormulas([self.formula], self.dtype)

        def compute(starts: list[Value], width: int) -> None:
            inputs = [source.at(start).load(width) for start in starts]
            (results,) = formula.emit(k, width, [lambda _, x=x: x for x in inputs])
            for start, result in zip(starts, results):
                target.at(start).store(result)

        copies = 4 if operation_count(self.formula) < 60 else 2
        with k.either(count >= lanes) as (many, few):
            with many:
                # Whole cache lines of the target, but for vectors that overlap at both ends.
                early = target.address // self.dtype.itemsize % lanes
                with k.loop(*call.share((count + early).ceil_div(copies * lanes))) as number:
                    starts = (number * (copies * lanes) + n * lanes - early for n in range(copies))
                    compute([start.at_least(0).at_most(count - lanes) for start in starts], lanes)
            with few, k.loop(*call.share(count)) as element:
                compute([element], 1)
