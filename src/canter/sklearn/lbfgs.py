"""The solver "lbfgs": SciPy's optimizer on the network's compiled gradient."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import optimize

from canter.compiled.graphs import Objective
from canter.memory import Array
from canter.network import Network
from canter.sklearn.rows import Rows, blocks, dense


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)


def minimize(
    network: Network, rows: Rows, objective: Objective, alpha: float, **options: Any
) -> Any:
    """Leave the best weights in the network, and give SciPy's result.

    The rows go through in blocks, so the penalty is added here, once.
    """
    arrays = network.parameters()
    ends = np.cumsum([array.size for array in arrays.values()])
    penalties = _joined(np.full(array.shape, alpha * (array.ndim > 1)) for array in arrays.values())
    parts = [part for part in (rows[block] for block in blocks(rows.X)) if part.weight]
    shares, penalties = [part.weight / rows.weight for part in parts], penalties / rows.weight

    def assign(point: Array) -> None:
        for array, end in zip(arrays.values(), ends):
            array[...] = point[end - array.size : end].reshape(array.shape)

    def loss_and_gradient(point: Array) -> tuple[float, Array]:
        assign(point)
        gradient = penalties * point
        total = float((gradient * point).sum()) / 2
        for part, share in zip(parts, shares):
            loss, found = network.gradients(
                dense(part.X), part.y, objective, sample_weight=part.weights
            )
            total += share * loss
            gradient += share * _joined(found[key] for key in arrays)
        return total, gradient

    best = _joined(arrays.values())
    try:
        result = optimize.minimize(loss_and_gradient, best, jac=True, method="L-BFGS-B", **options)
        if np.isfinite(result.fun) and np.isfinite(result.x).all():
            best = result.x
    finally:  # the network holds the line search's last trial
        assign(best)
    return result
