"""ONNX nodes for each array operation."""

from typing import Any

import numpy as np

from canter.formula.expr import Expr, leaf, substitute
from canter.functions.activator import Activator
from canter.graph import nodes
from canter.graph.trace import Trace
from canter.interop.onnx.activations import write_activation
from canter.interop.onnx.formulas import write_formula
from canter.interop.onnx.windows import write_pool, write_product
from canter.interop.onnx.writer import Value, Writer, integers
from canter.memory import Shape


class Translation:
    """One graph's nodes as ONNX values. `source` is its input, with the batch first."""

    def __init__(self, w: Writer, trace: Trace, source: Value, source_type: np.dtype[Any]) -> None:
        self.w, self.trace, self.source, self.source_type = w, trace, source, source_type
        self.activators = {f.key: f for f, _ in trace.activations.values() if type(f) is Activator}
        self.values: dict[nodes.Node, Value] = {}
        self.unrounded: dict[nodes.Node, Value] = {}
        """Parts of the input, still in the caller's type."""

    def write(self, output: nodes.Node) -> Value:
        for node in nodes.ancestry([output]):
            if nodes.is_picked(node):
                picked = self.unrounded[node] = self._picked(node)
                self.values[node] = self.w.cast(picked, self.source_type, self.w.dtype)
            else:
                native = self._activation(node)
                self.values[node] = self._operation(node) if native is None else native
        return self.values[output]

    def _picked(self, node: nodes.Node) -> Value:
        return self._arranged(node, self.unrounded[node.inputs[0]]) if node.inputs else self.source

    def _arranged(self, node: nodes.Node, x: Value) -> Value:
        match node:
            case nodes.Transpose():
                return self.w.transpose(x, (0, *(axis + 1 for axis in node.order)))
            case nodes.Take():
                return self.w.add("Gather", x, integers(node.places), axis=1)
        return self.w.reshape(x, node.shape)

    def _activation(self, node: nodes.Node) -> Value | None:
        activation, argument = self.trace.activations.get(node) or self._recognized(node)
        if activation is None or argument not in self.values or not node.shape:
            return None
        return write_activation(self.w, activation, self.values[argument])

    def _recognized(self, node: nodes.Node) -> tuple[Activator | None, nodes.Node]:
        """An activator that the graph has moved, as it does past a maximum, with its argument."""
        match node:
            case nodes.Map(inputs=(argument,)) if argument.shape == node.shape:
                plain = substitute(node.formula, {leaf(argument): leaf("x")})
                if argument.batched == node.batched:
                    return self.activators.get(plain), argument
        return None, node

    def _operation(self, node: nodes.Node) -> Value:
        w, inputs = self.w, [self.values[source] for source in node.inputs]
        match node:
            case nodes.Stored():
                return node.array.reshape(1, *node.shape)
            case nodes.Constant():
                return node.values.reshape(1, *node.shape)
            case nodes.Position():
                return np.arange(node.shape[0], dtype=float)[None]
            case nodes.RealRow():
                return self._expanded(np.ones(1), (), True)
            case nodes.RowCount():
                return w.cast(self._row_count(), np.int64, w.dtype)
            case nodes.Detach():
                return inputs[0]
            case nodes.Reshape() | nodes.Transpose() | nodes.Take():
                return self._arranged(node, inputs[0])
            case nodes.Concat():
                return self._concat(node)
            case nodes.Map():
                return self._map(node)
            case nodes.Reduce():
                return self._reduce(node)
            case nodes.Product():
                return write_product(w, node, inputs[0], inputs[1])
            case nodes.Pool():
                return write_pool(w, node, inputs[0])
            case nodes.Lookup():
                return self._lookup(*node.inputs)
            case nodes.Rescale():
                return self._rescale(node)
        raise ValueError(
            f"A layer uses the operation {type(node).__name__} outside training, "
            "which an ONNX model cannot reproduce."
        )

    def _row_count(self) -> Value:
        return self.w.add("Shape", self.source, end=1)

    def _expanded(self, value: Value, shape: Shape, batched: bool) -> Value:
        rows = self._row_count() if batched else integers([1])
        return self.w.add("Expand", value, self.w.add("Concat", rows, integers(shape), axis=0))

    def _concat(self, node: nodes.Concat) -> Value:
        parts = (
            self.values[part]
            if part.batched == node.batched
            else self._expanded(self.values[part], part.shape, True)
            for part in node.inputs
        )
        return self.w.add("Concat", *parts, axis=1)

    def _formula(self, node: nodes.Node, formula: Expr, shape: Shape, batched: bool) -> Value:
        """A formula of the node's inputs, at each place of `shape`."""
        leaves = {source: self._aligned(source, len(shape)) for source in node.inputs}
        value = write_formula(self.w, formula, leaves)
        natural = np.broadcast_shapes(*(source.shape for source in leaves))
        if leaves and natural == shape and any(source.batched for source in leaves) == batched:
            return value
        return self._expanded(value, shape, batched)

    def _aligned(self, node: nodes.Node, axes: int) -> Value:
        """With as many axes as the others, so that broadcasting keeps the batch apart."""
        missing, value = axes - len(node.shape), self.values[node]
        return self.w.reshape(value, (1,) * missing + node.shape) if missing else value

    def _map(self, node: nodes.Map) -> Value:
        match node.inputs:
            case nodes.Product() as product, bias if _adds_bias(node, product, bias):
                x, weight, known = (self.values[source] for source in (*product.inputs, bias))
                if not isinstance(known, str):
                    return write_product(self.w, product, x, weight, known.reshape(-1))
        return self._formula(node, node.formula, node.shape, node.batched)

    def _reduce(self, node: nodes.Reduce) -> Value:
        terms = self._formula(node, node.formula, node.domain, node.batched or node.over_batch)
        shrunk = [node.over_batch, *np.not_equal(node.shape, node.domain)]
        axes = integers(np.flatnonzero(shrunk))
        if node.kind == "max":
            return self.w.maximum("ReduceMax", terms, axes, keepdims=1)
        return self.w.add("ReduceSum", terms, axes, keepdims=1)

    def _lookup(self, table: nodes.Node, indices: nodes.Node) -> Value:
        """Gather would round a fraction and count a negative index from the end.

        Both become the first index past the table, which it refuses.
        """
        w, given = self.w, self.unrounded[indices]
        whole = w.cast(given, self.source_type, np.int64)
        valid = w.add("GreaterOrEqual", whole, integers(0))
        if self.source_type.kind == "f":
            unchanged = w.add("Equal", w.cast(whole, np.int64, self.source_type), given)
            valid = w.add("And", valid, unchanged)
        places = w.add("Where", valid, whole, integers(table.shape[0]))
        return w.add("Gather", w.without_batch(self.values[table]), places, axis=0)

    def _rescale(self, node: nodes.Rescale) -> Value:
        w = self.w
        x = w.cast(self.unrounded[node.inputs[0]], self.source_type, np.float64)
        shift, scale = (w.constant(np.asarray(a, np.float64)) for a in (node.shift, node.scale))
        return w.cast(w.add("Mul", w.add("Sub", x, shift), scale), np.float64, w.dtype)


def _adds_bias(node: nodes.Map, product: nodes.Product, bias: nodes.Node) -> bool:
    one_for_each_channel = (product.shape[0], *[1] * len(product.shape[1:]))
    is_sum = node.formula.op == "add" and node.formula.args == (leaf(product), leaf(bias))
    return is_sum and bias.shape == one_for_each_channel and node.shape == product.shape
