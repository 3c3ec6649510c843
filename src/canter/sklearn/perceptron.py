"""The network of an MLP estimator, between the scaling of its inputs and that of its targets."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from canter.functions.activators import as_activator, exp
from canter.layers.base import Layer
from canter.layers.dense import Dense
from canter.layers.shapes import Dropout
from canter.memory import Array
from canter.network import Network
from canter.parameter import Parameter
from canter.sklearn.heads import Head
from canter.sklearn.rows import outputs
from canter.sklearn.scaling import Scaling

Pair = tuple[Array, Array]
"""A layer's weights and biases."""


@dataclass(frozen=True)
class Architecture:
    """The size, activation and dropout of each hidden layer, as the user gave them."""

    sizes: list[int]
    activations: list[Any]
    dropouts: list[float]
    output_gain: float

    @classmethod
    def of(cls, sizes: Any, activation: Any, dropout: Any) -> "Architecture":
        sizes = list(sizes) if isinstance(sizes, Iterable) else [sizes]
        if not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
            raise ValueError(f"hidden_layer_sizes must be > 0 and whole, but are {sizes}.")
        dropouts = _for_each(dropout, "dropout", len(sizes))
        if not all(0 <= share < 1 for share in dropouts):
            raise ValueError(f"dropout must be at least 0 and below 1, but is {dropout}.")
        activations = _for_each(activation, "activation", len(sizes))
        return cls(sizes, activations, dropouts, _gain(activations[-1] if sizes else activation))

    def layers(self, inputs: int, head: Head, random: np.random.RandomState) -> list[Layer]:
        layers: list[Layer] = []
        for size, given, dropout in zip(self.sizes, self.activations, self.dropouts):
            activation = as_activator("sigmoid" if given == "logistic" else given)
            if activation.state():  # what it learns must not reach the user's own object
                activation = copy.deepcopy(activation)
            layers.append(_drawn(inputs, int(size), activation, _gain(given), random))
            layers += [Dropout(dropout)] if dropout else []
            inputs = int(size)
        return [*layers, _drawn(inputs, head.outputs, head.ending, self.output_gain, random)]


def _for_each(given: Any, name: str, count: int) -> list[Any]:
    if not isinstance(given, list | tuple | np.ndarray):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries, but there are {count} hidden layers.")
    return list(given)


def _gain(activation: Any) -> float:
    return 2.0 if getattr(activation, "name", activation) in ("logistic", "sigmoid") else 6.0


def _drawn(inputs: int, size: int, activation: Any, gain: float, random: Any) -> Dense:
    """With the weights that scikit-learn draws from the same random state."""
    bound = np.sqrt(gain / (inputs + size))
    weight, bias = (random.uniform(-bound, bound, shape) for shape in [(inputs, size), size])
    return Dense(inputs, size, activation, set_w=weight.T, set_b=bias)


