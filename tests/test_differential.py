"""The quick form of the comparison with the reference, and checks that it can see faults."""

import differential
import numpy as np
import pytest
import reference
from drawing import Case
from reference import functions, layers

import canter as ct
from canter.optimizers.base import OPTIMIZERS

pytestmark = pytest.mark.usefixtures("use_threads")


LIKE_TERMS = 10174
"""This seed sums thousands of rows of booleans, whose rounding errors all lean one way."""


@pytest.mark.parametrize("seed", [*range(30), LIKE_TERMS])
def test_a_drawn_network_agrees_with_the_reference(seed):
    case = Case(seed)
    assert differential.compare(case), case


def test_the_draws_reach_everything_that_is_registered():
    cases = [Case(seed) for seed in range(300)]
    drawn = [layer for case in cases for _, layer in case.network.walk()]
    exported = [getattr(ct, name) for name in ct.__all__]
    concrete = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, ct.Layer)}
    assert concrete - {ct.Layer} <= set(map(type, drawn))
    assert {*ct.activators, "softmax"} <= {getattr(layer, "name", None) for layer in drawn}
    assert set(ct.losses) == {case.loss.name for case in cases}
    assert set(OPTIMIZERS.values()) == {type(case.optimizer) for case in cases}


@pytest.mark.parametrize(("dtype", "error"), [("f4", 1e-3), ("f8", 1e-11)])
@pytest.mark.parametrize("spoiled", ["value", "slope"])
def test_a_small_fault_is_seen(dtype, error, spoiled, monkeypatch):
    def finish(run, layer, y, right=layers.finish):
        value, slope = (1 + error * (spoiled == part) for part in ("value", "slope"))
        return right(run, layer, y.map(y.data * value, slope))

    monkeypatch.setattr(layers, "finish", finish)
    case = next(case for case in map(Case, range(30)) if case.dtype == dtype)
    with pytest.raises(AssertionError, match="is off by"):
        differential.compare(case)


def test_the_reference_covers_everything_that_is_registered():
    assert set(functions.ACTIVATORS) == set(ct.activators) - {"rrelu", "prelu"}
    assert set(functions.LOSSES) == set(ct.losses)


@pytest.mark.parametrize("rows", [1, 19])
def test_ties_and_kinks_are_met_exactly(rows, instruction_set):
    """Small whole numbers leave nothing to round, and give many equal maxima and zeros."""
    random = np.random.default_rng(rows)
    net = ct.Network(
        ct.Conv((2, 3), 2, 5, ct.relu, padding=1),
        ct.MaxPool((2, 2)),
        ct.Conv((2, 2), 5, 3, ct.relu6),
        ct.MaxPool((3, 2), stride=1, padding=ct.KeepSize),
    )
    for weights in net.parameters().values():
        weights[...] = random.integers(-1, 2, weights.shape)
    x = random.integers(-1, 2, (rows, 2, 9, 8))
    model = reference.Model(net)
    cotangent = random.integers(-3, 4, model.outputs(x).shape)
    np.testing.assert_equal(net(x), model.outputs(x))
    np.testing.assert_equal(net.vjp(x, cotangent), model.vjp(x, cotangent))


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">i2", "u4", "i8", "u8", "f2", ">f8"])
def test_indices_and_targets_of_any_type_pass_their_range_checks(dtype, checked):
    net, x = ct.Network(ct.Embedding(3, 1), seed=0), np.arange(20).reshape(20, 1) % 2
    y = x[:, None]
    expected = reference.Model(net).gradients(x, y, ct.hinge)
    loss, gradients = net.gradients(x.astype(dtype), y.astype(dtype), ct.hinge)
    np.testing.assert_allclose(loss, expected[0], rtol=1e-6)
    np.testing.assert_allclose(gradients["0.weight"], expected[1]["0.weight"], rtol=1e-6)
