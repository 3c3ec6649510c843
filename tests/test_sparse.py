"""Sparse matrices give what their dense forms give, whether or not the zeros are skipped."""

import copy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import canter as ct
from canter import inspection
from canter.sklearn import MLPClassifier, NetworkClassifier
from canter.sklearn.scaling import Statistics, column_scaling

COLUMNS = 301


def table(rows=45, columns=COLUMNS, seed=0):
    """Rows of 0 to 8 entries, in no order, and some of them in the same column."""
    random = np.random.default_rng(seed)
    bounds = np.r_[0, random.integers(9, size=rows).cumsum()]
    places = random.integers(columns, size=bounds[-1]) // random.choice([1, 40], bounds[-1])
    places[-1:] = columns - 1
    values = random.integers(1, 9, bounds[-1]).astype(float)
    return sparse.csr_array((values, places, bounds), (rows, columns))


def labels(x):
    return np.arange(x.shape[0]) % 3


def network(*first, hidden=13, dtype=np.float64, **options):
    layers = *first, ct.Dense(None, hidden, ct.tanh), ct.Dense(hidden, 3)
    return ct.Network(*copy.deepcopy(layers), seed=0, dtype=dtype, **options)


def results(net, x):
    net, y = copy.deepcopy(net), labels(x)
    found = {"outputs": net(x)} | net.gradients(x, y, ct.cross_entropy)[1]
    net.step(x, y, ct.cross_entropy, ct.Descent(0.1))
    return found | {f"new {key}": array for key, array in net.parameters().items()}


def assert_close(found, expected, tolerance=1e-11):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert_allclose(found[key], values, tolerance, tolerance, err_msg=key)


def skips_zeros(net, x):
    kernels = inspection.profile(net, x, labels(x), ct.cross_entropy, seconds=0)
    return "sparse Product" in kernels and "sparse gradient" in kernels


@pytest.mark.parametrize(
    ("rows", "hidden", "dtype"),
    [(1, 1, "f8"), (5, 8, "f4"), (45, 13, "f8"), (700, 3, "f4"), (1500, 250, "f8")],
)
def test_zeros_are_skipped_with_equal_bits_on_any_threads(
    rows, hidden, dtype, instruction_set, use_threads
):
    net, x, found = network(hidden=hidden, dtype=dtype), table(rows), []
    assert skips_zeros(net, x)
    for count in (1, 2, 5):
        use_threads(count)
        found.append(results(net, x))
        np.testing.assert_equal(found[-1], found[0])
    assert_close(found[0], results(net, x.toarray()), 100 * np.finfo(dtype).eps)


SOME = np.isin(np.arange(COLUMNS), [0, 7, 300])
STARTS = {
    "scaled": ([ct.Standardize(0, np.arange(1, COLUMNS + 1))], True),
    "partly centred": ([ct.Standardize(2.0 * SOME, 1 + SOME)], True),
    "two readers": ([ct.Concat(ct.Dense(COLUMNS, 9), ct.Dense(COLUMNS, 20, ct.relu))], True),
    "a dense reader too": ([ct.Residual(ct.Dense(COLUMNS, COLUMNS))], True),
    "normalized after": ([ct.Dense(COLUMNS, 5), ct.BatchNorm(5)], True),
    "centred": ([ct.Standardize(0.5, 2)], False),
    "dropout": ([ct.Dropout(0.3)], False),
    "columns": ([ct.Columns([300, 2, 2, 0])], False),
    "embedding": ([ct.Columns([0, 1]), ct.Embedding(50, 4), ct.Flatten()], False),
    "image": ([ct.Reshape(1, 7, 43), ct.Conv((3, 3), 1, 2), ct.Flatten()], False),
}


@pytest.mark.parametrize("rows", [3, 600])
@pytest.mark.parametrize("start", STARTS)
def test_any_layer_may_come_first(start, rows, checked, use_threads):
    use_threads(3)
    (first, skips), x = STARTS[start], table(rows)
    net = network(*first)
    assert skips_zeros(net, x) == skips
    assert_close(results(net, x), results(net, x.toarray()))


def with_long_indices(x):
    x.indices, x.indptr = x.indices.astype(np.int64), x.indptr.astype(np.int64)
    return x


def with_gaps(x):
    x.data = np.repeat(x.data, 2)[::2]
    return x


