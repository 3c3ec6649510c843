"""Where the steps of an epoch come from: arrays, which native code shuffles, or an iterable."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from canter.compiled.data import Data, blame
from canter.compiled.graphs import Objective
from canter.compiled.passes import batch_size
from canter.compiled.trainer import Trainer
from canter.kernels.protocol import Job
from canter.memory import Array, address_of
from canter.optimizers.base import Optimizer
from canter.runtime.native import runtime
from canter.training import edge
from canter.training.divergence import Diverged
from canter.training.options import Options
from canter.training.stepping import take_step

if TYPE_CHECKING:
    from canter.network import Network


class Stretch(NamedTuple):
    """What came of some steps."""

    loss: float
    """Their mean."""
    epoch_losses: list[float]
    """Of the epochs that they completed."""
    share: float
    """How much of the next epoch is done."""


@dataclass
class Source:
    network: "Network"
    objective: Objective
    optimizer: Optimizer
    options: Options

    resumable = False
    """An epoch can be taken up in its middle."""

    def parts(self) -> Iterable[Data]:
        """All the data, for statistics."""
        raise NotImplementedError

    def trainer(self) -> Trainer:
        """The program for the first batch."""
        raise NotImplementedError

    def advance(self, epochs: int) -> Stretch:
        """Train for a moment, completing at most `epochs` epochs."""
        raise NotImplementedError

    def seen(self) -> list[tuple[Array, Array]]:
        """With metrics: the targets of the epoch just ended, and the outputs that its steps saw."""
        raise NotImplementedError

    def _trainer(self, data: Data, rows: int, many: bool) -> Trainer:
        return self.network.programs().trainer(
            self.network, data, rows, self.objective, self.optimizer,
            many=many, outputs=bool(self.options.metrics), bfloat16=self.options.bfloat16,
        )  # fmt: skip


class Arrays(Source):
    def __init__(self, data: Data, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.data, self.rows = data, len(data)
        self.batch = min(self.options.batch_size or self.rows, self.rows)
        self.steps = -(-self.rows // self.batch)
        self.resumable = not self.options.metrics
        self._order: Array | None = None
        self._ordered = range(0)
        self._outputs: Array | None = None

    def parts(self) -> Iterable[Data]:
        return [self.data]

    def trainer(self) -> Trainer:
        return self._trainer(self.data, self.batch, many=True)

    def _shuffle(self, epochs: range) -> None:
        """The order of the rows follows from the seed and the epoch's number alone."""
        subset, shuffled = self.data.subset, self.options.shuffle and self.steps > 1
        if self._ordered == epochs or not (shuffled or subset is not None):
            return
        self._order = None
        if shuffled:
            order = np.empty(len(epochs) * self.rows, np.int64)
            runtime().shuffle(
                address_of(order), self.rows, len(epochs), self.network.standing.seed, epochs[0]
            )
        else:
            order = np.tile(np.arange(self.rows), len(epochs))
        self._order, self._ordered = order if subset is None else subset[order], epochs

    def advance(self, epochs: int) -> Stretch:
        trainer, standing = self.trainer(), self.network.standing
        affordable, threads = trainer.stretch()
        place = standing.place
        whole = min(
            (place + affordable) // self.steps, 1 if self.options.watches_epochs else epochs
        )
        steps = whole * self.steps - place if whole else affordable
        self._shuffle(range(standing.epoch, standing.epoch + max(whole, 1)))
        if self.options.metrics and self._outputs is None:
            self._outputs = np.empty((self.rows, *trainer.shape), self.network.dtype)
        losses = trainer.prepare(self.optimizer, self.objective, {
            Job.STEPS: steps, Job.ROWS: self.rows, Job.BATCH: self.batch, Job.EPOCH_STEPS: self.steps,
            Job.PLACE: place, Job.ORDER: 0 if self._order is None else address_of(self._order),
            Job.SEED: standing.seed, Job.STEP: standing.steps,
        })  # fmt: skip
        rows = self._rows_before(place + steps) - self._rows_before(place)
        try:
            done = trainer.run(self.data.arguments(self._outputs), rows, threads)
        finally:  # Ctrl-C is raised as soon as native code returns, and its steps still count
            epoch_losses = self._count(losses[: trainer.frame.words[Job.DONE]])
        if done < 0:
            blame(trainer.program, self.data, self.network.dtype)
        if done < steps:
            raise Diverged
        return Stretch(float(losses.sum()) / rows, epoch_losses, standing.place / self.steps)

    def _rows_before(self, step: int) -> int:
        return step // self.steps * self.rows + step % self.steps * self.batch

    def _count(self, losses: Array) -> list[float]:
        """Move the standing on. Losses are added in order, so it matters not where calls ended."""
        standing = self.network.standing
        epochs, place = divmod(standing.place + len(losses), self.steps)
        head = self.steps - standing.place
        sums = [np.concatenate([[standing.partial], losses[:head]]).cumsum().item(-1)]
        if len(losses) > head:
            padded = np.zeros((epochs - (place == 0), self.steps))
            padded.flat[: len(losses) - head] = losses[head:]
            sums += padded.cumsum(1)[:, -1].tolist()
        standing.partial = sums[-1] if len(sums) > epochs else 0.0
        standing.epoch, standing.place = standing.epoch + epochs, place
        standing.steps += len(losses)
        self.optimizer.steps += len(losses)
        return [total / self.rows for total in sums[:epochs]]

    def seen(self) -> list[tuple[Array, Array]]:
        assert self.data.y is not None and self._outputs is not None
        return [(self.data.y if self._order is None else self.data.y[self._order], self._outputs)]


