"""canter and the naive reference, each against PyTorch in float64."""

import itertools
import math

import numpy as np
import pytest
import reference
from drawing import SETTINGS, Chance
from reference import functions, tape

import canter as ct
from canter.optimizers.base import OPTIMIZERS

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def assert_close(actual, expected):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else expected
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11)


class Function(nn.Module):
    def __init__(self, function, *inner):
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(inner)

    def forward(self, x):
        return self.function(x, *self.inner)


def twins(*pairs):
    """From pairs of a layer and a module: two networks with the same random state."""
    net = ct.Network(*(layer for layer, _ in pairs), dtype=np.float64)
    module = nn.Sequential(*(module for _, module in pairs)).double()
    random = np.random.default_rng(0)
    for (key, parameter), tensor in zip(net.state().items(), state_of(module), strict=True):
        values = random.normal(size=parameter.shape) / math.sqrt(math.prod(parameter.shape[1:]))
        parameter.assign(values**2 + 0.5 if key.endswith("running_var") else values)
        tensor.copy_(torch.tensor(parameter.array))
    return net, module


def state_of(module):
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]


def assert_same_pullback(net, module, x):
    model, given = reference.Model(net), torch.tensor(x, requires_grad=True)
    outputs = module.eval()(given)
    cotangent = np.random.default_rng(1).normal(size=outputs.shape)
    expected = torch.autograd.grad(outputs, [given, *module.parameters()], torch.tensor(cotangent))
    for forward, subject in (net, net), (model.outputs, model):
        assert_close(forward(x), outputs)
        change, gradients = subject.vjp(x, cotangent)
        for actual, wanted in zip([change, *gradients.values()], expected, strict=True):
            assert_close(actual, wanted)


def assert_same_training(net, module, x, optimizer, theirs, steps):
    """Gradients, then the losses, weights and running statistics of some steps."""
    model, given = reference.Model(net), torch.tensor(x)
    y = np.random.default_rng(1).normal(size=module.eval()(given).shape)
    found = [subject.gradients(x, y, ct.mse)[1] for subject in (net, model)]
    for step in range(steps):
        theirs.zero_grad()
        loss = F.mse_loss(module.train()(given), torch.tensor(y))
        loss.backward()
        for gradients in found if step == 0 else ():
            for actual, tensor in zip(gradients.values(), module.parameters(), strict=True):
                assert_close(actual, tensor.grad)
        if optimizer.clip_norm:
            nn.utils.clip_grad_norm_(module.parameters(), optimizer.clip_norm)
        theirs.step()
        assert_close(net.step(x, y, ct.mse, optimizer), loss)
        assert_close(model.step(x, y, ct.mse, optimizer), loss)
    for (key, parameter), tensor in zip(net.state().items(), state_of(module), strict=True):
        assert_close(parameter.array, tensor)
        assert_close(model.arrays()[key], tensor)
    assert_close(net(x), module.eval()(given))


def dense(inputs, outputs):
    return ct.Dense(inputs, outputs), nn.Linear(inputs, outputs)


def tanh():
    return ct.tanh, nn.Tanh()


@pytest.mark.parametrize("seed", range(4))
def test_dense_networks(seed):
    chance = Chance(seed)
    widths = [chance.between(1, 90) for _ in range(4)]
    pairs = [pair for sizes in itertools.pairwise(widths) for pair in (dense(*sizes), tanh())]
    x = chance.random.normal(size=([1, 7, 33, 300][seed], widths[0]))
    assert_same_pullback(*twins(*pairs), x)


def padded(x, pads, value=0.0):
    return F.pad(x, [size for pair in pads[::-1] for size in pair], value=value)


def geometry(seed):
    """A source of chance, a batch, and a function that draws one number for each axis."""
    chance, axes = Chance(seed), 1 + (seed % 3 > 0)

    def per_axis(low, high):
        return tuple(chance.between(low, high) for _ in range(axes))

    x = chance.random.normal(size=(chance.one_of(1, 5, 20), 6, *per_axis(7, 13)))
    return chance, x, per_axis


