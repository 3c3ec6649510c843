"""Losses and metrics of data that is not trained on."""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.arrays import from_batch_first
from canter.compiled.data import Data
from canter.functions.loss import Loss
from canter.memory import Array
from canter.metrics import Metric, Reading, by_name, measure
from canter.training import edge

if TYPE_CHECKING:
    from canter.network import Network


def evaluate(
    network: "Network", x: Any, y: Any, loss: Any, metrics: Any, weights: Any
) -> dict[str, float]:
    named, standing = by_name(metrics), network.standing
    optional = loss is None and standing.objective is None and named
    chosen = None if optional else standing.objective_for(loss).loss
    if y is None:
        return score(network, (edge.batch(network, item) for item in x), chosen, named)
    return score(network, [edge.normalized(edge.pairs(network, x, y, weights)[0])], chosen, named)


def score(
    network: "Network",
    parts: Iterable[Data],
    loss: Loss | None,
    metrics: dict[str, Metric],
    bfloat16: bool = False,
) -> dict[str, float]:
    total, rows, seen = 0.0, 0, []
    for data in parts:
        compiled = network.programs().scoring(network, data, loss, bool(metrics), bfloat16)
        outputs, summed = compiled.run(data)
        total, rows = total + summed, rows + len(data)
        if outputs is not None and data.y is not None:
            seen.append((data.y if data.subset is None else data.y[data.subset], outputs))
    if not rows:
        raise ValueError("There are no batches to evaluate.")
    return ({"loss": total / rows} if loss else {}) | measured(
        network, metrics, seen, loss, compiled.notes["ending"]
    )


def measured(
    network: "Network",
    metrics: dict[str, Metric],
    seen: list[tuple[Array, Array]],
    loss: Loss | None,
    ending: Any,
) -> dict[str, float]:
    """The metrics of pairs of targets and outputs."""
    if not metrics:
        return {}
    y, outputs = seen[0] if len(seen) == 1 else map(np.concatenate, zip(*seen))
    return measure(
        metrics,
        y,
        outputs,
        Reading.of(loss, ending),
        partial(from_batch_first, layout=network.layout),
    )
