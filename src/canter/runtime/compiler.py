"""Machine code for routines, kept in a bounded cache that all programs share."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from canter.codegen.jit import LOCK, Function, Module, load
from canter.codegen.target import Target
from canter.kernels.protocol import Call, Operand, Routine
from canter.runtime import cores

Signature = tuple[Routine, tuple[Operand, ...]]

_KERNELS_IN_A_PIECE = 3
_CAPACITY = 512
_cache: OrderedDict[tuple[Signature, Target], Function] = OrderedDict()
compilations = 0
"""How many kernels this process has compiled."""


def emit(signatures: Iterable[Signature], target: Target, first: int = 0) -> Module:
    module = Module(target)
    for number, (routine, operands) in enumerate(signatures, first):
        kernel = module.kernel(f"kernel{number}", 2)
        routine.emit(Call.enter(kernel, operands))
        kernel.finish()
    return module


def _modules(signatures: Sequence[Signature], target: Target) -> Iterator[Module]:
    """With a second core, in pieces: one is generated while another is translated."""
    size = _KERNELS_IN_A_PIECE if cores.cap > 1 else len(signatures)
    for first in range(0, len(signatures), size):
        yield emit(signatures[first : first + size], target, first)


def compile_all(signatures: Sequence[Signature], target: Target) -> list[Function]:
    global compilations
    with LOCK:  # a thread that wants the same kernels waits for them
        missing = [each for each in dict.fromkeys(signatures) if (each, target) not in _cache]
        if missing:
            functions = load(_modules(missing, target)).values()
            _cache.update(((each, target), code) for each, code in zip(missing, functions))
            compilations += len(missing)
        for signature in signatures:
            _cache.move_to_end((signature, target))
        found = [_cache[signature, target] for signature in signatures]
        while len(_cache) > _CAPACITY:
            _cache.popitem(last=False)
    return found
