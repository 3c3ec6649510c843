"""Data as users hold it gives the result of clean data, or an error that names the cause."""

import copy
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import canter as ct

TABLE = np.array([[0, 1], [1, 1], [1, 0]])
SUMS = [[10], [11], [1]]


def a_plus_10_b(**options):
    return ct.Network(ct.Dense(2, 1, set_w=[[1, 10]], set_b=None), **options)


@pytest.fixture(scope="module")
def net():
    return a_plus_10_b()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("code", "?bBhHiIqQefdg")
def test_every_real_type_in_either_byte_order(net, code, order):
    dtype = np.dtype(code).newbyteorder(order)
    x = TABLE.astype(dtype)
    for _ in range(2):  # the second call takes the shortcut
        assert_array_equal(net(x), SUMS)
    if dtype.kind in "iu":
        extremes = np.array([[np.iinfo(dtype).min, 0], [np.iinfo(dtype).max, 0]], dtype)
        assert_array_equal(net(extremes), extremes[:, :1].astype(np.float32))


def test_big_endian_floats_and_small_integers(net):
    assert net(np.array([1.5, -2], ">f4")) == -18.5
    assert ct.Dense(2, 1, set_w=[[1, 1]])(np.array([200, 100], np.uint8)) == 300


def unaligned(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", "f8")])
    records["value"] = array
    return records["value"]


def read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


CONTAINERS = {
    "list": np.ndarray.tolist,
    "tuple of arrays": tuple,
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda a: a.repeat(3, 0).repeat(2, 1)[::3, ::2],
    "unaligned": unaligned,
    "read-only": read_only,
    "objects": lambda a: a.astype(object),
    "decimals": lambda a: [[Decimal(int(u)), Fraction(int(v))] for u, v in a],
    "nothing masked": np.ma.masked_invalid,
    "buffer": lambda a: memoryview(a.astype(np.float32)),
    "pandas": pd.DataFrame,
    "pandas mixed": lambda a: pd.DataFrame({"a": a[:, 0] > 0, "b": a[:, 1] * 1.0}),
    "pandas nullable": lambda a: pd.DataFrame(a).convert_dtypes(),
    "pandas categories": lambda a: pd.DataFrame(a).astype("category"),
    "polars": pl.DataFrame,
    "polars mixed": lambda a: pl.DataFrame({"a": a[:, 0] > 0, "b": a[:, 1] * 1.0}),
}


@pytest.mark.parametrize("hold", CONTAINERS.values(), ids=CONTAINERS)
def test_containers_give_the_results_of_a_plain_array(net, hold):
    x = hold(TABLE)
    assert_array_equal(net(x), SUMS)
    assert_array_equal(np.asarray(x, float), TABLE)


@pytest.mark.parametrize("name", ["reversed", "unaligned", "pandas mixed", "polars"])
def test_containers_as_inputs_and_targets_train_as_plain_arrays(name):
    def trained(x):
        net = ct.Network(ct.Dense(2, 2), seed=0)
        net.fit(x, x, loss=ct.mse, epochs=2, batch_size=2, progress=False)
        return net[0].weight

    assert_array_equal(trained(CONTAINERS[name](TABLE)), trained(TABLE.astype(np.float32)))


def test_strided_reversed_and_broadcast_views(net):
    assert_array_equal(net(np.array([[0, 1, 2], [3, 4, 5]])[::-1, ::2]), [[53], [20]])
    assert_array_equal(net(np.broadcast_to([1.0, 2.0], (3, 2))), [[21]] * 3)
    assert_array_equal(net(np.broadcast_to([[1.0], [2.0], [3.0]], (3, 2))), [[11], [22], [33]])


def test_rows_and_columns_of_a_table_as_single_samples(net):
    table = np.array([[1.0, 2.0], [3.0, 4.0]])
    assert [net(row).item() for row in (*table, *table.T, table[0, ::-1])] == [21, 43, 31, 42, 12]


def test_a_memory_map(net, tmp_path):
    np.save(tmp_path / "x.npy", TABLE.astype(np.int16))
    assert_array_equal(net(np.load(tmp_path / "x.npy", mmap_mode="r")), SUMS)


def test_any_byte_but_zero_is_true(net):
    assert_array_equal(net((TABLE * 254).astype(np.uint8).view(bool)), SUMS)


@pytest.fixture(params=[pd.DataFrame, pl.DataFrame])
def frame(request):
    return request.param


@pytest.fixture
def fitted(frame):
    net, x = a_plus_10_b(), frame({"a": TABLE[:, 0], "b": TABLE[:, 1]})
    net.fit(x, SUMS, loss=ct.mse, optimizer=ct.Descent(0), epochs=1, progress=False)
    return net


def test_reordered_columns_are_put_back(fitted, frame, tmp_path):
    swapped = frame({"b": [2], "a": [1]})
    fitted.save(tmp_path / "model")
    for net in (fitted, fitted[:1], ct.Network(fitted, ct.relu), ct.load(tmp_path / "model")):
        assert net(swapped) == 21
    assert fitted(swapped, layout="BHWC") == 21
    assert fitted(pd.Series({"b": 2, "a": 1})) == 21
    assert fitted(pd.Series([1, 2])) == fitted([1, 2]) == 21
    assert fitted.evaluate(swapped, [21]) == {"loss": 0}


def test_input_derivatives_are_in_the_order_of_the_given_columns(frame):
    net = ct.Network(ct.Dense(3, 1, set_w=[[1, 10, 100]]))
    net.step(frame({"a": [1], "b": [1], "c": [1]}), [0], loss=ct.mse, optimizer=ct.Descent(0))
    turned = frame({"b": [2], "c": [3], "a": [1]})
    assert net(turned) == 321
    assert net.jacobian(turned).tolist() == [[[10, 100, 1]]]
    assert net.vjp(turned, [1])[0].tolist() == [[10, 100, 1]]


def test_a_fitted_network_keeps_its_columns_when_trained_inside_another(fitted, frame):
    outer, swapped = ct.Network(fitted, ct.relu), frame({"b": [2], "a": [1]})
    history = outer.fit(swapped, [21], loss=ct.mse, optimizer=ct.Descent(0), epochs=1)
    assert history["loss"] == [0] and outer(swapped) == 21


def test_layers_take_their_columns_along(fitted, frame, tmp_path):
    swapped, joined = frame({"b": [2], "a": [1]}), ct.Network(*fitted)
    assert fitted[0](swapped) == joined(swapped) == copy.deepcopy(fitted[0])(swapped) == 21
    assert ct.Network(ct.relu, ct.Standardize(0, 1), *fitted)(swapped) == 21
    joined.save(tmp_path / "model")
    assert ct.load(tmp_path / "model")[0](swapped) == 21
    with pytest.raises(ValueError, match=r"fitted on \['a', 'b'\]"):
        fitted[0](frame({"a": [1], "c": [2]}))


def test_just_the_layers_that_read_the_frame_know_its_columns(frame):
    left, right, straight, last = (a_plus_10_b()[0] for _ in range(4))
    block = ct.Residual(ct.Concat(left, [ct.relu, right]), last, shortcut=straight)
    net, swapped = ct.Network(ct.Dropout(0), block), frame({"b": [2], "a": [1]})
    net.step(frame({"a": [1], "b": [1]}), [0], loss=ct.mse, optimizer=ct.Descent(0))
    assert [layer(swapped).item() for layer in (left, right, straight, last)] == [21, 21, 21, 12]
    for shared in (net[0], ct.relu):
        assert ct.Network(shared, *a_plus_10_b())(swapped) == 12


def test_columns_go_with_the_last_layer_that_reads_them(frame):
    net = ct.Network(ct.Dropout(0), ct.Dense(2, 3), ct.Dense(3, 1, set_w=[[1, 10, 100]]))
    net.step(frame({"a": [1], "b": [1]}), [0], loss=ct.mse, optimizer=ct.Descent(0))
    del net[0]
    assert net(frame({"b": [2], "a": [1]})) == net([1, 2])
    del net[0]
    assert net(frame({"c": [1], "d": [2], "e": [3]})) == 321
    assert net.summary() == ct.Network(*net).summary((3,))


def test_a_refused_frame_leaves_no_columns_behind(frame):
    net = a_plus_10_b()
    with pytest.raises(ValueError, match="holds nan"):
        net.fit(frame({"a": [np.nan], "b": [1]}), [0], loss=ct.mse)
    assert net[0](other := frame({"c": [1], "d": [2]})) == net(other) == 21


def test_a_bad_cell_of_a_frame_is_named_by_its_column(fitted, frame):
    bad, first = (
        frame({"b": [2.0, np.nan], "a": [1, 1]}),
        ct.Network(ct.Standardize(), ct.Dense(2, 1)),
    )
    for method in (fitted.fit, fitted.step, fitted.evaluate, fitted.gradients, first.fit):
        with pytest.raises(ValueError, match="x holds nan at row 1, column 'b'"):
            method(bad, [1, 2], loss=ct.mse)


@pytest.mark.parametrize("names", ["ac", "a", "abc"])
def test_other_columns_are_refused(fitted, frame, names):
    with pytest.raises(ValueError, match=r"fitted on \['a', 'b'\]"):
        fitted(frame({name: [1] for name in names}))


def test_a_frame_with_the_batch_last_has_samples_for_columns():
    net = a_plus_10_b(layout="WHCB")
    x, y = pd.DataFrame(TABLE.T), np.transpose(SUMS)
    net.fit(x, y, loss=ct.mse, optimizer=ct.Descent(0), epochs=1, progress=False)
    assert_array_equal(net(x[[2, 0]]), [[1, 10]])


BAD = {
    "ragged": [[1, 2], [3]],
    "a ragged row at row 0": np.array([[1, 2], [3]], object),
    "holds text \\(": [["1", "2"]],
    "text at row 1, column 'a'": pd.DataFrame({"a": [1, "many"], "b": [1, 2]}),
    "text at row 0, column 'b'": pl.DataFrame({"a": [1], "b": ["x"]}),
    "no real number at row 0, column 1: None": [[1, None]],
    "no real number at row 1, column 'a': <NA>": pd.DataFrame(
        {"a": pd.array([True, None]), "b": [1, 2]}
    ),
    "complex": [[1j, 2]],
    "no real number at row 0, column 0: 1j": np.array([[1j, 2]], object),
    "dates": np.array([["2020-01-01", "2020-01-02"]], "M8[D]"),
    "Date\\) in column 'b'": pl.DataFrame({"a": [1.5], "b": pl.Series([1]).cast(pl.Date)}),
    "Duration.* in column 'a'": pl.DataFrame({"a": pl.Series([1]).cast(pl.Duration), "b": [1]}),
    "records": np.zeros(2, "f4,f4"),
    "masked values, the first at row 0, column 1": np.ma.masked_equal(TABLE, 1),
    "masked values, the first at row 1, column 0": list(np.ma.masked_equal([[0, 0], [1, 0]], 1)),
    "is None": None,
    "no real number": {"a": 1, "b": 2},
    "no features": np.zeros((3, 0)),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_data_is_refused_with_its_cause(net, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        net(BAD[cause])
    assert_array_equal(net(TABLE), SUMS)


def test_no_rows(net):
    none = np.zeros((0, 2))
    assert net(none).shape == (0, 1)
    assert net.jacobian(none).shape == (0, 1, 2)
    for method in (net.fit, net.step, net.gradients, net.evaluate):
        with pytest.raises(ValueError, match="no rows"):
            method(none, np.zeros(0), loss=ct.mse)


def test_rows_that_do_not_pair_up(net):
    with pytest.raises(ValueError, match="x has 3 rows, but y has 2"):
        net.gradients(TABLE, [1, 2], loss=ct.mse)


def test_nan_stays_in_its_row(net):
    assert_array_equal(net([[0, 1], [np.nan, 1], [1, 0]]), [[10], [np.nan], [1]])


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_bad_cell_in_training_data_is_named(net, bad):
    with pytest.raises(ValueError, match=r"x holds .* at row 2, column 1"):
        net.gradients([[0, 1], [1, 1], [1, bad]], SUMS, loss=ct.mse)
