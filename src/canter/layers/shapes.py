"""Layers that only rearrange or drop values."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter import checks
from canter.graph import ops
from canter.graph.tensor import ShapeError, Tensor
from canter.graph.trace import active
from canter.layers import limits
from canter.layers.base import Layer


class Flatten(Layer):
    """Each sample as a vector, in C order.

    With `keep_batch=False` a call gives one vector for the whole batch, as HorseML does.
    """

    keep_batch: bool = True

    def check(self) -> None:
        self.keep_batch = checks.flag(self.keep_batch, "keep_batch")

    def forward(self, x: Tensor) -> Tensor:
        active().merges_batch |= not self.keep_batch
        return x.reshape(-1)


class Reshape(Layer):
    """Each sample in another shape, in C order with channels first. One length may be -1.

    With `flat=True` it refuses samples of several axes.
    """

    shape: tuple[int, ...]
    flat: bool = False

    def __init__(self, *shape: Any, flat: bool = False) -> None:
        packed = len(shape) == 1 and isinstance(shape[0], tuple | list)
        self.shape = tuple(shape[0]) if packed else shape
        self.flat = flat
        self.__post_init__()

    def check(self) -> None:
        self.shape = tuple(checks.whole(size, "A length", -1) for size in self.shape)
        self.flat = checks.flag(self.flat, "flat")
        if 0 in self.shape or self.shape.count(-1) > 1:
            raise ValueError(f"Lengths must be positive, and one may be -1, but are {self.shape}.")
        limits.check_sample(tuple(map(abs, self.shape)))

    def forward(self, x: Tensor) -> Tensor:
        if self.flat and x.ndim > 1:
            raise ShapeError(f"expected flat samples, but got shape {x.shape}. Flatten them first")
        return x.reshape(*self.shape)

    def takes_single(self, paired: bool) -> bool | None:
        return True if abs(math.prod(self.shape)) > 1 else None

    def __repr__(self) -> str:
        return f"Reshape({', '.join(map(str, self.shape))}{', flat=True' * self.flat})"


class Columns(Layer):
    """Some of the features or channels. A single number, not in a list, drops that axis."""

    indices: int | Sequence[int]

    def check(self) -> None:
        given = np.asarray(self.indices)
        if given.dtype.kind not in "iu" or given.ndim > 1:
            raise TypeError(
                f"Columns takes a whole number or a list of them, not {self.indices!r}."
            )
        self.indices = tuple(given.tolist()) if given.ndim else operator.index(given)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.indices, int):
            return ops.take(x, [self.indices]).reshape(*x.shape[1:])
        return ops.take(x, self.indices)

    def takes_single(self, paired: bool) -> bool:
        return True


class Dropout(Layer):
    """In training, zeroes each value with probability `p` and scales the rest by `1 / (1 - p)`."""

    random_alone = True

    p: float

    def check(self) -> None:
        self.p = checks.number(self.p, "p", 0, 1)

    def forward(self, x: Tensor) -> Any:
        if not (active().random and self.p):
            return x
        return np.where(ops.noise(x.shape) < self.p, 0, x * (1 / (1 - self.p) if self.p < 1 else 0))
