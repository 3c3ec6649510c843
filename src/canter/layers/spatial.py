"""Convolution and pooling, of samples `(channels, width)` or `(channels, height, width)`."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

import numpy as np

from canter import checks
from canter.functions.activators import Activation, identity
from canter.graph import ops
from canter.graph.tensor import ShapeError, Tensor
from canter.graph.trace import active
from canter.graph.window import Window
from canter.layers import limits
from canter.layers.base import Layer
from canter.layers.dense import Affine
from canter.layers.fields import initializer
from canter.memory import Shape
from canter.parameter import Initial

KeepSize = "same"
"""The padding that gives ceil(size / stride) outputs, with the odd zero at the end."""

Sizes = int | Sequence[int]
PaddingSpec = int | str | Sequence[int | Sequence[int]]


def _per_axis(value: Any, name: str, axes: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list | np.ndarray):
        return (value,) * axes
    if len(value) != axes:
        raise ValueError(
            f"{name} needs {axes} entries, one for each axis of the kernel, but is {value}."
        )
    return tuple(value)


def _sizes(value: Any, name: str, axes: int) -> Shape:
    return tuple(checks.whole(size, name) for size in _per_axis(value, name, axes))


def _kernel(kernel: Any) -> Shape:
    if not isinstance(kernel, tuple | list) or len(kernel) not in (1, 2):
        raise ValueError(
            f"kernel must be a tuple of one or two sizes, like (3,) or (3, 3), but is {kernel!r}."
        )
    return _sizes(kernel, "kernel", len(kernel))


def window(
    kernel: Shape,
    stride: Any,
    dilation: Any,
    padding: Any,
    sizes: Shape = (),
    reverse: bool = False,
) -> Window:
    """The window for inputs of `sizes`. With `reverse`, the settings name the last axis first."""
    axes, order = len(kernel), slice(None, None, -1 if reverse else 1)
    geometry = (
        kernel[order],
        _sizes(stride, "stride", axes)[order],
        _sizes(dilation, "dilation", axes)[order],
    )
    if isinstance(padding, str):
        if padding != KeepSize:
            raise ValueError(
                f'padding must be a number, a tuple, or KeepSize ("same"), but is {padding!r}.'
            )
        return Window.keeping_size(*geometry, sizes)
    pairs = (
        _per_axis(pair, "A (before, after) pair", 2) for pair in _per_axis(padding, "padding", axes)
    )
    checked = tuple(
        (checks.whole(a, "padding", 0), checks.whole(z, "padding", 0)) for a, z in pairs
    )
    return Window(*geometry, checked[order])


def _frozen(setting: Any) -> Any:
    """With tuples for lists, which could be changed behind the compiled code's back."""
    if isinstance(setting, tuple | list | np.ndarray):
        return tuple(map(_frozen, setting))
    return setting.item() if isinstance(setting, np.generic) else setting


def _check_extent(geometry: Window) -> None:
    padded = geometry.padded(geometry.spans) or geometry.spans
    limits.check_setting(math.prod(padded), "The area of the kernel with its dilation and padding")
    limits.check_setting(max(geometry.stride), "The stride")


def _check_axes(shape: Shape, axes: int, channels: int | None = None) -> None:
    wanted = ", ".join([str(channels or "channels"), *["height", "width"][-axes:]])
    if len(shape) == axes + 1 and channels in (None, shape[0]):
        return
    hint = ""
    if len(shape) <= axes:
        hint = ". The data seems to lack its batch axis (x[None] adds it) or its channel axis"
    elif len(shape) == axes + 1 and shape[-1] == channels:
        hint = '. The data looks channels-last: for that, give the network layout="BHWC"'
    raise ShapeError(f"expected samples of shape ({wanted}), but got {shape}{hint}")


class Conv(Affine):
    """Cross-correlation, with a weight of shape `(outputs, inputs / groups, *kernel)`."""

    kernel: Shape
    inputs: int | None
    outputs: int
    activation: Activation = identity
    _: KW_ONLY
    stride: Sizes = 1
    padding: PaddingSpec = 0
    dilation: Sizes = 1
    groups: int = 1
    set_w: Initial = initializer("Xavier")
    set_b: Initial | None = initializer(np.zeros)

    def check(self) -> None:
        self.kernel, self.groups = _kernel(self.kernel), checks.whole(self.groups, "groups")
        super().check()
        settings = _frozen((self.stride, self.dilation, self.padding))
        self.stride, self.dilation, self.padding = settings
        _check_extent(window(self.kernel, *settings))
        if self.outputs % self.groups or (self.inputs or 0) % self.groups:
            raise ValueError(
                f"groups={self.groups} must divide both {self.inputs} inputs and "
                f"{self.outputs} outputs."
            )

    def build(self) -> None:
        assert self.inputs
        self._declare(self.inputs // self.groups, *self.kernel)

    def input_size(self, shape: Shape) -> int:
        _check_axes(shape, len(self.kernel))
        return shape[0]

    def forward(self, x: Tensor) -> Any:
        _check_axes(x.shape, len(self.kernel), self.inputs)
        reverse, weight = active().reversed_axes, self.weight
        if reverse and len(self.kernel) == 2:
            weight = weight.transpose(0, 1, 3, 2)
        settings = (self.kernel, self.stride, self.dilation, self.padding)
        geometry = window(*settings, x.shape[1:], reverse)
        return self._finish(ops.convolve(x, weight, geometry, self.groups))


class Pool(Layer):
    """What the two kinds of pooling share."""

    kind: ClassVar[Literal["max", "mean"]]

    kernel: Shape
    _: KW_ONLY
    stride: Sizes | None = None
    """The kernel, by default."""
    padding: PaddingSpec = 0

    def _window(self, sizes: Shape = (), reverse: bool = False) -> Window:
        stride = self.kernel if self.stride is None else self.stride
        return window(self.kernel, stride, 1, self.padding, sizes, reverse)

    def check(self) -> None:
        self.kernel = _kernel(self.kernel)
        self.stride, self.padding = _frozen((self.stride, self.padding))
        _check_extent(self._window())

    def forward(self, x: Tensor) -> Tensor:
        _check_axes(x.shape, len(self.kernel))
        return ops.pool(x, self._window(x.shape[1:], active().reversed_axes), self.kind)


class MaxPool(Pool):
    """The maximum of each window. The first of equal maxima gets the gradient."""

    kind = "max"


class MeanPool(Pool):
    """The mean of each window, not counting padding."""

    kind = "mean"


class GlobalMeanPool(Layer):
    """The mean of each channel: `(channels, *sizes)` gives `(channels,)`."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            raise ShapeError(f"expected samples of shape (channels, …), but got {x.shape}")
        return x.mean(range(1, x.ndim))
