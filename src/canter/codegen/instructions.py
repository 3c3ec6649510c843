"""The few instructions that differ between processors."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from canter.codegen.kernel import Kernel
from canter.codegen.values import FLOAT32, INT32, INT64, Value, llvm_type

_X86_FLUSH, _ARM_FLUSH = 0x8040, 1 << 24


@contextmanager
def flushing_subnormals(k: Kernel) -> Iterator[None]:
    """Treat subnormal numbers as zero inside the block: they can cost a hundred cycles each."""
    if k.target.x86:
        saved, changed = k.stack(1, INT32), k.stack(1, INT32)
        k.intrinsic("llvm.x86.sse.stmxcsr", None, saved.pointer)
        changed[0] = saved[0] | _X86_FLUSH
        k.intrinsic("llvm.x86.sse.ldmxcsr", None, changed.pointer)
        yield
        k.intrinsic("llvm.x86.sse.ldmxcsr", None, saved.pointer)
    else:
        mode = Value(k, k.intrinsic("llvm.aarch64.get.fpcr", llvm_type(INT64)), INT64)
        k.intrinsic("llvm.aarch64.set.fpcr", None, (mode | _ARM_FLUSH).ir)
        yield
        k.intrinsic("llvm.aarch64.set.fpcr", None, mode.ir)


def pause(k: Kernel) -> None:
    """Tell the core that this is a waiting loop."""
    if k.target.x86:
        k.intrinsic("llvm.x86.sse2.pause", None)
    else:
        k.intrinsic("llvm.aarch64.hint", None, k.constant(1, INT32).ir)


def clock(k: Kernel) -> Value:
    """A counter that rises at a steady rate."""
    return Value(k, k.intrinsic("llvm.readcyclecounter", llvm_type(INT64)), INT64)


class _BFloat16(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat16(), 32)
_LANES = 16


def _widened(value: Value) -> Value:
    return value.shuffle([lane % value.width for lane in range(_LANES)])


def pack_pair(low: Value, high: Value) -> Value:
    """Two float32 vectors rounded to bfloat16, a pair in each lane. Needs `Target.bfloat16`."""
    k, name = low.kernel, "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
    halves = Value(k, k.intrinsic(name, _PAIRS, _widened(high).ir, _widened(low).ir), FLOAT32)
    paired = halves.shuffle([lane + half for lane in range(low.width) for half in (0, _LANES)])
    return low.like(k.builder.bitcast(paired.ir, low.ir.type))


def add_pair_products(total: Value, a: Value, b: Value) -> Value:
    """`total` plus both products of the pairs in `a` and `b`. Needs `Target.bfloat16`."""
    k, name = total.kernel, "llvm.x86.avx512bf16.dpbf16ps.512"
    if total.width < _LANES:
        wide = add_pair_products(_widened(total), _widened(a), _widened(b))
        return wide.shuffle(range(total.width))
    pairs = (k.builder.bitcast(operand.ir, _PAIRS) for operand in (a, b))
    return total.like(k.intrinsic(name, total.ir.type, total.ir, *pairs))
