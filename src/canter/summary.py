"""The table of a network's layers."""

import html
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from canter import checks
from canter.arrays import from_batch_first, to_batch_first
from canter.compiled.graphs import traced
from canter.functions.activator import Activation
from canter.graph.tensor import ShapeError
from canter.layers.base import Layer
from canter.layers.containers import Chain
from canter.layers.dense import Dense
from canter.layers.normalization import BatchNorm, LayerNorm, Standardize
from canter.layers.shapes import Dropout
from canter.memory import Shape

if TYPE_CHECKING:
    from canter.network import Network

Row = tuple[str, ...]

_HEADER = ("", "Layer", "Output shape", "Parameters")


class Summary(str):
    """Text that shows itself without quotes, and as a table in notebooks."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        rows = "".join(_html_row("td", row) for row in self.rows)
        return f"<table>{_html_row('th', _HEADER)}{rows}</table>"


def _html_row(tag: str, cells: Row) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def sample_shape_of(network: "Network", given: Shape | int | None) -> Shape | None:
    """Channels first: from the caller's shape, the data last fitted on, or a first Dense layer."""
    if given is not None:
        sizes = given if isinstance(given, tuple | list) else (given,)
        shape = [checks.whole(size, "Each length of sample_shape") for size in sizes]
        batch = np.empty((*shape, 0) if network.layout == "WHCB" else (0, *shape))
        return to_batch_first(batch, network.layout).shape[1:]
    if network.standing.sample_shape is not None:
        return network.standing.sample_shape
    # These layers keep their input's shape, or hand it to their first inner layer.
    passing = (Chain, Activation, Dropout, Standardize, BatchNorm, LayerNorm)
    first = next((layer for _, layer in network.walk() if not isinstance(layer, passing)), None)
    flat = isinstance(first, Dense) or not (first is None or first.is_builtin())
    size = getattr(first, "inputs", None) or getattr(first, "features", None)
    return (size,) if flat and isinstance(size, int) else None


def _count(layer: Layer, trainable: bool = False) -> int:
    return sum(math.prod(p.shape) for p in layer.state(trainable).values() if p.learned)


def _shown_count(layer: Layer, trainable: bool = False) -> str:
    """A question mark stands for weights whose size is not known yet."""
    count = _count(layer, trainable)
    if all(inner._built for _, inner in layer.walk(trainable)):
        return f"{count:,}"
    return f"{count:,} + ?" if count else "?"


def _output_shapes(network: "Network", shape: Shape) -> list[str]:
    with traced(network, shape, network.programs().trace(unfitted=[])):
        pass  # an error names its place in the whole network
    shapes = []
    for layer in network:
        with traced(Chain(layer), shape, network.programs().trace(unfitted=[])) as (_, output):
            shape = output.shape
        sizes = from_batch_first(np.empty((0, *shape)), network.layout).shape
        shapes.append("(" + ", ".join(str(size or "batch") for size in sizes) + ")")
    return shapes


def _layer_rows(network: "Network", sample_shape: Shape | None) -> Iterator[Row]:
    shape, shapes = sample_shape_of(network, sample_shape), ["?"] * len(network)
    try:
        shapes = shapes if shape is None else _output_shapes(network, shape)
    except ShapeError:
        if sample_shape is not None:
            raise
    for place, (layer, output) in enumerate(zip(network, shapes)):
        frozen = " (frozen)" if _count(layer) and not layer.trainable else ""
        yield str(place), repr(layer), output, _shown_count(layer) + frozen


def summarize(network: "Network", sample_shape: Shape | None) -> Summary:
    layers = list(_layer_rows(network, sample_shape))
    totals: list[Row] = [("", "Total", "", _shown_count(network))]
    if _count(network, trainable=True) != _count(network):
        totals.append(("", "Trainable", "", _shown_count(network, trainable=True)))
    widths = [max(map(len, column)) for column in zip(_HEADER, *layers, *totals)]

    def line(row: Row) -> str:
        return "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "><<>", widths))

    rule = "-" * len(line(_HEADER))
    summary = Summary(
        "\n".join([line(_HEADER), rule, *map(line, layers), rule, *map(line, totals)])
    )
    summary.rows = layers + totals
    return summary
