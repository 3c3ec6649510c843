"""`precision="bfloat16"` rounds the factors of products, where the processor gains by it."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import reference

import canter as ct
from canter.codegen import target

ROUNDING = 2.0**-8
"""The most that a number changes, relatively, when it is rounded to bfloat16."""

needs_bfloat16 = pytest.mark.skipif(not target.current().bfloat16, reason="no bfloat16 products")
layers = pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (ct.Dense(512, 256), (128, 512)),
        (ct.Dense(301, 203), (77, 301)),
        (ct.Conv((3, 3), 33, 31, padding=1), (33, 33, 7, 6)),
    ],
    ids=repr,
)


def problem(layer, shape):
    """Two layers, so that the second one's input gradient is needed too."""
    first = ct.Dense(shape[1], shape[1]) if len(shape) == 2 else ct.Conv((1, 1), shape[1], shape[1])
    net, random = ct.Network(first, copy.deepcopy(layer), seed=0), np.random.default_rng(0)
    x = random.normal(size=shape).astype(np.float32)
    return net, x, random.normal(size=reference.Model(net).outputs(x).shape)


def changes(net, x, y, precision):
    trained, rate = copy.deepcopy(net), ct.Descent(1)
    options = {"epochs": 1, "batch_size": None, "init_bias": False, "precision": precision}
    trained.fit(x, y, loss=ct.mse, optimizer=rate, **options)
    return {key: array - net.parameters()[key] for key, array in trained.parameters().items()}


@layers
def test_without_the_instruction_it_is_float32(layer, shape):
    net, x, y = problem(layer, shape)
    with target.using(replace(target.current(), bfloat16=False)):
        np.testing.assert_equal(net.predict(x, precision="bfloat16"), net.predict(x))
        np.testing.assert_equal(changes(net, x, y, "bfloat16"), changes(net, x, y, None))


@needs_bfloat16
@layers
def test_errors_are_those_of_rounding_the_factors(layer, shape, checked):
    net, x, y = problem(layer, shape)
    model = reference.Model(net)
    actual = {"outputs": net.predict(x, precision="bfloat16"), **changes(net, x, y, "bfloat16")}
    gradients = model.gradients(x, y, ct.mse)[1]
    expected = {"outputs": model.outputs(x), **{key: -array for key, array in gradients.items()}}
    for key, array in expected.items():
        # Independent roundings add in squares. Each is 0.43 of the most, in the root of the mean
        # square, and no path to a result has more than eight.
        assert np.linalg.norm(actual[key] - array) < 8**0.5 * 0.43 * ROUNDING * np.linalg.norm(
            array
        )
        assert abs(actual[key] - array).max() < 2 * ROUNDING * abs(array).max()


@needs_bfloat16
def test_it_is_used_and_rounds_to_nearest():
    net = ct.Network(ct.Dense(512, 512, set_w=np.eye(512)))
    x = np.full((256, 512), 1 + 1.5 * ROUNDING, np.float32)
    np.testing.assert_equal(net.predict(x, precision="bfloat16"), 1 + 2 * ROUNDING)
    np.testing.assert_equal(net.predict(x), x)


@needs_bfloat16
@layers
def test_the_threads_change_no_bit(layer, shape, use_threads, checked):
    net, x, y = problem(layer, shape)
    use_threads(1)
    alone = changes(net, x, y, "bfloat16")
    use_threads(5)
    np.testing.assert_equal(changes(net, x, y, "bfloat16"), alone)
