"""A training that blows up raises, and goes back to a state from which it can go on."""

import numpy as np
import pytest
from sklearn.metrics import r2_score
from trainees import CLASSIFY, batches, bits, classes, cut_native_calls, line, plain

import canter as ct
from canter.training import divergence


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "options",
    [{"epochs": 2}, {"epochs": 10}, {"epochs": 500}, {"patience": 1}, {"patience": 5}],
    ids=str,
)
def test_a_rate_too_large(dtype, options):
    net = line(1, dtype)
    with pytest.raises(ct.DivergenceError, match=r"epoch [23]\..*the start.*rate was 1:"):
        net.fit([10.0], [0.0], loss=ct.mse, optimizer=ct.Descent(1), **options)
    assert (net[0].weight, net.optimizer.steps) == (1, 0)
    net.optimizer.lr = 0.001
    assert net.fit([10.0], [0.0], epochs=50)["loss"][-1] < 1e-6


@pytest.mark.parametrize("most", [1, 7, 10_000])
@pytest.mark.parametrize(
    ("rows", "epochs", "rate"),
    [(1, 400, 1.02), (1, 150, 1.02), (400, 1, 1.05), (400, 1, 5.0), (100, 3, 1.02)],
    ids=["slow", "slow and short", "finite in one epoch", "infinite in one", "over three"],
)
def test_slow_and_early_blow_ups(monkeypatch, rows, epochs, rate, most):
    cut_native_calls(monkeypatch, most)
    monkeypatch.setattr(divergence, "_SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(divergence, "_SNAPSHOT_SHARE", np.inf)
    x, y = np.ones(rows), np.zeros(rows)
    for data in ([x, y], [batches(x, y, 1)]):
        net = line(1)
        with pytest.raises(ct.DivergenceError):
            net.fit(*data, loss=ct.mse, optimizer=ct.Descent(rate), epochs=epochs, batch_size=1)
        assert abs(net[0].weight) < 1.5


def test_the_snapshot_is_recent_whole_and_named():
    x, y = classes()
    states = {}

    def spoil(net, history):
        states[history.epochs] = bits(net)
        net.optimizer.lr = 1e30 if history.epochs == 40 else 0.01

    net = plain()
    with pytest.raises(ct.DivergenceError, match=r"in epoch 41\..*1e\+30") as caught:
        net.fit(x, y, optimizer=ct.Adam(0.01), epochs=60, callbacks=[spoil], **CLASSIFY)
    epoch = net.optimizer.steps // 7
    assert 15 < epoch <= 40
    assert f"the end of epoch {epoch} " in str(caught.value)
    assert bits(net) == states[epoch]


@pytest.mark.parametrize("options", [{}, {"metrics": [r2_score], "validation": 0.5}])
def test_a_last_step_that_ruins_the_weights(options):
    net, x = line(1, np.float32), np.full(4, 1e10)
    with pytest.raises(ct.DivergenceError):
        net.fit(x, x * 0, loss=ct.mse, optimizer=ct.Descent(1e30), epochs=1, **options)
    assert net[0].weight == 1


def test_a_fit_of_one_step_is_judged_by_its_result():
    net = ct.Network(ct.Dense(1, 1, set_w=[[1]], set_b=None))
    with pytest.raises(ct.DivergenceError, match="epoch 1"):
        net.fit([10], [0], loss=ct.mse, optimizer=ct.Descent(1), epochs=1)
    assert net[0].weight == 1
    net.fit([1], [101], optimizer=ct.Descent(0.5), epochs=1)
    assert net[0].weight == 101


def test_the_last_of_many_steps_is_judged_too():
    net = line(1, np.float32)
    optimizer = ct.Descent(lambda step: 1e4 if step == 19 else 0.001)
    with pytest.raises(ct.DivergenceError, match="epoch 20"):
        net.fit([1.0], [0.0], loss=ct.mse, optimizer=optimizer, epochs=20)
    assert 0.9 < net[0].weight <= 1


@pytest.mark.parametrize("patience", [None, 9])
def test_a_layer_from_a_callback_goes_back_too(patience):
    def grow(net, history):
        if history.epochs == 3:
            net.add_layer(ct.Dense(None, 1, set_w=[[2]], set_b=None))
            net.optimizer.lr = 100

    net, options = line(1), {"optimizer": ct.Descent(0), "patience": patience, "callbacks": [grow]}
    with pytest.raises(ct.DivergenceError, match="end of epoch 3"):
        net.fit([1.0], [0.0], loss=ct.mse, **options)
    assert (net[0].weight, net[1].weight) == (1, 2)


def test_outliers_and_large_units_are_no_divergence():
    y = np.zeros(400)
    y[-1] = 1e9
    for targets in (y, y + 1e9):
        options = {"loss": ct.mse, "batch_size": 1, "shuffle": False, "epochs": 3}
        net, twin = line(), line()
        assert net.fit(np.ones(400), targets, **options)["loss"][-1] > 1e15
        for x, target in batches(np.ones(400), targets, 1) * 3:
            twin.step(x, target, ct.mse)
        assert bits(net) == bits(twin)


def test_a_step_whose_loss_overflows_is_not_taken():
    net = line(1e30, np.float32)
    with pytest.raises(ct.DivergenceError, match="not taken"):
        net.step([10.0], [0.0], ct.mse, ct.Descent(1))
    assert net[0].weight == np.float32(1e30)
