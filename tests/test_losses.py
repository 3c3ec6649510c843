"""Losses alone and at the end of a network, against their formulas and against PyTorch."""

import copy
import math
import pickle

import numpy as np
import pytest
from scipy import special

import canter as ct

RANDOM = np.random.default_rng(0)
OUTPUTS, REALS = RANDOM.normal(0, 2, (2, 9, 4))
SIGNS, LABELS = np.sign(REALS), RANDOM.integers(0, 4, 9)
SHARES, COUNTS = special.softmax(REALS, axis=1), RANDOM.poisson(2, (9, 4))


def smooth_hinge(output, target):
    margin = output * target
    return np.select([margin <= 0, margin < 1], [0.5 - margin, (1 - margin) ** 2 / 2])


# Settings, outputs, targets, and the formula.
CASES = {
    "mse": ({}, OUTPUTS, REALS, lambda o, t: (o - t) ** 2),
    "mae": ({}, OUTPUTS, REALS, lambda o, t: abs(o - t)),
    "huber": ({"delta": 1.5}, OUTPUTS, REALS, lambda o, t: special.huber(1.5, o - t)),
    "logcosh_loss": ({}, OUTPUTS, REALS, lambda o, t: np.log(np.cosh(o - t))),
    "quantile": ({"q": 0.9}, OUTPUTS, REALS, lambda o, t: np.maximum(0.9 * (t - o), 0.1 * (o - t))),
    "hinge": ({}, OUTPUTS, SIGNS, lambda o, t: np.maximum(1 - o * t, 0)),
    "smooth_hinge": ({}, OUTPUTS, SIGNS, smooth_hinge),
    "binary_cross_entropy": ({}, OUTPUTS, SHARES, lambda o, t: np.logaddexp(o, 0) - o * t),
    "poisson": ({}, np.exp(OUTPUTS), COUNTS, lambda o, t: o - t * np.log(o)),
    "cross_entropy": (
        {"label_smoothing": 0.2},
        OUTPUTS,
        SHARES,
        lambda o, t: -((0.8 * t + 0.05) * special.log_softmax(o, axis=1)).sum(1),
    ),
}


def loss_and_gradient(outputs, targets, loss, *ending, dtype=np.float64):
    """Through a network whose weights are the outputs, one column for each row."""
    outputs = np.array(outputs, float)
    net = ct.Network(ct.Dense(*outputs.shape, set_w=outputs.T), *ending, dtype=dtype)
    value, gradients = net.gradients(np.eye(len(outputs)), targets, loss=loss)
    return value, gradients["0.weight"].T


@pytest.mark.parametrize("name", ct.losses)
def test_alone_with_each_reduction(name):
    settings, outputs, targets, formula = CASES[name]
    loss, wanted = ct.losses[name](**settings), formula(outputs, targets)
    assert loss.name == name
    assert getattr(ct, name) is ct.losses[name]
    np.testing.assert_allclose(loss(outputs, targets, reduction="none"), wanted, rtol=1e-11)
    assert loss(outputs, targets, "sum") == pytest.approx(wanted.sum(), rel=1e-12)
    assert loss(outputs=outputs, targets=targets) == pytest.approx(wanted.mean(), rel=1e-12)
    narrow = ct.losses[name](outputs.astype(np.float32), targets, **settings)
    assert narrow.dtype == np.float32
    assert narrow == pytest.approx(wanted.mean(), rel=1e-5)
    for twin in (pickle.loads(pickle.dumps(loss)), copy.deepcopy(loss)):
        assert twin(outputs, targets) == loss(outputs, targets)


@pytest.mark.parametrize("name", ct.losses)
def test_gradient_in_a_network(name):
    settings, outputs, targets, formula = CASES[name]
    loss, ending = ct.losses[name](**settings), ct.softplus if name == "poisson" else ct.identity
    value, gradient = loss_and_gradient(outputs, targets, loss, ending)
    nudges = 1e-6 * np.eye(outputs.size).reshape(-1, *outputs.shape)
    up, down = (
        np.array([formula(ending(outputs + sign * nudge), targets).mean() for nudge in nudges])
        for sign in (1, -1)
    )
    assert value == pytest.approx(formula(ending(outputs), targets).mean(), rel=1e-12)
    np.testing.assert_allclose(gradient.ravel(), (up - down) / 2e-6, atol=1e-8)


