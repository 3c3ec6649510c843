"""The solvers "sgd" and "adam": their update rules, and what scikit-learn does between epochs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.memory import Array
from canter.network import Network
from canter.optimizers.base import Optimizer
from canter.optimizers.rules import Adam, Momentum
from canter.training.history import History
from canter.training.options import Patient

if TYPE_CHECKING:
    from canter.sklearn.mlp import MLP

_LEAST_ADAPTIVE_RATE = 1e-6


class SklearnAdam(Adam):
    """Adam with `eps` added to the root before that is corrected for its start at 0."""

    def update(self, weight: Any, gradient: Any, mean: Any, square: Any) -> Any:
        first, second = self.betas
        mean = first * mean + (1 - first) * gradient
        square = second * square + (1 - second) * gradient * gradient
        rate = self.lr * np.sqrt(1 - second**self.steps) / (1 - first**self.steps)
        return weight - rate * (mean / (np.sqrt(square) + self.eps)), mean, square


def optimizer_for(model: "MLP", earlier: Optimizer | None) -> Optimizer:
    """A new one, or the `earlier` one of `partial_fit` with the rate that the model has now."""
    if earlier:
        rate, lowered = model.learning_rate_init, _schedule(model) != "constant"
        if rate < earlier.lr or (rate > earlier.lr and not lowered):
            earlier.lr = rate
        return earlier
    if model.solver == "adam":
        return SklearnAdam(model.learning_rate_init, (model.beta_1, model.beta_2), model.epsilon)
    return Momentum(
        model.learning_rate_init, model.momentum, nesterov=bool(model.nesterovs_momentum)
    )


def _schedule(model: "MLP") -> str:
    return model.learning_rate if model.solver == "sgd" else "constant"


class Monitor(Patient):
    """A callback that keeps the estimator's records, lowers the rate and decides when to stop."""

    def __init__(
        self, model: "MLP", optimizer: Any, rows: int, score: Callable[[], float] | None
    ) -> None:
        self.model, self.optimizer, self.rows, self.score = model, optimizer, rows, score
        self.schedule = _schedule(model)
        self.converged = False
        self._best: dict[str, Array] = {}
        self._open_records()

    def _open_records(self) -> None:
        """Go on with those of an earlier fit, which may have watched the other quantity."""
        model, known = self.model, vars(self.model)
        model.n_iter_ = 0
        model.loss_curve_ = known.get("loss_curve_", [])
        if self.score and known.get("validation_scores_") is None:
            model.validation_scores_, model.best_validation_score_ = [], -np.inf
            model.best_loss_, model._stale_epochs = None, 0
        if not self.score and known.get("best_loss_") is None:
            model.validation_scores_ = model.best_validation_score_ = None
            model.best_loss_, model._stale_epochs = np.inf, 0

    def wait(self) -> int:
        """Until training could first count as stalled."""
        model = self.model
        if self.score or model.verbose or self.schedule == "invscaling":
            return 1
        return max(int(min(model.n_iter_no_change - model._stale_epochs + 1, model.max_iter)), 1)

    def __call__(self, network: Network, history: History) -> bool:
        for loss in history["loss"][self.model.n_iter_ :]:
            self._end_epoch(self.model._head.reported(loss))
        return self.converged

    def _end_epoch(self, loss: float) -> None:
        model = self.model
        model.loss_ = loss
        model.loss_curve_.append(loss)
        model.n_iter_ += 1
        model.t_ += self.rows
        if model.verbose:
            print(f"Iteration {model.n_iter_}, loss = {loss:.8f}")
        gain = self._score_gain(self.score()) if self.score else self._loss_gain(loss)
        model._stale_epochs = 0 if gain >= model.tol else model._stale_epochs + 1
        if self.schedule == "invscaling":
            self.optimizer.lr = model.learning_rate_init / (model.t_ + 1) ** model.power_t
        if model._stale_epochs > model.n_iter_no_change:
            self._stall()

    def _loss_gain(self, loss: float) -> float:
        best: float = self.model.best_loss_
        self.model.best_loss_ = min(best, loss)
        return best - loss

    def _score_gain(self, score: float) -> float:
        model = self.model
        model.validation_scores_.append(score)
        if model.verbose:
            print(f"Validation score: {score:f}")
        gain: float = score - model.best_validation_score_
        if gain > 0:
            model.best_validation_score_ = score
            self._keep_best()
        return gain

    def _stall(self) -> None:
        model = self.model
        self.converged = self.schedule != "adaptive" or self.optimizer.lr <= _LEAST_ADAPTIVE_RATE
        if not self.converged:
            self.optimizer.lr /= 5
            model._stale_epochs = 0
        if model.verbose:
            print(
                f"The {'validation score' if self.score else 'loss'} gained less than "
                f"tol={model.tol:g} in {model.n_iter_no_change} epochs in a row.",
                "Stopping." if self.converged else f"The rate is now {self.optimizer.lr:g}.",
            )

    def _keep_best(self) -> None:
        arrays = self.model.network_.parameters()
        self._best = {key: array.copy() for key, array in arrays.items()}

    def forget_epochs(self) -> None:
        """Take this run out of the records, which a warm start shares with earlier ones."""
        model = self.model
        for record in (model.loss_curve_, model.validation_scores_ or []):
            del record[len(record) - model.n_iter_ :]

    def restore_best(self) -> None:
        for key, array in self.model.network_.parameters().items() if self._best else ():
            array[...] = self._best[key]