class Batches(Source):
    def __init__(self, items: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.items = check_reiterable(items)
        self._current: Iterator[Data] | None = None
        self._steps = len(items) if isinstance(items, Sized) else 0
        self._rows = 0
        self._seen: list[tuple[Array, Array]] = []

    def parts(self) -> Iterator[Data]:
        return (edge.batch(self.network, item) for item in self.items)

    def trainer(self) -> Trainer:
        for data in self.parts():
            return self._trainer(data, batch_size(len(data)), many=False)
        raise ValueError("x yields no batches.")

    def advance(self, epochs: int) -> Stretch:
        standing = self.network.standing
        if self._current is None:
            self._current, self._rows, self._seen = self.parts(), 0, []
        data = next(self._current, None)
        if data is None:
            if not self._rows:
                raise ValueError(
                    "x yields no batches the second time: it must start afresh for each epoch."
                )
            loss, self._current, self._steps = standing.partial / self._rows, None, standing.place
            standing.epoch, standing.place, standing.partial = standing.epoch + 1, 0, 0.0
            return Stretch(loss, [loss], 0)
        trainer = self._trainer(data, batch_size(len(data)), many=False)
        outputs = (
            np.empty((len(data), *trainer.shape), self.network.dtype)
            if self.options.metrics
            else None
        )
        arrays = data.arguments(outputs)[: 3 + (data.weights is not None)]
        total = take_step(self.network, trainer, self.objective, self.optimizer, arrays)
        if outputs is not None and data.y is not None:
            self._seen.append((data.y.copy(), outputs))
        standing.place, standing.partial, self._rows = (
            standing.place + 1,
            standing.partial + total,
            self._rows + len(data),
        )
        return Stretch(
            total / len(data), [], min(standing.place / self._steps, 0.999) if self._steps else 0
        )

    def seen(self) -> list[tuple[Array, Array]]:
        return self._seen


def check_reiterable(items: Any) -> Any:
    if isinstance(items, Iterator):
        raise TypeError(
            "Batches must come from something that can be iterated again, such as a list or a DataLoader, not from a generator."
        )
    if hasattr(items, "shape") or not (
        isinstance(items, Iterable | Sequence) or hasattr(items, "__getitem__")
    ):
        raise TypeError("y is missing. Without it, x must be an iterable of (x, y) batches.")
    return items
