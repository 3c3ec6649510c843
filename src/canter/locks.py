"""Locks that a forked child does not inherit from threads that it lacks."""

import os
import threading
from typing import Any
from weakref import WeakSet

_locks: WeakSet[Any] = WeakSet()


def new_lock() -> Any:
    """A re-entrant lock."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_orphaned_locks() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):  # free, or held by the thread that has forked
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_orphaned_locks)
