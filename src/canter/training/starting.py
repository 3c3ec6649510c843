"""What the first `fit` takes from the data: Standardize's statistics, and the last layer's bias."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.caches import remembered
from canter.compiled.data import Data
from canter.compiled.graphs import traced
from canter.compiled.passes import Pass, forward_size
from canter.functions.activator import Activation
from canter.graph.trace import Graph
from canter.layers.base import Layer
from canter.layers.containers import Chain, Concat, Residual
from canter.layers.normalization import Standardize
from canter.layers.shapes import Dropout
from canter.memory import Array
from canter.parameter import Parameter
from canter.training.company import Company
from canter.training.sources import Source

if TYPE_CHECKING:
    from canter.network import Network


@dataclass(frozen=True)
class Moments:
    """Statistics for each feature or channel, which can be gathered in pieces."""

    count: int
    weight: float
    mean: Array
    squares: Array
    """The summed squared deviations."""
    low: Array
    high: Array

    @classmethod
    def of(cls, block: Array, weights: Array | None = None) -> "Moments":
        values = block.reshape(len(block), block.shape[1] if block.ndim > 1 else 1, -1).astype(
            np.float64
        )
        share = np.broadcast_to(1.0 if weights is None else weights[:, None], values[:, 0].shape)
        weight = float(share.sum())
        with np.errstate(all="ignore"):
            mean = np.einsum("rcp,rp->c", values, share) / (weight or 1)
            squares = np.einsum("rcp,rp->c", (values - mean[:, None]) ** 2, share)
        return cls(share.size, weight, mean, squares, values.min((0, 2)), values.max((0, 2)))

    def __add__(self, other: "Moments") -> "Moments":
        weight = self.weight + other.weight
        with np.errstate(all="ignore"):
            gap, share = other.mean - self.mean, other.weight / (weight or 1)
            squares = self.squares + other.squares + gap * gap * self.weight * share
            low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
            return Moments(
                self.count + other.count, weight, self.mean + gap * share, squares, low, high
            )


def _joined(pieces: Iterable[Moments], company: Company) -> Moments:
    return reduce(add, company.gather(reduce(add, pieces)))


def fit_standardizers(source: Source, undo: ExitStack) -> None:
    """Fill in each Standardize layer's missing statistics, from what reaches it."""
    network = source.network
    while _lacks_statistics(network):
        found: list[Any] = []
        inputs = _unfitted_inputs(network, source.parts(), found)
        moments = _joined(map(Moments.of, inputs), source.call.company)
        layer = found[0]
        undo.callback(_set_statistics, layer, layer.mean, layer.std)
        std = np.where(moments.low < moments.high, np.sqrt(moments.squares / moments.weight), 1)
        _set_statistics(
            layer,
            moments.mean if layer.mean is None else layer.mean,
            std if layer.std is None else layer.std,
        )


def _lacks_statistics(network: "Network") -> bool:
    def look() -> bool:
        scalers = (layer for _, layer in network.walk() if isinstance(layer, Standardize))
        return any(layer.mean is None or layer.std is None for layer in scalers)

    return bool(remembered(network.programs().shortcuts, "lacks statistics", look, 512))


def _set_statistics(layer: Standardize, mean: Any, std: Any) -> None:
    layer.mean, layer.std = mean, std


def _unfitted_inputs(
    network: "Network", parts: Iterable[Data], found: list[Any]
) -> Iterator[Array]:
    """In float64, the inputs of the first layer that lacks statistics, which is put in `found`."""
    passes: dict[Any, Pass] = {}

    def make() -> Pass:
        trace = network.programs().trace(unfitted=[])
        with traced(network, data.x.shape[1:], trace, checked=True):
            if not trace.unfitted:
                raise ValueError("A Standardize layer without statistics is never called.")
            layer, node = trace.unfitted[0]
        found.append(layer)
        return Pass.compile(
            Graph(np.dtype(np.float64), node), Data(data.x), forward_size(len(data))
        )

    for data in parts:
        compiled = remembered(passes, (data.key(), forward_size(len(data))), make)
        for rows in data.blocks(data.x):
            values = compiled.run(Data(data.x, subset=data.numbers(rows), columns=data.columns))[0]
            assert values is not None
            yield values


def start_bias(source: Source, ending: Activation | None) -> None:
    network, loss = source.network, source.call.objective.loss
    if not any(each.pristine for each in network.programs().parameters(network, trainable=True)):
        return
    bias, activation = _last_bias(network), loss.link if loss.reads_logits else ending
    if not (bias and bias.pristine and activation and activation.starts_bias) or bias.array.any():
        return
    pieces = (
        Moments.of(data.y[rows], None if data.weights is None else data.weights[rows])
        for data in source.parts()
        if data.y is not None
        for rows in data.blocks(data.y)
    )
    moments = _joined(pieces, source.call.company)
    # Targets that the network cannot hold are reported by the steps, if no huge bias comes first.
    usable = (np.abs([moments.low, moments.high]) <= np.finfo(network.dtype).max).all()
    if usable and moments.mean.shape == bias.shape:
        bias.assign(activation.bias_start(moments.mean, moments.count, moments.low, moments.high))


def _last_bias(layer: Layer) -> Parameter | None:
    """The bias that only activators and dropout come after, unless it is frozen."""
    if not layer.trainable:
        return None
    if isinstance(layer, Chain) and not isinstance(layer, Residual | Concat):
        weighty = [inner for inner in layer.layers if not isinstance(inner, Activation | Dropout)]
        return _last_bias(weighty[-1]) if weighty else None
    return layer.state().get("bias")
