"""The activators that `torch.nn` has a module for, in both directions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from canter.functions.activator import Activator, activator
from canter.functions.activators import named, softplus

MODULES: dict[str, tuple[type[nn.Module], dict[str, str]]] = {
    "identity": (nn.Identity, {}),
    "sigmoid": (nn.Sigmoid, {}),
    "softplus": (nn.Softplus, {}),
    "logsigmoid": (nn.LogSigmoid, {}),
    "hardsigmoid": (nn.Hardsigmoid, {}),
    "hardtanh": (nn.Hardtanh, {}),
    "tanh": (nn.Tanh, {}),
    "relu": (nn.ReLU, {}),
    "relu6": (nn.ReLU6, {}),
    "leakyrelu": (nn.LeakyReLU, {"alpha": "negative_slope"}),
    "elu": (nn.ELU, {"alpha": "alpha"}),
    "selu": (nn.SELU, {}),
    "celu": (nn.CELU, {"alpha": "alpha"}),
    "gelu": (nn.GELU, {"approximate": "approximate"}),
    "swish": (nn.SiLU, {}),
    "softsign": (nn.Softsign, {}),
    "mish": (nn.Mish, {}),
    "tanhshrink": (nn.Tanhshrink, {}),
    "softshrink": (nn.Softshrink, {"lambd": "lambd"}),
    "trelu": (nn.Threshold, {"theta": "threshold"}),
    "hardswish": (nn.Hardswish, {}),
}
"""For each activator: its module, and PyTorch's names for the settings that the module has."""

_NAMES = {kind: name for name, (kind, _) in MODULES.items()}
KINDS = (*_NAMES, nn.Hardshrink)

_SOFTPLUS_IS_LINEAR = {4: 20.0, 8: 40.0}
"""Above this, softplus x rounds to x in a float of so many bytes."""


def to_module(function: Activator, dtype: np.dtype[Any]) -> nn.Module | None:
    """None where PyTorch has no such function, or lacks one of its settings."""
    traced = function.traced
    if not traced.builtin or traced.name not in MODULES:
        return None
    kind, names = MODULES[traced.name]
    settings = traced.defaults | traced.settings
    if traced.settings.keys() - names.keys() or settings.get("approximate") == "sigmoid":
        return None
    fixed: dict[type[nn.Module], dict[str, float]] = {
        nn.Threshold: {"value": 0.0},
        nn.Softplus: {"threshold": _SOFTPLUS_IS_LINEAR[dtype.itemsize]},
    }
    return kind(**{theirs: settings[ours] for ours, theirs in names.items()}, **fixed.get(kind, {}))


def from_module(kind: type[nn.Module], module: Any) -> Any:
    """The built-in activator where there is one, or else a formula."""
    formula = _formula(kind, module)
    if formula:
        formula.__name__ = kind.__name__.lower()
        return activator(formula)
    name = _NAMES[kind]
    return named(name, {ours: getattr(module, theirs) for ours, theirs in MODULES[name][1].items()})


def _formula(kind: type[nn.Module], m: Any) -> Callable[[Any], Any] | None:
    if kind is nn.Hardshrink:
        return lambda x: np.where(abs(x) <= m.lambd, 0, x)
    if kind is nn.Hardtanh and (m.min_val, m.max_val) != (-1, 1):
        return lambda x: np.clip(x, m.min_val, m.max_val)
    if kind is nn.Threshold and m.value != 0:
        return lambda x: np.where(x <= m.threshold, m.value, x)
    if kind is nn.Softplus and (m.beta != 1 or m.threshold < _SOFTPLUS_IS_LINEAR[4]):
        return lambda x: np.where(m.beta * x > m.threshold, x, softplus(m.beta * x) / m.beta)
    return None
