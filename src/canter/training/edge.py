"""The network's edge: from the caller's containers and axis order to rows, and back."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.arrays import (
    as_array,
    column_names,
    column_order,
    describe_cell,
    from_batch_first,
    to_batch_first,
)
from canter.caches import remembered
from canter.compiled.data import Data
from canter.functions.activator import Activation
from canter.layers.base import Layer
from canter.layers.containers import Chain, Concat, Residual
from canter.layers.normalization import BatchNorm, LayerNorm, Standardize
from canter.layers.shapes import Dropout, Flatten, Reshape
from canter.memory import Array, Shape
from canter.sparse import SparseRows, Table, is_sparse

if TYPE_CHECKING:
    from canter.network import Network

_BLIND = (Activation, Dropout, Flatten, Reshape)
"""These take any columns, and one of them may well serve networks for different data."""
_KEEPING = (*_BLIND, Standardize, BatchNorm, LayerNorm)
"""The layer after one of these still sees the same columns."""


def inputs(
    network: "Network", x: Any, layout: str | None = None, targets: Array | None = None
) -> tuple[Table, bool]:
    """`x` with the batch first, and whether it came as one sample without a batch axis."""
    if not len(network):
        raise ValueError("The network has no layers. Give it some, or use add_layer.")
    layout = layout or network.layout
    if is_sparse(x):
        if x.ndim == 2:
            return SparseRows(x.T if layout == "WHCB" else x), False
        x = x.toarray()
    array = as_array(x)
    if array is not x and (order := column_order(x, columns(network, layout))):
        array = array[..., order]
    if array.ndim > 1:
        return to_batch_first(array, layout), False
    paired = targets is not None and to_batch_first(targets, layout).shape[:1] == array.shape
    if network.takes_single(paired) is False:
        return array.reshape(-1), not array.ndim
    return array.reshape(-1)[None], True


def columns(network: "Network", layout: str | None = None) -> list[str] | None:
    """The names of the inputs. With the batch last, the columns of a frame are samples."""
    return None if (layout or network.layout) == "WHCB" else fitted_columns(network)


def remember_columns(network: "Network", x: Any) -> None:
    """Those of the first frame that the network is trained on."""
    if names := column_names(x):
        network.standing.columns = fitted_columns(network) or names


def hand_down_columns(network: "Network") -> None:
    """To the layers that read them, which then know them alone and in other networks too."""
    if names := columns(network):
        for layer in _readers(network):
            layer._input_names = names


def in_given_order(network: "Network", x: Any, derivatives: Array) -> Array:
    """With the last axis, that of the inputs, in the order of the columns of `x`."""
    order = column_order(x, columns(network))
    return derivatives[..., np.argsort(order)] if order else derivatives


def fitted_columns(network: "Network") -> list[str] | None:
    """Its own, or else those that its first layers bring from another network."""
    for layer in _readers(network):
        standing = vars(layer).get("_standing")
        if names := standing.columns if standing else layer._input_names:
            return names
    return None


def _readers(layer: Layer) -> Iterator[Layer]:
    """`layer` and those inside it, as far as they tell its input's columns apart by position."""
    if not isinstance(layer, _BLIND):
        yield layer
    if isinstance(layer, Residual) and layer.shortcut:
        yield from _readers(layer.shortcut)
    for inner in layer.layers if isinstance(layer, Chain) else ():
        yield from _readers(inner)
        if not (isinstance(layer, Concat) or isinstance(inner, _KEEPING)):
            break


def outputs(rows: Array, layout: str, single: bool) -> Any:
    """Rows as the caller gets them."""
    array = from_batch_first(rows, layout)
    return without_batch(array, layout) if single else array


def without_batch(array: Array, layout: str) -> Any:
    return array[..., 0][()] if layout == "WHCB" else array[0]


def pairs(network: "Network", x: Any, y: Any, weights: Any = None) -> tuple[Data, bool]:
    """Inputs with their targets, and whether they came as one sample."""
    targets = as_array(y, "y")
    rows, single = inputs(network, x, targets=targets)
    targets = target_rows(network, rows, single, targets, "y")
    weights = None if weights is None else row_weights(weights, len(rows))
    return Data(rows, targets, weights, columns=columns(network)), single


def target_rows(network: "Network", rows: Table, single: bool, targets: Array, name: str) -> Array:
    """`targets` with the batch first, one for each of `rows`."""
    layout = network.layout
    if single and targets.size == 1:
        return targets.reshape(1)
    if single:
        targets = np.expand_dims(targets, -1 if layout == "WHCB" else 0)
    # A label for each pixel has no channel axis to move.
    if layout != "BHWC" or 2 < targets.ndim > len(_output_shape(network, rows)):
        targets = to_batch_first(targets, layout)
    if targets.shape[:1] != rows.shape[:1]:
        count = len(targets) if targets.ndim else "a single number"
        hint = ' Under layout="WHCB", rows are counted along the last axis.' * (layout == "WHCB")
        raise ValueError(f"x has {len(rows)} rows, but {name} has {count}.{hint}")
    if not len(rows):
        raise ValueError("x has no rows.")
    return targets


def _output_shape(network: "Network", rows: Table) -> Shape:
    """Of one row's output, channels first."""
    programs, sample = network.programs(), rows.shape[1:]
    shape: Shape = remembered(
        programs.shortcuts, ("shape", sample), lambda: programs.output_shape(network, sample), 512
    )
    return shape


def row_weights(given: Any, rows: int) -> Array:
    weights = as_array(given, "sample_weight").astype(np.float64)
    if weights.size != rows or weights.ndim > 2:
        raise ValueError(
            f"sample_weight needs one number for each of {rows} rows, "
            f"but has shape {weights.shape}."
        )
    weights = weights.reshape(rows)
    for place in np.argwhere(~(np.isfinite(weights) & (weights >= 0)))[:1]:
        raise ValueError(
            f"sample_weight holds {weights[place[0]]} at {describe_cell(place)}, "
            "but must be finite and not negative."
        )
    return weights


def batch(network: "Network", item: Any) -> Data:
    """From one item of an iterable of batches."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise TypeError(
            "Without y, x must be an iterable of (x, y) batches. To train on arrays, pass y too."
        )
    return pairs(network, *item)[0]
