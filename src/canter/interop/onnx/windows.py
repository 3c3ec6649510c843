"""Products and pools. In float64, ONNX Runtime lacks Conv and AveragePool: those are gathered."""

import math
from typing import Any

import numpy as np

from canter.graph import nodes
from canter.graph.window import Window
from canter.interop.onnx.writer import Value, Writer, integers
from canter.memory import Array, Shape


def write_product(w: Writer, node: nodes.Product, x: Value, weight: Value, *bias: Array) -> Value:
    """`bias`, if there is one, has a number for each output channel."""
    if not node.window.kernel and node.groups == 1:
        return w.add("Gemm", x, w.without_batch(weight), *bias, transB=1)
    if node.window.kernel and not w.is_double:
        geometry = _attributes(node.window)
        return w.add("Conv", x, w.without_batch(weight), *bias, group=node.groups, **geometry)
    depth, places = math.prod(node.inputs[1].shape[1:]), math.prod(node.shape[1:])
    patches = _patches(w, x, node.inputs[0].shape, node.window)
    rows = w.reshape(weight, (node.groups, node.shape[0] // node.groups, depth))
    sums = w.add("MatMul", rows, w.reshape(patches, (node.groups, depth, places)))
    result = w.reshape(sums, node.shape)
    return w.add("Add", result, bias[0].reshape(-1, *[1] * len(node.shape[1:]))) if bias else result


def write_pool(w: Writer, node: nodes.Pool, x: Value) -> Value:
    window, shape = node.window, node.inputs[0].shape
    if not window.kernel:
        return x
    if node.kind == "max":
        return w.maximum("MaxPool", x, **_attributes(window))
    if not w.is_double:
        return w.add("AveragePool", x, count_include_pad=0, **_attributes(window))
    counts = np.pad(np.ones(shape[1:]), window.padding).ravel()[_taps(window, shape[1:])].sum(0)
    sums = w.add("ReduceSum", _patches(w, x, shape, window), integers([2]), keepdims=0)
    return w.reshape(w.add("Div", sums, counts), node.shape)


def _attributes(window: Window) -> dict[str, Any]:
    before, after = zip(*window.padding)
    return {
        "kernel_shape": window.kernel,
        "strides": window.stride,
        "dilations": window.dilation,
        "pads": before + after,
    }


def _patches(w: Writer, x: Value, shape: Shape, window: Window) -> Value:
    """Samples of shape (channels, places in the kernel, places in the output)."""
    if not window.kernel:
        return x
    if np.any(window.padding):
        x = w.add("Pad", x, integers([(0, 0), (0, 0), *window.padding]).T.ravel())
    flat = w.reshape(x, (shape[0], math.prod(window.padded(shape[1:]))))
    return w.add("Gather", flat, _taps(window, shape[1:]), axis=2)


def _taps(window: Window, sizes: Shape) -> Array:
    """For each place in the kernel and in the output: where it reads the flat, padded input."""
    axes = len(sizes)
    within = np.indices(window.kernel).reshape(axes, -1, 1)
    origins = np.indices(window.output(sizes)).reshape(axes, 1, -1)
    places = [
        place * gap + origin * step
        for place, gap, origin, step in zip(within, window.dilation, origins, window.stride)
    ]
    return integers(np.ravel_multi_index(places, window.padded(sizes)))
