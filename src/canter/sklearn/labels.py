"""Class labels of any type, as the numbers that a network learns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import type_of_target, unique_labels

from canter.memory import Array


@dataclass(frozen=True)
class Labels:
    """A row's code is its place in `classes`, or if `multilabel` a 0 or 1 for each class."""

    classes: Array
    multilabel: bool

    @classmethod
    def of(cls, y: Array, declared: Any = None) -> "Labels":
        kind = type_of_target(y, input_name="y", raise_unknown=True)
        if kind == "multilabel-indicator":
            return cls(np.arange(y.shape[1]), multilabel=True)
        if kind not in ("binary", "multiclass"):
            raise ValueError(
                f"Unknown label type: {kind}. y must hold one class for each row, "
                "or a column of 0 and 1 for each label."
            )
        return cls(unique_labels(y if declared is None else declared), multilabel=False)

    def agree_with(self, declared: Any) -> bool:
        """Whether no classes are declared, or just these."""
        return declared is None or np.array_equal(declared, self.classes)

    def encode(self, y: Array) -> Array:
        if y.shape[1:] != (self.classes.shape if self.multilabel else ()):
            wanted = f"{len(self.classes)} columns" if self.multilabel else "one label a row"
            raise ValueError(f"y has shape {y.shape}, but the first fit had {wanted}.")
        if self.multilabel:
            for row, column in np.argwhere((y != 0) & (y != 1) & (y != -1))[:1]:
                raise ValueError(
                    f"y holds {y[row, column]} in row {row}, but with a column for each label "
                    "it must hold 0 and 1."
                )
            return (y > 0).astype(np.int64)
        seen, codes = np.unique(y, return_inverse=True)
        places = {label: place for place, label in enumerate(self.classes.tolist())}
        if unknown := [label for label in seen.tolist() if label not in places]:
            raise ValueError(f"y has classes not in classes_: {unknown}, against {list(places)}.")
        return np.array([places[label] for label in seen.tolist()])[codes]

    def weighted(self, codes: Array, class_weight: Any, weights: Array | None) -> Array | None:
        """The rows' weights, times those of their classes."""
        if class_weight is None:
            return weights
        weights = np.ones(len(codes)) if weights is None else weights
        if self.multilabel:
            factors = compute_sample_weight(class_weight, codes)
        elif class_weight == "balanced":
            totals = np.bincount(codes, weights)
            factors = totals[totals > 0].mean() / np.where(totals > 0, totals, 1)[codes]
        else:
            factors = self._listed(class_weight)[codes]
        product: Array = weights * factors
        if not (np.isfinite(product).all() and product.min() >= 0 and product.any()):
            raise ValueError(
                "class_weight must be finite, not negative, and not zero for all rows."
            )
        return product

    def _listed(self, class_weight: Any) -> Array:
        """Spare keys are fine if none is lacking, since a fold can lose a class."""
        classes = self.classes.tolist()
        if not isinstance(class_weight, dict) or (
            set(class_weight) - set(classes) and set(classes) - set(class_weight)
        ):
            raise ValueError(
                f"class_weight must be a dict with keys among {classes}, but is {class_weight}."
            )
        return np.array([class_weight.get(label, 1) for label in classes], np.float64)

    def strata(self, codes: Array, share: float) -> Array | None:
        """What to stratify a split by, if each class can have rows on both sides."""
        if self.multilabel:
            return None
        counts = np.unique(codes, return_counts=True)[1]
        smaller_side = min(np.ceil(share * len(codes)), np.floor((1 - share) * len(codes)))
        return codes if counts.min() > 1 and smaller_side >= len(counts) else None
