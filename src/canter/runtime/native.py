"""The process's one driver, and its helper threads."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from canter.codegen import target
from canter.codegen.jit import Module, load
from canter.kernels.pool import Host, Seat, emit_runtime
from canter.kernels.random import SHUFFLE_SLACK
from canter.memory import Array, address_of, allocate
from canter.runtime import cores

_WORD = ctypes.c_int64
_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", _WORD), ("flags", ctypes.c_int), ("doc", _WORD))


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def give_way() -> int:
    if sys.platform == "win32":
        return address_of_function(ctypes.windll.kernel32.SwitchToThread)
    return address_of_function(ctypes.CDLL(None).sched_yield)


def host(seats: int) -> Host:
    names = (
        "PyThread_acquire_lock",
        "PyThread_release_lock",
        "PyEval_SaveThread",
        "PyEval_RestoreThread",
        "PyLong_FromLongLong",
    )
    return Host(seats, give_way(), *(address_of_function(ctypes.pythonapi[name]) for name in names))


class Runtime:
    """Helpers are plain system threads, started through Python's portable C interface.

    They never take the GIL, so waking one costs no more than the system's own wake-up.
    """

    def __init__(self) -> None:
        self.seats = allocate((cores.MOST, Seat.SIZE), np.int64)
        module = Module(target.native())
        emit_runtime(module, host(address_of(self.seats)))
        self._functions = load([module])
        self._method = _MethodDef(b"enter", self._functions["enter"].address, _METH_FASTCALL, 0)
        make = _python("PyCFunction_NewEx", ctypes.py_object, _WORD, _WORD, _WORD)
        self.enter: Callable[..., int] = make(ctypes.addressof(self._method), 0, 0)
        self._shuffle = ctypes.CFUNCTYPE(_WORD, *[_WORD] * 5)(self._functions["shuffle"].address)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)
        # Helpers outlive the interpreter's shutdown, so their code and seats are never freed.
        _python("Py_IncRef", None, ctypes.py_object)(self)

    def _reset(self) -> None:
        self.seats[:] = 0
        self.seats[0, Seat.THREADS] = self.threads = 1
        self._lock = threading.Lock()

    def shuffled(self, rows: int, seed: int, first_epoch: int, epochs: int = 1) -> Array:
        """The order of the rows in each of these epochs, one after another."""
        order = np.empty(epochs * rows + SHUFFLE_SLACK, np.int64)
        self._shuffle(address_of(order), rows, epochs, seed, first_epoch)
        return order[:-SHUFFLE_SLACK]

    def grow(self, threads: int) -> None:
        """Start helpers until the pool has `threads` threads, or the system refuses."""
        with self._lock:
            while self.threads < threads:
                seat = self.seats[self.threads]
                lock = _python("PyThread_allocate_lock", _WORD)()
                _python("PyThread_acquire_lock", ctypes.c_int, _WORD, ctypes.c_int)(lock, 1)
                seat[Seat.NUMBER], seat[Seat.LOCK] = self.threads, lock
                start = _python("PyThread_start_new_thread", ctypes.c_long, _WORD, _WORD)
                self.threads += 1  # first, so that no interrupt can leave two helpers on one seat
                if start(self._functions["serve"].address, address_of(seat)) == -1:
                    self.threads -= 1
                    return
                self.seats[0, Seat.THREADS] = self.threads


@cache
def runtime() -> Runtime:
    return Runtime()
