"""Typed scalars and vectors, with Python's operators emitting instructions."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from llvmlite import ir

if TYPE_CHECKING:
    from canter.codegen.kernel import Kernel

DType = np.dtype[Any]
BOOL, INT64, UINT64, INT32, UINT32, FLOAT32, FLOAT64 = (
    np.dtype(code) for code in ("?", "i8", "u8", "i4", "u4", "f4", "f8")
)


@lru_cache(maxsize=256)
def llvm_type(dtype: DType, width: int = 0) -> Any:
    """A vector of `width` lanes, or a scalar for 0."""
    if width:
        return ir.VectorType(llvm_type(dtype), width)
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


class _Splat(ir.FormattedConstant):  # type: ignore[misc]
    """One scalar in every lane. llvmlite would print, and LLVM parse, each lane by itself."""

    def __init__(self, vector_type: Any, scalar: Any) -> None:
        self.type, self.constant = vector_type, f"splat ({scalar})"

    def _to_string(self) -> str:
        return f"{self.type} {self.constant}"


def llvm_constant(value: float, dtype: DType, width: int = 0) -> Any:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            scalar = ir.Constant(llvm_type(dtype), float(dtype.type(value)))
    else:
        scalar = ir.Constant(llvm_type(dtype), int(value))
    return _Splat(llvm_type(dtype, width), scalar) if width else scalar


@lru_cache(maxsize=512)
def llvm_integers(numbers: tuple[int, ...], dtype: DType = INT32) -> Any:
    return ir.Constant(llvm_type(dtype, len(numbers)), list(map(int, numbers)))


def _arithmetic(
    floating: str, signed: str, unsigned: str = "", neutral: int | None = None
) -> Callable[["Value", "Value | float"], "Value"]:
    def operate(a: "Value", b: "Value | float") -> "Value":
        builder = a.kernel.builder
        if a.dtype.kind == "f":
            # Multiplies and adds may fuse. Nothing may assume that values are finite.
            return a.like(getattr(builder, floating)(a.ir, a.match(b).ir, flags=("contract",)))
        if isinstance(b, int) and b == neutral:
            return a
        name = unsigned if unsigned and a.dtype.kind == "u" else signed
        return a.like(getattr(builder, name)(a.ir, a.match(b).ir))

    return operate


def _comparison(sign: str) -> Callable[["Value", "Value | float"], "Value"]:
    def compare(a: "Value", b: "Value | float") -> "Value":
        names = {"f": "fcmp_ordered", "i": "icmp_signed"}
        method = getattr(a.kernel.builder, names.get(a.dtype.kind, "icmp_unsigned"))
        return Value(a.kernel, method(sign, a.ir, a.match(b).ir), BOOL, a.width)

    return compare


class Value:
    """A scalar (`width` 0) or a vector that exists when the kernel runs."""

    __slots__ = ("dtype", "ir", "kernel", "width")

    def __init__(self, kernel: "Kernel", emitted: Any, dtype: DType, width: int = 0) -> None:
        self.kernel, self.ir, self.dtype, self.width = kernel, emitted, dtype, width

    def like(self, emitted: Any) -> "Value":
        return Value(self.kernel, emitted, self.dtype, self.width)

    def match(self, other: "Value | float") -> "Value":
        """`other` with this value's width, and as a constant with its type too."""
        if isinstance(other, Value):
            return other if other.width == self.width else other.splat(self.width)
        return self.kernel.constant(other, self.dtype, self.width)

    __add__ = __radd__ = _arithmetic("fadd", "add", neutral=0)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", neutral=1)
    __sub__ = _arithmetic("fsub", "sub", neutral=0)
    __truediv__ = _arithmetic("fdiv", "")
    # Counts and positions are never negative, and unsigned division is the cheaper one.
    __floordiv__ = _arithmetic("", "udiv", neutral=1)
    __mod__ = _arithmetic("", "urem")
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(sign) for sign in ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __rsub__(self, other: float) -> "Value":
        return self.match(other) - self

    def __neg__(self) -> "Value":
        return self.like(self.kernel.builder.fneg(self.ir))

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> NoReturn:
        raise TypeError("This value exists only at run time: use `with kernel.when(...)`.")

    def select(self, chosen: "Value | float", otherwise: "Value | float") -> "Value":
        """`chosen` where this condition holds, else `otherwise`."""
        model = chosen if isinstance(chosen, Value) else self.kernel.value(otherwise)
        chosen, otherwise = model.match(chosen), model.match(otherwise)
        return model.like(self.kernel.builder.select(self.ir, chosen.ir, otherwise.ir))

    def at_least(self, bound: "Value | float") -> "Value":
        """The larger of the two; a NaN in `self` stays."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: "Value | float") -> "Value":
        return (self > bound).select(bound, self)

    def ceil_div(self, divisor: "Value | int") -> "Value":
        return (self + (divisor - 1)) // divisor

    def call(self, name: str) -> "Value":
        """LLVM's intrinsic `name` of one argument, such as "sqrt"."""
        return self.like(self.kernel.intrinsic(f"llvm.{name}.{self.suffix}", self.ir.type, self.ir))

    @property
    def suffix(self) -> str:
        """The type, as the names of intrinsics spell it."""
        lanes = f"v{self.width}" if self.width else ""
        return lanes + str(llvm_type(self.dtype).intrinsic_name)

    def to(self, dtype: DType) -> "Value":
        """The same number in another type."""
        old, grows = self.dtype.kind, dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if dtype.kind == "f":
            name = {"f": "fpext" if grows else "fptrunc", "i": "sitofp"}.get(old, "uitofp")
        elif old == "f":
            name = "fptosi"
        else:
            name = "sext" if grows and old == "i" else "zext" if grows else "trunc"
        return self._cast(name, dtype, self.width)

    def bits_as(self, dtype: DType) -> "Value":
        """The same bits, read as another type."""
        return self._cast("bitcast", dtype, self.width * self.dtype.itemsize // dtype.itemsize)

    def _cast(self, name: str, dtype: DType, width: int) -> "Value":
        # The builder leaves a value alone that has the type already.
        emitted = getattr(self.kernel.builder, name)(self.ir, llvm_type(dtype, width))
        return Value(self.kernel, emitted, dtype, width)

    def splat(self, width: int) -> "Value":
        """This scalar, or this vector's first lane, in each of `width` lanes."""
        if self.width:
            return self.shuffle([0] * width)
        empty, first = ir.Constant(llvm_type(self.dtype, 1), None), llvm_constant(0, INT32)
        single = self.kernel.builder.insert_element(empty, self.ir, first)
        return Value(self.kernel, single, self.dtype, 1).splat(width)

    def shuffle(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `second`."""
        other = self if second is None else second
        emitted = self.kernel.builder.shuffle_vector(self.ir, other.ir, llvm_integers(tuple(lanes)))
        return Value(self.kernel, emitted, self.dtype, len(lanes))

    def any(self) -> "Value":
        name = f"llvm.vector.reduce.or.{self.suffix}"
        return Value(self.kernel, self.kernel.intrinsic(name, llvm_type(BOOL), self.ir), BOOL)


Integer = Value | int
