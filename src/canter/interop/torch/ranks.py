"""How many axes a sample has between layers, as far as that is known without data.

PyTorch needs it where canter does not: to choose BatchNorm1d or 2d, or to read `dim=-1`.
"""

from collections.abc import Iterable

from canter.functions.activator import Activation
from canter.layers.base import Layer
from canter.layers.containers import Chain, Concat, Residual
from canter.layers.dense import Dense
from canter.layers.normalization import BatchNorm, LayerNorm, Standardize
from canter.layers.shapes import Columns, Dropout, Flatten, Reshape
from canter.layers.spatial import Conv, GlobalMeanPool, Pool

Rank = int | None
"""None: unknown, but at least 1. 0: unknown, and a sample may even be a single number."""

_KEEPING = (Activation, BatchNorm, LayerNorm, Standardize, Dropout)


def needed_by(layers: Iterable[Layer]) -> Rank:
    """The rank that these layers, run in turn, demand of their input."""
    for layer in layers:
        if not layer.is_builtin():
            break
        if isinstance(layer, Dense):
            return 1
        if isinstance(layer, Conv | Pool):
            return 1 + len(layer.kernel)
        if isinstance(layer, Chain):
            return needed_by(layer.layers[:1] if isinstance(layer, Concat) else layer.layers)
        if not isinstance(layer, _KEEPING):
            break
    return None


def after(layer: Layer, rank: Rank) -> Rank:
    """The rank of the layer's output, given that of its input."""
    if not layer.is_builtin():
        return 0
    match layer:
        case Dense() | Conv() | Pool():
            return needed_by([layer])
        case Flatten() | GlobalMeanPool():
            return 1
        case Reshape():
            return len(layer.shape)
        case Columns() if isinstance(layer.indices, int):
            return rank - 1 if rank else 0
        case Concat():
            return max((after(branch, rank) or 0 for branch in layer.layers), default=0) or None
        case Chain():
            inner = rank
            for child in layer.layers:
                inner = after(child, inner)
            if not isinstance(layer, Residual):
                return inner
            straight = rank if layer.shortcut is None else after(layer.shortcut, rank)
            return max(inner, straight) if inner and straight else inner or straight
    return rank if isinstance(layer, (*_KEEPING, Columns)) else None
