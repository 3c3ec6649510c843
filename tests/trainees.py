"""Small networks and data that the tests of training share, and with them their compiled code."""

import numpy as np

import canter as ct
from canter.compiled.trainer import Trainer

CLASSIFY = {"loss": ct.cross_entropy, "batch_size": 16}


def classes(rows=100, seed=0):
    """Four features, and three classes that mostly follow from them."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, 4)).astype(np.float32)
    return x, (x[:, :3] + 0.5 * random.standard_normal((rows, 3))).argmax(1)


def plain(seed=0, **options):
    return ct.Network(ct.Dense(4, 8, ct.tanh), ct.Dense(8, 3), seed=seed, **options)


def stateful(seed=0, **options):
    """With random draws and running statistics."""
    layers = ct.Dense(4, 8), ct.BatchNorm(8, ct.relu), ct.Dropout(0.25), ct.Dense(8, 3)
    return ct.Network(*layers, seed=seed, **options)


def large_head(**options):
    """Its weights outweigh a batch, while its images are worth sharing out."""
    layers = ct.Conv((3, 3), 1, 32, ct.tanh), ct.MeanPool((4, 4)), ct.Flatten()
    return ct.Network(*layers, ct.Dense(288, 461, ct.tanh), ct.Dense(461, 3), seed=0, **options)


def line(weight=0.0, dtype=np.float64):
    """y = weight · x."""
    return ct.Network(ct.Dense(1, 1, set_w=[[weight]], set_b=None), seed=0, dtype=dtype)


def bits(net):
    """All that training changes: weights, running statistics, and the optimizer's state."""
    state, optimizer = net.state(), net.optimizer
    found = {key: parameter.array.tobytes() for key, parameter in state.items()}
    for key, parameter in state.items():
        if optimizer and parameter in optimizer.memory:
            arrays = optimizer.memory[parameter].arrays
            found |= {(key, name): each.array.tobytes() for name, each in arrays.items()}
    return found | {"steps": optimizer.steps if optimizer else 0}


def batches(x, y, size):
    return [(x[start : start + size], y[start : start + size]) for start in range(0, len(x), size)]


def cut_native_calls(monkeypatch, most, seed=0):
    """Native calls get random lengths of up to `most` steps, in place of timed ones."""
    random, timed = np.random.default_rng(seed), Trainer.stretch
    monkeypatch.setattr(
        Trainer, "stretch", lambda self: (int(random.integers(1, most + 1)), timed(self)[1])
    )
