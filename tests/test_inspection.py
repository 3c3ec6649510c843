"""A network's graph, code and profile can be looked at, and looking changes nothing."""

import copy

import numpy as np
import pytest

import canter as ct
from canter import inspection

X, Y = np.ones((16, 3), np.float32), np.ones((16, 2), np.float32)


@pytest.fixture
def net():
    return ct.Network(ct.Dense(3, 5, ct.relu), ct.Dense(5, 2), seed=0)


def test_the_graph_of_a_step_goes_beyond_that_of_a_prediction(net):
    forward, step = inspection.graph(net, X), inspection.graph(net, X, Y, loss=ct.mse)
    assert sum(line.startswith("product") for line in forward.splitlines()) == 2
    assert len(step.splitlines()) > len(forward.splitlines())


def test_code_comes_as_ir_or_as_assembly(net):
    assert "define " in inspection.code(net, X)
    assert "kernel0:" in inspection.code(net, X, assembly=True)


def test_a_profile_shares_out_the_whole_time_and_trains_nothing(net):
    before = copy.deepcopy(net.parameters())
    title, _, *kernels = inspection.profile(net, X, Y, loss=ct.mse, seconds=0.01).splitlines()
    times = [float(word) for line in kernels for word in line.split()[:2]]
    assert sum(times) == pytest.approx(float(title.split()[0]), abs=0.005 * (len(times) + 1))
    np.testing.assert_equal(net.parameters(), before)
    assert net.optimizer is None
