"""ONNX Runtime computes what canter does."""

import os
import sys

import numpy as np
import onnx
import pytest
from export_cases import (
    ACTIVATORS,
    RUNS,
    assert_close,
    assert_reproduces,
    every_primitive,
    layers_without_a_case,
    sample_shape,
    solved,
)

import canter as ct
from canter.formula.expr import walk
from canter.formula.primitives import PRIMITIVES

onnxruntime = pytest.importorskip("onnxruntime")  # it comes late for a new Python

FLOATS = ["float32", "float64"]


class Model:
    """A network's file, checked and loaded."""

    def __init__(self, path, net, *arguments, **options):
        net.to_onnx(path, *arguments, **options)
        self.proto = onnx.load(path)
        onnx.checker.check_model(self.proto, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        self.input, self.output = self.session.get_inputs()[0], self.session.get_outputs()[0]
        self.operators = [node.op_type for node in self.proto.graph.node][:-1]

    def __call__(self, x):
        return self.session.run(["output"], {"input": x})[0]


@pytest.fixture
def exported(tmp_path):
    return lambda *arguments, **options: Model(tmp_path / "model.onnx", *arguments, **options)


def test_the_cases_cover_every_layer_and_primitive():
    assert layers_without_a_case() == []
    assert {expr.op for expr in walk(every_primitive.traced.body)} >= PRIMITIVES.keys()


@pytest.mark.parametrize(("name", "layout", "dtype"), RUNS)
def test_outputs(exported, name, layout, dtype):
    net, x, y = solved(name, layout, dtype)
    assert_reproduces(exported(net, sample_shape(net, x)), net, x, y)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ACTIVATORS)
def test_tails_and_nan(exported, name, dtype):
    sizes = np.array([0, 1e-30, 1e-6, 1, 17, 30, 95, 150, 800, 1e4])
    x = np.array([[*sizes, *-sizes, np.nan]], dtype)
    model = exported(ct.Network(ACTIVATORS[name], dtype=dtype), x.shape[1:])
    assert_close(model(x), ACTIVATORS[name](x))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "name",
    ["gelu", "gelu(approximate='none')", "gelu(approximate='tanh')", "swish", "mish", "hardswish"],
)
def test_a_closed_gate_gives_zero(exported, name, dtype):
    model = exported(ct.Network(ACTIVATORS[name], dtype=dtype), (4,))
    x = np.array([[-np.inf, -1e30, 2.0**100, np.inf]], dtype)
    assert model(x).tolist() == [[0, 0, 2.0**100, np.inf]]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.expm1, [1e-10, -1e-30, -800, 800], [1.00000000005e-10, -1e-30, -1, np.inf]),
        (np.log1p, [1e-10, 1e-30, -1, np.inf], [9.9999999995e-11, 1e-30, -np.inf, np.inf]),
        (lambda x: 2 * ct.softplus.activate(x), [-30, 800], [2 * 9.3576229688397e-14, 1600]),
        (lambda x: 2 * ct.sigmoid.activate(x), [-60, 800], [2 * 8.7565107626965e-27, 2]),
        (ct.logcosh, [200, 2**-14], [199.30685281944, 1.8626451480745e-9]),
    ],
)
def test_formulas_keep_the_digits_of_small_values(exported, function, x, expected, dtype):
    model = exported(ct.Network(function, dtype=dtype), (len(x),))
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    np.testing.assert_allclose(model(np.array([x], dtype))[0], expected, rtol=tolerance)


@pytest.mark.parametrize(
    ("layers", "shape", "operators"),
    [
        (
            [ct.Dense(3, 4, ct.relu), ct.Dropout(0.5), ct.Dense(4, 2, ct.softmax)],
            (3,),
            "Gemm Relu Gemm Softmax",
        ),
        (
            [ct.Conv((3, 3), 1, 2, ct.elu), ct.MeanPool((2, 2)), ct.Flatten()],
            (1, 6, 6),
            "Conv Elu AveragePool Reshape",
        ),
        ([ct.relu, ct.MaxPool((2,))], (1, 6), "IsNaN Cast MaxPool Cast MaxPool Where Relu"),
        ([ct.prelu(), ct.rrelu(), ct.relu6, ct.tanh], (3,), "PRelu LeakyRelu Clip Tanh"),
    ],
)
def test_native_nodes_are_used(exported, layers, shape, operators):
    assert exported(ct.Network(*layers), shape).operators == operators.split()


class Largest(ct.Layer):
    def forward(self, x):
        return x.reshape(1, -1, 2).max(2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("make", [lambda: ct.MaxPool((2,)), Largest], ids=["pool", "max"])
def test_a_maximum_keeps_nan(exported, make, dtype):
    x = np.array([[[1, np.nan, np.nan, 1, -np.inf, 3]]], dtype)
    found = exported(ct.Network(make(), dtype=dtype), (1, 6))(x)
    np.testing.assert_equal(found, [[[np.nan, np.nan, 3]]])


def test_softsign_at_infinity(exported):
    model = exported(ct.Network(ct.softsign), (2,))
    assert model(np.float32([[-np.inf, np.inf]])).tolist() == [[-1, 1]]


def test_weights_are_stored_once_under_their_keys(exported):
    net = solved("shared")[0]
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in exported(net).proto.graph.initializer}
    np.testing.assert_equal(stored, net.parameters())


