"""Compilations and memory stay bounded, and large arrays and deep networks work."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import reference

import canter as ct
from canter.runtime import compiler, plans
from canter.runtime.program import Program


@pytest.fixture
def programs(monkeypatch):
    """Weak references to the programs that are made during the test."""
    made, make = [], Program.__init__

    def spy(self, *arguments):
        make(self, *arguments)
        made.append(weakref.ref(self))

    monkeypatch.setattr(Program, "__init__", spy)
    return made


def test_few_programs_serve_any_number_of_rows(programs):
    net, x = ct.Network(ct.Dense(3, 2, set_w=np.ones)), np.arange(1500.0).reshape(500, 3)
    for rows in range(1, 501):
        np.testing.assert_equal(net(x[:rows])[:, 0], x[:rows].sum(1))
    assert 0 < len(programs) <= 10


def test_more_epochs_other_rates_and_a_second_network_compile_nothing():
    def train(rows, lr):
        net = ct.Network(ct.Dense(3, 5, ct.relu), ct.Dense(5, 1))
        net.fit(np.ones((rows, 3)), np.ones(rows), loss=ct.mse, optimizer=ct.Adam(lr), epochs=rows)

    train(40, 0.01)
    before = compiler.compilations
    train(77, 0.02)
    assert compiler.compilations == before


def test_predictions_keep_no_memory():
    net, x = ct.Network(ct.Dense(3, 2)), np.ones((1, 3), np.float32)
    net(x)
    tracemalloc.start()
    try:
        for _ in range(10_000):
            net(x)
        assert tracemalloc.get_traced_memory()[0] < 10_000
    finally:
        tracemalloc.stop()


def test_a_dropped_network_frees_its_programs_and_weights(programs):
    net, x = ct.Network(ct.Dense(3, 5, ct.relu), ct.Dense(5, 1)), np.ones((40, 3))
    net.fit(x, x[:, 0], loss=ct.mse, epochs=1)
    net.step(x, x[:, 0])
    net(x)
    watched = [*programs, *map(weakref.ref, net.parameters().values())]
    del net
    gc.collect()
    assert len(watched) == 7
    assert not [item() for item in watched if item() is not None]


def test_compiling_needs_no_second_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    before = compiler.compilations
    assert ct.Network(ct.Dense(173, 1, set_w=np.ones))(np.ones((1, 173))) == 173
    assert compiler.compilations > before


def test_machine_code_lives_as_long_as_the_cache_or_a_network_needs_it(monkeypatch):
    monkeypatch.setattr(plans, "_plans", type(plans._plans)())
    monkeypatch.setattr(plans, "_CAPACITY", 2)
    monkeypatch.setattr(compiler, "_cache", type(compiler._cache)())
    monkeypatch.setattr(compiler, "_CAPACITY", 4)
    kept = ct.Network(ct.Dense(2, 1, set_w=np.ones))
    kept(np.ones((1, 2)))
    libraries = [weakref.ref(function.library) for function in compiler._cache.values()]
    for width in range(3, 9):
        ct.Network(ct.Dense(width, width))(np.ones((1, width)))
    gc.collect()
    assert (len(plans._plans), len(compiler._cache)) == (2, 4)
    assert kept(np.ones((1, 2))) == 2
    del kept
    gc.collect()
    assert libraries
    assert not any(library() for library in libraries)


@pytest.fixture
def vast():
    """Over 2³² bytes of zeros. Pages that are never written take no memory."""
    try:
        return np.zeros(4097 << 20, np.uint8)
    except MemoryError:
        pytest.skip("needs 4 GiB of address space")


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("far", ["rows", "columns", "rows, backwards"])
def test_elements_more_than_32_bits_apart(vast, far, dtype):
    size = np.dtype(dtype).itemsize
    strides = (size, 2**31 + 64) if far == "columns" else (2**27 + 64, size)
    x = np.ndarray((33, 3), dtype, vast, strides=strides)[:: -1 if "backwards" in far else 1]
    x[...] = np.random.default_rng(0).integers(0, 9, x.shape)
    results = []
    for given in x, x.copy():
        net = ct.Network(ct.Dense(3, 2), seed=0)
        net.fit(given, given[:, :2], loss=ct.mse, epochs=2, batch_size=16)
        results.append((net.parameters(), net(given), net(given[:1])))
    np.testing.assert_equal(*results)


def test_more_than_2_to_the_31_elements(vast):
    x = vast[: 2049 << 20].reshape(-1, 4096)
    marked = [0, 2**19 - 1, 2**19, len(x) - 1]
    x[marked, -1] = [1, 2, 3, 4]
    outputs = ct.Network(ct.Dense(4096, 1, set_w=np.ones))(x)[:, 0]
    assert np.flatnonzero(outputs).tolist() == marked
    assert outputs[marked].tolist() == [1, 2, 3, 4]


def deep(layers):
    return ct.Network(*(ct.Dense(8, 8, ct.tanh, set_w=np.eye(8)) for _ in range(layers)))


def test_200_layers_train_with_work_in_proportion(programs):
    x, kernels, compiled = np.random.default_rng(0).normal(size=(16, 8)), [], []
    for net in deep(20), deep(200):
        model, before, optimizer = reference.Model(net), compiler.compilations, ct.Descent(0.01)
        losses = [net.step(x, x / 10, ct.mse, optimizer) for _ in range(3)]
        expected = [model.step(x, x / 10, ct.mse, optimizer) for _ in range(3)]
        np.testing.assert_allclose(losses, expected, rtol=200 * np.finfo(np.float32).eps * 4)
        kernels.append(len(programs[-1]().plan.entries))
        compiled.append(compiler.compilations - before)
    assert kernels[1] <= 11 * kernels[0]
    assert compiled[1] == 0


def test_200_residual_blocks_train():
    """Here each value is read twice, so a walk that does not remember its nodes never ends."""
    blocks = (ct.Residual(ct.Dense(8, 8, ct.tanh, set_w=np.eye(8) / 200)) for _ in range(200))
    net, x = ct.Network(*blocks), np.random.default_rng(0).normal(size=(16, 8))
    losses = net.fit(x, x, loss=ct.mse, optimizer=ct.Descent(0.002), epochs=30)["loss"]
    assert losses[-1] < losses[0] / 2
