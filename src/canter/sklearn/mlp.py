"""scikit-learn's `MLPClassifier` and `MLPRegressor`, trained by canter."""

import warnings
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from canter.memory import Array
from canter.network import Network
from canter.sklearn import lbfgs
from canter.sklearn.base import Classifier, Estimator, Lesson, Regressor
from canter.sklearn.heads import is_builtin
from canter.sklearn.perceptron import Architecture, Arrays, Perceptron
from canter.sklearn.rows import Rows, outputs
from canter.sklearn.scaling import Scaling, column_scaling, count_scaling
from canter.sklearn.stochastic import Monitor, optimizer_for
from canter.training.divergence import DivergenceError

_AUTO_BATCH = 200
_GLIMPSE_ROWS = 10
_THEIR_CONSTRAINTS = neural_network.MLPClassifier._parameter_constraints


class SolverDivergenceError(DivergenceError, ValueError):
    """Code that was written for scikit-learn expects a ValueError."""


@dataclass(eq=False, repr=False, kw_only=True)
class MLP(Estimator):
    """The parameters that both classes take by keyword, and their training."""

    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: Any = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: Any = 0.0
    standardize: bool = True
    dtype: Any = None

    _reading: ClassVar = {"dtype": (np.float64, np.float32)}
    _parameter_constraints: ClassVar[dict[str, Any]] = _THEIR_CONSTRAINTS | {
        "activation": [str, callable, list, tuple],
        "loss": [str, callable],
        "dropout": [Interval(Real, 0, 1, closed="left"), "array-like"],
        "standardize": ["boolean"],
        "dtype": [StrOptions({"float32", "float64"}), type, np.dtype, None],
    }

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's matrix, of shape (inputs, outputs), in the user's units."""
        return Arrays(self._fitted(), 0)

    @coefs_.setter
    def coefs_(self, arrays: list[Array]) -> None:
        self._fitted().assign(0, arrays)

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's bias, in the user's units."""
        return Arrays(self._fitted(), 1)

    @intercepts_.setter
    def intercepts_(self, arrays: list[Array]) -> None:
        self._fitted().assign(1, arrays)

    def hidden_outputs(self, X: Any, layer: int = -1) -> Array:
        """The activations of a hidden layer, counted from 0; by default of the last."""
        return outputs(self._fitted().hidden(layer), self._inputs(X))

    def _fitted(self) -> Perceptron:
        check_is_fitted(self)
        return self._perceptron

    def _outputs(self, X: Any) -> Array:
        return self._perceptron.outputs(X)

    def _is_incremental(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError('partial_fit needs the solver "sgd" or "adam", not "lbfgs".')
        return True

    def _train(self, rows: Rows, held: Rows | None, lesson: Lesson) -> None:
        architecture = Architecture.of(self.hidden_layer_sizes, self.activation, self.dropout)
        self._check_combination(architecture, held, lesson)
        drawing = lesson.fresh or not lesson.partial  # seeding takes longer than a small step
        random = check_random_state(self.random_state if drawing else None)
        if lesson.fresh:
            self._build(architecture, rows, lesson, random)
        if self.solver == "lbfgs":
            self._run_lbfgs(*self._problem(rows))
            return
        if self.early_stopping and held is None:
            rows, held = self._split(rows, random)
        elif held is not None:
            held.check_enough_to_validate("Give X_val more rows.")
        network, rows = self._problem(rows)
        if lesson.fresh:
            network.reseed(int(random.randint(np.iinfo(np.int32).max)))
        self._run_epochs(network, rows, held, lesson)

    def _check_combination(
        self, architecture: Architecture, held: Rows | None, lesson: Lesson
    ) -> None:
        if lesson.partial and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True.")
        if self.solver == "lbfgs" and (held is not None or any(architecture.dropouts)):
            raise ValueError('dropout and X_val need the solver "sgd" or "adam", not "lbfgs".')
        if not lesson.fresh and (architecture, self.loss) != self._built_from:
            raise ValueError(
                "hidden_layer_sizes, activation, dropout and loss cannot change while training "
                "goes on. Call fit with warm_start=False to start afresh."
            )

    def _build(self, architecture: Architecture, rows: Rows, lesson: Lesson, random: Any) -> None:
        self._head = head = self._choose_head(rows)
        dtype = np.dtype(rows.X.dtype if self.dtype is None else self.dtype)
        inputs = targets = None
        if self.standardize:
            glimpse = lesson.partial and len(rows) < _GLIMPSE_ROWS
            inputs = column_scaling(rows.X, rows.weights, dtype, glimpse)
            targets = self._target_scaling(rows, dtype, glimpse)
        layers = architecture.layers(rows.X.shape[1], head, random)
        self._perceptron: Perceptron = Perceptron(layers, dtype, inputs, targets)
        self._built_from = architecture, self.loss
        self.n_layers_, self.n_outputs_ = len(architecture.sizes) + 2, head.outputs
        self.out_activation_ = "logistic" if head.ending.name == "sigmoid" else head.ending.name
        self.n_iter_ = self.t_ = 0
        self._adopt(self._perceptron.network)

    def _target_scaling(self, rows: Rows, dtype: np.dtype[Any], glimpse: bool) -> Scaling | None:
        return None

    def _problem(self, rows: Rows) -> tuple[Network, Rows]:
        """The network to train, and the rows with the targets that it is to give."""
        perceptron = self._perceptron
        # Any other loss may have units of its own, as huber's delta has, and so sees the user's.
        if perceptron.targets and is_builtin(self._head.loss, "mse", "mae", "quantile", "poisson"):
            return perceptron.core, replace(rows, y=perceptron.targets.apply(rows.y))
        return perceptron.network, replace(rows, y=self._head.targets(rows.y))

    def _run_epochs(self, network: Network, rows: Rows, held: Rows | None, lesson: Lesson) -> None:
        optimizer = optimizer_for(self, network.optimizer if lesson.partial else None)
        score = None if held is None else partial(self._score, held)
        monitor = Monitor(self, optimizer, len(rows), score)
        try:
            network.fit(
                **rows.arguments(network, self._batch_rows(len(rows)), bool(self.shuffle)),
                loss=self._head.objective(float(self.alpha)),
                optimizer=optimizer,
                epochs=1 if lesson.partial else self.max_iter,
                callbacks=[monitor],
                init_bias=False,
                progress=False,
            )
        except DivergenceError as error:
            monitor.forget_epochs()
            raise SolverDivergenceError(
                f"Training diverged with learning_rate_init={self.learning_rate_init:g}, towards "
                "non-finite parameter weights. Try a smaller rate, or scale the data."
            ) from error
        finally:
            monitor.restore_best()
        if not (lesson.partial or monitor.converged):
            warnings.warn(
                f"Stochastic Optimizer: Maximum iterations ({self.max_iter}) reached while "
                "training still gained more than tol. Raise max_iter to let it converge.",
                ConvergenceWarning,
                stacklevel=4,
            )

    def _batch_rows(self, rows: int) -> int:
        if self.batch_size == "auto":
            return min(_AUTO_BATCH, rows)
        if self.batch_size > rows:
            warnings.warn(f"batch_size is clipped to the {rows} rows of X.", stacklevel=5)
        return min(int(self.batch_size), rows)

    def _run_lbfgs(self, network: Network, rows: Rows) -> None:
        def report(intermediate_result: Any) -> None:
            print(f"loss = {self._head.reported(intermediate_result.fun):.8f}")

        result = lbfgs.minimize(
            network,
            rows,
            self._head.objective(float(self.alpha)),
            options={"maxiter": self.max_iter, "maxfun": self.max_fun, "gtol": self.tol},
            callback=report if self.verbose else None,
        )
        if not np.isfinite(result.fun):
            raise SolverDivergenceError("lbfgs met a loss that is not finite. Scale the data.")
        self.n_iter_ = min(result.nit, self.max_iter)
        self.loss_ = self._head.reported(float(result.fun))
        if not result.success:
            warnings.warn(
                f"lbfgs failed to converge in {result.nit} iterations: {result.message}",
                ConvergenceWarning,
                stacklevel=4,
            )


@dataclass(eq=False, repr=False)
class MLPClassifier(Classifier, MLP):
    """A multi-layer perceptron, with the parameters and attributes of scikit-learn's class.

    These are added or widened; docs/scikit-learn.md has the details.

    Parameters
    ----------
    activation : activator, name or function, or a list with one for each hidden layer
    loss : "log_loss", or any of canter's losses, its name, or a function
    class_weight : dict or "balanced"
    dropout : float, or a list with one for each hidden layer
    standardize : bool
        Whether badly scaled columns are standardized inside the model.
    dtype : "float32" or "float64"
        The type to train in; by default that of X.

    Attributes
    ----------
    network_ : canter.Network
        From raw inputs to probabilities.
    """

    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"
    _: KW_ONLY
    loss: Any = "log_loss"
    class_weight: Any = None

    _parameter_constraints: ClassVar = MLP._parameter_constraints | {
        "class_weight": [StrOptions({"balanced"}), dict, list, None]
    }


@dataclass(eq=False, repr=False)
class MLPRegressor(Regressor, MLP):
    """A multi-layer perceptron, with the parameters and attributes of scikit-learn's class.

    These are added or widened; docs/scikit-learn.md has the details.

    Parameters
    ----------
    loss : "squared_error", or any of canter's losses, its name, or a function
    activation : activator, name or function, or a list with one for each hidden layer
    dropout : float, or a list with one for each hidden layer
    standardize : bool
        Whether badly scaled columns and targets are standardized inside the model.
    dtype : "float32" or "float64"
        The type to train in; by default that of X.

    Attributes
    ----------
    network_ : canter.Network
        From raw inputs to predictions in the targets' own units.
    """

    loss: Any = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"

    def _target_scaling(self, rows: Rows, dtype: np.dtype[Any], glimpse: bool) -> Scaling | None:
        rule = {"identity": column_scaling, "exp": count_scaling}.get(self._head.ending.name)
        return rule(rows.y, rows.weights, dtype, glimpse) if rule else None
