"""What is read from the caller's arrays. Picking and rescaling happen in the reading itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from canter.codegen.values import DType
from canter.graph import nodes
from canter.memory import Array, Shape


class Sparsity(NamedTuple):
    column_dtype: DType
    entries: int
    """In a typical row."""


class Form(NamedTuple):
    """How one sample lies in the caller's array."""

    dtype: DType
    strides: Shape
    sparsity: Sparsity | None = None


@dataclass(frozen=True)
class Feed:
    source: nodes.Input
    form: Form
    valid: tuple[float, float] | None
    whole: bool
    elements: Array
    """In the shape of the node: which of the sample's elements each is, counted in C order."""
    scaling: tuple[Array, ...] = ()

    @classmethod
    def of(cls, source: nodes.Input, form: Form) -> "Feed":
        elements = np.arange(math.prod(source.shape)).reshape(source.shape)
        return cls(source, form, source.valid, source.whole, elements)

    def through(self, node: nodes.Node) -> "Feed | None":
        """The feed of `node`, whose input this one feeds; None if `node` has to be computed."""
        arrays = [self.elements, *self.scaling]
        match node:
            case nodes.Rescale():
                arrays += [np.broadcast_to(array, node.shape) for array in (node.shift, node.scale)]
            case nodes.Reshape():
                arrays = [array.reshape(node.shape) for array in arrays]
            case nodes.Transpose():
                arrays = [array.transpose(node.order) for array in arrays]
            case nodes.Take():
                arrays = [array[list(node.places)] for array in arrays]
            case _:
                return None
        return replace(self, elements=arrays[0], scaling=tuple(arrays[1:]))

    def offsets(self) -> Array:
        """For each element, in bytes from the start of the caller's row."""
        places = np.unravel_index(self.elements.ravel(), self.source.shape or (1,))
        return np.array(self.form.strides or (0,), np.int64) @ np.array(places, np.int64)


def entries_read(node: nodes.Node, forms: Mapping[int, Form], lanes: int) -> int:
    """A row's, for a dense layer on data so sparse that it pays to skip the zeros. Else 0."""
    if not isinstance(node, nodes.Product) or node.window.kernel or node.groups > 1:
        return 0
    read = node.inputs[0]
    x, shift = (read.inputs[0], read.shift) if isinstance(read, nodes.Rescale) else (read, 0)
    if not (isinstance(x, nodes.Input) and (sparsity := forms[x.slot].sparsity)):
        return 0
    entries = sparsity.entries + int(np.count_nonzero(np.broadcast_to(shift, x.shape)))
    return entries if entries * lanes <= x.shape[0] else 0
