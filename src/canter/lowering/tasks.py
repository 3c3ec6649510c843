"""Units of a program: a `Task` is one kernel call, and a `Stage` is a nest still open to fusion."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import reduce
from math import prod
from typing import Any, Literal, NamedTuple

from canter.codegen.values import DType
from canter.formula.expr import Expr, apply, substitute
from canter.graph.nodes import Node
from canter.kernels.nest import TOTAL, Access, Axis, Index, Nest, Place, at, indexed
from canter.kernels.protocol import Routine
from canter.kernels.tiles import Tiled
from canter.kernels.tiling import operation_count
from canter.lowering.layout import Buffer, squeezed
from canter.memory import Shape

_UNROLLED_OPERATIONS = 200
_UNROLLED_TERMS = 12


class Phase(IntEnum):
    BEFORE = 0  # once a step, from the weights alone
    SWEEP = 1  # for each chunk
    AFTER = 2  # once a step, from the sums over all chunks


@dataclass(eq=False)
class Task:
    label: str
    phase: Phase
    routine: Routine | None
    """None: sum the buffers over all processes."""
    buffers: list[Buffer]
    writes: set[Buffer]
    bands: list[Shape] | None = None
    """Neighbours that hold this same list run in turn, once for each of its entries."""
    band: Shape = ()

    @property
    def reads(self) -> set[Buffer]:
        return set(self.buffers)


def is_short(axes: Sequence[Axis], term: Expr) -> bool:
    """Whether a reduction is better written out than looped."""
    count = prod(axis.size for axis in axes)
    if count > _UNROLLED_TERMS or any(axis.limit for axis in axes):
        return False
    return count * operation_count(term) <= _UNROLLED_OPERATIONS


class Spread(NamedTuple):
    """One of several elements that a turn of a stage's loops gives."""

    places: dict[Axis, Index]
    known: dict[Expr, Expr]
    """The values that leaves have there."""


@dataclass(eq=False)
class Stage:
    """A nest that visits each element of `shape` once, so elementwise work can join it."""

    label: str
    phase: Phase
    axes: tuple[Axis, ...]
    shape: Shape | None
    """Without its axes of length 1. None if nothing can join."""
    batched: bool
    coordinates: tuple[Index, ...]
    reduced: tuple[Axis, ...] = ()
    update: Expr = TOTAL
    combine: Literal["add", "max"] = "add"
    serial: tuple[Axis, ...] = ()
    values: dict[Node, Expr] = field(default_factory=dict)
    stores: dict[Access, Expr] = field(default_factory=dict)
    """Those that nothing else reads are dropped in the end."""
    aimed: bool = False
    """Its loops are an operation's own, and cannot be merged into one."""
    bands: list[Shape] | None = None
    spread: list[Spread] = field(default_factory=list)

    def aim(self, shape: Shape, axes: tuple[Axis, ...], coordinates: Sequence[Index]) -> None:
        """Reach the elements of `shape` through these loops."""
        self.shape, self.axes, self.aimed = squeezed(shape), axes, True
        self.coordinates = tuple(c for c, size in zip(coordinates, shape) if size != 1)

    def at(self, shape: Shape) -> list[Index]:
        """The coordinates, for a shape that may have more axes of length 1."""
        remaining = iter(self.coordinates)
        return [next(remaining) if size != 1 else Index() for size in shape]

    def loop(
        self, axes: Sequence[Axis], term: Expr, combine: Literal["add", "max"] = "add"
    ) -> Expr:
        """The sum or maximum of `term` over `axes`, as the stage's one reduction."""
        if all(axis.size == 1 and not axis.limit for axis in axes):
            return term
        self.reduced, self.update, self.combine = tuple(axes), apply(combine, TOTAL, term), combine
        return TOTAL

    def fold(self, axes: Sequence[Axis], term: Expr, combine: Literal["add", "max"]) -> Expr:
        return (self.unroll if is_short(axes, term) else self.loop)(axes, term, combine)

    def unroll(self, axes: Sequence[Axis], term: Expr, combine: Literal["add", "max"]) -> Expr:
        """The same, written out: a stage can hold any number of these."""
        points = itertools.product(*(range(axis.size) for axis in axes))
        terms = (at(term, {axis: Index((), n) for axis, n in zip(axes, point)}) for point in points)
        return reduce(lambda a, b: apply(combine, a, b), terms)

    def accesses(self) -> list[Any]:
        known = (value for point in self.spread for value in point.known.values())
        roots = (self.update, *self.stores.values(), *known)
        return [value for value in indexed(*roots) if not isinstance(value, Place)]

    @property
    def reads(self) -> set[Buffer]:
        return {access.operand for access in self.accesses()}

    def _spread_out(self, stores: Sequence[tuple[Access, Expr]]) -> Iterator[tuple[Access, Expr]]:
        for (places, known), (access, value) in itertools.product(self.spread, stores):
            moved = replace(access, index=access.index.given(places))
            yield moved, substitute(at(value, places), known)

    def task(self, dtype: DType, needed: Collection[Buffer]) -> Task | None:
        stores = tuple(store for store in self.stores.items() if store[0].operand in needed)
        if not stores:
            return None
        if self.spread:
            stores = tuple(self._spread_out(stores))
        numbers: dict[Any, int] = {}

        def numbered(value: Any) -> Any:
            if isinstance(value, Place):
                return value
            return replace(value, operand=numbers.setdefault(value.operand, len(numbers)))

        nest = Nest(dtype, self.axes, stores, self.reduced, self.update, self.combine, self.serial)
        routine = Tiled(nest.with_leaves(numbered).simplified())
        written: set[Any] = {access.operand for access, _ in stores}
        return Task(self.label, self.phase, routine, list(numbers), written, self.bands)
