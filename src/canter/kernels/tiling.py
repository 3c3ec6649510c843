"""Choosing a nest's vector axis, register tile and blocks, from a model of the core.

The model: two vector operations and two loads a cycle, four cycles from one update of a total to
the next, and a line from the second cache every two cycles.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from canter.codegen.target import Target
from canter.codegen.views import SHUFFLED_STRIDES
from canter.formula.expr import Expr, walk
from canter.formula.primitives import PRIMITIVES
from canter.kernels.nest import Axis, Draw, Indexed, Nest

_LATENCY = 4
_LANE_SUM = 1.75
"""Cycles to add up the lanes of one total."""
_TILE_START = 24
_MAP_BLOCK = 64
"""Vectors in the least work that a thread takes, where nothing is reduced."""
_STRIP = 4
"""Vectors of results that are collected before finishing, where lanes are added up."""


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


def operation_count(*roots: Expr) -> int:
    steps = walk(*roots)
    draws = sum(isinstance(expr.value, Draw) for expr in steps)
    return 12 * draws + sum(
        PRIMITIVES[e.op].cost if e.op in PRIMITIVES else 1 for e in steps if e.args
    )


def _load_count(value: Indexed, axis: Axis, lanes: int) -> float:
    """How many plain loads a vector of `value` along `axis` is worth."""
    stride, width = value.index.stride(axis), _width(axis, lanes)
    if stride in (0, 1) or width == 1:
        return 1
    return 1.5 * stride if stride in SHUFFLED_STRIDES else 4.0 * width


def _finishing_cycles(nest: Nest, axis: Axis, lanes: int) -> float:
    vectors = math.prod(a.size for a in nest.axes) / axis.size * _vectors(axis, lanes)
    moves = sum(_load_count(value, axis, lanes) for value in nest.finishing)
    scatters = sum(access.index.stride(axis) > 1 for access, _ in nest.stores) * (axis.size > 1)
    work = operation_count(*(value for _, value in nest.stores)) / 3
    return vectors * (max(work, moves) + 3 * scatters * _width(axis, lanes))


@lru_cache(maxsize=1024)
def plan(nest: Nest, target: Target) -> Tiling:
    lanes = target.lanes(nest.dtype)
    finishing = {
        axis: _finishing_cycles(nest, axis, lanes) for axis in reversed(nest.axes) if not axis.count
    }
    vector = min(finishing, key=finishing.__getitem__)
    if not nest.reduced:
        return Tiling(
            vector, vector, lanes, {}, _map_block(nest, vector, lanes), None, finishing[vector]
        )
    candidates = [axis for axis in (*finishing, *nest.reduced) if not axis.count]
    models = [
        _TileModel(nest, target, lane, lane if lane in finishing else vector) for lane in candidates
    ]
    model = min(models, key=lambda model: model.rough_cycles() + finishing[model.vector])
    tile = min(model.tiles(), key=model.cycles)
    block = {axis: tile.get(axis, 1) for axis in nest.axes}
    if model.across:
        block[vector] = min(_STRIP, _vectors(vector, lanes * 4))
    group = _cache_group(nest, target, block, model.vector)
    cycles = model.cycles(tile) + finishing[model.vector]
    return Tiling(model.lane, model.vector, lanes, tile, block, group, cycles)


def _map_block(nest: Nest, vector: Axis, lanes: int) -> dict[Axis, int]:
    block, room = {}, _MAP_BLOCK
    for axis in sorted(reversed(nest.axes), key=lambda axis: axis != vector):
        steps = _vectors(axis, lanes) if axis == vector else axis.size
        block[axis] = 1 if axis.count else -(-steps // -(-steps // room))
        room = max(room // block[axis], 1)
    return block


def _cache_group(
    nest: Nest, target: Target, block: dict[Axis, int], vector: Axis
) -> tuple[Axis, int] | None:
    """Splits the loop that sweeps an operand again for each turn of an outer loop, if it is large."""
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
        self.extent = {
            a: _vectors(a, self.lanes) if a == lane else a.size for a in nest.axes + nest.reduced
        }
        self.depth = math.prod(self.extent[axis] for axis in nest.reduced)
        self.operations = max(operation_count(nest.update) - target.fused_multiply_add, 1)
        self.factors = [
            (
                [a for a in nest.axes if value.index.stride(a)],
                _load_count(value, lane, self.lanes),
                value,
            )
            for value in nest.factors
        ]

    def rough_cycles(self) -> float:
        """Before the tile is known: a factor that some axis does not move is mostly reused."""
        free = [axis for axis in self.nest.axes if not axis.count and self.extent[axis] > 1]
        loads = sum(
            count / min(math.prod(self.extent[axis] for axis in free if axis not in used), 5)
            for used, count, _ in self.factors
        )
        totals = math.prod(self.extent[axis] for axis in self.nest.axes)
        return totals * (self.depth * max(self.operations, loads) / 2 + self.across * _LANE_SUM)

    def tiles(self) -> Iterator[dict[Axis, int]]:
        # A long update has work enough to overlap without many copies of it.
        most = self.target.registers - 2 if self.operations <= 2 else max(24 // self.operations, 1)
        most = min(most, 4 * _LATENCY if len(self.factors) < 2 else most)
        free = [axis for axis in self.nest.axes if not axis.count and self.extent[axis] > 1]
        return (tile for tile in self._extend({}, free, most) if self._fits(tile))

    def _extend(
        self, tile: dict[Axis, int], free: list[Axis], room: int
    ) -> Iterator[dict[Axis, int]]:
        yield tile
        for place, axis in enumerate(free if len(tile) < 3 else []):
            extent = self.extent[axis]
            limit = min(
                room,
                extent,
                _width(self.lane, self.lanes) if self.across and axis == self.vector else room,
            )
            for size in range(2, limit + 1):
                if size == -(
                    -extent // -(-extent // size)
                ):  # else a smaller tile takes no more turns
                    yield from self._extend(tile | {axis: size}, free[place + 1 :], room // size)

    def _distinct(self, tile: dict[Axis, int]) -> list[int]:
        return [math.prod(tile.get(axis, 1) for axis in used) for used, _, _ in self.factors]

    def _fits(self, tile: dict[Axis, int]) -> bool:
        held = min(self._distinct(tile)) if len(self.factors) > 1 else 0
        spare = 1 + (not self.target.fused_multiply_add)
        return math.prod(tile.values()) + held + spare <= self.target.registers

    def cycles(self, tile: dict[Axis, int]) -> float:
        totals, loads, lines = math.prod(tile.values()), 0.0, 0.0
        for distinct, (used, count, value) in zip(self._distinct(tile), self.factors):
            loads += distinct * count
            if value.index.stride(self.lane):
                lines += distinct * self._newness(value, used, tile)
        line_cycles = 2 * lines * self.target.vector_bytes / 64
        step = max(totals * self.operations / 2, loads / 2, line_cycles, _LATENCY)
        # Loads are never quite free, and each turn of the loop has a cost of its own.
        step += 0.06 * loads + 0.1 * line_cycles + 0.3
        turns = math.prod(self._turns(axis, tile.get(axis, 1)) for axis in self.nest.axes)
        return turns * (self.depth * step + totals * (0.5 + self.across * _LANE_SUM) + _TILE_START)

    def _turns(self, axis: Axis, size: int) -> float:
        if self.across and axis == self.vector and axis.size > self.lanes:
            strip = self.lanes * min(_STRIP, _vectors(axis, self.lanes * 4))
            return axis.size / strip * -(-strip // size)
        return -(-self.extent[axis] // size)

    def _newness(self, value: Indexed, used: list[Axis], tile: dict[Axis, int]) -> float:
        """The share of a factor's loads that miss the first cache: sliding windows hit it."""
        if value.index.footprint * self.nest.dtype.itemsize <= self.target.first_cache // 2:
            return 0
        share = 1.0
        for axis in used:
            for reduced in self.nest.reduced:
                if abs(value.index.stride(reduced)) == abs(value.index.stride(axis)):
                    size = tile.get(axis, 1)
                    share *= (size + reduced.size - 1) / (size * reduced.size)
        return share
