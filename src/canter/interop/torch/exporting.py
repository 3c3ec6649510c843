"""From a network to a `torch.nn.Sequential`."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from canter.functions.activator import Activator
from canter.functions.activators import identity
from canter.functions.special import PReLU, RReLU, Softmax
from canter.graph.window import Window
from canter.interop.edges import merges_batch
from canter.interop.torch import activations, modules, ranks
from canter.interop.torch.operations import last_axis_first
from canter.interop.torch.ranks import Rank
from canter.layers.base import Layer
from canter.layers.containers import Chain, Concat, Residual
from canter.layers.dense import Dense, Embedding
from canter.layers.normalization import BatchNorm, LayerNorm, Standardize
from canter.layers.shapes import Dropout, Flatten, Reshape
from canter.layers.spatial import Conv, GlobalMeanPool, KeepSize, MaxPool, MeanPool, Pool, window
from canter.network import Network
from canter.parameter import Parameter


def to_torch(network: Network) -> nn.Sequential:
    """In eval mode, where it computes `network(x)`, with copies of the weights."""
    merged, fitted = merges_batch(network), network.standing.sample_shape
    rank = ranks.needed_by(network) or (len(fitted) if fitted else None)
    # New modules draw weights, which must not disturb the caller's random numbers.
    with network.lock, torch.random.fork_rng(devices=[]):
        _check_complete(network)
        layers = network if type(network).forward is Network.forward else [network]
        steps = _Export(network).in_turn(layers, rank, not network.trainable)
    if network.layout != "BCHW":
        steps.insert(0, modules.FromLayout(network.layout))
        steps += [] if merged else [modules.ToLayout(network.layout)]
    return nn.Sequential(*steps).eval()


def _check_complete(network: Network) -> None:
    for _, layer in network.walk():
        if layer._unknown_sizes():
            raise ValueError(f"{layer!r} has no weights yet. Call the network on some data first.")
        if isinstance(layer, Standardize) and (layer.mean is None or layer.std is None):
            raise ValueError(
                f"{layer!r} has no statistics yet. Give mean and std, or call fit first."
            )


class _Export:
    """One network's modules. A weight that layers share is shared by their modules."""

    def __init__(self, network: Network) -> None:
        self.dtype, self.reverse = network.dtype, network.layout == "WHCB"
        self.torch_dtype: torch.dtype = getattr(torch, self.dtype.name)
        self.trainable = set(network.state(trainable=True).values())
        self.tensors: dict[tuple[Parameter, bool], torch.Tensor] = {}

    def in_turn(self, layers: Iterable[Layer], rank: Rank, frozen: bool) -> list[nn.Module]:
        steps = []
        for layer in layers:
            steps += self._modules(layer, rank, frozen or not layer.trainable)
            rank = ranks.after(layer, rank)
        return steps

    def _one_module(self, layer: Layer, rank: Rank, frozen: bool) -> nn.Module:
        steps = self.in_turn([layer], rank, frozen)
        return steps[0] if len(steps) == 1 else nn.Sequential(*steps)

    def _modules(self, layer: Any, rank: Rank, frozen: bool) -> list[nn.Module]:
        # Types are compared exactly, since a subclass may compute anything.
        kind = type(layer)
        if kind in (Chain, Network):
            return [nn.Sequential(*self.in_turn(layer.layers, rank, frozen))]
        if kind is Concat:
            return [modules.Concat(self._one_module(b, rank, frozen) for b in layer.layers)]
        if kind is Residual:
            branch = nn.Sequential(*self.in_turn(layer.layers, rank, frozen))
            straight = layer.shortcut
            shortcut = None if straight is None else self._one_module(straight, rank, frozen)
            return [modules.Residual(branch, shortcut)]
        steps = self._native(layer, rank, frozen)
        if not steps:
            return [self._traced(layer, frozen)]
        for name, parameter in layer._parameters.items():
            turned = self.reverse and kind is Conv and len(parameter.shape) == 4
            modules.attach(steps[-1], name, self._tensor(parameter, turned))
        activation = getattr(layer, "activation", identity)
        ending = [] if activation is identity else [activation]
        return steps + self.in_turn(ending, ranks.after(layer, rank), frozen)

    def _tensor(self, parameter: Parameter, turned: bool = False) -> torch.Tensor:
        if (parameter, turned) not in self.tensors:
            values = parameter.array.swapaxes(-1, -2) if turned else parameter.array
            tensor = torch.from_numpy(values.astype(self.dtype, order="C"))
            learned = nn.Parameter(tensor, requires_grad=parameter in self.trainable)
            self.tensors[parameter, turned] = learned if parameter.learned else tensor
        return self.tensors[parameter, turned]

    def _traced(self, layer: Layer, frozen: bool) -> nn.Module:
        state = {key: self._tensor(parameter) for key, parameter in layer.state().items()}
        private = copy.deepcopy(layer)
        if frozen and state:
            private.trainable = False
        return modules.CanterLayer(private, state, self.torch_dtype, self.reverse)

    def _native(self, layer: Any, rank: Rank, frozen: bool) -> list[nn.Module]:
        """Without weights and activation; the last module is to get the weights. Empty if none."""
        kind = type(layer)
        if kind is Activator:
            found = activations.to_module(layer, self.dtype)
            return [] if found is None else [found]
        if kind is PReLU:
            return [nn.PReLU(init=layer.alpha)]
        if kind is RReLU:
            return [nn.RReLU(layer.lower, layer.upper)]
        if kind is Dropout:
            return [nn.Dropout(layer.p)]
        if kind is Embedding:
            return [modules.Indices(), nn.Embedding(layer.count, layer.size)]
        if kind is Dense and (rank != 0 or layer.inputs > 1):
            return [nn.Linear(layer.inputs, layer.outputs, layer.bias is not None)]
        if kind is Conv:
            return self._convolution(layer)
        if kind in (MaxPool, MeanPool):
            return self._pool(layer)
        if kind is Flatten and not layer.keep_batch:
            return [nn.Flatten(0)]
        return [] if rank == 0 else _along_axes(layer, rank, frozen)

    def _window(self, layer: Conv | Pool, stride: Any, dilation: Any) -> tuple[Window, bool]:
        """The window, and whether its padding is the same for inputs of any size."""
        sizes = (1,) * len(layer.kernel)
        found = window(layer.kernel, stride, dilation, layer.padding, sizes, self.reverse)
        keeps_size = isinstance(layer.padding, str) and layer.padding == KeepSize
        return found, not keeps_size or max(found.stride) == 1

    def _convolution(self, layer: Conv) -> list[nn.Module]:
        w, fixed = self._window(layer, layer.stride, layer.dilation)
        before, after = zip(*w.padding)
        pads: list[nn.Module] = []
        if not fixed:
            pads = [modules.KeepSizePad(w.kernel, w.stride, w.dilation)]
        elif before != after:
            pads = [_sized("ZeroPad", w)(last_axis_first(w.padding))]
        geometry = (w.kernel, w.stride, 0 if pads else before, w.dilation, layer.groups)
        return [
            *pads,
            _sized("Conv", w)(layer.inputs, layer.outputs, *geometry, layer.bias is not None),
        ]

    def _pool(self, layer: Pool) -> list[nn.Module]:
        w, fixed = self._window(layer, layer.kernel if layer.stride is None else layer.stride, 1)
        before, after = zip(*w.padding)
        if not fixed or before != after or any(2 * p > k for p, k in zip(before, w.kernel)):
            return []
        if layer.kind == "max":
            return [_sized("MaxPool", w)(w.kernel, w.stride, before)]
        return [_sized("AvgPool", w)(w.kernel, w.stride, before, count_include_pad=False)]


def _sized(family: str, geometry: Window) -> Any:
    return getattr(nn, f"{family}{len(geometry.kernel)}d")


def _along_axes(layer: Any, rank: Rank, frozen: bool) -> list[nn.Module]:
    """The native modules that need a sample to have axes."""
    kind = type(layer)
    if kind is Softmax:
        return [nn.Softmax(1)]
    if kind is Flatten:
        return [nn.Flatten()]
    if kind is Reshape and layer.shape:
        return [nn.Flatten(), nn.Unflatten(1, layer.shape)]
    if kind is LayerNorm:
        return [nn.LayerNorm(layer.features, layer.eps)]
    if kind is GlobalMeanPool and rank in (2, 3):
        return [nn.AdaptiveAvgPool1d(1) if rank == 2 else nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    # In training, PyTorch's own would go on measuring batches even when frozen.
    if kind is BatchNorm and rank in (1, 2, 3) and not frozen:
        normalization = nn.BatchNorm2d if rank == 3 else nn.BatchNorm1d
        return [normalization(layer.features, layer.eps, layer.momentum)]
    return []
