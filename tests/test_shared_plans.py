"""Networks of one structure share a training step's plan, and no others do."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import canter as ct
from canter.compiled import steps
from canter.compiled.graphs import Objective
from canter.runtime import plans

RANDOM = np.random.default_rng(0)
X, Y, WEIGHTS = RANDOM.normal(size=(24, 4)), RANDOM.normal(size=(24, 4)), RANDOM.random(24)


def trained(seed=0, frozen=None, late=None, order=(0, 1, 2), optimizer=ct.Adam, **options):
    """All layers look alike, so only the plan's key can tell them apart."""
    layers = [ct.Dense(4, 4, ct.tanh) for _ in range(3)]
    net, optimizer = ct.Network(*(layers[place] for place in order), seed=seed), optimizer()
    options = {"loss": ct.mse, "optimizer": optimizer, "epochs": 2, "progress": False} | options
    if late is not None:
        layers[late].trainable = False
        net.fit(X, Y, **options)
        layers[late].trainable = True
    if frozen is not None:
        layers[frozen].trainable = False
    history = net.fit(X, Y, **options)
    return np.concatenate([history["loss"], *(p.ravel() for p in net.parameters().values())])


VARIANTS = [
    {},
    {"seed": 1},
    *({"frozen": place} for place in range(3)),
    *({"late": place} for place in range(3)),
    *({"order": order} for order in [(0, 0, 1), (0, 1, 0), (0, 1, 1)]),
    {"optimizer": lambda: ct.Adam(0.1)},
    {"optimizer": lambda: ct.Adam(clip_norm=0.01)},
    {"optimizer": ct.Momentum},
    {"optimizer": lambda: ct.Momentum(nesterov=True)},
    {"loss": ct.mae},
    {"loss": Objective(ct.mse, scale=0.5)},
    {"loss": Objective(ct.mse, penalty=0.5)},
    {"sample_weight": WEIGHTS},
    {"sample_weight": WEIGHTS, "loss": Objective(ct.mse, count_weights=True)},
    {"metrics": ["mae"]},
    {"batch_size": 8},
]


def test_no_result_depends_on_what_was_trained_before(monkeypatch):
    among_others = [trained(**variant) for variant in VARIANTS]
    for variant, found in zip(VARIANTS, among_others):
        monkeypatch.setattr(plans, "_plans", {})
        assert_array_equal(found, trained(**variant), str(variant))


def test_gradients_are_derived_once_for_each_structure(monkeypatch):
    first = trained()
    monkeypatch.setattr(steps, "loss_and_gradients", lambda *_: pytest.fail("derived again"))
    assert not np.array_equal(trained(seed=1, optimizer=lambda: ct.Adam(0.1)), first)
