"""The activations that are more than a formula of one number: random, learned, or of a vector."""

from typing import Any, ClassVar

import numpy as np

from canter import checks
from canter.arrays import as_array
from canter.formula.tracing import Formula, TraceError
from canter.functions.activator import Activation, Activator, float_type
from canter.functions.traced import Traced
from canter.graph import ops
from canter.graph.tensor import Tensor
from canter.graph.trace import active
from canter.memory import Array
from canter.parameter import Parameter


def _leak(x: Any, alpha: Any = 0.0) -> Any:
    return np.where(x <= 0, alpha * x, x)


_steady = Activator(Traced("leak", ("x",), _leak))


class _Leaky(Activator):
    """A leaky relu whose slope is not fixed. It has fields, and is copied and saved as a layer."""

    __reduce_ex__: ClassVar[Any] = object.__reduce_ex__
    __deepcopy__: ClassVar[Any] = None

    @property
    def key(self) -> Any:
        return self

    def is_positive(self) -> bool:
        return False

    def _slope_for(self, x: Any, training: bool) -> float | Array:
        """A float gets code of its own, so a slope that keeps changing comes as an array."""
        raise NotImplementedError

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        given = arguments or "x" in options
        return self.f(*arguments, **options) if given else self.with_settings(**options)

    def with_settings(self, *values: Any, **settings: Any) -> Activator:
        if not (values or settings):
            return self
        return type(self)(**self.fields() | dict(zip(self.fields(), values)) | settings)

    def f(self, x: Any, *values: Any, training: bool = False, layout: Any = "", **more: Any) -> Any:
        if isinstance(x, Tensor):
            return self.with_settings(*values, **more).apply(x)
        if values or more:
            return self.with_settings(*values, **more).f(x, training=training)
        if isinstance(slope := self._slope_for(_concrete(x, self.name), training), float):
            return _steady.f(x, slope)
        above = _steady.f(x)
        below = np.where(slope == 0, 0, np.minimum(as_array(x), 0))
        return above + (below * slope).astype(above.dtype)

    def grad(self, x: Any, *values: Any, training: bool = False, **more: Any) -> Any:
        if values or more:
            return self.with_settings(*values, **more).grad(x, training=training)
        if isinstance(slope := self._slope_for(_concrete(x, self.name), training), float):
            return _steady.grad(x, slope)
        passing = _steady.grad(x)
        return passing + (1 - passing) * slope.astype(passing.dtype)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{value:g}' for value in self.fields().values())})"


def _concrete(x: Any, name: str) -> Any:
    if isinstance(x, Formula):
        raise TraceError(f"{name} cannot be part of a formula. Use it as a layer.")
    return x


class RReLU(_Leaky):
    """x if x > 0, else αx, with α uniform in [lower, upper] in training. Xu et al. (2015)."""

    name = "rrelu"

    lower: float = 1 / 8
    upper: float = 1 / 3

    def check(self) -> None:
        self.lower = checks.number(self.lower, "lower")
        self.upper = checks.number(self.upper, "upper", self.lower)

    def _slope_for(self, x: Any, training: bool) -> float | Array:
        if training:
            return np.asarray(np.random.default_rng().uniform(self.lower, self.upper, np.shape(x)))
        return (self.lower + self.upper) / 2

    def activate(self, x: Tensor) -> Any:
        if not active().random:
            return _leak(x, (self.lower + self.upper) / 2)
        return _leak(x, self.lower + (self.upper - self.lower) * ops.noise(x.shape))


class PReLU(_Leaky):
    """x if x > 0, else αx, with α learned as the parameter `weight`. He et al. (2015)."""

    name = "prelu"

    alpha: float = 0.25

    def check(self) -> None:
        self.alpha = checks.number(self.alpha, "alpha")

    def build(self) -> None:
        self.weight: Any = Parameter((1,), self.alpha)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "alpha" and self._constructed:
            self.weight = [self.alpha]

    def _slope_for(self, x: Any, training: bool) -> float | Array:
        # Until it is trained or assigned, the slope keeps all the digits that it was given with.
        weight: Array = self.weight.reshape(())
        return self.alpha if weight == weight.dtype.type(self.alpha) else weight

    def activate(self, x: Tensor) -> Any:
        return _leak(x, self.weight.reshape())


class Softmax(Activation):
    """eˣ / Σ eˣ over the features or channels of each sample."""

    name = "softmax"

    def __call__(self, x: Any, *, layout: Any = "BCHW", training: bool | None = None) -> Any:
        if isinstance(x, Tensor):
            return self.apply(x)
        array = as_array(_concrete(x, self.name))
        return self._network(layout, float_type(array))(array)

    f = __call__

    def grad(self, x: Any, *, layout: Any = "BCHW") -> Any:
        """Each output's derivative with respect to its own input: the Jacobian's diagonal."""
        shares = self.f(x, layout=layout)
        return shares * (1 - shares)

    def activate(self, x: Tensor) -> Any:
        return ops.softmax(x.reshape(*x.shape or (1,))).reshape(*x.shape)

    def __repr__(self) -> str:
        return self.name
