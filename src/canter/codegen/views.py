"""Typed windows on memory. Kernels touch memory through nothing else."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from canter.codegen.values import BOOL, INT32, INT64, DType, Integer, Value, llvm_type

if TYPE_CHECKING:
    from canter.codegen.kernel import Kernel

POINTER = ir.PointerType()
SHUFFLED_STRIDES = range(2, 5)
"""Lanes this far apart are picked from plain loads, which beats gathering them."""


@dataclass(frozen=True)
class Bounds:
    """The addresses that a checked view may touch, and the word that is set if it strays."""

    start: Value
    stop: Value
    readable_stop: Value
    alarm: "View"


@dataclass(frozen=True, slots=True)
class View:
    kernel: "Kernel"
    pointer: Any
    dtype: DType
    bounds: Bounds | None = None

    def at(self, offset: Integer) -> "View":
        """The view that starts `offset` elements further on."""
        if isinstance(offset, int) and not offset:
            return self
        index, element = self.kernel.value(offset).ir, llvm_type(self.dtype)
        pointer = self.kernel.builder.gep(self.pointer, [index], source_etype=element)
        return View(self.kernel, pointer, self.dtype, self.bounds)

    def as_type(self, dtype: DType) -> "View":
        return replace(self, dtype=dtype)

    @property
    def address(self) -> Value:
        builder = self.kernel.builder
        return Value(self.kernel, builder.ptrtoint(self.pointer, llvm_type(INT64)), INT64)

    def __getitem__(self, offset: Integer) -> Value:
        return self.at(offset).load()

    def __setitem__(self, offset: Integer, value: Value | float) -> None:
        self.at(offset).store(self.kernel.value(value, self.dtype))

    def load(self, width: int = 0, stride: int = 1, mask: Value | None = None) -> Value:
        """`width` elements, `stride` apart. Lanes outside `mask` hold anything.

        With small strides the masked lanes are read too, so memory needs slack at its end.
        """
        if stride == 1 or width == 0:
            self._check(0, max(width, 1) - 1)
            kind = llvm_type(self.dtype, width)
            loaded = self.kernel.builder.load(self.pointer, align=1, typ=kind)
            return Value(self.kernel, loaded, self.dtype, width)
        if stride == 0 or width == 1:
            return self.load(1).splat(width)
        if stride in SHUFFLED_STRIDES:
            return self.load(width * stride).shuffle(range(0, width * stride, stride))
        blank = self.kernel.constant(0, self.dtype, width)
        pointers, lanes = self._lanes(width, stride, mask)
        name = f"llvm.masked.gather.{blank.suffix}.v{width}p0"
        return blank.like(self.kernel.intrinsic(name, blank.ir.type, pointers, lanes, blank.ir))

    def store(self, value: Value, stride: int = 1, mask: Value | None = None) -> None:
        k, value = self.kernel, value.to(self.dtype)
        if stride in SHUFFLED_STRIDES and value.width > 1 and k.target.masks:
            lanes = range(value.width * stride)
            mask = k.constant(1, BOOL, value.width) if mask is None else mask
            spread = [lane // stride for lane in lanes]
            chosen = mask.shuffle(spread) & k.integers((lane % stride == 0 for lane in lanes), BOOL)
            self._store_masked(value.shuffle(spread), chosen)
        elif stride != 1 and value.width > 1:
            name = f"llvm.masked.scatter.{value.suffix}.v{value.width}p0"
            k.intrinsic(name, None, value.ir, *self._lanes(value.width, stride, mask, True))
        elif mask is None:
            self._check(0, max(value.width, 1) - 1, writing=True)
            k.builder.store(value.ir, self.pointer, align=1)
        elif k.target.masks:
            self._store_masked(value, mask)
        else:
            with k.either((~mask).any()) as (partial, whole):
                with partial:
                    self._store_masked(value, mask)
                with whole:
                    self.store(value)

    def _store_masked(self, value: Value, mask: Value) -> None:
        if self.bounds:
            self._lanes(value.width, 1, mask, writing=True)
        name = f"llvm.masked.store.{value.suffix}.p0"
        self.kernel.intrinsic(name, None, value.ir, self.pointer, mask.ir)

    def _lanes(
        self, width: int, stride: int, mask: Value | None, writing: bool = False
    ) -> tuple[Any, Any]:
        """A pointer for each lane, and the mask to use them with."""
        k = self.kernel
        mask = k.constant(1, BOOL, width) if mask is None else mask
        steps = k.integers(range(0, width * stride, stride), INT64)
        if self.bounds:
            used = mask.select(steps, 0)
            self._check(used, used, writing)
        addresses = steps * self.dtype.itemsize + self.address
        return k.builder.inttoptr(addresses.ir, ir.VectorType(POINTER, width)), mask.ir

    def _check(self, first: Integer, last: Integer, writing: bool = False) -> None:
        if self.bounds is None:
            return
        stop = self.bounds.stop if writing else self.bounds.readable_stop
        size, address = self.dtype.itemsize, self.address
        strays = (first * size + address < self.bounds.start) | (last * size + address >= stop)
        with self.kernel.when(strays.any() if strays.width else strays):
            self.bounds.alarm[0] = 1

    def prefetch(self, writing: bool = False) -> None:
        """Start fetching this cache line. Any address is harmless."""
        options = (self.kernel.constant(option, INT32).ir for option in (writing, 3, 1))
        self.kernel.intrinsic("llvm.prefetch.p0", None, self.pointer, *options)

    def atomic_load(self) -> Value:
        loaded = self.kernel.builder.load_atomic(self.pointer, "acquire", 8, typ=llvm_type(INT64))
        return Value(self.kernel, loaded, INT64)

    def atomic(self, operation: str, operand: Integer) -> Value:
        """Do "add" or "xchg" in one step. Gives the value before."""
        k, value = self.kernel, self.kernel.value(operand)
        return value.like(k.builder.atomic_rmw(operation, self.pointer, value.ir, "acq_rel"))

    def atomic_replace(self, expected: int, new: int) -> Value:
        """Store `new` if the word is `expected`, and tell whether it was."""
        k, words = self.kernel, (self.kernel.value(word).ir for word in (expected, new))
        pair = k.builder.cmpxchg(self.pointer, *words, "acq_rel", "acquire")
        return Value(k, k.builder.extract_value(pair, 1), BOOL)
