"""The network's edge: from the caller's containers and axis order to rows, and back."""

from typing import TYPE_CHECKING, Any

import numpy as np

from canter.arrays import as_array, describe_cell, to_batch_first, with_columns
from canter.compiled.data import Data
from canter.memory import Array

if TYPE_CHECKING:
    from canter.network import Network


def inputs(network: "Network", x: Any, targets: Array | None = None) -> tuple[Array, bool]:
    """`x` with the batch first, and whether it came as one sample without a batch axis."""
    if not len(network):
        raise ValueError("The network has no layers. Give it some, or use add_layer.")
    array = with_columns(x, network.standing.columns)
    if array.ndim > 1:
        return to_batch_first(array, network.layout), False
    flat = array if array.ndim else array.reshape(1)
    unsized = any(layer._unknown_sizes() for _, layer in network.walk())
    paired = unsized and targets is not None and targets.shape[:1] == flat.shape
    single = not paired and (network.takes_single(len(flat)) is not False or not array.ndim)
    return (
        flat[None] if single and (array.ndim or network.takes_single(1) is not False) else flat
    ), single


def without_batch(array: Array, layout: str) -> Any:
    return array[..., 0][()] if layout == "WHCB" else array[0]


def pairs(
    network: "Network", x: Any, y: Any, weights: Any = None, name: str = "y"
) -> tuple[Data, bool]:
    """Inputs with their targets, and whether they came as one sample."""
    targets = as_array(y, name)
    rows, single = inputs(network, x, targets)
    if single:
        targets = targets.reshape(1) if targets.size == 1 else targets[None]
    elif network.layout != "BHWC" or (targets.ndim > 2 and _has_channels(network, rows, targets)):
        targets = to_batch_first(targets, network.layout)
    if targets.shape[:1] != rows.shape[:1]:
        raise ValueError(
            f"x has {len(rows)} rows, but {name} has {len(targets) if targets.ndim else 'a single number'}."
        )
    if not len(rows):
        raise ValueError("x has no rows.")
    return Data(rows, targets, None if weights is None else row_weights(weights, len(rows))), single


def _has_channels(network: "Network", rows: Array, targets: Array) -> bool:
    """A label for each pixel has no channel axis to move."""
    return targets.ndim > len(network.programs().output_shape(network, rows.shape[1:]))


def row_weights(given: Any, rows: int) -> Array:
    weights = as_array(given, "sample_weight").astype(np.float64)
    if weights.size != rows or weights.ndim > 2:
        raise ValueError(
            f"sample_weight needs one number for each of {rows} rows, but has shape {weights.shape}."
        )
    weights = weights.reshape(rows)
    for place in np.argwhere(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise ValueError(
            f"sample_weight holds {weights[place[0]]} at {describe_cell(place)}, but must be finite and not negative."
        )
    return weights


def normalized(data: Data) -> Data:
    """With the weights of the rows in use scaled to mean 1."""
    if data.weights is None:
        return data
    mean = (data.weights if data.subset is None else data.weights[data.subset]).mean()
    if not mean:
        raise ValueError("The weights of all rows are 0.")
    return Data(data.x, data.y, data.weights / mean, data.subset)


def batch(network: "Network", item: Any) -> Data:
    """From one item of an iterable of batches."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise TypeError(
            "Without y, x must be an iterable of (x, y) batches. To train on arrays, pass y too."
        )
    return pairs(network, *item)[0]
