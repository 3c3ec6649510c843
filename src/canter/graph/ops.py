"""The array operations that layers are composed of, beside those of `Tensor` itself.

Shapes are those of one sample. Channels or features come first.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from canter.formula.expr import leaf, substitute
from canter.formula.tracing import gate
from canter.graph import nodes
from canter.graph.monotony import rises
from canter.graph.tensor import Axes, ShapeError, Tensor
from canter.graph.trace import active
from canter.graph.window import Window
from canter.memory import Array, Shape, plain_integers

__all__ = [
    "batch_sum",
    "concat",
    "convolve",
    "detach",
    "gate",
    "lookup",
    "noise",
    "pool",
    "positions",
    "product",
    "rescale",
    "row_count",
    "softmax",
    "take",
]


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`weight @ x`, for a weight of shape `(outputs, inputs)`."""
    return convolve(x, weight, Window())


def convolve(x: Tensor, weight: Tensor, window: Window, groups: int = 1) -> Tensor:
    """Cross-correlation with a weight of shape `(outputs, channels / groups, *kernel)`."""
    weight, groups = Tensor.lift(weight), int(groups)
    if weight.batched or not x.batched:
        raise ShapeError("a product takes samples and a weight that is the same for all of them")
    if weight.ndim < 2 or weight.shape[2:] != window.kernel or weight.shape[0] % groups:
        raise ShapeError(
            f"a weight of shape {weight.shape} does not suit the kernel {window.kernel}"
        )
    if x.shape[:1] != (weight.shape[1] * groups,):
        raise ShapeError(
            f"a weight of shape {weight.shape} does not suit samples of shape {x.shape}"
        )
    shape = (weight.shape[0], *_slide(window, x.shape))
    return Tensor.of(nodes.Product(shape, True, (x.node(), weight.node()), window, groups))


def pool(x: Tensor, window: Window, kind: Literal["max", "mean"]) -> Tensor:
    """The maximum or the mean of each window, for each channel."""
    if kind not in ("max", "mean"):
        raise ValueError(f'The kind of pooling must be "max" or "mean", but is {kind!r}.')
    shape = (*x.shape[:1], *_slide(window, x.shape))
    if any(max(pair) >= span for pair, span in zip(window.padding, window.spans)):
        raise ShapeError(
            f"the padding {window.padding} must be less than the kernel {window.kernel}"
        )
    node = x.node()
    if kind == "max" and isinstance(node, nodes.Map) and (inner := _only_image(node)):
        # The maximum of a rising function is the function of the maximum, which is less work.
        pooled = pool(Tensor.of(inner), window, kind)
        formula = substitute(node.formula, {leaf(inner): pooled.expr})
        return Tensor(formula, shape, x.batched).stored()
    return Tensor.of(nodes.Pool(shape, x.batched, (node,), window, kind))


def _only_image(node: nodes.Map) -> nodes.Node | None:
    """The one input that differs from place to place, if `node` never falls as that rises."""
    axes = len(node.shape) - 1
    images = [source for source in node.inputs if math.prod(source.shape[-axes:]) > 1]
    alone = len(images) == 1 and (images[0].shape, images[0].batched) == (node.shape, node.batched)
    return images[0] if alone and rises(node.formula, leaf(images[0])) else None


def _slide(window: Window, shape: Shape) -> Shape:
    if not window.is_valid:
        raise ShapeError(
            "expected for each axis a kernel, a stride and a dilation of at least 1, "
            f"and a pair of paddings of at least 0, but got {window}"
        )
    if len(shape) != 1 + len(window.kernel):
        raise ShapeError(
            f"expected samples with {1 + len(window.kernel)} axes, but got shape {shape}"
        )
    sizes = window.output(shape[1:])
    if any(size < 1 for size in sizes):
        raise ShapeError(
            f"the kernel spans {window.spans}, which is larger than the padded input, "
            f"{window.padded(shape[1:])}. Use a smaller kernel, or more padding"
        )
    return sizes


def lookup(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`. Indices must be the network's input, or columns of it, to stay exact."""
    table = Tensor.lift(table)
    if not nodes.is_picked(indices.node()):
        raise ShapeError(
            "indices must come straight from the input, through Columns or Reshape at most"
        )
    if table.ndim != 2 or table.batched:
        raise ShapeError(f"expected a table of shape (count, size), but got {table.shape}")
    shape = (*indices.shape, table.shape[1])
    return Tensor.of(nodes.Lookup(shape, True, (table.node(), indices.node())))


def take(x: Tensor, places: Sequence[int]) -> Tensor:
    """`x[places]`, along the first axis."""
    x, places = Tensor.lift(x), plain_integers(places)
    if not x.shape or not places or not all(-x.shape[0] <= place < x.shape[0] for place in places):
        raise ShapeError(f"cannot take {list(places)} from samples of shape {x.shape}")
    picked = tuple(place % x.shape[0] for place in places)
    return Tensor.of(nodes.Take((len(picked), *x.shape[1:]), x.batched, (x.node(),), picked))


def concat(parts: Sequence[Tensor]) -> Tensor:
    """The parts joined along the first axis."""
    parts = [Tensor.lift(part) for part in parts]
    shapes = [part.shape for part in parts]
    if not all(shapes) or len({shape[1:] for shape in shapes}) != 1:
        raise ShapeError(f"cannot join samples of shapes {shapes}. Flatten() makes each a vector")
    shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    batched = any(part.batched for part in parts)
    return Tensor.of(nodes.Concat(shape, batched, tuple(part.node() for part in parts)))


def rescale(x: Tensor, shift: Array, scale: Array) -> Tensor:
    """`(x - shift) * scale`. The network's own input is rescaled before it is rounded."""
    if not nodes.is_picked(x.node()):
        return (x - shift) * scale  # type: ignore[no-any-return]
    shift, scale = np.array(shift, np.float64), np.array(scale, np.float64)
    return Tensor.of(nodes.Rescale(x.shape, True, (x.node(),), shift, scale))


def detach(x: Tensor) -> Tensor:
    """The same values, which the backward pass takes for constants."""
    return Tensor.of(nodes.Detach(x.shape, x.batched, (x.node(),)))


def noise(shape: Shape) -> Tensor:
    """Uniform numbers in [0, 1), new for each row and each step."""
    trace = active()
    trace.draws += 1
    stream = Tensor.lift([trace.draws]).node()
    return Tensor.of(nodes.Noise(plain_integers(shape), True, (stream,)))


def positions(length: int) -> Tensor:
    """0, 1, …, length - 1."""
    return Tensor.of(nodes.Position(plain_integers(length), False, ()))


def batch_sum(x: Any, axis: Axes = (), keepdims: bool = False) -> Tensor:
    """The sum over the rows of the batch, and over the sample's axes `axis`."""
    return real_rows_only(x).reduce("add", axis, keepdims, over_batch=True)


def real_rows_only(x: Any) -> Tensor:
    """0 in the rows that only fill up a vector."""
    real = Tensor.of(active().known.setdefault("real", nodes.RealRow((), True, ())))
    return np.where(real > 0, x, 0)  # type: ignore[return-value]


def row_count() -> Tensor:
    """The number of rows in the batch."""
    return batch_sum(1) if active().distributed else Tensor.of(nodes.RowCount((), False, ()))


def softmax(x: Tensor) -> Any:
    """Along the first axis."""
    x = x.stored()
    grown = np.exp(x - detach(x.max(0, keepdims=True))).stored()
    return grown * (1 / grown.sum(0, keepdims=True)).stored()
