"""Each array operation on PyTorch's tensors."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import functional

from canter.formula.expr import Expr
from canter.graph import nodes
from canter.graph.window import Padding, Window
from canter.interop.torch.formulas import evaluate
from canter.memory import Shape


def as_indices(x: torch.Tensor) -> torch.Tensor:
    """As integers, without rounding."""
    whole = x.long()
    if x.is_floating_point():
        # A bad index becomes -1, which the lookup refuses: no branch depends on the data.
        return torch.where(whole == x, whole, -1)
    return whole


def last_axis_first(padding: Padding) -> tuple[int, ...]:
    """The order in which PyTorch lists padding."""
    return tuple(size for pair in reversed(padding) for size in pair)


class Run:
    """One graph's values for the batch `x`, given the tensors for its `Stored` nodes.

    Each value has the batch first, with length 1 where all rows have the same.
    """

    def __init__(
        self, x: torch.Tensor, dtype: torch.dtype, stored: dict[nodes.Stored, torch.Tensor]
    ) -> None:
        self.x, self.dtype, self.stored = x, dtype, stored
        self.values: dict[nodes.Node, torch.Tensor] = {}
        """Those that are only picked from the input keep its type."""

    def compute(self, order: Iterable[nodes.Node]) -> None:
        for node in order:
            self.values[node] = self._operation(node)

    def _tensor(self, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype or self.dtype, device=self.x.device)

    def _number(self, node: nodes.Node) -> torch.Tensor:
        return self.values[node].to(self.dtype)

    def _rows(self, batched: bool) -> int:
        return self.x.shape[0] if batched else 1

    def _operation(self, node: nodes.Node) -> torch.Tensor:
        inputs = [self.values[source] for source in node.inputs]
        match node:
            case nodes.Input():
                return self.x
            case nodes.Stored():
                return self.stored[node][None]
            case nodes.Constant():
                return self._tensor(node.values)[None]
            case nodes.Position():
                return self._tensor([range(node.shape[0])])
            case nodes.RealRow():
                return self._tensor(1).expand(self._rows(True))
            case nodes.RowCount():
                return self._tensor([self._rows(True)])
            case nodes.Noise():
                size = (self._rows(True), *node.shape)
                return torch.rand(size, dtype=self.dtype, device=self.x.device)
            case nodes.Detach():
                return inputs[0].detach()
            case nodes.Reshape():
                return inputs[0].reshape(self._rows(node.batched), *node.shape)
            case nodes.Transpose():
                return inputs[0].permute(0, *(axis + 1 for axis in node.order))
            case nodes.Take():
                return inputs[0][:, list(node.places)]
            case nodes.Concat():
                rows = self._rows(node.batched)
                return torch.cat([self._number(p).expand(rows, *p.shape) for p in node.inputs], 1)
            case nodes.Map():
                return self._formula(node, node.formula, node.shape, node.batched)
            case nodes.Reduce():
                return self._reduce(node)
            case nodes.Product():
                return _product(*map(self._number, node.inputs), node=node)
            case nodes.Pool():
                return _pool(self._number(node.inputs[0]), node)
            case nodes.Lookup():
                return functional.embedding(as_indices(inputs[1]), inputs[0][0])
            case nodes.Rescale():
                shift, scale = (self._tensor(a, torch.float64) for a in (node.shift, node.scale))
                return ((inputs[0].double() - shift) * scale).to(self.dtype)
        raise ValueError(f"The operation {type(node).__name__} has no form in PyTorch.")

    def _formula(
        self, node: nodes.Node, formula: Expr, shape: Shape, batched: bool
    ) -> torch.Tensor:
        """A formula of the node's inputs, at each place of `shape`."""
        leaves = {source: align(self._number(source), 1 + len(shape)) for source in node.inputs}
        value = evaluate(formula, leaves) if leaves else self._tensor(formula.value)
        return value.expand(self._rows(batched), *shape).contiguous()

    def _reduce(self, node: nodes.Reduce) -> torch.Tensor:
        terms = self._formula(node, node.formula, node.domain, node.batched or node.over_batch)
        shrunk = [node.over_batch, *(a != b for a, b in zip(node.shape, node.domain))]
        axes = [axis for axis, chosen in enumerate(shrunk) if chosen]
        return terms.sum(axes, keepdim=True) if node.kind == "add" else terms.amax(axes, True)


def align(x: torch.Tensor, axes: int) -> torch.Tensor:
    """With new axes after the batch, so that broadcasting keeps the batch apart."""
    return x.reshape(x.shape[0], *[1] * (axes - x.ndim), *x.shape[1:])


def _product(*operands: torch.Tensor, node: nodes.Product) -> torch.Tensor:
    x, weight, window = operands[0], operands[1][0], node.window
    if not window.kernel:
        return functional.conv1d(x[..., None], weight[..., None], groups=node.groups)[..., 0]
    return _convolve(_padded(x, window, 0), weight, window, node.groups)


def _convolve(x: torch.Tensor, weight: torch.Tensor, window: Window, groups: int) -> torch.Tensor:
    convolve = getattr(functional, f"conv{len(window.kernel)}d")
    result: torch.Tensor = convolve(x, weight, None, window.stride, 0, window.dilation, groups)
    return result


def _padded(x: torch.Tensor, window: Window, value: float) -> torch.Tensor:
    return functional.pad(x, last_axis_first(window.padding), value=value)


def _pool(x: torch.Tensor, node: nodes.Pool) -> torch.Tensor:
    window, channels = node.window, node.shape[0]
    if not window.kernel:
        return x
    if node.kind == "max":
        pool = getattr(functional, f"max_pool{len(window.kernel)}d")
        padded = _padded(x, window, -math.inf)
        result: torch.Tensor = pool(padded, window.kernel, window.stride, 0, window.dilation)
        return result
    ones = x.new_ones(channels, 1, *window.kernel)
    sums, counts = (
        _convolve(_padded(terms, window, 0), ones, window, channels)
        for terms in (x, x.new_ones(1, *x.shape[1:]))
    )
    return sums / counts
