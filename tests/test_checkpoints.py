"""The same call after a crash goes on from its checkpoint, and any other call is refused."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from trainees import CLASSIFY, batches, bits, classes, cut_native_calls, plain, stateful

import canter as ct
from canter.files.errors import ModelFileError
from canter.training import checkpoints

X, Y = classes()


class Crash(Exception):
    pass


def crash_after(epochs):
    def crash(net, history):
        if history.epochs == epochs:
            raise Crash

    return crash


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Of a checkpoint that is written after every native call."""
    monkeypatch.setattr(checkpoints, "_WRITING_SHARE", np.inf)
    monkeypatch.setattr(checkpoints, "_LONG_EPOCH_SECONDS", 0)
    return tmp_path / "run.safetensors"


def train(net, path, x=X, y=Y, **options):
    options = {"optimizer": ct.Adam(0.01), "epochs": 6, **CLASSIFY, **options}
    history = net.fit(x, y, checkpoint=path, **options)
    return bits(net), history, history.best_epoch


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validation": 0.2, "patience": 9, "metrics": ["accuracy"], "class_weight": "balanced"},
        {"x": batches(X, Y, 16), "y": None, "validation": (X, Y)},
    ],
    ids=["plain", "validated", "batches"],
)
@pytest.mark.parametrize("same_objects", [False, True])
def test_a_crashed_run_goes_on_with_the_files_seed(path, options, same_objects):
    net, optimizer, epochs = stateful(), ct.Adam(0.01), []
    with pytest.raises(Crash):
        train(net, path, optimizer=optimizer, callbacks=[crash_after(4)], **options)
    net, optimizer = (net, optimizer) if same_objects else (stateful(None), ct.Adam(0.01))
    callbacks = [lambda _, history: epochs.append(history.epochs)]
    result = train(net, path, optimizer=optimizer, callbacks=callbacks, **options)
    assert result == train(stateful(), None, **options)
    assert epochs == [4, 5, 6]


def test_a_run_goes_on_from_the_middle_of_an_epoch(path, monkeypatch):
    asked = []

    def rate(step):
        asked.append(step)
        if len(asked) == 11:
            raise Crash
        return 0.01

    cut_native_calls(monkeypatch, 1)
    with pytest.raises(Crash):
        train(stateful(), path, optimizer=ct.Adam(rate))
    assert train(stateful(), path, optimizer=ct.Adam(rate)) == train(stateful(), None)
    assert asked[11] == 10


def test_a_finished_run_is_a_model_and_can_be_repeated_or_extended(path):
    options = {"validation": (X, (Y + 1) % 3), "patience": 20}
    result = train(stateful(), path, **options)
    assert result[2] < 5
    assert bits(ct.load(path)) == result[0]
    assert train(stateful(), path, callbacks=[crash_after(6)], **options) == result
    longer = train(stateful(), None, epochs=9, **options)
    assert train(stateful(), path, epochs=9, **options) == longer


def test_a_run_that_stopped_early_stays_stopped(path):
    result = train(plain(), path, callbacks=[lambda *_: True])
    assert train(plain(), path) == result


def test_what_callbacks_have_changed_is_kept(path):
    def change(net, history):
        history.setdefault("lr", []).append(np.float32(net.optimizer.lr))
        net.optimizer.lr *= 0.5
        if history.epochs == 2:
            net[0].trainable, net[2].p, net.optimizer.clip_norm = False, 0.5, 0.1

    with pytest.raises(Crash):
        train(stateful(), path, callbacks=[change, crash_after(4)])
    expected = train(stateful(), None, callbacks=[change])
    assert train(stateful(), path, callbacks=[change]) == expected


def test_a_starting_velocity_is_no_obstacle(path):
    def optimizer():
        velocity = {key: array * 0.01 for key, array in plain().parameters().items()}
        return ct.Momentum(velocity=velocity)

    train(plain(), path, optimizer=optimizer(), epochs=2)
    expected = train(plain(), None, optimizer=optimizer())
    assert train(plain(), path, optimizer=optimizer()) == expected


def test_a_function_in_a_schedule_comes_from_the_new_call(path):
    def optimizer():
        return ct.Adam(ct.schedules.warmup(lambda step: 0.1 / (step + 1), 3))

    train(plain(), path, optimizer=optimizer(), epochs=2)
    expected = train(plain(), None, optimizer=optimizer())
    assert train(plain(), path, optimizer=optimizer()) == expected


def test_statistics_and_inferred_sizes_survive(path):
    def new(seed):
        return ct.Network(ct.Dense(None, 8), ct.Standardize(), ct.Dense(8, 3), seed=seed)

    train(new(0), path, epochs=2, validation=0.2)
    assert train(new(None), path, validation=0.2) == train(new(0), None, validation=0.2)


