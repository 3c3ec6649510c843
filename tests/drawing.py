"""Whole networks, with their data and their way of training, drawn from a seed."""

import math

import numpy as np
from drawn_layers import DrawnAttention, DrawnCosine, DrawnGate, DrawnShuffle
from reference.windows import axes_of

import canter as ct
from canter.optimizers.base import OPTIMIZERS

SETTINGS = {
    "alpha": [0.2, 1.5],
    "approximate": ["none", "tanh"],
    "beta": [0.5],
    "delta": [0.3],
    "label_smoothing": [0.1],
    "lambd": [0.2],
    "offset": [2.5],
    "q": [0.9],
    "theta": [0.1],
}
INPUT_TYPES = ["f4", "f4", "f4", "f8", "f8", "f2", ">f4", ">f8", "u1", "i1", ">i2", "i4", "i8", "?"]
CATEGORIES = 7


class Chance:
    def __init__(self, *seed):
        self.random = np.random.default_rng(seed)

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def one_of(self, *options):
        return options[self.between(0, len(options) - 1)]

    def happens(self, probability):
        return self.random.random() < probability

    def varied(self, function):
        """An activator or a loss, perhaps with other settings than its defaults."""
        names = [name for name in function.traced.defaults if name in SETTINGS]
        chosen = {name: self.one_of(*SETTINGS[name]) for name in names if self.happens(0.5)}
        return function.with_settings(**chosen)


