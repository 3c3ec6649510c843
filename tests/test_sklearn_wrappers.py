"""`NetworkClassifier` and `NetworkRegressor`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import canter as ct
from canter.sklearn import NetworkClassifier, NetworkRegressor

X = np.random.default_rng(0).normal(size=(96, 3))
LABELS = np.array(["ant", "bee", "cow"])[X.argmax(1)]
NUMBERS = X @ [1.0, 0.5, 0.0]


def network(outputs, *ending, **options):
    return ct.Network(ct.Dense(3, 8, ct.tanh), ct.Dense(8, outputs), *ending, **options)


def classifier(net, **settings):
    return NetworkClassifier(net, optimizer=ct.Adam(0.05), random_state=0, **settings)


@parametrize_with_checks(
    [
        NetworkRegressor(
            ct.Network(ct.Dense(None, 1), dtype=np.float64),
            optimizer=ct.Adam(0.1),
            batch_size=None,
            epochs=30,
        )
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_it_trains_a_copy_as_fit_would():
    given, optimizer, weights = network(1, seed=0), ct.Momentum(), np.linspace(0, 3, 96)
    before = given(X)
    model = NetworkRegressor(given, optimizer=optimizer).fit(X, NUMBERS, weights)
    assert_array_equal(given(X), before)
    assert optimizer.steps == 0
    history = given.fit(X, NUMBERS, loss=ct.mse, optimizer=optimizer, sample_weight=weights)
    assert_allclose(model.predict(X), given(X)[:, 0], atol=1e-6)
    assert_allclose(model.history_["loss"], history["loss"], rtol=1e-5)


@pytest.mark.parametrize("layout", ["BCHW", "BHWC", "WHCB"])
def test_a_convolutional_network_takes_images_of_bytes(layout):
    digits = load_digits()
    images = np.expand_dims(digits.images.astype(np.uint8), 1 if layout == "BCHW" else 3)
    layers = ct.Standardize(), ct.Conv((3, 3), 1, 4, ct.relu), ct.Flatten(), ct.Dense(None, 10)
    model = NetworkClassifier(ct.Network(*layers, layout=layout), patience=3, random_state=0)
    model.fit(images[:1500], digits.target[:1500] + 1)
    assert model.score(images[1500:], digits.target[1500:] + 1) > 0.8


@pytest.mark.parametrize(
    ("y", "outputs", "ending"),
    [
        (LABELS, 3, []),
        (LABELS, 3, [ct.softmax]),
        (LABELS, 3, [ct.sigmoid]),
        (LABELS, 3, [ct.softsign]),
        (X[:, 0] > 0, 1, []),
        (X[:, 0] > 0, 1, [ct.sigmoid]),
        (X[:, 0] > 0, 2, []),
        (X > 0, 3, []),
    ],
)
def test_probabilities_come_from_any_ending(y, outputs, ending):
    model = classifier(network(outputs, *ending)).fit(X, y)
    shares = model.predict_proba(X)
    assert model.score(X, y) > 0.85
    if y.ndim == 1:
        assert_allclose(shares.sum(1), 1, rtol=1e-6)
        assert_array_equal(model.classes_[shares.argmax(1)], model.predict(X))
    assert shares.min() >= 0
    assert shares.max() > (0.7 if ending == [ct.softsign] else 0.95)


def test_a_poisson_regressor_gets_its_link():
    model = NetworkRegressor(network(1), loss="poisson", optimizer=ct.Adam(0.03), random_state=0)
    counts = np.round(20 * np.exp(NUMBERS / 2))
    assert model.set_params(epochs=40).fit(X, counts).score(X, counts) > 0.9
    assert_array_equal(model.network_(X)[:, 0], model.predict(X))


@pytest.mark.parametrize(
    ("model", "y", "complaint"),
    [
        (classifier(network(4)), LABELS, "3 classes, but the network has 4 outputs"),
        (classifier(network(3, ct.softmax)), X > 0, "ends in softmax"),
        (classifier(network(3), loss="cross_entropy"), X > 0, "one class a row"),
        (NetworkRegressor(network(2)), NUMBERS, "1 columns, but the network has 2 outputs"),
        (NetworkRegressor(network(4, ct.Reshape(2, 2))), NUMBERS, "flat row"),
    ],
)
def test_a_network_that_does_not_suit_the_targets_is_refused(model, y, complaint):
    with pytest.raises(ValueError, match=complaint):
        model.fit(X, y)
    assert not hasattr(model, "network_")


def test_warm_starts_and_partial_fits_go_on_across_a_pickle():
    whole = classifier(network(3), epochs=3)
    pieces = clone(whole).set_params(epochs=1, warm_start=True)
    pieces = pickle.loads(pickle.dumps(pieces.partial_fit(X, LABELS, classes=LABELS)))
    pieces.fit(X, LABELS).partial_fit(X, LABELS)
    assert_array_equal(pieces.predict_proba(X), whole.fit(X, LABELS).predict_proba(X))


def test_the_columns_of_a_trained_network_cannot_be_mixed_up():
    table, trained = pd.DataFrame(X, columns=list("abc")), network(1)
    trained.fit(table, NUMBERS, loss=ct.mse, epochs=1)
    model = NetworkRegressor(trained, epochs=0)
    assert_allclose(model.fit(table, NUMBERS).predict(table), trained(table)[:, 0], atol=1e-6)
    with pytest.raises(ValueError, match="same order"):
        model.fit(table[["b", "a", "c"]], NUMBERS)
    with pytest.raises(ValueError, match="same order"):
        NetworkRegressor(ct.Network(*trained)).fit(table[["b", "a", "c"]], NUMBERS)


def test_random_state_decides_the_weights_of_a_network_without_a_seed():
    first, again, other = (
        NetworkRegressor(network(1), epochs=0, random_state=seed).fit(X, NUMBERS).predict(X)
        for seed in (0, 0, 1)
    )
    assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_patience_keeps_the_best_epoch_on_the_given_rows():
    model = NetworkRegressor(network(1, seed=0), epochs=100, patience=2)
    model.fit(X, NUMBERS, X_val=X, y_val=-NUMBERS)
    losses = model.history_["val_loss"]
    assert len(losses) < 100
    assert np.mean((model.predict(X) + NUMBERS) ** 2) == pytest.approx(min(losses), rel=1e-5)


def test_sparse_rows_train_as_dense_ones():
    model = classifier(network(3, dtype=np.float64), class_weight="balanced", patience=2)
    expected = model.fit(X, LABELS).predict_proba(X)
    assert_allclose(model.fit(sparse.csr_array(X), LABELS).predict_proba(X), expected, atol=1e-9)


def test_a_search_chooses_among_networks_and_optimizers():
    grid = {"network": [network(3), network(3, ct.softmax)]}
    grid["optimizer"] = [ct.Descent(1e-9), ct.Adam(0.05)]
    search = GridSearchCV(classifier(network(3)), grid, cv=3, error_score="raise").fit(X, LABELS)
    assert isinstance(search.best_params_["optimizer"], ct.Adam)
    assert search.best_score_ > 0.85
