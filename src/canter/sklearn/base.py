"""What all estimators share: checking the data, encoding the targets and reading the outputs."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import _check_sample_weight, check_is_fitted

from canter.memory import Array
from canter.metrics import r_squared
from canter.network import Network
from canter.sklearn.heads import Head, reads_margins
from canter.sklearn.labels import Labels
from canter.sklearn.rows import Rows, outputs
from canter.sklearn.tables import familiar, is_column, validated
from canter.training import edge


@dataclass(frozen=True)
class Lesson:
    """One call of `fit` or `partial_fit`."""

    fresh: bool
    """It starts from new weights."""
    partial: bool
    classes: Any = None


class Estimator(BaseEstimator):  # type: ignore[misc]
    """A task (`Classifier` or `Regressor`) and a way to train fill in the private methods."""

    _reading: ClassVar[dict[str, Any]]
    """Options for scikit-learn's check of X."""

    loss: Any
    warm_start: bool
    validation_fraction: float
    network_: Network
    n_features_in_: int
    _columns: list[str] | None
    _head: Head
    _accepted: list[Any] | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train. `X_val` and `y_val` are the rows to stop early by, in place of a split of `X`."""
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("Validation needs both X_val and y_val.")
        with self._lesson(partial=False) as lesson:
            rows = self._rows(X, y, sample_weight, lesson)
            try:
                held = None if X_val is None else self._rows(X_val, y_val, sample_weight_val, None)
            except ValueError as error:
                error.add_note("This is about the validation rows: X_val, y_val or their weights.")
                raise
            self._train(rows, held, lesson)
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        with self._lesson(partial=True, classes=classes) as lesson:
            self._train(self._rows(X, y, sample_weight, lesson), None, lesson)
        return self

    def _is_incremental(self) -> bool:
        return True

    @contextmanager
    def _lesson(self, partial: bool, classes: Any = None) -> Iterator[Lesson]:
        """An error leaves the estimator as it was. Ctrl-C keeps what has been learned so far."""
        before = dict(vars(self))
        self._check_parameters()
        fresh = not (self.__sklearn_is_fitted__() and (partial or self.warm_start))
        for name in before if fresh else ():
            if name.endswith("_") and not name.startswith("_"):
                delattr(self, name)
        try:
            yield Lesson(fresh, partial, classes)
        except BaseException as error:
            if isinstance(error, Exception) or not self.__sklearn_is_fitted__():
                self.__dict__ = before
            raise

    def _check_parameters(self) -> None:
        """Only new values: the check takes longer than a step of `partial_fit`."""
        given = [vars(self).get(name) for name in self._parameter_constraints]
        if not (self._accepted and all(map(operator.is_, given, self._accepted))):
            self._validate_params()
            self._accepted = given

    def _rows(self, X: Any, y: Any, weights: Any, lesson: Lesson | None) -> Rows:
        """Checked and encoded. Rows for validation come without a lesson."""
        reset = lesson is not None and lesson.fresh
        if not reset and (plain := familiar(self, X)) is not None and is_column(y, plain.shape[0]):
            X = plain
        else:
            X, y = validated(self, X, y, reset=reset, multi_output=True, **self._reading)
        y = y.toarray() if sparse.issparse(y) else y
        if y.shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        if weights is not None:
            weights = _check_sample_weight(weights, X, dtype=np.float64, ensure_non_negative=True)
            if not weights.any():
                raise ValueError("The sample weights are all zero.")
        return self._encode(Rows(X, y, weights), lesson)

    def _inputs(self, X: Any) -> Any:
        """`X` for a prediction."""
        if (plain := familiar(self, X)) is not None:
            return plain
        check_is_fitted(self)
        return validated(self, X, reset=False, **self._reading)

    def _predicted(self, X: Any) -> Array:
        values = self._outputs(self._inputs(X))
        if np.count_nonzero(np.isnan(values)):
            raise ValueError(
                f"The network gives NaN for row {np.argwhere(np.isnan(values))[0, 0]} of X. Its "
                f"values may overflow {self.network_.dtype}, or leave an activator's domain."
            )
        return values

    def _adopt(self, network: Network) -> None:
        """Publish the network, which then knows a frame's columns by name too."""
        network.standing.columns = self._columns
        edge.hand_down_columns(network)
        self.network_ = network

    def _outputs(self, X: Any) -> Array:
        return outputs(self.network_, X)

    def _train(self, rows: Rows, held: Rows | None, lesson: Lesson) -> None:
        raise NotImplementedError

    def _encode(self, rows: Rows, lesson: Lesson | None) -> Rows:
        raise NotImplementedError

    def _choose_head(self, rows: Rows, outputs: int | None = None) -> Head:
        raise NotImplementedError

    def _split(self, rows: Rows, random: Any) -> tuple[Rows, Rows]:
        return rows.split(self.validation_fraction, None, random)

    def _score(self, rows: Rows) -> float:
        """`score`, for rows that are checked and encoded already."""
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return "network_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _gives_margins(estimator: Estimator) -> bool:
    if estimator.__sklearn_is_fitted__():  # `loss` may have been set anew since
        return reads_margins(estimator._head.loss)
    try:
        return reads_margins(estimator.loss)
    except (TypeError, ValueError):  # `fit` reports a bad loss; looking for a method must not
        return False


