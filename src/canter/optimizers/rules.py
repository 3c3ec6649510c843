"""The built-in optimizers. The first four have HorseML's defaults, and the last two PyTorch's."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from canter import checks
from canter.arrays import as_array
from canter.optimizers.base import OPTIMIZERS, Check, Optimizer, Rate
from canter.parameter import Parameter


def _check_betas(betas: Any, name: str) -> tuple[float, ...]:
    if np.shape(betas) != (2,):
        raise ValueError(f"{name} must be two numbers, but is {betas!r}.")
    return tuple(checks.number(beta, f"Each of {name}", 0, 1, "[)") for beta in betas)


def _check_velocity(velocity: Any, name: str) -> dict[str, Any] | None:
    if velocity is None:
        return None
    if not isinstance(velocity, Mapping):
        raise TypeError(f"{name} must be a dict of arrays, keyed like net.parameters().")
    arrays = {key: as_array(v, f"{name}[{key!r}]").copy() for key, v in velocity.items()}
    for key, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{name}[{key!r}] holds NaN or infinity.")
    return arrays


class _BuiltIn(Optimizer):
    _checks: ClassVar[dict[str, Check]] = Optimizer._checks | {
        "alpha": partial(checks.number, low=0, high=1),
        "betas": _check_betas,
        "eps": partial(checks.number, low=0),
        "nesterov": checks.flag,
        "velocity": _check_velocity,
    }

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__ == __name__:
            OPTIMIZERS[cls.__name__] = cls

    def _add_setting(self, name: str) -> None:
        if type(self) in OPTIMIZERS.values():  # a misspelt setting would silently do nothing
            raise AttributeError(f"{self.name} has no {name!r}. Its settings: {self._names}.")
        super()._add_setting(name)


class Descent(_BuiltIn):
    """Plain gradient descent."""

    lr: Rate = 0.1

    def update(self, weight: Any, gradient: Any) -> Any:
        return weight - self.lr * gradient


class Momentum(_BuiltIn):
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
        return (self.velocity or {}).get(key, 0.0)

    def begin(self, parameters: dict[str, Parameter], state: Sequence[str]) -> None:
        given, new = (
            set(self.velocity or ()),
            {k for k, p in parameters.items() if p not in self.memory},
        )
        # A key that is left over may be a frozen layer's, unless another is missing.
        if (strange := given - parameters.keys()) and new - given:
            raise ValueError(
                f"velocity has the keys {sorted(strange)}, but lacks {sorted(new - given)}. "
                "Key it like net.parameters()."
            )
        super().begin(parameters, state)


class AdaGrad(_BuiltIn):
    """Steps shrink with the root of all squared gradients so far. Duchi et al. (2011)."""

    lr: Rate = 0.01
    eps: float = 1e-8

    def update(self, weight: Any, gradient: Any, squares: Any) -> Any:
        squares = squares + gradient * gradient
        return weight - self.lr * gradient / (np.sqrt(squares) + self.eps), squares


class Adam(_BuiltIn):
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


class RMSProp(_BuiltIn):
    """Steps shrink with the gradients' running root mean square. Tieleman and Hinton (2012)."""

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
        lr: Any = self.lr  # here, even a schedule is a number
        return super().update(weight * (1 - lr * self.weight_decay), gradient, mean, square)
