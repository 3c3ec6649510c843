"""A small network that uses every layer, with users' formulas, a user's layer and training state.

`python tests/every_layer.py FOLDER` writes it with its expected results. The pair in tests/kept
stands for all files of its format: it is never written again, and a new format adds another.
"""

import json
import sys
from pathlib import Path

import numpy as np

import canter as ct


@ct.activator
def snake(x, a=1.0):
    return x + np.sin(a * x) ** 2 / a


@ct.loss
def lopsided(output, target):
    return np.where(output > target, 2, 1) * (output - target) ** 2


class Smoothed(ct.Optimizer):
    lr: float = 0.01
    keep: float = 0.5

    def update(self, weight, gradient, trend):
        trend = self.keep * trend + gradient / self.steps
        return weight - self.lr * trend, trend


class KeptGate(ct.Layer):
    features: int | None

    def build(self):
        self.gain = ct.Parameter((self.features,), 1.0)
        self.opening = ct.Dense(None, self.features, ct.sigmoid)

    def forward(self, x):
        return self.gain * x * self.opening(x)


def make():
    picture = ct.Network(
        ct.Columns(range(1, 17)),
        ct.Standardize(),
        ct.Reshape(1, 4, 4),
        ct.Conv((2, 3), 1, 2, ct.prelu(), padding=ct.KeepSize, set_b=None),
        ct.BatchNorm(2, ct.leakyrelu(alpha=0.2)),
        ct.Concat(
            [ct.MaxPool((2, 2)), ct.Flatten()],
            [ct.MeanPool((3, 2), stride=1, padding=((1, 0), 1)), ct.GlobalMeanPool()],
        ),
    )
    shared, frozen = ct.Dense(3, 3, snake(a=2)), ct.LayerNorm(3)
    frozen.trainable = False
    return ct.Network(
        ct.Concat([ct.Columns(0), ct.Embedding(3, 2)], picture),
        ct.Residual(ct.Dense(None, 3, ct.rrelu(0.1, 0.3)), shortcut=ct.Dense(12, 3)),
        shared,
        ct.Dropout(0.25),
        frozen,
        shared,
        KeptGate(None),
        ct.softmax,
        seed=0,
    )


def data():
    cells = np.arange(8 * 16).reshape(8, 16)
    return np.column_stack([np.arange(8) % 3, cells * cells % 251]), np.eye(3)[np.arange(8) // 3]


def train(net, **options):
    net.fit(*data(), epochs=2, batch_size=4, progress=False, **options)
    return net


def trained():
    rate = ct.schedules.warmup(ct.schedules.cosine(0.1, 20), 3)
    return train(make(), loss=lopsided, optimizer=Smoothed(rate, weight_decay=0.01))


def results(net):
    """The outputs, and those after more training, without draws: a release may change them."""
    x = data()[0]
    outputs = net(x).tolist()
    net[3].p, net[1].layers[0].activation.upper = 0, 0.1
    return {"outputs": outputs, "after training": train(net, shuffle=False)(x).tolist()}


if __name__ == "__main__":
    from canter.files.container import FORMAT

    network, stem = trained(), Path(sys.argv[1], f"format-{FORMAT}")
    network.save(stem.with_suffix(".safetensors"))
    stem.with_suffix(".json").write_text(json.dumps(results(network), indent=1) + "\n")
