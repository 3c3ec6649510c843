"""Training jobs: a network, a batch size and an amount of data."""

from dataclasses import dataclass, replace
from math import ceil

from benchmarks.networks import (
    Conv,
    Layers,
    MaxPool,
    Shape,
    dense_stack,
    forward_flops,
    with_head,
)

LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Workload:
    """One timed call trains `layers` on `rows` samples for `epochs`, by cross-entropy and Adam."""

    sample: Shape
    layers: Layers
    batch: int
    rows: int
    epochs: int = 1
    dtype: str = "float32"

    @property
    def steps(self) -> int:
        return self.epochs * ceil(self.rows / self.batch)

    @property
    def step_flops(self) -> int:
        """A forward pass and two gradients, but no gradient for the data."""
        forward = forward_flops(self.layers, self.sample)
        return self.batch * (3 * forward - forward_flops(self.layers[:1], self.sample))

    def using(self, **changes: int | str) -> "Workload":
        return replace(self, **changes)


def perceptron(*widths: int, batch: int, steps: int, activation: str = "relu") -> Workload:
    return Workload(widths[:1], dense_stack(*widths, activation=activation), batch, batch * steps)


def headed(sample: Shape, body: Layers, *widths: int, batch: int, steps: int) -> Workload:
    return Workload(sample, with_head(sample, body, *widths), batch, batch * steps)


def same_size(kernel: Shape, inputs: int, outputs: int, activation: str = "relu") -> Conv:
    return Conv(kernel, inputs, outputs, activation, keep_size=True)


POOL = MaxPool((2, 2))
LENET = (Conv((5, 5), 1, 6, "relu"), POOL, Conv((5, 5), 6, 16, "relu"), POOL)
VGG = (
    *(same_size((3, 3), 3, 32), same_size((3, 3), 32, 32), POOL),
    *(same_size((3, 3), 32, 64), same_size((3, 3), 64, 64), POOL),
)
SIGNAL = (same_size((5,), 6, 32), MaxPool((2,)), same_size((5,), 32, 64), MaxPool((2,)))

WORKLOADS = {
    "tiny": perceptron(24, 32, 16, 2, batch=32, steps=1000, activation="tanh"),
    "fullbatch": perceptron(4, 32, 16, 4, batch=10_000, steps=20, activation="tanh"),
    "tabular": perceptron(64, 128, 64, 10, batch=128, steps=400),
    "mnist": perceptron(784, 256, 128, 10, batch=64, steps=200),
    "wide": perceptron(1024, 1024, 1024, 10, batch=256, steps=16),
    "lenet": headed((1, 28, 28), LENET, 120, 84, 10, batch=64, steps=50),
    "vgg": headed((3, 32, 32), VGG, 128, 10, batch=64, steps=6),
    "signal": headed((6, 128), SIGNAL, 64, 6, batch=32, steps=60),
}
