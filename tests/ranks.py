"""What the ranks of test_mpi.py run: `mpiexec -n 2 python ranks.py FOLDER FUNCTION...`."""

import faulthandler
import os
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from trainees import batches, bits, classes, cut_native_calls, large_head, line, plain, stateful

import canter as ct
from canter.codegen import target
from canter.interop import mpi, sums
from canter.runtime import cores
from canter.training import checkpoints, divergence, progress

COMM = MPI.COMM_WORLD
RANK, LAST = COMM.rank, COMM.rank == COMM.size - 1
OPTIONS = {"loss": ct.cross_entropy, "batch_size": 8, "epochs": 2}
SHARDS = [classes(rows, seed) for seed, rows in enumerate([13, 27, 17][: COMM.size])]
HELD = [classes(rows, seed) for seed, rows in enumerate([9, 14, 11][: COMM.size], 10)]
X, Y = SHARDS[RANK]


def everywhere_the_same(value):
    assert all(other == value for other in COMM.allgather(value))


def joined(parts):
    return tuple(map(np.concatenate, zip(*parts)))


def joined_batches(weights=None):
    """Each step's rows of all ranks, in the order of the ranks."""
    shards = [(x, y, *([] if weights is None else [weights[y]])) for x, y in SHARDS]
    starts = range(0, max(len(x) for x, _ in SHARDS), 8)
    return [joined([[a[start : start + 8] for a in shard] for shard in shards]) for start in starts]


def match(net, history, alone, expected):
    everywhere_the_same((bits(net), history, history.best_epoch))
    for key, parameter in alone.state().items():
        np.testing.assert_allclose(net.state()[key].array, parameter.array, 1e-9, 1e-12)
    assert history.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(history[name], values, 1e-9)


def equal_one_process(folder):
    """Each rank has another seed, other rows, and other ideas of how long a native call may be."""
    cut_native_calls(pytest.MonkeyPatch(), 3 + 4 * RANK, RANK)
    labels = joined(SHARDS)[1]
    balanced = len(labels) / (3 * np.bincount(labels))

    def fit(seed, *data, **options):
        net = stateful(seed, dtype=np.float64)
        options |= {"optimizer": ct.Momentum(0.1, clip_norm=0.5), "metrics": ["accuracy"]}
        return net, net.fit(*data, shuffle=False, patience=3, **OPTIONS, **options)

    alone = fit(0, joined_batches(), validation=joined(HELD))
    match(*fit(RANK, X, Y, validation=HELD[RANK], comm=COMM), *alone)
    match(*fit(RANK, batches(X, Y, 8), validation=HELD[RANK], comm=COMM), *alone)
    alone = fit(0, joined_batches(balanced))
    match(*fit(RANK, X, Y, class_weight="balanced", comm=COMM), *alone)

    def regress(seed, x, y, **options):
        net = ct.Network(ct.Standardize(), ct.Dense(4, 1), seed=seed, dtype=np.float64)
        options |= {"loss": ct.mse, "optimizer": ct.Descent(), "batch_size": None, "epochs": 3}
        return net, net.fit(x, y, **options)

    match(*regress(RANK, X, Y, comm=COMM), *regress(0, *joined(SHARDS)))


def add_arrays(folder):
    with pytest.raises(TypeError, match="communicator"):
        plain().fit(X, Y, comm=RANK, **OPTIONS)
    for one_host in (False, True):
        with closing(sums.Sums(COMM, one_host, pytest.fail)) as adding:
            for size, dtype in product([1, 4097, 65_536, 65_537, 200_003], ["f4", "f8"]):
                every = np.random.default_rng(size).random((COMM.size, size)).astype(dtype)
                adding.adder(array := every[RANK].copy())()
                np.testing.assert_allclose(array, every.sum(0), 4 * np.finfo(dtype).eps)
                everywhere_the_same(array.tobytes())


def add_when_late(folder):
    """The last rank comes only once it has a long message, which MPI has yet to send."""
    with closing(sums.Sums(COMM, True, pytest.fail)) as adding:
        add, message = adding.adder(array := np.ones(3)), np.zeros(1 << 20)
        sending = COMM.Isend(message, COMM.size - 1) if not RANK else MPI.REQUEST_NULL
        if LAST:
            time.sleep(0.05)
            COMM.Recv(message, 0)
        add()
        sending.Wait()
        assert array.tolist() == [COMM.size] * 3


def through_mpi(folder):
    """As ranks on several hosts do."""
    sums._MOST_NEIGHBOURS = 0
    equal_one_process(folder)
    raise_together(folder)


def free_communicators(folder):
    """MPICH has room for about 2,000, so those that `fit` opens must go with the user's."""
    for _ in range(3):
        channels, net = mpi._channels(comm := COMM.Dup()), plain()
        for _ in range(2):
            net.fit(X, Y, comm=comm, **OPTIONS)
            everywhere_the_same(bits(net))
            next(iter(net.parameters().values()))[0, 0] += RANK  # which the next fit undoes
        assert mpi._channels(comm) is channels
        comm.Free()
        assert channels.talk == MPI.COMM_NULL


