"""The examples of HorseML.jl's NeuralNetwork page and of mistnet2's activator page, in Python."""

import math

import numpy as np
import pytest

import canter as ct

rand = np.random.default_rng(0).random
X = np.arange(-400, 401).reshape(-1, 1) / 100


def test_network_indexing_and_add_layer():
    net = ct.NetWork(ct.Dense(10, 5, ct.relu), ct.Dense(5, 1, ct.relu))
    assert repr(net[0]) == "Dense(10 => 5, relu)"
    net.add_layer(ct.Dense(1, 3, ct.σ))
    assert net(rand(10)).shape == (3,)


def test_epochs():
    a = 1
    for _ in ct.epochs(1000):
        a += 1
    assert a == 1001


def test_conv():
    conv, images = ct.Conv((2, 2), 2, 2, ct.relu), rand((10, 10, 2, 5))
    assert repr(conv) == "Conv((2, 2), 2 => 2, relu)"
    found = conv(images, layout="WHCB")
    assert found.shape == (9, 9, 2, 5)
    windows = np.lib.stride_tricks.sliding_window_view(images, (2, 2), axis=(0, 1))
    wanted = np.maximum(np.einsum("whcbxy,ocxy->whob", windows, conv.weight), 0)
    np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_conv_that_keeps_the_size():
    conv = ct.Conv((2, 2), 2, 2, ct.relu, padding=ct.KeepSize, set_w="He")
    assert conv(rand((10, 10, 2, 5)), layout="WHCB").shape == (10, 10, 2, 5)


def test_conv_asks_for_the_batch_axis():
    with pytest.raises(ValueError, match="batch axis"):
        ct.Conv((2, 2), 2, 2, ct.relu)(rand((10, 10, 2)), layout="WHCB")


def test_dense():
    dense, x = ct.Dense(5, 2, ct.relu, set_w="Xavier", set_b=np.ones), rand(5)
    assert repr(dense) == "Dense(5 => 2, relu)"
    assert dense(x).shape == (2,)
    np.testing.assert_allclose(dense(x), np.maximum(dense.weight @ x + 1, 0), atol=1e-6)


def test_dropout():
    dropout, x = ct.Dropout(0.25), rand(4000)
    assert repr(dropout) == "Dropout(0.25)"
    assert dropout(x[:10]).shape == (10,)
    found = dropout(x)
    np.testing.assert_allclose(found, np.where(found == 0, 0, x / 0.75), rtol=1e-6)
    assert np.mean(found == 0) == pytest.approx(0.25, abs=0.05)


def test_flatten():
    images = rand((10, 10, 2, 5))
    found = ct.Flatten(keep_batch=False)(images, layout="WHCB")
    np.testing.assert_allclose(found, images.ravel(order="F"), rtol=1e-6)
    assert ct.Flatten()(images, layout="WHCB").shape == (200, 5)


def test_rrelu_in_dense():
    dense, x = ct.Dense(10, 5, ct.rrelu(0.001, 0.1), set_w=-np.ones((5, 10))), np.ones(10)
    np.testing.assert_allclose(dense(x), -0.505, rtol=1e-6)
    found = dense(x, training=True)
    assert len(set(found)) > 1
    assert ((found >= -1.0001) & (found <= -0.0099)).all()


def σ(x):
    return 1 / (1 + math.exp(-x))


def elu(x, α=1):
    return x if x >= 0 else α * (math.exp(x) - 1)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ct.σ, σ),
        (ct.hardσ(offset=2.5), lambda x: max(0, min(1, (x + 2.5) / 6))),
        (ct.hardtanh, lambda x: max(-1, min(1, x))),
        (ct.relu, lambda x: max(0, x)),
        (ct.leakyrelu, lambda x: x if x > 0 else 0.01 * x),
        (ct.relu6, lambda x: min(max(0, x), 6)),
        (lambda x: ct.elu(x, 1), elu),
        (ct.gelu, lambda x: x * σ(1.702 * x)),
        (lambda x: ct.swish(x, beta=2), lambda x: x * σ(2 * x)),
        (ct.selu, lambda x: 1.0507009873554804934 * elu(x, 1.6732632423543772848)),
        (lambda x: ct.celu(x, alpha=2), lambda x: 2 * elu(x / 2)),
        (ct.softplus, lambda x: math.log(1 + math.exp(x))),
        (ct.softsign, lambda x: x / (1 + abs(x))),
        (ct.logσ, lambda x: math.log(σ(x))),
        (ct.logcosh, lambda x: math.log(math.cosh(x))),
        (ct.mish, lambda x: x * math.tanh(math.log(1 + math.exp(x)))),
        (ct.one_minus_tanh, lambda x: 1 - math.tanh(x)),
        (ct.softshrink, lambda x: math.copysign(max(abs(x) - 0.5, 0), x)),
        (ct.trelu(theta=0), lambda x: x if x > 0 else 0),
        (ct.lisht, lambda x: x * math.tanh(x)),
    ],
)
def test_horsemls_activation_functions(ours, theirs):
    np.testing.assert_allclose(ours(2 * X), np.vectorize(theirs, [float])(2 * X), atol=1e-13)


def test_horsemls_optimizer_defaults():
    assert ct.Descent().lr == 0.1
    assert (ct.Momentum().lr, ct.Momentum().alpha, ct.Momentum().velocity) == (0.01, 0.9, None)
    assert ct.AdaGrad().lr == 0.01
    assert (ct.Adam().lr, ct.Adam().betas) == (0.01, (0.9, 0.99))


MISTNET2 = {
    "elu": (np.where(X > 0, X, np.exp(X) - 1), np.where(X > 0, 1, np.exp(X))),
    "exp": (np.exp(X), np.exp(X)),
    "identity": (X, np.ones_like(X)),
    "relu": (np.where(X > 0, X, 0), np.where(X > 0, 1, 0)),
    "sigmoid": (1 / (1 + np.exp(-X)), np.exp(-X) / (1 + np.exp(-X)) ** 2),
}


@pytest.mark.parametrize("name", MISTNET2)
def test_mistnet2s_activator_objects(name):
    activator = getattr(ct, f"{name}_activator")
    assert activator.name == name
    np.testing.assert_allclose([activator.f(X), activator.grad(X)], MISTNET2[name], rtol=1e-12)
    assert activator.initialize_activator_biases(X > 0).shape == (1,)


def test_mistnet2s_plot():
    figure = ct.plot_activators(*(getattr(ct, f"{name}_activator") for name in MISTNET2))
    assert [panel.get_title() for panel in figure.axes] == list(MISTNET2)
    for panel, (value, _) in zip(figure.axes, MISTNET2.values()):
        assert panel.get_subplotspec().get_geometry()[:2] == (2, 3)
        np.testing.assert_allclose(panel.lines[0].get_xydata(), np.hstack([X, value]), atol=1e-12)
