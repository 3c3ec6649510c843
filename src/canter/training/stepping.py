"""One step at a time, for users' own loops and for iterables of batches."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from canter.compiled.data import Data, blame
from canter.compiled.graphs import Objective
from canter.compiled.passes import batch_size
from canter.compiled.programs import remembered
from canter.compiled.trainer import Trainer
from canter.memory import Array
from canter.optimizers.base import Optimizer
from canter.training import edge
from canter.training.divergence import Diverged, DivergenceError, advice

if TYPE_CHECKING:
    from canter.network import Network


class _Shortcut(NamedTuple):
    """What the last step with arrays of the same form has worked out."""

    loss: Any
    objective: Objective
    trainer: Trainer
    optimizer: Optimizer


def step(network: "Network", x: Any, y: Any, loss: Any, optimizer: Any) -> float:
    standing, programs = network.standing, network.programs()
    plain = type(x) is np.ndarray is type(y)
    key = plain and (x.shape, x.strides, x.dtype, y.shape, y.strides, y.dtype)
    optimizer = optimizer or standing.optimizer
    known = programs.shortcuts.get(key)
    try:
        if (
            known
            and known.optimizer is optimizer
            and known.trainer.revision == optimizer.revision
            and (
                (known.loss is loss and loss is not None)
                or (loss is None and known.objective is standing.objective)
            )
        ):
            return take_step(network, known.trainer, known.objective, optimizer, (x, x, y)) / len(x)
        objective, optimizer = standing.objective_for(loss), standing.optimizer_for(optimizer)
        data = edge.pairs(network, x, y)[0]
        trainer = programs.trainer(network, data, batch_size(len(data)), objective, optimizer)
        total = take_step(network, trainer, objective, optimizer, data.arguments()[:3])
    except Diverged:
        raise DivergenceError(
            f"The loss is not finite, so this step was not taken. {advice(optimizer)}"
        ) from None
    for parameter in trainer.parameters.values():
        parameter.pristine = False
    if data.x is x and data.y is y:
        programs.shortcuts.pop(key, None)
        remembered(
            programs.shortcuts, key, lambda: _Shortcut(loss, objective, trainer, optimizer), 512
        )
    return total / len(data)


def take_step(
    network: "Network",
    trainer: Trainer,
    objective: Objective,
    optimizer: Optimizer,
    arrays: tuple[Array, ...],
) -> float:
    """Gives the summed loss."""
    standing = network.standing
    done, total = trainer.step(optimizer, objective, standing.seed, standing.steps, arrays)
    if done < 0:
        blame(trainer.program, Data(arrays[0], *arrays[2:]), network.dtype)
    if not done:
        raise Diverged
    standing.steps += 1
    standing.objective, standing.optimizer = objective, optimizer
    return total
