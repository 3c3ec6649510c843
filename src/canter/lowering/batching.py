"""How a batch is laid out and cut up. Shapes alone decide, so sums never depend on the threads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from canter.codegen.target import Target
from canter.graph import nodes
from canter.graph.trace import Graph
from canter.lowering.feeds import Form, entries_read
from canter.memory import round_up

_MOST_SHARDS = 64
_OVERHEAD = 0.025
"""The share of the time that may go into what each chunk costs whatever its rows."""
_SPLIT_CYCLES = 20_000
"""The least work that is worth two shards."""
_WIDE_INPUTS = 512
_WIDEST_PANEL = 16
"""In vectors."""
_CHUNK_START = 600
"""Cycles to start a chunk's kernels."""


@dataclass(frozen=True)
class Batching:
    """A batch is cut into `shards`, a shard into chunks, and a chunk into `panels` of `panel` rows.

    Teams of threads take whole shards, each with sums of its own. One chunk is in memory at a time.
    """

    in_lanes: bool
    """Samples lie side by side in the vector lanes. Otherwise each is a row of its own."""
    panel: int
    panels: int
    shards: int
    chunks: int
    rows: int
    """In one chunk, unless it is a batch's last."""

    @property
    def chunk(self) -> int:
        return self.panel * self.panels


def candidates(
    graph: Graph, forms: Mapping[int, Form], rows: int, target: Target
) -> list[Batching]:
    """The batchings worth estimating for batches of `rows`."""
    lanes, options = target.lanes(graph.dtype), []
    if rows > lanes // 8:
        options.append(_in_lanes(graph, forms, rows, target))
    if round_up(rows, lanes) > 1.25 * rows:
        panels = 1 if rows <= 8 else -(-rows // 6)
        options.append(Batching(False, -(-rows // panels), panels, 1, 1, rows))
    return options


def _in_lanes(graph: Graph, forms: Mapping[int, Form], rows: int, target: Target) -> Batching:
    lanes, order = target.lanes(graph.dtype), graph.nodes()
    load = _Load.of(order, forms, lanes)
    size, shards = (rows, 1) if _is_coupled(order) else _cut(load, rows, graph, target)
    windows = (node.window for node in order if isinstance(node, nodes.Product | nodes.Pool))
    vectors = -(-size // lanes)
    # Images have places to fill a tile with, and stay in the cache longer in narrow panels.
    images = any(window.kernel for window in windows)
    widths = [1] if images else [4, 2, 3, 1, *[vectors] * (4 < vectors <= _WIDEST_PANEL)]

    def effort(width: int) -> float:
        """The rows computed in all, and by the busiest thread. Tiles fit middling panels best."""
        busiest = round_up(size, width * lanes) * rows / size
        misfit = 1.15 if width == 1 else 1.03 if width > 4 else 1
        return (round_up(rows, width * lanes) + busiest) * misfit

    panel = min(widths, key=effort) * lanes
    panels = -(-size // panel)
    chunks = -(-rows // (panels * panel))
    # Where that takes no more panels, chunks are of one length, so that threads end together.
    evenly = chunks * panels == -(-rows // panel)
    length = -(-rows // chunks) if evenly else panels * panel
    return Batching(True, panel, panels, min(shards, chunks), chunks, length)


def is_wide(node: nodes.Node) -> bool:
    """Whether it is a dense layer with very many inputs, and far fewer outputs."""
    if not isinstance(node, nodes.Product) or node.window.kernel:
        return False
    outputs, inputs = node.inputs[1].shape
    return inputs >= max(_WIDE_INPUTS, 4 * outputs)


def _is_coupled(order: list[nodes.Node]) -> bool:
    """Whether some row's values depend on a sum over all rows."""
    after_sum: set[nodes.Node] = set()
    for node in order:
        if nodes.sums_rows(node) or not after_sum.isdisjoint(node.inputs):
            after_sum.add(node)
    return any(node.batched for node in after_sum)


class _Load(NamedTuple):
    """What a graph asks of the machine, in elements and multiplications."""

    values: int
    """That each row keeps."""
    passed: int
    """Those of them that would pass between threads which share a chunk."""
    work: int
    """For each row."""
    weights: int
    sums: int
    """Over all rows."""

    @classmethod
    def of(cls, order: list[nodes.Node], forms: Mapping[int, Form], lanes: int) -> "_Load":
        def size(*kinds: type) -> int:
            return sum(math.prod(node.shape) for node in order if isinstance(node, kinds))

        sparse = {node: count for node in order if (count := entries_read(node, forms, lanes))}
        products = [n for n in order if isinstance(n, nodes.Product) and n not in sparse]
        values = size(nodes.Product, nodes.InputGradient, nodes.Input, nodes.Lookup) + 1
        values -= max((node.inputs[0].shape[0] for node in sparse), default=0)
        wide = (node.inputs[0] for node in products if is_wide(node))
        private = sum(x.shape[0] for x in wide if nodes.is_picked(x))
        work = sum(math.prod(node.inputs[1].shape + node.shape[1:]) for node in products)
        work += sum(count * node.shape[0] * lanes for node, count in sparse.items())
        sums = sum(math.prod(node.shape) for node in order if nodes.sums_rows(node))
        weights = sum(math.prod(node.inputs[1].shape) for node in products)
        return cls(
            values, values - private, 8 * values + work * (3 if sums > 2 else 1), weights, sums
        )


def _cut(load: _Load, rows: int, graph: Graph, target: Target) -> tuple[int, int]:
    """The rows in a chunk, and the most shards."""
    lanes, cache = target.lanes(graph.dtype), target.second_cache // graph.dtype.itemsize
    # Each chunk reads all weights and adds to all sums: slowly, once they leave the cache.
    held = load.weights + 3 * load.sums
    fixed = held * (1 if held < cache // 2 else 4) + _CHUNK_START * lanes
    least = round_up(math.ceil(2 * fixed / (load.work * _OVERHEAD)), lanes)
    # Without shards it is the values that pass between cores, and with them the sums.
    halved = rows * load.passed > 2 * load.sums and rows * load.work > _SPLIT_CYCLES * 2 * lanes
    shards = 2 if halved and rows >= 2 * lanes else 1
    while 2 * shards <= _MOST_SHARDS and rows >= 2 * shards * least:
        shards *= 2
    fitting = max(cache // 4 // load.values, least)
    chunks = shards * max(round(rows / shards / fitting), 1)
    return -(-rows // chunks), shards
