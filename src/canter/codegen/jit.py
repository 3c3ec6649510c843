"""From kernels to machine code in this process."""

import gc
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from canter.codegen.kernel import Kernel
from canter.codegen.target import Target

_library_numbers = itertools.count()
_LIBRARIES_PER_ENGINE = 32
LOCK: Any = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM in the middle of another thread's compilation.
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK._at_fork_reinit
    )


@dataclass(frozen=True)
class Function:
    """Machine code at `address`, which is freed with the last reference to its library."""

    address: int
    library: Any


class Module:
    """Kernels that are compiled together."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._module = ir.Module()
        self._module.triple = target.triple

    def kernel(self, name: str, arity: int) -> Kernel:
        return Kernel(self._module, name, arity, self.target)

    def __str__(self) -> str:
        return str(self._module)

    def assembly(self) -> str:
        with LOCK:
            return str(_machine(self.target).emit_assembly(_parsed(str(self), self.target)))

    @property
    def names(self) -> list[str]:
        return [function.name for function in self._module.functions if function.blocks]


def load(modules: Iterable[Module]) -> dict[str, Function]:
    """One library of all the modules, whose kernels' names must differ.

    LLVM translates each on a second thread, while `modules` generates the next.
    """
    builder, names = llvm.JITLibraryBuilder(), list[str]()

    def translate(parsed: Any, machine: Any) -> None:
        builder.add_object_img(machine.emit_object(parsed))

    with LOCK:
        with _collector_paused(), ExitStack() as running:
            for module in modules:
                names += module.names
                text, target = str(module), module.target
                running.close()
                work = partial(translate, _parsed(text, target), _machine(target))
                running.enter_context(_meanwhile(work))
                del module
                gc.collect(0)
        for name in names:
            builder.export_symbol(name)
        number = next(_library_numbers)
        engine = _engine(number // _LIBRARIES_PER_ENGINE)
        library = builder.add_current_process().link(engine, f"canter{number}")
    return {name: Function(library[name], library) for name in names}


@contextmanager
def _collector_paused() -> Iterator[None]:
    """IR that outlived young collections would bring on full ones: 0.1 s each beside SciPy."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _meanwhile(work: Callable[[], None]) -> Iterator[None]:
    thread = threading.Thread(target=work)
    try:
        thread.start()
    except RuntimeError:  # Python starts no threads while it is shutting down
        work()
        yield
        return
    try:
        yield
    finally:
        thread.join()


def _parsed(text: str, target: Target) -> Any:
    # No IR pass runs: kernels come vectorized and unrolled, and gain nothing from them.
    parsed = llvm.parse_assembly(text)
    parsed.data_layout = str(_machine(target).target_data)
    parsed.verify()  # an error here would abort the process later
    return parsed


@cache
def _machine(target: Target) -> Any:
    if target.triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    # On Windows, sections may be loaded far apart. With "jitdefault", llvmlite makes ELF objects
    # there that can reach any address.
    reloc, model = ("static", "jitdefault") if "windows" in target.triple else ("pic", "small")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=1, reloc=reloc, codemodel=model, jit=True
    )


@lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    """An engine never forgets a library, so it is replaced. Its libraries keep it alive."""
    return llvm.create_lljit_compiler()
