"""The activations that ONNX has a node for. All others are written as their formulas.

Shrink and ThresholdedRelu are left unused, because they turn NaN into 0.
"""

from typing import Any

import numpy as np

from canter.functions.activator import Activation, Activator
from canter.functions.special import PReLU, RReLU, Softmax
from canter.interop.onnx.writer import Value, Writer

_IN_BOTH_TYPES = {"relu": "Relu", "tanh": "Tanh"}
_SAME_SETTINGS = {
    "sigmoid": "Sigmoid",
    "leakyrelu": "LeakyRelu",
    "elu": "Elu",
    "selu": "Selu",
    "celu": "Celu",
    "softplus": "Softplus",
}
_BOUNDS = {"relu6": (0.0, 6.0), "hardtanh": (-1.0, 1.0)}
_GATED = {"gelu": "Gelu", "mish": "Mish", "hardswish": "HardSwish"}
_GATE_CLOSED = -200.0
_SATURATED = 2.0**64


def write_activation(w: Writer, activation: Activation, x: Value) -> str | None:
    """The native node for `activation` of `x`, or None if there is none."""
    if type(activation) is Softmax:
        return w.add("Softmax", x, axis=1)
    builtin = type(activation) is Activator and activation.traced.builtin
    if builtin and activation.name in _IN_BOTH_TYPES:
        return w.add(_IN_BOTH_TYPES[activation.name], x)
    # The others have float32 attributes, or lack an accurate float64 kernel in ONNX Runtime.
    if w.is_double:
        return None
    if type(activation) is PReLU:
        return w.add("PRelu", x, activation.weight)
    if type(activation) is RReLU:
        return w.add("LeakyRelu", x, alpha=(activation.lower + activation.upper) / 2)
    if builtin and isinstance(activation, Activator):
        traced = activation.traced
        return _write_builtin(w, traced.name, traced.defaults | traced.settings, x)
    return None


def _write_builtin(w: Writer, name: str, settings: dict[str, Any], x: Value) -> str | None:
    if name in _SAME_SETTINGS:
        floats: dict[str, Any] = {key: float(value) for key, value in settings.items()}
        return w.add(_SAME_SETTINGS[name], x, **floats)
    if name in _BOUNDS:
        return w.add("Clip", x, *map(np.array, _BOUNDS[name]))
    if name == "hardsigmoid":
        return w.add("HardSigmoid", x, alpha=1 / 6, beta=settings["offset"] / 6)
    if name == "softsign":
        # The node divides, which gives NaN at infinity.
        return w.add("Softsign", w.add("Clip", x, np.array(-_SATURATED), np.array(_SATURATED)))
    if name in _GATED and settings.get("approximate") != "sigmoid":
        # These nodes multiply by their gate, which gives NaN at minus infinity.
        return w.add(_GATED[name], w.add("Max", x, np.array(_GATE_CLOSED)), **settings)
    return None
