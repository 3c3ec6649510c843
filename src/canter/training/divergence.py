"""Noticing that training has blown up, and keeping a state to go back to."""

import math
from time import perf_counter

import numpy as np

from canter.functions.loss import Loss
from canter.memory import Array
from canter.optimizers.base import Optimizer
from canter.parameter import Parameter
from canter.schedules import rates
from canter.training.scoring import score
from canter.training.sources import Source, Stretch
from canter.training.standing import Run, Snapshot

_BLOW_UP = 1e6
"""An epoch's loss that is this many times the starting loss, and as many times 1, has blown up."""
_BLOWN_AT_THE_END = 1e3
"""The same for the weights that a `fit` ends with, which have no chance to recover."""
_LEAP = 10
"""Weights that end above this, and this many times those of a good state, are worth a look."""
_SNAPSHOT_SECONDS = 0.25
_SNAPSHOT_SHARE = 0.01
_SNAPSHOT_GROWTH = 1.5
"""However short the epochs, a snapshot is taken whenever their number has grown by this factor."""
_WEIGHTS_FOR_A_STEP, _MOST_STEPS_BETWEEN = 20_000, 64
"""But a copy of many weights takes several steps' time, so then it waits for more of them."""
_SMALL = 1 << 14
_SETBACK = 0.25
"""How far the loss may be above its lowest, as a share of it, for training to count as sound."""


class DivergenceError(FloatingPointError):
    """The loss blew up. The network is back at a state from before that."""


class Diverged(Exception):
    """Raised inside training with the epoch's number, and answered by going back."""


def advice(optimizer: Optimizer, loss: Loss) -> str:
    rate = float(rates(optimizer.settings()["lr"], np.array(optimizer.steps)))
    usual = f"The learning rate was {rate:g}: try a smaller one, scale the data, or set clip_norm."
    return f"{usual} {loss!r} also needs {loss.need.what} at every step." if loss.need else usual


def _is_within(array: Array, bound: float) -> bool:
    """Counting is the quicker way for small arrays, but takes memory."""
    if array.size < _SMALL:
        return bool(np.count_nonzero(abs(array) <= bound) == array.size)
    return bool(array.max() <= bound and array.min() >= -bound)


