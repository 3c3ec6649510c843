"""The activations that are more than a formula of one number: random, learned, or of a vector."""

from typing import Any

import numpy as np

from canter import checks
from canter.arrays import as_array
from canter.formula.tracing import Formula, TraceError
from canter.functions.activator import Activation, Activator, activator, float_type
from canter.graph import ops
from canter.graph.tensor import Tensor
from canter.graph.trace import active
from canter.parameter import Parameter


def _leak(x: Any, alpha: Any = 0.0) -> Any:
    return np.where(x <= 0, alpha * x, x)


_leaky = activator(_leak)


class _Leaky(Activator):
    """A leaky relu whose slope is not fixed. Being a dataclass, it is copied and saved as layers are."""

    @property
    def key(self) -> Any:
        return self

    def is_positive(self) -> bool:
        return False

    def _slopes_for(self, x: Any, training: bool) -> Any:
        raise NotImplementedError

    def __call__(self, x: Any = None, *, training: bool = False, layout: Any = None) -> Any:  # type: ignore[override]
        return self.f(x, training=training)

    def f(self, x: Any, *, training: bool = False) -> Any:  # type: ignore[override]
        if isinstance(x, Tensor):
            return self.apply(x)
        if isinstance(x, Formula):
            raise TraceError(f"{self.name} cannot be part of a formula. Use it as a layer.")
        return self.grad(x, training=training) * as_array(x).astype(
            float_type(as_array(x)), copy=False
        )

    def grad(self, x: Any, *, training: bool = False) -> Any:  # type: ignore[override]
        passing = _leaky.grad(x)
        return passing + (1 - passing) * np.asarray(self._slopes_for(x, training), passing.dtype)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.fields().values()))})"


class RReLU(_Leaky):
    """x if x > 0, else αx, with α uniform in [lower, upper] in training. Xu et al. (2015)."""

    name = "rrelu"

    lower: float = 1 / 8
    upper: float = 1 / 3

    def check(self) -> None:
        self.lower = checks.number(self.lower, "lower")
        self.upper = checks.number(self.upper, "upper", self.lower)

    def _slopes_for(self, x: Any, training: bool) -> Any:
        if training:
            return np.random.default_rng().uniform(self.lower, self.upper, np.shape(x))
        return (self.lower + self.upper) / 2

    def activate(self, x: Tensor) -> Any:
        share = ops.noise(x.shape) if active().random else 0.5
        return _leak(x, self.lower + (self.upper - self.lower) * share)


class PReLU(_Leaky):
    """x if x > 0, else αx, with α learned: it is the parameter `weight`. He et al. (2015)."""

    name = "prelu"

    alpha: float = 0.25

    def check(self) -> None:
        self.alpha = checks.number(self.alpha, "alpha")

    def build(self) -> None:
        self.weight: Any = Parameter((1,), self.alpha)

    def _slopes_for(self, x: Any, training: bool) -> Any:
        # Until it is trained or assigned, the slope keeps all the digits that it was given with.
        return (
            self.alpha if self.weight[0] == self.weight.dtype.type(self.alpha) else self.weight[0]
        )

    def activate(self, x: Tensor) -> Any:
        return _leak(x, self.weight.reshape())


class Softmax(Activation):
    """eˣ / Σ eˣ over the features or channels of each sample."""

    name = "softmax"

    def __call__(self, x: Any, *, layout: Any = "BCHW", training: bool | None = None) -> Any:
        if isinstance(x, Tensor):
            return self.apply(x)
        array = as_array(x)
        return self._network(layout, float_type(array))(array)

    f = __call__

    def activate(self, x: Tensor) -> Any:
        return ops.softmax(x.reshape(*x.shape or (1,))).reshape(*x.shape)

    def __repr__(self) -> str:
        return self.name
