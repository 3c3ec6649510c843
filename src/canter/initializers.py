"""How weights start."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from canter.arrays import as_array
from canter.memory import Array, Shape

if TYPE_CHECKING:
    from numpy.random import Generator

_VARIANCES: dict[str, Callable[[int, int], float]] = {
    "xavier": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
    "he": lambda fan_in, fan_out: 2 / fan_in,
    "normal": lambda fan_in, fan_out: 1,
}


def check(initial: Any) -> None:
    if not isinstance(initial, str):
        if not callable(initial):
            as_array(initial, "The start of a parameter")
    elif initial.lower() not in _VARIANCES:
        raise ValueError(
            'Weights start as "Xavier", "He", "normal", a function of the shape or an array, '
            f"not {initial!r}."
        )


def draw(name: str, shape: Shape, generator: "Generator") -> Array:
    """Normal numbers for a weight of shape `(outputs, inputs, *kernel)`."""
    fan_in, fan_out = math.prod(shape[1:]), math.prod(shape[:1] + shape[2:])
    return generator.normal(0, math.sqrt(_VARIANCES[name.lower()](fan_in, fan_out)), shape)
