"""Scores of outputs against targets."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from canter.arrays import describe_cell, from_batch_first
from canter.functions.activator import Activation
from canter.functions.loss import Loss
from canter.memory import Array

Metric = str | Callable[[Array, Array], float]

YES_NO_LOSSES = ("binary_cross_entropy", "hinge", "smooth_hinge")
"""Under these, each output is a question of its own."""


class Reading(NamedTuple):
    """What it takes to understand a network's outputs."""

    loss: Loss | None
    ending: Activation | None
    """The network's last activator."""
    layout: str

    def ends_in(self, name: str) -> bool:
        return self.ending is not None and self.ending.name == name

    @property
    def independent(self) -> bool:
        return self.loss is not None and self.loss.name in YES_NO_LOSSES

    def threshold(self, y: Array) -> float:
        """Above it, an output means yes."""
        if self.ends_in("sigmoid"):
            return 0.5
        if self.loss and self.independent and (self.loss.reads_logits or self.loss.link is None):
            return 0.0
        return 0.0 if (y < 0).any() else 0.5


def _accuracy(y: Array, outputs: Array, reading: Reading) -> Any:
    if reading.independent or outputs.ndim == 1 or outputs.shape[1] == 1:
        right = (outputs > reading.threshold(y)) == (_aligned(y, outputs) > 0.5)
    else:
        chosen = outputs.argmax(1)
        labels = y.argmax(1) if y.shape == outputs.shape else _aligned(y, chosen)
        if reading.loss is None:  # which has checked them otherwise
            _check_labels(labels, outputs.shape[1])
        right = chosen == labels
    return np.count_nonzero(right) / right.size


def _check_labels(labels: Array, classes: int) -> None:
    for place in np.argwhere(~np.isin(labels, range(classes)))[:1]:
        raise ValueError(
            f"y holds {labels[tuple(place)]} at {describe_cell(place)}, "
            f"but must hold whole numbers from 0 to {classes - 1}."
        )


def _aligned(y: Array, outputs: Array) -> Array:
    if y.shape != outputs.shape and y.squeeze().shape != outputs.squeeze().shape:
        raise ValueError(
            f"Targets of shape {y.shape} cannot be scored against outputs of shape {outputs.shape}."
        )
    return y.reshape(outputs.shape)


def _errors(y: Array, outputs: Array) -> Any:
    return np.subtract(outputs, _aligned(y, outputs), dtype=np.float64)


def r_squared(y: Array, errors: Array, weights: Array | None = None) -> float:
    """The mean over the outputs, as in scikit-learn."""
    deviations = y - np.average(y, 0, weights)
    error, spread = (np.average(values**2, 0, weights) for values in (errors, deviations))
    shares = np.where(spread > 0, 1 - error / np.where(spread > 0, spread, 1), error == 0)
    return float(np.mean(shares))


def _r2(y: Array, outputs: Array, reading: Reading) -> Any:
    return r_squared(_aligned(y, outputs).astype(np.float64, copy=False), _errors(y, outputs))


METRICS: dict[str, Callable[[Array, Array, Reading], Any]] = {
    "accuracy": _accuracy,
    "r2": _r2,
    "mse": lambda y, outputs, _: np.mean(_errors(y, outputs) ** 2),
    "rmse": lambda y, outputs, _: np.sqrt(np.mean(_errors(y, outputs) ** 2)),
    "mae": lambda y, outputs, _: np.mean(np.abs(_errors(y, outputs))),
}


def by_name(metrics: Metric | Iterable[Metric] | None) -> dict[str, Metric]:
    named: dict[str, Metric] = {}
    for metric in [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ():
        if not (callable(metric) or (isinstance(metric, str) and metric in METRICS)):
            raise ValueError(
                f"There is no metric {metric!r}. "
                f"Use one of {list(METRICS)}, or a function (y_true, outputs)."
            )
        name = _name(metric)
        named[f"{name}_{len(named) + 1}" if name in named or name == "loss" else name] = metric
    return named


def _name(metric: Metric) -> str:
    if isinstance(metric, str):
        return metric
    function = getattr(metric, "func", metric)  # of a partial
    return str(getattr(function, "__name__", getattr(function, "name", "metric")))


def measure(
    metrics: dict[str, Metric], y: Array, outputs: Array, reading: Reading
) -> dict[str, float]:
    """`y` and `outputs` have the batch first."""
    return {name: float(_value(metric, y, outputs, reading)) for name, metric in metrics.items()}


def _value(metric: Metric, y: Array, outputs: Array, reading: Reading) -> Any:
    if isinstance(metric, str):
        return METRICS[metric](y, outputs, reading)
    if isinstance(metric, Loss):  # which takes the outputs first
        linked = metric.link and metric.reads_logits and reading.ends_in(metric.link.name)
        return (metric.with_settings(from_logits=False) if linked else metric)(outputs, y)
    y, outputs = y.copy(), outputs.copy()  # the function may write to them
    has_channels = reading.layout != "BHWC" or y.ndim == outputs.ndim
    given = from_batch_first(y, reading.layout) if has_channels else y
    return metric(given, from_batch_first(outputs, reading.layout))
