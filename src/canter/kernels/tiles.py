"""The one generator of tiled loops: products, convolutions, their gradients, sums and maps."""

import itertools
import math
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from canter.codegen.formulas import VectorFormulas, maximum
from canter.codegen.target import Target
from canter.codegen.values import INT64, Integer, Value
from canter.formula.expr import Expr, leaf, steady_parts, substitute
from canter.kernels.cursor import Cursor, Reader, along
from canter.kernels.nest import GIVEN, TOTAL, Access, Axis, Draw, Indexed, Nest
from canter.kernels.protocol import Call, Context, Job
from canter.kernels.random import Stream, scramble
from canter.kernels.shuffles import lane_totals
from canter.kernels.tiling import operation_count, plan

_UNROLLED_OPERATIONS = 64
"""Finishing steps are unrolled only up to this size: larger ones cost compile time and gain none."""


@dataclass(frozen=True)
class Tiled:
    """The routine that runs a nest whose operands are numbered."""

    nest: Nest

    def cycles(self, target: Target) -> float:
        return plan(self.nest, target).cycles

    def emit(self, call: Call) -> None:
        _Emitter(self.nest, call).emit()


class _Emitter:
    """Each block's totals are gathered in registers, parked on the stack, and then finished.

    A last block that would stick out is moved back to fit, and skips the finishing of what its
    neighbour has done. So edges need no code of their own, and updates in place happen once.
    """

    def __init__(self, nest: Nest, call: Call) -> None:
        self.nest, self.call, self.k = nest, call, call.k
        self.tiling = plan(nest, call.k.target)
        self.across = self.tiling.lane in nest.reduced
        self.views: dict[Any, Any] = dict(enumerate(call.operands))
        draws = (value for value in nest.factors + nest.finishing if isinstance(value, Draw))
        self.streams = {draw.operand: self._stream(draw) for draw in draws}
        self.parked = self._parking()
        self.hoisted: dict[Expr, Value] = {}
        values = [substitute(value, {TOTAL: leaf(self.parked)}) for _, value in nest.stores]
        self.values = VectorFormulas(self._hoist(values), nest.dtype)
        self.update = VectorFormulas([nest.update], nest.dtype)

    def emit(self) -> None:
        nest, lanes = self.nest, [along(self.tiling.lane), along(self.tiling.vector)]
        factors = [value.index for value in nest.factors] + lanes
        finishing = [value.index for value in nest.finishing] + lanes[1:]
        start = Cursor({}).following(factors + finishing)
        given = {
            axis: word
            for axis, word in GIVEN.items()
            if any(i.stride(axis) for i in finishing + factors)
        }
        start = start.shifted({axis: self.call.context[word] for axis, word in given.items()})
        with self._blocks() as (origin, skipped):
            cursor = start.shifted(origin)
            if self.across:
                self._sum_across_lanes(cursor.following(factors))
            elif nest.reduced:
                self._sum_in_lanes(cursor.following(factors))
            self._finish(cursor.following([*finishing, self.parked.index]), skipped)

    # Preparation

    def _stream(self, draw: Draw) -> Stream:
        step, name = self.call.context[Context.STEP], self.views[draw.operand][0].to(INT64)
        return Stream(scramble(self.call.job[Job.SEED], name, step))

    def _parking(self) -> Access:
        """Stack memory for one block's totals. Each line has room in front for a tile moved back."""
        tiling, vector = self.tiling, self.tiling.vector
        margin = tiling.lanes * self.across
        index, size = along(Axis("parked", 0)) + along(vector) + margin, margin
        size += tiling.block[vector] * tiling.step(vector)
        for axis in (axis for axis in tiling.tile if axis != vector):
            index, size = index + along(axis) * size, size * tiling.block[axis]
        if self.nest.reduced:
            self.views["parked"] = self.k.stack(size, self.nest.dtype)
        return Access("parked", index)

    def _hoist(self, roots: list[Expr]) -> list[Expr]:
        """Compute what no loop changes, such as settings, before the loops."""
        chosen = steady_parts(
            roots, lambda value: not (isinstance(value, Indexed) and value.index.terms)
        )
        reader = self._reader(self.tiling.vector)
        read = partial(reader.read, cursor=Cursor({(): 0}))
        self.hoisted = dict(
            zip(chosen, VectorFormulas(chosen, self.nest.dtype).emit(self.k, reader.width, read))
        )
        return [substitute(root, {expr: leaf(expr) for expr in chosen}) for root in roots]

    def _reader(self, lane: Axis) -> Reader:
        return Reader(
            self.call, self.nest.dtype, self.views, self.streams, lane, self.tiling.width(lane)
        )

    # The loops over blocks

    @contextmanager
    def _blocks(self) -> Iterator[tuple[dict[Axis, Integer], dict[Axis, Value]]]:
        """For each of this thread's blocks: its origin, and the steps at its start to skip."""
        tiling, k = self.tiling, self.k
        counts: dict[Axis, Integer] = {}
        for axis in self.nest.axes:
            if axis.count:
                counts[axis] = self.call.context[axis.count]
            elif tiling.steps(axis) > tiling.block[axis]:
                counts[axis] = -(-tiling.steps(axis) // tiling.block[axis])
        with ExitStack() as loops:
            numbers: dict[Axis, Integer] = dict.fromkeys(counts, 0)
            if tiling.group:
                axis, size = tiling.group
                numbers[axis] = first = loops.enter_context(k.loop(0, counts[axis], size))
                counts[axis] = (counts[axis] - first).at_most(size)
            shared = [axis for axis in counts if axis not in self.nest.serial]
            unit = loops.enter_context(
                k.loop(*self.call.share(math.prod(counts[a] for a in shared)))
            )
            for axis in reversed(shared):
                numbers[axis] += unit if axis == shared[0] else unit % counts[axis]
                unit //= counts[axis]
            for axis in self.nest.serial:
                if axis in counts:
                    numbers[axis] = loops.enter_context(k.loop(0, counts[axis]))
            origin, skipped = {}, {}
            for axis, number in numbers.items():
                start = k.value(number * tiling.block[axis])
                if tiling.steps(axis) % tiling.block[axis]:
                    nominal, start = start, start.at_most(tiling.steps(axis) - tiling.block[axis])
                    skipped[axis] = nominal - start
                origin[axis] = start * tiling.step(axis)
            yield dict(origin), skipped

    # The totals

    def _points(self) -> list[dict[Axis, int]]:
        """The tile's points. The factor with fewer values varies faster, and stays in registers."""
        tile, lane = self.tiling.tile, self.tiling.lane
        moved = [[axis for axis in tile if value.index.stride(axis)] for value in self.nest.factors]
        slow = max(moved, key=lambda axes: math.prod(tile[axis] for axis in axes), default=[])
        axes = sorted(tile, key=lambda axis: axis not in slow)
        places = (
            [n * (self.tiling.width(a) if a == lane else 1) for n in range(tile[a])] for a in axes
        )
        return [dict(zip(axes, point)) for point in itertools.product(*places)]

    def _totals(self, cursor: Cursor) -> list[tuple[dict[Axis, int], Value]]:
        """Each point of the tile at `cursor` with its total, still spread over the lanes."""
        k, lane, points = self.k, self.tiling.lane, self._points()
        width = self.tiling.width(lane)

        def add_terms(cursor: Cursor, totals: list[Value]) -> list[Value]:
            reader, updated = self._reader(lane), []
            for point, total in zip(points, totals):
                here = cursor.shifted(point)
                updated += self.update.emit(k, width, partial(_read_or, total, reader, here))
            return updated

        def sweep(axes: list[Axis], cursor: Cursor, totals: list[Value]) -> list[Value]:
            if not axes:
                return add_terms(cursor, totals)
            axis, step = axes[0], width if axes[0] == lane else 1
            count = self.call.context[axis.count] if axis.count else axis.size // step
            if isinstance(count, Value) or count > 1:
                totals = k.fold(
                    count, totals, lambda n, t: sweep(axes[1:], cursor.moved(axis, n * step), t)
                )
            elif count:
                totals = sweep(axes[1:], cursor, totals)
            if rest := axis.size % step:
                inside = k.integers(range(width)) < rest
                updated = add_terms(cursor.moved(axis, axis.size - rest), totals)
                totals = [inside.select(new, old) for new, old in zip(updated, totals)]
            return totals

        empty = k.constant(0 if self.nest.combine == "add" else -math.inf, self.nest.dtype, width)
        order = sorted(self.nest.reduced, key=lambda axis: axis == lane)
        return list(zip(points, sweep(order, cursor, [empty] * len(points))))

    def _park(self, point: dict[Axis, int], value: Value, moved: Integer = 0) -> None:
        self.views["parked"].at(moved).at(Cursor({}, point).displacement(self.parked.index)).store(
            value
        )

    def _sum_in_lanes(self, cursor: Cursor) -> None:
        for point, total in self._totals(cursor):
            self._park(point, total)

    def _sum_across_lanes(self, cursor: Cursor) -> None:
        """Fill the block tile by tile, adding up the lanes of each line of totals."""
        tiling, vector = self.tiling, self.tiling.vector
        size, start = tiling.tile.get(vector, 1), self.k.value(cursor.position(along(vector)))
        length = (vector.size - start).at_most(tiling.block[vector] * tiling.step(vector))
        with self.k.loop(0, length, size) as nominal:
            moved = nominal.at_most(length - size)
            lines: dict[tuple[tuple[Axis, int], ...], list[Value]] = {}
            for point, total in self._totals(cursor.moved(vector, moved)):
                lines.setdefault(tuple((point | {vector: 0}).items()), []).append(total)
            for line, totals in lines.items():
                combine = operator.add if self.nest.combine == "add" else maximum
                self._park(dict(line), lane_totals(totals, combine), moved)

    # The stores

    def _finish(self, cursor: Cursor, skipped: dict[Axis, Value]) -> None:
        tiling, target = self.tiling, self.nest.stores[0][0].index
        axes = [axis for axis in self.nest.axes if tiling.block[axis] > 1]
        axes.sort(key=lambda axis: -abs(target.stride(axis)) * tiling.step(axis))
        operations = operation_count(*self.values.roots) + len(self.nest.finishing)
        unrolled: list[Axis] = []
        while (
            axes
            and axes[-1] not in skipped
            and operations * tiling.block[axes[-1]] <= _UNROLLED_OPERATIONS
        ):
            operations *= tiling.block[axes[-1]]
            unrolled.insert(0, axes.pop())
        with ExitStack() as loops:
            for axis in axes:
                place = loops.enter_context(self.k.loop(skipped.get(axis, 0), tiling.block[axis]))
                cursor = cursor.moved(axis, place * tiling.step(axis))
            reader = self._reader(tiling.vector)
            for point in itertools.product(*(range(tiling.block[axis]) for axis in unrolled)):
                if self.nest.serial:  # what was read before may have been added to since
                    reader = self._reader(tiling.vector)
                self._store(
                    reader, cursor.shifted({a: n * tiling.step(a) for a, n in zip(unrolled, point)})
                )

    def _store(self, reader: Reader, cursor: Cursor) -> None:
        def read(value: Any) -> Value:
            return self.hoisted[value] if isinstance(value, Expr) else reader.read(value, cursor)

        values, mask = self.values.emit(self.k, reader.width, read), reader.mask(cursor)
        for (access, _), value in zip(self.nest.stores, values):
            reader.view(access, cursor).store(value, access.index.stride(reader.lane), mask)


def _read_or(total: Value, reader: Reader, cursor: Cursor, value: Any) -> Value:
    return total if value is TOTAL.value else reader.read(value, cursor)
