"""Gradients for the caller."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.arrays import from_batch_first
from canter.compiled.data import Data
from canter.compiled.passes import Pass
from canter.memory import Array
from canter.training import edge

if TYPE_CHECKING:
    from canter.network import Network


def _copies(compiled: Pass) -> dict[str, Array]:
    return {key: array.copy() for key, array in compiled.notes["gradients"].items()}


def gradients(
    network: "Network", x: Any, y: Any, loss: Any, weights: Any
) -> tuple[float, dict[str, Array]]:
    objective = network.standing.objective_for(loss)
    data = edge.pairs(network, x, y, weights)[0]
    data = data if objective.count_weights else edge.normalized(data)
    with network.lock:
        compiled = network.programs().gradients(network, data, objective)
        total = compiled.run(data, whole=True, settings=objective.penalty or 0)[1]
        return total / len(data), _copies(compiled)


def vjp(network: "Network", x: Any, cotangent: Any) -> tuple[Array, dict[str, Array]]:
    data, single = edge.pairs(network, x, cotangent, name="the cotangent")
    with network.lock:
        compiled = network.programs().pullback(network, data, parameters=True)
        change = compiled.run(data, whole=True)[0]
        assert change is not None
        change = from_batch_first(change, network.layout)
        return edge.without_batch(change, network.layout) if single else change, _copies(compiled)


def jacobian(network: "Network", x: Any) -> Array:
    rows, single = edge.inputs(network, x)
    programs, sample = network.programs(), rows.shape[1:] or (1,)
    shape = programs.forward(network, Data(rows[:1])).shape or ()
    result = np.empty((len(rows), math.prod(shape), *sample), network.dtype)
    chosen = np.zeros(shape, network.dtype)
    data = Data(rows, np.broadcast_to(chosen, (len(rows), *shape)))
    compiled = programs.pullback(network, data, parameters=False)
    for output in range(chosen.size):
        chosen.flat[output] = 1
        compiled.run(data, out=result[:, output])
        chosen.flat[output] = 0
    result = result.reshape(len(rows), *shape, *sample)
    outer, inner = list(range(1, 1 + len(shape))), list(range(1 + len(shape), result.ndim))
    if network.layout == "WHCB":
        result = result.transpose(*outer[::-1], *inner[::-1], 0)
    elif network.layout == "BHWC":
        result = result.transpose(0, *outer[1:], *outer[:1], *inner[1:], *inner[:1])
    return edge.without_batch(result, network.layout) if single else result  # type: ignore[no-any-return]
