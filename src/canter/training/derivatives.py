"""Gradients for the caller."""

import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from canter.arrays import as_array
from canter.compiled.data import Data
from canter.compiled.passes import Pass
from canter.layers.shapes import Flatten
from canter.memory import Array
from canter.sparse import Table
from canter.training import edge
from canter.training.scoring import blame_outputs
from canter.training.splitting import normalized

if TYPE_CHECKING:
    from canter.network import Network

_OUTPUTS_AT_ONCE = 12
"""So many share a forward pass. More would save little, and take memory and time to compile."""


def _copies(compiled: Pass) -> dict[str, Array]:
    return {key: array.copy() for key, array in compiled.notes["gradients"].items()}


def _check_rows_are_apart(network: "Network", rows: Table) -> None:
    merging = (isinstance(layer, Flatten) and not layer.keep_batch for _, layer in network.walk())
    if len(rows) > 1 and any(merging):
        raise ValueError("Flatten(keep_batch=False) has no gradients on batches. Use Flatten().")


def gradients(
    network: "Network", x: Any, y: Any, loss: Any, weights: Any
) -> tuple[float, dict[str, Array]]:
    objective = network.standing.objective_for(loss)
    data = edge.pairs(network, x, y, weights)[0]
    _check_rows_are_apart(network, data.x)
    data = data if objective.count_weights else normalized(data)
    with network.lock:
        compiled = network.programs().gradients(network, data, objective)
        total = compiled.run(data, whole=True, settings=objective.penalty or 0)[1]
        if not math.isfinite(total):
            blame_outputs(network, data, objective.loss)
        return total / len(data), _copies(compiled)


def vjp(network: "Network", x: Any, cotangent: Any) -> tuple[Array, dict[str, Array]]:
    name = "the cotangent"
    rows, single = edge.inputs(network, x)
    _check_rows_are_apart(network, rows)
    data = Data(rows, edge.target_rows(network, rows, single, as_array(cotangent, name), name))
    with network.lock:
        compiled = network.programs().pullback(network, data)
        change = cast(Array, compiled.run(data, whole=True)[0])
        change = edge.in_given_order(network, x, change)
        return edge.outputs(change, network.layout, single), _copies(compiled)


def jacobian(network: "Network", x: Any) -> Array:
    rows, single = edge.inputs(network, x)
    _check_rows_are_apart(network, rows)
    # The outputs are not needed, but a derivative alone would not look at indices to check them.
    outputs = network.programs().forward(network, Data(rows)).run(Data(rows))[0]
    shape, sample = cast(Array, outputs).shape[1:], rows.shape[1:] or (1,)
    result = np.empty((len(rows), math.prod(shape), *sample), network.dtype)
    count = math.prod(shape)
    group = math.ceil(count / math.ceil(count / _OUTPUTS_AT_ONCE))
    for first in {min(start, count - group) for start in range(0, count, group)}:
        chosen = np.eye(group, count, first, network.dtype)
        data = Data(rows, np.broadcast_to(chosen, (len(rows), group, count)))
        network.programs().jacobian(network, data).run(data, out=result[:, first : first + group])
    result = edge.in_given_order(network, x, result)
    result = _in_layout(result.reshape(len(rows), *shape, *sample), len(shape), network.layout)
    return cast(Array, edge.without_batch(result, network.layout)) if single else result


def _in_layout(jacobians: Array, output_axes: int, layout: str) -> Array:
    """The output's axes and the input's, each group in the caller's order."""
    axes = list(range(1, jacobians.ndim))
    outer, inner = axes[:output_axes], axes[output_axes:]
    if layout == "WHCB":
        return jacobians.transpose(*outer[::-1], *inner[::-1], 0)
    if layout == "BHWC":
        return jacobians.transpose(0, *outer[1:], *outer[:1], *inner[1:], *inner[:1])
    return jacobians
