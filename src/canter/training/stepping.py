"""One step at a time, for users' own loops."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from canter.caches import remembered
from canter.compiled.data import Data, blame
from canter.compiled.graphs import Objective
from canter.compiled.passes import batch_size
from canter.compiled.trainer import Trainer
from canter.functions.loss import Loss
from canter.memory import Array
from canter.optimizers.base import Optimizer
from canter.sparse import Table
from canter.training import edge
from canter.training.divergence import DivergenceError, advice
from canter.training.scoring import blame_outputs

if TYPE_CHECKING:
    from canter.network import Network


class _Plan(NamedTuple):
    """What the last step with arrays of the same form has worked out."""

    loss: Any
    objective: Objective
    trainer: Trainer
    optimizer: Optimizer


def step(network: "Network", x: Any, y: Any, loss: Any, optimizer: Any) -> float:
    standing, programs = network.standing, network.programs()
    plain = type(x) is np.ndarray is type(y)
    key = plain and (x.shape, x.strides, x.dtype, y.shape, y.strides, y.dtype)
    known: _Plan | None = programs.shortcuts.get(key)
    if (
        known
        and known.optimizer is (optimizer or standing.optimizer)
        and known.trainer.revision == known.optimizer.revision
        and (known.objective is standing.objective if loss is None else known.loss is loss)
    ):
        return _take(network, known, x, (x, x, y))
    objective, optimizer = standing.objective_for(loss), standing.optimizer_for(optimizer)
    data = edge.pairs(network, x, y)[0]
    trainer = programs.trainer(network, data, batch_size(len(data)), objective, optimizer)
    # A plain function may read variables that change, so it has to be traced for each step.
    steady = loss if isinstance(loss, Loss | Objective | str) else None
    plan = _Plan(steady, objective, trainer, optimizer)
    mean = _take(network, plan, data.x, data.arguments()[:3])
    edge.remember_columns(network, x)
    edge.hand_down_columns(network)
    standing.sample_shape = data.x.shape[1:]
    for parameter in trainer.parameters.values():
        parameter.pristine = False
    if data.x is x and data.y is y:
        programs.shortcuts.pop(key, None)
        remembered(programs.shortcuts, key, lambda: plan, 512)
    return mean


def _take(network: "Network", plan: _Plan, x: Table, arrays: tuple[Array, ...]) -> float:
    standing, (_, objective, trainer, optimizer) = network.standing, plan
    before = optimizer.steps
    try:
        done, total = trainer.step(optimizer, objective, standing.seed, standing.steps, arrays)
    finally:
        if optimizer.steps > before:
            standing.steps += 1
            standing.objective, standing.optimizer = objective, optimizer
    if done > 0:
        return total / len(arrays[0])
    data = Data(x, arrays[2], columns=edge.columns(network))
    if done < 0:
        blame(trainer.program, data, network.dtype)
    blame_outputs(network, data, objective.loss)
    raise DivergenceError(
        f"The loss is not finite, so this step was not taken. {advice(optimizer, objective.loss)}"
    )
