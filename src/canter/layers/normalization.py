"""Layers that centre and scale."""

import math
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from canter import checks
from canter.arrays import as_array
from canter.functions.activators import Activation, as_activator, identity
from canter.graph import ops
from canter.graph.tensor import ShapeError, Tensor
from canter.graph.trace import active
from canter.layers.base import Layer
from canter.memory import Array, Shape
from canter.parameter import Parameter


def _wrong_features(features: int | None, shape: Shape) -> ShapeError:
    return ShapeError(
        f"expected {features} features or channels first, but got samples of shape {shape}"
    )


class BatchNorm(Layer):
    """Normalizes each feature or channel over the batch, as PyTorch does.

    The running statistics are used outside training, when frozen, and on a batch of one value.
    """

    features: int | None
    activation: Activation = identity
    _: KW_ONLY
    momentum: float = 0.1
    eps: float = 1e-5

    def check(self) -> None:
        self.features = None if self.features is None else checks.whole(self.features, "features")
        self.activation = as_activator(self.activation)
        self.momentum = checks.number(self.momentum, "momentum", 0, 1)
        self.eps = checks.number(self.eps, "eps", 0)

    def build(self) -> None:
        assert self.features
        shape = (self.features,)
        self.weight: Any = Parameter(shape, 1.0)
        self.bias: Any = Parameter(shape, np.zeros)
        self.running_mean: Any = Parameter(shape, 0.0, learned=False)
        self.running_var: Any = Parameter(shape, 1.0, learned=False)

    def forward(self, x: Tensor) -> Any:
        if self.input_size(x.shape) != self.features:
            raise _wrong_features(self.features, x.shape)
        x = x.reshape(*x.shape or (1,)).stored()
        spread = (-1, *[1] * (x.ndim - 1))
        mean, variance = self.running_mean, self.running_var
        if active().batch_statistics:
            mean, variance = self._measure(x, spread)
        scale = (self.weight / np.sqrt(variance + self.eps)).reshape(*spread).stored()
        shifted = (x - mean.reshape(*spread)) * scale + self.bias.reshape(*spread)
        return as_activator(self.activation)(shifted)

    def _measure(self, x: Tensor, spread: Shape) -> tuple[Any, Any]:
        axes, count = range(1, x.ndim), ops.row_count() * math.prod(x.shape[1:])
        mean = (ops.batch_sum(x, axes) / count).stored()
        # The deviations sum to zero, so no gradient reaches the mean through the variance.
        squares = ops.batch_sum((x - ops.detach(mean).reshape(*spread)) ** 2, axes)
        for name, seen in (("running_mean", mean), ("running_var", squares / (count - 1))):
            state, assignments = self._parameters[name].stored(), active().assignments
            old = Tensor.of(assignments.get(state, state))
            new: Any = np.where(count > 1, old + self.momentum * (seen - old), old)
            assignments[state] = new.node()
        chosen: Any = np.where(count > 1, mean, self.running_mean)
        return chosen.stored(), np.where(count > 1, squares / count, self.running_var)


class LayerNorm(Layer):
    """Normalizes each sample over its last axis, or as many as `features` has, as PyTorch does."""

    features: int | Shape | None
    _: KW_ONLY
    eps: float = 1e-5

    def check(self) -> None:
        self.eps = checks.number(self.eps, "eps", 0)
        if isinstance(self.features, tuple | list) and self.features:
            self.features = tuple(checks.whole(size, "features") for size in self.features)
        elif self.features is not None:
            self.features = checks.whole(self.features, "features")

    def input_size(self, shape: Shape) -> int:
        return super().input_size(shape[-1:])

    def build(self) -> None:
        shape = self.features if isinstance(self.features, tuple) else (self.features or 0,)
        self.weight: Any = Parameter(shape, 1.0)
        self.bias: Any = Parameter(shape, np.zeros)

    def forward(self, x: Tensor) -> Any:
        x, shape = x.reshape(*x.shape or (1,)).stored(), self.weight.shape
        if x.shape[-len(shape) :] != shape:
            raise ShapeError(f"expected samples whose shape ends in {shape}, but got {x.shape}")
        axes = range(-len(shape), 0)
        mean = x.mean(axes, keepdims=True).stored()
        variance = ((x - ops.detach(mean)) ** 2).mean(axes, keepdims=True)
        normal = (x - mean) * (1 / np.sqrt(variance + self.eps)).stored()
        return normal.stored() * self.weight + self.bias


class Standardize(Layer):
    """`(x - mean) / std` for each feature or channel. The first `fit` fills in what is None.

    As a first layer it works in float64 on the caller's own values, before they are rounded.
    """

    mean: ArrayLike | None = None
    std: ArrayLike | None = None

    def check(self) -> None:
        self.mean, self.std = _statistic(self.mean, "mean"), _statistic(self.std, "std")
        if self.std is not None and not (self.std > 0).all():
            raise ValueError(
                f"std must be above 0, but holds {self.std.min()}. Give 1 for a constant feature."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{key: _statistic(state[key], key) for key in ("mean", "std")})

    def forward(self, x: Tensor) -> Tensor:
        if self.mean is None or self.std is None:
            unfitted = active().unfitted
            if unfitted is None:
                raise ShapeError(
                    "its statistics are not known yet. Give mean and std, or call fit first"
                )
            unfitted.append((self, x.node()))
            return x
        mean, std, features = np.asarray(self.mean), np.asarray(self.std), self.input_size(x.shape)
        if not {mean.size, std.size} <= {1, features}:
            raise _wrong_features(max(mean.size, std.size), x.shape)
        spread = (-1, *[1] * (x.ndim - 1))[: x.ndim]
        return ops.rescale(x, mean.reshape(spread), 1 / std.reshape(spread))

    def takes_single(self, paired: bool) -> bool | None:
        known = (values for values in (self.mean, self.std) if values is not None)
        return any(np.size(values) > 1 for values in known) or None

    def __repr__(self) -> str:
        """Statistics for each feature would be too long to show."""
        known = (item for item in self.fields().items() if item[1] is not None)
        shown = (f"{name}={value:g}" for name, value in known if not np.ndim(value))
        return f"Standardize({', '.join(shown)})"


def _statistic(given: Any, name: str) -> Array | None:
    """A read-only copy: its values become part of the compiled code."""
    if given is None:
        return None
    values = as_array(given, name).astype(np.float64)
    if values.ndim > 1 or not values.size or not np.isfinite(values).all():
        raise ValueError(f"{name} must be one finite number, or one for each feature or channel.")
    values.flags.writeable = False
    return values
