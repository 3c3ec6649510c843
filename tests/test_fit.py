"""`fit` and `step`: going on, weights of rows, callbacks, iterables, the bias start, bad data."""

import _thread
import copy
import io
import threading
import tracemalloc
from contextlib import redirect_stderr, redirect_stdout
from functools import partial

import numpy as np
import pytest
from trainees import CLASSIFY, batches, bits, classes, cut_native_calls, line, plain, stateful

import canter as ct
from canter.runtime import compiler
from canter.runtime.program import Frame
from canter.training import progress

X, Y = classes()
STILL = {"optimizer": ct.Descent(0), "epochs": 1}

# Going on


@pytest.mark.parametrize("most", [1, 3, 10, 200])
@pytest.mark.parametrize(
    "options",
    [{}, {"shuffle": False}, {"validation": 0.2}, {"validation": 0.2, "metrics": ["accuracy"]}],
    ids=str,
)
def test_three_and_three_epochs_are_six_however_the_native_calls_are_cut(
    monkeypatch, most, options
):
    def optimizer():
        return ct.Adam(ct.schedules.cosine(0.01, 40))

    whole, parts = stateful(), stateful()
    history = whole.fit(X, Y, optimizer=optimizer(), epochs=6, **CLASSIFY, **options)
    cut_native_calls(monkeypatch, most)
    first = parts.fit(X, Y, optimizer=optimizer(), epochs=3, **CLASSIFY, **options)
    second = parts.fit(X, Y, epochs=3, batch_size=16, **options)
    assert bits(parts) == bits(whole)
    assert {name: first[name] + second[name] for name in first} == history
    assert history["loss"][-1] < history["loss"][0]


def test_long_epochs_have_the_same_loss_however_they_are_cut(monkeypatch):
    x, y = classes(5000)
    history = plain().fit(x, y, epochs=3, **CLASSIFY)
    cut_native_calls(monkeypatch, 250)
    assert plain().fit(x, y, epochs=3, **CLASSIFY) == history


def test_each_epoch_has_every_row_once_in_a_new_order():
    seen = []

    def order(y, outputs):
        seen.append(y.ravel().tolist())
        np.testing.assert_array_equal(outputs.ravel(), y.ravel())
        return 0

    rows = np.arange(9.0)
    line(1).fit(rows, rows, loss=ct.mse, batch_size=4, epochs=3, metrics=[order])
    assert [sorted(each) for each in seen] == [rows.tolist()] * 3
    assert len(set(map(tuple, seen))) == 3


def test_the_defaults_and_what_is_remembered():
    net = plain()
    with pytest.raises(ValueError, match="loss is needed"):
        net.fit(X, Y)
    assert len(net.fit(X, Y, **CLASSIFY)["loss"]) == 10
    optimizer = net.optimizer
    assert (type(optimizer), optimizer.lr, optimizer.steps) == (ct.Adam, 0.001, 70)
    assert net.fit(X, Y, epochs=0) == {"loss": []}
    net.fit(X, Y, epochs=2, batch_size=None)
    assert net.optimizer is optimizer
    assert optimizer.steps == 72


def test_fit_is_its_steps_and_so_is_a_list_of_batches():
    stepped, fitted, listed = stateful(), stateful(), stateful()
    losses = [stepped.step(x, y, ct.cross_entropy) * len(x) for x, y in batches(X[:96], Y[:96], 16)]
    options = {**CLASSIFY, "epochs": 1, "init_bias": False}
    history = fitted.fit(X[:96], Y[:96], shuffle=False, **options)
    assert listed.fit(batches(X[:96], Y[:96], 16), **options) == history
    assert bits(stepped) == bits(fitted) == bits(listed)
    assert history["loss"] == pytest.approx([sum(losses) / 96])


def test_step_gives_the_loss_before_it_and_follows_every_change():
    net, x, y = line(1), np.full((1, 1), 2.0), np.zeros((1, 1))
    optimizer = ct.Descent(0.0625)
    assert [net.step(x, y, ct.mse, optimizer), net.step(x, y), net.step(x, y)] == [4, 1, 0.25]
    optimizer.lr, net[0].weight = 0, [[3.0]]
    assert [net.step(x, y), net.step(x, y, ct.mae), net.step(x, y)] == [36, 6, 6]
    scale = [1.0]

    def scaled(output, target):
        return scale[0] * (output - target) ** 2

    assert net.step(x, y, scaled) == 36
    scale[0] = 2.0
    assert net.step(x, y, scaled) == 72


