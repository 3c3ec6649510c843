"""The layer, still without its weights, for each module of `torch.nn` that canter can express."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from canter.functions.activators import softmax
from canter.functions.special import PReLU, RReLU
from canter.interop.torch import activations, modules
from canter.interop.torch.ranks import Rank
from canter.layers.base import Layer
from canter.layers.containers import Chain
from canter.layers.dense import Dense, Embedding
from canter.layers.normalization import BatchNorm, LayerNorm
from canter.layers.shapes import Dropout, Flatten, Reshape
from canter.layers.spatial import Conv, GlobalMeanPool, KeepSize, MaxPool, MeanPool


class UnsupportedError(ValueError):
    """A module has an option or a place that canter cannot express."""


class Context(NamedTuple):
    rank: Rank
    """Of the module's input."""
    reverse: bool
    """The layout names the last axis first."""
    pad: Any = None
    """The padding module right before a convolution."""

    def ordered(self, values: Any, axes: int) -> tuple[Any, ...]:
        """A setting with one entry for each axis, in the layout's order."""
        entries = tuple(values) if isinstance(values, tuple | list) else (values,)
        return (entries * axes if len(entries) == 1 else entries)[:: -1 if self.reverse else 1]


def _only(module: nn.Module, **supported: Any) -> None:
    for name, value in supported.items():
        if getattr(module, name) != value:
            raise UnsupportedError(f"canter has no {name}={getattr(module, name)!r}")


def _takes(rank: int, context: Context) -> None:
    if context.rank and context.rank != rank:
        raise UnsupportedError(
            f"canter applies it to tensors of {rank + 1} axes, but these have {context.rank + 1}"
        )


def _bias(module: Any) -> Any:
    return None if module.bias is None else np.zeros


def _linear(m: nn.Linear, context: Context) -> Layer:
    _takes(1, context)
    return Dense(m.in_features, m.out_features, set_b=_bias(m))


def _convolution(axes: int, m: Any, context: Context) -> Layer:
    _takes(1 + axes, context)
    if m.padding not in ("valid", (0,) * axes):
        _only(m, padding_mode="zeros")
    kernel, stride, dilation = (
        context.ordered(setting, axes) for setting in (m.kernel_size, m.stride, m.dilation)
    )
    padding = _padding(m, axes, context.pad)
    return Conv(
        kernel,
        m.in_channels,
        m.out_channels,
        stride=stride,
        padding=padding if isinstance(padding, str) else context.ordered(padding, axes),
        dilation=dilation,
        groups=m.groups,
        set_b=_bias(m),
    )


def _padding(m: Any, axes: int, pad: Any) -> Any:
    own = (0,) * axes if m.padding == "valid" else m.padding
    if pad is None:
        return KeepSize if own == "same" else own
    if isinstance(pad, modules.KeepSizePad):
        if own == (0,) * axes and pad.geometry == (m.kernel_size, m.stride, m.dilation):
            return KeepSize
    elif own != "same" and len(pad.padding) == 2 * axes and min(pad.padding) >= 0 == pad.value:
        pairs = np.reshape(pad.padding, (axes, 2))[::-1] + np.reshape(own, (axes, 1))
        return [tuple(pair) for pair in pairs.tolist()]
    raise UnsupportedError(f"canter cannot join {pad} to its padding")


def _pool(kind: type[MaxPool | MeanPool], axes: int, m: Any, context: Context) -> Layer:
    _takes(1 + axes, context)
    kernel, stride, padding = (
        context.ordered(setting, axes)
        for setting in (m.kernel_size, m.stride or m.kernel_size, m.padding)
    )
    if kind is MaxPool:
        _only(m, return_indices=False)
        if set(context.ordered(m.dilation, axes)) != {1}:
            _only(m, dilation=1)
    else:
        _only(m, **{"divisor_override": None} if axes == 2 else {})
        if any(padding):
            _only(m, count_include_pad=False)
    if not m.ceil_mode:
        return kind(kernel, stride=stride, padding=padding)
    # Rounding up is more padding at the end, as long as no window can fall wholly inside that.
    if any(p + s > k for k, s, p in zip(kernel, stride, padding)):
        _only(m, ceil_mode=False)
    return kind(
        kernel, stride=stride, padding=tuple((p, p + s - 1) for s, p in zip(stride, padding))
    )


