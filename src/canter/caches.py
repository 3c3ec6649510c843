"""A bounded cache in a plain dictionary."""

import sys
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def remembered(cache: dict[Any, T], key: Hashable, make: Callable[[], T], most: int = 32) -> T:
    """`cache[key]`, made if need be. The oldest entries give way."""
    found = cache.get(key)
    if found is None:
        found = _heeding_interrupts(partial(_enter, cache, key, make, most))
    return found


def _enter(cache: dict[Any, T], key: Hashable, make: Callable[[], T], most: int) -> T:
    made = cache[key] = make()
    for old in list(cache)[:-most]:
        cache.pop(old, None)
    return made


def _heeding_interrupts(work: Callable[[], T]) -> T:
    """Python drops a Ctrl-C that lands in a finalizer, and compiling runs many: raise it after."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    usual, dropped = sys.unraisablehook, []

    def hook(event: Any) -> None:
        if event.exc_type is KeyboardInterrupt:
            dropped.append(True)
        else:
            usual(event)

    try:
        sys.unraisablehook = hook
        return work()
    finally:
        sys.unraisablehook = usual
        if dropped:
            raise KeyboardInterrupt
