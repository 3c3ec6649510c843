"""Fully connected layers and embeddings."""

import math
from typing import Any

import numpy as np

from canter import checks, initializers
from canter.functions.activators import Activation, as_activator, identity
from canter.graph import ops
from canter.graph.tensor import ShapeError, Tensor
from canter.layers import limits
from canter.layers.base import Layer
from canter.layers.fields import initializer
from canter.memory import Shape
from canter.parameter import Initial, Parameter


class Affine(Layer):
    """What dense layers and convolutions share: a weight, perhaps a bias, then an activator."""

    def check(self) -> None:
        self.inputs: Any = None if self.inputs is None else checks.whole(self.inputs, "inputs")
        self.outputs: int = checks.whole(self.outputs, "outputs")
        self.activation: Any = as_activator(self.activation)
        initializers.check(self.set_w)
        if self.set_b is not None:
            initializers.check(self.set_b)
        if self.inputs is None:
            weights = self.outputs * math.prod(getattr(self, "kernel", ()))
            limits.check_setting(weights, "With inputs=None, the number of weights for each input")

    def _declare(self, *shape: int) -> None:
        self.weight: Any = Parameter((self.outputs, *shape), self.set_w)
        self.bias: Any = None if self.set_b is None else Parameter((self.outputs,), self.set_b)

    def _finish(self, y: Tensor) -> Any:
        if self.bias is not None:
            y = y + self.bias.reshape(-1, *[1] * (y.ndim - 1))
        return self.activation(y)


class Dense(Affine):
    """`activation(weight @ x + bias)`, with a weight of shape `(outputs, inputs)`."""

    inputs: int | None
    outputs: int
    activation: Activation = identity
    set_w: Initial = initializer("Xavier")
    set_b: Initial | None = initializer(np.zeros)

    def build(self) -> None:
        assert self.inputs
        self._declare(self.inputs)

    def input_size(self, shape: Shape) -> int:
        if len(shape) > 1:
            raise ShapeError(
                f"expected flat samples, but got shape {shape}. Put Flatten() before it"
            )
        return super().input_size(shape)

    def forward(self, x: Tensor) -> Any:
        if self.input_size(x.shape) != self.inputs:
            raise ShapeError(
                f"expected samples of shape ({self.inputs},), but got {x.shape or (1,)}"
            )
        return self._finish(ops.product(x.reshape(-1), self.weight))


class Embedding(Layer):
    """A learned vector of `size` numbers for each whole number below `count`.

    Samples of shape `s` give `(*s, size)`. The indices must be the network's input or some of its
    columns, so that they are never rounded.
    """

    count: int
    size: int
    set_w: Initial = initializer("normal")

    def check(self) -> None:
        self.count, self.size = checks.whole(self.count, "count"), checks.whole(self.size, "size")

    def build(self) -> None:
        self.weight: Any = Parameter((self.count, self.size), self.set_w)

    def forward(self, x: Tensor) -> Tensor:
        return ops.lookup(self.weight, x)

    def takes_single(self, paired: bool) -> bool:
        return False
