"""How far a network's training has come, and snapshots of it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from canter.compiled.graphs import Objective
from canter.functions.losses import as_loss
from canter.memory import Array, Shape
from canter.optimizers.base import Optimizer
from canter.optimizers.rules import Adam
from canter.parameter import Parameter
from canter.training.history import History

if TYPE_CHECKING:
    from canter.network import Network
    from canter.training.options import Call


@dataclass
class Standing:
    seed: int
    objective: Objective | None = None
    optimizer: Optimizer | None = None
    epoch: int = 0
    """Counted over all calls of `fit`. It picks the order of the rows."""
    place: int = 0
    """The steps done in this epoch."""
    partial: float = 0.0
    """Their summed loss."""
    steps: int = 0
    """Counted over all calls and optimizers. It picks the random layers' draws."""
    draws: int = 0
    """Calls with `training=True`."""
    columns: list[str] | None = None
    """Of the frame that the network was fitted on."""
    sample_shape: Shape | None = None
    """Of that data, channels first."""

    @classmethod
    def new(cls, seed: int | None) -> "Standing":
        return cls((int.from_bytes(os.urandom(8)) if seed is None else seed) % (1 << 63))

    def start_epoch(self) -> None:
        self.epoch, self.place, self.partial = self.epoch + 1, 0, 0.0

    def objective_for(self, loss: Any) -> Objective:
        if isinstance(loss, Objective):
            return loss
        if loss is not None:
            return Objective(as_loss(loss))
        if self.objective is None:
            raise ValueError(
                "A loss is needed the first time, such as loss=ct.mse or loss=ct.cross_entropy."
            )
        return self.objective

    def optimizer_for(self, optimizer: Any) -> Optimizer:
        if optimizer is None:
            return self.optimizer or Adam(0.001)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer must be an object such as ct.Adam(0.001), not {optimizer!r}."
            )
        return optimizer


@dataclass
class Snapshot:
    """Everything that training changes."""

    standing: Standing
    arrays: dict[Parameter, Array]
    pristine: set[Parameter]
    optimizer_steps: int
    missed: dict[Parameter, int]

    @classmethod
    def of(
        cls, network: "Network", optimizer: Optimizer | None, own: list[Parameter]
    ) -> "Snapshot":
        """With the arrays themselves, for these parameters and the optimizer's state of them."""
        memory = optimizer.memory if optimizer else {}
        if optimizer:
            optimizer.settle()
        kept = [*own, *(state for p in own if p in memory for state in memory[p].arrays.values())]
        return cls(
            Standing(**vars(network.standing)),
            {parameter: parameter.array for parameter in kept},
            {parameter for parameter in own if parameter.pristine},
            optimizer.steps if optimizer else 0,
            {parameter: remembered.missed for parameter, remembered in memory.items()},
        )

    @classmethod
    def take(cls, call: "Call", new: Iterable[Parameter] = ()) -> "Snapshot":
        """With copies. Frozen layers are left out, unless a callback might thaw them.

        So is the optimizer's state of parameters that are `new` to it, which `restore` makes anew.
        """
        network, programs = call.network, call.network.programs()
        now = cls.of(network, call.optimizer, programs.parameters(network, not call.calls_back))
        for parameter in new:
            del now.missed[parameter]
            for state in call.optimizer.memory[parameter].arrays.values():
                del now.arrays[state]
        for parameter, array in now.arrays.items():
            copy = programs.spare.pop(parameter, None)
            if copy is None or copy.dtype != array.dtype:
                copy = array.copy()
            else:
                copy[...] = array
            now.arrays[parameter] = copy
        return now

    def release(self, network: "Network") -> None:
        """Leave the memory to the next snapshot. This one is of no more use."""
        network.programs().spare, self.arrays = self.arrays, {}

    def restore(self, network: "Network", optimizer: Optimizer | None) -> None:
        vars(network.standing).update(vars(self.standing))
        for parameter, values in self.arrays.items():
            parameter.assign(values)
            parameter.pristine = parameter in self.pristine
        if optimizer:
            later = self._forget_later_parameters(network, optimizer)
            optimizer.rewind(self.optimizer_steps, self.missed | later)

    def _forget_later_parameters(
        self, network: "Network", optimizer: Optimizer
    ) -> dict[Parameter, int]:
        """Reset the state of those that the optimizer had not met yet. Gives their missed steps."""
        later = {}
        for key, parameter in network.state().items():
            if parameter in optimizer.memory and parameter not in self.missed:
                later[parameter] = self.optimizer_steps
                for name, state in optimizer.memory[parameter].arrays.items():
                    state.array[...] = optimizer.initial_state(name, key)
        return later


@dataclass
class Run:
    """What one call of `fit` has done so far: what a checkpoint holds, beside the network."""

    history: History
    best: Snapshot | None = None
    stopped: bool = False
    first_epoch: int = 0
    """The network's count of epochs when the call began."""
