"""The networks that both exporters must reproduce, with canter's own outputs."""

from functools import cache

import numpy as np

import canter as ct
from canter.arrays import from_batch_first, to_batch_first
from canter.files.classes import LAYERS

ROWS = 37
EDGES = [(layout, dtype) for layout in ("BCHW", "BHWC", "WHCB") for dtype in ("float32", "float64")]
TOLERANCES = {"float32": 1e-5, "float64": 1e-12}
IMAGE, SIGNAL = (4, 7, 6), (4, 9)


@ct.activator
def snake(x, a=1.0):
    return x + np.sin(a * x) ** 2 / a


@ct.activator
def every_primitive(x):
    size = abs(x) + 0.5
    outside = ~((x > -1) & (x <= 1)) | (x == 0)
    smooth = np.tanh(x) + ct.sigmoid(x) - ct.softplus(-x) + ct.erf(x) + ct.gelu(x, "none")
    growing = np.exp(np.minimum(x, 1)) + np.expm1(-size) + np.log(size) * np.log1p(size)
    rest = np.sqrt(size) + size**0.3 + np.sin(x) / size + np.maximum(np.cos(x), 0)
    return np.where(outside, smooth + growing, rest)


class EveryOperation(ct.Layer):
    """A user's layer of the operations that no built-in one uses in this way."""

    def build(self):
        self.inner = ct.Conv((2, 3), 4, 4, ct.tanh, padding=ct.KeepSize)
        self.mixing = ct.Parameter((2, 6), "normal")
        self.token = ct.Parameter((1, 3), "normal")

    def forward(self, x):
        image = self.inner(x) * np.linspace(1, 2, 6) + ct.ops.positions(7).reshape(7, 1)
        spaced = ct.Window((2, 2), (1, 2), (2, 1), ((1, 0), (0, 1)))
        pooled = ct.ops.pool(image, spaced, "max") - ct.ops.pool(image, spaced, "mean")
        flat = pooled.transpose(2, 0, 1).max(2).mean(0) + ct.ops.detach(x.mean())
        mixed = ct.ops.convolve(flat, np.tanh(self.mixing).transpose(), ct.Window(), groups=2)
        rows = ct.ops.concat([mixed.reshape(2, 3), self.token / self.token.max()])
        return ct.ops.take(rows, [2, 0, 0, 1]) * (x.sum() > 0)


class Total(ct.Layer):
    def forward(self, x):
        return x.sum()


def _twice(layer):
    return [layer, ct.tanh, layer]


def _categories_beside_numbers():
    embedded = [ct.Columns([0, 2]), ct.Embedding(5, 3), ct.Flatten()]
    numeric = [ct.Columns([1]), ct.Standardize(2, 3), ct.Dense(1, 2)]
    return [ct.Concat(embedded, numeric, ct.Columns(1)), ct.Dense(9, 2)]


