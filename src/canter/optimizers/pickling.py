"""A learning rate that is a Python function, on its way through pickle."""

import copy
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from canter.files.errors import Unsaved

_PICKLERS = ("cloudpickle", "joblib.externals.cloudpickle")
"""Dask and joblib send lambdas to their workers with these, and the workers need them."""


@dataclass
class Travelling:
    """Comes out as the function where that can be stored, and else as a request for it.

    A trained network must not fail to pickle over a lambda.
    """

    function: Callable[..., Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self.function, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        if _dumped(pickle, self.function):
            return _same, (self.function,)
        tries = (_dumped(sys.modules[n], self.function) for n in _PICKLERS if n in sys.modules)
        return _restored, (next(tries, None),)


def _dumped(pickler: Any, function: Callable[..., Any]) -> Any:
    try:
        return pickler.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
        return None


def _same(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def _restored(dumped: bytes | None) -> Any:
    try:
        return pickle.loads(dumped) if dumped else Unsaved("The optimizer's lr")
    except ImportError:
        return _restored(None)