@pytest.mark.parametrize(
    "convert",
    [
        *(sparse.csr_matrix, sparse.csc_array, sparse.coo_matrix, sparse.lil_array),
        *(sparse.dok_array, sparse.bsr_array, with_long_indices, with_gaps),
        *(lambda x, t=t: x.astype(t) for t in (bool, np.uint8, int, np.float32, np.longdouble)),
        lambda x: sparse.csr_array((x.data > 0, x.indices, x.indptr), x.shape),
        lambda x: x * 0,
        lambda x: sparse.csr_array(x.shape),
        lambda x: sparse.csr_array(x.toarray() + 1),
    ],
)
def test_any_format_and_type(convert):
    net, x = network(), convert(table())
    assert_allclose(net(x), net(x.toarray()), atol=1e-11)


def test_flat_empty_and_reversed():
    net, x = network(), table()
    assert_allclose(net(sparse.coo_array(x.toarray()[3])), net(x.toarray()[3]))
    assert net(x[:0]).shape == (0, 3)
    assert_allclose(network(layout="WHCB")(x.T), net(x).T)


def test_derivatives_for_the_input():
    net, x, cotangent = network(), table(5), np.ones((5, 3))
    assert_allclose(net.jacobian(x), net.jacobian(x.toarray()), atol=1e-12)
    assert_allclose(net.vjp(x, cotangent)[0], net.vjp(x.toarray(), cotangent)[0], atol=1e-12)


def test_timestamps_keep_their_digits():
    x = table().toarray()
    x[:, 5], stamp = 1.7e9 + np.arange(len(x)), np.arange(COLUMNS) == 5
    net = network(ct.Standardize(1.7e9 * stamp, 1 + 9 * stamp), dtype=np.float32)
    assert skips_zeros(net, sparse.csr_array(x))
    assert_allclose(net(sparse.csr_array(x)), net(x), atol=1e-5)


@pytest.mark.parametrize("first", [[], [ct.Standardize()]], ids=["plain", "standardized"])
def test_fit_with_all_options(first, tmp_path):
    def trained(x, name):
        net, y = network(*first), labels(x)
        options = {"validation": 0.2, "metrics": ["accuracy"], "class_weight": {0: 2}}
        options |= {"sample_weight": y + 1, "checkpoint": tmp_path / name, "patience": 9}
        history = net.fit(x, y, loss=ct.cross_entropy, epochs=3, batch_size=16, **options)
        net.fit([(x[:20], y[:20]), (x[20:], y[20:])], validation=(x, y), epochs=1)
        return dict(history) | net.evaluate(x, y, metrics=["accuracy"]) | net.parameters()

    x = table(100)
    expected = trained(x.toarray(), "dense")
    assert_close(trained(x, "sparse"), expected, 1e-8)
    assert_close(trained(x.tocsc(), "sparse"), expected, 1e-8)  # the checkpoint knows this data
    with pytest.raises(ValueError, match="other data"):
        trained(x * 2, "sparse")


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
@pytest.mark.parametrize("start", ["scaled", "partly centred", "dropout"])
@pytest.mark.parametrize("column", [7, 8])
def test_a_bad_entry_is_named_and_changes_nothing(value, start, column):
    net, x = network(*STARTS[start][0], dtype=np.float32), table().tolil()
    x[31, column] = value
    net(x)
    before = copy.deepcopy(net.parameters())
    for method in (net.fit, net.step, net.gradients, net.evaluate):
        with pytest.raises(ValueError, match=f"row 31, column {column},"):
            method(x, labels(x), loss=ct.cross_entropy)
    np.testing.assert_equal(net.parameters(), before)


@pytest.mark.parametrize(
    ("part", "place", "value"),
    [("indices", 3, COLUMNS), ("indices", 3, -1), ("indptr", -1, 9999), ("indptr", 4, 9999)],
)
def test_a_damaged_matrix_is_refused(part, place, value):
    x = table()
    getattr(x, part)[place] = value
    with pytest.raises(ValueError, match="damaged sparse matrix"):
        network()(x)


def test_a_bad_label_is_named_beside_a_bad_entry_that_is_never_read():
    x, y = table().tolil(), labels(table())
    x[2, 5], y[31] = np.nan, 3
    with pytest.raises(ValueError, match="y holds 3 at row 31,"):
        network(ct.Columns([0, 1])).step(x, y, ct.cross_entropy)


