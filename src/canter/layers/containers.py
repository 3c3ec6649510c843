"""Layers made of other layers."""

from collections.abc import Iterable, Sequence
from typing import Any

from canter.functions.activators import as_activator
from canter.functions.special import PReLU
from canter.graph import ops
from canter.graph.tensor import ShapeError, Tensor
from canter.layers.base import Layer


def as_layer(item: Any) -> Layer:
    """A layer, an activator in any of its forms, or a list of these to run in turn."""
    if isinstance(item, tuple | list):
        return Chain(*item)
    if isinstance(item, type) and issubclass(item, Layer) and item is not PReLU:
        raise TypeError(f"{item.__name__} is a class. Make a layer of it: {item.__name__}(…).")
    if not (isinstance(item, str) or callable(item)):
        raise TypeError(
            f"Expected a layer or an activator, such as Dense(4, 2) or Flatten(), but got {item!r}."
        )
    return as_activator(item)


def in_turn(layers: Iterable[Layer], x: Tensor) -> Tensor:
    for place, layer in enumerate(layers):
        try:
            x = layer.apply(x)
        except ShapeError as error:
            error.name_place(place)
            raise
    return x


class Chain(Layer):
    """Its layers, one after the other."""

    layers: Sequence[Layer]

    def __init__(self, *layers: Any) -> None:
        self.layers = layers
        self.__post_init__()

    def check(self) -> None:
        self.layers = tuple(map(as_layer, self.layers))

    def forward(self, x: Tensor) -> Any:
        return in_turn(self.layers, x)


class Residual(Chain):
    """`layers(x) + x`, or `layers(x) + shortcut(x)`."""

    shortcut: Layer | None = None

    def __init__(self, *layers: Any, shortcut: Any = None) -> None:
        self.layers, self.shortcut = layers, shortcut
        self.__post_init__()

    def check(self) -> None:
        super().check()
        self.shortcut = None if self.shortcut is None else as_layer(self.shortcut)

    def forward(self, x: Tensor) -> Any:
        branch, straight = super().forward(x), x if self.shortcut is None else self.shortcut(x)
        if branch.shape != straight.shape and not branch.size == straight.size == 1:
            raise ShapeError(
                f"its layers give samples of shape {branch.shape}, which cannot be added to "
                f"{straight.shape}. Give a shortcut that changes the shape likewise"
            )
        return branch + straight


class Concat(Chain):
    """Gives its input to each branch, and joins the results along the features or channels."""

    def forward(self, x: Tensor) -> Tensor:
        parts = [branch(x) for branch in self.layers]
        return ops.concat([part.reshape(*part.shape or (1,)) for part in parts])
