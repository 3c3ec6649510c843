"""Machine code for routines, kept in a bounded cache that all programs share."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from canter.codegen.jit import LOCK, Function, Module
from canter.codegen.target import Target
from canter.kernels.protocol import Call, Operand, Routine

Signature = tuple[Routine, tuple[Operand, ...]]

_CAPACITY = 512
_cache: OrderedDict[tuple[Signature, Target], Function] = OrderedDict()
compilations = 0
"""How many kernels this process has compiled."""


def emit(signatures: Iterable[Signature], target: Target) -> Module:
    module = Module(target)
    for number, (routine, operands) in enumerate(signatures):
        kernel = module.kernel(f"kernel{number}", 2)
        routine.emit(Call.enter(kernel, operands))
        kernel.finish()
    return module


def compile_all(signatures: Sequence[Signature], target: Target) -> list[Function]:
    global compilations
    with LOCK:  # a thread that wants the same kernels waits for them
        missing = [each for each in dict.fromkeys(signatures) if (each, target) not in _cache]
        if missing:
            functions = emit(missing, target).load().values()
            _cache.update(((each, target), code) for each, code in zip(missing, functions))
            compilations += len(missing)
        for signature in signatures:
            _cache.move_to_end((signature, target))
        found = [_cache[signature, target] for signature in signatures]
        while len(_cache) > _CAPACITY:
            _cache.popitem(last=False)
    return found
