"""Learning rates that follow the step number, which counts from 0. Lengths are in steps."""

import dataclasses
from typing import Any, dataclass_transform

import numpy as np

from canter import checks

SCHEDULES: dict[str, type["Schedule"]] = {}


@dataclass_transform(frozen_default=True)
class Schedule:
    """A function of the step number that takes arrays too, and that model files can hold."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        SCHEDULES.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("steps", "every"):
                checks.whole(value, name)
            elif not callable(value):
                checks.number(value, name, 0)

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
        return self.lr * float(self.gamma) ** (step // self.every)


class exponential(Schedule):
    """Multiplied by `gamma` at each step."""

    lr: float
    gamma: float

    def __call__(self, step: Any) -> Any:
        return self.lr * float(self.gamma) ** step


class one_cycle(Schedule):
    """Up from `lr / start_divisor` to `lr` in the first share `rise`, then far down. Smith (2018)."""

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
    """Rises in a line over `steps` steps. Then it is `lr`: a number, or a schedule that starts there."""

    lr: float | Schedule
    steps: int

    def __call__(self, step: Any) -> Any:
        rate = rates(self.lr, np.maximum(step - self.steps, 0))
        return rate * np.minimum((step + 1) / self.steps, 1)


def rates(lr: Any, steps: Any) -> Any:
    """The learning rate at each of `steps`, from a number, a schedule or any function."""
    if isinstance(lr, Schedule):
        return lr(steps)
    return np.vectorize(lambda step: lr(int(step)), otypes=[float])(steps) if callable(lr) else lr
