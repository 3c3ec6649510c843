"""Dropout's draws have the right rate, and are independent in every direction."""

import numpy as np
import pytest

import canter as ct

ONES = np.ones((512, 256), np.float32)
SIGMAS = 5


def kept(*rates, seed=0):
    """Each layer's mask in two calls in a row: (calls, layers, rows, features)."""
    net = ct.Network(ct.Concat(*map(ct.Dropout, rates)), seed=seed)
    masks = np.array([net(ONES, training=True) != 0 for _ in range(2)])
    return masks.reshape(2, len(ONES), len(rates), -1).swapaxes(1, 2)


def assert_rate(events, probability, axis=None):
    count = events.size if axis is None else events.shape[axis]
    error = np.sqrt(probability * (1 - probability) / count)
    assert np.all(abs(events.mean(axis) - probability) <= SIGMAS * error)


@pytest.mark.parametrize("p", [0, 0.01, 0.3, 0.9, 1])
def test_the_rate_and_the_scale(p):
    outputs = ct.Network(ct.Dropout(p), seed=0)(ONES, training=True)
    assert_rate(outputs == 0, p)
    np.testing.assert_allclose(outputs[outputs != 0] * (1 - p), 1, rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_no_row_or_feature_is_favoured(axis):
    assert_rate(kept(0.5)[0, 0], 0.5, axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_no_two_rows_or_features_go_together(axis):
    signs = np.where(kept(0.5)[0, 0], 1.0, -1.0).swapaxes(0, axis)
    scores = (signs @ signs.T)[np.triu_indices(len(signs), 1)] / np.sqrt(signs.shape[1])
    assert abs(scores).max() < SIGMAS + 1  # the largest of 130,000 pairs
    assert abs(scores.var() - 1) < SIGMAS * np.sqrt(2 / scores.size)


def test_calls_layers_and_seeds_are_independent():
    masks = kept(0.5, 0.5)
    for other in masks[1, 0], masks[0, 1], masks[1, 1], kept(0.5, 0.5, seed=1)[0, 0]:
        assert_rate(masks[0, 0] == other, 0.5)
    assert_rate(masks[1, 0] == masks[0, 1], 0.5)


def test_rows_far_apart_in_a_long_call_are_independent():
    mask = ct.Network(ct.Dropout(0.5), seed=0)(np.ones((1 << 17, 4)), training=True) != 0
    for gap in 2 ** np.arange(17):
        assert_rate(mask[gap:] == mask[:-gap], 0.5)


def test_the_steps_of_one_fit_draw_afresh():
    """The gradient of each bias is 1 where it is kept, so the biases count their draws."""
    steps, width = 64, 4096
    net = ct.Network(ct.Dense(1, width, set_w=np.zeros), ct.Dropout(0.5), seed=0)
    net.fit(
        np.zeros((steps // 2, 1)),
        np.zeros((steps // 2, width)),
        loss=lambda output, target: target - output,
        optimizer=ct.Descent(width / 2),
        epochs=2,
        batch_size=1,
        init_bias=False,
    )
    counts = net[0].bias
    assert abs(counts.mean() - steps / 2) < SIGMAS * np.sqrt(steps / 4 / width)
    assert abs(counts.var() / (steps / 4) - 1) < SIGMAS * np.sqrt(2 / width)
