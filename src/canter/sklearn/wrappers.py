"""Estimators around a network of the user's own design."""

import copy
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions

from canter.arrays import to_batch_first
from canter.compiled.graphs import traced
from canter.functions.activator import Activation
from canter.functions.activators import identity, sigmoid
from canter.functions.loss import last_activation
from canter.functions.losses import binary_cross_entropy, cross_entropy
from canter.network import Network
from canter.optimizers.base import Optimizer
from canter.sklearn.base import Classifier, Estimator, Lesson, Regressor
from canter.sklearn.rows import Rows
from canter.sklearn.tables import check_order
from canter.training import edge


@dataclass(eq=False, repr=False)
class Wrapper(Estimator):
    """Trains a copy of `network` by canter's own conventions, as `Network.fit` does."""

    network: Network
    _: KW_ONLY
    optimizer: Optimizer | None = None
    epochs: int = 10
    batch_size: int | None = 32
    shuffle: bool = True
    patience: int | None = None
    validation_fraction: float = 0.1
    warm_start: bool = False
    random_state: Any = None
    verbose: bool | int = False

    _reading: ClassVar = {"dtype": "numeric", "allow_nd": True}
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "network": [Network],
        "loss": [str, callable],
        "optimizer": [Optimizer, None],
        "epochs": [Interval(Integral, 0, None, closed="left")],
        "batch_size": [Interval(Integral, 1, None, closed="left"), None],
        "shuffle": ["boolean"],
        "patience": [Interval(Integral, 0, None, closed="left"), None],
        "validation_fraction": [Interval(Real, 0, 1, closed="left")],
        "warm_start": ["boolean"],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
    }

    def _train(self, rows: Rows, held: Rows | None, lesson: Lesson) -> None:
        optimizer = self._start(rows) if lesson.fresh else None
        network, patience = self.network_, None if lesson.partial else self.patience
        if patience is not None and held is None and self.validation_fraction:
            rows, held = self._split(rows, network.standing.seed % 2**32)
        self.history_ = network.fit(
            **self._prepared(rows).arguments(network, self.batch_size, bool(self.shuffle)),
            loss=self._head.loss,
            optimizer=optimizer,
            epochs=1 if lesson.partial else self.epochs,
            validation=held and self._prepared(held).batch(network),
            patience=patience,
            progress=bool(self.verbose),
        )

    def _prepared(self, rows: Rows) -> Rows:
        return replace(rows, y=self._head.targets(rows.y))

    def _start(self, rows: Rows) -> Optimizer | None:
        """Copy the network, and give the copy of the optimizer that goes with it."""
        check_order(self._columns, edge.fitted_columns(self.network))
        network, optimizer = copy.deepcopy((self.network, self.optimizer))
        if self.random_state is not None:
            random = check_random_state(self.random_state)
            network.reseed(int(random.randint(np.iinfo(np.int32).max)))
        outputs, ending = _ending(network, rows)
        self._head = self._choose_head(rows, outputs)
        self._complete(network, ending)
        self._adopt(network)
        return optimizer

    def _complete(self, network: Network, ending: Activation) -> None:
        """Make the network give what the estimator predicts, and not its logits."""
        if ending.name == "identity" and self._head.ending.name != "identity":
            network.add_layer(self._head.ending)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


def _ending(network: Network, rows: Rows) -> tuple[int, Activation]:
    """The number of the network's outputs for such rows, and its last activation."""
    sample = to_batch_first(rows[:1].batch(network)[0], network.layout).shape[1:]
    with traced(network, sample, network.programs().trace(unfitted=[])) as (_, output):
        if len(output.shape) != 1:
            raise ValueError(
                f"The network must give a flat row of outputs, but gives shape {output.shape}. "
                "End it in a Dense layer."
            )
        return output.shape[0], last_activation(output)[0] or identity


@dataclass(eq=False, repr=False)
class NetworkClassifier(Classifier, Wrapper):
    """A classifier from any network with an output for each class, or one for two classes.

    The network may end in logits, softmax or sigmoid. docs/scikit-learn.md has the parameters.

    Attributes
    ----------
    network_ : canter.Network
        The trained copy, which gives probabilities.
    history_ : canter.History
        Of the last call to `fit` or `partial_fit`.
    """

    _: KW_ONLY
    loss: Any = "log_loss"
    class_weight: Any = None

    _parameter_constraints: ClassVar = Wrapper._parameter_constraints | {
        "class_weight": [StrOptions({"balanced"}), dict, list, None]
    }

    def _complete(self, network: Network, ending: Activation) -> None:
        head = self._head
        if ending.name == "sigmoid" and head.loss is cross_entropy and self.loss == "log_loss":
            self._head = head = replace(head, ending=sigmoid, loss=binary_cross_entropy)
        if ending.name in ("softmax", "sigmoid") and ending.name != head.ending.name:
            raise ValueError(
                f"The network ends in {ending.name}, which does not suit {head.loss} on these "
                "classes. Leave that activation out."
            )
        if head.ending.name not in (ending.name, "identity"):
            network.add_layer(head.ending)


@dataclass(eq=False, repr=False)
class NetworkRegressor(Regressor, Wrapper):
    """A regressor from any network with an output for each target.

    docs/scikit-learn.md has the parameters.

    Attributes
    ----------
    network_ : canter.Network
        The trained copy.
    history_ : canter.History
        Of the last call to `fit` or `partial_fit`.
    """

    _: KW_ONLY
    loss: Any = "squared_error"
