"""From a `torch.nn.Sequential` to a network."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from canter.interop.edges import merges_batch
from canter.interop.torch import modules, ranks
from canter.interop.torch.native import LAYER_FOR, Context, UnsupportedError
from canter.interop.torch.ranks import Rank
from canter.layers.base import Layer
from canter.layers.containers import Chain, Concat, Residual
from canter.layers.spatial import Conv, Pool
from canter.network import Network
from canter.parameter import Parameter

Step = tuple[str, nn.Module]
"""A module with its place, as the keys of a state dict spell it."""

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)
_PRELUDES: dict[type[nn.Module], tuple[type[nn.Module], ...]] = {
    nn.ConstantPad1d: _CONVOLUTIONS,
    nn.ConstantPad2d: _CONVOLUTIONS,
    modules.KeepSizePad: _CONVOLUTIONS,
    modules.Indices: (nn.Embedding,),
}
"""Modules that become part of the layer after them, and the kinds that this may be."""
_KINDS = {
    *LAYER_FOR,
    *_PRELUDES,
    nn.Sequential,
    modules.Residual,
    modules.Concat,
    modules.CanterLayer,
}
_HARMLESS = {"__init__", "__repr__", "extra_repr", "reset_parameters"}
"""What a subclass may override and still compute the same."""


def from_torch(module: nn.Module, **options: Any) -> Network:
    """The network that computes the same, with copies of the weights. Options go to `Network`."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Sequential, but got a {type(module).__name__}.")
    with _naming(("", module)):
        steps = _children("", module) if _kind(module) is nn.Sequential else [("", module)]
    steps, layout = _inside_edges(steps, options.pop("layout", None))
    double = any(
        tensor.dtype == torch.float64 for tensor in (*module.parameters(), *module.buffers())
    )
    options.setdefault("dtype", np.float64 if double else np.float32)
    network = Network(*_Import(layout == "WHCB").in_turn(steps, None), layout=layout, **options)
    if len(network):
        try:
            merges_batch(network)
        except ValueError:
            raise ValueError(
                "Cannot import Flatten(start_dim=0) unless it is the last module of the outer "
                "Sequential. Use nn.Flatten(), which keeps the batch axis."
            ) from None
    return network


def _inside_edges(steps: list[Step], asked: Any) -> tuple[list[Step], Any]:
    """Without the modules that `to_torch` puts at the ends for a layout; and the layout."""
    if len(steps) < 2 or not isinstance(first := steps[0][1], modules.FromLayout):
        return steps, "BCHW" if asked is None else asked
    last = steps[-1][1]
    if isinstance(last, modules.ToLayout) and last.layout == first.layout:
        return steps[1:-1], first.layout if asked is None else asked
    if isinstance(last, nn.Flatten) and last.start_dim == 0:
        return steps[1:], first.layout if asked is None else asked
    return steps, "BCHW"  # half a pair, which is refused by name


def _children(place: str, module: nn.Module) -> list[Step]:
    # `named_children` would skip the second use of a module.
    prefix = f"{place}." if place else ""
    return [(prefix + name, child) for name, child in module._modules.items() if child is not None]


@contextmanager
def _naming(step: Step) -> Iterator[None]:
    """Say which module it was, where canter lacks something or a layer refuses a setting."""
    try:
        yield
    except ValueError as error:
        place, module = step
        shown = f"{type(module).__name__}({module.extra_repr()})"
        where = f" at {place}" if place else ""
        raise ValueError(f"Cannot import {shown}{where}: {str(error).rstrip('.')}.") from None


def _kind(module: nn.Module) -> type[nn.Module]:
    """The supported class that `module` is sure to behave as."""
    ancestors = type(module).__mro__
    kind = next((ancestor for ancestor in ancestors if ancestor in _KINDS), None)
    if kind is None:
        raise UnsupportedError(f"canter has no such layer. {_advice(module)}")
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        raise UnsupportedError("it has no weights yet")
    if module._forward_hooks or module._forward_pre_hooks or hasattr(module, "parametrizations"):
        raise UnsupportedError("it has hooks or parametrizations, which may change its result")
    for owner in (module, *ancestors[: ancestors.index(kind)]):
        for name in vars(owner).keys() - _HARMLESS:
            if callable(getattr(kind, name, None)):
                raise UnsupportedError(f"it overrides {name} of {kind.__name__}")
    return kind


