"""Loop nests over arrays with affine indices: the form that nearly every operation takes."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from canter.codegen.values import DType
from canter.formula.expr import Expr, constant, leaf, leaves, replace_leaves, rewrite
from canter.kernels.protocol import Context


class Axis(NamedTuple):
    name: str
    size: int
    limit: Context | None = None
    """The word that says at run time how much of `size` is in use.

    A sum takes at least one turn, unless that word is PANELS.
    """


Terms = tuple[tuple[Axis, int], ...]

SHARD, FIRST_ROW, OWN_ROW = Axis("shard number", 0), Axis("first row", 0), Axis("own row", 0)
BANDS = (Axis("band 0", 0), Axis("band 1", 0))
GIVEN = {SHARD: Context.SHARD, FIRST_ROW: Context.FIRST_ROW, OWN_ROW: Context.OWN_ROW}
GIVEN |= zip(BANDS, (Context.BAND_0, Context.BAND_1))
"""Axes that no loop runs over: the context says where they stand."""


@dataclass(frozen=True, slots=True)
class Index:
    """`offset` plus a multiple of each axis."""

    terms: Terms = ()
    offset: int = 0

    @classmethod
    def of(cls, axis: Axis) -> "Index":
        return cls(((axis, 1),)) if axis.size != 1 or axis.limit else cls()

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        strides = dict(self.terms)
        for axis, stride in other.terms:
            strides[axis] = strides.get(axis, 0) + stride
        return Index(tuple(term for term in strides.items() if term[1]), self.offset + other.offset)

    def __mul__(self, factor: int) -> "Index":
        terms = tuple((axis, stride * factor) for axis, stride in self.terms if factor)
        return Index(terms, self.offset * factor)

    def stride(self, axis: Axis) -> int:
        for candidate, stride in self.terms:
            if candidate == axis:
                return stride
        return 0

    def given(self, places: Mapping[Axis, "Index"]) -> "Index":
        """This index with some axes replaced."""
        if not any(axis in places for axis, _ in self.terms):
            return self
        parts = (places.get(axis, Index(((axis, 1),))) * stride for axis, stride in self.terms)
        return sum(parts, Index((), self.offset))

    @property
    def footprint(self) -> int:
        """About how many different values it takes."""
        span = 1 + sum(abs(stride) * max(axis.size - 1, 0) for axis, stride in self.terms)
        return min(span, math.prod(max(axis.size, 1) for axis, _ in self.terms))


@dataclass(frozen=True, slots=True)
class Access:
    """A leaf: the element `index` of an operand."""

    operand: Hashable
    index: Index


@dataclass(frozen=True, slots=True)
class Place:
    """A leaf: `index` itself, as a number."""

    index: Index


@dataclass(frozen=True, slots=True)
class Word:
    """A leaf: a word of the context, as a number."""

    name: Context


@dataclass(frozen=True, slots=True)
class Draw:
    """A leaf: the step's random number `index` from the stream that `operand` names."""

    operand: Hashable
    index: Index


TOTAL = leaf("total")
"""A leaf: the running total in `Nest.update`, and the final one in `Nest.stores`."""

Indexed = Access | Place | Draw


def indexed(*roots: Expr) -> list[Indexed]:
    return [value for value in leaves(*roots) if isinstance(value, Indexed)]


def at(root: Expr, places: Mapping[Axis, Index]) -> Expr:
    """`root` with some axes replaced."""

    def move(value: Any) -> Expr | None:
        if not isinstance(value, Indexed):
            return None
        index = value.index.given(places)
        known = isinstance(value, Place) and not index.terms
        return constant(index.offset) if known else leaf(replace(value, index=index))

    return replace_leaves(root, move)


@dataclass(frozen=True)
class Nest:
    """The kernel

        for each point of axes:
            total = 0, or -inf
            for each point of reduced: total = update
            for access, value in stores: access = value

    Both lists of axes are in loop order. Stores at different points do not overlap, except
    along the `serial` axes, which one thread runs through in order.
    """

    dtype: DType
    axes: tuple[Axis, ...]
    stores: tuple[tuple[Access, Expr], ...]
    reduced: tuple[Axis, ...] = ()
    update: Expr = TOTAL
    combine: Literal["add", "max"] = "add"
    """How totals over different parts of `reduced` are joined."""
    serial: tuple[Axis, ...] = ()

    @cached_property
    def factors(self) -> list[Indexed]:
        """What the update reads."""
        return indexed(self.update)

    @cached_property
    def finishing(self) -> list[Indexed]:
        """What the stores write, and what they read."""
        written = [access for access, _ in self.stores]
        return [*written, *indexed(*(value for _, value in self.stores))]

    @property
    def joins_parts(self) -> bool:
        """Whether it only adds up partial sums, which other cores have made."""
        return len(self.factors) == len(self.reduced) == 1 and self.reduced[0].limit is not None

    def with_leaves(self, change: Any) -> "Nest":
        """This nest with `change` applied to each indexed leaf and to each target."""

        def changed(expr: Expr, _: Any) -> Expr | None:
            return leaf(change(expr.value)) if isinstance(expr.value, Indexed) else None

        update, *values = rewrite([self.update, *(value for _, value in self.stores)], changed)
        targets = (change(access) for access, _ in self.stores)
        return replace(self, stores=tuple(zip(targets, values)), update=update)

    def part(self, axis: Axis, start: int, stop: int) -> "Nest":
        """The work for this range of one of `axes`."""
        short = axis._replace(size=stop - start)
        places = {axis: Index.of(short) + start}
        nest = self.with_leaves(lambda value: replace(value, index=value.index.given(places)))
        return replace(nest, axes=tuple(short if each == axis else each for each in self.axes))

    def simplified(self) -> "Nest":
        """Without loops of one turn, and with neighbouring loops merged where memory allows."""
        indices = [value.index for value in self.factors + self.finishing]
        places: dict[Axis, Index] = {}
        axes = _merged(self.axes, self.serial, indices, places)
        reduced = _merged(self.reduced, (), indices, places)
        nest = self
        if places:
            nest = self.with_leaves(lambda value: replace(value, index=value.index.given(places)))
        if all(axis.limit or axis in self.serial for axis in axes):
            axes += (Axis("only", 1),)
        serial = tuple(axis for axis in axes if axis in self.serial)
        return replace(nest, axes=axes, reduced=reduced, serial=serial)


def _merged(
    axes: tuple[Axis, ...], apart: tuple[Axis, ...], indices: list[Index], places: dict[Axis, Index]
) -> tuple[Axis, ...]:
    """The merged axes. `places` learns what the old ones have become."""
    runs: list[list[Axis]] = []
    for axis in (axis for axis in axes if axis.size != 1 or axis.limit):
        outer = runs[-1][-1] if runs else None
        if (
            outer
            and not (outer.limit or axis.limit or outer in apart or axis in apart)
            and all(index.stride(outer) == index.stride(axis) * axis.size for index in indices)
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged = [run[-1]._replace(size=math.prod(axis.size for axis in run)) for run in runs]
    for run, whole in zip(runs, merged):
        if len(run) > 1:
            places |= dict.fromkeys(run, Index()) | {run[-1]: Index.of(whole)}
    return tuple(merged)
