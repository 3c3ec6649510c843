"""The one generator of tiled loops: products, convolutions, their gradients, sums and maps.

Each block's totals are gathered in registers, and then finished: from there if that is short, or
else from the stack in a loop. A last block that would stick out is moved back to fit, so edges need
no code of their own, unless that would repeat much work.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from canter.codegen.target import Target
from canter.codegen.values import Integer, Value
from canter.kernels.cursor import Cursor, Site, along
from canter.kernels.finishing import Finishing
from canter.kernels.nest import GIVEN, Axis, Nest
from canter.kernels.protocol import Call
from canter.kernels.tiling import Tiling, parts, plan
from canter.kernels.totals import Totals


@dataclass(frozen=True)
class Tiled:
    """The routine that runs a nest whose operands are numbered."""

    nest: Nest

    def cycles(self, target: Target) -> float:
        return sum(plan(part, target).cycles for part in parts(self.nest, target))

    def emit(self, call: Call) -> None:
        for part in parts(self.nest, call.k.target):
            _emit(part, call)

    def describe(self, target: Target) -> str:
        return " + ".join(_describe(part, plan(part, target)) for part in parts(self.nest, target))


def _emit(nest: Nest, call: Call) -> None:
    site = Site.enter(nest, call)
    totals = Totals(site)
    finishing = Finishing(site, totals.parked)
    indices = [*totals.indices, *(value.index for value in nest.finishing)]
    start = Cursor({}).following([*indices, along(site.tiling.lane), along(site.tiling.vector)])
    for axis, word in GIVEN.items():
        if any(index.stride(axis) for index in indices):
            start = start.moved(axis, call.context[word])
    with _blocks(site) as (origin, repeated):
        cursor, held = start.shifted(origin), {}
        if nest.reduced:
            park = not finishing.takes_registers(repeated)
            held = totals.emit(cursor, finishing.prefetches(cursor), park)
        finishing.emit(cursor, repeated, held)


def _describe(nest: Nest, tiling: Tiling) -> str:
    def listed(axes: tuple[Axis, ...]) -> str:
        tiles = (f"/{tiling.tile[axis]}" if axis in tiling.tile else "" for axis in axes)
        return " ".join(f"{a.size}{'v' * (a == tiling.lane)}{t}" for a, t in zip(axes, tiles))

    outer, inner = listed(nest.axes), listed(nest.reduced)
    return f"{outer} over {inner}" if inner else outer


@contextmanager
def _blocks(site: Site) -> Iterator[tuple[dict[Axis, Integer], dict[Axis, Value]]]:
    """For each of this thread's blocks: its origin, and the steps that it shares with another."""
    tiling, origin, repeated = site.tiling, dict[Axis, Integer](), {}
    with _block_numbers(site) as numbers:
        for axis, number in numbers.items():
            start = site.call.k.value(number * tiling.block[axis])
            if tiling.steps(axis) % tiling.block[axis]:
                nominal, start = start, start.at_most(tiling.steps(axis) - tiling.block[axis])
                repeated[axis] = nominal - start
            origin[axis] = start * tiling.step(axis)
        yield origin, repeated


@contextmanager
def _block_numbers(site: Site) -> Iterator[dict[Axis, Integer]]:
    """Threads share out the blocks of all axes but the serial ones, as one flat range."""
    nest, tiling, call, k = site.nest, site.tiling, site.call, site.call.k
    counts: dict[Axis, Integer] = {}
    for axis in nest.axes:
        if axis.limit:
            counts[axis] = call.context[axis.limit].ceil_div(tiling.block[axis])
        elif tiling.steps(axis) > tiling.block[axis]:
            counts[axis] = -(-tiling.steps(axis) // tiling.block[axis])
    numbers: dict[Axis, Integer] = dict.fromkeys(counts, 0)
    with ExitStack() as loops:
        if tiling.group:
            axis, size = tiling.group
            numbers[axis] = first = loops.enter_context(k.loop(0, counts[axis], size))
            counts[axis] = (counts[axis] - first).at_most(size)
        shared = [axis for axis in counts if axis not in nest.serial]
        unit = loops.enter_context(k.loop(*call.share(math.prod(counts[a] for a in shared))))
        for axis in reversed(shared[1:]):
            numbers[axis] += unit % counts[axis]
            unit //= counts[axis]
        for axis in shared[:1]:
            numbers[axis] += unit
        for axis in nest.serial:
            if axis in counts:
                numbers[axis] = loops.enter_context(k.loop(0, counts[axis]))
        yield numbers
