"""`Tensor`: what a layer's `forward` takes and gives."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from canter.formula.expr import Expr, apply, leaf, leaves, rewrite
from canter.formula.tracing import Formula, as_number
from canter.graph.nodes import Constant, Map, Node, Reduce, Reshape, Transpose
from canter.graph.trace import active
from canter.memory import Shape, plain_integers

Axes = int | Sequence[int] | None


class ShapeError(ValueError):
    """An array does not have the shape that an operation needs."""

    _layer: object = None

    def name_layer(self, layer: object) -> None:
        """Say in the message which layer it was: the innermost, where they nest."""
        if self._layer is None:
            self._layer, self.args = layer, (f"{layer!r}: {self}.",)

    def name_place(self, place: int) -> None:
        self.args = (f"Layer {place}, {self}",)


class Tensor(Formula):
    """The values of one sample, not known yet. The batch axis is implied and never counted.

    Arithmetic and NumPy's elementwise functions collect in one formula, which becomes a node of
    the graph when another kind of operation needs it.
    """

    __slots__ = ("batched", "shape")

    def __init__(self, expr: Expr, shape: Shape, batched: bool) -> None:
        super().__init__(expr)
        self.shape, self.batched = shape, batched

    @classmethod
    def of(cls, node: Node) -> Self:
        return cls(leaf(node), node.shape, node.batched)

    @classmethod
    def lift(cls, operand: Any) -> "Tensor":
        if isinstance(operand, Tensor):
            return operand
        if isinstance(operand, Formula) or np.ndim(operand) == 0:
            return cls(Formula.lift(operand).expr, (), False)
        values = np.array(operand, np.float64)
        return cls.of(Constant(values.shape, False, (), values))

    @classmethod
    def result(cls, expr: Expr, operands: Sequence[Any]) -> Self:
        shapes = {operand.shape for operand in operands} - {()}
        try:
            shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
        except ValueError:
            raise ShapeError(f"cannot combine samples of shapes {sorted(shapes)}") from None
        return cls(expr, shape, any(operand.batched for operand in operands))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def formula(self) -> Expr:
        """The expression, reading whatever part of it the graph holds already."""
        known = active().known
        if not self.expr.args:
            return self.expr

        def reuse(expr: Expr, args: tuple[Expr, ...]) -> Expr | None:
            node = args and (known.get(expr) or known.get(apply(expr.op, *args)))
            return leaf(node) if node else None

        return as_number(*rewrite([self.expr], reuse))

    def node(self) -> Node:
        formula = self.formula()
        inputs = tuple(leaves(formula))
        natural = formula.value if formula.op == "leaf" else Tensor.result(formula, inputs)
        exact = (natural.shape, natural.batched) == (self.shape, self.batched)
        if exact and formula.op == "leaf":
            return formula.value  # type: ignore[no-any-return]
        node = Map(self.shape, self.batched, inputs, formula)
        key = formula if exact else (formula, self.shape, self.batched)
        return active().known.setdefault(key, node)

    def stored(self) -> "Tensor":
        """The same values, computed once however often they are used."""
        return Tensor.of(self.node())

    def reshape(self, *lengths: int | Sequence[int]) -> "Tensor":
        """The sample in another shape, in C order. One length may be -1."""
        shape = _unpacked(lengths)
        try:
            resolved = np.broadcast_to(0, self.size).reshape(shape).shape
        except ValueError:
            raise ShapeError(f"cannot reshape samples of shape {self.shape} to {shape}") from None
        if resolved == self.shape:
            return self
        return Tensor.of(Reshape(resolved, self.batched, (self.node(),)))

    def transpose(self, *axes: int | Sequence[int]) -> "Tensor":
        """The sample's axes in another order; reversed, by default."""
        order = normalize_axis_tuple(_unpacked(axes) or range(self.ndim)[::-1], self.ndim)
        if len(order) != self.ndim:
            raise ShapeError(f"cannot put the axes of shape {self.shape} in the order {order}")
        shape = tuple(self.shape[axis] for axis in order)
        return Tensor.of(Transpose(shape, self.batched, (self.node(),), order))

    def reduce(
        self, kind: Literal["add", "max"], axis: Axes, keepdims: bool, over_batch: bool = False
    ) -> "Tensor":
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        kept = tuple(1 if place in axes else size for place, size in enumerate(self.shape))
        result = self
        if over_batch or kept != self.shape:
            # A maximum's gradient finds the winner by comparing. A formula that was worked out
            # again for that might be rounded otherwise, since multiplies and adds may fuse.
            formula = (self.stored() if kind == "max" else self).formula()
            batched = self.batched and not over_batch
            inputs = tuple(leaves(formula))
            node = Reduce(kept, batched, inputs, formula, self.shape, kind, over_batch)
            key = (formula, self.shape, kept, batched, kind, over_batch)
            result = Tensor.of(active().known.setdefault(key, node))
        if keepdims:
            return result
        return result.reshape(*(size for place, size in enumerate(kept) if place not in axes))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        return self.reduce("add", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        return self.reduce("max", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        total = self.sum(axis, keepdims)
        return total * (total.size / self.size)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape})"


def _unpacked(arguments: Sequence[Any]) -> Shape:
    """As in NumPy, numbers may come one by one or in a tuple."""
    return plain_integers(arguments[0] if len(arguments) == 1 else arguments)