class Architect(Chance):
    """Stacks layers, and keeps track of the shape of a sample."""

    def __init__(self, seed, shape, layout):
        super().__init__(seed, 1)
        self.shape, self.layout, self.layers = shape, layout, []

    def add(self, layer, shape=None):
        self.layers.append(layer)
        self.shape = shape or self.shape
        if not isinstance(layer, ct.Activator | list) and layer.state() and self.happens(0.07):
            layer.trainable = False

    def activator(self):
        name = self.one_of("relu", "identity", *[self.one_of(*ct.activators)] * 3)
        special = {"prelu": ct.prelu, "rrelu": ct.rrelu}
        return special[name]() if name in special else self.varied(ct.activators[name])

    def bias(self):
        return {"set_b": None} if self.happens(0.15) else {}

    def per_axis(self, low, high):
        return tuple(self.between(low, high) for _ in self.shape[1:])

    def padding(self, most):
        uneven = tuple((self.between(0, n), self.between(0, n)) for n in most)
        return self.one_of(0, min(1, *most), ct.KeepSize, uneven)

    def slide(self, layer, channels):
        """Add a layer with a window, unless that is larger than the input."""
        sizes = [axis.outputs for axis in axes_of(layer, self.shape[1:], self.layout)]
        if min(sizes) > 0:
            self.add(layer, (channels, *sizes))

    def conv(self):
        channels = self.shape[0]
        groups = self.one_of(*(n for n in (1, 1, 1, 2, 3, channels) if channels % n == 0))
        outputs = groups * self.between(1, max(20 // groups // self.one_of(1, 3), 2))
        geometry = {
            "stride": self.one_of(1, 1, 2, self.per_axis(1, 3)),
            "dilation": self.one_of(1, 1, 1, self.per_axis(1, 3)),
            "padding": self.padding(self.per_axis(1, 3)),
            "groups": groups,
        }
        kernel, activator = self.per_axis(1, 5), self.activator()
        self.slide(
            ct.Conv(kernel, channels, outputs, activator, **geometry, **self.bias()), outputs
        )

    def deep_conv(self):
        """The kind that vision networks are made of, and that has kernels of its own."""
        outputs = self.one_of(16, 32, self.between(16, 48))
        padding = self.one_of(1, ct.KeepSize, self.padding((2, 2)))
        layer = ct.Conv((3, 3), self.shape[0], outputs, self.activator(), padding=padding)
        self.slide(layer, outputs)

    def pool(self):
        kernel = self.one_of(self.per_axis(2, 2), self.per_axis(1, 4))
        stride = self.one_of(None, None, self.per_axis(1, 3))
        padding = self.one_of(0, self.padding([size - 1 for size in kernel]))
        kind = self.one_of(ct.MaxPool, ct.MaxPool, ct.MeanPool)
        self.slide(kind(kernel, stride=stride, padding=padding), self.shape[0])

    def linear(self, outputs, activator, inputs=None):
        """A layer that changes only the number of features or channels."""
        inputs = inputs or self.shape[0]
        if len(self.shape) == 1:
            return ct.Dense(inputs, outputs, activator, **self.bias())
        return ct.Conv(self.per_axis(1, 3), inputs, outputs, activator, padding=ct.KeepSize)

    def widen(self, outputs, activator):
        self.add(self.linear(outputs, activator), (outputs, *self.shape[1:]))

    def dense(self):
        outputs = self.one_of(self.between(1, 20), self.between(1, 150), 32, 64)
        self.widen(outputs, self.activator())

    def batch_norm(self):
        self.add(ct.BatchNorm(self.shape[0], self.activator(), momentum=self.one_of(0.1, 0.6)))

    def layer_norm(self):
        self.add(ct.LayerNorm(self.shape[-self.between(1, len(self.shape)) :]))

    def standardize(self, centre=0.0, spread=1.0):
        count = self.one_of(1, self.shape[0])
        mean, std = self.random.normal(size=count), self.random.uniform(0.7, 2, count)
        self.add(ct.Standardize(centre + spread * mean, spread * std))

    def dropout(self):
        self.add(ct.Dropout(self.one_of(0.125, 0.5)))

    def bare_activator(self):
        self.layers.append(self.one_of(self.activator(), self.activator(), ct.softmax))

    def residual(self):
        outputs = self.one_of(self.shape[0], self.shape[0], self.between(1, 12))
        shortcut = None if outputs == self.shape[0] else self.linear(outputs, ct.identity)
        before = self.one_of([], [], [ct.LayerNorm(self.shape[-1])], [ct.BatchNorm(self.shape[0])])
        layer = ct.Residual(*before, self.linear(outputs, self.activator()), shortcut=shortcut)
        self.add(layer, (outputs, *self.shape[1:]))

    def concat(self):
        width, picked = self.between(1, 20), self.between(1, 5)
        columns = ct.Columns(self.random.integers(-self.shape[0], self.shape[0], picked))
        branches = [self.linear(width, self.activator()), columns][:: self.one_of(1, -1)]
        self.add(ct.Concat(*branches), (width + picked, *self.shape[1:]))

    def shared(self):
        layer = self.linear(self.shape[0], self.activator())
        layer = self.one_of(layer, layer, ct.Network(layer), ct.BatchNorm(self.shape[0]))
        self.add(layer)
        self.add(self.one_of(layer, ct.Residual(ct.tanh, layer)))

    def users(self):
        self.add(self.one_of(DrawnShuffle(), DrawnAttention(self.between(0, len(self.shape) - 1))))

    def users_product(self):
        width = self.between(1, 40)
        if self.happens(0.5):
            self.add(DrawnGate(self.shape[0], width))
        else:
            self.add(DrawnCosine(self.shape[0], width), (width,))

    def extra(self, probability):
        """Perhaps one of the layers that suit samples of any shape."""
        options = [self.batch_norm, self.dropout, self.residual] * 2
        options += [self.layer_norm, self.standardize, self.bare_activator, self.concat]
        options += [self.shared, self.users, *[self.users_product] * (len(self.shape) == 1)]
        if self.happens(probability):
            self.one_of(*options)()

    def flatten(self):
        if len(self.shape) > 1 and self.happens(0.3):
            self.add(ct.GlobalMeanPool(), self.shape[:1])
        elif len(self.shape) > 1:
            self.add(self.one_of(ct.Flatten(), ct.Reshape(-1)), (math.prod(self.shape),))

    def embed(self, columns):
        """Look up the first `columns` of the input, and keep the others."""
        size, rest = self.between(1, 20), self.shape[0] - columns
        table = ct.Embedding(CATEGORIES + self.one_of(0, 0, 300), size)
        if not rest:
            self.add(table, (columns, size))
            return
        looked_up = [ct.Columns(range(columns)), table, ct.Flatten()]
        branches = [looked_up, ct.Columns(range(columns, columns + rest))]
        if self.happens(0.3):
            branches, columns = [*branches, [ct.Columns(0), table]], columns + 1
        self.add(ct.Concat(*branches), (columns * size + rest,))


class Case(Chance):
    """A network, and all that decides how it is run. `data` draws arrays for it."""

    def __init__(self, seed):
        super().__init__(seed, 0)
        self.seed = seed
        self.family = self.one_of(*["table"] * 7, *["signal"] * 3, *["image"] * 6, "deep", "wide")
        self.dtype = np.dtype("f4" if self.family == "deep" else self.one_of("f4", "f8"))
        self.layout = self.one_of("BCHW", "BCHW", "BHWC", "WHCB")
        self.input_type = np.dtype(self.one_of(*INPUT_TYPES))
        self.shape, self.batch = self._sizes()
        self.categorical, self.centre, self.spread = 0, 0, 1
        self.loss = self.varied(
            self.one_of(ct.cross_entropy, *[self.one_of(*ct.losses.values())] * 2)
        )
        self.network, self.output_shape = self._network()
        self.optimizer = self._optimizer()
        self.labelled = self.loss.name == "cross_entropy" and self.happens(0.7)
        self.weighted, self.shuffled = self.happens(0.3), self.happens(0.5)
        self.epochs = 1 if self.family in ("deep", "wide") else self.one_of(1, 1, 2)
        self.rows = self.batch * (3 - self.epochs) + self.between(0, self.batch - 1)
        self.storage = [self.one_of("C", "C", "F", "strided", "reversed") for _ in "xy"]

    def _sizes(self):
        """The shape of a sample, and the rows in a batch."""
        between = self.between
        batch = self.one_of(1, between(2, 8), between(9, 40), between(9, 70), 16, 32, 64)
        if self.family == "deep":
            return (between(16, 48), between(8, 20), between(8, 20)), self.one_of(
                16, between(16, 33)
            )
        if self.family == "wide":
            return (between(200, 800),), self.one_of(batch, between(100, 300))
        if self.family == "table":
            features = self.one_of(between(1, 8), between(1, 70))
            return (features,), self.one_of(batch, batch, between(100, 3000))
        sizes = [between(1, 40)] if self.family == "signal" else [between(2, 14), between(2, 14)]
        return (between(1, 6), *sizes), between(100, 300) if self.happens(0.1) else batch

    def _network(self):
        plan = Architect(self.seed, self.shape, self.layout)
        self._open(plan)
        if self.family == "deep":
            plan.deep_conv()
            self.one_of(plan.deep_conv, plan.batch_norm, plan.pool, plan.pool)()
        for _ in range(self.between(1, 2) if self.family in ("signal", "image") else 0):
            plan.conv()
            plan.extra(0.35)
            if self.happens(0.5):
                plan.pool()
        if self.family == "deep" or self.happens(0.85):
            plan.flatten()
        if self.family == "wide":
            plan.widen(self.one_of(256, 512, self.between(200, 700)), plan.activator())
        for _ in range(self.between(0, 2) if self.family in ("table", "wide") else 0):
            (plan.dense if len(plan.shape) == 1 else plan.conv)()
            plan.extra(0.6)
        self._close(plan)
        network = ct.Network(*plan.layers, seed=self.seed, dtype=self.dtype, layout=self.layout)
        for key, parameter in network.state().items():
            parameter.assign(self._values(key, parameter.shape))
        return network, plan.shape

    def _open(self, plan):
        """The layers that read the caller's array in ways of their own."""
        if self.family == "table" and self.happens(0.25):
            self.categorical = self.between(1, min(self.shape[0], 5))
            plan.embed(self.categorical)
        elif self.happens(0.2) and self.input_type.kind != "b":
            far = self.input_type.itemsize == 8
            self.centre, self.spread = (1.7e9, 1000) if far else (60, 15)
            plan.standardize(self.centre, self.spread)
        elif self.family in ("signal", "image") and self.happens(0.1):
            plan.pool()
        elif self.family != "deep":
            plan.extra(0.15)

    def _close(self, plan):
        links = {
            "cross_entropy": (ct.identity, ct.identity, ct.softmax),
            "binary_cross_entropy": (ct.identity, ct.sigmoid),
            "poisson": (ct.exp, ct.softplus),
        }
        least = 2 if self.loss.name == "cross_entropy" else 1
        outputs = self.one_of(least, 10, self.between(least, 20))
        link = self.one_of(*links.get(self.loss.name, (ct.identity, plan.activator())))
        plan.widen(outputs, link)
        plan.layers[-1].trainable = True

    def _values(self, key, shape):
        """No parameter is 0 or 1, as that would hide its being forgotten."""
        if key.endswith("running_var") or (len(shape) == 1 and key.endswith("weight")):
            return self.random.uniform(0.5, 1.3, shape)
        return self.random.normal(size=shape) * 0.7 / math.sqrt(max(math.prod(shape[1:]), 4))

    def _optimizer(self):
        kind = self.one_of(*OPTIMIZERS.values())
        # With the usual 1e-8, the rounding error of a gradient of 0 would become a whole step.
        options = {"eps": 1e-3} if hasattr(kind(), "eps") else {}
        lr = 0.002 if options else 0.03 / math.sqrt(math.prod(self.shape))
        options["lr"] = self.one_of(lr, lr, lambda step: lr / (1 + step))
        options["weight_decay"] = self.one_of(0, 0.1)
        options["clip_norm"] = self.one_of(None, None, None, self.one_of(0.1, 50))
        if kind is ct.Momentum:
            options["nesterov"] = self.happens(0.5)
        return kind(**options)

    def data(self, number):
        """Inputs, targets, sample weights and a cotangent, each with the batch first."""
        random = np.random.default_rng((self.seed, 2, number))
        x = self.centre + self.spread * random.normal(size=(self.rows, *self.shape)).clip(-4, 4)
        if self.categorical:
            x[:, : self.categorical] = random.integers(0, CATEGORIES, (self.rows, self.categorical))
        x = x > 0 if self.input_type.kind == "b" else abs(x) if self.input_type.kind == "u" else x
        weights = random.uniform(0.2, 3, self.rows) * (np.arange(self.rows) % 5 != 4)
        cotangent = random.normal(size=(self.rows, *self.output_shape)).astype(self.dtype)
        return x.astype(self.input_type), self._targets(random), weights, cotangent

    def _targets(self, random):
        name, shape = self.loss.name, (self.rows, *self.output_shape)
        if self.labelled:
            return random.integers(0, shape[1], (self.rows, *shape[2:]))
        if name == "poisson" or "hinge" in name:
            return random.integers(0, 5 if name == "poisson" else 2, shape, np.int32)
        if "cross_entropy" in name:
            shares = random.uniform(0.01, 1, shape)
            return shares / shares.sum(1, keepdims=True) if name == "cross_entropy" else shares
        return random.normal(size=shape).astype(self.dtype)

    def __repr__(self):
        frozen = [prefix for prefix, layer in self.network.walk() if not layer.trainable]
        hidden = ("random", "network")
        facts = ", ".join(f"{k}={v}" for k, v in vars(self).items() if k not in hidden)
        return f"{self.network}\n{facts}, frozen={frozen}"