def _gives_probabilities(estimator: Estimator) -> bool:
    return not _gives_margins(estimator)


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    class_weight: Any

    @available_if(lambda self: self._is_incremental())  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these rows. The first call needs all `classes` that will come."""
        return self._partial_fit(X, y, sample_weight, classes)

    def predict(self, X: Any) -> Array:
        """A class for each row, or after a multilabel fit a 0 or 1 for each label."""
        codes = self._codes(self._predicted(X))
        return codes if self._labels.multilabel else self._labels.classes[codes]

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`."""
        shares = self._predicted(X)
        if self._head.outputs == 1:
            return np.concatenate([1 - shares, shares], axis=1)
        if not self._labels.multilabel and self._head.ending.name != "softmax":
            shares = np.maximum(shares, np.finfo(shares.dtype).tiny)
            shares /= shares.sum(axis=1, keepdims=True)
        return shares

    @available_if(_gives_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            logarithms: Array = np.log(self.predict_proba(X))
        return logarithms

    @available_if(_gives_margins)  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Array:
        """With a hinge loss: each class's margin, or for two classes the second's."""
        margins = self._predicted(X)
        if self._labels.multilabel or margins.shape[1] > 2:
            return margins
        return margins[:, 0] if margins.shape[1] == 1 else margins[:, 1] - margins[:, 0]

    def _codes(self, scores: Array) -> Array:
        labels = self._labels
        if scores.shape[1] > 1 and not labels.multilabel:
            codes: Array = scores.argmax(1)
            return codes
        chosen = scores > (0.5 if self._head.ending.name == "sigmoid" else 0)
        if labels.multilabel:
            return chosen.astype(np.int64)
        return chosen[:, 0] * np.int64(len(labels.classes) - 1)

    def _encode(self, rows: Rows, lesson: Lesson | None) -> Rows:
        if lesson:
            self._meet_classes(rows.y, lesson)
        codes = self._labels.encode(rows.y)
        return Rows(rows.X, codes, self._labels.weighted(codes, self.class_weight, rows.weights))

    def _meet_classes(self, y: Array, lesson: Lesson) -> None:
        if lesson.partial and lesson.fresh and lesson.classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if lesson.partial and self.class_weight == "balanced":
            raise ValueError(
                'partial_fit sees too few rows for class_weight="balanced". Pass a dict of weights.'
            )
        if lesson.fresh:
            self._labels = Labels.of(y, lesson.classes)
            self.classes_ = self._labels.classes
        elif not (lesson.partial and self._labels.agree_with(lesson.classes)):
            classes = Labels.of(y, lesson.classes).classes
            if classes.tolist() != self.classes_.tolist():
                call = "partial_fit" if lesson.partial else "warm_start"
                raise ValueError(
                    f"{call} needs the same classes as before, {self.classes_}, not {classes}."
                )

    def _choose_head(self, rows: Rows, outputs: int | None = None) -> Head:
        return Head.for_labels(self.loss, self._labels, outputs)

    def _split(self, rows: Rows, random: Any) -> tuple[Rows, Rows]:
        share = self.validation_fraction
        return rows.split(share, self._labels.strata(rows.y, share), random)

    def _score(self, rows: Rows) -> float:
        right = (self._codes(self._outputs(rows.X)) == rows.y).reshape(len(rows), -1).all(axis=1)
        return float(np.average(right, weights=rows.weights))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    @available_if(lambda self: self._is_incremental())  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows."""
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: Any) -> Array:
        """A value for each row, or a row of values if there are several targets."""
        values = self._predicted(X)
        return values.ravel() if values.shape[1] == 1 else values

    def _encode(self, rows: Rows, lesson: Lesson | None) -> Rows:
        y = rows.y.astype(np.float64).reshape(len(rows), -1)
        chosen = Head.for_numbers(self.loss, y.shape[1]).loss
        low, high = chosen.valid
        for row, column in np.argwhere(~(np.isfinite(y) & (y >= low) & (y <= high)))[:1]:
            raise ValueError(
                f"y holds {y[row, column]} in row {row}, "
                f"but {chosen.name} needs finite numbers from {low} to {high}."
            )
        if lesson and lesson.fresh:
            self._target_count = y.shape[1]
        if y.shape[1] != self._target_count:
            raise ValueError(f"y has {y.shape[1]} columns, but should have {self._target_count}.")
        return Rows(rows.X, y, rows.weights)

    def _choose_head(self, rows: Rows, outputs: int | None = None) -> Head:
        if outputs not in (None, self._target_count):
            raise ValueError(
                f"y has {self._target_count} columns, but the network has {outputs} outputs."
            )
        return Head.for_numbers(self.loss, self._target_count)

    def _score(self, rows: Rows) -> float:
        values = self._outputs(rows.X)
        finite = np.isfinite(values).all()
        return r_squared(rows.y, values - rows.y, rows.weights) if finite else np.nan
