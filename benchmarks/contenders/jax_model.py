"""A described network as JAX functions, with channels last as XLA prefers on a CPU."""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks import networks
from benchmarks.networks import planar

SECOND_NAMES = {"leakyrelu": "leaky_relu", "softsign": "soft_sign", "hardswish": "hard_swish"}


def activation(name: str) -> Any:
    return getattr(jax.nn, SECOND_NAMES.get(name, name))


def initial(layer: networks.Layer, random: np.random.Generator) -> Any:
    """A layer's parameters. NumPy draws them, since JAX would compile a generator for each."""
    match layer:
        case networks.Dense(inputs, outputs) | networks.Conv(_, inputs, outputs):
            kernel = planar(layer.kernel) if isinstance(layer, networks.Conv) else ()
            deviation = (2 / (prod(kernel) * (inputs + outputs))) ** 0.5
            return random.normal(0, deviation, (*kernel, inputs, outputs)), np.zeros(outputs)
        case networks.BatchNorm(features) | networks.LayerNorm(features):
            return np.ones(features), np.zeros(features)
        case networks.Embedding(count, size):
            return random.standard_normal((count, size))
        case networks.Residual(layers):
            return [initial(inner, random) for inner in layers]
    return ()


def max_pool(x: Array, height: int, width: int) -> Array:
    """By reshaping: the gradient of reduce_window is several times slower on a CPU."""
    rows, columns = x.shape[1] // height, x.shape[2] // width
    windows = x[:, : rows * height, : columns * width]
    return windows.reshape(len(x), rows, height, columns, width, -1).max(axis=(2, 4))


def convolve(x: Array, weight: Array, keep_size: bool) -> Array:
    padding, axes = "SAME" if keep_size else "VALID", ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, weight, (1, 1), padding, dimension_numbers=axes)


class Pass:
    """One forward pass, which collects the statistics of its BatchNorm layers."""

    def __init__(self, bfloat16: bool = False) -> None:
        self.bfloat16 = bfloat16
        self.statistics: list[Array] = []

    def __call__(self, layers: networks.Layers, parameters: list[Any], x: Array) -> Array:
        for layer, own in zip(layers, parameters, strict=True):
            x = activation(getattr(layer, "activation", "identity"))(self.apply(layer, own, x))
        return x

    def apply(self, layer: networks.Layer, own: Any, x: Array) -> Array:
        match layer:
            case networks.Dense() if self.bfloat16:
                factors = x.astype(jnp.bfloat16), own[0].astype(jnp.bfloat16)
                return jnp.dot(*factors, preferred_element_type=x.dtype) + own[1]
            case networks.Dense():
                return x @ own[0] + own[1]
            case networks.Conv():
                return convolve(x, own[0], layer.keep_size) + own[1]
            case networks.MaxPool(kernel):
                return max_pool(x, *planar(kernel))
            case networks.Flatten():
                return x.reshape(len(x), -1)
            case networks.BatchNorm():
                mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
                self.statistics.append(jnp.stack([mean, variance]))
                return (x - mean) * (lax.rsqrt(variance + 1e-5) * own[0]) + own[1]
            case networks.LayerNorm():
                return jax.nn.standardize(x) * own[0] + own[1]
            case networks.Embedding():
                return own[x]
            case networks.Residual(layers):
                return x + self(layers, own, x)