def large_batches_on_threads(folder):
    """Batches pass in chunks, with every access checked, and a rank runs out of rows early."""
    patch, random = pytest.MonkeyPatch(), np.random.default_rng(0)
    patch.setattr(cores, "insist", True)
    patch.setattr(mpi, "_share_of_cores", lambda _: 1 + 2 * RANK)
    ct.set_threads(3)
    x, y = random.standard_normal((4500, 1, 6, 6)), random.integers(3, size=4500)
    mine = slice(1500, None) if RANK else slice(1500)

    def fit(normalizing, *data, **options):
        norm = [ct.BatchNorm(4)] * normalizing
        head = ct.MaxPool((2, 2)), ct.Flatten(), ct.Dropout(0.2), ct.Dense(16, 3)
        net = ct.Network(ct.Conv((3, 3), 1, 4, ct.tanh), *norm, *head, seed=0, dtype=np.float64)
        options |= {"optimizer": ct.Descent(), "batch_size": 2000, "shuffle": False}
        return net, net.fit(*data, **OPTIONS | options)

    with target.using(replace(target.current(), checked=True)):
        for normalizing in (False, True):
            alone = fit(normalizing, batches(x, y, 3500))
            match(*fit(normalizing, x[mine], y[mine], comm=COMM), *alone)


def deferred_gradients(folder):
    """One rank's batches end short, and then it has no rows at all."""
    random = np.random.default_rng(0)
    x, y = random.standard_normal((150, 1, 16, 16)), random.integers(3, size=150)
    mine, order = slice(20, None) if RANK else slice(20), np.arange(150)
    steps = [(x[rows], y[rows]) for rows in np.split(order, [84, 148])]

    def fit(*data, **options):
        net = large_head(dtype=np.float64)
        options |= {"optimizer": ct.Descent(), "batch_size": 64, "shuffle": False}
        return net, net.fit(*data, **OPTIONS | options)

    with target.using(replace(target.current(), checked=True)):
        match(*fit(x[mine], y[mine], comm=COMM), *fit(steps))


def go_on_and_decide_together(folder):
    divergence._SNAPSHOT_SECONDS = RANK  # a clock of its own for each
    whole, parts = stateful(RANK), stateful(0 if RANK == 0 else None)
    options = {**OPTIONS, "validation": 0.25, "comm": COMM}
    whole.fit(X, Y, **options | {"epochs": 4})
    parts.fit(X, Y, **options)
    parts.save(folder / f"{RANK}")
    parts = stateful(None) if RANK else ct.load(folder / "0")
    parts.fit(X, Y, **options)
    everywhere_the_same(bits(whole))
    assert bits(parts) == bits(whole)

    bars, caps, cap = [], [], ct.get_threads()
    progress._bar = lambda **_: bars.append(RANK)
    callbacks = [lambda *_: caps.append(ct.get_threads()), lambda *_: True] if LAST else []
    assert whole.fit(X, Y, callbacks=callbacks, **options).epochs == 1
    assert bars == [0][RANK:]
    if LAST and "OMP_NUM_THREADS" not in os.environ:
        assert caps == [max(cores.available() // COMM.size, 1)]
    assert ct.get_threads() == cap


def raise_together(folder):
    net = stateful()
    before, nan = bits(net), np.where(np.arange(len(X))[:, None] == 5, np.nan, X)

    def fails(error, message, **mine):
        with pytest.raises(error, match=message):
            net.fit(**{"x": X, "y": Y, "comm": COMM, **OPTIONS} | (mine if LAST else {}))

    fails(ValueError, "x holds nan at row 5, column 0", x=nan)
    fails(ValueError, "y holds 3", y=Y * 0 + 3)
    fails(ValueError, "rows", y=Y[1:])
    fails(ValueError, "Dense", x=X[:, :3])
    fails(TypeError, "text", x=X.astype(str))
    fails(ValueError, "epochs", epochs=-1)
    fails(ValueError, "same epochs", epochs=3)
    fails(ValueError, "same optimizer", optimizer=ct.Adam(0.5))
    fails(ValueError, "same use of weights", sample_weight=Y + 1)
    assert bits(net) == before
    with pytest.raises(ValueError, match="same network"):
        (plain() if LAST else net).fit(X, Y, comm=COMM, **OPTIONS)
    fails((ZeroDivisionError, RuntimeError), "division", callbacks=[lambda *_: 1 / 0])
    fails(KeyboardInterrupt, None, callbacks=[lambda *_: signal.raise_signal(signal.SIGINT)])
    everywhere_the_same(bits(net))
    fails(ValueError, "same optimizer", callbacks=[lambda n, _: setattr(n.optimizer, "lr", 1)])

    net = line(1)
    with pytest.raises(ct.DivergenceError, match="rate was 1"):
        net.fit([10.0 * RANK], [0.0], loss=ct.mse, optimizer=ct.Descent(1), comm=COMM)
    assert net[0].weight == 1


def train(path, callbacks=()):
    net, options = stateful(), {**OPTIONS, "epochs": 6, "validation": 0.25, "patience": 9}
    history = net.fit(X, Y, checkpoint=path, callbacks=callbacks, comm=COMM, **options)
    return bits(net), history


def be_killed(folder):
    def kill(net, history):
        if LAST and history.epochs == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoints._WRITING_SHARE = np.inf
    train(folder / f"run{RANK}", [kill])


def resume(folder):
    epochs = []
    resumed = train(folder / f"run{RANK}", [lambda _, history: epochs.append(history.epochs)])
    assert epochs == [3, 4, 5, 6]
    assert resumed == train(None)
    everywhere_the_same(resumed)


def fail_between_fits(folder):
    train(None)
    if LAST:
        raise LookupError("the data has gone")
    train(None)


def fail_unheard(folder):
    """The others wait in a call of the user's own, where no word can reach them."""

    def wait(net, history):
        if LAST:
            raise LookupError("the data has gone")
        COMM.Barrier()

    mpi._SECONDS_TO_BE_HEARD = 0.1
    train(None, [wait])


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)
    for name in sys.argv[2:]:
        globals()[name](Path(sys.argv[1]))
    COMM.Barrier()
    print("finished")
