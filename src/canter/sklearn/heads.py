"""How a network ends for a task: its number of outputs, its last activation and its loss."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from canter.compiled.graphs import Objective
from canter.formula.tracing import gate
from canter.functions.activator import Activation
from canter.functions.activators import identity, sigmoid, softmax
from canter.functions.loss import Loss, loss
from canter.functions.losses import as_loss, binary_cross_entropy, cross_entropy, mse, poisson
from canter.memory import Array
from canter.sklearn.labels import Labels


def _least_poisson(count: Any) -> Any:
    return count - gate(np.log(count), count)


def half_poisson_deviance(output: Any, target: Any) -> Any:
    """`poisson`, shifted to be 0 for a perfect prediction, as scikit-learn reports it."""
    return output - gate(np.log(output), target) - _least_poisson(target)


_DEVIANCE = replace(
    poisson,
    traced=loss(half_poisson_deviance).traced,
    linked=lambda log, count: np.exp(log) - gate(log, count) - _least_poisson(count),
)


def _is(given: Any, name: str) -> bool:
    return isinstance(given, str) and given == name


def is_builtin(chosen: Loss, *names: str) -> bool:
    return chosen.traced.builtin and chosen.name in names


def reads_margins(given: Any) -> bool:
    """Whether a classifier with this loss gives scores around 0, and no probabilities."""
    return not _is(given, "log_loss") and is_builtin(as_loss(given), "hinge", "smooth_hinge")


@dataclass(frozen=True)
class Head:
    outputs: int
    ending: Activation
    loss: Loss
    factor: float = 1.0
    """scikit-learn halves the squared error."""

    @classmethod
    def for_numbers(cls, given: Any, outputs: int) -> "Head":
        if _is(given, "squared_error"):
            return cls(outputs, identity, mse, 0.5)
        chosen = as_loss(given)
        return cls(outputs, chosen.link or identity, chosen)

    @classmethod
    def for_labels(cls, given: Any, labels: Labels, outputs: int | None = None) -> "Head":
        """Two classes share one output, unless `outputs` or the loss asks for one each."""
        count = len(labels.classes)
        chosen = None if _is(given, "log_loss") else as_loss(given)
        joint = chosen is not None and is_builtin(chosen, "cross_entropy")
        if joint and labels.multilabel:
            raise ValueError("cross_entropy needs one class a row. Use binary_cross_entropy.")
        shared = count <= 2 and not (labels.multilabel or joint)
        if outputs not in (None, count, 1 if shared else count):
            raise ValueError(f"y has {count} classes, but the network has {outputs} outputs.")
        outputs = outputs or (1 if shared else count)
        exclusive = outputs > 1 and not labels.multilabel
        if chosen is None:
            chosen = cross_entropy if exclusive else binary_cross_entropy
        if reads_margins(chosen):
            return cls(outputs, identity, chosen)
        if chosen.reads_logits and chosen.link:
            return cls(outputs, chosen.link, chosen)
        return cls(outputs, softmax if exclusive else sigmoid, chosen)

    def objective(self, penalty: float) -> Objective:
        """scikit-learn's: summed over the outputs, and averaged with each batch's own weights."""
        terms = 1 if is_builtin(self.loss, "cross_entropy") else self.outputs
        chosen = _DEVIANCE if is_builtin(self.loss, "poisson") else self.loss
        return Objective(chosen, self.factor * terms, penalty, count_weights=True)

    def reported(self, value: float) -> float:
        """scikit-learn descends on the squared error's sum over outputs, but reports its mean."""
        return value if self.factor == 1 else value / self.outputs

    def targets(self, codes: Array) -> Array:
        """What the loss compares the outputs with."""
        if codes.ndim > 1 or self.outputs == 1 or is_builtin(self.loss, "cross_entropy"):
            return codes
        return np.asarray(codes[:, None] == np.arange(self.outputs), np.uint8)
