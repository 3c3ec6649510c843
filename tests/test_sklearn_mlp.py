"""The MLP estimators against scikit-learn's own, and against its checks."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.utils import estimator_checks

import canter as ct
from canter.runtime import compiler
from canter.sklearn import MLPClassifier, MLPRegressor, NetworkRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 4))
SIGNAL = X[:, :3] + 0.3 * RANDOM.normal(size=(60, 3))
WEIGHTS = RANDOM.uniform(0.1, 3, 60)
TASKS = {
    "binary": (MLPClassifier, np.where(SIGNAL[:, 0] > 0, "up", "down"), {}),
    "multiclass": (MLPClassifier, SIGNAL.argmax(1) + 1, {}),
    "multilabel": (MLPClassifier, (SIGNAL > 0).astype(int), {}),
    "number": (MLPRegressor, SIGNAL[:, 0], {}),
    "counts": (MLPRegressor, RANDOM.poisson(np.exp(SIGNAL[:, 0] / 2)), {"loss": "poisson"}),
}
SMALL = {"hidden_layer_sizes": (6,), "batch_size": 16, "max_iter": 12, "random_state": 0}


def small(task, **settings):
    kind, y, own = TASKS[task]
    return kind(**SMALL | own | settings), y


def twins(task, **settings):
    """Ours and scikit-learn's. Unshuffled, they take the same steps."""
    ours, y = small(task, shuffle=False, **settings)
    theirs = getattr(neural_network, type(ours).__name__)()
    return ours, theirs.set_params(**{k: getattr(ours, k) for k in theirs.get_params()}), y


def assert_alike(ours, theirs, skipping=()):
    fitted = {name for name in vars(theirs) if name.endswith("_") and name[0] != "_"}
    for name in fitted - {"coefs_", "intercepts_", *skipping}:
        mine, expected = getattr(ours, name), getattr(theirs, name)
        if np.asarray(expected).dtype.kind == "f":
            assert_allclose(mine, expected, rtol=1e-7, err_msg=name)
        else:
            assert_array_equal(mine, expected, err_msg=name)
    arrays = [model.coefs_ + model.intercepts_ for model in (ours, theirs)]
    for mine, expected in zip(*arrays, strict=True):
        assert_allclose(mine, expected, rtol=1e-6, atol=1e-9)
    if hasattr(theirs, "classes_"):
        assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)
        assert_allclose(ours.predict_log_proba(X), theirs.predict_log_proba(X), atol=1e-6)
    else:
        assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-6, strict=True)


@estimator_checks.parametrize_with_checks([MLPClassifier(), MLPRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "estimator", [MLPClassifier(), MLPRegressor(), NetworkRegressor(ct.Network(ct.Dense(None, 1)))]
)
@pytest.mark.parametrize(
    "check", ["check_param_validation", "check_dataframe_column_names_consistency"]
)
def test_checks_that_scikit_learn_keeps_for_its_own_estimators(estimator, check):
    getattr(estimator_checks, check)(type(estimator).__name__, estimator)


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
@pytest.mark.parametrize("method", ["__init__", "fit", "partial_fit"])
def test_signatures_extend_those_of_scikit_learn(kind, method):
    ours, theirs = (
        inspect.signature(getattr(owner, method)).parameters.values()
        for owner in (kind, getattr(neural_network, kind.__name__))
    )
    assert {(p.name, p.default) for p in theirs} <= {(p.name, p.default) for p in ours}
    positional = [[p.name for p in each if p.kind != p.KEYWORD_ONLY] for each in (ours, theirs)]
    assert positional[0] == positional[1]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
def test_training_equals_that_of_scikit_learn(task, solver):
    ours, theirs, y = twins(task, solver=solver, alpha=0.3, learning_rate_init=0.02)
    assert_alike(ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS))


@pytest.mark.parametrize(
    "settings",
    [
        {"beta_1": 0.5, "beta_2": 0.9, "epsilon": 0.01},
        {"activation": "logistic"},
        {"activation": "tanh", "hidden_layer_sizes": (6, 3)},
        {"activation": "logistic", "hidden_layer_sizes": ()},
        {"activation": "identity", "hidden_layer_sizes": 6, "batch_size": "auto"},
        {"tol": 0.1, "n_iter_no_change": 3},
        {"tol": 0.1, "n_iter_no_change": np.inf, "learning_rate": "adaptive"},
        {"solver": "sgd", "nesterovs_momentum": False, "momentum": 0.5},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.1, "max_iter": 200},
        {"solver": "lbfgs", "max_fun": 4},
        {"solver": "lbfgs", "tol": 0.05},
        {"early_stopping": True, "learning_rate_init": 0.1, "n_iter_no_change": 2},
    ],
    ids=str,
)
def test_each_parameter_has_its_meaning_in_a_warm_start_too(settings):
    ours, theirs, y = twins("number", warm_start=True, **settings)
    for _ in range(2):
        assert_alike(ours.fit(X, y), theirs.fit(X, y))


