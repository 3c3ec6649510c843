"""The second half of a block's work: computing its values from the totals, and storing them."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from canter.codegen.formulas import VectorFormulas
from canter.codegen.values import Value
from canter.codegen.views import View
from canter.formula.expr import Expr, leaf, steady_parts, substitute_all
from canter.kernels.cursor import Cursor, Reader, Site, along
from canter.kernels.nest import BANDS, TOTAL, Access, Axis, Indexed, indexed
from canter.kernels.tiling import JOINING_AHEAD, operation_count
from canter.kernels.totals import Jobs

_BRIEF_OPERATIONS = 7
_UNROLLED_OPERATIONS = 40
"""Short formulas are unrolled up to this size: more costs compile time and gains nothing."""
_INTERLEAVED_OPERATIONS = 700
"""Long ones run side by side up to this size, or the core would wait for each one's results."""


class Finishing:
    def __init__(self, site: Site, parked: Access) -> None:
        self.site, self.nest, self.tiling, self.k = site, site.nest, site.tiling, site.call.k
        self.parked = parked
        roots = substitute_all([value for _, value in self.nest.stores], {TOTAL: leaf(parked)})
        written = {access.operand for access, _ in self.nest.stores}
        self.in_place = any(getattr(value, "operand", None) in written for value in indexed(*roots))
        self.values = VectorFormulas(self._hoist(roots), self.nest.dtype)
        self.operations = operation_count(*self.values.roots) + len(self.nest.finishing)
        self.held: dict[int, Value] = {}
        target, tiling = self.nest.stores[0][0].index, self.tiling
        self.axes = [axis for axis in self.nest.axes if tiling.block[axis] > 1]
        self.axes.sort(key=lambda axis: -abs(target.stride(axis)) * tiling.step(axis))

    def _hoist(self, roots: list[Expr]) -> list[Expr]:
        """Compute what no loop changes, such as settings, before the loops."""
        parts = steady_parts(roots, lambda v: not (isinstance(v, Indexed) and v.index.terms))
        reader = self.site.reader(self.tiling.vector)
        read = partial(reader.read, cursor=Cursor({(): 0}))
        values = VectorFormulas(parts, self.nest.dtype).emit(self.k, reader.width, [read])
        self.hoisted = {part: value for part, (value,) in zip(parts, values)}
        self.shelved: dict[Expr, View] = {}
        # In registers, they would crowd out a large tile's totals.
        if math.prod(self.tiling.tile.values()) > self.k.target.registers // 2:
            for part, value in self.hoisted.items():
                self.shelved[part] = self.k.stack(value.width, value.dtype)
                self.shelved[part].store(value)
        return substitute_all(roots, {part: leaf(part) for part in parts})

    def _following(self, cursor: Cursor) -> Cursor:
        indices = [value.index for value in self.nest.finishing]
        return cursor.following([*indices, along(self.tiling.vector), self.parked.index])

    def prefetches(self, cursor: Cursor) -> Jobs | None:
        """Claiming the lines that will be written: from the outer caches, or from another core.

        Those from afar would hold up the totals' own loads, and so come a row at a time.
        """
        nest, tiling, vector, target = self.nest, self.tiling, self.tiling.vector, self.k.target
        stores = [access for access, _ in nest.stores if access.index.stride(vector) == 1]
        size = sum(access.index.footprint for access in stores) * nest.dtype.itemsize
        ahead = JOINING_AHEAD * tiling.lanes if nest.joins_parts else 0
        if nest.serial or size < target.first_cache // 2:
            return None

        def claim(cursor: Cursor, axes: list[Axis]) -> None:
            with self._loops(self._following(cursor), {}, 4, axes) as cursors:
                reader = self.site.reader(vector)
                for here, access in itertools.product(cursors, stores):
                    reader.view(access, here).at(ahead).prefetch(writing=True)

        if size < 2 * target.second_cache or self.axes[1:] != [vector]:
            return Jobs(1, lambda _: claim(cursor, self.axes))
        row = self.axes[0]
        return Jobs(tiling.block[row], lambda n: claim(cursor.moved(row, n), [vector]))

    def takes_registers(self, repeated: dict[Axis, Value]) -> bool:
        """Whether the block can be finished with no loop, in about the code that parking takes."""
        return self.operations <= _BRIEF_OPERATIONS and not (self.in_place and repeated)

    def emit(self, cursor: Cursor, repeated: dict[Axis, Value], held: dict[int, Value]) -> None:
        """What another block does too is skipped if it is done in place, and harmless if not."""
        self.held, copies = held, max(_UNROLLED_OPERATIONS // self.operations, 1, len(held))
        if not self.in_place:
            # Many stores come from many chains of operations, which overlap as it is.
            room = _INTERLEAVED_OPERATIONS // max(len(self.nest.stores) // 2, 1)
            copies = max(copies, min(room // self.operations, 4))
        skipped = repeated if self.in_place else {}
        with self._loops(self._following(cursor), skipped, copies, self.axes) as cursors:
            reader = self.site.reader(self.tiling.vector)
            for group in [[here] for here in cursors] if held or self.nest.serial else [cursors]:
                # Along serial axes, one point reads what the one before has stored.
                self._store(self.site.reader(reader.lane) if self.nest.serial else reader, group)

    @contextmanager
    def _loops(
        self, cursor: Cursor, skipped: dict[Axis, Value], copies: int, axes: list[Axis]
    ) -> Iterator[list[Cursor]]:
        """Loop over the block, at most `copies` points at a time."""
        tiling, together = self.tiling, {}
        for axis in reversed(axes):
            length = tiling.block[axis]
            if self.in_place:
                fitting = [n for n in range(1, copies + 1) if length % n == 0]
                together[axis] = 1 if axis in skipped else fitting[-1]
            else:
                together[axis] = -(-length // -(-length // copies))
            copies //= together[axis]
        with ExitStack() as loops:
            for axis in (axis for axis in axes if together[axis] < tiling.block[axis]):
                length, step = tiling.block[axis], together[axis]
                place = loops.enter_context(self.k.loop(skipped.get(axis, 0), length, step))
                place = place.at_most(length - step) if length % step else place
                cursor = cursor.moved(axis, place * tiling.step(axis))
            ranges = (range(0, together[a] * tiling.step(a), tiling.step(a)) for a in axes)
            yield [cursor.shifted(dict(zip(axes, p))) for p in itertools.product(*ranges)]

    def _store(self, reader: Reader, cursors: list[Cursor]) -> None:
        for (access, ahead), cursor in itertools.product(self._scattered(), cursors):
            reader.view(access, cursor).at(ahead).prefetch()
        reads = [partial(self._read, reader, cursor) for cursor in cursors]
        results = self.values.emit(self.k, reader.width, reads)
        # In place, all is read before anything is stored. Otherwise early stores free registers.
        in_turn = list(results) if self.in_place else results
        for (access, _), values in zip(self.nest.stores, in_turn):
            stride = access.index.stride(reader.lane)
            for cursor, value in zip(cursors, values):
                reader.view(access, cursor).store(value, stride, reader.mask(cursor))

    def _scattered(self) -> Iterator[tuple[Access, int]]:
        """Where a band cuts a large array into runs too short for the core to foresee the next."""
        for access in dict.fromkeys(self.nest.finishing):
            if isinstance(access, Access) and any(map(access.index.stride, BANDS)):
                fixed = (axis for axis in self.nest.axes if not axis.limit)
                yield access, max(map(access.index.stride, fixed))

    def _read(self, reader: Reader, cursor: Cursor, value: Any) -> Value:
        if self.held and value == self.parked:
            return self.held[cursor.displacement(value.index)]
        if value in self.shelved:
            return self.shelved[value].load(reader.width)
        return self.hoisted[value] if isinstance(value, Expr) else reader.read(value, cursor)
