"""Checks of the values that users give as settings."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def whole(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    return int(value)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def number(
    value: Any, name: str, low: float = -math.inf, high: float = math.inf, ends: str = "[]"
) -> float:
    """A finite number in the interval, whose `ends` are written as in mathematics."""
    value = value[()] if isinstance(value, np.ndarray) else value
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but is {value!r}.")
    result = float(value)
    excluded = [bound for bound, end in zip((low, high), ends) if end in "()"]
    if not (math.isfinite(result) and low <= result <= high) or result in excluded:
        raise ValueError(
            f"{name} must be a finite number in {ends[0]}{low}, {high}{ends[1]}, but is {value}."
        )
    return result


def positive(value: Any, name: str) -> float:
    return number(value, name, 0, ends="()")