@pytest.mark.parametrize(
    ("layout", "given", "takes", "gives"),
    [
        ("BCHW", (3, 5, 4), ["batch", 3, 5, 4], ["batch", 2, 4, 4]),
        ("BHWC", (5, 4, 3), ["batch", 5, 4, 3], ["batch", 4, 4, 2]),
        ("WHCB", (5, 4, 3), [5, 4, 3, "batch"], [4, 4, 2, "batch"]),
    ],
)
def test_the_batch_axis_is_free(exported, layout, given, takes, gives):
    model = exported(ct.Network(ct.Conv((2, 1), 3, 2), layout=layout), given)
    assert (model.input.shape, model.output.shape) == (takes, gives)
    assert (model.proto.ir_version, model.proto.opset_import[0].version) == (9, 20)


@pytest.mark.parametrize("dtype", FLOATS)
def test_no_rows(exported, dtype):
    net, x, y = solved("lenet", "BCHW", dtype)
    assert_close(exported(net, x.shape[1:])(x[:0]), y[:0])


def test_samples_that_are_single_numbers(exported):
    net, x = ct.Network(ct.tanh, ct.Dense(1, 2)), np.float32([1, 2, 3])
    assert_close(exported(net, ())(x), net(x))


def test_the_shape_comes_from_fit(exported):
    net, x = ct.Network(ct.Standardize(), ct.Conv((2,), None, 1)), np.float32([[[1, 2, 4]]] * 2)
    with pytest.raises(ValueError, match="sample_shape"):
        exported(net)
    with pytest.raises(ValueError, match="statistics"):
        exported(net, (1, 3))
    net.fit(x, x[..., :2], loss=ct.mse, epochs=1, progress=False)
    assert_close(exported(net)(x), net(x))


def test_timestamps_survive(exported):
    net, x = ct.Network(ct.Standardize([1.7e9, 0], [10, 1])), np.array([[1.7e9 + 1, 2]])
    assert_close(exported(net, (2,))(x), np.float32([[0.1, 2]]))
    assert_close(
        exported(net, (2,), input_dtype="int64")(x.astype(np.int64)), np.float32([[0.1, 2]])
    )
    assert exported(ct.Network(ct.Standardize(2008, 0.8)), (1,)).input.type == "tensor(float)"


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64", "float64"])
def test_other_input_types(exported, dtype):
    net, x, y = solved("indices beside numbers", "WHCB")
    assert_close(exported(net, (3,), input_dtype=dtype)(x.astype(dtype)), y)


def test_an_input_type_that_is_no_number_is_refused(exported):
    with pytest.raises(ValueError, match=r"input_dtype .* complex64"):
        exported(solved("dense")[0], input_dtype=np.complex64)


def test_indices_beyond_float32_are_exact(exported):
    table = np.zeros((2**24 + 2, 1), np.float32)
    table[-1] = 7
    model = exported(ct.Network(ct.Embedding(*table.shape, set_w=table)), ())
    assert model(np.array([2.0**24, 2.0**24 + 1])).tolist() == [[0], [7]]


@pytest.mark.parametrize("index", [1.5, -0.5, -1, 5, np.nan, np.inf])
def test_a_bad_index_is_refused(exported, index):
    model = exported(solved("indices embedded")[0], (2,))
    with pytest.raises(Exception, match="out of data bounds"):
        model(np.float32([[0, index]]))


class Centred(ct.Layer):
    def forward(self, x):
        return x - ct.ops.batch_sum(x) / ct.ops.row_count()


class Noisy(ct.Layer):
    def forward(self, x):
        return x + ct.ops.noise(x.shape)


def test_sums_over_the_batch(exported):
    assert exported(ct.Network(Centred()), (1,))(np.float32([[1], [5]])).tolist() == [[-2], [2]]


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([], "no layers"),
        ([Noisy()], "Noise"),
        ([ct.Flatten(keep_batch=False), ct.Dense(2, 1)], "keep_batch"),
        ([ct.Dense(3, 1)], r"\(3,\)"),
    ],
)
def test_a_refusal_leaves_the_earlier_file(tmp_path, layers, cause):
    path = tmp_path / "model.onnx"
    path.write_text("earlier")
    with pytest.raises(ValueError, match=cause):
        ct.Network(*layers).to_onnx(path, (2,))
    assert path.read_text() == "earlier"


def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "model.onnx"
    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        solved("dense")[0].to_onnx(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("name", ["relu", "output", 'σ "{x}"\n'])
def test_a_users_name_is_only_text(exported, name):
    def double(x):
        return 2 * x

    double.__name__ = name
    model = exported(ct.Network(double), (1,))
    assert model(np.float32([[-3]])).tolist() == [[-6]]
    assert name in model.proto.doc_string


@pytest.mark.parametrize(
    ("library", "use"),
    [
        ("onnx", lambda net, path: net.to_onnx(path)),
        ("torch", lambda net, path: net.to_torch()),
        ("torch", lambda net, path: ct.from_torch(None)),
    ],
)
def test_a_missing_library_names_its_extra(monkeypatch, tmp_path, library, use):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"canter.interop.{library}", raising=False)
    with pytest.raises(ImportError, match=rf"canter\[{library}\]"):
        use(ct.Network(ct.Dense(1, 1)), tmp_path / "model.onnx")
