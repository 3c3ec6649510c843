"""`Parameter`: an array that a layer owns and that compiled programs point to."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from canter import checks, initializers
from canter.arrays import as_array
from canter.graph.nodes import Stored
from canter.graph.tensor import Tensor
from canter.graph.trace import active
from canter.locks import new_lock
from canter.memory import Array, Shape, allocate_copy

Initial = str | Callable[[Shape], ArrayLike] | ArrayLike

_drawing = new_lock()


class Parameter:
    """A layer's weight, or with `learned=False` other state, such as a running mean.

    `initial` is "Xavier", "He", "normal", a function of the shape, an array or a number.
    The values are drawn when first needed, and then stay at one address.
    """

    def __init__(self, shape: Shape, initial: Initial = 0.0, *, learned: bool = True) -> None:
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        self.shape = tuple(checks.whole(size, "A parameter's length") for size in sizes)
        self.learned = learned
        self.dtype: np.dtype[Any] = np.dtype(np.float32)
        self.seed: tuple[int, ...] | None = None
        """From the network. Without one, copies still draw alike, from `_entropy`."""
        self._entropy = int.from_bytes(os.urandom(8))
        self.pristine = initial is np.zeros
        """It was never given, assigned or updated."""
        self._array: Array | None = None
        self._unrounded: Array | None = None
        """What was given, kept while a float64 network may yet adopt the layer."""
        initializers.check(initial)
        given = not (isinstance(initial, str) or callable(initial)) and np.shape(initial)
        self._initial: Initial = self._checked(initial) if given else initial

    @property
    def array(self) -> Array:
        if self._array is None:
            with _drawing:
                if self._array is None:
                    self._set(self._draw())
        assert self._array is not None
        return self._array

    def _draw(self) -> Array:
        if isinstance(self._initial, str):
            generator = np.random.default_rng(self.seed or self._entropy)
            return initializers.draw(self._initial, self.shape, generator)
        if callable(self._initial):
            return self._checked(self._initial(self.shape))
        return np.broadcast_to(self._initial, self.shape)

    def _checked(self, values: Any, name: str = "This parameter") -> Array:
        array = as_array(values, name)
        if array.shape != self.shape and not array.size == 1 == math.prod(self.shape):
            raise ValueError(
                f"{name} has shape {self.shape}, but the values have shape {array.shape}."
            )
        return array.reshape(self.shape).copy("K")

    def _set(self, values: Array) -> None:
        self._unrounded, self._initial = values if self.seed is None else None, 0.0
        if self._array is None:
            self._array = allocate_copy(values, self.dtype)
        else:
            self._array[...] = values

    def assign(self, values: ArrayLike, name: str = "This parameter") -> None:
        self._set(self._checked(values, name))
        self.pristine = False

    def adopt(self, seed: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        """Join a network. Precision only ever rises; tells whether the array has moved."""
        old, given = self._array, self._unrounded
        self.seed, self._unrounded = seed, None
        if dtype.itemsize <= self.dtype.itemsize:
            return False
        self.dtype = dtype
        if old is not None:
            old.flags.writeable = False  # whoever holds it must not write in vain
            unchanged = given is not None and np.array_equal(given.astype(old.dtype), old)
            self._array = allocate_copy(given if unchanged and given is not None else old, dtype)
        return True

    def tensor(self) -> Tensor:
        known = active().known
        if self not in known:
            known[self] = Stored(self.shape, False, (), self.array)
        return Tensor.of(known[self])

    def stored(self) -> Stored:
        """This parameter's node in the graph that is being built."""
        node = self.tensor().expr.value
        assert isinstance(node, Stored)
        return node

    def __getstate__(self) -> dict[str, Any]:
        if callable(self._initial) and self._initial is not np.zeros:
            _ = self.array  # the function may be random, or one that pickle refuses
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._array is not None:
            self._array = allocate_copy(self._array, self.dtype)

    def __repr__(self) -> str:
        return f"Parameter({self.shape})"
