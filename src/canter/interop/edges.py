"""What both exporters need to know about a network's two ends."""

import numpy as np

from canter.arrays import from_batch_first, to_batch_first
from canter.layers.shapes import Flatten
from canter.memory import Shape
from canter.network import Network


def entry_order(layout: str, axes: int) -> Shape:
    """The transposition that puts the caller's array in the order (batch, channels, …)."""
    return to_batch_first(np.empty(range(axes)), layout).shape


def exit_order(layout: str, axes: int) -> Shape:
    """The transposition that undoes `entry_order`."""
    return from_batch_first(np.empty(range(axes)), layout).shape


def merges_batch(network: Network) -> bool:
    """Whether the output is one vector for the whole batch. Refuses what cannot be exported."""
    if not len(network):
        raise ValueError("The network has no layers. Give it some, or use add_layer.")
    merging = [
        layer for _, layer in network.walk() if isinstance(layer, Flatten) and not layer.keep_batch
    ]
    if merging and (merging[0] is not network[-1] or len(merging) > 1):
        raise ValueError(
            "Flatten(keep_batch=False) can be exported only as the last layer, since the layers "
            "after it would fix the size of the batch. Use Flatten() instead."
        )
    return bool(merging)
