"""canter among other work: quotas, forks, Python threads, interrupts and the processor's modes."""

import _thread
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import canter as ct
from canter.runtime import cores

X, Y = (np.random.default_rng(n).normal(size=(256, n)).astype(np.float32) for n in (20, 3))


def network(seed=0):
    return ct.Network(ct.Dense(20, 48, ct.tanh), ct.Dropout(0.1), ct.Dense(48, 3), seed=seed)


def trained(net, epochs=3, **options):
    net.fit(X, Y, loss=ct.mse, epochs=epochs, progress=False, **options)
    return net.parameters()


def run_python(code, **environment):
    """What `code` prints in a new process, in which this module's names are known."""
    script = f"from {Path(__file__).stem} import *\n{code}"
    options = {"cwd": Path(__file__).parent, "env": os.environ | environment, "timeout": 600}
    return subprocess.check_output([sys.executable, "-c", script], text=True, **options).strip()


@pytest.mark.parametrize(
    ("files", "variable", "expected"),
    [
        ({}, "", 64),
        ({"cpu.max": "max 100000\n"}, "", 64),
        ({"cpu.max": "200000 100000\n"}, "", 2),
        ({"cpu.max": "50000 100000\n"}, "", 1),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, "", 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, "", 64),
        ({}, "1", 1),
        ({}, "4,2", 4),
        ({}, "500", 64),
        ({}, "many", 64),
        ({"cpu.max": "200000 100000\n"}, "8", 2),
    ],
)
def test_the_default_cap_with_64_visible_cpus(files, variable, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cores.available(tmp_path) == expected


def test_a_process_held_to_one_thread_starts_no_other():
    code = """
from canter.runtime.native import runtime
trained(network(), batch_size=None)
print(ct.get_threads(), runtime().threads)"""
    assert run_python(code, OMP_NUM_THREADS="1") == "1 1"


def fork_beside_training():
    """Fork after a threaded fit, and while another thread is in one. Prints the exit codes."""
    cores.insist = True
    ct.set_threads(3)
    expected, stop = trained(network()), threading.Event()
    options = {"epochs": 10**9, "callbacks": [lambda *_: stop.is_set()]}
    busy = threading.Thread(target=trained, args=[network(1)], kwargs=options, daemon=True)
    for turn in range(4):
        if turn == 1:
            busy.start()
        if not (child := os.fork()):
            faulthandler.dump_traceback_later(30, exit=True)
            actual = trained(network())
            os._exit(any((actual[key] != expected[key]).any() for key in expected))
        print(os.waitpid(child, 0)[1], end=" ", flush=True)
    stop.set()
    busy.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_trains_to_the_same_weights():
    assert run_python("fork_beside_training()") == "0 0 0 0"


@pytest.fixture
def in_four_threads(use_threads):
    """Maps a function over four Python threads, which start together and switch often."""
    use_threads(2)
    start, interval = threading.Barrier(4), sys.getswitchinterval()

    def run(function):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda number: (start.wait(), function(number))[1], range(4)))

    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(interval)


def test_python_threads_fit_their_own_networks_and_predict_on_a_shared_one(in_four_threads):
    def work(shared, number):
        outputs = [shared(X[number + n :][: 1 + n % 2 * 60]) for n in range(100)]
        return outputs, trained(network(number))

    one, other = network(), network()
    together = in_four_threads(lambda number: work(one, number))
    np.testing.assert_equal(together, [work(other, number) for number in range(4)])


def test_fits_of_one_network_wait_for_each_other(in_four_threads):
    net = network()
    in_four_threads(lambda _: trained(net, 5))
    np.testing.assert_equal(net.parameters(), trained(network(), 20))


@pytest.mark.parametrize("threads", [1, 2], indirect=True)
def test_an_interrupt_leaves_a_whole_step_from_which_training_goes_on(threads):
    net, twin, optimizer = network(), network(), ct.Adam(0.001)

    def interrupt(after):
        while optimizer.steps <= after:
            time.sleep(0.001)
        _thread.interrupt_main()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for turn in range(5):
            threading.Thread(
                target=interrupt, args=[optimizer.steps + 9 * turn], daemon=True
            ).start()
            with pytest.raises(KeyboardInterrupt):
                trained(net, 10**7, optimizer=optimizer, batch_size=None)
    finally:
        signal.signal(signal.SIGINT, handler)
    trained(net, 2, batch_size=None)
    trained(twin, optimizer.steps, optimizer=ct.Adam(0.001), batch_size=None)
    np.testing.assert_equal(net.parameters(), twin.parameters())


def test_idle_moments_never_turn_subnormal_and_the_caller_keeps_its_mode(threads):
    net, optimizer = ct.Network(ct.Dense(20, 48), seed=0), ct.Adam(0.001)
    y, tiny = np.zeros((len(X), 48)), np.finfo(np.float32).tiny
    net.step(X, y, ct.mse, optimizer)
    net.fit(0 * X[:8], y[:8], epochs=900)
    means = optimizer.memory[net.state()["0.weight"]].arrays["mean"].array
    assert not (means.view(np.uint32) << 1).any()
    assert (tiny / np.float32(2)).view(np.uint32) == 1 << 22


def test_an_interrupt_that_lands_in_a_finalizer_while_compiling_is_raised(monkeypatch):
    class Litter:
        def __init__(self, action):
            self.action = action

        def __del__(self):
            self.action()

    class Littering(ct.Layer):
        def forward(self, x):
            while actions:
                Litter(actions.pop())
            return x

    actions, others = [lambda: signal.raise_signal(signal.SIGINT), lambda: 1 / 0], []
    monkeypatch.setattr(sys, "unraisablehook", others.append)
    net = ct.Network(Littering())
    with pytest.raises(KeyboardInterrupt):
        net(X)
    assert [event.exc_type for event in others] == [ZeroDivisionError]
    assert sys.unraisablehook == others.append
    np.testing.assert_array_equal(net(X), X)
