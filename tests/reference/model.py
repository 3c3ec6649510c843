"""A float64 copy of a network, which computes outputs, gradients and steps by itself."""

from collections import defaultdict

import numpy as np

from reference import optimizers, tape
from reference.functions import LOSSES
from reference.layers import LAYERS
from reference.tape import Value


class Run:
    """One pass through the layers. In training, `noise(shape)` gives each random layer's draw."""

    def __init__(self, model, batch_statistics=False, noise=None):
        self.state, self.layout = dict(model.state), model.network.layout
        self.batch_statistics, self.noise = batch_statistics, noise
        self.values = {parameter: Value(array) for parameter, array in self.state.items()}
        self.frozen, self.learning = False, {}

    def __call__(self, layer, x):
        outside, self.frozen = self.frozen, self.frozen or not layer.trainable
        own = getattr(type(layer), "reference", None)
        result = own(layer, self, x) if own else LAYERS[type(layer).__name__](self, layer, x)
        self.frozen = outside
        return result

    def parameter(self, layer, name):
        parameter = layer.state()[name]
        if not self.frozen:
            self.learning[parameter] = self.values[parameter]
        return self.values[parameter]


class Model:
    """Arrays have the batch first and the channels second, whatever the network's layout."""

    def __init__(self, network):
        self.network, self.keys, self.steps = network, network.state(), 0
        self.state = {p: p.array.astype(np.float64) for p in self.keys.values()}
        self.memories = defaultdict(lambda: defaultdict(float))

    def arrays(self):
        """Weights and running statistics, by key."""
        return {key: self.state[parameter] for key, parameter in self.keys.items()}

    def outputs(self, x):
        return Run(self)(self.network, Value(x)).data

    def vjp(self, x, cotangent):
        run, x = Run(self), Value(x)
        learned = self._learned(run)
        change, *found = tape.gradients(run(self.network, x), cotangent, [x, *learned.values()])
        return change, dict(zip(learned, found))

    def gradients(self, x, y, loss, weights=1):
        run = Run(self, batch_statistics=True)
        mean, learned = self._loss(run, x, y, loss, weights), self._learned(run)
        return mean.data.item(), dict(zip(learned, tape.gradients(mean, 1, [*learned.values()])))

    def step(self, x, y, loss, optimizer, weights=1, noise=None):
        run = Run(self, batch_statistics=True, noise=noise)
        mean = self._loss(run, x, y, loss, weights)
        new = optimizers.updated(
            optimizer,
            self.steps,
            [value.data for value in run.learning.values()],
            tape.gradients(mean, 1, [*run.learning.values()]),
            [self.memories[parameter] for parameter in run.learning],
        )
        self.state, self.steps = run.state | dict(zip(run.learning, new)), self.steps + 1
        return mean.data.item()

    def _learned(self, run):
        return {key: run.values[p] for key, p in self.keys.items() if p.learned}

    def _loss(self, run, x, y, loss, weights):
        output = run(self.network, Value(x))
        elements = LOSSES[loss.name](output, np.asarray(y, np.float64), **loss.traced.settings)
        return (elements.reshape(len(x), -1).mean(1) * np.reshape(weights, (-1, 1))).mean(0)
