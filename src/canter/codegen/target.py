"""The processor that code is generated for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np


@dataclass(frozen=True)
class Target:
    """An instruction set, and the model of the machine that tiles and splits are chosen by."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    fused_multiply_add: bool = True
    bfloat16: bool = False
    checked: bool = False
    """For tests: check the bounds of every access, and fill scratch memory with NaN."""

    # Cautious for current cores, and not read from the machine: they decide how sums are split,
    # and so the bits of a result.
    first_cache: int = 32 << 10
    second_cache: int = 1 << 20

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def masks(self) -> bool:
        """Whether a store to some lanes only is as fast as a plain one."""
        return self.vector_bytes == 64

    def lanes(self, dtype: np.dtype[Any]) -> int:
        return self.vector_bytes // dtype.itemsize


def _x86(name: str, triple: str) -> Target:
    return {
        "avx512": Target(triple, "skylake-avx512", "", 64, 32),
        "avx2": Target(triple, "haswell", "", 32, 16, second_cache=512 << 10),
        "sse2": Target(triple, "x86-64", "", 16, 16, False, second_cache=256 << 10),
    }[name]


AARCH64 = Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32)


@cache
def runnable() -> dict[str, Target]:
    """The targets that this processor can run, its own first."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if not triple.startswith("x86_64"):
        return {"neon": replace(AARCH64, triple=triple, cpu=cpu, features="")}
    has = llvm.get_host_cpu_features()
    needs = {"avx512": ("avx512vl", "avx512bw", "avx512dq"), "avx2": ("avx2", "fma"), "sse2": ()}
    targets = {name: _x86(name, triple) for name in needs if all(map(has.get, needs[name]))}
    best = next(iter(targets))
    bfloat16 = best == "avx512" and has.get("avx512bf16", False)
    targets[best] = replace(targets[best], cpu=cpu, features=has.flatten(), bfloat16=bfloat16)
    return targets


_chosen: list[Target] = []


def native() -> Target:
    return next(iter(runnable().values()))


def current() -> Target:
    return _chosen[-1] if _chosen else native()


@contextmanager
def using(target: Target) -> Iterator[None]:
    """Generate programs that are first needed inside this block for `target`."""
    _chosen.append(target)
    try:
        yield
    finally:
        _chosen.pop()
