"""The built-in layers: their settings, weights, shapes and errors."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import canter as ct

X = np.random.default_rng(0).normal(size=(6, 3))


def signal(*values):
    return np.array([[values]], float)


REPRS = {
    "Dense(10 => 5, relu)": lambda: ct.Dense(10, 5, "relu", set_w="He"),
    "Dense(None => 5, leakyrelu(alpha=0.2))": lambda: ct.Dense(None, 5, ct.leakyrelu(alpha=0.2)),
    "Conv((2, 2), 2 => 2, relu, padding='same')": lambda: ct.Conv(
        (2, 2), 2, 2, ct.relu, padding=ct.KeepSize
    ),
    "MaxPool((2, 2), stride=(1, 2))": lambda: ct.MaxPool([2, 2], stride=[1, 2]),
    "Dropout(0.25)": lambda: ct.Dropout(0.25),
    "Flatten(keep_batch=False)": lambda: ct.Flatten(False),
    "BatchNorm(3, relu, momentum=0.5)": lambda: ct.BatchNorm(3, ct.relu, momentum=0.5),
    "Embedding(7, 2)": lambda: ct.Embedding(7, 2),
    "Residual(tanh, shortcut=LayerNorm(3))": lambda: ct.Residual(ct.tanh, shortcut=ct.LayerNorm(3)),
    "Concat(Columns((0, 1)), Reshape(-1))": lambda: ct.Concat(ct.Columns([0, 1]), ct.Reshape(-1)),
    "Standardize(std=255)": lambda: ct.Standardize([1, 2], 255),
}


@pytest.mark.parametrize("text", REPRS)
def test_reprs(text):
    assert repr(REPRS[text]()) == text


BAD_SETTINGS = {
    "outputs must be at least 1": lambda: ct.Dense(3, 0),
    "inputs must be a whole number": lambda: ct.Dense(2.5, 1),
    "not 'Glorot'": lambda: ct.Dense(None, 1, set_w="Glorot"),
    r"shape \(1, 2\), but the values have shape \(2, 2\)": lambda: ct.Dense(2, 1, set_w=np.eye(2)),
    "kernel must be a tuple of one or two": lambda: ct.Conv(3, 1, 1),
    "stride needs 2 entries": lambda: ct.MaxPool((2, 2), stride=(1, 1, 1)),
    "padding must be at least 0": lambda: ct.Conv((3,), 1, 1, padding=-1),
    "KeepSize": lambda: ct.Conv((3,), 1, 1, padding="full"),
    "groups=2 must divide": lambda: ct.Conv((3,), 3, 4, groups=2),
    "p must be": lambda: ct.Dropout(1.5),
    "std must be above 0": lambda: ct.Standardize(0, [1, 0]),
    "mean must be one finite": lambda: ct.Standardize(np.nan),
    "one may be -1": lambda: ct.Reshape(-1, -1),
    "Columns takes": lambda: ct.Columns(["age"]),
    "area of the kernel": lambda: ct.Conv((3, 3), 1, 1, padding=10**6),
    "stride is": lambda: ct.MeanPool((2,), stride=2**64),
    "weights for each input": lambda: ct.Dense(None, 10**9),
    "more than 268,435,456 values": lambda: ct.Reshape(10**6, 10**6),
}


@pytest.mark.parametrize("cause", BAD_SETTINGS)
def test_bad_settings_are_refused_at_once(cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        BAD_SETTINGS[cause]()


BAD_SHAPES = {
    r"Layer 1, Dense\(5 => 2\): expected samples of shape \(5,\), but got \(4,\)": (
        [ct.Dense(3, 4), ct.Dense(5, 2)],
        (2, 3),
    ),
    r"got shape \(1, 4\). Put Flatten": ([ct.Dense(4, 2)], (2, 1, 4)),
    r"Conv.*\(3, height, width\), but got \(8, 8\).*batch axis": (
        [ct.Conv((3, 3), 3, 1)],
        (3, 8, 8),
    ),
    r"Conv.*got \(8, 8, 3\).*channels-last": ([ct.Conv((3, 3), 3, 1)], (2, 8, 8, 3)),
    r"MaxPool.*batch axis": ([ct.MaxPool((2, 2))], (8, 8)),
    r"Conv.*\(5, 5\), which is larger than.*\(4, 4\)": ([ct.Conv((5, 5), 1, 1)], (1, 1, 4, 4)),
    r"Residual.*\(2,\).*\(3,\).*shortcut": ([ct.Residual(ct.Dense(3, 2))], (2, 3)),
    r"BatchNorm\(4\): expected 4 features": ([ct.BatchNorm(4)], (2, 3)),
    r"LayerNorm\(4\).*ends in \(4,\)": ([ct.LayerNorm(4)], (2, 3)),
    r"Reshape\(2, 2\).*\(3,\)": ([ct.Reshape(2, 2)], (2, 3)),
    r"Columns.*\[3\].*\(3,\)": ([ct.Columns([3])], (2, 3)),
    r"Concat.*cannot join": ([ct.Concat(ct.relu, ct.Reshape(3, 1))], (2, 3)),
    r"Embedding.*straight from the input": ([ct.relu, ct.Embedding(3, 2)], (2, 3)),
    r"Standardize.*call fit first": ([ct.Standardize()], (2, 3)),
    r"Concat.*more than 268,435,456 values": ([ct.Concat(ct.relu, ct.relu)] * 40, (2, 3)),
    r"Dense.*weights. If so many": ([ct.Dense(None, 1 << 24)], (2, 100)),
}


@pytest.mark.parametrize("message", BAD_SHAPES)
def test_shape_errors_name_the_layer_and_the_shapes(message):
    layers, shape = BAD_SHAPES[message]
    with pytest.raises(ct.ShapeError, match=message):
        ct.Network(*layers)(np.zeros(shape))


def test_a_shape_error_says_in_which_order_it_names_the_axes():
    with pytest.raises(ct.ShapeError, match='channels first, not in "BHWC"'):
        ct.Conv((3, 3), 3, 1)(np.zeros((2, 3, 8, 8)), layout="BHWC")


def test_the_examples_of_horseml():
    images = np.random.default_rng(0).random((10, 10, 2, 5))
    assert ct.Conv((2, 2), 2, 2, ct.relu)(images, layout="WHCB").shape == (9, 9, 2, 5)
    same = ct.Conv((2, 2), 2, 2, ct.relu, padding=ct.KeepSize)
    assert same(images, layout="WHCB").shape == (10, 10, 2, 5)
    assert ct.Dense(5, 2, ct.relu)(np.ones(5)).shape == (2,)
    merged = ct.Flatten(keep_batch=False)(images, layout="WHCB")
    assert_array_equal(merged, images.astype(np.float32).ravel("F"))


# Weights


@pytest.mark.parametrize(
    ("name", "variance"), [("Xavier", 2 / (360 + 720)), ("HE", 2 / 360), ("he", 2 / 360)]
)
def test_starting_weights_are_normal_with_fans_that_include_the_kernel(name, variance):
    for layer in (ct.Dense(360, 720, set_w=name), ct.Conv((3, 3), 40, 80, set_w=name)):
        weight = ct.Network(layer, seed=0)[0].weight / variance**0.5
        assert abs(weight.mean()) < 0.03 and abs(weight.var() - 1) < 0.03
        assert abs((weight**4).mean() - 3) < 0.2
        assert not layer.bias.any()


def test_weights_start_from_functions_and_arrays():
    given = np.array([1.0, 2.0])
    layer = ct.Dense(3, 2, set_w=np.ones, set_b=given)
    given[:] = 0
    assert_array_equal(layer([1, 1, 1]), [4, 5])
    assert ct.Dense(3, 2, set_b=None).bias is None


def test_given_weights_keep_their_digits_in_float64():
    layer = ct.Dense(1, 1, set_w=[[0.1]])
    layer.bias = [0.7]
    ct.Network(layer, dtype=np.float64)
    assert (layer.weight.item(), layer.bias.item()) == (0.1, 0.7)


@pytest.mark.parametrize(
    "values",
    [np.array([[1, 3], [2, 4]]).T, [[1, 2], [3, 4]], np.array([[1, 2], [3, 4]], ">f8")],
    ids=["transposed", "list", "big-endian"],
)
def test_assigned_weights_act_as_a_plain_copy(values):
    layer = ct.Dense(2, 2)
    layer([1, 10])
    layer.weight = values
    assert not np.shares_memory(layer.weight, values)
    assert_array_equal(layer([1, 10]), [21, 43])
    layer.weight = layer.weight.T
    layer.bias += 1
    assert_array_equal(layer([1, 10]), [32, 43])


@pytest.mark.parametrize("values", [np.ones((3, 2)), np.ones(6), np.ones(3), 1.0])
def test_weights_of_a_wrong_shape_are_refused(values):
    layer = ct.Dense(3, 2, set_w=np.zeros)
    with pytest.raises(ValueError, match=r"weight of Dense has shape \(2, 3\)"):
        layer.weight = values
    assert not layer.weight.any()


def test_weights_that_a_layer_lacks_cannot_be_assigned():
    with pytest.raises(AttributeError, match="no bias"):
        ct.Dense(1, 1, set_b=None).bias = [1]
    with pytest.raises(AttributeError, match="no weight to assign yet"):
        ct.Dense(None, 1).weight = [[1]]


@pytest.mark.parametrize(
    "make", [*REPRS.values(), ct.Network, ct.prelu, lambda: ct.elu, lambda: ct.softmax]
)
@pytest.mark.parametrize("value", [ct.relu, 0.5, ct.Parameter((1,))], ids=repr)
def test_a_misspelt_attribute_is_refused(make, value):
    for layer in (make(), pickle.loads(pickle.dumps(make()))):
        with pytest.raises(AttributeError, match=r"no activaton to assign, only .*trainable"):
            layer.activaton = value
        assert not hasattr(layer, "activaton")


def test_a_subclass_of_a_built_in_layer_takes_new_attributes():
    class Noted(ct.Dense):
        pass

    layer = Noted(1, 1)
    layer.note = "mine"
    assert layer.note == "mine"


def test_an_initializer_can_be_assigned_only_while_it_has_an_effect():
    layer = ct.Dense(None, 1)
    layer.set_w = np.ones
    assert layer([1, 2]) == 3
    with pytest.raises(ValueError, match="too late for set_w"):
        layer.set_w = "He"


def test_a_write_in_place_that_could_not_take_effect_raises():
    layer = ct.Dense(1, 1)
    replaced = layer.weight
    ct.Network(layer, dtype=np.float64)
    for array in (replaced, ct.Standardize([1.0], 1).mean):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("outputs", 7), ("inputs", None), ("set_b", None), ("kernel", (2,)), ("stride", 0)],
)
def test_a_setting_that_does_not_suit_the_weights_is_refused(name, value):
    layer = ct.Conv((3,), 1, 2)
    with pytest.raises(ValueError, match=name):
        setattr(layer, name, value)
    assert repr(layer) == "Conv((3,), 1 => 2)"
    assert layer(np.ones((1, 1, 4))).shape == (1, 2, 2)


def test_sizes_are_inferred_from_the_first_data():
    def make(channels, features):
        conv, norm = ct.Conv((2,), channels, 2), ct.BatchNorm(channels and 2)
        layers = (conv, norm, ct.Flatten(), ct.LayerNorm(features), ct.Dense(features, 1))
        return ct.Network(*layers, seed=0)

    net, x = make(None, None), X.reshape(2, 3, 3)
    with pytest.raises(AttributeError, match="comes from the first data"):
        _ = net[0].weight
    assert_array_equal(net(x), make(3, 4)(x))
    assert repr(net) == repr(make(3, 4))
    with pytest.raises(ct.ShapeError):
        net(X.reshape(3, 2, 3))


def test_data_that_does_not_suit_leaves_the_size_open():
    layer = ct.Dense(None, 1, set_w=lambda shape: [[1, 10]])
    with pytest.raises(ValueError, match="shape"):
        layer(X)
    assert layer([1, 2]) == 21


def test_a_shared_layer_has_one_key_and_the_sum_of_its_gradients():
    layer = ct.Dense(1, 1, set_w=[[3]], set_b=None)
    net = ct.Network(layer, layer)
    assert net.gradients([1], [0], loss=ct.mse) == (81, {"0.weight": 4 * 27})
    net.step([1], [0], loss=ct.mse, optimizer=ct.Descent(1 / 108))
    assert_allclose(layer.weight, [[2]])


def test_a_layer_can_stand_in_networks_of_both_types():
    layer = ct.Dense(3, 1)
    narrow = ct.Network(layer)
    narrow.step(X, X[:, 0], loss=ct.mse)
    wide = ct.Network(layer, dtype=np.float64)
    for net in (wide, narrow):
        before = layer.weight.copy()
        net.step(X, X[:, 0], loss=ct.mse)
        assert not np.array_equal(layer.weight, before)
        assert_allclose(net(X), X @ layer.weight.T + layer.bias, atol=1e-6)
    assert (narrow(X).dtype, wide(X).dtype) == (np.float32, np.float64)


def test_freezing_reaches_inner_layers_and_running_statistics():
    block = ct.Residual(ct.Dense(3, 3), ct.BatchNorm(3))
    net = ct.Network(block, ct.Dense(3, 3))
    block.trainable = False
    before, loss = block(X), net.evaluate(X, X, loss=ct.mse)["loss"]
    assert net.step(X, X, loss=ct.mse, optimizer=ct.AdamW()) == pytest.approx(loss)
    assert_array_equal(block(X), before)


# Windows


def test_same_size_padding_has_its_odd_zero_at_the_end():
    even = ct.Conv((2,), 1, 1, padding=ct.KeepSize, set_w=signal(1, 10))
    assert_array_equal(even(signal(1, 2, 3, 4)), signal(21, 32, 43, 4))
    strided = ct.Conv((3,), 1, 1, stride=2, padding="same", set_w=signal(1, 10, 100))
    assert_array_equal(strided(signal(1, 2, 3, 4, 5, 6)), signal(321, 543, 65))


def test_padding_is_a_number_or_an_entry_for_each_axis():
    for padding, shape in [(1, (6, 6)), ((0, 2), (4, 8)), (((1, 0), 1), (5, 6))]:
        net = ct.Network(ct.Conv((1, 1), 1, 1, padding=padding))
        assert f"(batch, 1, {shape[0]}, {shape[1]})" in net.summary((1, 4, 4))


def test_a_mean_does_not_count_padding():
    assert_array_equal(ct.MeanPool((2,), padding=ct.KeepSize)(signal(2, 4, 9)), signal(3, 9))
    assert_array_equal(ct.GlobalMeanPool()(signal(2, 4, 9)), [[5]])


def test_the_first_of_equal_maxima_wins_and_nan_is_kept():
    net, x = ct.Network(ct.MaxPool((2,))), signal(-np.inf, -np.inf, 3, 3)
    assert_array_equal(net(x), signal(-np.inf, 3))
    assert_array_equal(net.vjp(x, signal(1, 1))[0], signal(1, 0, 1, 0))
    assert_array_equal(net(signal(1, np.nan, np.nan, 1)), signal(np.nan, np.nan))


# Dropout and shapes


def test_dropout_drops_when_called_alone_and_not_in_a_network():
    layer, ones = ct.Dropout(0.25), np.ones(100_000)
    dropped = layer(ones)
    assert_allclose(np.unique(dropped), [0, 4 / 3], rtol=1e-6)
    assert abs((dropped == 0).mean() - 0.25) < 0.01  # seven standard deviations
    assert not np.array_equal(layer(ones), dropped)
    assert_array_equal(ct.Network(layer)(X), X.astype(np.float32))
    assert not ct.Dropout(1)(X).any()


def test_flatten_and_reshape_keep_c_order_with_channels_first():
    x = np.arange(48).reshape(2, 2, 3, 4)
    assert_array_equal(ct.Flatten()(x), x.reshape(2, 24))
    assert_array_equal(ct.Flatten()(np.moveaxis(x, 1, -1), layout="BHWC"), x.reshape(2, 24))
    assert_array_equal(ct.Reshape(4, -1)(x), x.reshape(2, 4, 6))


def test_a_merged_batch_feeds_a_dense_layer_but_is_not_trained():
    net = ct.Network(ct.Flatten(keep_batch=False), ct.Dense(18, 1, set_w=np.ones))
    assert_allclose(net(X), [X.sum()], atol=1e-5)
    x, y = np.ones((2, 3, 6)), [0, 0]
    for method in (net.fit, net.step, net.gradients):
        with pytest.raises(ValueError, match="keep_batch=False"):
            method(x, y, loss=ct.mse)
    assert net.step(x[:1], y[:1], loss=ct.mse) == 18**2


def test_embedded_categories_meet_numeric_columns():
    table = [[1, 2], [3, 4], [5, 6]]
    category = [ct.Columns(1), ct.Embedding(3, 2, set_w=table)]
    net = ct.Network(ct.Concat(category, ct.Columns([-1, 0])))
    assert_array_equal(net([[0.5, 2, 7], [1.5, 0, 8]]), [[5, 6, 7, 0.5], [1, 2, 8, 1.5]])


def test_residual_adds_its_input_or_its_shortcut():
    assert_array_equal(ct.Residual(ct.relu)([-1, 2]), [-1, 4])
    assert_array_equal(ct.Residual(ct.Columns([1]), shortcut=ct.Columns([0]))([-1, 3]), [2])


# Embedding


@pytest.mark.parametrize("index", [3, -1, 1.5, 1 + 1e-12, np.nan, 2**32 + 1])
def test_indices_are_checked_in_every_call_and_never_rounded(index):
    net = ct.Network(ct.Embedding(3, 1, set_w=[[1], [2], [4]]))
    good, bad = np.array([0, 2], type(index)), np.array([0, index])
    assert_array_equal(net(good), [[1], [4]])
    calls = [net, net.jacobian, lambda x: net.step(x, [0, 0], loss=ct.mse)]
    for call in calls:
        with pytest.raises(ValueError, match="row 1, but must hold whole numbers from 0 to 2"):
            call(bad)
    assert_array_equal(net(good), [[1], [4]])


def test_indices_beyond_the_digits_of_float32_stay_exact():
    count = 2**24 + 2
    layer = ct.Embedding(count, 1, set_w=0.0)
    layer.weight[-1] = 7
    assert_array_equal(layer([count - 1, count - 2]), [[7], [0]])


# Normalization


def test_batch_norm_uses_the_batch_in_training_only():
    net, x = ct.Network(ct.BatchNorm(1, eps=0)), [[1.0], [3.0]]
    assert_array_equal(net(x), x)
    assert net.step(x, [-1, 1], loss=ct.mse, optimizer=ct.Descent(0)) == 0
    assert_allclose([net[0].running_mean, net[0].running_var], [[0.2], [1.1]])
    assert net.step([[0.2]], [0]) == pytest.approx(0)
    assert_allclose([net[0].running_mean, net[0].running_var], [[0.2], [1.1]])


def fit_once(net, x):
    net.fit(x, np.zeros(len(x)), loss=ct.mse, epochs=1, progress=False)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_standardize_sees_timestamps_before_they_are_rounded(dtype):
    x = np.column_stack([1_700_000_000 + np.arange(5), np.full(5, 7)]).astype(dtype)
    net = ct.Network(ct.Standardize(), ct.Dense(2, 1))
    fit_once(net, x)
    expected = np.column_stack([np.arange(-2, 3) / 2**0.5, np.zeros(5)])
    assert_allclose(net[:1](x), expected, rtol=1e-6)
    fit_once(net, x + 100)
    assert_allclose(net[0](x), expected, rtol=1e-6)


def test_standardize_has_statistics_for_each_channel_of_raw_images():
    images = np.random.default_rng(0).integers(256, size=(4, 5, 5, 3), dtype=np.uint8)
    net = ct.Network(ct.Standardize(std=2), ct.GlobalMeanPool(), ct.Dense(3, 1), layout="BHWC")
    fit_once(net, images)
    assert_allclose(net[:1](images), (images - images.mean((0, 1, 2))) / 2, rtol=1e-6)


def test_standardize_further_in_takes_the_statistics_of_what_reaches_it():
    net = ct.Network(ct.exp, ct.Standardize(), ct.Dense(3, 1))
    fit_once(net, X)
    assert_allclose([net[1].mean, net[1].std], [np.exp(X).mean(0), np.exp(X).std(0)], rtol=1e-5)


@pytest.mark.parametrize("targets", [1, 3])
def test_a_merged_batch_is_refused_first_and_leaves_the_optimizer_alone(targets):
    net, optimizer = ct.Network(ct.Flatten(keep_batch=False), ct.Dense(None, 1)), ct.Adam()
    with pytest.raises(ValueError, match="cannot be trained on batches"):
        net.step(np.ones((4, 2, 2)), np.ones((4, targets)), ct.mse, optimizer)
    assert not optimizer.memory
