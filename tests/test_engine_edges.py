"""Users' layers that compose the array operations in ways that no built-in layer does."""

import copy

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from trainees import large_head

import canter as ct
from canter import Window, inspection, ops
from canter.codegen import target
from canter.kernels import tiles, tiling
from canter.lowering import winograd_pools
from canter.runtime import compiler, plans

SCATTERED = np.random.default_rng(0).integers(0, 60, 50)
FIXED = np.arange(12.0).reshape(3, 4) / 7
DILATED = Window([3], np.ones(1, int), [2], [[2, 1]])
PAIRS = Window((2,), (2,), (1,), ((0, 0),))


class Composed(ct.Layer):
    """`function(x, w)`, for one weight of the given shape."""

    function: object
    shape: tuple

    def build(self):
        self.w = ct.Parameter(self.shape, np.random.default_rng(1).normal(size=self.shape))

    def forward(self, x):
        return self.function(x, self.w * 1)


def dilated_mean(x):
    padded = np.pad(x, ((0, 0), (0, 0), (2, 1)), constant_values=np.nan)
    return np.nanmean(sliding_window_view(padded, 5, -1)[..., ::2], -1)


def each_row(x, values):
    return np.broadcast_to(values, (len(x), *np.shape(values)))


def spread(x):
    mean = ops.batch_sum(x) / ops.row_count()
    return ops.batch_sum((x - mean) ** 2) / ops.row_count()


# The shapes of a sample and of the weight; the layer; and the same for a whole batch, in NumPy.
CASES = {
    "unused weight": ((3,), (2,), lambda x, w: x, lambda x, w: x),
    "sum of sums": ((3,), (3,), lambda x, w: spread(x * w) + x, lambda x, w: (x * w).var(0) + x),
    "transposed and tied weight": (
        (4,),
        (5, 4),
        lambda x, w: ops.product(np.tanh(ops.product(x, w)), w.transpose()),
        lambda x, w: np.tanh(x @ w.T) @ w,
    ),
    "sliced and constant weight": (
        (4,),
        (5, 4),
        lambda x, w: ops.product(x, ops.take(w, [4, 2, 0])) * ops.product(x, FIXED),
        lambda x, w: (x @ w[::-2].T) * (x @ FIXED.T),
    ),
    "repeated rows of a weight": (
        (4,),
        (2, 4),
        lambda x, w: ops.product(x, ops.take(np.sin(w), [1, 1, 1])),
        lambda x, w: x @ np.sin(w)[[1, 1, 1]].T,
    ),
    "pooled weight": (
        (2, 3),
        (2, 7),
        lambda x, w: x * ops.pool(w, PAIRS, "max") + ops.pool(w, PAIRS, "mean"),
        lambda x, w: x * w[:, :6].reshape(2, 3, 2).max(-1) + w[:, :6].reshape(2, 3, 2).mean(-1),
    ),
    "dilated mean": (
        (2, 7),
        (7,),
        lambda x, w: ops.pool(x * w, DILATED, "mean"),
        lambda x, w: dilated_mean(x * w),
    ),
    "maximum of a formula": (
        (19,),
        (19,),
        lambda x, w: (np.exp(x * w) * w + x * w).max(),
        lambda x, w: (np.exp(x * w) * w + x * w).max(1),
    ),
    "odd axes of rank 4": (
        (2, 3, 1, 5),
        (3, 1, 1),
        lambda x, w: (x * w).transpose((3, 1, 0, 2)).max((0, 2)).reshape((3,)) + x.sum((0, 2, 3)),
        lambda x, w: (x * w).max((1, 3, 4)) + x.sum((1, 3, 4)),
    ),
    "through rank 0": (
        (3,),
        (),
        lambda x, w: np.tanh(x.sum() * w) * ops.positions(np.int64(4)),
        lambda x, w: np.tanh(x.sum(1, keepdims=True) * w) * np.arange(4),
    ),
    "sums of constants": (
        (40,),
        (1,),
        lambda x, w: w * ((x * 0 + 2).sum() + (x * 0).max() + (x > 0).sum()),
        lambda x, w: w * (80 + (x > 0).sum(1, keepdims=True)),
    ),
    "joined with weights and constants": (
        (2, 4),
        (1, 4),
        lambda x, w: ops.concat([w, x * w, FIXED]),
        lambda x, w: np.hstack([each_row(x, w), x * w, each_row(x, FIXED)]),
    ),
    "scattered places": (
        (60, 3),
        (60, 1),
        lambda x, w: ops.take(x * w, SCATTERED) * ops.take(w, SCATTERED[::-1]),
        lambda x, w: (x * w)[:, SCATTERED] * w[SCATTERED[::-1]],
    ),
    "rescaled by other types": (
        (3,),
        (3,),
        lambda x, w: ops.rescale(x, np.arange(3), np.float32(2)) * w,
        lambda x, w: (x - np.arange(3)) * 2 * w,
    ),
}


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("rows", [1, 3, 3000])
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_are_numpys(case, rows, use_threads):
    use_threads(3)
    sample, shape, function, reference = CASES[case]
    random = np.random.default_rng(2)
    net = ct.Network(Composed(function, shape), dtype=np.float64)
    x, w = random.normal(size=(rows, *sample)), np.array(net[0].w)
    expected = reference(x, w)
    assert_allclose(net(x), expected, rtol=1e-11, atol=1e-12)
    y, direction = random.normal(size=expected.shape), random.normal(size=shape) * 1e-7
    ahead, behind = (np.mean((reference(x, w + d) - y) ** 2) for d in (direction, -direction))
    gradient = net.gradients(x, y, ct.mse)[1]["0.w"]
    assert np.sum(gradient * direction) == pytest.approx((ahead - behind) / 2, 1e-4, 1e-14)