@pytest.fixture
def rows_made_dense(monkeypatch):
    counts, toarray = [], sparse.csr_array.toarray
    monkeypatch.setattr(
        sparse.csr_array, "toarray", lambda x: counts.append(x.shape[0]) or toarray(x)
    )
    return counts


@pytest.mark.parametrize(
    ("entry", "label", "message"),
    [(1, 3, "y holds 3 at row 499,"), (1e300, 0, "row 499, column 99999,")],
)
def test_naming_a_cell_makes_few_rows_dense(entry, label, message, rows_made_dense):
    x = table(500, 100_000)
    x.data[-1], y = entry, np.r_[labels(x)[1:], label]
    with pytest.raises(ValueError, match=message):
        network(hidden=2, dtype=np.float32).step(x, y, ct.cross_entropy)
    assert sum(rows_made_dense) <= 2


def test_naming_an_output_makes_no_row_dense(rows_made_dense):
    x = sparse.csr_array(([2.0], ([499], [7])), (500, 100_000))
    net = ct.Network(ct.Dense(100_000, 1, lambda z: z + 9))
    net[0].weight[:], net[0].bias[:] = -6, 1
    with pytest.raises(ValueError, match="output for row 499 is -2"):
        net.evaluate(x, np.ones(500), loss=ct.poisson)
    assert not rows_made_dense


def test_only_scipy_s_matrices_are_read_in_place():
    class Foreign:
        def tocsr(self):
            return self

    with pytest.raises(TypeError, match="x is a sparse matrix"):
        network()(Foreign())
    words = pd.DataFrame({"tocsr": [1.0, 2.0], "tocoo": [0.0, 3.0]})
    assert_array_equal(network()(words), network()(words.to_numpy()))


@pytest.mark.parametrize("column", [7, 8])
def test_infinity_passes_through_a_call(column):
    net, x = network(*STARTS["partly centred"][0]), table().tolil()
    x[31, column] = np.inf
    assert_allclose(net(x), net(x.toarray()), atol=1e-11, equal_nan=False)


def test_complex_entries_and_sparse_targets_are_refused():
    with pytest.raises(TypeError, match="complex"):
        network()(table() * 1j)
    with pytest.raises(TypeError, match="y is a sparse matrix"):
        network().fit(table(), table(columns=3), loss=ct.mse)


def test_the_matrix_is_left_as_it_was():
    x, before = table(), table()
    MLPClassifier(4, solver="lbfgs", tol=1).fit(x, labels(x), labels(x)).predict(x)
    for part in ("data", "indices", "indptr"):
        assert_array_equal(getattr(x, part), getattr(before, part))


@pytest.mark.parametrize("weighted", [False, True])
def test_the_estimators_measure_sparse_columns_as_dense_ones(weighted):
    stamps = 1.7e18 + 1e6 * np.arange(45)[:, None]
    x = sparse.hstack([table(), -table(seed=1), stamps, np.full((45, 1), -3)], "csr")
    x.sum_duplicates()
    x.data, x.indices = np.r_[x.data, 9], np.r_[x.indices, x.indices[:1]]  # room to spare
    x.data[:3], weights = 0, np.arange(45.0) % 4 if weighted else None
    assert_allclose(Statistics.of(x, weights), Statistics.of(x.toarray(), weights), 1e-9, 1e-14)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model",
    [
        MLPClassifier(2, max_iter=1, early_stopping=True),
        MLPClassifier(2, max_iter=1, solver="lbfgs"),
        NetworkClassifier(network(hidden=2), epochs=1, patience=1),
    ],
)
def test_the_estimators_never_make_a_wide_matrix_dense(model, monkeypatch):
    for kind in (sparse.csr_array, sparse.csr_matrix):
        monkeypatch.setattr(kind, "toarray", lambda _: pytest.fail("made dense"))
    x = table(2000, 100_000)
    assert model.fit(x, labels(x)).predict(x).shape == (2000,)
    assert skips_zeros(model.network_, x)


@pytest.mark.parametrize("rows", [50, 200, 12345])
def test_rounding_does_not_decide_for_a_count_of_four(rows):
    x = sparse.csr_array(([4.0], ([3], [0])), (rows, 1))
    for given in (x, x.toarray()):
        assert column_scaling(given, None, x.dtype, False) is None
