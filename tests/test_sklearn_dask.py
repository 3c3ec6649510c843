"""Searches on a Dask cluster whose workers are processes on the loopback interface."""

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV

import canter as ct
from canter.sklearn import MLPClassifier

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(120, 4)) * [1, 50, 1, 1]
Y = X[:, 0] * X[:, 1] > 0
LOOPBACK = "127.0.0.1:0"


def searcher():
    """A function that gives a search's scores. Being local, it can be sent to a worker."""
    x, y = X, Y

    def scores(alphas, jobs=1):
        snake = ct.activator(lambda x: x + np.sin(x) ** 2)
        model = MLPClassifier((8,), batch_size=16, max_iter=10, random_state=0)
        grid = {"activation": [snake, "relu"], "alpha": alphas}
        search = GridSearchCV(model, grid, cv=3, scoring="neg_log_loss", n_jobs=jobs, refit=False)
        return search.fit(x, y).cv_results_["mean_test_score"]

    return scores


def test_workers_give_the_serial_scores_and_compile_each_shape_once():
    def compilations():
        from canter.runtime import compiler

        return compiler.compilations

    scores, alphas = searcher(), [0, 0.1, 1, 10]
    with distributed.Client(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=LOOPBACK,
        worker_dashboard_address=LOOPBACK,
    ) as client:
        with joblib.parallel_config(backend="dask"):
            found = scores(alphas, jobs=-1)
        counts = client.run(compilations)
        client.restart()
        client.run(scores, [0])
        once = max(client.run(compilations).values())
    assert_array_equal(found, scores(alphas))
    assert len(set(found)) == 8
    assert 0 < max(counts.values()) <= once
