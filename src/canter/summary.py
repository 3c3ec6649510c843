"""The table of a network's layers."""

import html
import math
from typing import TYPE_CHECKING

import numpy as np

from canter.arrays import from_batch_first, to_batch_first
from canter.compiled.graphs import traced
from canter.graph.tensor import ShapeError
from canter.layers.base import Layer
from canter.layers.containers import Chain
from canter.memory import Shape

if TYPE_CHECKING:
    from canter.network import Network

_HEADER = ("", "Layer", "Output shape", "Parameters")


class Summary(str):
    """Text that shows itself without quotes, and as a table in notebooks."""

    rows: list[tuple[str, ...]]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return (
                "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
            )

        return (
            f"<table>{line('th', _HEADER)}{''.join(line('td', row) for row in self.rows)}</table>"
        )


def sample_shape_of(network: "Network", given: Shape | int | None) -> Shape | None:
    """Channels first: from the caller's shape, the data last fitted on, or a first Dense layer."""
    if given is not None:
        shape = (given,) if isinstance(given, int) else tuple(given)
        batch = np.empty((*shape, 0) if network.layout == "WHCB" else (0, *shape))
        return to_batch_first(batch, network.layout).shape[1:]
    if network.standing.sample_shape is not None:
        return network.standing.sample_shape
    for _, layer in network.walk():
        if hasattr(layer, "kernel") or type(layer).__name__ in (
            "Columns",
            "Embedding",
            "Reshape",
            "Flatten",
        ):
            return None
        if isinstance(size := vars(layer).get("inputs", vars(layer).get("features")), int):
            return (size,)
    return None


def _count(layer: Layer, trainable: bool = False) -> int:
    return sum(math.prod(p.shape) for p in layer.state(trainable).values() if p.learned)


def _output_shapes(network: "Network", shape: Shape) -> list[str]:
    shapes = []
    for layer in network:
        with traced(Chain(layer), shape, network.programs().trace(unfitted=[])) as (_, output):
            shape = output.shape
        sizes = from_batch_first(np.empty((0, *shape)), network.layout).shape
        shapes.append("(" + ", ".join(str(size or "batch") for size in sizes) + ")")
    return shapes


def summarize(network: "Network", sample_shape: Shape | None) -> Summary:
    shape, shapes = sample_shape_of(network, sample_shape), ["?"] * len(network)
    try:
        shapes = shapes if shape is None else _output_shapes(network, shape)
    except ShapeError:
        if sample_shape is not None:
            raise
    rows: list[tuple[str, ...]] = [
        (
            str(place),
            repr(layer),
            shape,
            f"{_count(layer):,}" + ("" if layer.trainable else " (frozen)"),
        )
        for place, (layer, shape) in enumerate(zip(network, shapes))
    ]
    total, trainable = _count(network), _count(network, True)
    rows.append(("", "Total", "", f"{total:,}"))
    rows += [("", "Trainable", "", f"{trainable:,}")] * (trainable != total)
    widths = [max(map(len, column)) for column in zip(_HEADER, *rows)]
    lines = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "><<>", widths))
        for row in (_HEADER, *rows)
    ]
    rule = "-" * len(lines[0])
    summary = Summary(
        "\n".join([lines[0], rule, *lines[1 : 1 + len(network)], rule, *lines[1 + len(network) :]])
    )
    summary.rows = rows
    return summary
