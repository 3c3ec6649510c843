"""What the MLP estimators add to scikit-learn's, and how they meet bad input."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import canter as ct
from canter.sklearn import MLPClassifier, MLPRegressor
from canter.sklearn.stochastic import Monitor

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore:batch_size is clipped"
)

X = np.random.default_rng(0).normal(size=(96, 3))
LABELS = np.array(["ant", "bee", "cow"])[X.argmax(1)]
NUMBERS = X @ [1.0, 0.5, 0.0]
FRAMES = [pd.DataFrame, pl.DataFrame]
SMALL = {"hidden_layer_sizes": (8,), "learning_rate_init": 0.03, "batch_size": 32}


def classifier(**settings):
    return MLPClassifier(**SMALL | {"random_state": 0} | settings)


def regressor(**settings):
    return MLPRegressor(**SMALL | {"random_state": 0} | settings)


def test_each_layer_has_its_own_activator_and_dropout():
    model = regressor(hidden_layer_sizes=(8, 4), activation=["logistic", np.sin], dropout=[0.1, 0])
    model.fit(X, NUMBERS)
    (first, second, last), biases = model.coefs_, model.intercepts_
    hidden = 1 / (1 + np.exp(-(X @ first + biases[0])))
    assert_allclose(model.hidden_outputs(X, 0), hidden)
    assert_allclose(model.hidden_outputs(X), np.sin(hidden @ second + biases[1]), atol=1e-12)
    assert_allclose(model.predict(X), (model.hidden_outputs(X) @ last + biases[2])[:, 0])
    assert model.loss_ > 2 * clone(model).set_params(dropout=0).fit(X, NUMBERS).loss_
    with pytest.raises(ValueError, match="2 hidden layers"):
        model.hidden_outputs(X, 2)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_a_learned_activator_trains_in_a_copy(solver):
    given = ct.prelu(0.25)
    model = regressor(activation=given, solver=solver, max_iter=10).fit(X, NUMBERS)
    (start,), (slope,) = (a.parameters().values() for a in (given, model.network_[0].activation))
    assert start == 0.25 != slope


def test_training_goes_on_after_a_pickle_with_the_users_own_formulas():
    model = regressor(activation=ct.activator(lambda x: x * np.cos(x)))
    model.set_params(loss=ct.loss(lambda output, target: (output - target) ** 4))
    loaded = pickle.loads(pickle.dumps(model.partial_fit(X, NUMBERS)))
    assert_array_equal(*(each.partial_fit(X, NUMBERS).predict(X) for each in (model, loaded)))


@pytest.mark.parametrize("name", ct.losses)
@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_learns_with_every_loss(name, classes):
    y = LABELS if classes == 3 else np.where(X[:, 0] > 0, 7, -2)
    model = classifier(loss=name).fit(X, y)
    assert model.score(X, y) > 0.9
    if "hinge" in name:
        assert not hasattr(model, "predict_proba")
        margins = model.decision_function(X)
        chosen = margins.argmax(1) if classes == 3 else (margins > 0).astype(int)
    else:
        assert_allclose(model.predict_proba(X).sum(1), 1)
        chosen = model.predict_proba(X).argmax(1)
    assert_array_equal(model.classes_[chosen], model.predict(X))


def test_a_quantile_loss_finds_the_quantile_of_raw_targets():
    y = 4000 + 800 * np.random.default_rng(1).normal(size=96)
    model = regressor(loss=ct.quantile(0.8), alpha=3, learning_rate_init=0.01).fit(X, y)
    assert (y < model.predict(X)).mean() == pytest.approx(0.8, abs=0.05)


def test_a_loss_with_units_sees_the_users_own():
    y = 4000 + 800 * NUMBERS
    model = regressor(loss=ct.huber(delta=100), alpha=0, learning_rate_init=1e-12, max_iter=1)
    assert model.fit(X, y).loss_ == pytest.approx(ct.huber(model.predict(X), y, delta=100))
    assert model.set_params(learning_rate_init=0.01, max_iter=100).fit(X, y).score(X, y) > 0.99


def test_class_weights_multiply_sample_weights():
    weights, labels = np.linspace(0.5, 2, 96), np.array(["1", "2", "3"])[X.argmax(1)]
    totals = {label: weights[labels == label].sum() for label in "123"}
    balanced = {label: weights.sum() / 3 / total for label, total in totals.items()}
    for given, factors in [({"2": 5}, {"2": 5}), ("balanced", balanced)]:
        product = weights * [factors.get(label, 1) for label in labels]
        assert_allclose(
            classifier(class_weight=given, max_iter=5).fit(X, labels, weights).predict_proba(X),
            classifier(max_iter=5).fit(X, labels, product).predict_proba(X),
        )


@pytest.mark.parametrize(("make", "y"), [(classifier, LABELS), (regressor, NUMBERS * 500)])
def test_given_validation_rows_stop_training_and_pick_the_best_epoch(make, y):
    weights = np.linspace(0, 1, 32)
    model = make(tol=0.01).fit(
        X[:64], y[:64], X_val=X[64:], y_val=y[64:], sample_weight_val=weights
    )
    assert model.t_ == 64 * model.n_iter_ < 64 * model.max_iter
    best = pytest.approx(model.score(X[64:], y[64:], weights))
    assert model.best_validation_score_ == max(model.validation_scores_) == best


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("labels", [["up", "down"], [1, 2, 3], [True, False], [2.0, -1.0]])
def test_labels_come_back_as_they_were_given(labels, early_stopping):
    y = np.array(labels)[X[:, : len(labels)].argmax(1)]
    predicted = classifier(early_stopping=early_stopping).fit(X, y).predict(X)
    assert predicted.dtype == y.dtype
    assert (predicted == y).mean() > 0.8


def test_a_class_of_one_row_does_not_prevent_early_stopping():
    y = np.where(np.arange(96) == 0, "doe", LABELS)
    assert classifier(early_stopping=True).fit(X, y).score(X, y) > 0.8


def test_partial_fit_takes_batches_that_lack_classes_and_refuses_new_ones():
    model = classifier().partial_fit(X, LABELS, classes=["ant", "bee", "cow"])
    before = model.predict_proba(X[:1])
    after = model.partial_fit(X[:1], ["cow"]).predict_proba(X[:1])
    assert after[0, 2] != before[0, 2]
    with pytest.raises(ValueError, match="dog"):
        model.partial_fit(X[:1], ["dog"])
    with pytest.raises(ValueError, match="same classes"):
        model.partial_fit(X[:1], ["cow"], classes=["cow"])
    assert_array_equal(model.predict_proba(X[:1]), after)
    assert (model.t_, len(model.loss_curve_)) == (97, 2)


@pytest.mark.parametrize("frame", FRAMES)
def test_frames_train_as_arrays_and_their_columns_cannot_be_mixed_up(frame):
    table = frame(dict(zip("abc", X.T)))
    model = regressor().fit(table, frame({"y": NUMBERS})["y"])
    assert_allclose(model.predict(table), regressor().fit(X, NUMBERS).predict(X))
    with pytest.raises(ValueError, match="same order"):
        model.predict(table[["b", "a", "c"]])
    assert_allclose(model.network_(table[["b", "a", "c"]])[:, 0], model.predict(table))


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize(
    ("cells", "complaint"),
    [
        (["Dream", "Biscoe"], r"text \('Dream'\) in row 0"),
        ([1.0, None], "a missing value .* in row 1"),
        ([1.0, np.inf], "infinity in row 1"),
        (np.array(["2020-01-01", "2021-01-01"], "M8[us]"), "a date"),
    ],
)
def test_errors_name_the_column_and_the_recipe(frame, cells, complaint):
    bad = frame({"mass": [1.0, 2.0], "place": cells})
    if frame is pl.DataFrame and "date" in complaint:  # polars hands dates over as numbers
        assert regressor().fit(bad, [0, 1]).score(bad, [0, 1]) > 0.9
        return
    fitted = regressor().fit(frame({"mass": [1.0, 2.0], "place": [0.0, 1.0]}), [0, 1])
    for call in (lambda: regressor().fit(bad, [0, 1]), lambda: fitted.predict(bad)):
        with pytest.raises(ValueError, match=f"'place' .* {complaint}.*Text and missing cells"):
            call()


@pytest.mark.parametrize(
    "table",
    [
        np.array([[1, 2], [3, np.nan]]),
        [[1, 2], [3, "x"]],
        [[1, 2], [3, None]],
        sparse.csc_array([[1, 0], [0, np.nan]]),
        np.ma.array([[1, 2], [3, 4]], mask=[[0, 0], [0, 1]]),
        pd.DataFrame([[1, 2], [3, None]], dtype="Int64"),
        np.array([[1, 2], [3, "NaT"]], "m8[s]"),
        pd.DataFrame(np.array([["2020", "2021"], ["2022", "NaT"]], "M8[s]")),
    ],
)
def test_errors_number_the_column_where_it_has_no_name(table):
    with pytest.raises(ValueError, match=r"Column '?1'? of X .* in row 1"):
        regressor().fit(table, [0, 1])


@pytest.mark.parametrize(
    ("settings", "arguments", "complaint"),
    [
        ({"activation": "rellu"}, {}, "no activator 'rellu'"),
        ({"activation": ["relu", "tanh"]}, {}, "2 entries, but there are 1 hidden"),
        ({"hidden_layer_sizes": (4, 0)}, {}, "hidden_layer_sizes"),
        ({"dropout": [1]}, {}, "dropout"),
        ({"dropout": 0.5, "solver": "lbfgs"}, {}, "dropout"),
        ({"loss": "lgo_loss"}, {}, "no loss 'lgo_loss'"),
        ({"dtype": np.int32}, {}, "float32 or float64"),
        ({"class_weight": {"Ant": 2}}, {}, "keys among"),
        ({"class_weight": {"ant": -1}}, {}, "not negative"),
        ({"early_stopping": True, "validation_fraction": 0.01}, {}, "too small"),
        ({"warm_start": True, "hidden_layer_sizes": (9,)}, {}, "cannot change"),
        ({"warm_start": True}, {"y": LABELS == "ant"}, "same classes"),
        ({}, {"y": [None, *LABELS[1:]]}, "lack a label"),
        ({}, {"y": np.ma.masked_equal(X.argmax(1), 0)}, "masked"),
        ({}, {"y": (X > 0) + 1}, "must hold 0 and 1"),
        ({"early_stopping": True}, {"sample_weight": np.eye(96)[0]}, "too small"),
        ({}, {"X_val": X[:1], "y_val": LABELS[:1]}, "too small"),
        ({}, {"X_val": X * np.nan, "y_val": LABELS}, "about the validation rows"),
        ({}, {"X_val": X}, "both X_val and y_val"),
        ({}, {"X_val": X[:, :2], "y_val": LABELS}, "2 features"),
        ({}, {"X": X[:, :2], "y": NUMBERS}, "Unknown label type"),
        ({}, {"sample_weight": -np.ones(96)}, "Negative"),
    ],
)
def test_a_refused_fit_leaves_the_model_as_it_was(settings, arguments, complaint):
    model = classifier(max_iter=2).fit(X, LABELS)
    before, parameters = model.predict_proba(X), model.get_params()
    with pytest.raises(ValueError, match=complaint):
        model.set_params(**settings).fit(**{"X": X, "y": LABELS} | arguments)
    assert_array_equal(model.set_params(**parameters).predict_proba(X), before)
    assert (model.n_features_in_, model.classes_.tolist()) == (3, ["ant", "bee", "cow"])


@pytest.mark.parametrize("make", [classifier, regressor])
@pytest.mark.parametrize(
    "y",
    [
        ["ant", np.nan, "bee"],
        pd.Series(["ant", None, "bee"], dtype="string"),
        pd.Series(["ant", None, "bee"], dtype="category"),
        pd.Series([1.5, pd.NA, 2.5], dtype=object),
        pd.Series(np.array([1, "NaT", 2], "m8[s]")),
        np.array([["2020", "2020"], ["2021", "NaT"], ["2022", "2022"]], "M8[s]"),
        pl.Series(["ant", None, "bee"]),
    ],
)
def test_a_missing_target_is_named_by_its_row(make, y):
    with pytest.raises(ValueError, match=r"y holds .* in row 1\. Drop"):
        make().fit(X[:3], y)


def test_later_multilabel_targets_are_checked_as_the_first_are():
    model = classifier().partial_fit(X, X > 0, classes=[0, 1, 2])
    with pytest.raises(ValueError, match=r"0\.1 in row 0"):
        model.partial_fit(X[:1], [[1, 0.1, 0]])


@pytest.mark.parametrize(
    ("fitted", "later", "method", "absent"),
    [
        ("hinge", "log_loss", "decision_function", "predict_proba"),
        ("log_loss", "hinge", "predict_proba", "decision_function"),
    ],
)
def test_the_methods_follow_the_loss_that_was_fitted(fitted, later, method, absent):
    model = classifier(loss=fitted, max_iter=2).fit(X, LABELS)
    before = getattr(model, method)(X)
    assert_array_equal(getattr(model.set_params(loss=later), method)(X), before)
    assert not hasattr(model, absent)


def test_a_row_that_overflows_float32_gets_an_error_and_no_class():
    model = classifier(dtype="float32", max_iter=2).fit(X, LABELS)
    with pytest.raises(ValueError, match=r"row 1 of X.* float32"):
        model.predict(X[:2] * [[1], [1e300]])


def test_columns_that_are_named_by_numbers_cannot_be_mixed_up_either():
    model = regressor(max_iter=1).fit(pd.DataFrame(X), NUMBERS)
    with pytest.raises(ValueError, match="same order"):
        model.predict(pd.DataFrame(X)[[1, 0, 2]])


def test_a_negative_count_is_named_as_the_user_gave_it():
    y = np.where(np.arange(96) == 70, -3, 50)
    with pytest.raises(ValueError, match=r"-3.0 in row 70, but poisson"):
        regressor(loss="poisson", early_stopping=True).fit(X, y)


def test_divergence_raises_and_a_smaller_rate_then_trains():
    model = regressor(solver="sgd", max_iter=5, warm_start=True).fit(X, NUMBERS)
    untroubled = copy.deepcopy(model)
    with pytest.raises(ct.DivergenceError, match="learning_rate_init=50") as caught:
        model.set_params(learning_rate_init=50).fit(X, NUMBERS)
    assert isinstance(caught.value, ValueError)
    assert len(model.loss_curve_) == 5
    for each in (model, untroubled):
        each.set_params(learning_rate_init=0.01, max_iter=50).fit(X, NUMBERS)
    assert model.loss_curve_ == untroubled.loss_curve_
    assert model.loss_ < model.loss_curve_[4]


@pytest.mark.parametrize("schedule", ["constant", "adaptive"])
def test_partial_fit_takes_the_smaller_rate_that_its_error_asks_for(schedule):
    model = regressor(solver="sgd", momentum=0, learning_rate=schedule).partial_fit(X, NUMBERS)
    with pytest.raises(ct.DivergenceError, match="smaller rate"):
        model.partial_fit(X * 1e30, NUMBERS)
    before = model.predict(X)
    model.set_params(learning_rate_init=1e-70).partial_fit(X * 1e30, NUMBERS)
    assert_allclose(model.predict(X), before, atol=1e-6)


def test_ctrl_c_is_raised_and_keeps_what_was_learned(monkeypatch):
    model, watch = regressor(max_iter=200), Monitor.__call__

    def interrupt(monitor, network, history):
        watch(monitor, network, history)
        if history.epochs >= 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Monitor, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, NUMBERS)
    monkeypatch.undo()
    assert 3 <= model.n_iter_ < 200
    expected = regressor(max_iter=model.n_iter_).fit(X, NUMBERS)
    assert_array_equal(model.predict(X), expected.predict(X))


@pytest.mark.parametrize("patience", [1, 4, 25])
@pytest.mark.parametrize("solver", [{}, {"solver": "sgd", "learning_rate": "adaptive"}])
def test_epochs_that_pass_unwatched_end_where_watched_ones_do(patience, solver):
    settings = solver | {"max_iter": 2000, "tol": 0.003, "n_iter_no_change": patience}
    quick, watched = (regressor(verbose=v, **settings).fit(X, NUMBERS) for v in (False, True))
    assert patience < quick.n_iter_ == watched.n_iter_ < 2000
    assert (quick.loss_curve_, quick.t_) == (watched.loss_curve_, watched.t_)
    assert_array_equal(quick.predict(X), watched.predict(X))


@pytest.mark.parametrize("unit", [1, 1000])
def test_assigned_weights_take_effect(unit):
    table, y = X * unit + unit - 1, NUMBERS * unit + unit - 1
    source, model = regressor().fit(table, y), regressor(max_iter=1).fit(table[:32], y[:32])
    model.coefs_, model.intercepts_ = copy.deepcopy(source.coefs_), source.intercepts_
    assert_allclose(model.predict(table), source.predict(table))
    model.intercepts_[-1] = model.intercepts_[-1] + 5
    assert_allclose(model.predict(table), source.predict(table) + 5)
    with pytest.raises(ValueError, match="shapes"):
        model.coefs_[0] = model.coefs_[0].T
    if unit == 1:
        model.coefs_[-1][...] = 0
        assert np.ptp(model.predict(table)) == 0
    else:
        with pytest.raises(ValueError, match="read-only"):
            model.coefs_[-1][...] = 0


def test_a_kept_list_of_weights_changes_only_the_item_that_is_assigned():
    model = regressor().partial_fit(X * 100, NUMBERS)
    kept = model.coefs_
    first = model.partial_fit(X * 100, NUMBERS).coefs_[0]
    kept[1] = np.ones((8, 1))
    kept[1][0] = 5
    assert_array_equal(model.coefs_[0], first)
    assert model.coefs_[1].sum() == 12


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame])
def test_a_few_rows_get_the_answers_and_the_errors_that_many_do(kind):
    def frame(values):
        return kind(dict(zip("abc", values.T)))

    values = np.random.default_rng(0).integers(-2, 3, (300, 3))
    model = regressor().fit(frame(values), values[:, 0])
    for dtype in (int, float, np.float32):
        many = model.predict(frame(values.astype(dtype)))
        assert_allclose(model.predict(frame(values[:2].astype(dtype))), many[:2], 1e-12)
    for call in (model.predict, lambda table: model.partial_fit(table, values[:2, 0])):
        with pytest.raises(ValueError, match="same order"):
            call(frame(values[:2])[list("cab")])
        with pytest.raises(ValueError, match="Column 'b' of X holds infinity"):
            call(frame(np.add(values[:2], [0, np.inf, 0])))
        with pytest.warns(UserWarning, match="feature names"):
            call(values[:2])


def test_later_calls_of_partial_fit_check_what_is_new():
    y = np.arange(len(X)) % 2
    model = MLPClassifier(2).partial_fit(X, y, classes=[0, 1])
    for message, arguments in {
        "inconsistent numbers": (X, y[1:]),
        "y contains NaN": (X, y * np.nan),
        "classes not in classes_": (X, y + 0.5),
        "features": (X[:, 1:], y),
        "0 sample": (X[:0], y[:0]),
        "same classes": (X, y, None, [0, 1, 2]),
    }.items():
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
    for _ in range(2):
        with pytest.raises(ValueError, match="'alpha' parameter"):
            model.set_params(alpha=-1).partial_fit(X, y)
    assert model.set_params(alpha=1).partial_fit(X, y, classes=[1, 0]).t_ == 2 * len(X)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_validation_score_is_scikit_learns(weighted):
    y, weights = np.c_[NUMBERS, X[:, 0], np.ones(len(X))], np.arange(len(X)) if weighted else None
    model = regressor().fit(X, y, X_val=X, y_val=y, sample_weight_val=weights)
    assert_allclose(model.best_validation_score_, model.score(X, y, weights), 1e-12)