@pytest.mark.parametrize("name", ct.losses)
def test_a_nan_output_is_not_hidden(name):
    settings, outputs, targets, _ = CASES[name]
    outputs = outputs.copy()
    outputs[3, 1] = np.nan
    found = ct.losses[name](outputs, targets, reduction="none", **settings)
    assert np.isnan(found).reshape(9, -1).sum(1).tolist() == [0, 0, 0, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("loss", "ending", "targets", "theirs", "options"),
    [
        ("mse", [], REALS, "mse_loss", {}),
        ("mae", [], REALS, "l1_loss", {}),
        ("huber", [], REALS, "huber_loss", {}),
        ("binary_cross_entropy", [], SHARES, "binary_cross_entropy_with_logits", {}),
        ("binary_cross_entropy", [ct.sigmoid], SHARES, "binary_cross_entropy_with_logits", {}),
        ("poisson", [ct.exp], COUNTS * 1.0, "poisson_nll_loss", {}),
        ("cross_entropy", [], LABELS, "cross_entropy", {}),
        ("cross_entropy", [ct.softmax], SHARES / 2, "cross_entropy", {}),
        ("cross_entropy", [], LABELS, "cross_entropy", {"label_smoothing": 0.1}),
    ],
)
def test_agrees_with_pytorch(loss, ending, targets, theirs, options):
    torch = pytest.importorskip("torch")
    outputs = torch.tensor(OUTPUTS, requires_grad=True)
    wanted = getattr(torch.nn.functional, theirs)(outputs, torch.tensor(targets), **options)
    wanted.backward()
    value, gradient = loss_and_gradient(OUTPUTS, targets, ct.losses[loss](**options), *ending)
    assert value == pytest.approx(wanted.item(), rel=1e-12)
    np.testing.assert_allclose(gradient, outputs.grad, rtol=1e-10, atol=1e-16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize(
    ("loss", "link", "logits", "target", "value", "gradient"),
    [
        (ct.cross_entropy, ct.softmax, [-600, 0, 600], 0, 1200, [-1, math.exp(-600), 1]),
        (ct.binary_cross_entropy, ct.sigmoid, [40], 0, 40, [1]),
        (ct.binary_cross_entropy, ct.sigmoid, [-800], 1, 800, [-1]),
        (ct.binary_cross_entropy, ct.sigmoid, [40], 1, math.exp(-40), [-math.exp(-40)]),
    ],
)
def test_a_link_is_never_saturated(loss, link, logits, target, value, gradient, linked, dtype):
    found = loss_and_gradient([logits], [target], loss, *[link] * linked, dtype=dtype)
    np.testing.assert_allclose(
        [found[0], *found[1][0]], np.array([value, *gradient], dtype), rtol=1e-6
    )
    assert loss(np.array([logits], dtype), [target]) == pytest.approx(value, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [ct.Dense(1, 1, "sigmoid", set_w=[[40]])],
        lambda: [ct.Network(ct.Dense(1, 1, ct.σ, set_w=[[40]])), ct.Flatten(), ct.identity],
        lambda: [ct.Dense(1, 1, special.expit, set_w=[[40]])],
    ],
)
def test_the_link_is_found_wherever_it_stands(layers):
    net = ct.Network(*layers())
    for loss in (ct.binary_cross_entropy, ct.binary_cross_entropy(from_logits=False)):
        assert net.evaluate([[1]], [0], loss=loss)["loss"] == 40


def test_poisson_reads_the_value_before_exp():
    value, gradient = loss_and_gradient([[-200]], [2], ct.poisson, ct.exp, dtype=np.float32)
    assert (value, gradient) == (400, -2)


@pytest.mark.parametrize(
    "ending",
    [[], [ct.relu], [ct.tanh], [ct.prelu()], [ct.BatchNorm(1)], [ct.Flatten()]],
    ids=repr,
)
def test_poisson_needs_a_positive_output_and_says_so(ending):
    with pytest.raises(ValueError, match="poisson needs positive outputs"):
        loss_and_gradient([[1], [-1]], [2, 1], ct.poisson, *ending)


