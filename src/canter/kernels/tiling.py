"""Choosing a nest's vector axis, register tile and blocks, from a model of the core.

The model: two vector operations and two loads a cycle, four cycles from one update of a total to
the next, and a line from the second cache every two cycles.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter, mul

from canter.codegen.target import Target
from canter.codegen.views import SHUFFLED_STRIDES
from canter.formula.expr import Expr, walk
from canter.formula.primitives import PRIMITIVES
from canter.kernels.nest import Axis, Draw, Index, Indexed, Nest
from canter.memory import CACHE_LINE

JOINING_AHEAD = 32
"""Vectors to prefetch ahead where partial sums are joined: a block is over too soon."""
_LATENCY = 4
_LANE_SUM = 1.75
"""Cycles to fold two vectors of totals into one."""
_LINE_CYCLES = 2
_WAYS = 8
_TILE_START = 2
_ROW_START = 3
"""Cycles lost for each row of a tile, in each large array that is read or written at its end."""
_WORTH_CODE = 1000
"""Cycles that a second tile must save."""
_MAP_BLOCK = 64
"""Vectors in the least work that a thread takes, where nothing is reduced."""


@dataclass(frozen=True)
class Tiling:
    """A step along an axis is one vector if the axis is `vector`, and else one element."""

    lane: Axis
    """The axis in the lanes of the totals: `vector`, or a reduced one."""
    vector: Axis
    """The axis in the lanes of the stores."""
    lanes: int
    tile: dict[Axis, int]
    """The totals that are held in registers, along each axis."""
    block: dict[Axis, int]
    """The steps in one unit of work."""
    group: tuple[Axis, int] | None
    """An inner axis that is taken so many blocks at a time, to keep an operand in the cache."""
    cycles: float

    def width(self, axis: Axis) -> int:
        return _width(axis, self.lanes)

    def step(self, axis: Axis) -> int:
        return self.width(axis) if axis == self.vector else 1

    def steps(self, axis: Axis) -> int:
        return -(-axis.size // self.step(axis))


def _width(axis: Axis, lanes: int) -> int:
    return min(lanes, 1 << (axis.size - 1).bit_length())


def _vectors(axis: Axis, lanes: int) -> int:
    return -(-axis.size // lanes)


def _strip(axis: Axis, lanes: int) -> int:
    """Where lanes are added up: the vectors of results that are collected before finishing."""
    return min(4, _vectors(axis, lanes * 4))


def operation_count(*roots: Expr) -> int:
    steps = walk(*roots)
    draws = sum(isinstance(expr.value, Draw) for expr in steps)
    costs = (PRIMITIVES[e.op].cost if e.op in PRIMITIVES else 1 for e in steps if e.args)
    return 12 * draws + sum(costs)


def _load_count(value: Indexed, axis: Axis, lanes: int) -> float:
    """How many plain loads a vector of `value` along `axis` is worth."""
    stride, width = value.index.stride(axis), _width(axis, lanes)
    if stride in (0, 1) or width == 1:
        return 1
    return 1.5 * stride if stride in SHUFFLED_STRIDES else 4.0 * width


def _straddles(index: Index, lane: Axis, lanes: int) -> bool:
    """Whether vectors along `lane` lie across cache lines, which takes a second load."""
    others = (stride for axis, stride in index.terms if axis != lane)
    whole = index.stride(lane) == 1 and lane.size >= lanes
    return whole and any(stride % lanes for stride in others)


def _finishing_cycles(nest: Nest, axis: Axis, lanes: int) -> float:
    vectors = math.prod(a.size for a in nest.axes) / axis.size * _vectors(axis, lanes)
    moves = sum(_load_count(value, axis, lanes) for value in nest.finishing)
    strides = [access.index.stride(axis) for access, _ in nest.stores if axis.size > 1]
    scattering = sum(3 * min(stride, _width(axis, lanes)) for stride in strides if stride > 1)
    work = operation_count(*(value for _, value in nest.stores)) / 3
    return vectors * (max(work, moves) + scattering)


@lru_cache(maxsize=512)
def plan(nest: Nest, target: Target) -> Tiling:
    lanes = target.lanes(nest.dtype)
    fixed = [axis for axis in reversed(nest.axes) if not axis.limit]
    finishing = {axis: _finishing_cycles(nest, axis, lanes) for axis in fixed}
    vector = min(finishing, key=finishing.__getitem__)
    if not nest.reduced:
        block = _map_block(nest, vector, lanes)
        return Tiling(vector, vector, lanes, {}, block, None, finishing[vector])
    candidates = [axis for axis in (*finishing, *nest.reduced) if not axis.limit]
    models = [
        _TileModel(nest, target, lane, lane if lane in finishing else vector) for lane in candidates
    ]
    model = min(models, key=lambda model: model.rough_cycles() + finishing[model.vector])
    tile = model.best_tile()
    block = {axis: tile.get(axis, 1) for axis in nest.axes}
    if model.across:
        block[vector] = _strip(vector, lanes)
    group = _cache_group(nest, target, block, model.vector)
    cycles = model.cycles(tile) + finishing[model.vector]
    return Tiling(model.lane, model.vector, lanes, tile, block, group, cycles)


@lru_cache(maxsize=512)
def parts(nest: Nest, target: Target) -> tuple[Nest, ...]:
    """The nest; or two, where no good tile divides its vectors, so that the last is best apart."""
    whole = plan(nest, target)
    axis, vectors = whole.lane, _vectors(whole.lane, whole.lanes)
    awkward = vectors > 5 and vectors % 2 and vectors % 3 and whole.cycles > 10 * _WORTH_CODE
    if not (awkward and nest.reduced) or nest.serial or axis in nest.reduced:
        return (nest,)
    cut = (vectors - 1) * whole.lanes
    pair = nest.part(axis, 0, cut), nest.part(axis, cut, axis.size)
    gain = whole.cycles - sum(plan(part, target).cycles for part in pair)
    return pair if gain > max(_WORTH_CODE, 0.03 * whole.cycles) else (nest,)


def _map_block(nest: Nest, vector: Axis, lanes: int) -> dict[Axis, int]:
    block, room = {}, _MAP_BLOCK
    for axis in (vector, *(axis for axis in reversed(nest.axes) if axis != vector)):
        steps = _vectors(axis, lanes) if axis == vector else axis.size
        block[axis] = 1 if axis.limit else -(-steps // -(-steps // room))
        room = max(room // block[axis], 1)
    return block


def _cache_group(
    nest: Nest, target: Target, block: dict[Axis, int], vector: Axis
) -> tuple[Axis, int] | None:
    """Splits the loop that sweeps a large operand again for each turn of an outer loop."""
    lanes, room = target.lanes(nest.dtype), target.second_cache // 3 // nest.dtype.itemsize
    blocks = {a: -(-(_vectors(a, lanes) if a == vector else a.size) // block[a]) for a in nest.axes}
    loops = [axis for axis in nest.axes if blocks[axis] > 1 and axis not in nest.serial]
    for value in nest.factors:
        used = [axis for axis in loops if value.index.stride(axis)]
        if used and used[0] != loops[0] and value.index.footprint > 1.5 * room:
            groups = -(-value.index.footprint // room)
            return used[0], -(-blocks[used[0]] // groups)
    return None


class _TileModel:
    """The cycles that a nest's totals take, with `lane` in the lanes."""

    def __init__(self, nest: Nest, target: Target, lane: Axis, vector: Axis) -> None:
        self.nest, self.target, self.lane, self.vector = nest, target, lane, vector
        self.lanes = target.lanes(nest.dtype)
        self.across = lane in nest.reduced
        self.extent = {axis: axis.size for axis in nest.axes + nest.reduced}
        self.extent[lane] = _vectors(lane, self.lanes)
        # Outermost panels are what threads take whole, to keep each in one core's cache.
        shared = nest.axes[0] if nest.axes[0].limit else None
        self.moving = [axis for axis in nest.axes if self.extent[axis] > 1]
        self.free = [axis for axis in self.moving if axis != shared]
        self.depth = math.prod(self.extent[axis] for axis in nest.reduced)
        self.operations = max(operation_count(nest.update) - target.fused_multiply_add, 1)
        self.uses = [[a for a in nest.axes if value.index.stride(a)] for value in nest.factors]
        self.loads = [
            _load_count(value, lane, self.lanes) + _straddles(value.index, lane, self.lanes)
            for value in nest.factors
        ]
        self.near = target.first_cache // 2 // nest.dtype.itemsize
        self.streams = sum(value.index.footprint > 4 * self.near for value in nest.finishing)

    def rough_cycles(self) -> float:
        """Before the tile is known: a factor that some axis does not move is mostly reused."""
        loads = sum(
            count / min(math.prod(self.extent[axis] for axis in self.free if axis not in used), 5)
            for used, count in zip(self.uses, self.loads)
        )
        totals = math.prod(self.extent[axis] for axis in self.nest.axes)
        return totals * (self.depth * max(self.operations, loads) / 2 + self.across * _LANE_SUM)

    def tiles(self) -> Iterator[dict[Axis, int]]:
        # A long update has work enough to overlap without many copies of it.
        most = self.target.registers - 2 if self.operations <= 2 else max(24 // self.operations, 1)
        # So has one that only adds up lanes; and with one factor, a larger tile reuses nothing.
        if len(self.uses) < 2 or (self.across and self.depth == 1):
            most = min(most, 2 * _LATENCY)
        return (tile for tile in self._extend({}, self.free, most) if self._fits(tile))

    def _extend(
        self, tile: dict[Axis, int], free: list[Axis], room: int
    ) -> Iterator[dict[Axis, int]]:
        yield tile
        for place, axis in enumerate(free if len(tile) < 3 else []):
            extent = self.extent[axis]
            added_up = self.across and axis == self.vector
            gathered = _width(self.lane, self.lanes) if added_up else room
            for size in range(2, min(room, extent, gathered) + 1):
                # Panels beyond those in use may be computed, but none beyond those that exist.
                if extent % size == 0 if axis.limit else size == -(-extent // -(-extent // size)):
                    yield from self._extend(tile | {axis: size}, free[place + 1 :], room // size)

    def _distinct(self, tile: dict[Axis, int]) -> list[int]:
        return [math.prod([tile.get(axis, 1) for axis in used]) for used in self.uses]

    def _fits(self, tile: dict[Axis, int]) -> bool:
        held = min(self._distinct(tile)) if len(self.uses) > 1 else 0
        spare = 1 + (not self.target.fused_multiply_add)
        return math.prod(tile.values()) + held + spare <= self.target.registers

    def best_tile(self) -> dict[Axis, int]:
        """Caches are slow to model, so only tiles that could win without them are looked at."""
        best, least = {}, math.inf
        bounds = [(self.cycles(tile, caches=False), tile) for tile in self.tiles()]
        for bound, tile in sorted(bounds, key=itemgetter(0)):
            if bound >= least:
                break
            if (cycles := self.cycles(tile)) < least:
                best, least = tile, cycles
        return best

    def cycles(self, tile: dict[Axis, int], caches: bool = True) -> float:
        totals = math.prod(tile.values())
        loads = sum(map(mul, self._distinct(tile), self.loads))
        fetching = _LINE_CYCLES * self._missed_lines(tile) / self.depth if caches else 0
        step = max(totals * self.operations / 2, loads / 2, fetching, _LATENCY)
        # Loads are never quite free, and each turn of the loop has a cost of its own.
        step += 0.08 * loads + 0.13 * fetching + 0.05
        rows = totals / tile.get(self.vector, 1)
        halvings = range(1, _width(self.lane, self.lanes).bit_length() if self.across else 0)
        adding_up = sum([-(-tile.get(self.vector, 1) >> n) for n in halvings])
        ending = totals * 1.5 + rows * (adding_up * _LANE_SUM + _ROW_START * self.streams)
        turns = math.prod([self._turns(axis, tile.get(axis, 1)) for axis in self.moving])
        return turns * (self.depth * step + ending + _TILE_START)

    def _turns(self, axis: Axis, size: int) -> float:
        if self.across and axis == self.vector and axis.size > self.lanes:
            strip = self.lanes * _strip(axis, self.lanes)
            return axis.size / strip * -(-strip // size)
        return -(-self.extent[axis] // size)

    def _missed_lines(self, tile: dict[Axis, int]) -> float:
        """The lines that one tile brings into the first cache."""
        lengths = {axis: axis.size for axis in self.nest.reduced} | tile
        if not self.across:
            lengths[self.lane] = tile.get(self.lane, 1) * _width(self.lane, self.lanes)
        moving = [axis for axis in self.moving if tile.get(axis, 1) < self.extent[axis]][-1:]
        missed, line = 0.0, CACHE_LINE // self.nest.dtype.itemsize
        for value in self.nest.factors:
            touched = _touched(value.index, lengths, line)
            stays = touched <= self.near and not any(map(value.index.stride, moving))
            missed += 0 if stays or value.index.footprint <= self.near else touched
            if (crowd := _crowding(value.index, tile, self.nest.dtype.itemsize)) > _WAYS:
                missed += crowd * self.depth * line / 2
        return missed * self.nest.dtype.itemsize / CACHE_LINE


def _crowding(index: Index, tile: dict[Axis, int], size: int) -> int:
    """How many of a tile's loads lie whole pages apart, and so in one set of the first cache."""
    return math.prod(tile.get(axis, 1) for axis, stride in index.terms if stride * size % 4096 == 0)


def _touched(index: Index, lengths: dict[Axis, int], line: int) -> float:
    """About how many elements lie in the lines that `index` meets. Sliding windows overlap."""
    count, span = 1.0, 1
    steps = ((abs(stride), lengths.get(axis, 1)) for axis, stride in index.terms)
    for stride, length in sorted(steps):
        if stride >= line > span:
            count = span = line
        wider = span + (length - 1) * stride
        count, span = wider if stride < line else min(count * length, count * wider / span), wider
    return count
