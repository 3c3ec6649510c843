"""Validation, early stopping, metrics, `evaluate` and the history."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference
from trainees import CLASSIFY, batches, bits, classes, line, plain, stateful

import canter as ct

X, Y = classes()
HELD = classes(48, seed=1)


def test_validation_scores_are_those_of_evaluate_and_disturb_nothing():
    net, twin, scores = stateful(), stateful(), []
    callbacks = [lambda net, _: scores.append(net.evaluate(*HELD, metrics=["accuracy"]))]
    options = {"epochs": 3, "metrics": ["accuracy"], **CLASSIFY}
    history = net.fit(X, Y, validation=HELD, callbacks=callbacks, **options)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    for name in ("loss", "accuracy"):
        assert history[f"val_{name}"] == [each[name] for each in scores]
    twin.fit(X, Y, **options)
    assert bits(net) == bits(twin)


@pytest.mark.parametrize(
    "given",
    [
        list(HELD),
        [HELD[0].tolist(), HELD[1].tolist()],
        (*HELD, np.full(48, 7.0)),
        batches(*HELD, 20),
        tuple(batches(*HELD, 24)),
        [list(HELD)],
        [(x, y, np.full(len(x), 7.0)) for x, y in batches(*HELD, 20)],
    ],
    ids=["list", "nested", "weighted", "batches", "tuple", "one batch", "weighted batches"],
)
def test_validation_data_comes_in_many_forms(given):
    net = plain()
    history = net.fit(X, Y, epochs=1, validation=given, **CLASSIFY)
    assert history["val_loss"] == pytest.approx([net.evaluate(*HELD)["loss"]], rel=1e-5)


def test_a_fraction_is_shuffled_stratified_and_always_the_same():
    y, seen = np.repeat([0.0, 1.0], [90, 10]), []

    def rows(y, outputs):
        seen.append(sorted(outputs.ravel()))
        return y.sum()

    net = line(1)
    options = {"loss": ct.binary_cross_entropy, "optimizer": ct.Descent(0), "metrics": [rows]}
    for _ in range(2):
        history = net.fit(np.arange(100.0), y, validation=0.2, epochs=1, **options)
        assert (history["rows"], history["val_rows"]) == ([8], [2])
    trained, held = seen[:2]
    assert seen[2:] == [trained, held]
    assert sorted(trained + held) == list(range(100))
    assert len(set(np.diff(held))) > 2


def scripted(losses, then=lambda: None, **options):
    """A training whose epochs end with these validation losses."""
    net, upcoming = line(losses[0]), iter(losses[1:])

    def move(net, history):
        net[0].weight = [[next(upcoming, None) or then() or 0]]

    options = {"epochs": len(losses), "optimizer": ct.Descent(0), "callbacks": [move]} | options
    return net, lambda: net.fit([1.0], [0.0], loss=ct.mae, validation=([1.0], [0.0]), **options)


@pytest.mark.parametrize(
    ("losses", "patience", "epochs", "best"),
    [
        ([5, 2, 3, 4], 10, 4, 1),
        ([5, 2, 3, 4, 1], 2, 4, 1),
        ([5, 2, 3, 1, 4], 2, 5, 3),
        ([5, 2, 2, 2, 1], 2, 4, 1),
        ([5, 2, 3, 1], 1, 3, 1),
        ([5, 2, 3, 1], 0, 3, 1),
    ],
)
def test_patience(losses, patience, epochs, best):
    net, fit = scripted(losses, patience=patience)
    history = fit()
    assert (history["val_loss"], history.best_epoch) == (losses[:epochs], best)
    assert net.evaluate([1.0], [0.0])["loss"] == losses[best]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError, ValueError, ct.DivergenceError])
def test_the_best_state_returns_however_the_run_ends(error):
    def end():
        if error is ct.DivergenceError:
            return np.inf
        raise error

    net, fit = scripted([5, 2, 3, 4], end, patience=10, epochs=9)
    with pytest.raises(error):
        fit()
    assert net[0].weight == 2


@pytest.mark.parametrize("thaws", [False, True])
def test_the_best_state_is_all_of_that_epoch(thaws):
    def train(epochs, **options):
        net = stateful()
        net[0].trainable = not thaws
        options |= {"optimizer": ct.Adam(0.01), "validation": HELD, **CLASSIFY}
        return net, net.fit(X, Y, epochs=epochs, **options)

    def spoil(net, history):
        if history.epochs == 3:
            net[0].trainable = True
            net[3].bias[0] += 50

    net, history = train(50, patience=4, callbacks=[spoil])
    assert (history.epochs, history.best_epoch) == (7, 2)
    twin, _ = train(3)
    twin[0].trainable = True
    for each in (net, twin):
        each.fit(X, Y, epochs=1, batch_size=16)
    assert bits(net) == bits(twin)


@pytest.mark.parametrize("inputs", [8, None])
def test_the_best_epoch_is_one_of_the_layers_that_a_callback_has_left(inputs):
    def replace(net, history):
        if history.epochs == 5:
            net[1] = ct.Dense(inputs, 3, set_b=[9, 0, 0])

    net = plain()
    history = net.fit(X, Y, epochs=7, validation=HELD, patience=9, callbacks=[replace], **CLASSIFY)
    assert history.best_epoch == 6
    assert net.evaluate(*HELD)["loss"] == history["val_loss"][6] > history["val_loss"][4]


def test_new_layers_without_weights_leave_the_best_epoch():
    def replace(net, history):
        net[2] = ct.Dropout(0.25)

    options = {"optimizer": ct.Descent(0), "validation": HELD, "patience": 2, **CLASSIFY}
    history = plain().add_layer(ct.Dropout(0.25)).fit(X, Y, callbacks=[replace], **options)
    assert (history.epochs, history.best_epoch) == (3, 0)


def test_patience_without_validation_follows_the_training_loss():
    assert line(1).fit([1.0], [0.0], loss=ct.mae, optimizer=ct.Descent(0), patience=2).epochs == 3


def test_metrics_agree_with_scikit_learn():
    net, y = plain(), X[:, :3] + 1
    outputs = net(X).astype(np.float64)
    expected = {
        "loss": reference.mean_squared_error(y, outputs),
        "r2": reference.r2_score(y, outputs),
        "mse": reference.mean_squared_error(y, outputs),
        "rmse": reference.mean_squared_error(y, outputs) ** 0.5,
        "mae": reference.mean_absolute_error(y, outputs),
        "r2_score": reference.r2_score(y, outputs),
    }
    names = ["r2", "mse", "rmse", "mae", reference.r2_score]
    assert net.evaluate(X, y, ct.mse, names) == pytest.approx(expected, rel=1e-5)
    assert net.evaluate(batches(X, y, 50), loss=ct.mse, metrics=names) == pytest.approx(
        expected, rel=1e-5
    )
    accuracy = {"accuracy": reference.accuracy_score(Y, outputs.argmax(1))}
    for labels in (Y, Y[:, None], np.eye(3)[Y]):
        assert net.evaluate(X, labels, metrics=["accuracy"]) == accuracy


@pytest.mark.parametrize(
    ("activation", "loss", "y"),
    [
        (ct.identity, ct.binary_cross_entropy, [0, 1, 1, 1]),
        (ct.sigmoid, ct.binary_cross_entropy, [0, 1, 1, 1]),
        (ct.sigmoid, ct.mse, [0, 1, 1, 1]),
        (ct.identity, ct.hinge, [0, 1, 1, 1]),
        (ct.identity, ct.hinge, [-1, 1, 1, 1]),
        (ct.tanh, ct.mse, [-1, 1, 1, 1]),
        (ct.identity, ct.mse, [0, 0, 1, 1]),
    ],
)
def test_the_threshold_of_one_output_follows_the_link(activation, loss, y):
    net = ct.Network(ct.Dense(1, 1, activation, set_w=[[1.0]]))
    assert (
        net.evaluate([-0.2, 0.2, 0.7, -1], np.array(y, float), loss, "accuracy")["accuracy"] == 0.75
    )


def test_a_metric_cannot_change_the_callers_targets():
    def spoil(y, outputs):
        y[:], outputs[:] = 0, 7
        return 0

    y = np.array([1.0, 5.0])
    scores = line().fit([1.0, 1.0], y, loss=ct.mae, epochs=2, metrics=[spoil, "mae"])
    assert (y.tolist(), scores["mae"]) == ([1, 5], pytest.approx(scores["loss"]))


def test_a_loss_serves_as_a_metric():
    for net in (plain(), plain().add_layer(ct.softmax)):
        scores = net.evaluate(X, Y, ct.cross_entropy, [ct.cross_entropy])
        assert scores["cross_entropy"] == pytest.approx(scores["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("layout", "x", "y"), [("WHCB", (3, 5, 2, 4), (3, 5, 4)), ("BHWC", (4, 5, 3, 2), (4, 5, 3))]
)
def test_a_metric_sees_the_callers_layout(layout, x, y):
    x, y = np.random.default_rng(0).random(x), np.random.default_rng(0).integers(2, size=y)
    net = ct.Network(ct.Conv((1, 1), 2, 2), layout=layout)

    def same(given, outputs):
        return np.array_equal(given, y) and np.allclose(outputs, net(x))

    assert net.evaluate(x, y, metrics=[same]) == {"same": 1}


def test_evaluate_weighs_rows():
    scores = line().evaluate([1.0, 1.0], [1.0, 5.0], ct.mae, sample_weight=[30, 10])
    assert scores == {"loss": 2}


def test_the_history_makes_a_frame_and_a_picture():
    options = {"validation": HELD, "metrics": ["accuracy"], "patience": 9, "epochs": 3}
    history = plain().fit(X, Y, **options, **CLASSIFY)
    assert pd.DataFrame(dict(history)).shape == (3, 4)
    curves = [list(c.get_ydata()) for panel in history.plot().axes for c in panel.get_lines()]
    assert all(values in curves for values in history.values())
