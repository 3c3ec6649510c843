"""ONNX Runtime, on a model written straight from the description."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, helper, numpy_helper

from benchmarks import networks
from benchmarks.data import as_images, synthetic
from benchmarks.networks import Shape, planar
from benchmarks.task import Task
from benchmarks.workloads import Workload

OPSET, IR_VERSION = 17, 8  # onnx's defaults can be newer than the runtime accepts

Operation = tuple[str, list[Shape], dict[str, Any]]  # its type, weights and attributes


def operations(layers: networks.Layers) -> Iterator[Operation]:
    for layer in layers:
        match layer:
            case networks.Dense(inputs, outputs):
                yield "Gemm", [(inputs, outputs), (outputs,)], {}
            case networks.Conv(kernel, inputs, outputs):
                shapes = [(outputs, inputs, *planar(kernel)), (outputs,)]
                yield "Conv", shapes, {"pads": planar(layer.padding, 0) * 2}
            case networks.MaxPool(kernel):
                yield "MaxPool", [], {"kernel_shape": planar(kernel), "strides": planar(kernel)}
            case networks.Flatten():
                yield "Flatten", [], {}
            case _:
                raise NotImplementedError(f"{layer} has no ONNX form in the benchmarks")
        if (activation := getattr(layer, "activation", "identity")) != "identity":
            yield activation.capitalize(), [], {}


def build(layers: networks.Layers, x: np.ndarray) -> ModelProto:
    random, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    for index, (kind, shapes, attributes) in enumerate(operations(layers)):
        arrays = (random.normal(0, 0.05, shape).astype(x.dtype) for shape in shapes)
        own = [numpy_helper.from_array(a, f"weight{index}_{i}") for i, a in enumerate(arrays)]
        inputs, last = [last, *(weight.name for weight in own)], f"output{index}"
        nodes.append(helper.make_node(kind, inputs, [last], **attributes))
        weights += own
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    source = helper.make_tensor_value_info("x", element, x.shape)
    result = helper.make_tensor_value_info(last, element, None)
    graph = helper.make_graph(nodes, "benchmark", [source], [result], weights)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def predict(workload: Workload) -> Task:
    x = as_images(synthetic(workload)[0])
    model, options = build(workload.layers, x), onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    runtime = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return Task(partial(runtime.run, [model.graph.output[0].name], {"x": x}))
