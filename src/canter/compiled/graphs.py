"""The graphs of a network: forward, with a loss, with gradients, and with an update."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from canter.compiled.data import Data
from canter.formula.expr import Expr, leaf, steady_parts, substitute_all, walk
from canter.functions.loss import Loss
from canter.graph import nodes, ops
from canter.graph.backward import backward
from canter.graph.tensor import Tensor
from canter.graph.trace import INPUT, WEIGHT, Trace, active, tracing
from canter.layers.base import Layer
from canter.memory import Shape
from canter.optimizers.base import Optimizer, Rule
from canter.parameter import Parameter

FINITE = (-math.inf, math.inf)
_ONE_SUM = 2048


@dataclass(frozen=True)
class Objective:
    """A loss, and how a batch's rows and the weights enter it. The defaults are PyTorch's way.

    A batch's loss is `(scale · Σ weight · row loss + penalty / 2 · Σ W²) / count`, where W are
    the parameters with more than one axis.
    """

    loss: Loss
    scale: float = 1.0
    penalty: float | None = None
    count_weights: bool = False
    """The count is the sum of the batch's sample weights, not its number of rows."""

    @property
    def key(self) -> tuple[Any, ...]:
        return self.loss.key, self.scale, self.penalty is None, self.count_weights


@dataclass
class Settings:
    """The numbers that Python works out for each step: formulas of settings and step counts."""

    columns: dict[tuple[Expr, int | None], nodes.Setting] = field(default_factory=dict)
    """A formula that reads "steps" comes with the place of a parameter whose steps it means."""

    def column(self, formula: Expr, clock: int | None = None) -> Tensor:
        key = (formula, clock if leaf("steps") in walk(formula) else None)
        fresh = nodes.Setting((), False, (), len(self.columns))
        return Tensor.of(self.columns.setdefault(key, fresh))

    def named(self, name: str) -> Tensor:
        return self.column(leaf(("setting", name)))


@contextmanager
def traced(
    layer: Layer, shape: Shape, trace: Trace, checked: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """The input and the output, with the graph open for more."""
    with tracing(trace):
        x = Tensor.of(nodes.Input(shape, True, (), INPUT, FINITE if checked else None))
        if not x.size:
            raise ValueError(f"x has no features: its samples have shape {shape}.")
        yield x, layer.forward(x).stored()


def row_weights(data: Data) -> Any:
    if data.weights is None:
        return 1
    return Tensor.of(nodes.Input((), True, (), WEIGHT, (0, math.inf)))


def summed_loss(loss: Loss, output: Tensor, data: Data, scale: float = 1) -> Tensor:
    """The weighted sum of the rows' losses."""
    assert data.y is not None
    elements = loss.elements(output, loss.target(data.y.shape[1:], output.shape))
    weights = row_weights(data)
    if data.weights is not None:  # a row without weight may have any loss, even an infinite one
        elements = np.where(weights > 0, elements, 0)
    return ops.batch_sum(elements * (weights * (scale / elements.size)), None)


def _sum_of_squares(tensors: Iterable[Any]) -> Any:
    """A large one's rows are summed first: side by side, and by the threads that hold them."""
    squares = (tensor * tensor for tensor in tensors)
    parts = (s.sum(range(1, s.ndim)) if s.size > _ONE_SUM else s for s in squares)
    return reduce(add, (part.sum() for part in parts))


def loss_and_gradients(
    objective: Objective,
    total: Tensor,
    data: Data,
    parameters: Mapping[str, Parameter],
    settings: Settings,
) -> tuple[nodes.Node, dict[str, Tensor]]:
    """From the `summed_loss`: the batch's loss times its rows, and the gradients of the loss."""
    rows = ops.row_count()
    weighted = objective.count_weights and data.weights is not None
    # A batch without weight has no loss either, whatever it is divided by.
    count: Any = ops.batch_sum(row_weights(data)) if weighted else rows
    count = np.where(count > 0, count, 1) if weighted else count
    penalized = {}
    if objective.penalty is not None:
        penalized = {key: p.tensor() for key, p in parameters.items() if len(p.shape) > 1}
    reported: Any = total
    if penalized:
        reported += settings.named("penalty") / 2 * _sum_of_squares(penalized.values())
    report = (reported * (rows / count) if weighted else reported).node()
    found = backward(total.node(), 1, [parameter.stored() for parameter in parameters.values()])
    gradients = {key: found[parameter.stored()] for key, parameter in parameters.items()}
    for key, weight in penalized.items():
        gradients[key] += settings.named("penalty") * weight
    return report, {key: gradient * (1 / count) for key, gradient in gradients.items()}


def add_updates(
    optimizer: Optimizer,
    rule: Rule,
    parameters: Mapping[str, Parameter],
    gradients: dict[str, Any],
    settings: Settings,
) -> None:
    """Assign the new weights and the optimizer's new state."""
    if optimizer.clip_norm is not None:
        norm = np.sqrt(_sum_of_squares(gradients.values()))
        factor: Any = np.minimum(settings.named("clip_norm") / (norm + 1e-6), 1)
        gradients = {key: gradient * factor.stored() for key, gradient in gradients.items()}
    uniform = steady_parts(rule.results, lambda name: name == "steps" or name[0] == "setting")
    for (key, parameter), clock in zip(parameters.items(), optimizer.clocks(parameters.values())):
        memory = optimizer.memory[parameter]
        targets = [parameter, *memory.arrays.values()]
        known = {leaf("weight"): parameter.tensor(), leaf("gradient"): gradients[key].stored()}
        known |= {leaf(("state", name)): state.tensor() for name, state in memory.arrays.items()}
        known |= {part: settings.column(part, clock) for part in uniform}
        replacements = {old: new.expr for old, new in known.items()}
        for target, result in zip(targets, substitute_all(rule.results, replacements)):
            value = Tensor(result, parameter.shape, False)
            active().assignments[target.stored()] = value.node()