def test_a_maximum_always_finds_its_winner():
    net = ct.Network(Composed(lambda x, w: (np.exp(x) * w + x).max(), (40,)))
    x, w = np.random.default_rng(0).normal(size=(64, 40)), net[0].w
    values = np.exp(x) * w + x
    expected = (values == values.max(1, keepdims=True)) * (np.exp(x) * w + 1)
    assert_allclose(net.vjp(x, np.ones(64))[0], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: w * w, "computed from its input"),
        (lambda x, w: ops.pool(x, PAIRS, "average"), "kind of pooling"),
        (lambda x, w: ops.pool(x, Window((2,)), "max"), "for each axis"),
        (lambda x, w: ops.pool(x, Window((2,), (0,), (1,), ((0, 0),)), "max"), "at least 1"),
        (lambda x, w: ops.convolve(x, w, Window((2,), (1,), (1,), ((-1, 0),))), "at least 0"),
    ],
)
def test_what_has_no_meaning_is_refused(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ct.Network(Composed(function, (1, 1, 2)))(np.ones((2, 1, 6)))


def test_a_convolution_may_have_three_axes():
    window = Window((3, 3, 3), (1, 1, 1), (1, 1, 1), ((0, 0),) * 3)
    net = ct.Network(Composed(lambda x, w: ops.convolve(x, w, window), (16, 16, 3, 3, 3)))
    x = np.random.default_rng(0).normal(size=(16, 16, 10, 10, 10)).astype(np.float32)
    windows = sliding_window_view(x, window.kernel, (2, 3, 4))
    expected = np.einsum("ncxyzijk,ocijk->noxyz", windows, net[0].w, optimize=True)
    assert_allclose(net(x), expected, atol=1e-3)


def test_scattered_columns_take_few_kernels():
    places = np.random.default_rng(0).permutation(400)[:300].tolist()
    net = ct.Network(ct.Dense(2, 400), ct.Columns(places))
    x, before = np.float32([[1, 0]] * 20), compiler.compilations
    assert_allclose(net(x), net[0](x)[:, places], rtol=1e-6)
    net.gradients(x, np.zeros((20, 300)), ct.mse)
    assert compiler.compilations - before < 40


def test_each_output_of_a_sparse_image_is_accurate_beside_its_own_terms():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(16, 32, 16, 16)) * (rng.random((16, 32, 16, 16)) < 0.01)).astype("f4")
    weight = rng.normal(size=(32, 32, 3, 3)).astype("f4")
    windows = sliding_window_view(x.astype(float), (3, 3), (2, 3))
    exact = np.einsum("bcyxij,ocij->boyx", windows, weight, optimize=True)
    terms = np.einsum("bcyxij,ocij->boyx", abs(windows), abs(weight), optimize=True)
    outputs = ct.Conv((3, 3), 32, 32, set_w=weight)(x)
    assert (abs(outputs - exact) <= 1e-6 * terms).all()


