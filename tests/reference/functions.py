"""Activators and losses, as their textbook formulas."""

import math

import numpy as np

from reference.tape import where

PI = math.pi


def exp(x):
    return x.map(np.exp(x.data), np.exp(x.data))


def log(x):
    return x.map(np.log(x.data), 1 / x.data)


def sin(x):
    return x.map(np.sin(x.data), np.cos(x.data))


def cos(x):
    return x.map(np.cos(x.data), -np.sin(x.data))


def tanh(x):
    return x.map(np.tanh(x.data), np.cosh(x.data) ** -2)


def erf(x):
    return x.map(np.vectorize(math.erf)(x.data), 2 / math.sqrt(PI) * np.exp(-(x.data**2)))


def sigmoid(x):
    return (1 + exp(-x)) ** -1.0


def softplus(x):
    return x.map(np.logaddexp(0, x.data), 1 / (1 + np.exp(-x.data)))


def softmax(x):
    grown = exp(x - x.data.max(1, keepdims=True))
    return grown / grown.sum(1)


def clip(x, low, high):
    return where(x.data <= low, low, where(x.data >= high, high, x))


def leaky(x, alpha=0.01):
    return where(x.data > 0, x, alpha * x)


def elu(x, alpha=1):
    return where(x.data > 0, x, alpha * (exp(clip(x, -np.inf, 1)) - 1))


def logcosh(x):
    return x + softplus(-2 * x) - math.log(2)


def gelu(x, approximate="sigmoid"):
    if approximate == "tanh":
        return x * (1 + tanh(math.sqrt(2 / PI) * (x + 0.044715 * x**3))) / 2
    return x * (1 + erf(x / math.sqrt(2))) / 2 if approximate == "none" else x * sigmoid(1.702 * x)


ACTIVATORS = {
    "identity": lambda x: x,
    "exp": exp,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "logsigmoid": lambda x: -softplus(-x),
    "hardsigmoid": lambda x, offset=3: clip((x + offset) / 6, 0, 1),
    "hardtanh": lambda x: clip(x, -1, 1),
    "tanh": tanh,
    "relu": lambda x: where(x.data > 0, x, 0),
    "relu6": lambda x: clip(x, 0, 6),
    "leakyrelu": leaky,
    "elu": elu,
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "celu": lambda x, alpha=1: alpha * elu(x / alpha),
    "gelu": gelu,
    "swish": lambda x, beta=1: x * sigmoid(beta * x),
    "softsign": lambda x: x / (1 + abs(x)),
    "logcosh": logcosh,
    "mish": lambda x: x * tanh(softplus(x)),
    "tanhshrink": lambda x: x - tanh(x),
    "one_minus_tanh": lambda x: 1 - tanh(x),
    "softshrink": lambda x, lambd=0.5: where(abs(x.data) > lambd, x - lambd * np.sign(x.data), 0),
    "trelu": lambda x, theta=1: where(x.data > theta, x, 0),
    "lisht": lambda x: x * tanh(x),
    "hardswish": lambda x: x * clip((x + 3) / 6, 0, 1),
    "gaussian": lambda x: exp(-x * x),
    "gcu": lambda x: x * cos(x),
    "squ": lambda x: x * x + x,
    "ncu": lambda x: x - x**3,
    "ssu": lambda x: PI * sin(x - PI) / (x - PI),
    "dsu": lambda x: PI / 2 * (sin(x - PI) / (x - PI) - sin(x + PI) / (x + PI)),
}
"""Those that are formulas of one number. The random and the learned one are among the layers."""


def huber(output, target, delta=1):
    error = abs(output - target)
    return where(error.data < delta, error**2 / 2, delta * (error - delta / 2))


def quantile(output, target, q=0.5):
    return (target - output) * np.where(target > output.data, q, q - 1)


def hinge(output, target):
    margin = output * np.where(target > 0, 1, -1)
    return where(margin.data < 1, 1 - margin, 0)


def smooth_hinge(output, target):
    short = hinge(output, target)
    return where(short.data > 1, short - 0.5, short**2 / 2)


def binary_cross_entropy(output, target):
    if output.activator == "sigmoid":
        return -(target * log(output) + (1 - target) * log(1 - output))
    return softplus(output) - target * output


def cross_entropy(output, target, label_smoothing=0):
    classes = output.shape[1]
    if target.shape != output.shape:
        target = np.moveaxis(np.eye(classes)[target.astype(int)], -1, 1)
    target = target * (1 - label_smoothing) + label_smoothing / classes
    return -(target * log(output if output.activator == "softmax" else softmax(output))).sum(1)


LOSSES = {
    "mse": lambda output, target: (output - target) ** 2,
    "mae": lambda output, target: abs(output - target),
    "huber": huber,
    "logcosh_loss": lambda output, target: logcosh(output - target),
    "quantile": quantile,
    "hinge": hinge,
    "smooth_hinge": smooth_hinge,
    "binary_cross_entropy": binary_cross_entropy,
    "poisson": lambda output, target: output - target * log(output),
    "cross_entropy": cross_entropy,
}
"""Each gives the values whose mean is the loss."""
