"""Learning rates that follow the step number, which counts from 0. Lengths are in steps."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, dataclass_transform

import numpy as np

from canter import checks

SCHEDULES: dict[str, type["Schedule"]] = {}
"""The built-in ones."""


def check_rate(lr: Any, name: str) -> Any:
    """A number, or a function of the step number."""
    if isinstance(lr, type):
        raise TypeError(f"{name} is the class {lr.__name__}. Call it with its settings first.")
    return lr if callable(lr) else checks.number(lr, name, 0)


def _check_length(steps: Any, name: str) -> int:
    """It meets step numbers in arrays of 64-bit integers."""
    if checks.whole(steps, name) >= 1 << 63:
        raise ValueError(f"{name} must be below 2**63, but is {steps}.")
    return int(steps)


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(["lr", "final", "gamma"], partial(checks.number, low=0)),
    **dict.fromkeys(["steps", "every"], _check_length),
    **dict.fromkeys(["start_divisor", "final_divisor"], checks.positive),
    "rise": partial(checks.number, low=0, high=1),
}


@dataclass_transform(frozen_default=True)
class Schedule:
    """A function of the step number that takes arrays too, and that model files can hold."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        if cls.__module__ == __name__:
            SCHEDULES[cls.__name__] = cls

    def __post_init__(self) -> None:
        known = _CHECKS | {"lr": check_rate} if isinstance(self, warmup) else _CHECKS
        for name in vars(self).keys() & known.keys():
            vars(self)[name] = known[name](vars(self)[name], name)

    def __call__(self, step: Any) -> Any:
        raise NotImplementedError


def _glide(start: float, end: float, share: Any) -> Any:
    return end + (start - end) * (1 + np.cos(np.pi * np.clip(share, 0, 1))) / 2


class cosine(Schedule):
    """From `lr` to `final` along half a cosine, and `final` after that."""

    lr: float
    steps: int
    final: float = 0.0

    def __call__(self, step: Any) -> Any:
        return _glide(self.lr, self.final, step / self.steps)


class step(Schedule):
    """Multiplied by `gamma` after `every` so many steps."""

    lr: float
    every: int
    gamma: float = 0.1

    def __call__(self, step: Any) -> Any:
        return self.lr * self.gamma ** (step // self.every)


class exponential(Schedule):
    """Multiplied by `gamma` at each step."""

    lr: float
    gamma: float

    def __call__(self, step: Any) -> Any:
        return self.lr * self.gamma**step


class one_cycle(Schedule):
    """From `lr / start_divisor` up to `lr` in the share `rise`, then far down. Smith (2018)."""

    lr: float
    steps: int
    rise: float = 0.3
    start_divisor: float = 25.0
    final_divisor: float = 1e4

    def __call__(self, step: Any) -> Any:
        start, peak = self.lr / self.start_divisor, self.rise * self.steps - 1
        up = _glide(start, self.lr, step / max(peak, 1e-9))
        down = _glide(
            self.lr, start / self.final_divisor, (step - peak) / max(self.steps - 1 - peak, 1e-9)
        )
        return np.where(step < peak, up, down)[()]


class warmup(Schedule):
    """Rises in a line over `steps` steps to `lr`: a number, or a schedule that starts there."""

    lr: float | Callable[[int], float]
    steps: int

    def __call__(self, step: Any) -> Any:
        rate = rates(self.lr, np.maximum(step - self.steps, 0))
        return rate * np.minimum((step + 1) / self.steps, 1)


def rates(lr: Any, steps: Any) -> Any:
    """The learning rate at each of `steps`, from a number, a schedule or any function."""
    if isinstance(lr, Schedule):
        return lr(steps)
    return np.vectorize(lambda step: lr(int(step)), otypes=[float])(steps) if callable(lr) else lr