@pytest.mark.parametrize(
    ("kernel", "channels", "sizes"),
    [
        ((3, 3), 48, (16, 16)),
        ((3, 3), 40, (15, 22)),
        ((5,), 48, (256,)),
        ((3,), 48, (255,)),
        ((5, 5), 12, (9, 12)),
        ((4, 3), 20, (54, 40)),
    ],
)
def test_a_step_by_winograds_method_is_the_step_of_the_direct_gradients(
    kernel, channels, sizes, checked
):
    x, y = np.random.default_rng(1).normal(size=(2, 32, channels, *sizes)).astype("f4")
    layers = (ct.Conv(kernel, channels, channels, padding=ct.KeepSize) for _ in range(2))
    net = ct.Network(*layers, seed=0)
    assert "mix gradient" in inspection.profile(net, x, y, ct.mse, seconds=0)
    assert_steps_along_its_gradients(net, x, y)


def assert_steps_along_its_gradients(net, x, y):
    gradients, before = net.gradients(x, y, ct.mse)[1], copy.deepcopy(net.parameters())
    net.step(x, y, ct.mse, ct.Descent(100))
    for key, gradient in gradients.items():
        change = (before[key] - net.parameters()[key]) / 100
        np.testing.assert_allclose(change, gradient, atol=1e-5 * abs(gradient).max(), rtol=0)


@pytest.mark.parametrize(
    ("kernel", "channels", "sizes", "padding"),
    [
        ((5, 5), 12, (12, 12), 0),
        ((5, 5), 16, (9, 11), ((0, 1), (1, 0))),
        ((3, 3), 96, (6, 6), 0),
        ((5,), 160, (8,), 0),
    ],
)
def test_winograds_adjoint_gives_the_direct_gradients(
    kernel, channels, sizes, padding, instruction_set, use_threads
):
    use_threads(3)
    x = np.random.default_rng(1).normal(size=(45, channels, *sizes)).astype("f4")
    first = ct.Conv((1,) * len(kernel), channels, channels, ct.tanh)
    net = ct.Network(first, ct.Conv(kernel, channels, channels, padding=padding), seed=0)
    y = np.zeros_like(net(x))
    assert "hand back" in inspection.profile(net, x, y, ct.mse, seconds=0)
    assert_steps_along_its_gradients(net, x, y)


