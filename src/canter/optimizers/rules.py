"""The built-in optimizers. The first four have HorseML's defaults, and the last two PyTorch's."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from canter.optimizers.base import Optimizer, Rate


class Descent(Optimizer):
    """Plain gradient descent."""

    lr: Rate = 0.1

    def update(self, weight: Any, gradient: Any) -> Any:
        return weight - self.lr * gradient


class Momentum(Optimizer):
    """v ← αv − lr·g; w ← w + v. `velocity` is a starting v, keyed like `parameters()`."""

    lr: Rate = 0.01
    alpha: float = 0.9
    velocity: Mapping[str, ArrayLike] | None = field(
        default=None, repr=False, metadata={"initializer": True}
    )
    _: KW_ONLY
    nesterov: bool = False

    def update(self, weight: Any, gradient: Any, velocity: Any) -> Any:
        velocity = self.alpha * velocity - self.lr * gradient
        change = self.alpha * velocity - self.lr * gradient if self.nesterov else velocity
        return weight + change, velocity

    def initial_state(self, name: str, key: str) -> Any:
        if self.velocity is not None and not isinstance(self.velocity, Mapping):
            raise TypeError("velocity must be a dict of arrays, keyed like net.parameters().")
        return (self.velocity or {}).get(key, 0.0)


class AdaGrad(Optimizer):
    """Steps shrink with the root of all squared gradients so far. Duchi, Hazan and Singer (2011)."""

    lr: Rate = 0.01
    eps: float = 1e-8

    def update(self, weight: Any, gradient: Any, squares: Any) -> Any:
        squares = squares + gradient * gradient
        return weight - self.lr * gradient / (np.sqrt(squares) + self.eps), squares


class Adam(Optimizer):
    """Kingma and Ba (2014)."""

    lr: Rate = 0.01
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-8

    def update(self, weight: Any, gradient: Any, mean: Any, square: Any) -> Any:
        first, second = self.betas
        mean = first * mean + (1 - first) * gradient
        square = second * square + (1 - second) * gradient * gradient
        # Both corrections are the same for all weights, and so cost nothing here.
        root = np.sqrt(1 - second**self.steps)
        rate = self.lr * root / (1 - first**self.steps)
        return weight - rate * (mean / (np.sqrt(square) + self.eps * root)), mean, square


class RMSProp(Optimizer):
    """Steps shrink with the root of a running mean of squared gradients. Tieleman and Hinton (2012)."""

    lr: Rate = 0.01
    alpha: float = 0.99
    eps: float = 1e-8

    def update(self, weight: Any, gradient: Any, square: Any) -> Any:
        square = self.alpha * square + (1 - self.alpha) * gradient * gradient
        return weight - self.lr * gradient / (np.sqrt(square) + self.eps), square


class AdamW(Adam):
    """Adam, with the weight decay kept out of its moments. Loshchilov and Hutter (2017)."""

    decays_itself = True

    lr: Rate = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    _: KW_ONLY
    weight_decay: float = 0.01

    def update(self, weight: Any, gradient: Any, mean: Any, square: Any) -> Any:
        return super().update(weight * (1 - self.lr * self.weight_decay), gradient, mean, square)
