"""The modules that `torch.nn` lacks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from canter.graph import nodes
from canter.graph.tensor import Tensor
from canter.graph.trace import INPUT, Trace, tracing
from canter.graph.window import Window
from canter.interop.edges import entry_order, exit_order
from canter.interop.torch.operations import Run, align, as_indices, last_axis_first
from canter.layers.base import Layer
from canter.memory import Shape


def attach(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Make `tensor` one of the module's parameters or buffers."""
    if isinstance(tensor, nn.Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


class CanterLayer(nn.Module):
    """Any layer or activator, run as PyTorch operations on this module's own parameters.

    `layer` is a private copy that only supplies the graph, which is traced for each sample shape.
    """

    float_type: torch.Tensor
    """Empty. It follows `.double()` and `.float()`, also where the layer has no weights."""

    def __init__(
        self,
        layer: Layer,
        state: Mapping[str, torch.Tensor],
        dtype: torch.dtype,
        reversed_axes: bool,
    ) -> None:
        super().__init__()
        self.layer, self.reversed_axes = layer, reversed_axes
        self.register_buffer("float_type", torch.empty(0, dtype=dtype), persistent=False)
        self._names: dict[str, str] = {}
        for key, tensor in state.items():
            name = key.replace(".", "_")
            while hasattr(self, name):
                name += "_"
            self._names[key] = name
            attach(self, name, tensor)
        self._graphs: dict[tuple[Shape, bool], tuple[nodes.Node, Trace]] = {}

    def state(self) -> dict[str, torch.Tensor]:
        """Keyed like the layer's own."""
        return {key: getattr(self, name) for key, name in self._names.items()}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output, trace = self._graph(tuple(map(int, x.shape[1:])))
        with tracing(trace):
            parameters = self.layer.state()
            stored = {parameters[key].stored(): tensor for key, tensor in self.state().items()}
        # Running statistics are overwritten below, while the backward pass needs the old ones.
        before = {node: stored[node].clone() for node in trace.assignments}
        run = Run(x, self.float_type.dtype, stored | before)
        run.compute(nodes.ancestry([output, *trace.assignments.values()]))
        with torch.no_grad():
            for node, value in trace.assignments.items():
                stored[node].copy_(run.values[value][0])
        return run.values[output]

    def _graph(self, shape: Shape) -> tuple[nodes.Node, Trace]:
        key = (shape, self.training)
        if key not in self._graphs:
            trace = Trace(
                np.dtype(f"f{self.float_type.element_size()}"),
                random=self.training,
                batch_statistics=self.training,
                reversed_axes=self.reversed_axes,
            )
            with tracing(trace):
                x = Tensor.of(nodes.Input(shape, True, (), INPUT))
                self._graphs[key] = self.layer.apply(x).node(), trace
        return self._graphs[key]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graphs": {}}

    def extra_repr(self) -> str:
        return repr(self.layer)


class Residual(nn.Module):
    """`layers(x) + shortcut(x)`."""

    def __init__(self, layers: nn.Module, shortcut: nn.Module | None) -> None:
        super().__init__()
        self.layers, self.shortcut = layers, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch, straight = self.layers(x), x if self.shortcut is None else self.shortcut(x)
        axes = max(branch.ndim, straight.ndim)
        return align(branch, axes) + align(straight, axes)


class Concat(nn.ModuleList):
    """Gives its input to each branch, and joins the results along the features or channels."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([align(branch(x), 2) for branch in self], 1)


class Indices(nn.Module):
    """Whole numbers of any type as the integers that `nn.Embedding` takes."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return as_indices(x)


class KeepSizePad(nn.Module):
    """The zeros that give a convolution ceil(size / stride) outputs."""

    def __init__(self, kernel: Shape, stride: Shape, dilation: Shape) -> None:
        super().__init__()
        self.geometry = kernel, stride, dilation

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        window = Window.keeping_size(*self.geometry, tuple(x.shape[2:]))
        return functional.pad(x, last_axis_first(window.padding))


class _Edge(nn.Module):
    def __init__(self, layout: str) -> None:
        super().__init__()
        self.layout = layout

    def extra_repr(self) -> str:
        return repr(self.layout)


class FromLayout(_Edge):
    """From the caller's order of axes to PyTorch's."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(entry_order(self.layout, x.ndim))


class ToLayout(_Edge):
    """From PyTorch's order of axes to the caller's."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(exit_order(self.layout, x.ndim))
