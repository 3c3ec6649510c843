"""Activators as one would write them by hand in NumPy, with no care for overflow."""

from functools import partial

import numpy as np

from benchmarks.data import gaussian
from benchmarks.task import Task


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def softplus(x: np.ndarray) -> np.ndarray:
    return np.log1p(np.exp(x))


VALUES = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "softplus": softplus,
    "swish": lambda x: x / (1 + np.exp(-x)),
    "mish": lambda x: x * np.tanh(softplus(x)),
}
GRADIENTS = {
    "relu": lambda x: (x > 0).astype(x.dtype),
    "tanh": lambda x: 1 - np.tanh(x) ** 2,
    "sigmoid": lambda x: (s := sigmoid(x)) * (1 - s),
    "elu": lambda x: np.exp(np.minimum(x, 0)),
    "softplus": sigmoid,
    "swish": lambda x: (s := sigmoid(x)) * (1 + x * (1 - s)),
    "mish": lambda x: (t := np.tanh(softplus(x))) + x * sigmoid(x) * (1 - t * t),
}


def activate(name: str, size: int, dtype: str, gradient: bool) -> Task:
    return Task(partial((GRADIENTS if gradient else VALUES)[name], gaussian(size, dtype=dtype)))
