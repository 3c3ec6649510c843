"""Machine code for routines, kept in a bounded cache that all programs share."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from canter.codegen.jit import Function, Module
from canter.codegen.target import Target
from canter.kernels.protocol import Call, Operand, Routine

Signature = tuple[Routine, tuple[Operand, ...]]

_CAPACITY = 1024
_cache: OrderedDict[tuple[Signature, Target], Function] = OrderedDict()
_lock = threading.Lock()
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
    with _lock:
        found = {signature: _cache.get((signature, target)) for signature in signatures}
    ready = {signature: function for signature, function in found.items() if function}
    missing = [signature for signature in found if signature not in ready]
    if missing:
        ready |= zip(missing, emit(missing, target).load().values())
    with _lock:
        compilations += len(missing)
        for signature, function in ready.items():
            _cache[signature, target] = function
            _cache.move_to_end((signature, target))
        while len(_cache) > _CAPACITY:
            _cache.popitem(last=False)
    return [ready[signature] for signature in signatures]