def frozen():
    net = plain()
    net[0].trainable = False
    return net


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"net": stateful}, "architecture"),
        ({"net": frozen}, "architecture"),
        ({"net": lambda: ct.Network(ct.Dense(4, 8, ct.relu), ct.Dense(8, 3))}, "architecture"),
        ({"net": lambda: plain(dtype=np.float64)}, "architecture"),
        ({"x": np.where(np.arange(100)[:, None] == 57, 0, X)}, "data"),
        ({"y": Y[::-1]}, "data"),
        ({"sample_weight": np.arange(100)}, "data"),
        ({"validation": (X, Y)}, "validation data"),
        ({"loss": ct.cross_entropy(label_smoothing=0.1)}, "loss"),
        ({"optimizer": ct.Adam(0.02)}, "optimizer"),
        ({"optimizer": ct.Adam(0.01, weight_decay=0.1)}, "optimizer"),
        ({"optimizer": ct.Descent(0.01)}, "optimizer"),
        ({"batch_size": 8}, "batch size"),
        ({"shuffle": False}, "shuffle"),
        ({"patience": 3}, "patience"),
    ],
)
def test_another_run_is_refused_and_nothing_changes(path, change, named):
    train(plain(seed=5), path, epochs=1)
    options = dict(change)
    net, content = options.pop("net", plain)(), path.read_bytes()
    before = bits(net), net.standing.seed
    with pytest.raises(ModelFileError, match=f"other {named}"):
        train(net, path, **options)
    assert path.read_bytes() == content
    assert (bits(net), net.standing.seed) == before


def test_the_same_values_in_another_form_are_the_same_data(path):
    result = train(plain(), path)
    assert train(plain(), path, x=np.asfortranarray(X, np.float64), y=Y.tolist()) == result


def test_a_data_loader_is_known_by_its_tensors(path):
    torch = pytest.importorskip("torch")

    def loader(y):
        dataset = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(y))
        return {"x": torch.utils.data.DataLoader(dataset, 16, shuffle=True), "y": None}

    first = train(plain(), path, epochs=2, **loader(Y))[1]
    assert train(plain(), path, **loader(Y))[1]["loss"][:2] == first["loss"]
    with pytest.raises(ModelFileError, match="other data"):
        train(plain(), path, **loader(Y % 2))


def test_other_files_are_never_overwritten(path):
    for write in (plain().save, lambda path: path.write_text("notes")):
        write(path)
        content = path.read_bytes()
        with pytest.raises(ModelFileError):
            train(plain(), path)
        assert path.read_bytes() == content


def test_a_missing_folder_shows_before_training(path):
    with pytest.raises(FileNotFoundError):
        train(plain(), path / "run", callbacks=[crash_after(1)])


def test_bad_data_leaves_no_checkpoint(path, monkeypatch):
    cut_native_calls(monkeypatch, 1)
    with pytest.raises(ValueError, match="row 99"):
        train(plain(), path, y=np.append(Y[:99], 3), shuffle=False)
    assert not path.exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_run_killed_twenty_times_ends_with_the_bits_of_the_unbroken_one(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path / "run"], check=True)


def kill_and_restart(path):
    """Each start is a fork, to spare the compilation. It dies unwarned, at any instruction."""
    x, y = classes(400)
    random, patch = np.random.default_rng(0), pytest.MonkeyPatch()

    def call(path, seed=0, **options):
        options |= {"validation": 0.2, "patience": 100, "epochs": 1000}
        return train(stateful(seed), path, x, y, **options)

    expected = call(None)
    assert expected[2] + 101 == expected[1].epochs
    checkpoints._WRITING_SHARE, checkpoints._LONG_EPOCH_SECONDS = np.inf, 0
    cut_native_calls(patch, 12)
    for _ in range(20):
        delay, epochs = random.uniform(1e-5, 0.01), []

        def doom(net, history, delay=delay, epochs=epochs):
            epochs.append(history.epochs)
            if len(epochs) == 2:
                signal.setitimer(signal.ITIMER_REAL, delay)
            if len(epochs) == 5:
                os.kill(os.getpid(), signal.SIGKILL)

        if not (child := os.fork()):
            call(path, callbacks=[doom])
            os._exit(0)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    patch.undo()
    assert ct.load(path).standing.epoch >= 20
    checkpoints._WRITING_SHARE = 0.05
    assert call(path, seed=None) == expected


if __name__ == "__main__":
    kill_and_restart(Path(sys.argv[1]))
