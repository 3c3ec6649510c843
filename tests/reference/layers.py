"""Each layer as a function of (run, layer, x), with the batch first and the channels second.

A user's layer brings its own, as its method `reference(run, x)`.
"""

import numpy as np

from reference import functions
from reference.tape import Value, concatenate, where
from reference.windows import axes_of, windows


def per_channel(vector, x):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def named(name, result):
    result.activator = name
    return result


def chain(run, layer, x):
    for inner in layer.layers:
        x = run(inner, x)
    return x


def residual(run, layer, x):
    return chain(run, layer, x) + (x if layer.shortcut is None else run(layer.shortcut, x))


def finish(run, layer, y):
    if "bias" in layer.state():
        y = y + per_channel(run.parameter(layer, "bias"), y)
    return run(layer.activation, y)


def dense(run, layer, x):
    return finish(run, layer, x @ run.parameter(layer, "weight").transpose(1, 0))


def conv(run, layer, x):
    axes, weight = axes_of(layer, x.shape[2:], run.layout), run.parameter(layer, "weight")
    if run.layout == "WHCB":
        weight = weight.transpose(0, 1, *range(weight.ndim - 1, 1, -1))
    weight = weight.reshape(layer.groups, layer.outputs // layer.groups, -1)
    y = weight @ windows(x, axes, 0).reshape(x.shape[0], layer.groups, weight.shape[2], -1)
    return finish(run, layer, y.reshape(x.shape[0], -1, *(axis.outputs for axis in axes)))


def max_pool(run, layer, x):
    y = windows(x, axes_of(layer, x.shape[2:], run.layout), -np.inf).max(2)
    return y.reshape(*y.shape[:2], *y.shape[3:])


def mean_pool(run, layer, x):
    axes = axes_of(layer, x.shape[2:], run.layout)
    y = windows(x, axes, 0).sum(2) / windows(Value(np.ones(x.shape)), axes, 0).sum(2).data
    return y.reshape(*y.shape[:2], *y.shape[3:])


def batch_norm(run, layer, x):
    means, variances = layer.state()["running_mean"], layer.state()["running_var"]
    count, others = x.data.size // x.shape[1], (0, *range(2, x.ndim))
    if run.batch_statistics and not run.frozen and count > 1:
        mean = x.mean(*others)
        variance = ((x - mean) ** 2).mean(*others)
        for key, seen in (means, mean.data), (variances, variance.data * count / (count - 1)):
            run.state[key] = run.state[key] + layer.momentum * (seen.ravel() - run.state[key])
    else:
        # Those from before the step, even if another use of this layer has measured new ones.
        mean, variance = (per_channel(run.values[key], x) for key in (means, variances))
    normal = (x - mean) * (variance + layer.eps) ** -0.5
    return finish(run, layer, normal * per_channel(run.parameter(layer, "weight"), x))


def layer_norm(run, layer, x):
    weight, bias = run.parameter(layer, "weight"), run.parameter(layer, "bias")
    axes = range(x.ndim - weight.ndim, x.ndim)
    centred = x - x.mean(*axes)
    return centred * ((centred**2).mean(*axes) + layer.eps) ** -0.5 * weight + bias


def standardize(run, layer, x):
    mean, std = (per_channel(np.asarray(values), x) for values in (layer.mean, layer.std))
    # Without rounding noise: its promise is to subtract before anything is rounded.
    return Value((x.data - mean) / std, (x, lambda gradient: gradient / std))


def dropout(run, layer, x):
    if not (run.noise and layer.p):
        return x
    return where(run.noise(x.shape) < layer.p, 0, x / (1 - layer.p))


def rrelu(run, layer, x):
    share = run.noise(x.shape) if run.noise else 0.5
    return functions.leaky(x, layer.lower + (layer.upper - layer.lower) * share)


def activator(run, layer, x):
    return named(layer.name, functions.ACTIVATORS[layer.name](x, **layer.traced.settings))


LAYERS = {
    "Network": chain,
    "Chain": chain,
    "Residual": residual,
    "Concat": lambda run, layer, x: concatenate([run(branch, x) for branch in layer.layers]),
    "Dense": dense,
    "Embedding": lambda run, layer, x: run.parameter(layer, "weight")[x.data.astype(int)],
    "Conv": conv,
    "MaxPool": max_pool,
    "MeanPool": mean_pool,
    "GlobalMeanPool": lambda run, layer, x: x.mean(*range(2, x.ndim)).reshape(*x.shape[:2]),
    "BatchNorm": batch_norm,
    "LayerNorm": layer_norm,
    "Standardize": standardize,
    "Flatten": lambda run, layer, x: x.reshape(x.shape[0], -1),
    "Reshape": lambda run, layer, x: x.reshape(x.shape[0], *layer.shape),
    "Columns": lambda run, layer, x: x[:, np.asarray(layer.indices)],
    "Dropout": dropout,
    "Activator": activator,
    "RReLU": rrelu,
    "PReLU": lambda run, layer, x: functions.leaky(x, run.parameter(layer, "weight")),
    "Softmax": lambda run, layer, x: named("softmax", functions.softmax(x)),
}
