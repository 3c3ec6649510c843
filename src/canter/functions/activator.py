"""`Activator`: mistnet2's object of name, f, grad and bias start, which is also a layer."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from canter.arrays import as_array
from canter.formula.derivative import derivative
from canter.formula.expr import Expr, evaluate, leaf
from canter.formula.tracing import Formula, expression, instantiate, variable
from canter.functions.traced import Traced
from canter.graph.tensor import Tensor
from canter.graph.trace import active
from canter.layers.base import Home, Layer
from canter.memory import Array
from canter.runtime.elementwise import Mapper

BiasStart = Callable[[Array, int], Array]
"""From the columns' means and the number of rows."""

_NOTHING: Any = object()
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def float_type(array: Array) -> np.dtype[Any]:
    """float32 stays float32, and everything else gives float64."""
    return _FLOAT32 if (array.dtype.kind, array.itemsize) == ("f", 4) else _FLOAT64


class Activation(Layer):
    """What can end a layer: an activator, or softmax."""

    name = ""
    starts_bias = False
    """Whether the bias starts anywhere but at 0."""

    @property
    def key(self) -> Any:
        """Equal for activations that compute the same."""
        return self.name

    def is_positive(self) -> bool:
        return True

    def bias_start(self, mean: Array, rows: int, low: Array, high: Array) -> Array:
        """The bias for targets with these statistics, one for each column."""
        return np.zeros_like(mean)

    def initialize_activator_biases(self, y: ArrayLike, trials: ArrayLike = 1) -> Array:
        """For each column of `y`, the bias that makes this activator give about its mean."""
        with np.errstate(all="ignore"):
            counts, shape = as_array(trials, "trials"), np.shape(y)
            by_row = counts.ndim == 1 and len(shape) == 2 and len(counts) == shape[0]
            shares = np.atleast_1d(
                as_array(y, "y") / (counts[:, None] if by_row else counts).astype(np.float64)
            )
            if not shares.size:
                raise ValueError("y is empty.")
            columns = shares.reshape(len(shares), -1)
            return self.bias_start(columns.mean(0), len(columns), columns.min(0), columns.max(0))

    def adopt(self, home: Home) -> None:
        if self._parameters:  # the others are shared by every network
            super().adopt(home)

    def activate(self, x: Tensor) -> Any:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        argument = x.stored()
        result = self.activate(argument)
        node = Tensor(expression(result), x.shape, x.batched).node()
        active().activations.setdefault(node, (self, argument.node()))
        return Tensor.of(node)


class Activator(Activation):
    """An elementwise function with its derivative, compiled for arrays and for networks."""

    def __init__(
        self,
        traced: Traced,
        start: BiasStart | None = None,
        bounds: tuple[float, float] = (-np.inf, np.inf),
    ) -> None:
        self._traced, self._start, self._bounds = traced, start, bounds
        vars(self)["starts_bias"] = start is not None
        self._values: dict[Any, Mapper] = {}
        self._slopes: dict[Any, Mapper] = {}
        self._built, self.__doc__ = True, getattr(traced.function, "__doc__", None)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self._traced.name

    @property
    def traced(self) -> Traced:
        return self._traced

    @property
    def key(self) -> Any:
        return self._traced.body

    def is_positive(self) -> bool:
        return bool(np.all(evaluate(self._traced.body, {"x": np.linspace(-8, 8, 65)}) > 0))

    def __call__(self, x: Any = _NOTHING, *values: Any, **settings: Any) -> Any:
        """`relu(x)` evaluates. Without `x`, gives the activator with other settings."""
        if values or settings or x is _NOTHING or isinstance(x, str):
            settings.pop("layout", None)
            if x is _NOTHING or (isinstance(x, str) and self._traced.defaults):
                return self.with_settings(*([] if x is _NOTHING else [x]), *values, **settings)
        return self.f(x, *values, **settings)

    def with_settings(self, *values: Any, **settings: Any) -> "Activator":
        return _with_settings(self, values, tuple(settings.items())) if values or settings else self

    def f(self, x: Any, *values: Any, **settings: Any) -> Any:
        """The value at each element of `x`."""
        if values or settings:
            return self.with_settings(*values, **settings).f(x)
        if (
            type(x) is np.ndarray
            and x.ndim
            and x.flags.c_contiguous
            and (mapper := self._values.get(x.dtype))
        ):
            return mapper(x)
        if isinstance(x, Formula):
            return self.apply(x) if isinstance(x, Tensor) and x.batched else self.activate(x)
        return _map(x, self._values, lambda: self._traced.body)

    def grad(self, x: Any, *values: Any, **settings: Any) -> Any:
        """The derivative at each element of `x`."""
        if values or settings:
            return self.with_settings(*values, **settings).grad(x)
        if (
            type(x) is np.ndarray
            and x.ndim
            and x.flags.c_contiguous
            and (mapper := self._slopes.get(x.dtype))
        ):
            return mapper(x)
        return _map(x, self._slopes, self._slope)

    def _slope(self) -> Expr:
        slope = Formula(derivative(self._traced.body, leaf("x"), precise=True))
        return expression(np.where(np.isnan(variable("x")), np.nan, slope))

    def activate(self, x: Any) -> Any:
        return instantiate(self._traced.body, x=x)

    def bias_start(self, mean: Array, rows: int, low: Array, high: Array) -> Array:
        if not self.starts_bias or self._start is None:
            return np.zeros_like(mean)
        with np.errstate(all="ignore"):
            bias = self._start(mean, rows)
        return np.where(
            np.isfinite(bias) & (low >= self._bounds[0]) & (high <= self._bounds[1]), bias, 0
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        from canter.functions.activators import named

        if type(self) is not Activator:
            return super().__reduce_ex__(protocol)
        if self._traced.builtin:
            return named, (self.name, self._traced.settings)
        return Activator, (self._traced.portable(),)

    def __repr__(self) -> str:
        return str(self._traced)


@lru_cache(maxsize=128, typed=True)
def _with_settings(
    plain: Activator, values: tuple[Any, ...], settings: tuple[Any, ...]
) -> Activator:
    return Activator(
        plain.traced.with_settings(*values, **dict(settings)), plain._start, plain._bounds
    )


def _map(x: Any, mappers: dict[Any, Mapper], formula: Callable[[], Expr]) -> Any:
    array = as_array(x)
    dtype = float_type(array)
    if dtype not in mappers:
        mappers[dtype] = Mapper(formula(), dtype)
    if array.ndim > 1 and array.flags.f_contiguous:
        return mappers[dtype](np.ascontiguousarray(array.T, dtype)).T
    result = mappers[dtype](np.ascontiguousarray(array, dtype))
    return result if array.ndim else result[0]


def activator(function: Callable[..., Any]) -> Activator:
    """Make an activator from a function of `x` written with NumPy. Other arguments are settings."""
    return Activator(Traced.of(function, ("x",)))
