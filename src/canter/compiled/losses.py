"""A loss called alone, on arrays."""

from typing import Any

import numpy as np

from canter.arrays import as_array
from canter.compiled.data import Data
from canter.compiled.passes import Pass, forward_size
from canter.compiled.programs import remembered
from canter.functions.activator import float_type
from canter.functions.loss import REDUCTIONS, Loss
from canter.graph import nodes
from canter.graph.tensor import Tensor
from canter.graph.trace import INPUT, Graph, Trace, tracing
from canter.memory import Array

_passes: dict[Any, Pass] = {}


def loss_alone(loss: Loss, outputs: Any, targets: Any, reduction: str) -> Any:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {REDUCTIONS}, but is {reduction!r}.")
    x, y = as_array(outputs, "outputs"), as_array(targets, "targets")
    single = x.ndim == loss.sample_axes
    if single:
        x, y = x[None], y.reshape(1) if y.size == 1 else y[None]
    if x.shape[:1] != y.shape[:1] or not x.size or not x.ndim:
        raise ValueError(
            f"outputs have shape {x.shape} and targets {y.shape}: "
            "both need the same rows, at least one."
        )
    _check_range(loss, x)
    data = Data(x, y)
    key = (loss.key, data.key(), forward_size(len(x)))
    elements = remembered(_passes, key, lambda: _compile(loss, data)).run(data)[0]
    assert elements is not None
    if reduction == "none":
        return elements[0] if single else elements
    with np.errstate(all="ignore"):
        total = elements.sum(dtype=np.float64)
        return elements.dtype.type(total / elements.size if reduction == "mean" else total)


def _check_range(loss: Loss, x: Array) -> None:
    if loss.linked and (x < 0).any():
        raise ValueError(f"{loss.name} needs positive outputs, but the least is {np.nanmin(x)}.")
    if loss.link and not (loss.linked or loss.reads_logits) and ((x < 0) | (x > 1)).any():
        raise ValueError(
            f"{loss!r} needs probabilities, but the outputs go from {np.nanmin(x)} to "
            f"{np.nanmax(x)}. For logits, leave from_logits=True."
        )


def _compile(loss: Loss, data: Data) -> Pass:
    assert data.y is not None
    dtype = float_type(data.x)
    with tracing(Trace(dtype)):
        output = Tensor.of(nodes.Input(data.x.shape[1:], True, (), INPUT))
        elements = loss.elements(output, loss.target(data.y.shape[1:], output.shape))
        graph = Graph(dtype, elements.node())
    return Pass.compile(graph, data, forward_size(len(data)))