class Perceptron:
    """`core` gives scaled targets. `network` shares its layers, and gives the user's units."""

    def __init__(
        self,
        layers: Sequence[Layer],
        dtype: np.dtype[Any],
        inputs: Scaling | None,
        targets: Scaling | None,
    ) -> None:
        self.inputs, self.targets = inputs, targets
        self.dense = [layer for layer in layers if isinstance(layer, Dense)]
        self.network = self.core = Network(
            *([inputs.layer()] if inputs else []), *layers, dtype=dtype
        )
        if targets:
            self.network = Network(*self.core, targets.inverse_layer(), dtype=dtype)
        self.network.standing.sample_shape = (self.dense[0].weight.shape[1],)
        self._written: dict[int, tuple[Pair, Pair]] = {}
        """What `write` was given for a scaled layer, and what the layer made of it."""

    def outputs(self, X: Any) -> Array:
        """As `network` gives them, but float32 cannot round a large shift here."""
        values = outputs(self.core, X)
        return self.targets.undo(values) if self.targets else values

    def hidden(self, layer: int) -> Network:
        """The part of the network that ends in that hidden layer."""
        hidden = self.dense[:-1]
        if not -len(hidden) <= layer < len(hidden):
            raise ValueError(f"layer is {layer}, but there are {len(hidden)} hidden layers.")
        return self.core[: list(self.core).index(hidden[layer]) + 1]

    def _scalings(self, place: int) -> tuple[Scaling | None, Scaling | None]:
        last = place == len(self.dense) - 1
        return self.inputs if place == 0 else None, self.targets if last else None

    def read(self, place: int) -> Pair:
        """A layer's coefficients and intercepts in the user's units.

        They are the layer's own arrays, or read-only where a scaling is folded into them.
        """
        layer, (before, after) = self.dense[place], self._scalings(place)
        weight, bias = layer.weight.T, layer.bias
        if before:
            weight = weight / before.scale[:, None]
            bias = bias - before.shift @ weight
        if after:
            factor, offset = self._output_map(after)
            weight, bias = weight * factor, bias * factor + offset
        if written := self._written.get(place):
            # A large shift magnifies the layer's rounding, which must not come back out: the
            # coefficients may be waiting for their intercepts, or the other way round.
            given, rounded = written
            if all(map(np.array_equal, rounded, (layer.weight, layer.bias))):
                weight, bias = given
        if before or after:
            dtype = max(scaling.dtype for scaling in (before, after) if scaling)
            weight, bias = weight.astype(dtype), bias.astype(dtype)
            weight.flags.writeable = bias.flags.writeable = False
        return weight, bias

    def write(self, place: int, weight: Array, bias: Array) -> None:
        """The reverse of `read`."""
        layer, (before, after) = self.dense[place], self._scalings(place)
        given = weight, bias
        if after:
            factor, offset = self._output_map(after)
            weight, bias = weight / factor, (bias - offset) / factor
        if before:
            weight, bias = weight * before.scale[:, None], bias + before.shift @ weight
        self._replace(layer, "weight", weight.T)
        self._replace(layer, "bias", bias)
        if before or after:
            self._written[place] = given, (layer.weight.copy(), layer.bias.copy())

    def _replace(self, layer: Dense, name: str, values: Array) -> None:
        """In new memory: the user may have kept the old array, to put it back later."""
        old = layer.state()[name]
        if np.array_equal(old.array, values):
            return
        setattr(layer, name, new := Parameter(old.shape, values))
        for network in (self.core, self.network):
            network.programs()  # gives it the network's type
            if (optimizer := network.optimizer) and old in optimizer.memory:
                optimizer.settle()
                optimizer.memory[new] = optimizer.memory.pop(old)

    def _output_map(self, targets: Scaling) -> tuple[Any, Array]:
        """The targets' scaling, moved in front of the last activation."""
        if self.dense[-1].activation is exp:
            return 1.0, np.log(targets.scale)
        return targets.scale, targets.shift

    def arrays(self, kind: int) -> list[Array]:
        """All coefficients (`kind` 0) or all intercepts (1)."""
        return [self.read(place)[kind] for place in range(len(self.dense))]

    def assign(self, kind: int, arrays: Iterable[Any]) -> None:
        pairs = [list(self.read(place)) for place in range(len(self.dense))]
        new = [np.array(array, np.float64) for array in arrays]
        wanted, given = [pair[kind].shape for pair in pairs], [array.shape for array in new]
        if given != wanted:
            raise ValueError(f"The arrays must have the shapes {wanted}, but have {given}.")
        for place, (pair, array) in enumerate(zip(pairs, new)):
            if not np.array_equal(pair[kind], array):
                pair[kind] = array
                self.write(place, *pair)


class Arrays(list[Array]):
    """A list that passes assignments to its items on to the network."""

    def __init__(self, perceptron: Perceptron, kind: int) -> None:
        super().__init__(perceptron.arrays(kind))
        self._perceptron, self._kind = perceptron, kind

    def __setitem__(self, index: Any, value: Any) -> None:
        changed = self._perceptron.arrays(self._kind)  # this list may predate more training
        changed[index] = value
        self._perceptron.assign(self._kind, changed)
        super().__setitem__(slice(None), self._perceptron.arrays(self._kind))

    def __reduce__(self) -> Any:
        return list, (list(self),)