@pytest.mark.parametrize("method", ["fit", "step", "evaluate", "gradients"])
@pytest.mark.parametrize(
    ("loss", "need"),
    [
        (ct.poisson, "positive outputs"),
        (ct.binary_cross_entropy(from_logits=False), "probabilities"),
    ],
)
def test_an_output_that_the_loss_cannot_take_is_named_and_changes_nothing(method, loss, need):
    net = ct.Network(ct.Residual(ct.Dense(1, 1, ct.exp, set_w=[[0]])))
    with pytest.raises(ValueError, match=f"needs {need}, but the output for row 1 is -4"):
        getattr(net, method)([[-0.5], [-5]], [1, 0], loss=loss)
    assert net([[-5]]) == -4 and net.optimizer is None


def test_poisson_takes_any_ending_whose_outputs_are_positive():
    net = ct.Network(ct.Residual(ct.Dense(1, 1, ct.exp, set_w=[[0]])))
    assert net.evaluate([[1]], [3], loss=ct.poisson)["loss"] == pytest.approx(2 - 3 * math.log(2))
    with pytest.raises(ValueError, match="In the validation data, poisson needs positive"):
        net.fit([[1]], [3], loss=ct.poisson, validation=([[-5]], [0]))


def test_a_rate_that_turns_negative_in_training_is_named():
    net = ct.Network(ct.Residual(ct.Dense(1, 1, set_w=[[0]])))
    with pytest.raises(ct.DivergenceError, match="poisson also needs positive outputs"):
        net.fit([[1]], [0], loss=ct.poisson, optimizer=ct.Descent(1))
    assert net([[1]]) == 1


def test_probabilities_alone():
    chances = special.expit(OUTPUTS)
    found = ct.binary_cross_entropy(chances, SHARES, from_logits=False)
    assert found == pytest.approx(ct.binary_cross_entropy(OUTPUTS, SHARES), rel=1e-12)
    found = ct.cross_entropy(SHARES, LABELS, from_logits=False, label_smoothing=0.1)
    assert found == pytest.approx(ct.cross_entropy(REALS, LABELS, 0.1), rel=1e-12)
    sure = ct.binary_cross_entropy([0, 1, 0, 1], [0, 1, 1, 0], from_logits=False, reduction="none")
    assert sure.tolist() == [0, 0, 100, 100]


def test_impossible_classes_and_zero_rates():
    assert ct.cross_entropy([0, -np.inf, 0], 2) == pytest.approx(math.log(2))
    assert ct.poisson([0, 0], [0, 1], reduction="none").tolist() == [0, np.inf]


def test_cross_entropy_for_each_pixel():
    logits, labels = OUTPUTS.reshape(3, 4, 3), LABELS.reshape(3, 3)
    wanted = -np.take_along_axis(special.log_softmax(logits, axis=1), labels[:, None], 1)[:, 0]
    np.testing.assert_allclose(ct.cross_entropy(logits, labels, "none"), wanted, rtol=1e-12)
    assert ct.cross_entropy(logits, labels, "sum") == pytest.approx(wanted.sum(), rel=1e-12)


@pytest.mark.parametrize("loss", [ct.hinge, ct.smooth_hinge])
def test_hinges_take_zero_for_minus_one(loss):
    assert loss(OUTPUTS, SIGNS > 0) == loss(OUTPUTS, SIGNS)


def test_a_column_and_a_vector_mean_the_same():
    column, vector = [[1], [2], [4]], [1, 2, 4]
    assert ct.mse(column, vector) == ct.mse(vector, column) == 0
    assert ct.mse(column, [0, 0, 0], reduction="none").tolist() == [[1], [4], [16]]
    assert ct.mse(vector, [[0], [0], [0]], reduction="none").tolist() == [1, 4, 16]
    assert ct.cross_entropy(OUTPUTS, LABELS[:, None]) == ct.cross_entropy(OUTPUTS, LABELS)
    assert ct.mse(3, 1) == 4
    assert ct.mse(np.uint8([1]), np.uint8([200])) == 199**2


