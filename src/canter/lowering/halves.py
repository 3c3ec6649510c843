"""Dense products in bfloat16: both factors are first packed in pairs along the summed axis."""

from dataclasses import replace

from canter.formula.expr import apply, leaf
from canter.kernels.nest import TOTAL, Access, Axis, Index
from canter.kernels.protocol import Space
from canter.lowering.builder import Builder
from canter.lowering.layout import Buffer, Layout
from canter.lowering.tasks import Stage

_LEAST_REUSE = 48
"""Packing a number pays if it is then multiplied so many times."""


def pays(b: Builder, weight_shape: tuple[int, ...]) -> bool:
    dense = len(weight_shape) == 2 and b.batching.in_lanes
    return b.graph.bfloat16 and dense and min(*weight_shape, b.batching.chunk) >= _LEAST_REUSE


def halve(b: Builder, stage: Stage) -> None:
    """Let the product in the latest `stage` take two terms at a time, if their number is even."""
    summed = stage.reduced[-1]
    if summed.size % 2 or summed.limit:
        return
    pair = Axis("pair", summed.size // 2)
    b.work.pop()
    factors = [leaf(_packed(b, factor.value, summed, pair)) for factor in stage.update.args[1].args]
    b.work.append(stage)
    stage.reduced = (*stage.reduced[:-1], pair)
    stage.update = apply("add_pair_products", TOTAL, *factors)


def _packed(b: Builder, access: Access, summed: Axis, pair: Axis) -> Access:
    source = access.operand
    assert isinstance(source, Buffer)
    terms = sorted(access.index.terms, key=lambda term: -abs(term[1]))
    axes = tuple(pair if axis == summed else axis for axis, _ in terms)
    strides = [1]
    for axis in axes[::-1]:
        length = strides[0] * axis.size
        strides.insert(0, length + b.lanes * (length % (16 * b.lanes) == 0))  # against aliasing
    shape, batched = tuple(axis.size for axis in axes), source.space is Space.TEAM
    packed = Layout(Buffer(strides[0], b.graph.dtype, source.space), shape, tuple(strides[1:]))
    places = ({summed: Index.of(pair) * 2 + half} for half in (0, 1))
    halves = (replace(access, index=access.index.given(place)) for place in places)
    stage = b.nest("pack", axes, b.phase(batched, [Layout(source, (), ())]))
    where = [Index.of(axis) for axis in axes]
    b.store(stage, packed, apply("pack_pair", *map(leaf, halves)), where)
    return packed.at(b.row, where)
