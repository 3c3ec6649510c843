"""The first half of a block's work: its totals, held in registers."""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from canter.codegen.formulas import VectorFormulas, maximum
from canter.codegen.values import Integer, Value
from canter.kernels.cursor import Cursor, Reader, Site, along
from canter.kernels.nest import TOTAL, Access, Axis, Index
from canter.kernels.protocol import Context
from canter.kernels.shuffles import lane_totals
from canter.kernels.tiling import JOINING_AHEAD
from canter.memory import CACHE_LINE

Point = dict[Axis, int]
_TURNS_AHEAD = 12
_RUN, _LONG = 256, 512
"""Sums of more terms than the second number are taken in runs of the first."""
_STRETCHES, _LEAST_SPREAD = 8, 32
"""Jobs are done at so many moments, if a total has so many terms."""


class Jobs(NamedTuple):
    """Small ones, to be done while the totals are gathered."""

    number: int
    emit: Callable[[Value], None]


class Totals:
    """Leaves the totals of a block in registers, or `parked` on the stack."""

    def __init__(self, site: Site) -> None:
        self.site, self.nest, self.tiling, self.k = site, site.nest, site.tiling, site.call.k
        self.across = self.tiling.lane in self.nest.reduced
        self.update = VectorFormulas([self.nest.update], self.nest.dtype)
        self.order = sorted(self.nest.reduced, key=lambda axis: axis == self.tiling.lane)
        self.points = self._points()
        self.parked = self._parking()
        loaded = (factor for factor in self.nest.factors if isinstance(factor, Access))
        self.soon = [
            replace(a, index=index) for a in loaded for index in self._needed_soon(a.index)
        ]
        self.indices = [value.index for value in (*self.nest.factors, *self.soon)]

    def _points(self) -> list[Point]:
        """The tile's points. The factor with fewer values varies faster, and stays in registers."""
        tile = self.tiling.tile
        moved = [[axis for axis in tile if value.index.stride(axis)] for value in self.nest.factors]
        slow = max(moved, key=lambda axes: math.prod(tile[axis] for axis in axes), default=[])
        axes = sorted(tile, key=lambda axis: axis not in slow)
        places = (range(0, tile[axis] * self._step(axis), self._step(axis)) for axis in axes)
        return [dict(zip(axes, point)) for point in itertools.product(*places)]

    def _step(self, axis: Axis) -> int:
        return self.tiling.width(axis) if axis == self.tiling.lane else 1

    def _parking(self) -> Access:
        """Where lanes are added up, each line has room in front for a tile that is moved back."""
        tiling, vector = self.tiling, self.tiling.vector
        margin = tiling.lanes * self.across
        index = along(Axis("parked", 0)) + along(vector) + margin
        size = margin + tiling.block[vector] * tiling.step(vector)
        for axis in (axis for axis in tiling.tile if axis != vector):
            index, size = index + along(axis) * size, size * tiling.block[axis]
        if self.nest.reduced:
            self.site.views["parked"] = self.k.stack(size, self.nest.dtype)
        return Access("parked", index)

    def emit(self, cursor: Cursor, jobs: Jobs | None, park: bool) -> dict[int, Value]:
        """Gives the totals that are left in registers, by their place in `parked`."""
        lanes = along(self.tiling.lane), along(self.tiling.vector)
        cursor = cursor.following([*self.indices, *lanes])
        depth = math.prod(axis.size for axis in self.order)
        if jobs and (self.across or jobs.number == 1 or not _LEAST_SPREAD <= depth <= _LONG):
            with self.k.loop(0, jobs.number) as number:
                jobs.emit(number)
            jobs = None
        if self.across:
            self._add_up_lanes(cursor)
            return {}
        values = self._tile_with(jobs, cursor) if jobs else self._tile(cursor)
        totals = dict(zip(map(self._place, self.points), values))
        for place, total in totals.items() if park else ():
            self.site.views["parked"].at(place).store(total)
        return {} if park else totals

    def _add_up_lanes(self, cursor: Cursor) -> None:
        """Fill the block tile by tile, with one vector for each line of totals."""
        tiling, vector = self.tiling, self.tiling.vector
        combine = operator.add if self.nest.combine == "add" else maximum
        size, start = tiling.tile.get(vector, 1), self.k.value(cursor.position(along(vector)))
        length = (vector.size - start).at_most(tiling.block[vector] * tiling.step(vector))
        with self.k.loop(0, length, size) as nominal:
            moved = nominal.at_most(length - size)
            lines: dict[tuple[tuple[Axis, int], ...], list[Value]] = {}
            for point, total in zip(self.points, self._tile(cursor.moved(vector, moved))):
                lines.setdefault(tuple((point | {vector: 0}).items()), []).append(total)
            for line, totals in lines.items():
                parked = self.site.views["parked"].at(moved + self._place(dict(line)))
                parked.store(lane_totals(totals, combine))

    def _place(self, point: Point) -> int:
        return Cursor({}, point).displacement(self.parked.index)

    def _tile(self, cursor: Cursor) -> list[Value]:
        """The total of each point of the tile at `cursor`, still spread over the lanes."""
        return self._sweep(self.order, cursor, self._empty())

    def _tile_with(self, jobs: Jobs, cursor: Cursor) -> list[Value]:
        """The same in stretches, each of which starts with some of the jobs."""
        k, (axis, *inner) = self.k, self.order
        count = self.site.call.context[axis.limit] if axis.limit else k.value(axis.size)
        count = count.at_least(1) if axis.limit is Context.COUNT else count
        stretches = count.at_most(_STRETCHES) if axis.limit else min(axis.size, _STRETCHES)

        def stretch(number: Value, totals: list[Value]) -> list[Value]:
            ends = number, number + 1
            with k.loop(*(end * jobs.number // stretches for end in ends)) as job:
                jobs.emit(job)
            first, stop = (end * count // stretches for end in ends)

            def turn(n: Value, totals: list[Value]) -> list[Value]:
                return self._sweep(inner, cursor.moved(axis, first + n), totals)

            return k.fold(stop - first, totals, turn, positive=True)

        return k.fold(stretches, self._empty(), stretch, axis.limit is not Context.PANELS)

    def _empty(self) -> list[Value]:
        start = 0 if self.nest.combine == "add" else -math.inf
        width = self.tiling.width(self.tiling.lane)
        return [self.k.constant(start, self.nest.dtype, width)] * len(self.points)

    def _run_length(self, axes: list[Axis]) -> int | None:
        """A long float32 sum drifts, so it is taken in runs: of so many turns of the first axis."""
        if self.nest.combine != "add" or self.nest.dtype.itemsize > 4:
            return None
        depth, inner, here = (
            math.prod(axis.size // self._step(axis) for axis in part)
            for part in (self.order, axes[1:], axes)
        )
        return _RUN // max(inner, 1) if depth > _LONG and inner <= _RUN < here else None

    def _sweep(self, axes: list[Axis], cursor: Cursor, totals: list[Value]) -> list[Value]:
        if not axes:
            return self._add_terms(cursor, totals)
        axis, step, length = axes[0], self._step(axes[0]), self._run_length(axes)
        count = self.site.call.context[axis.limit] if axis.limit else axis.size // step

        def turn(number: Integer, totals: list[Value]) -> list[Value]:
            return self._sweep(axes[1:], cursor.moved(axis, number * step), totals)

        def run(number: Value, totals: list[Value]) -> list[Value]:
            assert length
            first = number * length
            turns = (count - first).at_most(length)
            parts = self.k.fold(turns, self._empty(), lambda n, old: turn(first + n, old), True)
            return list(map(operator.add, totals, parts))

        if length:
            totals = self.k.fold((count + length - 1) // length, totals, run)
        elif isinstance(count, Value) or count > 1:
            totals = self.k.fold(count, totals, turn, axis.limit is not Context.PANELS)
        elif count:
            totals = turn(0, totals)
        if rest := axis.size % step:
            inside = self.k.integers(range(step)) < rest
            totals = [inside.select(new, old) for new, old in zip(turn(count, totals), totals)]
        return totals

    def _add_terms(self, cursor: Cursor, totals: list[Value]) -> list[Value]:
        reader = self.site.reader(self.tiling.lane)
        for access in self.soon:
            reader.view(access, cursor).prefetch()
        reads = (
            partial(_read, total, reader, cursor.shifted(point))
            for point, total in zip(self.points, totals)
        )
        return [next(self.update.emit(self.k, reader.width, [read]))[0] for read in reads]

    def _needed_soon(self, index: Index) -> list[Index]:
        """What to ask for early: it comes from afar, in strides that the core does not foresee."""
        inner, line = self.order[-1], CACHE_LINE // self.nest.dtype.itemsize
        offsets = [Cursor({}, point).displacement(index) - index.offset for point in self.points]
        if self.nest.joins_parts and self.tiling.steps(self.tiling.vector) > JOINING_AHEAD:
            return [index + (offset + JOINING_AHEAD * self.tiling.lanes) for offset in offsets]
        jump, span = index.stride(inner) * self._step(inner), max(offsets)
        size, target = index.footprint * self.nest.dtype.itemsize, self.k.target
        if size < target.first_cache // 2 or inner.size <= _TURNS_AHEAD:
            return []
        if span <= 4 * line < jump and size > target.second_cache // 2:
            return [index + (jump * _TURNS_AHEAD + n) for n in {*range(0, span, line), span}]
        rows = len(set(offsets))
        if jump == 1 and span == (rows - 1) * inner.size:  # weights, whose next rows follow these
            spread = index.given({inner: along(inner) * rows}) + rows * inner.size
            return [spread + offset for offset in range(0, rows, line)]
        return []


def _read(total: Value, reader: Reader, cursor: Cursor, value: Any) -> Value:
    return total if value is TOTAL.value else reader.read(value, cursor)
