"""Small and medium neural networks, trained fast on ordinary CPUs."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from canter import schedules
from canter.files.errors import ModelFileError
from canter.formula.tracing import TraceError
from canter.functions.activator import Activator, activator
from canter.functions.activators import ACTIVATORS as activators
from canter.functions.activators import (
    celu,
    dsu,
    elu,
    erf,
    exp,
    gaussian,
    gcu,
    gelu,
    hardsigmoid,
    hardswish,
    hardtanh,
    identity,
    leakyrelu,
    lisht,
    logcosh,
    logsigmoid,
    mish,
    ncu,
    one_minus_tanh,
    prelu,
    relu,
    relu6,
    rrelu,
    selu,
    sigmoid,
    softmax,
    softplus,
    softshrink,
    softsign,
    squ,
    ssu,
    swish,
    tanh,
    tanhshrink,
    trelu,
)
from canter.functions.loss import Loss, loss
from canter.functions.losses import LOSSES as losses
from canter.functions.losses import (
    binary_cross_entropy,
    cross_entropy,
    hinge,
    huber,
    logcosh_loss,
    mae,
    mse,
    poisson,
    quantile,
    smooth_hinge,
)
from canter.graph import ops
from canter.graph.tensor import ShapeError, Tensor
from canter.graph.window import Window
from canter.layers.base import Layer
from canter.layers.containers import Concat, Residual
from canter.layers.dense import Dense, Embedding
from canter.layers.normalization import BatchNorm, LayerNorm, Standardize
from canter.layers.shapes import Columns, Dropout, Flatten, Reshape
from canter.layers.spatial import Conv, GlobalMeanPool, KeepSize, MaxPool, MeanPool
from canter.network import Network
from canter.optimizers.base import Optimizer
from canter.optimizers.rules import AdaGrad, Adam, AdamW, Descent, Momentum, RMSProp
from canter.parameter import Parameter
from canter.runtime.cores import get_threads, set_threads
from canter.training.divergence import DivergenceError
from canter.training.history import History
from canter.training.progress import epochs

__version__ = "0.1.0"
__all__ = [
    "Activator", "AdaGrad", "Adam", "AdamW", "BatchNorm", "Columns", "Concat", "Conv", "Dense",
    "Descent", "DivergenceError", "Dropout", "Embedding", "Flatten", "GlobalMeanPool",
    "History", "KeepSize", "Layer", "LayerNorm", "Loss", "MaxPool", "MeanPool", "ModelFileError",
    "Momentum", "NetWork", "Network", "Optimizer", "Parameter", "RMSProp", "Reshape", "Residual",
    "ShapeError", "Standardize", "Tensor", "TraceError", "Window", "activator", "activators",
    "binary_cross_entropy", "celu", "cross_entropy", "dsu", "elu", "elu_activator", "epochs",
    "erf", "exp", "exp_activator", "from_torch", "gaussian", "gcu", "gelu", "get_threads",
    "hardsigmoid", "hardswish", "hardtanh", "hardσ", "hinge", "huber", "identity",
    "identity_activator", "leakyrelu", "lisht", "load", "logcosh", "logcosh_loss", "logsigmoid",
    "logσ", "loss", "losses", "mae", "mish", "mse", "ncu", "one_minus_tanh", "ops",
    "plot_activators", "poisson", "prelu", "quantile", "relu", "relu6", "relu_activator",
    "rrelu", "schedules", "selu", "set_threads", "sigmoid", "sigmoid_activator", "silu",
    "smooth_hinge", "softmax", "softplus", "softshrink", "softsign", "squ", "ssu", "swish",
    "tanh", "tanhshrink", "trelu", "σ",
]  # fmt: skip

NetWork = Network
σ, hardσ, logσ, silu = sigmoid, hardsigmoid, logsigmoid, swish
elu_activator, exp_activator, identity_activator = elu, exp, identity
relu_activator, sigmoid_activator = relu, sigmoid


if not TYPE_CHECKING:  # which would take every misspelt name for an attribute

    def __getattr__(name: str) -> Any:
        if name == "sklearn":
            return importlib.import_module("canter.sklearn")
        raise AttributeError(f"module 'canter' has no attribute {name!r}")


def load(path: str | os.PathLike[str]) -> Network:
    """The network that `Network.save` wrote. No code from the file is run."""
    from canter.files.models import load

    return load(path)


def from_torch(module: Any, **options: Any) -> Network:
    """The network that computes the same as a `torch.nn.Sequential`, with copies of its weights."""
    from canter.interop.torch import from_torch

    return from_torch(module, **options)


def plot_activators(*activators: Any) -> Any:
    """A matplotlib figure of each activator with its gradient; of all, by default."""
    from canter.interop.plots import plot_activators

    return plot_activators(*activators)