def test_the_short_batch_is_used_and_not_overweighted():
    y = np.array([1, 1, 1, 1, 11.0])
    options = {"loss": ct.mae, "batch_size": 4, **STILL}
    assert line().fit(np.ones(5), y, **options)["loss"] == [3]
    assert line().fit(batches(np.ones(5), y, 4), **options)["loss"] == [3]


def test_a_last_batch_of_one_row_leaves_batch_norm_finite():
    net = stateful()
    history = net.fit(X[:9], Y[:9], loss=ct.cross_entropy, batch_size=4)
    assert np.isfinite([*net[1].running_var, *net[1].running_mean, *history["loss"]]).all()
    assert net.optimizer.steps == 30


def test_copies_train_alike_and_apart():
    net = stateful()
    net.fit(X, Y, epochs=1, **CLASSIFY)
    twin, before = copy.deepcopy(net), bits(net)
    twin.fit(X, Y, epochs=1, batch_size=16)
    assert bits(net) == before
    net.fit(X, Y, epochs=1, batch_size=16)
    assert bits(net) == bits(twin) != before


def test_ctrl_c_leaves_the_network_at_a_whole_step():
    def rate(step):
        if step == 50:
            threading.Timer(0.01, _thread.interrupt_main).start()
        return 0.001

    x, y = classes(1600)
    net, twin = plain(), plain()
    options = {"shuffle": False, "init_bias": False, **CLASSIFY}
    with pytest.raises(KeyboardInterrupt):
        net.fit(x, y, optimizer=ct.Adam(rate), epochs=10**9, **options)
    epochs, steps = divmod(net.optimizer.steps, 100)
    twin.fit(x, y, epochs=epochs, **options)
    for batch in batches(x, y, 16)[:steps]:
        twin.step(*batch)
    assert bits(net) == bits(twin)
    net.optimizer.lr = 0.001
    assert net.fit(x, y, epochs=1, **options) == twin.fit(x, y, epochs=1, **options)