def _advice(module: nn.Module) -> str:
    if isinstance(module, nn.LogSoftmax):
        return "At the end, leave it out and train with cross_entropy, which takes logits"
    if module._modules:
        return "Its forward cannot be read: if that runs modules in turn, put them in nn.Sequential"
    return "docs/export.md lists those that it has"


class _Import:
    """One module's layers. What the modules share, the layers share."""

    def __init__(self, reverse: bool) -> None:
        self.reverse = reverse
        self.parameters: dict[torch.Tensor, Parameter] = {}
        self.layers: dict[tuple[nn.Module, nn.Module | None], Layer] = {}

    def in_turn(self, steps: list[Step], rank: Rank) -> list[Layer]:
        layers: list[Layer] = []
        prelude = None
        for step, following in zip(steps, [*(module for _, module in steps[1:]), None]):
            with _naming(step):
                kind = _kind(step[1])
                if kind in _PRELUDES and not isinstance(following, _PRELUDES[kind]):
                    wanted = " or ".join(other.__name__ for other in _PRELUDES[kind])
                    raise UnsupportedError(f"canter has it only right before {wanted}")
            if kind in _PRELUDES:
                prelude = step[1]
                continue
            layers.append(self._layer(kind, step, Context(rank, self.reverse, prelude)))
            rank, prelude = ranks.after(layers[-1], rank), None
        return layers

    def _layer(self, kind: type[nn.Module], step: Step, context: Context) -> Layer:
        module: Any = step[1]
        if kind is nn.Sequential:
            return Chain(*self.in_turn(_children(*step), context.rank))
        if kind in (modules.Concat, modules.Residual):
            parts: list[Any] = [
                self.in_turn([child], context.rank)[0] for child in _children(*step)
            ]
            if kind is modules.Concat:
                return Concat(*parts)
            branch = parts[0].layers if type(parts[0]) is Chain else parts[:1]
            return Residual(*branch, shortcut=parts[1] if parts[1:] else None)
        with _naming(step):
            if kind is modules.CanterLayer:
                layer, tensors = self._private_layer(module), module.state()
            else:
                layer = LAYER_FOR[kind](module, context)
                tensors = {key: getattr(module, key) for key in layer.state()}
            self._give_weights(layer, tensors, self.reverse and kind is nn.Conv2d)
        return self.layers.setdefault((module, context.pad), layer)

    def _private_layer(self, module: modules.CanterLayer) -> Layer:
        has_windows = any(isinstance(inner, Conv | Pool) for _, inner in module.layer.walk())
        if has_windows and module.reversed_axes != self.reverse:
            raise UnsupportedError("its kernel is given in the axis order of another layout")
        return copy.deepcopy(module.layer)

    def _give_weights(self, layer: Layer, tensors: Mapping[str, Any], turned: bool) -> None:
        by_parameter = {parameter: tensors[key] for key, parameter in layer.state().items()}
        owners = dict.fromkeys(owner for _, owner in layer.walk())
        for owner in owners:
            for name, old in list(owner._parameters.items()):
                if by_parameter[old] is not None:
                    setattr(owner, name, self._parameter(by_parameter[old], old, turned))
        learning = {
            self.parameters[tensor]: tensor.requires_grad
            for tensor in tensors.values()
            if isinstance(tensor, nn.Parameter)
        }
        _freeze(layer, learning)

    def _parameter(self, tensor: torch.Tensor, like: Parameter, turned: bool) -> Parameter:
        if tensor not in self.parameters:
            if tensor.is_complex() or tensor.is_meta:
                raise UnsupportedError("its weights are not real numbers")
            values = tensor.detach().cpu().double().numpy()
            values = values.swapaxes(2, 3) if turned and values.ndim == 4 else values
            self.parameters[tensor] = Parameter(like.shape, values.copy(), learned=like.learned)
        return self.parameters[tensor]


def _freeze(layer: Layer, learning: Mapping[Parameter, bool]) -> None:
    """Set `trainable`, which canter has for each layer and PyTorch for each parameter."""
    for _, inner in layer.walk():
        flags = [
            learning[parameter] for parameter in inner.state().values() if parameter in learning
        ]
        if flags:
            inner.trainable = any(flags)
    trained = set(layer.state(trainable=True).values())
    if any(wanted != (parameter in trained) for parameter, wanted in learning.items()):
        raise UnsupportedError("canter freezes whole layers, but requires_grad differs within it")
