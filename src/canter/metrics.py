"""Scores of outputs against targets."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.memory import Array

Metric = str | Callable[[Array, Array], float]


@dataclass(frozen=True)
class Reading:
    """How outputs stand for classes."""

    threshold: float | None
    """Above it, an output means yes. None if neither the loss nor the last activator tells."""
    independent: bool
    """Each output is a question of its own."""

    @classmethod
    def of(cls, loss: Any, ending: Any) -> "Reading":
        name, last = getattr(loss, "name", ""), getattr(ending, "name", "")
        independent = name in ("binary_cross_entropy", "hinge", "smooth_hinge")
        if last == "sigmoid":
            return cls(0.5, independent)
        signed = independent and (loss.reads_logits or loss.link is None)
        return cls(0.0 if signed else None, independent)


def _accuracy(y: Array, outputs: Array, reading: Reading) -> Any:
    if reading.independent or outputs[:1].size == 1:
        threshold = (
            (0.0 if (y < 0).any() else 0.5) if reading.threshold is None else reading.threshold
        )
        return np.mean((outputs > threshold) == (_aligned(y, outputs) > 0.5))
    chosen = outputs.argmax(1)
    return np.mean(chosen == (y.argmax(1) if y.shape == outputs.shape else _aligned(y, chosen)))


def _aligned(y: Array, outputs: Array) -> Array:
    if y.size != outputs.size:
        raise ValueError(
            f"Targets of shape {y.shape} cannot be scored against outputs of shape {outputs.shape}."
        )
    return y.reshape(outputs.shape)


def _errors(y: Array, outputs: Array) -> Array:
    return np.subtract(outputs, _aligned(y, outputs), dtype=np.float64)


def _r2(y: Array, outputs: Array, reading: Reading) -> Any:
    """The mean over the outputs, as in scikit-learn."""
    error, spread = np.mean(_errors(y, outputs) ** 2, 0), _aligned(y, outputs).var(0, np.float64)
    return np.mean(np.where(spread > 0, 1 - error / np.where(spread > 0, spread, 1), error == 0))


METRICS: dict[str, Callable[[Array, Array, Reading], Any]] = {
    "accuracy": _accuracy,
    "r2": _r2,
    "mse": lambda y, outputs, _: np.mean(_errors(y, outputs) ** 2),
    "rmse": lambda y, outputs, _: np.sqrt(np.mean(_errors(y, outputs) ** 2)),
    "mae": lambda y, outputs, _: np.mean(np.abs(_errors(y, outputs))),
}


def by_name(metrics: Metric | Iterable[Metric]) -> dict[str, Metric]:
    named: dict[str, Metric] = {}
    for metric in [metrics] if isinstance(metrics, str) or callable(metrics) else metrics:
        if not callable(metric) and metric not in METRICS:
            raise ValueError(
                f"There is no metric {metric!r}. Use {list(METRICS)}, or a function (y_true, outputs)."
            )
        name = (
            metric
            if isinstance(metric, str)
            else getattr(metric, "__name__", getattr(metric, "name", "metric"))
        )
        named[f"{name}_{len(named) + 1}" if name in named or name == "loss" else name] = metric
    return named


def measure(
    metrics: dict[str, Metric],
    y: Array,
    outputs: Array,
    reading: Reading,
    edge: Callable[[Array], Array],
) -> dict[str, float]:
    """`edge` puts an array in the caller's axis order, which users' functions expect."""
    return {
        name: float(
            METRICS[metric](y, outputs, reading)
            if isinstance(metric, str)
            else metric(edge(y), edge(outputs))
        )
        for name, metric in metrics.items()
    }
