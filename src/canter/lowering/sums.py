"""Sums over the batch, taken in parts wherever threads would otherwise share their terms."""

import math

from canter.formula.expr import ZERO, Expr, apply, leaf
from canter.kernels.nest import SHARD, Axis, Index, Word
from canter.kernels.protocol import Context, Space
from canter.lowering.layout import Layout
from canter.lowering.tasks import Phase, Stage
from canter.lowering.worklist import Worklist
from canter.memory import Shape

_PLACES_BY_PANEL = 16
"""A sum that also runs over so many places of each sample is first taken for each panel."""


def completed(b: Worklist, stage: Stage, shape: Shape, value: Expr) -> tuple[Stage, Expr]:
    """From the sum over one chunk that `stage` has, to the stage that has it over all."""
    places = math.prod(axis.size for axis in stage.reduced[1:]) // b.sample.size
    if b.panel.size > 1 and places >= _PLACES_BY_PANEL:
        # Each thread sums the panels that it has computed, which are in its own cache.
        parts = b.allocate_parts(shape, b.panel.size, Space.TEAM)
        stage.axes, stage.reduced, stage.shape = (b.panel, *stage.axes), stage.reduced[1:], None
        b.store(stage, parts, value, [Index.of(b.panel), *stage.at(shape)])
        stage, value = _joined(b, "sum of panels", parts, b.panel, Phase.SWEEP)
    if b.batching.chunks == 1:
        return stage, value
    return over_shards(b, for_shard(b, stage, shape, value))


def for_shard(b: Worklist, stage: Stage, shape: Shape, value: Expr) -> Layout:
    """Let `stage` add `value` to what the shard's earlier chunks have left."""
    parts, where = b.allocate_parts(shape, b.batching.shards), [Index.of(SHARD), *stage.at(shape)]
    if b.batching.chunks > b.batching.shards:
        fresh = apply("lt", ZERO, leaf(Word(Context.FRESH)))
        value = apply("add", apply("where", fresh, ZERO, b.element(parts, where)), value)
    b.store(stage, parts, value, where)
    return parts


def over_shards(b: Worklist, parts: Layout) -> tuple[Stage, Expr]:
    shard = Axis("shard", parts.shape[0], Context.SHARDS if parts.shape[0] > 1 else None)
    return _joined(b, "sum of shards", parts, shard, b.last_phase)


def _joined(b: Worklist, label: str, parts: Layout, axis: Axis, phase: Phase) -> tuple[Stage, Expr]:
    stage = b.open(label, parts.shape[1:], False, phase)
    return stage, stage.loop([axis], b.element(parts, [Index.of(axis), *stage.at(parts.shape[1:])]))