def test_a_warm_start_that_never_beats_the_old_score_keeps_what_it_learned():
    ours, theirs, y = twins("number", warm_start=True, early_stopping=True, learning_rate_init=0.05)
    noise = np.random.default_rng(1).normal(size=len(y))
    for model in (ours, theirs):
        best = model.fit(X, y).best_validation_score_
        assert model.fit(X, noise).best_validation_score_ == best
    assert_alike(ours, theirs)


def test_several_targets_train_as_in_scikit_learn():
    ours, theirs, _ = twins("number", solver="sgd", alpha=0)
    assert_alike(ours.fit(X, SIGNAL), theirs.fit(X, SIGNAL))
    for model in (ours, theirs):
        model.set_params(alpha=1).fit(X, SIGNAL)
    assert_alike(ours, theirs, skipping=["loss_", "loss_curve_", "best_loss_"])


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "number"])
def test_partial_fit_equals_that_of_scikit_learn_across_a_pickle(task):
    ours, theirs, y = twins(task)
    classes = {"multiclass": {"classes": [1, 2, 3]}, "multilabel": {"classes": [0, 1, 2]}}
    for part in [slice(0, 32), slice(32, 48), slice(0, 32)]:
        for model in (ours, theirs):
            model.partial_fit(X[part], y[part], **classes.get(task, {}))
        ours = pickle.loads(pickle.dumps(ours))
    assert_alike(ours, theirs)


def test_assigned_weights_leave_the_old_arrays_and_the_solvers_state_alone():
    ours, theirs, y = twins("number")
    for model in (ours, theirs):
        model.partial_fit(X, y)
    before = compiler.compilations
    kept = ours.coefs_, ours.intercepts_[1]
    ours.coefs_ = [np.zeros_like(array) for array in ours.coefs_]
    ours.intercepts_[1] = [7]
    assert_array_equal(ours.network_.parameters()["1.bias"], [7])
    ours.coefs_, ours.intercepts_[1] = kept
    ours.partial_fit(X, y)
    assert compiler.compilations == before
    assert_alike(ours, theirs.partial_fit(X, y))


def test_a_fit_equals_as_many_partial_fits():
    whole, y = small("number", dropout=0.2)
    pieces = clone(whole)
    for _ in range(whole.max_iter):
        pieces.partial_fit(X, y)
    assert_array_equal(pieces.predict(X), whole.fit(X, y).predict(X))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix])
def test_sparse_rows_train_alike(solver, form):
    model, y = small("multiclass", solver=solver, early_stopping=True)
    table = np.where(X > 0.3, X * [1, 1, 100, 1], 0)
    expected = model.fit(table, y, WEIGHTS).predict_proba(table)
    assert_allclose(model.fit(form(table), y, WEIGHTS).predict_proba(form(table)), expected, 1e-6)


@pytest.mark.parametrize(
    ("given", "asked", "trained"),
    [("f8", None, "f8"), ("f4", None, "f4"), ("i4", None, "f8"), ("f8", "float32", "f4")],
)
def test_the_float_type_follows_the_input_unless_asked(given, asked, trained):
    model, y = small("number", dtype=asked)
    table = (X * 100).astype(given)
    model.fit(table, y * 100)
    assert model.network_.dtype == model.predict(table).dtype == trained
    assert all(array.dtype == trained for array in model.coefs_ + model.intercepts_)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_running_out_of_iterations_warns(solver, capsys):
    model, y = small("number", solver=solver, verbose=True)
    with pytest.warns(ConvergenceWarning):
        model.fit(X, y)
    assert capsys.readouterr().out.count("loss = ") == model.n_iter_ == 12


def test_other_numeric_settings_and_other_data_compile_nothing():
    model, y = small("number")
    model.fit(X * 50, y * 50).predict(X)
    before = compiler.compilations
    model.set_params(alpha=0.5, learning_rate_init=0.01, beta_1=0.8, random_state=1)
    model.fit(X[:50] * 70, y[:50] * 90).predict(X)
    assert compiler.compilations == before


def test_a_search_in_two_processes_gives_the_serial_scores():
    model, y = small("binary")
    grid = {"activation": ["relu", ct.activator(lambda x: x + np.sin(x) ** 2)], "alpha": [0, 9]}
    searches = [GridSearchCV(model, grid, cv=2, n_jobs=n, scoring="neg_log_loss") for n in (1, 2)]
    serial, parallel = (search.fit(X, y).cv_results_["mean_test_score"] for search in searches)
    assert_array_equal(serial, parallel)
    assert len(set(serial)) == 4


def test_without_scikit_learn_the_error_names_the_extra():
    program = "import sys; sys.modules['sklearn'] = None; import canter.sklearn"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "canter[sklearn]" in run.stderr.splitlines()[-1]