class Watch:
    """A snapshot counts as good once the steps after it have had about the lowest loss so far."""

    def __init__(self, source: Source, start: Snapshot) -> None:
        self._source, self._call = source, source.call
        self._good = self._candidate = start
        self._lowest = math.inf
        self._loss, self._rows = 0.0, 0
        """Since the candidate was taken."""
        self._usual: float | None = None
        self._due, self._due_epoch = perf_counter() + _SNAPSHOT_SECONDS, 2.0
        weights = sum(array.size for array in start.arrays.values())
        self._steps_between = min(weights // _WEIGHTS_FOR_A_STEP, _MOST_STEPS_BETWEEN)

    def observe(self, stretch: Stretch, epochs_before: int) -> None:
        self._loss += stretch.loss
        self._rows += stretch.rows
        if (losses := stretch.epoch_losses) and max(losses) > _BLOW_UP:
            for epoch, loss in enumerate(losses, epochs_before + 1):
                if self._exceeds(loss, _BLOW_UP):
                    raise Diverged(epoch)
        if not stretch.finite:
            raise Diverged(epochs_before + len(losses) + 1)

    def keep(self, epochs: int) -> None:
        """Take a snapshot, if one is due after this many epochs."""
        now = perf_counter()
        steps = self._source.standing.steps - self._candidate.standing.steps
        grown = epochs >= self._due_epoch and steps >= self._steps_between
        due = self._rows and (now > self._due or grown)
        if not self._call.company.gather(due)[0]:
            return
        loss, first = self._loss / self._rows, self._source.first_loss or 0.0
        lowest = min(self._lowest, first + 9 * abs(first))  # one batch's loss may be far too low
        if loss <= lowest + _SETBACK * abs(lowest):
            self._good, self._candidate = self._candidate, self._good
        if self._candidate is not self._good and epochs:  # till then, the start may be needed
            self._candidate.release(self._call.network)
        self._lowest, self._loss, self._rows = min(lowest, loss), 0.0, 0
        self._candidate = Snapshot.take(self._call)
        self._due = now + max(_SNAPSHOT_SECONDS, (perf_counter() - now) / _SNAPSHOT_SHARE)
        self._due_epoch = max(self._due_epoch, epochs * _SNAPSHOT_GROWTH)

    def close(self) -> None:
        self._good.release(self._call.network)

    def check_weights(self, epoch: int) -> None:
        """The last step's update has no later loss to give it away."""
        network = self._call.network
        for parameter in network.programs().parameters(network, trainable=True):
            if not _is_within(parameter.array, np.finfo(parameter.dtype).max):
                raise Diverged(epoch)

    def check_result(self, losses: list[float]) -> None:
        """At the end of a `fit` whose epochs had these losses."""
        network = self._call.network
        parameters = network.programs().parameters(network, trainable=True)
        large = [p for p in parameters if not _is_within(p.array, _LEAP)]
        if large:
            self.check_weights(len(losses))
        if self._source.first_loss is None:
            return
        suspicious = self._exceeds(losses[-1], _BLOWN_AT_THE_END) or any(map(self._leapt, large))
        if suspicious and self._exceeds(self._present_loss(), _BLOWN_AT_THE_END):
            raise Diverged(len(losses))

    def _leapt(self, parameter: Parameter) -> bool:
        """No loss has seen the last update, so the weights have to tell."""
        if not parameter.learned or (
            parameter in self._good.pristine and len(parameter.shape) == 1
        ):
            return False  # a bias may have been set to the targets' mean since
        before = self._good.arrays.get(parameter, 0)
        return bool(abs(parameter.array).max() > _LEAP * np.abs(before).max())

    def _exceeds(self, loss: float, factor: float) -> bool:
        """Outliers can dwarf the first batch's loss, so a whole pass has the last word."""
        if loss <= factor * max(abs(self._source.first_loss or 0.0), 1):
            return False
        return not loss <= factor * self._usual_loss()

    def _usual_loss(self) -> float:
        """The size of a good state's loss on all the data."""
        if self._usual is None:
            network, optimizer = self._call.network, self._call.optimizer
            now = Snapshot.take(self._call)
            try:
                self._good.restore(network, optimizer)
                self._usual = abs(self._present_loss())
            finally:
                now.restore(network, optimizer)
        return self._usual

    def _present_loss(self, lenient: bool = True) -> float:
        network, objective, _, _, company, _ = self._call
        parts = self._source.parts()
        return score(network, parts, objective.loss, {}, company=company, lenient=lenient)["loss"]

    def check_outputs(self) -> None:
        """After going back: raise if even this state gives outputs that the loss cannot take."""
        if self._call.objective.loss.need:
            self._present_loss(lenient=False)

    def go_back(self, epoch: int, run: Run) -> DivergenceError:
        network, optimizer = self._call.network, self._call.optimizer
        cause = advice(optimizer, self._call.objective.loss)
        if not (run.best and self._restores_soundly(run.best)):
            self._good.restore(network, optimizer)
        done, steps = network.standing.epoch - run.first_epoch, network.standing.place
        moment = f"the end of epoch {done}" if done else "the start"
        if steps:
            moment = f"step {steps} of epoch {done + 1}"
        return DivergenceError(
            f"Training diverged in epoch {epoch}. "
            f"The network is back at its snapshot from {moment} of this fit. {cause}"
        )

    def _restores_soundly(self, best: Snapshot) -> bool:
        """The first epoch is the best so far even if its last steps have ruined the weights."""
        usual = max(self._usual_loss(), abs(self._source.first_loss or 0.0))
        best.restore(self._call.network, self._call.optimizer)
        return self._present_loss() <= 2 * usual
