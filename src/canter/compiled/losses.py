"""A loss called alone, on arrays."""

from typing import Any

import numpy as np

from canter.arrays import as_array
from canter.compiled.data import Data
from canter.compiled.graphs import summed_loss
from canter.compiled.passes import Pass, forward_size
from canter.compiled.programs import remembered
from canter.functions.activator import float_type
from canter.functions.loss import Loss
from canter.graph import nodes
from canter.graph.tensor import Tensor
from canter.graph.trace import INPUT, Graph, Trace, tracing

_passes: dict[Any, Pass] = {}


def loss_alone(loss: Loss, outputs: Any, targets: Any, reduction: str) -> Any:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", but is {reduction!r}.')
    x, y = as_array(outputs, "outputs"), as_array(targets, "targets")
    single = x.ndim == loss.sample_axes
    x, y = (x[None], y.reshape(1) if y.size == 1 else y[None]) if single else (x, y)
    if x.shape[:1] != y.shape[:1] or not x.size:
        raise ValueError(
            f"outputs have shape {x.shape} and targets {y.shape}: both need the same rows, at least one."
        )
    if loss.linked and (x < 0).any():
        raise ValueError(f"{loss.name} needs positive outputs, but the least is {x.min()}.")
    data, dtype, rows = Data(x, y), float_type(x), forward_size(len(x))

    def make() -> Pass:
        with tracing(Trace(dtype)):
            output = Tensor.of(nodes.Input(x.shape[1:], True, (), INPUT))
            elements = loss.elements(output, loss.target(y.shape[1:], output.shape))
            if reduction == "none":
                return Pass.compile(Graph(dtype, elements.node()), data, rows)
            total = summed_loss(loss, output, data, elements.size)
            return Pass.compile(Graph(dtype, loss=total.node()), data, rows, size=elements.size)

    compiled = remembered(_passes, (loss.key, data.key(), rows, reduction == "none"), make)
    elements, total = compiled.run(data)
    if elements is not None:
        return elements[0] if single else elements
    return np.dtype(dtype).type(
        total / (len(x) * compiled.notes["size"] if reduction == "mean" else 1)
    )
