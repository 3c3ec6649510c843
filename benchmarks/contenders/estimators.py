"""The same scikit-learn program for both libraries: only `module`, the import, differs."""

from functools import partial
from importlib import import_module
from typing import Any

from sklearn.model_selection import GridSearchCV

from benchmarks.data import Data
from benchmarks.task import Task

GRID = {
    "hidden_layer_sizes": [(100,), (64, 32)],
    "learning_rate_init": [1e-3, 3e-3],
    "alpha": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1],
}


def build(module: str, kind: str, epochs: int) -> Any:
    """Default settings, but that it never stops early, so both libraries do the same work."""
    estimator = getattr(import_module(module), kind)
    return estimator(max_iter=epochs, n_iter_no_change=epochs, random_state=0)


def fit(data: Data, **settings: Any) -> Task:
    model = build(**settings)
    return Task(lambda: model.fit(*data).loss_curve_, trains=True)


def search(data: Data, **settings: Any) -> Task:
    grid = GridSearchCV(build(**settings), GRID, cv=3, error_score="raise")
    return Task(lambda: grid.fit(*data).best_estimator_.loss_curve_, trains=True)


def predict(data: Data, **settings: Any) -> Task:
    return Task(partial(build(**settings).fit(*data).predict, data[0][:1]))
