"""`Activator`: mistnet2's object of name, f, grad and bias start, which is also a layer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from canter.arrays import as_array
from canter.formula.derivative import derivative
from canter.formula.expr import Expr, evaluate, leaf
from canter.formula.tracing import Formula, expression, instantiate, variable
from canter.functions.traced import Traced, variant
from canter.graph.tensor import Tensor
from canter.graph.trace import active
from canter.layers.base import Home, Layer
from canter.memory import Array
from canter.runtime.elementwise import Mapper

_NOTHING: Any = object()
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_LAYER_OPTIONS = ("layout", "training")


class BiasStart(NamedTuple):
    """Where the bias before an activator starts, for targets from `low` to `high`."""

    bias: Callable[[Array, int], Array]
    """From the columns' means and the number of rows."""
    low: float = -math.inf
    high: float = math.inf


def float_type(array: Array) -> np.dtype[Any]:
    """float32 stays float32, and everything else gives float64."""
    return _FLOAT32 if (array.dtype.kind, array.itemsize) == ("f", 4) else _FLOAT64


class Activation(Layer):
    """What can end a layer: an activator, or softmax."""

    name = ""
    _start = cast(BiasStart | None, None)  # an annotation would make it a field

    @property
    def key(self) -> Any:
        """Equal for activations that compute the same."""
        return self.name

    @property
    def starts_bias(self) -> bool:
        """Whether the bias starts anywhere but at 0."""
        return self._start is not None

    def is_positive(self) -> bool:
        return True

    def bias_start(self, mean: Array, rows: int, low: Array, high: Array) -> Array:
        """The bias for targets with these statistics, one for each column."""
        if self._start is None:
            return np.zeros_like(mean)
        with np.errstate(all="ignore"):
            bias = self._start.bias(mean, rows)
        suited = np.isfinite(bias) & (low >= self._start.low) & (high <= self._start.high)
        return np.where(suited, bias, 0)

    def initialize_activator_biases(self, y: ArrayLike, trials: ArrayLike = 1) -> Array:
        """For each column of `y`, the bias that makes this activator give about its mean.

        For sigmoid, `y` counts the successes among `trials`: one number, or one for each row,
        each column or each element.
        """
        targets = np.atleast_1d(as_array(y, "y"))
        if not targets.size:
            raise ValueError("y is empty.")
        columns = targets.reshape(len(targets), -1).astype(np.float64)
        with np.errstate(all="ignore"):
            if self._start and self._start.high == 1:
                columns /= _trials_for(columns, trials)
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


def _trials_for(columns: Array, trials: ArrayLike) -> Array:
    counts = as_array(trials, "trials")
    if counts.shape[:1] == columns.shape[:1]:
        counts = counts.reshape(len(columns), -1)
    if not np.all(counts > 0):
        raise ValueError(f"trials must be positive, but the least is {counts.min()}.")
    try:
        return np.broadcast_to(counts, columns.shape)
    except ValueError:
        raise ValueError(f"trials has shape {counts.shape}, but y {columns.shape}.") from None


class Activator(Activation):
    """An elementwise function with its derivative, compiled for arrays and for networks."""

    def __init__(self, traced: Traced, start: BiasStart | None = None) -> None:
        vars(self).update(name=traced.name, __doc__=getattr(traced.function, "__doc__", None))
        self._traced, self._start, self._built = traced, start, True
        self._values: dict[Any, Mapper] = {}
        self._slopes: dict[Any, Mapper] = {}

    @property
    def traced(self) -> Traced:
        return self._traced

    @property
    def key(self) -> Any:
        return self._traced.body

    def is_positive(self) -> bool:
        return bool(np.all(evaluate(self._traced.body, {"x": np.linspace(-8, 8, 65)}) > 0))

    def __call__(self, x: Any = _NOTHING, *values: Any, **settings: Any) -> Any:
        """`elu(x, alpha=2)` evaluates. Without `x`, gives the activator with other settings."""
        if x is _NOTHING:
            return self.with_settings(**settings)
        if isinstance(x, str) and self._traced.defaults:
            return self.with_settings(x, *values, **settings)
        return self.f(x, *values, **settings) if values or settings else self.f(x)

    def with_settings(self, *values: Any, **settings: Any) -> "Activator":
        for option in _LAYER_OPTIONS:  # every layer takes these; a formula has no use for them
            if option in settings and option not in self._traced.defaults:
                del settings[option]
        return variant(self._changed_to, values, settings) if values or settings else self

    def _changed_to(self, values: tuple[Any, ...], settings: dict[str, Any]) -> "Activator":
        return Activator(self._traced.with_settings(values, settings), self._start)

    def f(self, x: Any, *values: Any, **settings: Any) -> Any:
        """The value at each element of `x`."""
        if values or settings:
            return self._f_with(x, values, settings)
        # In line, as one more call would add a tenth to the time for a small array.
        plain = type(x) is np.ndarray and x.ndim and x.flags.c_contiguous
        if plain and (mapper := self._values.get(x.dtype)):
            return mapper(x)
        if isinstance(x, Formula):
            return self.apply(x) if isinstance(x, Tensor) and x.batched else self.activate(x)
        return _map(x, self._values, lambda: self._traced.body)

    def _f_with(self, x: Any, values: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        if isinstance(x, Formula) and (function := self._traced.function):
            computed = any(isinstance(value, Formula) for value in (*values, *settings.values()))
            if computed:  # such as a layer's parameter
                return function(x, **self._traced.named_settings(values, settings))
        return self.with_settings(*values, **settings).f(x)

    def grad(self, x: Any, *values: Any, **settings: Any) -> Any:
        """The derivative at each element of `x`."""
        if values or settings:
            return self.with_settings(*values, **settings).grad(x)
        plain = type(x) is np.ndarray and x.ndim and x.flags.c_contiguous
        if plain and (mapper := self._slopes.get(x.dtype)):
            return mapper(x)
        if isinstance(x, Formula):
            return instantiate(self._slope(), x=x)
        return _map(x, self._slopes, self._slope)

    def _slope(self) -> Expr:
        slope = Formula(derivative(self._traced.body, leaf("x"), precise=True))
        return expression(np.where(np.isnan(variable("x")), np.nan, slope))

    def activate(self, x: Any) -> Any:
        return instantiate(self._traced.body, x=x)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it never changes, and a copy through pickle would lose its function

    def __reduce_ex__(self, protocol: Any) -> Any:
        from canter.functions.activators import named

        if self._traced.builtin:
            return named, (self.name, self._traced.settings)
        return Activator, (self._traced.portable(),)

    def __repr__(self) -> str:
        return str(self._traced)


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
    if isinstance(function, Activator):
        return function
    return Activator(Traced.of(function, ("x",)))
