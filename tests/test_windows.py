"""Padding and pooling on inputs small enough to work out by hand."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

import canter as ct

# One row lies along the vector lanes; of many, each has a lane of its own.
pytestmark = [pytest.mark.parametrize("rows", [1, 32]), pytest.mark.usefixtures("instruction_set")]


def signals(values, rows):
    return np.tile(np.float32(values), (rows, 1, 1))


@pytest.mark.parametrize(
    ("values", "kernel", "stride", "expected"),
    [([1, 2, 3, 4], [1, 10], 1, [21, 32, 43, 4]), (range(1, 7), [1, 10, 100], 2, [321, 543, 65])],
)
def test_the_odd_zero_of_padding_comes_last(values, kernel, stride, expected, rows):
    layer = ct.Conv((len(kernel),), 1, 1, stride=stride, padding=ct.KeepSize, set_w=[[kernel]])
    assert_array_equal(layer(signals(values, rows)), signals(expected, rows))


def test_a_mean_does_not_count_padding(rows):
    net, x = ct.Network(ct.MeanPool((2,), padding=ct.KeepSize)), signals([2, 4, 9], rows)
    assert_array_equal(net(x), signals([3, 9], rows))
    assert_array_equal(net.vjp(x, signals([1, 1], rows))[0], signals([0.5, 0.5, 1], rows))


def test_a_maximum_keeps_nan_and_only_in_its_own_window(rows):
    x, expected = signals([1, 2, 4, 3, 5, 6], rows), signals([2, 4, 6], rows)
    x[-1], expected[-1] = [1, nan, nan, 1, 5, 6], [nan, nan, 6]
    assert_array_equal(ct.MaxPool((2,))(x), expected)


def test_the_first_of_equal_maxima_wins_even_at_minus_infinity(rows):
    net, x = ct.Network(ct.MaxPool((2,))), signals([-inf, -inf, 3, 3], rows)
    assert_array_equal(net(x), signals([-inf, 3], rows))
    assert_array_equal(net.vjp(x, signals([1, 1], rows))[0], signals([1, 0, 1, 0], rows))


def test_padding_never_wins_a_maximum(rows):
    net, x = ct.Network(ct.MaxPool((2,), padding=1)), signals([-inf, -5, -7, -2], rows)
    assert_array_equal(net(x), signals([-inf, -5, -2], rows))
    assert_array_equal(net.vjp(x, signals([1, 2, 3], rows))[0], signals([1, 2, 0, 3], rows))
