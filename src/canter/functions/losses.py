"""The built-in losses."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from canter import checks
from canter.formula.tracing import Formula, gate
from canter.functions.activators import exp, logcosh, sigmoid, softmax, softplus
from canter.functions.loss import Loss, loss
from canter.functions.traced import Traced
from canter.graph import nodes, ops
from canter.graph.tensor import ShapeError, Tensor
from canter.graph.trace import TARGET
from canter.memory import Shape

LOSSES: dict[str, Loss] = {}

_LEAST_LOG = -100
"""Where the logarithm of a probability of 0 stops, as in PyTorch."""


def _builtin(kind: type[Loss] = Loss, **options: Any) -> Callable[[Callable[..., Any]], Loss]:
    def register(function: Callable[..., Any]) -> Loss:
        made = kind(Traced.of(function, ("output", "target"), builtin=True), **options)
        return LOSSES.setdefault(made.name, made)

    return register


def named(name: str, settings: dict[str, Any] | None = None) -> Loss:
    if name not in LOSSES:
        raise ValueError(f"There is no loss {name!r}. These exist: {', '.join(LOSSES)}.")
    return LOSSES[name].with_settings(**settings or {})


def as_loss(given: Any) -> Loss:
    """From a loss, its name, or a plain function."""
    if not (isinstance(given, str) or callable(given)):
        raise TypeError(f"loss must be a loss, its name or a function, not {given!r}.")
    return named(given) if isinstance(given, str) else loss(given)


@_builtin()
def mse(output: Formula, target: Formula) -> Any:
    """The squared error."""
    return (output - target) ** 2


@_builtin()
def mae(output: Formula, target: Formula) -> Any:
    """The absolute error."""
    return abs(output - target)


@_builtin()
def huber(output: Formula, target: Formula, delta: float = 1) -> Any:
    """Half the squared error up to `delta`, and straight from there on."""
    error, delta = abs(output - target), checks.positive(delta, "delta")
    return np.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))


@_builtin()
def logcosh_loss(output: Formula, target: Formula) -> Any:
    """log cosh of the error."""
    return logcosh(output - target)


@_builtin()
def quantile(output: Formula, target: Formula, q: float = 0.5) -> Any:
    """The pinball loss, which is least at the targets' quantile `q`."""
    error = target - output
    return np.where(error > 0, checks.number(q, "q", 0, 1) * error, (q - 1) * error)


def _margin(output: Formula, target: Formula) -> Any:
    return np.where(target > 0, output, -output)


@_builtin(valid=(-1, 1), whole=True)
def hinge(output: Formula, target: Formula) -> Any:
    """max(0, 1 − margin), for targets ±1 or 0 and 1."""
    return np.maximum(1 - _margin(output, target), 0)


@_builtin(valid=(-1, 1), whole=True)
def smooth_hinge(output: Formula, target: Formula) -> Any:
    """The hinge with its corner rounded between margins 0 and 1. Rennie and Srebro (2005)."""
    short = np.maximum(1 - _margin(output, target), 0)
    return np.where(short > 1, short - 0.5, 0.5 * short * short)


def _log(probability: Formula) -> Any:
    return np.where(probability == 0, _LEAST_LOG, np.log(probability))


@_builtin(valid=(0, 1), link=sigmoid)
def binary_cross_entropy(output: Formula, target: Formula, from_logits: bool = True) -> Any:
    """For targets in [0, 1]."""
    if from_logits:
        return gate(softplus(-output), target) + gate(softplus(output), 1 - target)
    log_rest = np.where(output == 1, _LEAST_LOG, np.log1p(-output))
    return -(target * _log(output) + (1 - target) * log_rest)


@_builtin(valid=(0, math.inf), link=exp, linked=lambda log, count: np.exp(log) - gate(log, count))
def poisson(output: Formula, target: Formula) -> Any:
    """rate − count · log(rate)."""
    return output - np.where((target == 0) & (output == 0), 0, target * np.log(output))


class _CrossEntropy(Loss):
    """Not elementwise: the classes lie along the first axis of each sample."""

    sample_axes = 1

    def target(self, given: Shape, output: Shape) -> Tensor:
        if output[:1] in ((), (1,)):
            raise ValueError(
                "cross_entropy of a single output is always 0. Use binary_cross_entropy, "
                "or give the network one output for each class."
            )
        if given == output:
            return super().target(given, output)
        if given not in (output[1:], (1, *output[1:])):
            raise ShapeError(
                f"cross_entropy needs a label or {output[0]} probabilities for each row, "
                f"but the outputs have shape {output} and the targets {given}."
            )
        labels = nodes.Input(given, True, (), TARGET, (0, output[0] - 1), True)
        return Tensor.of(labels).reshape(1, *output[1:])

    def compute(self, output: Tensor, target: Any) -> Any:
        settings, classes = self.traced.defaults | self.traced.settings, output.shape[0]
        smoothing, labelled = settings["label_smoothing"], target.shape != output.shape
        if labelled:
            target = ops.positions(classes).reshape(-1, *[1] * (output.ndim - 1)) == target
        target = target * (1 - smoothing) + smoothing / classes
        if not settings["from_logits"]:
            return super().compute(output, target).sum(0)
        shifted = output - ops.detach(output.max(0, keepdims=True))
        log_total = np.log(np.exp(shifted).stored().sum(0))
        return log_total * (1 if labelled else target.sum(0)) - gate(shifted, target).sum(0)


@_builtin(_CrossEntropy, valid=(0, 1), link=softmax)
def cross_entropy(
    output: Formula, target: Formula, label_smoothing: float = 0, from_logits: bool = True
) -> Any:
    """For whole-number labels, or rows of probabilities."""
    # This is one class's term, for probabilities: `_CrossEntropy` does the rest.
    checks.number(label_smoothing, "label_smoothing", 0, 1)
    return -target * _log(output)