def test_two_fits_of_one_network_take_turns():
    net, twin = stateful(), stateful()
    options = {"epochs": 20, "callbacks": [lambda *_: None], **CLASSIFY}
    threads = [threading.Thread(target=net.fit, args=(X, Y), kwargs=options) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    twin.fit(X, Y, epochs=40, **CLASSIFY)
    assert bits(net) == bits(twin)


# Weights of rows


def descend(x, y, **options):
    net = plain(dtype=np.float64)
    options |= {"optimizer": ct.Descent(0.5), "batch_size": 1000, "init_bias": False}
    history = net.fit(x, y, loss=ct.cross_entropy, epochs=3, **options)
    return np.concatenate([history["loss"], *(a.ravel() for a in net.parameters().values())])


@pytest.mark.parametrize("scale", [1, 1e-60, 1e60])
def test_sample_weights_act_as_repeated_rows_at_any_scale(scale):
    counts = np.arange(100) % 3
    repeated = descend(X.repeat(counts, 0), Y.repeat(counts))
    np.testing.assert_allclose(descend(X, Y, sample_weight=counts * scale), repeated, atol=1e-12)


def test_a_row_without_weight_may_have_an_infinite_loss():
    def trained(last):
        net = ct.Network(ct.Dense(1, 1), seed=0)
        history = net.fit([1, 2, 3], [1, 2, last], sample_weight=[1, 1, 0], loss="mse", epochs=3)
        return history["loss"], net([[1.0]]).item()

    assert trained(1e30) == trained(3.0)


@pytest.mark.parametrize("changes", [False, True])
def test_data_in_columns_trains_as_data_in_rows_does(changes):
    def trained(order):
        x = np.array(np.random.default_rng(0).random((700, 3)), order=order)
        callbacks = [lambda net, history: np.negative(x, out=x)] * changes
        net = ct.Network(ct.Dense(3, 1), seed=0)
        return net.fit(x, x.sum(1), loss="mse", epochs=3, callbacks=callbacks)["loss"]

    assert trained("F") == trained("C")


def test_class_weights_are_sample_weights():
    own = np.arange(100) % 3 + 1
    for given, expected in [
        ({"class_weight": {0: 2, 2: 0.5}}, np.array([2, 1, 0.5])[Y]),
        ({"class_weight": "balanced"}, 1 / np.bincount(Y)[Y]),
        ({"class_weight": {1: 4}, "sample_weight": own}, np.array([1, 4, 1])[Y] * own),
    ]:
        wanted = descend(X, Y, sample_weight=expected)
        np.testing.assert_allclose(descend(X, Y, **given), wanted, atol=1e-12)
    np.testing.assert_allclose(descend(X, np.eye(3)[Y], **given), wanted, atol=1e-12)


def test_a_weighted_class_may_be_missing_from_the_data():
    np.testing.assert_allclose(descend(X, Y % 2, class_weight={2: 5}), descend(X, Y % 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weight": {0: 1, 3: 2}}, r"names \[3\].*0 to 2"),
        ({"class_weight": {"cat": 2}}, "cat"),
        ({"class_weight": {0: -1}}, r"class_weight\[0\]"),
        ({"class_weight": "equal"}, "balanced"),
        ({"class_weight": "balanced", "y": np.ones((100, 3))}, "one class for each row"),
        ({"sample_weight": np.zeros(100)}, "all rows are 0"),
        ({"sample_weight": np.ones(99)}, "100 rows"),
        ({"sample_weight": np.arange(100) - 1}, "row 0"),
        ({"epochs": -1}, "epochs"),
        ({"epochs": 2.5}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
        ({"patience": -1}, "patience"),
        ({"validation": 1.0}, "validation"),
        ({"validation": X}, "validation must be"),
        ({"validation": 0.001}, "empty"),
        ({"validation": (X[:, :3], Y)}, "Dense"),
        ({"metrics": ["acuracy"]}, "accuracy"),
        ({"callbacks": [3]}, "callback"),
        ({"optimizer": "adam"}, "ct.Adam"),
        ({"precision": "float16"}, "bfloat16"),
        ({"y": Y[:99]}, "99"),
        ({"y": None}, "y is missing"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": [], "y": None}, "no batches"),
        ({"x": iter([(X, Y)]), "y": None}, "generator"),
        ({"x": [(X, Y)], "y": None, "validation": 0.2}, "need arrays"),
    ],
)
def test_wrong_arguments_are_named_and_change_nothing(options, message):
    net = plain()
    before = bits(net)
    with pytest.raises((ValueError, TypeError), match=message):
        net.fit(**{"x": X, "y": Y, **CLASSIFY, **options})
    assert bits(net) == before
    assert net.optimizer is None


# Callbacks


@pytest.mark.parametrize(("answer", "epochs"), [(True, 1), (np.True_, 1), (None, 3), (1, 3)])
def test_only_true_stops_and_every_callback_is_heard(answer, epochs):
    net, calls = plain(), []
    callbacks = [lambda *_: answer, lambda n, history: calls.append((n, len(history["loss"])))]
    assert net.fit(X, Y, epochs=3, callbacks=callbacks, **CLASSIFY).epochs == epochs
    assert calls == [(net, epoch + 1) for epoch in range(epochs)]


def halve_the_rate(net):
    net.optimizer.lr /= 2


def freeze_or_thaw(net):
    net[0].trainable = not net[0].trainable


def shrink_weights(net):
    net[0].weight[...] *= 0.5


def start_clipping(net):
    net.optimizer.clip_norm = 0.1


@pytest.mark.parametrize("change", [halve_the_rate, freeze_or_thaw, shrink_weights, start_clipping])
def test_a_change_in_a_callback_acts_as_one_between_calls(change):
    net, twin, unchanged = stateful(), stateful(), stateful()
    net.fit(X, Y, epochs=3, callbacks=[lambda net, _: change(net)], **CLASSIFY)
    for _ in range(3):
        twin.fit(X, Y, epochs=1, **CLASSIFY)
        change(twin)
    unchanged.fit(X, Y, epochs=3, **CLASSIFY)
    assert bits(net) == bits(twin) != bits(unchanged)


def test_changing_the_rate_compiles_nothing():
    net = plain()
    net.fit(X, Y, epochs=1, **CLASSIFY)
    before = compiler.compilations
    net.fit(X, Y, callbacks=[lambda net, _: halve_the_rate(net)], **CLASSIFY)
    assert compiler.compilations == before


def test_callbacks_may_predict_and_save_without_disturbing_training(tmp_path):
    def look(net, history):
        net(X), net(X, training=True), net.evaluate(X, Y), net.gradients(X[:16], Y[:16])
        net.save(tmp_path / f"{history.epochs}")

    net, twin = stateful(), stateful()
    net.fit(X, Y, epochs=4, callbacks=[look], **CLASSIFY)
    twin.fit(X, Y, epochs=4, **CLASSIFY)
    loaded = ct.load(tmp_path / "2")
    loaded.fit(X, Y, epochs=2, batch_size=16)
    assert bits(net) == bits(twin) == bits(loaded)


def test_a_callback_may_replace_the_lists_of_the_history():
    def tidy(net, history):
        history.update({name: [round(v, 3) for v in values] for name, values in history.items()})
        return history.epochs > 5

    assert plain().fit(X, Y, epochs=3, callbacks=[tidy], **CLASSIFY).epochs == 3


def test_an_error_in_a_callback_keeps_what_was_learned():
    net, twin = plain(), plain()
    with pytest.raises(ValueError, match="literal"):
        net.fit(X, Y, callbacks=[lambda *_: int("x")], **CLASSIFY)
    twin.fit(X, Y, epochs=1, **CLASSIFY)
    assert bits(net) == bits(twin)


# Iterables


def test_a_shuffling_data_loader_goes_on_exactly():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))

    def train(*calls):
        torch.manual_seed(0)
        loader, net = torch.utils.data.DataLoader(dataset, 16, shuffle=True), stateful()
        options = {"loss": ct.cross_entropy, "validation": loader, "metrics": ["accuracy"]}
        history = [net.fit(loader, epochs=epochs, **options) for epochs in calls][-1]
        assert history["val_accuracy"][-1] == net.evaluate(X, Y, metrics="accuracy")["accuracy"]
        return bits(net)

    assert train(2, 2) == train(4)


def test_batches_may_reuse_their_arrays():
    class Refilling:
        def __iter__(self):
            x, y = np.empty_like(X[:16]), np.empty_like(Y[:16])
            for x[:], y[:] in batches(X[:96], Y[:96], 16):
                yield x, y

    def history(items):
        return plain().fit(items, validation=items, metrics=["accuracy"], epochs=2, **CLASSIFY)

    assert history(Refilling()) == history(batches(X[:96], Y[:96], 16))


def test_an_iterable_that_runs_dry_is_reported():
    class Once:
        items = iter(batches(X, Y, 16))

        def __iter__(self):
            return self.items

    with pytest.raises(ValueError, match="afresh"):
        plain().fit(Once(), **CLASSIFY)


# The bias start

SHARES = np.array([0, 0, 1, 1, 1, 1, 1, 1.0])
LOGIT = np.log(7 / 3)


def started(layers, loss, y=SHARES, **options):
    net = ct.Network(*layers, dtype=np.float64)
    net.fit(np.zeros(8), y, loss=loss, **STILL, **options)
    return net[0].bias.item()


def test_the_bias_starts_through_the_link_or_the_last_activator():
    def dense(activation=ct.identity):
        return [ct.Dense(1, 1, activation)]

    assert started(dense(), ct.mse) == 0.75
    assert started(dense(), ct.mse, sample_weight=[3, 3, 1, 1, 1, 1, 1, 1]) == pytest.approx(0.5)
    assert started(dense(), ct.binary_cross_entropy) == pytest.approx(LOGIT)
    assert started([*dense(), ct.sigmoid], ct.mse) == pytest.approx(LOGIT)
    assert started(dense(ct.exp), ct.poisson) == pytest.approx(np.log(0.875))
    assert started(dense(ct.tanh), ct.mse) == 0


def test_the_bias_starts_only_once_and_only_if_it_was_left_alone():
    assigned, written, stepped, fitted = (ct.Dense(1, 1) for _ in range(4))
    assigned.bias, written.bias[0] = [0.0], 2
    ct.Network(stepped, dtype=np.float64).step(np.zeros(8), SHARES, ct.mse, ct.Descent(0))
    assert started([fitted], ct.mse, init_bias=False) == 0
    layers = [ct.Dense(1, 1, set_b=[0.0]), assigned, written, stepped, fitted]
    assert [started([layer], ct.mse) for layer in layers] == [0, 0, 2, 0, 0]
    net = ct.Network(ct.Dense(1, 1), ct.Dense(1, 1), dtype=np.float64)
    net[1].trainable = False
    net.fit(np.zeros(8), SHARES, loss=ct.mse, **STILL)
    assert net[0].bias == net[1].bias == 0


def test_batches_start_the_bias_and_standardize_as_arrays_do():
    x, y = X[:, 0] * 1e3 + np.float64(1e9), X[:, 1].astype(np.float64)
    for data in ([x, y], [batches(x, y, 50)]):
        net = ct.Network(ct.Standardize(), ct.Dense(1, 1), dtype=np.float64)
        net.fit(*data, loss=ct.mse, batch_size=50, **STILL)
        found = np.ravel([net[0].mean, net[0].std, net[1].bias])
        np.testing.assert_allclose(found, [x.mean(), x.std(), y.mean()], rtol=1e-9)


# Bad data


@pytest.mark.parametrize("label", [3, -1, 1.5])
def test_a_label_out_of_range_is_named(label):
    weighted = partial(plain().fit, class_weight="balanced")
    for call in (plain().fit, weighted, plain().step, plain().evaluate):
        with pytest.raises(ValueError, match="row 1"):
            call(X[:2], [0, label], loss=ct.cross_entropy)
    with pytest.raises(ValueError, match="row 1"):
        plain().evaluate(X[:2], [0, label], metrics=["accuracy"])


@pytest.mark.parametrize("cell", [1e39, -1e300, np.inf])
def test_a_target_too_large_is_named_and_not_taken_for_divergence(cell):
    with pytest.raises(ValueError, match="row 99"):
        ct.Network(ct.Dense(4, 1)).fit(X, np.append(np.ones(99), cell), loss=ct.mse, shuffle=False)


@pytest.mark.parametrize("most", [1, 100])
@pytest.mark.parametrize("where", ["training", "fraction", "validation", "batches"])
@pytest.mark.parametrize("cell", [np.nan, -np.inf, 1e300])
def test_a_bad_cell_is_named_and_leaves_no_trace(monkeypatch, cell, where, most):
    cut_native_calls(monkeypatch, most)
    x = X.astype(np.float64)
    bad = x.copy()
    bad[77, 2] = cell
    data, row = {
        "training": ({"x": bad, "y": Y}, 77),
        "fraction": ({"x": bad, "y": Y, "validation": 0.5}, 77),
        "validation": ({"x": x, "y": Y, "validation": (bad, Y)}, 77),
        "batches": ({"x": batches(bad, Y, 16)}, 13),
    }[where]
    net, twin = stateful(), stateful()
    for _ in ("new", "trained"):
        with pytest.raises(ValueError, match=f"row {row}, column 2"):
            net.fit(**data, **CLASSIFY)
        assert net.fit(x, Y, epochs=1, **CLASSIFY) == twin.fit(x, Y, epochs=1, **CLASSIFY)
        assert bits(net) == bits(twin)


def test_a_misshapen_batch_leaves_no_trace():
    net = plain()
    before = bits(net)
    with pytest.raises(ValueError, match="Dense"):
        net.fit([(X[:16], Y[:16]), (X[:16, :3], Y[:16])], **CLASSIFY)
    assert bits(net) == before


def test_bad_targets_leave_no_statistics_and_no_bias():
    net, y = ct.Network(ct.Standardize(), ct.Dense(1, 1), dtype=np.float64), np.ones(100)
    with pytest.raises(ValueError, match="y holds nan at row 5"):
        net.fit(y * 7, np.where(np.arange(100) == 5, np.nan, y), loss=ct.mse, batch_size=50)
    net.fit(y * 2, y * 3, loss=ct.mse, batch_size=50, **STILL)
    assert (net[0].mean, net[1].bias) == (2, 3)


def test_a_step_on_bad_data_is_not_taken():
    net, bad = stateful(), X[:16].copy()
    net.step(X[:16], Y[:16], ct.cross_entropy)
    before, bad[3, 1] = bits(net), np.nan
    with pytest.raises(ValueError, match="row 3, column 1"):
        net.step(bad, Y[:16])
    assert bits(net) == before


# Memory


@pytest.mark.parametrize(
    ("dtype", "order"), [("u1", "C"), ("?", "C"), ("f2", "C"), (">i2", "C"), ("f8", "F")]
)
def test_a_memory_map_trains_as_its_values_do_and_is_never_copied(tmp_path, dtype, order):
    values = np.random.default_rng(0).integers(2, size=(40_000, 400), dtype="u1")
    values.astype(dtype).ravel(order).tofile(tmp_path / "x")
    x, y = np.memmap(tmp_path / "x", dtype, "r", shape=values.shape, order=order), values[:, 0]

    def train(x, checkpoint):
        net = ct.Network(ct.Standardize(), ct.Dense(400, 1), seed=0)
        options = {"validation": 0.1, "class_weight": "balanced", "metrics": ["accuracy"]}
        return net.fit(x, y, loss=ct.mse, epochs=1, checkpoint=tmp_path / checkpoint, **options)

    expected = train(values, "first")
    tracemalloc.start()
    try:
        history, peak = train(x, "second"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.75 * values.nbytes
    for name, values in expected.items():
        assert history[name] == pytest.approx(values, rel=1e-4)


# Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream, action):
    with redirect_stderr(stream):
        action()
    return stream.getvalue()


def test_bars_are_for_terminals_only(capsys):
    def loop():
        assert list(ct.epochs(3)) == [0, 1, 2]

    def fit(**options):
        return plain().fit(X, Y, epochs=3, validation=0.2, **CLASSIFY, **options)

    assert "3/3" in shown(Terminal(), loop)
    last = shown(Terminal(), fit).split("\r")[-1]
    assert last.startswith("epoch 3/3 100%")
    assert f"val_loss {fit()['val_loss'][-1]:.4g}" in last
    assert shown(io.StringIO(), loop) == shown(io.StringIO(), fit) == ""
    assert shown(Terminal(), lambda: fit(progress=False)) == capsys.readouterr().out == ""


def test_a_narrow_bar_leaves_out_whole_scores():
    scores = {"loss": 0.5, "accuracy": 0.75, "val_loss": 1.5, "val_accuracy": 0.25}
    assert progress._fitting(scores, 50) == "loss 0.5, val_loss 1.5, val_accuracy 0.25"
    assert progress._fitting(scores, -3) == ""


def test_what_a_callback_prints_gets_its_own_line():
    stream = Terminal()
    with redirect_stdout(stream):
        callbacks = [lambda *_: print("hello")]
        text = shown(stream, lambda: plain().fit(X, Y, epochs=3, callbacks=callbacks, **CLASSIFY))
    assert [line.split("\r")[-1] for line in text.split("\n")[:3]] == ["hello"] * 3


@pytest.mark.parametrize("data", [[X, Y], [batches(X, Y, 16)]], ids=["arrays", "batches"])
def test_the_bar_moves_inside_an_epoch(monkeypatch, data):
    cut_native_calls(monkeypatch, 1)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    text = shown(Terminal(), lambda: plain().fit(*data, epochs=1, **CLASSIFY))
    assert all(f"{step / 7:.0%}" in text for step in range(8))


def test_a_step_that_is_interrupted_as_it_returns_still_counts(monkeypatch):
    def network():
        return ct.Network(ct.Dense(2, 8), ct.Dropout(0.5), ct.Dense(8, 1), seed=0)

    def interrupted(*arguments, run=Frame.run):
        run(*arguments)
        raise KeyboardInterrupt

    x, y, broken, unbroken = np.eye(2), np.ones(2), network(), network()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Frame, "run", interrupted)
        broken.step(x, y, loss=ct.mse)
    unbroken.step(x, y, loss=ct.mse)
    for net in (broken, unbroken):
        net.step(x, y)
    np.testing.assert_equal(broken.parameters(), unbroken.parameters())
