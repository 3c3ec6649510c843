"""The solver "lbfgs": SciPy's optimizer on the network's compiled gradient."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import optimize

from canter.compiled.graphs import Objective
from canter.memory import Array
from canter.network import Network
from canter.sklearn.rows import Rows


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)


def minimize(network: Network, rows: Rows, objective: Objective, **options: Any) -> Any:
    """Leave the best weights in the network, and give SciPy's result."""
    arrays = network.parameters()
    ends = np.cumsum([array.size for array in arrays.values()])

    def assign(point: Array) -> None:
        for array, end in zip(arrays.values(), ends):
            array[...] = point[end - array.size : end].reshape(array.shape)

    def loss_and_gradient(point: Array) -> tuple[float, Array]:
        assign(point)
        loss, found = network.gradients(rows.X, rows.y, objective, sample_weight=rows.weights)
        return loss, _joined(found[key] for key in arrays)

    best = _joined(arrays.values())
    try:
        result = optimize.minimize(loss_and_gradient, best, jac=True, method="L-BFGS-B", **options)
        if np.isfinite(result.fun) and np.isfinite(result.x).all():
            best = result.x
    finally:  # the network holds the line search's last trial
        assign(best)
    return result
