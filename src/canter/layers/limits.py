"""Bounds on sizes that no data or weights in memory vouch for.

A few bytes of settings, mistyped or from a damaged file, could otherwise ask for all memory. The
bounds hold for every layer, so a model that can be made can also be loaded.
"""

import math
from collections.abc import Iterable

from canter.graph.tensor import ShapeError
from canter.memory import Shape

MOST_VALUES = 1 << 28
"""In one sample, and in the weights of a layer whose size is inferred."""
MOST_SETTING = 1 << 24
"""For a stride, the area of a padded window, and an unsized layer's weights for each input."""


def check_setting(size: int, what: str) -> None:
    if size > MOST_SETTING:
        raise ValueError(f"{what} is {size:,}, but may be at most {MOST_SETTING:,}.")


def check_sample(shape: Shape) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise ShapeError(f"samples of shape {shape} have more than {MOST_VALUES:,} values")


def check_inferred(shapes: Iterable[Shape]) -> None:
    if (count := sum(map(math.prod, shapes))) > MOST_VALUES:
        raise ShapeError(
            f"this data would give it {count:,} weights. If so many are meant, state its input size"
        )
