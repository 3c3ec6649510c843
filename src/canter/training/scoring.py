"""Losses and metrics of data that is not trained on."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.compiled.data import Data
from canter.compiled.losses import check_outputs
from canter.functions.loss import Loss
from canter.memory import Array
from canter.metrics import Metric, Reading, by_name, measure
from canter.training import edge
from canter.training.company import ALONE, Company
from canter.training.splitting import normalized, weight_of

if TYPE_CHECKING:
    from canter.network import Network


def evaluate(
    network: "Network", x: Any, y: Any, loss: Any, metrics: Any, weights: Any
) -> dict[str, float]:
    named, standing = by_name(metrics), network.standing
    optional = loss is None and standing.objective is None and named
    chosen = None if optional else standing.objective_for(loss).loss
    if y is not None:
        data = normalized(edge.pairs(network, x, y, weights)[0])
        return score(network, [data], chosen, named)
    if weights is not None:
        raise ValueError("sample_weight needs arrays. Give each batch as (x, y, weights).")
    return score(network, (edge.batch(network, item) for item in x), chosen, named)


def score(
    network: "Network",
    parts: Iterable[Data],
    loss: Loss | None,
    metrics: dict[str, Metric],
    bfloat16: bool = False,
    company: Company = ALONE,
    lenient: bool = False,
) -> dict[str, float]:
    """The weighted mean loss, and the metrics, over the parts of all processes.

    If `lenient`, outputs that the loss is not defined for give NaN and no error.
    """
    total, weight, seen, compiled = 0.0, 0.0, [], None
    for data in parts:
        compiled = network.programs().scoring(network, data, loss, bool(metrics), bfloat16)
        outputs, summed = compiled.run(data)
        if loss and not (lenient or math.isfinite(summed)):
            blame_outputs(network, data, loss)
        total, weight = total + summed, weight + weight_of(data)
        if outputs is not None and data.y is not None:
            # A loader may fill the same array again for its next batch.
            seen.append((data.y.copy() if data.subset is None else data.y[data.subset], outputs))
    if compiled is None:
        raise ValueError("There are no batches to evaluate.")
    if company.size > 1:
        total, weight = map(sum, zip(*company.gather((total, weight))))
    if not weight:
        raise ValueError("The weights of all rows are 0.")
    scores = {"loss": total / weight} if loss else {}
    if metrics:
        reading = Reading(loss, compiled.notes["ending"], network.layout)
        scores |= measured(metrics, seen, reading, company)
    return scores


def blame_outputs(network: "Network", data: Data, loss: Loss) -> None:
    """After a loss that was not finite: raise if the cause is an output that it cannot take."""
    if not loss.need:
        return
    shape = network.programs().output_shape(network, data.x.shape[1:])
    for block in data.blocks(np.empty((1, *shape))):
        rows = Data(data.x, subset=data.numbers(block))
        outputs = network.programs().forward(network, rows).run(rows)[0]
        assert outputs is not None
        check_outputs(loss, outputs, data.numbers(block))


def measured(
    metrics: dict[str, Metric], seen: list[tuple[Array, Array]], reading: Reading, company: Company
) -> dict[str, float]:
    """The metrics of all processes' pairs of targets and outputs."""
    pairs = [pair for own in company.gather(seen) for pair in own]
    y, outputs = pairs[0] if len(pairs) == 1 else map(np.concatenate, zip(*pairs))
    return measure(metrics, y, outputs, reading)