def _global_mean(axes: int, m: Any, context: Context) -> Layer:
    _takes(1 + axes, context)
    if set(context.ordered(m.output_size, axes)) != {1}:
        _only(m, output_size=1)
    return Chain(GlobalMeanPool(), Reshape(-1, *[1] * axes))


def _batch_norm(m: Any, context: Context) -> Layer:
    _only(m, affine=True, track_running_stats=True)
    if m.momentum is None or m.bias is None:
        raise UnsupportedError(
            f"canter has no {'bias=False' if m.bias is None else 'momentum=None'}"
        )
    return BatchNorm(m.num_features, momentum=m.momentum, eps=m.eps)


def _layer_norm(m: Any, context: Context) -> Layer:
    if m.elementwise_affine and m.bias is None:
        raise UnsupportedError("canter has no bias=False")
    shape = tuple(m.normalized_shape)
    layer = LayerNorm(shape if len(shape) > 1 else shape[0], eps=m.eps)
    layer.trainable = m.elementwise_affine  # frozen ones and zeros are as good as none
    return layer


def _embedding(m: nn.Embedding, context: Context) -> Layer:
    _only(m, padding_idx=None, max_norm=None, scale_grad_by_freq=False)
    return Embedding(m.num_embeddings, m.embedding_dim)


def _prelu(m: nn.PReLU, context: Context) -> Layer:
    _only(m, num_parameters=1)
    return PReLU(m.init)


def _is_first_axis(dim: int, context: Context) -> bool:
    return dim == 1 or (bool(context.rank) and -dim == context.rank)


def _softmax(m: Any, context: Context) -> Layer:
    if not (context.rank in (1, 3) if m.dim is None else _is_first_axis(m.dim, context)):
        _only(m, dim=1)
    return softmax


def _flatten(m: nn.Flatten, context: Context) -> Layer:
    if not context.rank or m.end_dim != context.rank:
        _only(m, end_dim=-1)
    if m.start_dim != 0 and not _is_first_axis(m.start_dim, context):
        _only(m, start_dim=1)
    return Flatten(keep_batch=m.start_dim != 0)


def _unflatten(m: Any, context: Context) -> Layer:
    _takes(1, context)
    if not _is_first_axis(m.dim, context):
        _only(m, dim=1)
    if -1 in m.unflattened_size and not context.rank:
        raise UnsupportedError("a size of -1 needs flat samples. Put nn.Flatten() before it")
    # PyTorch keeps any further axes, which the modules after this one do not reckon with.
    return Reshape(*m.unflattened_size, flat=not context.rank)


def _activation(kind: type[nn.Module], m: nn.Module, context: Context) -> Layer:
    layer: Layer = activations.from_module(kind, m)
    return layer


LAYER_FOR: dict[type[nn.Module], Callable[[Any, Context], Layer]] = {
    nn.Linear: _linear,
    nn.Conv1d: partial(_convolution, 1),
    nn.Conv2d: partial(_convolution, 2),
    nn.MaxPool1d: partial(_pool, MaxPool, 1),
    nn.MaxPool2d: partial(_pool, MaxPool, 2),
    nn.AvgPool1d: partial(_pool, MeanPool, 1),
    nn.AvgPool2d: partial(_pool, MeanPool, 2),
    nn.AdaptiveAvgPool1d: partial(_global_mean, 1),
    nn.AdaptiveAvgPool2d: partial(_global_mean, 2),
    nn.BatchNorm1d: _batch_norm,
    nn.BatchNorm2d: _batch_norm,
    nn.BatchNorm3d: _batch_norm,
    nn.LayerNorm: _layer_norm,
    nn.Embedding: _embedding,
    nn.Dropout: lambda m, context: Dropout(m.p),
    nn.Flatten: _flatten,
    nn.Unflatten: _unflatten,
    nn.Softmax: _softmax,
    nn.PReLU: _prelu,
    nn.RReLU: lambda m, context: RReLU(m.lower, m.upper),
    **{kind: partial(_activation, kind) for kind in activations.KINDS},
}
