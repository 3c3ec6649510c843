"""Model files, pickle and deepcopy: nothing is lost, and a bad file is refused."""

import copy
import errno
import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import every_layer
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import canter as ct
from canter.files import container

X = np.random.default_rng(0).normal(size=(5, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(params=["file", "pickle", "deepcopy"])
def duplicate(request, path):
    def through_file(net):
        net.save(path)
        return ct.load(path)

    ways = {"file": through_file, "pickle": lambda net: pickle.loads(pickle.dumps(net))}
    return ways.get(request.param, copy.deepcopy)


def small(**options):
    return ct.Network(ct.Dense(3, 3, ct.relu), seed=0, **options)


def assert_same_state(first, second):
    assert list(first.state()) == list(second.state())
    for one, other in zip(first.state().values(), second.state().values()):
        assert_array_equal(one.array, other.array, strict=True)
        assert not np.shares_memory(one.array, other.array)


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)


# Nothing is lost


def test_a_copy_trains_on_as_the_original_and_apart_from_it(duplicate):
    net = every_layer.trained()
    twin = duplicate(net)
    assert repr(twin) == repr(net) and twin[2] is twin[5]
    assert_same_state(every_layer.train(twin), every_layer.train(net))
    x = every_layer.data()[0]
    assert_array_equal(twin(x, training=True), net(x, training=True))


def test_training_goes_on_in_a_new_process_with_the_same_bits(path):
    def train(net, epochs):
        net.fit(X, X, loss=ct.mse, epochs=epochs, batch_size=2, progress=False)
        return net

    net = ct.Network(ct.Dropout(0.5), ct.Dense(3, 3))
    unbroken = train(copy.deepcopy(net), 4)
    train(net, 2).save(path)
    code = f"""if True:
        import sys, canter as ct
        net, x = ct.load(sys.argv[1]), {X.tolist()}
        net.fit(x, x, epochs=2, batch_size=2)
        net.save(sys.argv[1])
    """
    assert run_python(code, path).stderr == ""
    assert_same_state(ct.load(path), unbroken)


def test_adams_state_is_kept(duplicate):
    @ct.loss
    def slope(output, target):
        return output * target

    net = ct.Network(ct.Dense(1, 1, set_w=[[0]], set_b=None), dtype=np.float64)
    net.step([1], [2], loss=slope, optimizer=ct.Adam(0.1, (0.9, 0.999)))
    twin = duplicate(net)
    twin.step([1], [-1])
    assert twin[0].weight.item() == pytest.approx(-0.126633703297569, abs=1e-14)
    assert net[0].weight.item() == pytest.approx(-0.1)


def test_a_starting_velocity_is_kept_for_a_layer_that_is_still_frozen(duplicate):
    net = ct.Network(ct.Dense(3, 3), ct.Dense(3, 3))
    net[0].trainable = False
    velocity = {key: np.full(array.shape, 2.0) for key, array in net.parameters().items()}
    net.step(X, X, loss=ct.mse, optimizer=ct.Momentum(0, 0.5, velocity))
    twin = duplicate(net)
    twin[0].trainable = True
    twin.step(X, X)
    assert_array_equal(twin[0].bias, [1, 1, 1])


def test_a_network_that_has_seen_no_data_is_kept(duplicate):
    net = ct.Network(ct.Dense(None, 2, set_w="He", set_b=[1, 2]), ct.Dense(2, 1), layout="WHCB")
    net[0].trainable = False
    twin = duplicate(net)
    assert_array_equal(twin(X.T), net(X.T))
    assert not twin[0].trainable


@pytest.mark.parametrize("assigned", [False, True])
def test_a_bias_remembers_whether_it_was_assigned(duplicate, assigned):
    net = ct.Network(ct.Dense(3, 1))
    if assigned:
        net[0].bias = [0]
    twin = duplicate(net)
    twin.fit(X, np.full(5, 7), loss=ct.mse, optimizer=ct.Descent(0), epochs=1, progress=False)
    assert twin[0].bias == (0 if assigned else 7)


def test_weights_from_a_random_function_are_drawn_before_they_are_copied(duplicate):
    net = ct.Network(ct.Dense(3, 3, set_w=lambda shape: np.random.default_rng().random(shape)))
    assert_same_state(duplicate(net), net)


def test_a_copy_of_a_lone_layer_draws_alike_until_a_network_seeds_it():
    layer = ct.Dense(3, 3)
    twin, *others = (copy.deepcopy(layer) for _ in range(3))
    assert_array_equal(twin.weight, layer.weight)
    assert_array_equal(ct.Network(*others, seed=0)[0].weight, small()[0].weight)


def test_a_tied_parameter_stays_tied(duplicate):
    net = ct.Network(ct.Dense(3, 3), ct.Dense(3, 3))
    net[0].weight = net[1].weight = ct.Parameter((3, 3), "He")
    twin = duplicate(net)
    assert twin[0].weight is twin[1].weight
    assert_same_state(twin, net)


def test_statistics_stay_read_only(duplicate):
    with pytest.raises(ValueError, match="read-only"):
        duplicate(ct.Network(ct.Standardize([1, 2], 1)))[0].mean[0] = 5


def test_a_schedule_that_cannot_be_stored_is_asked_for(path):
    net, schedule = small(), lambda step: 0.1 / (1 + step)
    net.step(X, X, loss=ct.mse, optimizer=ct.Adam(schedule))
    net.save(path)
    ct.load(path).save(path)
    loaded = ct.load(path)
    with pytest.raises(ValueError, match="lr was a Python function"):
        loaded.fit(X, X, progress=False)
    loaded.optimizer.lr = schedule
    assert loaded.step(X, X) == net.step(X, X)
    assert_same_state(loaded, net)


def test_any_safetensors_reader_finds_the_weights_and_one_json_entry(path):
    net = small(dtype=np.float64)
    net.save(str(path))
    tensors = safetensors.numpy.load_file(path)
    assert tensors.keys() == net.parameters().keys()
    assert_array_equal(tensors["0.weight"], net[0].weight, strict=True)
    with safetensors.safe_open(path, "numpy") as file:
        (entry,) = file.metadata().values()
    assert json.loads(entry).keys() == {"format", "checksum", "model"}


def test_names_stay_text(path):
    def odd(x):
        return 3 * x

    odd.__name__ = '"\\\n\0} é\ud800; define void @f() {__import__("os")'
    ct.Network(odd).save(path)
    loaded = ct.load(path)
    assert loaded[0].name == odd.__name__
    assert_allclose(loaded(X), 3 * X, rtol=1e-6)


# Saving is atomic


@pytest.fixture
def earlier(path):
    small().save(path)
    return path.read_bytes()


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
@pytest.mark.parametrize("killed", [False, True], ids=["disk full", "killed"])
def test_a_save_that_stops_halfway_leaves_the_earlier_file(path, earlier, killed):
    """Past the limit on a file's size, a write fails, or the system kills the process."""
    code = f"""if True:
        import resource, signal, sys, canter as ct, canter.files.models
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        ct.Network(ct.Dense(100, 100)).save(sys.argv[1])
    """
    done = run_python(code, path)
    drafts = [file.stat().st_size for file in path.parent.glob(".*.canter-partial")]
    if killed:
        assert done.returncode < 0 and drafts == [20_000]
    else:
        assert f"File too large: '{path}'" in done.stderr and not drafts
    assert path.read_bytes() == earlier


def test_abandoned_drafts_are_deleted_and_nothing_else(path, monkeypatch):
    def leave(name, hours_ago):
        path.with_name(name).touch()
        os.utime(path.with_name(name), (time.time() - 3600 * hours_ago,) * 2)
        return path.with_name(name)

    leave(".earlier.0123abcd.canter-partial", 2)
    running, foreign = leave(".other.0123abcd.canter-partial", 0), leave(".film.partial", 2)
    small().save(path)
    assert set(path.parent.iterdir()) == {path, running, foreign}
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    small().save(path)
    assert set(path.parent.iterdir()) == {path, foreign}


def test_a_disk_that_is_found_full_at_the_flush_leaves_the_earlier_file(path, earlier, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ct.Network(ct.Dense(2, 2)).save(path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == earlier


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_keeps_links_and_permissions(path, earlier):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o600)
    ct.Network(ct.relu).save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert repr(ct.load(path)) == "Network(relu)"


def test_a_missing_path_is_named(tmp_path):
    for use in (small().save, ct.load):
        with pytest.raises(FileNotFoundError, match=r"nowhere.{1,2}model'"):
            use(tmp_path / "nowhere" / "model")


# Bad files


def assert_refused(path):
    with pytest.raises(ct.ModelFileError):
        ct.load(path)


def test_every_flipped_bit_and_every_truncation_is_refused(path):
    net = ct.Network(ct.BatchNorm(1), seed=0)  # its eps, 1e-05, is one bit from 1E-05
    net.save(path)
    content = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(content):
            for flipped in [*(byte ^ 1 << bit for bit in range(8)), byte]:
                file.seek(place)
                file.write(bytes([flipped]))
                if flipped != byte:
                    assert_refused(path)
        assert_same_state(ct.load(path), net)
        for length in reversed(range(len(content))):
            file.truncate(length)
            assert_refused(path)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("Code from a file was run.",)


FOREIGN = {
    "pickle": pickle.dumps(Trap()),
    "text": b"weights: 1, 2, 3\n",
    "plain safetensors": safetensors.numpy.save({"weight": X}),
    "deep JSON": safetensors.numpy.save({}, {"canter": "[" * 100_000}),
}


@pytest.mark.parametrize("content", FOREIGN.values(), ids=FOREIGN)
def test_other_files_are_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ct.ModelFileError, match="not a canter model"):
        ct.load(path)


def test_a_newer_format_is_named(path, earlier):
    path.write_bytes(earlier.replace(b'format\\":1', b'format\\":2'))
    with pytest.raises(ct.ModelFileError, match=r"format 2.*newer canter"):
        ct.load(path)


def wrapped(model, times, copies):
    """The first layer within `times` containers, each holding the one before `copies` times."""
    layers, inner = model["layers"], 0
    for _ in range(times):
        settings = {"layers": [{"layer": inner}] * copies}
        layers.append({"class": "Chain", "settings": settings, "trainable": True})
        inner = len(layers) - 1
    layers[1]["settings"]["layers"] = [{"layer": inner}]


def setting(**settings):
    return lambda model, tensors: model["layers"][0]["settings"].update(settings)


def formula(*steps):
    body = {"steps": [["leaf", "x"], *steps], "results": [len(steps)]}
    return setting(activation={"activator": {"name": "f", "settings": {}, "formula": body}})


FORGERIES = {
    r"should have shape \(1000000000000, 3\)": setting(outputs=10**12),
    "weights for each input": setting(inputs=None, outputs=10**12),
    "no layer has a place for its weights '1.bias'": lambda _, more: more.update({"1.bias": X}),
    "Dense has no setting 'tint'": setting(tint=1),
    "unknown 'eval'": setting(activation={"eval": "1"}),
    "more than 10,000 steps": formula(*[["neg", 0]] * 10_000),
    "unknown operation 'system'": formula(["system", 0]),
    "unknown name 'y'": formula(["leaf", "y"]),
    "wrong arguments": formula(["where", 0, 0, 0]),
    "lacks the weights '0.bias'": lambda model, tensors: tensors.pop("0.bias"),
    "is int64 of shape": lambda model, tensors: tensors.update({"0.bias": np.zeros(3, np.int64)}),
    "unknown layer 'Affine'": lambda model, _: model["layers"][0].update({"class": "Affine"}),
    "not registered": lambda model, _: model["layers"][0].update({"class": "os:system"}),
    "more than 10,000 layers": lambda model, _: wrapped(model, 30, 2),
    "nest deeper than 32": lambda model, _: wrapped(model, 31, 1),
    "nest deeper": setting(activation={"layer": 0}),
    "samples are too large": lambda model, _: model["state"].update(sample_shape=[10**6] * 2),
    "steps is too large": lambda model, _: model["state"].update(steps=2**63),
    "every must be below": setting(
        activation={"schedule": {"name": "step", "settings": {"lr": 1, "every": 2**63}}}
    ),
    "in place of the optimizer": lambda model, _: model.update(optimizer=3),
}


@pytest.mark.parametrize("cause", FORGERIES)
def test_absurd_content_with_a_valid_checksum_is_refused(path, earlier, cause):
    model, tensors = container.read(path)
    FORGERIES[cause](model, tensors)
    container.write(path, model, tensors)
    with pytest.raises(ct.ModelFileError, match=cause):
        ct.load(path)


def nested(depth):
    return ct.relu if depth == 0 else ct.Network(nested(depth - 1))


def long_formula(steps):
    def repeated(x):
        for _ in range(steps - 1):
            x = np.sin(x)
        return x

    return ct.Network(repeated)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (nested, 32),
        (lambda count: ct.Network(*[ct.Flatten()] * (count - 1)), 10_000),
        (long_formula, 10_000),
    ],
    ids=["nesting", "layers", "formula"],
)
def test_a_model_at_a_limit_loads_and_one_past_it_is_not_saved(path, make, limit):
    net = make(limit)
    net.save(path)
    with pytest.raises(ct.ModelFileError, match=f"not written.*{limit:,}"):
        make(limit + 1).save(path)
    assert repr(ct.load(path)) == repr(net)


def test_a_header_that_is_too_long_is_neither_written_nor_read(path, earlier, monkeypatch):
    monkeypatch.setattr(container, "MOST_HEADER_BYTES", 100)
    for use in (small().save, ct.load):
        with pytest.raises(ct.ModelFileError, match="header is longer than 100"):
            use(path)
    assert path.read_bytes() == earlier


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_fuzzed_files_are_refused_or_work():
    script = Path(__file__).with_name("fuzz_loader.py")
    done = subprocess.run([sys.executable, script, "600"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert min(counts[kind] for kind in ("forged, loaded", "forged, refused")) > 30