@pytest.mark.parametrize("seed", range(12))
def test_convolutions(seed, checked):
    chance, x, per_axis = geometry(seed)
    kernel, pads = per_axis(1, 4), tuple(zip(per_axis(0, 3), per_axis(0, 3)))
    options = {"stride": per_axis(1, 3), "dilation": per_axis(1, 2)}
    options["groups"] = chance.one_of(1, 1, 2, 3, 6)
    outputs, kind = options["groups"] * chance.between(1, 5), (nn.Conv1d, nn.Conv2d)[x.ndim - 3]
    module = Function(lambda x, conv: conv(padded(x, pads)), kind(6, outputs, kernel, **options))
    assert_same_pullback(*twins((ct.Conv(kernel, 6, outputs, padding=pads, **options), module)), x)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_keeping_the_size_with_an_even_kernel():
    options = {"padding": "same", "dilation": (1, 3)}
    pair = ct.Conv((4, 2), 2, 3, **options), nn.Conv2d(2, 3, (4, 2), **options)
    assert_same_pullback(*twins(pair), np.random.default_rng(0).normal(size=(3, 2, 6, 7)))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", [ct.MaxPool, ct.MeanPool])
def test_pooling(kind, seed, checked):
    chance, x, per_axis = geometry(seed)
    kernel, stride, padding = per_axis(2, 4), per_axis(1, 4), per_axis(0, 1)
    if kind is ct.MaxPool:
        module = (nn.MaxPool1d, nn.MaxPool2d)[x.ndim - 3](kernel, stride, padding)
    else:
        mean = (nn.AvgPool1d, nn.AvgPool2d)[x.ndim - 3]
        module = mean(kernel, stride, padding, count_include_pad=False)
    with_ties = x.round() if chance.happens(0.5) else x
    assert_same_pullback(*twins((kind(kernel, stride=stride, padding=padding), module)), with_ties)


def batch_norm_of_features():
    return [dense(6, 9), (ct.BatchNorm(9, momentum=0.3), nn.BatchNorm1d(9, momentum=0.3))], (6,)


def batch_norm_of_channels():
    conv = ct.Conv((2, 2), 2, 3), nn.Conv2d(2, 3, 2)
    mean = ct.GlobalMeanPool(), Function(lambda x: x.mean((2, 3)))
    return [conv, (ct.BatchNorm(3), nn.BatchNorm2d(3)), tanh(), mean], (2, 5, 4)


def layer_norms():
    pairs = [(ct.LayerNorm(shape), nn.LayerNorm(shape)) for shape in (5, (4, 5))]
    return [*pairs, (ct.Flatten(), nn.Flatten()), (ct.prelu(), nn.PReLU())], (3, 4, 5)


def residuals():
    plain = Function(lambda x, inner: inner(x).tanh() + x, nn.Linear(6, 6))
    short = Function(lambda x, inner, other: inner(x) + other(x), nn.Linear(6, 3), nn.Linear(6, 3))
    return [
        (ct.Residual(ct.Dense(6, 6, ct.tanh)), plain),
        (ct.Residual(ct.Dense(6, 3), shortcut=ct.Dense(6, 3)), short),
        (ct.softmax, nn.Softmax(1)),
    ], (6,)


def branches():
    mean, std = np.arange(6.0), np.arange(1.0, 7)
    joined = Function(lambda x, inner: torch.cat([inner(x), x[:, [5, 0, 5]]], 1), nn.Linear(6, 3))
    return [
        (
            ct.Standardize(mean, std),
            Function(lambda x: (x - torch.tensor(mean)) / torch.tensor(std)),
        ),
        (ct.Concat(ct.Dense(6, 3), ct.Columns([5, 0, -1])), joined),
        (ct.Reshape(2, 3), nn.Unflatten(1, (2, 3))),
    ], (6,)


@pytest.mark.parametrize(
    "make", [batch_norm_of_features, batch_norm_of_channels, layer_norms, residuals, branches]
)
def test_values_gradients_and_running_statistics(make):
    pairs, shape = make()
    (net, module), x = twins(*pairs), np.random.default_rng(0).normal(1, 2, (21, *shape))
    assert_same_pullback(net, module, x)
    assert_same_training(
        net, module, x, ct.Descent(0.1), torch.optim.SGD(module.parameters(), 0.1), 3
    )


def test_embeddings_with_repeated_and_absent_indices():
    net, module = twins((ct.Embedding(30, 5), nn.Embedding(30, 5)), tanh())
    x = np.random.default_rng(0).integers(0, 20, (21, 3))
    assert_same_training(net, module, x, ct.Descent(1), torch.optim.SGD(module.parameters(), 1), 3)


THEIR_OPTIMIZERS = {
    "Descent": ("SGD", {}),
    "Momentum": ("SGD", {"momentum": 0.9}),
    "AdaGrad": ("Adagrad", {"eps": 1e-8}),
    "RMSProp": ("RMSprop", {}),
    "Adam": ("Adam", {"betas": (0.9, 0.99)}),
    "AdamW": ("AdamW", {}),
}


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in OPTIMIZERS), ("Momentum", {"nesterov": True})]
)
def test_fifty_steps(name, options):
    net, module = twins(dense(4, 3), tanh())
    kind, fixed = THEIR_OPTIMIZERS[name]
    options = {"lr": 0.01, "weight_decay": 0.1, **options}
    theirs = getattr(torch.optim, kind)(module.parameters(), **fixed, **options)
    x = np.random.default_rng(0).normal(size=(8, 4))
    assert_same_training(net, module, x, OPTIMIZERS[name](clip_norm=0.5, **options), theirs, 50)


