"""A place in a nest's loops, and the vectors that the nest's leaves have there."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from canter.codegen.values import INT32, INT64, Integer, Value
from canter.codegen.views import View
from canter.kernels.nest import Access, Axis, Draw, Index, Nest, Place, Terms, Word
from canter.kernels.protocol import Call, Context, Job
from canter.kernels.random import Stream, scramble
from canter.kernels.tiling import Tiling, plan


@dataclass(frozen=True)
class Cursor:
    """Follows some indices through the loops.

    What moves at run time is added up once for each loop that moves it. What moves while
    generating stays a Python number, and ends up in the instruction's own displacement.
    """

    moving: dict[Terms, Integer]
    fixed: dict[Axis, int] = field(default_factory=dict)

    def moved(self, axis: Axis, amount: Integer) -> "Cursor":
        if isinstance(amount, int):
            return Cursor(self.moving, self.fixed | {axis: self.fixed.get(axis, 0) + amount})
        moving = dict(self.moving)
        for terms, offset in self.moving.items():
            if stride := Index(terms).stride(axis):
                moving[terms] = amount * stride + offset
        return Cursor(moving, self.fixed)

    def shifted(self, amounts: Mapping[Axis, Integer]) -> "Cursor":
        cursor = self
        for axis, amount in amounts.items():
            cursor = cursor.moved(axis, amount)
        return cursor

    def following(self, indices: Iterable[Index]) -> "Cursor":
        """A cursor for just these indices. Those that are new start from here."""
        moving = {index.terms: self.moving.get(index.terms, 0) for index in indices}
        return Cursor(moving, self.fixed)

    def displacement(self, index: Index) -> int:
        return index.offset + sum(self.fixed.get(axis, 0) * stride for axis, stride in index.terms)

    def position(self, index: Index) -> Integer:
        return self.moving[index.terms] + self.displacement(index)


def along(axis: Axis) -> Index:
    return Index(((axis, 1),))


@dataclass(frozen=True)
class Site:
    """What all parts of one nest's code share."""

    nest: Nest
    tiling: Tiling
    call: Call
    views: dict[Any, View]
    streams: dict[Any, Stream]

    @classmethod
    def enter(cls, nest: Nest, call: Call) -> "Site":
        views, streams = dict(enumerate(call.operands)), {}
        for value in nest.factors + nest.finishing:
            if isinstance(value, Draw) and isinstance(value.operand, int):
                name, step = views[value.operand][0].to(INT64), call.context[Context.STEP]
                streams[value.operand] = Stream(scramble(call.job[Job.SEED], name, step))
        return cls(nest, plan(nest, call.k.target), call, views, streams)

    def reader(self, lane: Axis) -> "Reader":
        return Reader(self, lane, self.tiling.width(lane))


class Reader:
    """Reads leaves as vectors along `lane`, each only once, within one turn of a loop."""

    def __init__(self, site: Site, lane: Axis, width: int) -> None:
        self.call, self.dtype = site.call, site.nest.dtype
        self.views, self.streams, self.lane, self.width = site.views, site.streams, lane, width
        self._seen: dict[Any, Any] = {}

    def read(self, value: Any, cursor: Cursor) -> Value:
        if isinstance(value, Word):
            return self.call.context[value.name].to(self.dtype).splat(self.width)
        index = value.index
        key = type(value), getattr(value, "operand", None), index.terms, cursor.displacement(index)
        if key not in self._seen:
            self._seen[key] = self._fetch(value, cursor)
        return self._seen[key]  # type: ignore[no-any-return]

    def _fetch(self, value: Access | Place | Draw, cursor: Cursor) -> Value:
        if isinstance(value, Place):
            return self._counter(value.index, cursor).to(self.dtype)
        if isinstance(value, Draw):
            counter = self._counter(value.index, cursor)
            return self.streams[value.operand].uniform(counter, self.dtype)
        stride = value.index.stride(self.lane)
        mask = None if stride in (0, 1) else self.mask(cursor)
        return self.view(value, cursor).load(self.width, stride, mask).to(self.dtype)

    def view(self, access: Access, cursor: Cursor) -> View:
        key = (access.operand, access.index.terms)
        if key not in self._seen:
            self._seen[key] = self.views[access.operand].at(cursor.moving[access.index.terms])
        return self._seen[key].at(cursor.displacement(access.index))  # type: ignore[no-any-return]

    def _counter(self, index: Index, cursor: Cursor) -> Value:
        k, stride = self.call.k, index.stride(self.lane)
        steps = k.integers(lane * stride % (1 << 32) for lane in range(self.width))
        return steps + k.value(cursor.position(index)).to(INT32)

    def mask(self, cursor: Cursor) -> Value | None:
        """The lanes that lie within the axis, unless all of them always do."""
        if self.lane.size % self.width == 0:
            return None
        start = cursor.position(along(self.lane))
        if isinstance(start, int) and start + self.width <= self.lane.size:
            return None
        key = cursor.displacement(along(self.lane))
        if key not in self._seen:
            self._seen[key] = self._counter(along(self.lane), cursor) < self.lane.size
        return self._seen[key]  # type: ignore[no-any-return]
