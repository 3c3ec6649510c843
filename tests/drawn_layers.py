"""Users' layers that exercise the public array operations, each beside its naive twin."""

import numpy as np
from reference import functions
from reference.tape import concatenate

import canter as ct


class DrawnGate(ct.Layer):
    """One weight used twice, once transposed, and an inner layer."""

    features: int
    hidden: int

    def build(self):
        self.weight = ct.Parameter((self.hidden, self.features), "Xavier")
        self.opening = ct.Dense(self.features, self.hidden, ct.sigmoid)

    def forward(self, x):
        hidden = ct.ops.product(x, self.weight) * self.opening(x)
        return ct.ops.product(hidden, self.weight.transpose())

    def reference(self, run, x):
        weight = run.parameter(self, "weight")
        return (x @ weight.transpose(1, 0) * run(self.opening, x)) @ weight


class DrawnCosine(ct.Layer):
    """A product with a weight that is itself computed."""

    inputs: int
    outputs: int

    def build(self):
        self.weight = ct.Parameter((self.outputs, self.inputs), "Xavier")

    def forward(self, x):
        lengths = np.sqrt((self.weight**2).sum(1, keepdims=True) + 0.1)
        return ct.ops.product(x, self.weight / lengths)

    def reference(self, run, x):
        weight = run.parameter(self, "weight")
        return x @ (weight * ((weight**2).sum(1) + 0.1) ** -0.5).transpose(1, 0)


class DrawnAttention(ct.Layer):
    """Reductions and broadcasts along one axis of the sample."""

    axis: int

    def build(self):
        self.gain = ct.Parameter((1,), 1.0)

    def forward(self, x):
        peak, mean = x.max(self.axis, keepdims=True), x.mean(self.axis, keepdims=True)
        return ct.ops.softmax(x) * np.tanh(peak) + self.gain * (x - ct.ops.detach(mean) / 2)

    def reference(self, run, x):
        axis = self.axis + 1
        highest = x.data == x.data.max(axis, keepdims=True)  # equal maxima share the gradient
        peak, mean = (x * (highest / highest.sum(axis, keepdims=True))).sum(axis), x.mean(axis)
        gain = run.parameter(self, "gain")
        return functions.softmax(x) * functions.tanh(peak) + gain * (x - mean.data / 2)


class DrawnShuffle(ct.Layer):
    """Moves that keep the shape: a transposition, a reshape, and a rotation of the first axis."""

    def forward(self, x):
        turned, length = x.transpose().reshape(*x.shape), x.shape[0]
        rolled = ct.ops.concat([ct.ops.take(x, [-1]), turned])
        ramp = ct.ops.positions(length).reshape(-1, *[1] * (x.ndim - 1)) / length
        return ct.ops.take(rolled, range(length)) + ramp * x

    def reference(self, run, x):
        turned, length = x.transpose(0, *range(x.ndim - 1, 0, -1)).reshape(*x.shape), x.shape[1]
        ramp = np.arange(length).reshape(-1, *[1] * (x.ndim - 2)) / length
        return concatenate([x[:, [-1]], turned])[:, :length] + ramp * x