@pytest.mark.parametrize("shape", [(4_000_000,), (2000, 2000), (2, 2_000_000)])
def test_a_float32_mean_of_many_elements_keeps_its_digits(shape):
    found = ct.mae(np.full(shape, 0.1, np.float32), np.zeros(shape, np.float32))
    assert found == pytest.approx(0.1, rel=1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ct.mse(OUTPUTS, REALS[:, 0]), "needs targets of the outputs' shape"),
        (lambda: ct.mse(OUTPUTS, REALS[:1]), "the same rows"),
        (lambda: ct.mse([1, 2], 1), "the same rows"),
        (lambda: ct.mse([], []), "at least one"),
        (lambda: ct.mse(OUTPUTS), "both outputs and targets"),
        (lambda: ct.huber(reduction="sum"), "both outputs and targets"),
        (lambda: ct.mse(OUTPUTS, REALS, reduction="max"), "reduction must be"),
        (lambda: ct.mse([1, 2], [1, np.nan]), "row 1"),
        (lambda: ct.cross_entropy(OUTPUTS[:2, :3], [0, 3]), "row 1"),
        (lambda: ct.cross_entropy(OUTPUTS[:2, :3], [0, -1]), "row 1"),
        (lambda: ct.cross_entropy(OUTPUTS[:2, :3], [0, 1.5]), "row 1"),
        (lambda: ct.cross_entropy([[1], [2]], [0, 0]), "Use binary_cross_entropy"),
        (lambda: ct.cross_entropy(OUTPUTS, LABELS, from_logits=False), "needs probabilities"),
        (lambda: ct.cross_entropy(label_smoothing=2), "label_smoothing"),
        (lambda: ct.binary_cross_entropy([0, 0], [0, 2]), "row 1"),
        (lambda: ct.binary_cross_entropy(from_logits="no"), "True or False"),
        (lambda: ct.hinge([0, 0], [1, 2]), "row 1"),
        (lambda: ct.poisson([1, -1], [1, 1]), "needs positive outputs"),
        (lambda: ct.poisson([1, 1], [1, -1]), "row 1"),
        (lambda: ct.huber(delta=0), "delta"),
        (lambda: ct.quantile(1.5), "q must be"),
        (lambda: loss_and_gradient([[1]], [1], "l2"), "no loss 'l2'. These exist: mse"),
        (lambda: ct.loss(lambda o, t: np.mean((o - t) ** 2)), "one number at a time"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_a_loss_of_ones_own(tmp_path):
    @ct.loss
    def cauchy(guess, truth, scale=1.0):
        return np.log1p(((guess - truth) / scale) ** 2) + ct.mae(guess, truth)

    error = OUTPUTS - REALS
    value, gradient = loss_and_gradient(OUTPUTS, REALS, cauchy(scale=2))
    assert value == pytest.approx(np.mean(np.log1p(error**2 / 4) + abs(error)), rel=1e-12)
    np.testing.assert_allclose(gradient * error.size, 2 * error / (4 + error**2) + np.sign(error))
    assert pickle.loads(pickle.dumps(cauchy(2)))(OUTPUTS, REALS) == pytest.approx(value, rel=1e-12)
    net = ct.Network(ct.Dense(4, 4))
    net.step(OUTPUTS, REALS, loss=cauchy(scale=2), optimizer=ct.Descent())
    net.save(tmp_path / "model")
    assert ct.load(tmp_path / "model").step(OUTPUTS, REALS) == net.step(OUTPUTS, REALS)


def test_poisson_regression_of_doctors_visits():
    """The RAND Health Insurance Experiment, as in Cameron and Trivedi (2005)."""
    from sklearn.metrics import mean_poisson_deviance as deviance
    from sklearn.model_selection import KFold
    from statsmodels.datasets import randhie

    table = randhie.load_pandas().data
    y, x = table.pop("mdvis").to_numpy(float), table.to_numpy(float)

    def score(train, test, epochs, lr=0.001, set_w="Xavier"):
        last = ct.Dense(100, 1, ct.exp, set_w=set_w)
        net = ct.Network(ct.Standardize(), ct.Dense(9, 100, ct.relu), last, seed=0)
        options = {"loss": ct.poisson, "optimizer": ct.Adam(lr), "batch_size": 200}
        net.fit(x[train], y[train], epochs=epochs, progress=False, **options)
        return deviance(y[test], net(x[test])[:, 0])

    folds = list(KFold(5, shuffle=True, random_state=0).split(x))
    constant = 4.578
    bias_alone = np.mean([score(*fold, 1, lr=0, set_w=np.zeros) for fold in folds])
    assert bias_alone == pytest.approx(constant, abs=0.001)
    assert np.mean([score(*fold, 1) for fold in folds]) < constant
    assert np.mean([score(*fold, 100) for fold in folds]) <= 4.10
