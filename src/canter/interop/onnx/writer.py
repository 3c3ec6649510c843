"""`Writer`: the nodes and constants of an ONNX graph, as they are collected."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from canter.memory import Array, Shape

Value = str | Array
"""The name of what a node computes, or an array that is known already.

Its first axis is the batch, with length 1 where all rows have the same values.
"""

_MOST_BYTES = 2**31 - 2**20  # protobuf's limit, less some room for the nodes


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def integers(values: Any) -> Array:
    return np.array(values, np.int64)


class Writer:
    """Nodes may be added in case they are needed: `needed` leaves out those that were not."""

    def __init__(self, dtype: np.dtype[Any], weights: Mapping[str, Array]) -> None:
        self.dtype = dtype
        self._nodes: list[NodeProto] = []
        self._constants: dict[str, Array] = {}
        self._names: dict[Hashable, str] = {}
        self._weight_at = {array.ctypes.data: key for key, array in weights.items()}

    @property
    def is_double(self) -> bool:
        return self.dtype.itemsize == 8

    def add(self, op: str, *inputs: Value, output: str = "", **attributes: Any) -> str:
        """A node. Known floats among its inputs take the network's type."""
        names = [self._name(value) for value in inputs]
        output = output or f"{op.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, names, [output], output, **attributes))
        return output

    def _name(self, value: Value) -> str:
        if isinstance(value, str):
            return value
        with np.errstate(over="ignore"):
            return self.constant(np.asarray(value, self.dtype if value.dtype.kind == "f" else None))

    def constant(self, array: Array) -> str:
        """The name of `array`, stored once and in its own type. A weight goes by its key."""
        weight = self._weight_at.get(array.ctypes.data)
        key = (array.dtype, array.shape, (weight, array.strides) if weight else array.tobytes())
        if key not in self._names:
            free = weight and weight not in self._constants
            name = weight if weight and free else f"constant_{len(self._constants)}"
            self._names[key], self._constants[name] = name, array
        return self._names[key]

    def cast(self, value: Value, source: DTypeLike, target: DTypeLike) -> Value:
        same = np.dtype(source) == np.dtype(target)
        return value if same else self.add("Cast", value, to=element_type(target))

    def reshape(self, value: Value, shape: Shape) -> Value:
        """With each sample in the given shape."""
        if isinstance(value, str):
            return self.add("Reshape", value, integers([0, *shape]))
        return value.reshape(1, *shape)

    def transpose(self, value: Value, order: Shape) -> Value:
        if not isinstance(value, str):
            return value.transpose(order)
        return value if list(order) == sorted(order) else self.add("Transpose", value, perm=order)

    def without_batch(self, value: Value) -> Value:
        return self.add("Squeeze", value, integers([0])) if isinstance(value, str) else value[0]

    def maximum(self, op: str, x: Value, *inputs: Value, **attributes: Any) -> str:
        """A node that takes maxima, made to give NaN for NaN: ONNX Runtime's may pass over it."""
        missing = self.add("Cast", self.add("IsNaN", x), to=element_type(np.float32))
        spoiled = self.add(
            "Cast", self.add(op, missing, *inputs, **attributes), to=TensorProto.BOOL
        )
        return self.add("Where", spoiled, np.array(np.nan), self.add(op, x, *inputs, **attributes))

    def needed(self, output: str) -> tuple[list[NodeProto], list[TensorProto]]:
        """The nodes and the constants that `output` is computed from."""
        names, kept = {output}, []
        for node in reversed(self._nodes):
            if node.output[0] in names:
                names.update(node.input)
                kept.append(node)
        arrays = {name: array for name, array in self._constants.items() if name in names}
        if sum(array.nbytes for array in arrays.values()) > _MOST_BYTES:
            raise ValueError("The weights take more than the 2 GiB that one ONNX file can hold.")
        return kept[::-1], [numpy_helper.from_array(array, name) for name, array in arrays.items()]