THEIR_ACTIVATORS = {
    "identity": torch.clone,
    "hardsigmoid": lambda x, offset=3: F.hardsigmoid(x + offset - 3),
    "leakyrelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "gelu": lambda x, approximate=None: (
        F.gelu(x, approximate=approximate) if approximate else F.silu(1.702 * x) / 1.702
    ),
    "celu": lambda x, alpha=1: alpha * F.celu(x / alpha),
    "swish": lambda x, beta=1: F.silu(beta * x) / beta,
    "logcosh": lambda x: x.cosh().log(),
    "one_minus_tanh": lambda x: 1 - x.tanh(),
    "trelu": lambda x, theta=1: F.threshold(x, theta, 0),
    "lisht": lambda x: x * x.tanh(),
    "gaussian": lambda x: (-(x**2)).exp(),
    "gcu": lambda x: x * x.cos(),
    "squ": lambda x: x**2 + x,
    "ncu": lambda x: x - x**3,
    "ssu": lambda x: math.pi * torch.sinc(x / math.pi - 1),
    "dsu": lambda x: math.pi / 2 * (torch.sinc(x / math.pi - 1) - torch.sinc(x / math.pi + 1)),
    "exp": torch.exp,
}
"""Those that `torch.nn.functional` does not have under the same name."""

THEIR_LOSSES = {
    "mse": F.mse_loss,
    "mae": F.l1_loss,
    "huber": F.huber_loss,
    "logcosh_loss": lambda x, y: (x - y).cosh().log().mean(),
    "quantile": lambda x, y, q=0.5: torch.maximum(q * (y - x), (q - 1) * (y - x)).mean(),
    "hinge": lambda x, y: F.margin_ranking_loss(x, 0 * x, 2 * y - 1, margin=1),
    "smooth_hinge": lambda x, y: F.huber_loss(F.relu(1 - (2 * y - 1) * x), 0 * y),
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
    "poisson": lambda x, y: F.poisson_nll_loss(x, y, log_input=False, eps=0),
    "cross_entropy": F.cross_entropy,
}


def all_settings(function):
    names = [name for name in function.traced.defaults if name in SETTINGS]
    return [{}, *({name: value} for name in names for value in SETTINGS[name])]


def assert_same_function(ours, theirs, x, tolerance=1e-10):
    value, tensor = tape.Value(x), torch.tensor(x, requires_grad=True)
    actual, expected = ours(value), theirs(tensor)
    expected.sum().backward()
    np.testing.assert_allclose(actual.data, expected.detach(), tolerance, 1e-13)
    np.testing.assert_allclose(tape.gradients(actual, 1, [value])[0], tensor.grad, tolerance, 1e-13)


@pytest.mark.parametrize("name", functions.ACTIVATORS)
def test_the_reference_activators(name):
    theirs = THEIR_ACTIVATORS.get(name) or getattr(F, name)
    for settings in all_settings(ct.activators[name]):
        assert_same_function(
            lambda x, settings=settings: functions.ACTIVATORS[name](x, **settings),
            lambda x, settings=settings: theirs(x, **settings),
            np.linspace(-7.03, 7.01, 60),
            # PyTorch's slope for this one is 1/6 rounded to float32.
            1e-7 if name == "hardsigmoid" else 1e-10,
        )


@pytest.mark.parametrize("name", functions.LOSSES)
def test_the_reference_losses(name):
    random = np.random.default_rng(0)
    x = random.uniform(0.1 if name == "poisson" else -3, 3, (9, 4, 2))
    forms = [random.integers(0, 2, x.shape).astype(float)]
    forms += [random.integers(0, 4, (9, 2))] * (name == "cross_entropy")
    for settings, y in itertools.product(all_settings(ct.losses[name]), forms):
        if name == "cross_entropy" and y.shape == x.shape:
            y = (y + 0.5) / (y + 0.5).sum(1, keepdims=True)
        assert_same_function(
            lambda x, y=y, s=settings: functions.LOSSES[name](x, y, **s).mean(0, 1, 2).reshape(),
            lambda x, y=y, s=settings: THEIR_LOSSES[name](x, torch.tensor(y), **s),
            x,
        )
