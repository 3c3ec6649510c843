"""Reverse-mode differentiation: more nodes, which compute the gradients."""

from collections.abc import Collection, Iterator
from functools import reduce, singledispatch
from operator import add
from typing import Any

import numpy as np

from canter.formula.derivative import derivative
from canter.formula.expr import ZERO, leaf, walk
from canter.formula.primitives import PRIMITIVES
from canter.graph import nodes, ops
from canter.graph.nodes import Node
from canter.graph.tensor import Tensor

Shares = Iterator[tuple[Node, Any]]
_WORTH_KEEPING = 5
"""A slope that costs more than this is computed in the forward pass, where it shares work."""


def backward(result: Node, seed: Any, wanted: Collection[Node]) -> dict[Node, Tensor]:
    """The gradient of sum(result * seed) for each of `wanted`."""
    order, active = nodes.ancestry([result]), set(wanted)
    for node in order:
        if not isinstance(node, nodes.Detach) and not active.isdisjoint(node.inputs):
            active.add(node)
    shares = {result: [Tensor.lift(seed)]}

    def total(node: Node) -> Tensor:
        summed = reduce(add, shares.get(node, []), Tensor.lift(0))
        return Tensor(summed.expr, node.shape, node.batched)

    for node in reversed(order):
        needed = [source for source in node.inputs if source in active]
        if needed and node in active and node in shares:
            gradient = total(node).stored() if len(needed) > 1 else total(node)
            for source, share in _share_out(node, gradient, needed):
                shares.setdefault(source, []).append(share)
    return {node: total(node) for node in wanted}


@singledispatch
def _share_out(node: Node, gradient: Tensor, needed: list[Node]) -> Shares:
    """Each needed input of `node` with its share of `gradient`."""
    raise NotImplementedError(f"{type(node).__name__} has no gradient")


def _unbroadcast(share: Tensor, source: Node) -> Tensor:
    padded = (1,) * (share.ndim - len(source.shape)) + source.shape
    axes = [axis for axis, size in enumerate(padded) if size == 1]
    # Rows that only fill a vector have no gradient, so this sum needs no mask.
    summed = share.reduce("add", axes, True, over_batch=share.batched and not source.batched)
    return summed.reshape(*source.shape)


@_share_out.register
def _(node: nodes.Map, gradient: Tensor, needed: list[Node]) -> Shares:
    for source in needed:
        slope = Tensor(derivative(node.formula, leaf(source)), node.shape, node.batched)
        if slope.expr is ZERO:
            continue
        cost = sum(PRIMITIVES[expr.op].cost for expr in walk(slope.formula()) if expr.args)
        slope = slope.stored() if cost > _WORTH_KEEPING else slope
        yield source, _unbroadcast(gradient * slope, source)


@_share_out.register
def _(node: nodes.Reduce, gradient: Tensor, needed: list[Node]) -> Shares:
    batched = node.batched or node.over_batch
    if gradient.expr.op != "constant":
        gradient = gradient.stored()
    if node.kind == "max":
        wins = Tensor(node.formula, node.domain, batched) == Tensor.of(node)
        axes = [axis for axis, size in enumerate(node.shape) if size == 1]
        gradient = wins * (gradient / wins.sum(axes, keepdims=True))
    for source in needed:
        slope = Tensor(derivative(node.formula, leaf(source)), node.domain, batched)
        yield source, _unbroadcast(gradient * slope, source)


@_share_out.register
def _(node: nodes.Product, gradient: Tensor, needed: list[Node]) -> Shares:
    (x, weight), change = node.inputs, gradient.node()
    # In this order, the weight's last reader is its own gradient, which can update it in place.
    if x in needed:
        yield x, Tensor.of(nodes.InputGradient(x.shape, True, (change, weight), node))
    if weight in needed:
        yield weight, Tensor.of(nodes.WeightGradient(weight.shape, False, (change, x), node))


@_share_out.register
def _(node: nodes.Pool, gradient: Tensor, needed: list[Node]) -> Shares:
    (x,) = node.inputs
    winner = (nodes.Winner(node.shape, node.batched, (node,)),) if node.kind == "max" else ()
    yield x, Tensor.of(nodes.PoolGradient(x.shape, x.batched, (gradient.node(), *winner), node))


@_share_out.register
def _(node: nodes.Lookup, gradient: Tensor, needed: list[Node]) -> Shares:
    table, indices = node.inputs
    if table in needed:
        yield table, Tensor.of(nodes.LookupGradient(table.shape, False, (gradient.node(), indices)))


@_share_out.register
def _(node: nodes.Reshape, gradient: Tensor, needed: list[Node]) -> Shares:
    yield node.inputs[0], gradient.reshape(*node.inputs[0].shape)


@_share_out.register
def _(node: nodes.Transpose, gradient: Tensor, needed: list[Node]) -> Shares:
    yield node.inputs[0], gradient.transpose(*np.argsort(node.order).tolist())


@_share_out.register
def _(node: nodes.Rescale, gradient: Tensor, needed: list[Node]) -> Shares:
    yield node.inputs[0], gradient * node.scale


@_share_out.register
def _(node: nodes.Take, gradient: Tensor, needed: list[Node]) -> Shares:
    (x,) = node.inputs
    with_zero = ops.concat([gradient, Tensor(ZERO, (1, *x.shape[1:]), x.batched)])
    takers: list[list[int]] = [[] for _ in range(x.shape[0])]
    for taker, place in enumerate(node.places):
        takers[place].append(taker)
    for turn in range(max(map(len, takers))):
        yield x, ops.take(with_zero, [each[turn] if turn < len(each) else -1 for each in takers])


@_share_out.register
def _(node: nodes.Concat, gradient: Tensor, needed: list[Node]) -> Shares:
    start = 0
    for part in node.inputs:
        if part in needed:
            yield part, _unbroadcast(ops.take(gradient, range(start, start + part.shape[0])), part)
        start += part.shape[0]