# Each case: the shape of a sample with its channels first, and a function that makes the layers.
# Square settings would hide a mix-up of the axes, so most are not.
LAYER_CASES = {
    "dense": ((5,), lambda: [ct.Dense(5, 4, ct.relu), ct.Dropout(0.5), ct.Dense(4, 3, set_b=None)]),
    "shared": ((3,), lambda: _twice(ct.Dense(3, 3))),
    "softmax": (IMAGE, lambda: [ct.softmax]),
    "conv": (IMAGE, lambda: [ct.Conv((3, 2), 4, 6, ct.elu, stride=(2, 1), padding=(1, 2))]),
    "conv uneven": (
        IMAGE,
        lambda: [ct.Conv((2, 3), 4, 6, padding=((0, 2), 1), dilation=(2, 1), groups=2, set_b=None)],
    ),
    "conv same": (IMAGE, lambda: [ct.Conv((2, 3), 4, 2, stride=(3, 2), padding=ct.KeepSize)]),
    "signal": (
        SIGNAL,
        lambda: [
            ct.Conv((2,), 4, 3, ct.relu, padding=ct.KeepSize),
            ct.MaxPool((2,)),
            ct.BatchNorm(3),
            ct.MeanPool((3,), stride=1, padding=1),
            ct.GlobalMeanPool(),
        ],
    ),
    "pools": (
        IMAGE,
        lambda: [ct.MaxPool((3, 2), stride=(1, 2), padding=(1, 0)), ct.MeanPool((2, 3), padding=1)],
    ),
    "pools uneven": (
        IMAGE,
        lambda: [
            ct.MaxPool((2, 3), stride=1, padding=((0, 1), 2)),
            ct.MeanPool((3, 2), padding=ct.KeepSize),
        ],
    ),
    "lenet": (
        IMAGE,
        lambda: [
            ct.Standardize([1, 2, 3, 4], [4, 3, 2, 1]),
            ct.BatchNorm(4, ct.prelu),
            ct.Conv((3, 3), 4, 2, ct.relu, padding=1),
            ct.MaxPool((2, 2)),
            ct.Flatten(),
            ct.Dense(18, 3, ct.softmax),
        ],
    ),
    "norms": (
        IMAGE,
        lambda: [
            ct.BatchNorm(4, eps=0.1),
            ct.LayerNorm((7, 6)),
            ct.LayerNorm(6, eps=0.01),
            ct.Standardize([1, 2, 3, 4], 2),
            ct.GlobalMeanPool(),
        ],
    ),
    "shapes": (IMAGE, lambda: [ct.Columns([3, -4, 1]), ct.Reshape(6, -1, 3), ct.Columns(2)]),
    "merged batch": (SIGNAL, lambda: [ct.tanh, ct.Flatten(keep_batch=False)]),
    "single numbers": (
        (3,),
        lambda: [
            ct.Concat(
                [ct.Columns(0), ct.Dense(1, 2)],
                [Total(), ct.Dense(1, 1)],
                [ct.Columns(1), ct.BatchNorm(1)],
                [ct.Columns(2), ct.Residual(ct.Dense(1, 1))],
                [ct.Columns(2), ct.softmax, ct.Flatten()],
            )
        ],
    ),
    "containers": (
        (4,),
        lambda: [
            ct.Residual(ct.Dense(4, 4, ct.tanh), ct.BatchNorm(4)),
            ct.Network(ct.Residual(ct.Dense(4, 2), shortcut=ct.Dense(4, 2))),
            ct.Concat(ct.identity, [ct.Dense(2, 3), ct.rrelu()]),
        ],
    ),
    "indices embedded": ((2,), lambda: [ct.Embedding(5, 3)]),
    "indices beside numbers": ((3,), _categories_beside_numbers),
    "user's layer": (IMAGE, lambda: [EveryOperation()]),
}

ACTIVATORS = {
    **ct.activators,
    **{
        repr(changed): changed
        for changed in (
            ct.gelu(approximate="none"),
            ct.gelu(approximate="tanh"),
            ct.leakyrelu(alpha=0.3),
            ct.elu(alpha=0.7),
            ct.celu(alpha=1.3),
            ct.swish(beta=0.6),
            ct.hardsigmoid(offset=2.5),
            ct.softshrink(lambd=0.3),
            ct.trelu(theta=-0.3),
            snake(a=2.0),
            every_primitive,
        )
    },
}
CASES = LAYER_CASES | {name: ((2, 3), lambda f=f: [f]) for name, f in ACTIVATORS.items()}

# An activator does the same in each layout, so it meets each of those, and each type, just once.
RUNS = [(name, *edge) for name in LAYER_CASES for edge in EDGES] + [
    (name, *edge) for name in ACTIVATORS for edge in (EDGES[0], EDGES[3], EDGES[4])
]


@cache
def solved(name, layout="BCHW", dtype="float32"):
    """A case's network with random weights and statistics, its input, and its output."""
    shape, layers = CASES[name]
    net, rng = ct.Network(*layers(), layout=layout, dtype=dtype), np.random.default_rng(0)
    for key, parameter in net.state().items():
        values = rng.normal(0, 0.4, parameter.shape)
        parameter.assign(np.exp(values) if key.endswith("running_var") else values)
    size = (ROWS, *shape)
    x = rng.integers(5, size=size) if name.startswith("indices") else rng.normal(0, 2, size)
    x = np.ascontiguousarray(from_batch_first(x, layout), dtype)
    return net, x, net(x)


def sample_shape(net, x):
    return x.shape[:-1] if net.layout == "WHCB" else x.shape[1:]


def first_row(array, layout):
    if array.ndim == 1:  # the whole batch as one vector
        return array[: len(array) // ROWS]
    return np.ascontiguousarray(from_batch_first(to_batch_first(array, layout)[:1], layout))


def assert_close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = TOLERANCES[expected.dtype.name]
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def assert_reproduces(run, net, x, y):
    """For the whole batch and for one row."""
    assert_close(run(x), y)
    assert_close(run(first_row(x, net.layout)), first_row(y, net.layout))


def layers_without_a_case():
    """The registered classes that no case has an instance of."""
    used = {type(layer) for _, make in CASES.values() for _, layer in ct.Network(*make()).walk()}
    return [name for name, kind in LAYERS.items() if kind not in used]
