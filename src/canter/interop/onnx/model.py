"""The whole model: its input, its output, and its file."""

import os
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, ValueInfoProto, helper

import canter
from canter.compiled.graphs import traced
from canter.files.atomic import write_atomically
from canter.graph import nodes
from canter.graph.tensor import ShapeError
from canter.graph.trace import Trace
from canter.interop.edges import entry_order, exit_order, merges_batch
from canter.interop.onnx.operations import Translation
from canter.interop.onnx.writer import Writer, element_type, integers
from canter.memory import Shape
from canter.network import Network
from canter.summary import sample_shape_of

OPSET, IR_VERSION = 20, 9
"""Fixed, because onnx's defaults can be newer than the latest ONNX Runtime accepts."""

_INPUT_TYPES = ("float32", "float64", "uint8", "int8", "int16", "int32", "int64")
_FLOAT32_STEPS = 2**24
_TOLERATED_ROUNDING = 1e-3
"""In standard deviations."""
_ASK_FOR_SHAPE = "Pass sample_shape, the shape of one sample without the batch axis."


def export(
    network: Network,
    path: str | os.PathLike[str],
    sample_shape: Shape | None = None,
    input_dtype: DTypeLike | None = None,
) -> None:
    """Write the model that computes `network(x)`, whole or not at all."""
    with network.lock:
        model = _model(network, sample_shape, input_dtype)
    write_atomically(path, model.SerializeToString())


def _model(network: Network, given: Shape | None, input_dtype: DTypeLike | None) -> ModelProto:
    merged, layout = merges_batch(network), network.layout
    trace = network.programs().trace()
    source, output = _ends(network, given, trace)
    input_type = _input_type(input_dtype, network.dtype, output)
    w = Writer(network.dtype, {key: state.array for key, state in network.state().items()})
    x = w.transpose("input", entry_order(layout, 1 + len(source.shape)))
    y = Translation(w, trace, x, input_type).write(output)
    if merged:
        w.add("Reshape", y, integers([-1]), output="output")
        result = helper.make_tensor_value_info("output", element_type(w.dtype), ["elements"])
    else:
        w.add(
            "Identity", w.transpose(y, exit_order(layout, 1 + len(output.shape))), output="output"
        )
        result = _declared("output", w.dtype, output.shape, layout)
    steps, constants = w.needed("output")
    argument = _declared("input", input_type, source.shape, layout)
    return helper.make_model(
        helper.make_graph(steps, "network", [argument], [result], constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="canter",
        producer_version=canter.__version__,
        doc_string=repr(network).encode(errors="replace").decode(),
    )


def _ends(network: Network, given: Shape | None, trace: Trace) -> tuple[nodes.Node, nodes.Node]:
    shape = sample_shape_of(network, given)
    if shape is None:
        raise ValueError(f"The network does not know the shape of its input. {_ASK_FOR_SHAPE}")
    try:
        with traced(network, shape, trace) as (source, output):
            return source.node(), output.node()
    except ShapeError as error:
        if given is None:
            error.add_note(f"The samples were taken to have shape {shape}. {_ASK_FOR_SHAPE}")
        raise


def _input_type(given: DTypeLike | None, own: np.dtype[Any], output: nodes.Node) -> np.dtype[Any]:
    if given is None:
        return np.dtype(np.float64) if any(map(_needs_float64, nodes.ancestry([output]))) else own
    name = np.dtype(given).name
    if name not in _INPUT_TYPES:
        raise ValueError(f"input_dtype must be one of {', '.join(_INPUT_TYPES)}, but is {name}.")
    return np.dtype(name)


def _needs_float64(node: nodes.Node) -> bool:
    """Whether `node` reads input that float32 cannot hold: huge indices, or timestamps."""
    if isinstance(node, nodes.Rescale):
        return bool(np.abs(node.shift * node.scale).max() / _FLOAT32_STEPS > _TOLERATED_ROUNDING)
    return isinstance(node, nodes.Lookup) and node.inputs[0].shape[0] > _FLOAT32_STEPS


def _declared(name: str, dtype: np.dtype[Any], shape: Shape, layout: str) -> ValueInfoProto:
    sizes: list[str | int] = ["batch", *shape]
    ordered = [sizes[axis] for axis in exit_order(layout, len(sizes))]
    return helper.make_tensor_value_info(name, element_type(dtype), ordered)
