"""Networks as plain data, from which every contender builds its own model."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from math import prod

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Dense:
    inputs: int
    outputs: int
    activation: str = "identity"


@dataclass(frozen=True)
class Conv:
    kernel: Shape
    inputs: int
    outputs: int
    activation: str = "identity"
    keep_size: bool = False

    @property
    def padding(self) -> Shape:
        """Zeros on each side. Kernels are odd, so that every peer pads alike."""
        return tuple(size // 2 * self.keep_size for size in self.kernel)


@dataclass(frozen=True)
class MaxPool:
    kernel: Shape


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class BatchNorm:
    features: int
    activation: str = "identity"


@dataclass(frozen=True)
class LayerNorm:
    features: int


@dataclass(frozen=True)
class Embedding:
    count: int
    size: int


@dataclass(frozen=True)
class Residual:
    layers: tuple[Layer, ...]


Layer = Dense | Conv | MaxPool | Flatten | BatchNorm | LayerNorm | Embedding | Residual
Layers = tuple[Layer, ...]


def dense_stack(*widths: int, activation: str = "relu") -> Layers:
    """Dense layers from widths[0] to widths[-1]. The last gives logits."""
    hidden = (Dense(inputs, outputs, activation) for inputs, outputs in pairwise(widths[:-1]))
    return (*hidden, Dense(*widths[-2:]))


def with_head(sample: Shape, body: Layers, *widths: int) -> Layers:
    """`body`, flattened, and then dense layers of the given widths."""
    return (*body, Flatten(), *dense_stack(prod(shape_after(body, sample)), *widths))


def shape_after(layers: Layers, shape: Shape) -> Shape:
    """The shape of one sample when it has passed through `layers`."""
    for layer in layers:
        match layer:
            case Dense():
                shape = (layer.outputs,)
            case Conv():
                axes = zip(shape[1:], layer.kernel, layer.padding, strict=True)
                shape = (layer.outputs, *(size + 2 * pad - span + 1 for size, span, pad in axes))
            case MaxPool():
                axes = zip(shape[1:], layer.kernel, strict=True)
                shape = (shape[0], *(size // span for size, span in axes))
            case Flatten():
                shape = (prod(shape),)
            case Embedding():
                shape = (*shape, layer.size)
    return shape


def forward_flops(layers: Layers, shape: Shape) -> int:
    """The arithmetic in one sample's products and convolutions, done directly."""
    total = 0
    for layer in layers:
        shape = shape_after((layer,), shape)
        match layer:
            case Dense():
                total += 2 * layer.inputs * layer.outputs
            case Conv():
                total += 2 * layer.inputs * prod(layer.kernel) * prod(shape)
            case Residual():
                total += forward_flops(layer.layers, shape)
    return total


def planar(sizes: Shape, fill: int = 1) -> Shape:
    """Height and width. The peers get signals as images of height one, their best-tuned path."""
    return (fill, *sizes)[-2:]
