"""A loss on arrays of outputs, with no network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.arrays import as_array
from canter.caches import remembered
from canter.compiled.data import Data, DataError
from canter.compiled.passes import Pass, forward_size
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
    check_outputs(loss, x, range(len(x)))
    data = Data(x, y)
    key = (loss.key, data.key(), forward_size(len(x)))
    elements = remembered(_passes, key, lambda: _compile(loss, data)).run(data)[0]
    assert elements is not None
    if reduction == "none":
        return elements[0] if single else elements
    with np.errstate(all="ignore"):
        total = elements.sum(dtype=np.float64)
        return elements.dtype.type(total / elements.size if reduction == "mean" else total)


def check_outputs(loss: Loss, outputs: Array, rows: Sequence[int] | Array) -> None:
    """Raise if the loss is not defined for these outputs, which belong to the numbered `rows`."""
    if need := loss.need:
        for place in np.argwhere((outputs < 0) | (outputs > need.most))[:1]:
            raise DataError(
                f"{loss!r} needs {need.what}, but the output for row {rows[place[0]]} is "
                f"{outputs[tuple(place)]:g}. {need.remedy}"
            )


def _compile(loss: Loss, data: Data) -> Pass:
    assert data.y is not None
    dtype = float_type(data.x[:1])
    with tracing(Trace(dtype)):
        output = Tensor.of(nodes.Input(data.x.shape[1:], True, (), INPUT))
        elements = loss.elements(output, loss.target(data.y.shape[1:], output.shape))
        graph = Graph(dtype, elements.node())
    return Pass.compile(graph, data, forward_size(len(data)))
