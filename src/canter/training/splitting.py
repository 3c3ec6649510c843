"""Which rows train and which validate, and how much each weighs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from canter import checks
from canter.compiled.data import Data
from canter.functions.loss import Loss
from canter.memory import Array

_CLASS_LOSSES = ("cross_entropy", "binary_cross_entropy", "hinge", "smooth_hinge")


def classes_of(y: Array) -> Array | None:
    """A class for each row, from labels or from rows of probabilities."""
    if y[:1].size == 1:
        return y.reshape(len(y))
    return y.argmax(1) if y.ndim == 2 else None


def split(data: Data, fraction: float, loss: Loss, seed: int) -> tuple[Data, Data]:
    """Rows to train on and rows to validate on: always the same for one seed and one data set."""
    rows, held = len(data), round(len(data) * checks.number(fraction, "validation", 0, 1, "()"))
    if not 0 < held < rows:
        raise ValueError(f"validation={fraction} of {rows} rows leaves one of the two parts empty.")
    order = np.random.default_rng([seed, rows]).permutation(rows)
    assert data.y is not None
    classes = classes_of(data.y) if loss.name in _CLASS_LOSSES else None
    if classes is not None:  # evenly spaced picks from sorted rows give each class its share
        order = order[np.argsort(classes[order], kind="stable")]
    validating = np.zeros(rows, bool)
    validating[order[(2 * np.arange(held) + 1) * rows // (2 * held)]] = True
    return replace(data, subset=np.flatnonzero(~validating)), replace(
        data, subset=np.flatnonzero(validating)
    )


def class_counts(data: Data) -> dict[float, int]:
    """How many of the rows in use each class has."""
    labels = _labels(data)
    found, counts = np.unique(
        labels if data.subset is None else labels[data.subset], return_counts=True
    )
    return dict(zip(found.tolist(), counts.tolist()))


def _labels(data: Data) -> Array:
    assert data.y is not None
    labels = classes_of(data.y)
    if labels is None or (labels.dtype.kind == "f" and (labels % 1 > 0).any()):
        raise ValueError(
            "class_weight needs a class for each row: whole-number labels, or rows of probabilities."
        )
    return labels


def with_class_weights(data: Data, class_weight: Any, counts: Mapping[float, int]) -> Data:
    if isinstance(class_weight, str) and class_weight == "balanced":
        class_weight = {label: 1 / count for label, count in counts.items()}
    if not isinstance(class_weight, Mapping):
        raise ValueError(f'class_weight must be a dict or "balanced", but is {class_weight!r}.')
    if not any(label in counts for label in class_weight):
        raise ValueError(
            f"class_weight names the classes {list(class_weight)}, but y holds {list(counts)}."
        )
    labels = _labels(data)
    weights = np.ones(len(labels))
    for label, weight in class_weight.items():
        weights[labels == label] = checks.number(weight, f"class_weight[{label!r}]", 0)
    return replace(data, weights=weights if data.weights is None else weights * data.weights)