@pytest.mark.parametrize(
    ("kernel", "sizes", "padding", "pool"),
    [
        ((3, 3), (16, 16), ct.KeepSize, (2, 2)),
        ((3, 3), (18, 26), 0, (2, 4)),
        ((3, 3), (24, 16), ct.KeepSize, (1, 2)),
        ((5,), (256,), ct.KeepSize, (4,)),
        ((5,), (130,), 1, (2,)),
    ],
)
def test_pooling_inside_winograds_transforms_changes_nothing(
    kernel, sizes, padding, pool, checked, monkeypatch
):
    random = np.random.default_rng(2)
    x, y = random.normal(size=(29, 48, *sizes)).astype("f4"), random.integers(3, size=29)
    x[:, :, :8] = 0  # for ties

    def trained():
        layers = [ct.Conv((1,) * len(kernel), 48, 48)]
        layers += ct.Conv(kernel, 48, 48, ct.relu, padding=padding), ct.MaxPool(pool)
        layers += ct.GlobalMeanPool(), ct.Dense(48, 3)
        net = ct.Network(*layers, seed=0)
        kernels = inspection.profile(net, x, y, ct.cross_entropy, seconds=0)
        net.step(x, y, ct.cross_entropy, ct.Descent(10))
        return "PoolGradient" in kernels, net.parameters()

    apart, fused = trained()
    assert not apart
    monkeypatch.setattr(winograd_pools, "_fits", lambda pool, tile: False)
    monkeypatch.setattr(plans, "_plans", {})
    apart, expected = trained()
    assert apart
    for key, values in expected.items():
        np.testing.assert_allclose(fused[key], values, atol=1e-6)


@pytest.mark.parametrize(("dtype", "vectors"), [("f4", 7), ("f8", 13)])
def test_a_last_vector_with_a_tile_of_its_own_changes_nothing(dtype, vectors, monkeypatch, threads):
    rows = vectors * target.current().lanes(np.dtype(dtype)) - 3
    x, y = np.random.default_rng(0).normal(size=(rows, 64)), np.arange(rows) % 10

    def trained(parts):
        monkeypatch.setattr(plans, "_plans", {})
        monkeypatch.setattr(compiler, "_cache", type(compiler._cache)())
        monkeypatch.setattr(tiles, "parts", parts)
        layers = (
            ct.Dense(64, rows, ct.relu),
            ct.Dropout(0.2),
            ct.Dense(rows, 120),
            ct.BatchNorm(120),
        )
        net = ct.Network(*layers, seed=0, dtype=dtype)
        net.step(x, y, ct.cross_entropy, ct.Momentum(0.1))
        return net.parameters()

    def always(nest, target):
        lane = tiling.plan(nest, target).lane
        if not nest.reduced or lane not in nest.axes or lane.size != rows:
            return (nest,)
        split.append(cut := rows // 8 * 8)
        return nest.part(lane, 0, cut), nest.part(lane, cut, rows)

    split = []
    found, expected = trained(always), trained(lambda nest, _: (nest,))
    assert split
    for key, values in expected.items():
        assert_allclose(found[key], values, atol=10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("rows", [49, 64])
def test_a_gradient_for_the_whole_batch_is_the_sum_of_the_rows(rows, instruction_set, use_threads):
    random, net, found = np.random.default_rng(0), large_head(dtype=np.float64), []
    x, y = random.standard_normal((rows, 1, 16, 16)), random.integers(3, size=rows)
    assert " keep " in inspection.profile(net, x, y, ct.cross_entropy, seconds=0)
    for count in (1, 2, 5):
        use_threads(count)
        found.append(net.gradients(x, y, ct.cross_entropy)[1])
        np.testing.assert_equal(found[-1], found[0])
    single = [net.gradients(x[[row]], y[[row]], ct.cross_entropy)[1] for row in range(rows)]
    for key, values in found[0].items():
        assert_allclose(values, np.mean([each[key] for each in single], 0), atol=1e-13)


def test_a_short_last_batch_leaves_the_rows_of_the_one_before_out(checked, threads):
    random, nets = np.random.default_rng(0), [large_head(dtype=np.float64) for _ in "ab"]
    x, y = random.standard_normal((69, 1, 16, 16)), random.integers(3, size=69)
    options = {"loss": ct.cross_entropy, "epochs": 2, "init_bias": False}
    nets[0].fit(x, y, batch_size=64, shuffle=False, optimizer=ct.Descent(), **options)
    nets[1].fit([(x[:64], y[:64]), (x[64:], y[64:])], optimizer=ct.Descent(), **options)
    for key, values in nets[0].parameters().items():
        assert_allclose(values, nets[1].parameters()[key], atol=1e-13)
