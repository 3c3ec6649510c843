"""Dense layers on very wide data, whose columns the threads share out."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import canter as ct
from canter import inspection


@pytest.mark.parametrize(
    ("columns", "hidden", "rows", "order"),
    [(512, 13, 16, "C"), (1031, 13, 45, "F"), (9001, 13, 32, "C"), (1031, 37, 45, "C")],
)
def test_wide_inputs_agree_with_the_reference(
    columns, hidden, rows, order, instruction_set, use_threads
):
    random = np.random.default_rng(columns)
    x = np.array(random.standard_normal((rows, columns)), order=order)
    y = random.integers(3, size=rows)
    net = ct.Network(
        ct.Dense(columns, hidden, ct.tanh), ct.Dense(hidden, 3), seed=0, dtype=np.float64
    )
    assert "Product part" in inspection.profile(net, x, y, ct.cross_entropy, seconds=0)

    results = []
    for count in (1, 2, 5):
        use_threads(count)
        results.append(net.gradients(x, y, ct.cross_entropy))
        np.testing.assert_equal(results[-1], results[0])
    loss, gradients = reference.Model(net).gradients(x, y, ct.cross_entropy)
    assert_allclose(results[0][0], loss, 1e-12)
    for key, expected in gradients.items():
        assert_allclose(results[0][1][key], expected, atol=1e-12)


@pytest.mark.parametrize("column", [0, 500, 1030])
def test_each_thread_checks_its_columns(column, threads):
    x, y = np.ones((32, 1031), np.float32), np.zeros(32)
    x[31, column] = np.nan
    with pytest.raises(ValueError, match=f"row 31, column {column},"):
        ct.Network(ct.Dense(1031, 1)).fit(x, y, loss=ct.mse, batch_size=32)
