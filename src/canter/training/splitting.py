"""Which rows train and which validate, and how much each weighs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from canter import checks
from canter.compiled.data import Data
from canter.functions.loss import Loss
from canter.memory import Array
from canter.metrics import YES_NO_LOSSES
from canter.training.company import ALONE, Company
from canter.training.options import Call


def weight_of(data: Data) -> float:
    """Of all the rows in use."""
    if data.weights is None:
        return len(data)
    return float((data.weights if data.subset is None else data.weights[data.subset]).sum())


def normalized(data: Data, company: Company = ALONE) -> Data:
    """With the weights scaled to mean 1 over the rows in use of all processes."""
    company.agree(lambda: {"use of weights": data.weights is None})
    if data.weights is None:
        return data
    weight, rows = map(sum, zip(*company.gather((weight_of(data), len(data)))))
    if not weight:
        raise ValueError("The weights of all rows are 0.")
    return replace(data, weights=data.weights / (weight / rows))


def _classes_of(data: Data) -> Array | None:
    """A class for each row, from labels or from rows of probabilities."""
    y = data.y
    assert y is not None
    if y[:1].size == 1:
        return y.reshape(len(y))
    if y.ndim > 2:
        return None
    # In blocks, since argmax copies an array that is read-only or has gaps.
    return np.concatenate([y[rows].argmax(1) for rows in Data(y).blocks(y)])


def split(data: Data, fraction: Any, loss: Loss, seed: int) -> tuple[Data, Data]:
    """Rows to train on and rows to validate on: always the same for one seed and one data set."""
    rows = len(data)
    held = round(rows * checks.number(fraction, "validation", 0, 1, "()"))
    if not 0 < held < rows:
        raise ValueError(f"validation={fraction} of {rows} rows leaves one of the two parts empty.")
    order = np.random.default_rng([seed, rows]).permutation(rows)
    classes = _classes_of(data) if loss.name in ("cross_entropy", *YES_NO_LOSSES) else None
    if classes is not None:  # evenly spaced picks from sorted rows give each class its share
        order = order[np.argsort(classes[order], kind="stable")]
    validating = np.zeros(rows, bool)
    validating[order[(2 * np.arange(held) + 1) * rows // (2 * held)]] = True
    training, validation = np.flatnonzero(~validating), np.flatnonzero(validating)
    return replace(data, subset=training), replace(data, subset=validation)


def with_class_weights(call: Call, data: Data) -> Data:
    given, labels = call.options.class_weight, _labels(data)
    in_use = labels if data.subset is None else labels[data.subset]
    found, counts = (part.tolist() for part in np.unique(in_use, return_counts=True))
    sizes: Counter[Any] = sum(call.company.gather(Counter(dict(zip(found, counts)))), Counter())
    if isinstance(given, str) and given == "balanced":
        given = {label: sizes.total() / (len(sizes) * size) for label, size in sizes.items()}
    if not isinstance(given, Mapping):
        raise ValueError(f'class_weight must be a dict or "balanced", but is {given!r}.')
    if absent := [label for label in given if label not in sizes]:
        _check_classes(call, data, absent)
    weights = np.ones(len(labels))
    for label, weight in given.items():
        weights[labels == label] = checks.number(weight, f"class_weight[{label!r}]", 0)
    return replace(data, weights=weights if data.weights is None else weights * data.weights)


def _labels(data: Data) -> Array:
    labels, y = _classes_of(data), data.y
    assert y is not None
    unclear = np.ones(1, bool)
    if labels is not None:
        with np.errstate(invalid="ignore"):  # cells that are not finite get their own error later
            unclear = labels % 1 > 0 if y[:1].size == 1 else abs(y.sum(1, np.float64) - 1) > 0.01
    if labels is None or unclear.any():
        raise ValueError(
            "class_weight needs one class for each row: a whole number, or probabilities that "
            f"add up to 1. y has none at row {unclear.argmax()}. Use sample_weight instead."
        )
    return labels


def _check_classes(call: Call, data: Data, labels: list[Any]) -> None:
    """A class may be missing from this part of the data, but not from the network."""
    network = call.network
    outputs = (network.programs().output_shape(network, data.x.shape[1:]) or (1,))[0]
    possible = range(outputs) if outputs > 1 else range(-1, 2)
    if strange := [label for label in labels if label not in possible]:
        raise ValueError(
            f"class_weight names {strange}, but the classes are the numbers from "
            f"{possible[0]} to {possible[-1]}."
        )
