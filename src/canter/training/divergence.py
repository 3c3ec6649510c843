"""Noticing that training has blown up, and keeping a state to go back to."""

import math
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from canter.optimizers.base import Optimizer
from canter.schedules import rates
from canter.training.standing import Snapshot

if TYPE_CHECKING:
    from canter.network import Network

_BLOW_UP = 1e6
"""An epoch's loss that is this many times the first one's, and as many times 1, has blown up."""
_SNAPSHOT_SECONDS = 0.25


class DivergenceError(FloatingPointError):
    """The loss blew up. The network is back at a state from before that."""


class Diverged(Exception):
    """Raised inside training, and answered by going back."""


def advice(optimizer: Optimizer) -> str:
    rate = float(rates(optimizer.lr, np.array(optimizer.steps)))
    return f"The learning rate was {rate:g}: try a smaller one, scale the data, or set clip_norm."


class Watch:
    """A snapshot counts as good once a later stretch of training has shown a sane loss."""

    def __init__(self, network: "Network", optimizer: Optimizer, start: Snapshot) -> None:
        self.network, self.optimizer, self.good = network, optimizer, start
        self._candidate: Snapshot | None = None
        self._first_stretch = self._first_epoch = math.nan
        self._due = perf_counter() + _SNAPSHOT_SECONDS

    def observe(self, loss: float, epoch_losses: list[float]) -> None:
        """After a stretch of steps with this mean loss, in which those epochs ended."""
        if math.isnan(self._first_stretch):
            self._first_stretch = loss
        if epoch_losses:
            if math.isnan(self._first_epoch):
                self._first_epoch = epoch_losses[0]
            if max(epoch_losses) > _BLOW_UP * max(abs(self._first_epoch), 1):
                raise Diverged
        if (now := perf_counter()) > self._due and loss <= self._first_stretch + abs(
            self._first_stretch
        ):
            self.good, self._candidate = self._candidate or self.good, None
            self._candidate = Snapshot.take(self.network, self.optimizer)
            self._due = now + max(_SNAPSHOT_SECONDS, 100 * (perf_counter() - now))

    def check_weights(self) -> None:
        """The last step's update has no later loss to give it away."""
        if not all(
            np.isfinite(parameter.array).all()
            for parameter in self.network.state(trainable=True).values()
        ):
            raise Diverged
