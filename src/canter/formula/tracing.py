"""`Formula`: the stand-in for a number that records what NumPy code does with it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NoReturn, Self

import numpy as np

from canter.formula.composed import COMPOSED
from canter.formula.expr import ONE, ZERO, Expr, apply, constant, leaf, replace_leaves
from canter.formula.primitives import CONDITIONS, CONDITIONS_TAKEN


class TraceError(TypeError):
    """A formula does something that cannot be recorded and compiled."""


def _operator(function: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    if reflected:
        return lambda self, other: _FUNCTIONS[function](other, self)
    return lambda self, other: _FUNCTIONS[function](self, other)


class Formula:
    """A number that is not known yet. Arithmetic and NumPy's functions give further formulas."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    @classmethod
    def lift(cls, operand: Any) -> "Formula":
        """`operand` as something that can be combined with this class."""
        if isinstance(operand, Formula):
            return operand
        if isinstance(operand, Real | np.bool_) or getattr(operand, "shape", None) == ():
            return Formula(constant(float(operand)))
        if operand is None:
            raise TraceError("A formula got None in place of a number. Does it lack a `return`?")
        raise TraceError(
            f"A formula acts on one number at a time, and cannot hold a {type(operand).__name__}."
        )

    @classmethod
    def result(cls, expr: Expr, operands: Sequence["Formula"]) -> Self:
        return cls(expr)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", True)
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> Any:
        return call("neg", self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Any:
        return call("abs", self)

    def __invert__(self) -> Any:
        return call("not", self)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self, min, max)

    def astype(self, dtype: Any) -> Any:
        """Conditions count as 0 and 1 anyway, and the network decides the float type."""
        if self.expr.op not in CONDITIONS and np.dtype(dtype).kind != "f":
            _refuse(f"astype({np.dtype(dtype)}) on a number")
        return self

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "A formula cannot use Python's `if`, `and`, `or`, `max` or `min` on its value, which "
            "is not known yet. Write np.where(x > 0, a, b) for `a if x > 0 else b`, "
            "(x > 0) & (x < 1) for `and`, and np.maximum(x, 0) for `max`."
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "A formula cannot turn its value into a Python number or an array, as math.exp(x) "
            "or np.asarray(x) would. Use NumPy's functions on the value itself: np.exp(x)."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.__float__()

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            _refuse(f"{ufunc.__name__} with {', '.join(options) or method}")
        return self.__array_function__(ufunc, (), operands, {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__ not in _FUNCTIONS:
            _refuse(function.__name__)
        return _FUNCTIONS[function.__name__](*args, **kwargs)

    def __repr__(self) -> str:
        return f"Formula({self.expr})"


def _refuse(name: str) -> NoReturn:
    raise TraceError(
        f"A formula cannot use {name}. It acts on one number at a time, as in "
        f"np.where(x > 0, x, np.expm1(x)), and can use: {', '.join(sorted(_FUNCTIONS))}."
    )


def trace(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """Call a user's function on formulas, and explain what these cannot do that arrays can."""
    try:
        return function(*arguments, **settings)
    except (TypeError, AttributeError) as error:
        if f"'{Formula.__name__}'" not in str(error):
            raise
        _refuse(f"indexing, the methods of arrays, or this operation ({error})")


def as_number(expr: Expr) -> Expr:
    return apply("where", expr, ONE, ZERO) if expr.op in CONDITIONS else expr


def _as_condition(expr: Expr) -> Expr:
    return expr if expr.op in CONDITIONS else apply("not", apply("eq", expr, ZERO))


def combine(build: Callable[..., Expr], operands: Sequence[Any]) -> Any:
    """`build(*expressions)`, as the most specific kind of formula among `operands`."""
    kind = Formula
    for operand in operands:
        if isinstance(operand, kind):
            kind = type(operand)
    lifted = [kind.lift(operand) for operand in operands]
    return kind.result(build(*(operand.expr for operand in lifted)), lifted)


def call(op: str, *operands: Any) -> Any:
    """The primitive `op` of formulas and numbers."""
    conditions = CONDITIONS_TAKEN.get(op, 0)

    def build(*args: Expr) -> Expr:
        return apply(op, *map(_as_condition, args[:conditions]), *map(as_number, args[conditions:]))

    return combine(build, operands)


def instantiate(body: Expr, **arguments: Any) -> Any:
    """The traced formula `body` with its named leaves replaced."""

    def build(*args: Expr) -> Expr:
        return replace_leaves(body, dict(zip(arguments, map(as_number, args))).get)

    return combine(build, list(arguments.values()))


def variable(name: Any) -> Formula:
    return Formula(leaf(name))


def expression(result: Any) -> Expr:
    """What a traced function returned, as a number."""
    return as_number(Formula.lift(result).expr)


def gate(value: Any, opening: Any) -> Any:
    """`value * opening`, but 0 wherever `opening` is 0, even against an infinite value."""
    return call("gate", value, opening)


def _power(base: Any, exponent: Any) -> Any:
    """Small whole powers and square roots are spelled out, which is far cheaper than `pow`."""
    known = exponent.expr.value if isinstance(exponent, Formula) else exponent
    fixed = float(known) if isinstance(known, Real) else math.nan
    if not (abs(fixed) == 0.5 or (abs(fixed) <= 64 and fixed.is_integer())):
        return call("pow", base, exponent)
    if fixed < 0:
        return 1 / _power(base, -fixed)
    if fixed == 0.5:
        return call("sqrt", base)
    if fixed == 0:
        return base * 0 + 1
    half = _power(base, fixed // 2)
    return half * half * base if fixed % 2 else half * half


def _multiply(a: Any, b: Any) -> Any:
    for mask, other in ((a, b), (b, a)):
        if isinstance(mask, Formula) and mask.expr.op in CONDITIONS and isinstance(other, Formula):
            # A product with a mask becomes a choice, which by itself would drop a NaN.
            return np.where(mask | (other != other), other, 0)
    return call("mul", a, b)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for op, bound in (("max", a_min), ("max", min), ("min", a_max), ("min", max)):
        a = a if bound is None else call(op, a, bound)
    return a


_PRIMITIVE_NAMES = {
    "subtract": "sub",
    "divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "fabs": "abs",
    "maximum": "max",
    "minimum": "min",
    "less": "lt",
    "less_equal": "le",
    "equal": "eq",
    "logical_and": "and",
    "bitwise_and": "and",
    "logical_or": "or",
    "bitwise_or": "or",
    "logical_not": "not",
    "invert": "not",
    "expit": "sigmoid",
    "ndtr": "normal_cdf",
} | {name: name for name in "add sqrt where exp expm1 log log1p tanh sin cos erf".split()}  # noqa: SIM905

# Keyed by name, so that SciPy's erf, erfc, expit and ndtr work without being imported.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(call, op) for name, op in _PRIMITIVE_NAMES.items()},
    **COMPOSED,
    "multiply": _multiply,
    "greater": lambda a, b: call("lt", b, a),
    "greater_equal": lambda a, b: call("le", b, a),
    "not_equal": lambda a, b: ~call("eq", a, b),
    "power": _power,
    "float_power": _power,
    "clip": _clip,
    "logaddexp": lambda a, b: np.where(
        a > b, a + call("softplus", b - a), b + call("softplus", a - b)
    ),
    "erfc": lambda x: 2 * call("normal_cdf", -math.sqrt(2) * x),
}
