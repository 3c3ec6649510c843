"""How a batch is laid out and cut up. Shapes alone decide, so sums never depend on the threads."""

import math
from dataclasses import dataclass

from canter.codegen.target import Target
from canter.graph import nodes
from canter.graph.trace import Graph
from canter.memory import round_up

_MOST_SHARDS = 64
_SHARD_OVERHEAD = 0.06
"""The share of a step that may go into keeping and adding up the shards' own gradients."""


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

    @property
    def chunk(self) -> int:
        return self.panel * self.panels


def candidates(graph: Graph, rows: int, target: Target) -> list[Batching]:
    """The batchings worth estimating for batches of `rows`."""
    lanes, order = target.lanes(graph.dtype), graph.nodes()
    options = []
    if rows > lanes // 8:
        spatial = any(
            isinstance(node, nodes.Product | nodes.Pool) and node.window.kernel for node in order
        )
        options.append(
            _cut(
                graph,
                order,
                rows,
                target,
                True,
                [lanes * v for v in ([1] if spatial else [4, 2, 3, 1])],
            )
        )
    if round_up(rows, lanes) > 1.25 * rows:
        options.append(
            _cut(
                graph,
                order,
                rows,
                target,
                False,
                [rows if rows <= 8 else -(-rows // -(-rows // 6))],
            )
        )
    return options


def _cut(
    graph: Graph,
    order: list[nodes.Node],
    rows: int,
    target: Target,
    in_lanes: bool,
    panels: list[int],
) -> Batching:
    size, shards = (
        (rows, 1) if _is_coupled(order) or not in_lanes else _chunk_size(graph, order, rows, target)
    )
    lanes = target.lanes(graph.dtype)
    # A tile of one vector has to load a weight for each multiplication.
    panel = min(panels, key=lambda panel: round_up(size, panel) * (1.15 if panel == lanes else 1))
    count = -(-size // panel)
    chunks = -(-rows // (count * panel))
    return Batching(in_lanes, panel, count, min(shards, chunks), chunks)


def _is_coupled(order: list[nodes.Node]) -> bool:
    """Whether some row's values depend on a sum over all rows."""
    after_sum: set[nodes.Node] = set()
    for node in order:
        if nodes.sums_rows(node) or not after_sum.isdisjoint(node.inputs):
            after_sum.add(node)
    return any(node.batched for node in after_sum)


def _chunk_size(
    graph: Graph, order: list[nodes.Node], rows: int, target: Target
) -> tuple[int, int]:
    """Rows in a chunk, and the most shards."""
    lanes, cache = target.lanes(graph.dtype), target.second_cache // graph.dtype.itemsize
    products = [node for node in order if isinstance(node, nodes.Product)]
    values = sum(
        math.prod(node.shape)
        for node in order
        if isinstance(node, nodes.Product | nodes.Input | nodes.Lookup)
    )
    work = 8 * values + sum(math.prod(node.inputs[1].shape + node.shape[1:]) for node in products)
    weights = sum(math.prod(node.inputs[1].shape) for node in products)
    summed = sum(math.prod(node.shape) for node in order if nodes.sums_rows(node))
    # Each chunk reads all the weights and adds to all the sums: slowly, if they leave the cache.
    per_chunk = (weights + 3 * summed) * (1 if weights + 3 * summed < cache else 3)
    least = round_up(
        math.ceil(per_chunk / (work * (1.5 if summed > 1 else 0.5) * _SHARD_OVERHEAD + 1)), lanes
    )
    least = max(least, round_up(16_000 * lanes // (work + 1), lanes))  # a few microseconds
    shards = 1
    while 2 * shards <= _MOST_SHARDS and rows >= 2 * shards * least:
        shards *= 2
    fitting = max(cache // 4 // (values * (2 if summed > 1 else 1) + 1), least)
    chunks = shards * max(round(rows / shards / fitting), 1)
    return -(-rows // chunks), shards
