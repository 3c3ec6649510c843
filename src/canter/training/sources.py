"""Where the steps of an epoch come from: arrays, which native code batches, or an iterable."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import chain
from operator import add, length_hint
from typing import Any, NamedTuple

import numpy as np

from canter.compiled.data import Data, blame
from canter.compiled.passes import batch_size
from canter.compiled.trainer import Trainer
from canter.kernels.protocol import Job
from canter.memory import Array, address_of
from canter.runtime.native import runtime
from canter.training.options import Call

_STEPS, _ROWS, _BATCH, _EPOCH_STEPS = Job.STEPS, Job.ROWS, Job.BATCH, Job.EPOCH_STEPS
_PLACE, _ORDER, _SEED, _STEP = Job.PLACE, Job.ORDER, Job.SEED, Job.STEP
_ROW_OFFSET, _DONE = Job.ROW_OFFSET, int(Job.DONE)
_SHUFFLED_AHEAD = 1 << 13
"""Short epochs are shuffled many at once, up to this many rows in all."""
_LONGER_IN_COMPANY = 3
"""Processes meet between native calls, so they make longer ones."""
_FEW_STEPS = 128
"""Python adds up this many losses sooner than NumPy does."""


class Stretch(NamedTuple):
    """What came of some steps."""

    loss: float
    """Their summed loss."""
    rows: int
    epoch_losses: list[float]
    """Of the epochs that they completed."""
    finite: bool = True
    """If not, they ended at a loss that was not finite."""


class Source(ABC):
    resumable = False
    """An epoch can be taken up in its middle."""

    def __init__(self, call: Call, parts: Iterable[Data]) -> None:
        self.call, self.given = call, parts
        self.network, self.standing = call.network, call.network.standing
        self.first_loss: float | None = None
        """Of the first batch, before any update."""
        self.steps = 0
        """In an epoch; 0 while that is unknown."""
        self._touched: Trainer | None = None

    def parts(self) -> Iterable[Data]:
        """All of this process's data, for statistics."""
        return self.given

    @abstractmethod
    def example(self) -> Data:
        """Some of the data, for its shapes."""

    @abstractmethod
    def trainer(self) -> Trainer:
        """The program for the next step."""

    @abstractmethod
    def advance(self, epochs: int) -> Stretch:
        """Train for a moment, completing at most `epochs` epochs."""

    @abstractmethod
    def seen(self) -> list[tuple[Array, Array]]:
        """With metrics: the last epoch's targets, and the outputs that its steps saw."""

    @abstractmethod
    def _count(self, losses: Array) -> None:
        """Move the standing on within the epochs, by steps with these summed losses."""

    def _trainer(self, data: Data, rows: int) -> Trainer:
        network, objective, optimizer, options, company, _ = self.call
        return network.programs().trainer(
            network,
            data,
            rows,
            objective,
            optimizer,
            many=True,
            distributed=company.size > 1,
            outputs=bool(options.metrics),
            bfloat16=options.bfloat16,
        )

    def _run(
        self, trainer: Trainer, data: Data, outputs: Array | None, job: "_Job", threads: int = 0
    ) -> bool:
        """One native call. Tells whether every loss was finite."""
        _, objective, optimizer, _, company, _ = self.call
        standing = self.standing
        job.words[_SEED], job.words[_STEP] = standing.seed, standing.steps
        losses = trainer.prepare(optimizer, objective, job.words)
        if company.join:
            trainer.frame.connect(company.join)
            company.agree(lambda: self._step_facts(trainer))
        if trainer is not self._touched:
            self._touched = trainer
            for parameter in trainer.parameters.values():
                parameter.pristine = False
        try:
            done = trainer.run(data.arguments(outputs), job.rows, threads)
        finally:  # Ctrl-C is raised as soon as native code returns, and its steps still count
            taken = trainer.frame.words[_DONE]
            standing.steps += taken
            optimizer.count_steps(taken)
            self._count(losses[:taken])
        if done < 0:
            blame(trainer.program, data, self.network.dtype)
        if done < len(losses):
            company.gather(None)  # the cause may be another process's bad data
        if self.first_loss is None:
            self.first_loss = losses.item(0) / job.first_rows
        return done == len(losses)

    def _step_facts(self, trainer: Trainer) -> Mapping[str, Any]:
        numbers = self.call.optimizer.numbers()
        return {
            "trainable layers": list(trainer.parameters),
            "optimizer settings": {name: v for name, v in numbers.items() if not callable(v)},
        }


class _Job(NamedTuple):
    words: dict[Job, int]
    rows: int
    """In all its steps, and in all processes."""
    first_rows: int
    """The same for its first step."""


class Arrays(Source):
    def __init__(self, call: Call, data: Data) -> None:
        super().__init__(call, [data])
        self.data, self._own = data, len(data)
        self._shards = call.company.gather(self._own)
        self._rows, most = sum(self._shards), max(self._shards)
        self._batch = min(call.options.batch_size or most, most)
        self.steps = -(-most // self._batch)
        self.resumable = not call.options.metrics
        self._words = {_ROWS: self._own, _BATCH: self._batch, _EPOCH_STEPS: self.steps}
        self._shuffled = bool(call.options.shuffle) and self._own > self._batch
        self._order: Array | None = None
        self._order_address, self._ordered = 0, range(0)
        self._outputs: Array | None = None
        self._compiled: tuple[Any, Trainer] | None = None
        self._sums: list[float] = []

    def example(self) -> Data:
        return self.data

    def trainer(self) -> Trainer:
        programs, known = self.network.programs(), self._compiled
        if not (known and known[0] is programs and known[1].suits(self.call.optimizer)):
            self._compiled = known = programs, self._trainer(self.data, self._batch)
        return known[1]

    def advance(self, epochs: int) -> Stretch:
        trainer, standing, words = self.trainer(), self.standing, self._words
        place, before = standing.place, standing.partial
        steps, threads = trainer.stretch()
        if self.call.company.join:
            steps = self._keep_in_step(steps * _LONGER_IN_COMPANY)
        whole = min((place + steps) // self.steps, epochs, self.call.unwatched_epochs())
        if whole:
            steps = whole * self.steps - place
        words[_STEPS], words[_PLACE], words[_ORDER] = steps, place, self._arrange(whole, epochs)
        if self.call.options.metrics and not place:
            self._outputs = np.empty((self._own, *trainer.shape), self.network.dtype)
        passed = self._rows_before(place)
        rows = whole * self._rows - passed if whole else self._rows_before(place + steps) - passed
        first = self._rows_before(place + 1) - passed if self.first_loss is None else 0
        finite = self._run(trainer, self.data, self._outputs, _Job(words, rows, first), threads)
        sums = self._sums
        losses = [total / self._rows for total in sums]
        return Stretch(sum(sums) + standing.partial - before, rows, losses, finite)

    def _rows_before(self, place: int) -> int:
        """In all processes."""
        return place and sum(min(rows, place * self._batch) for rows in self._shards)

    def _keep_in_step(self, affordable: int) -> int:
        """The steps that all processes take next: none beyond a change in anyone's batch size.

        So our rows have one place in all these joined batches, and the random layers' draws are
        those of one process.
        """
        company, place, batch = self.call.company, self.standing.place, self._batch
        left = [max(rows - place * batch, 0) for rows in self._shards]
        self._words[_ROW_OFFSET] = sum(min(rows, batch) for rows in left[: company.rank])
        if len(set(self._shards)) > 1 or self._own % batch:
            affordable = min(affordable, *(max(rows // batch, 1) for rows in left if rows))
        return min(company.gather(affordable))

    def _arrange(self, whole: int, most: int) -> int:
        """The address of the rows' order in the next `whole` epochs, or 0 for their own order."""
        if not self._shuffled and self.data.subset is None:
            return 0
        epoch, ordered = self.standing.epoch, self._ordered
        if not ordered.start <= epoch <= ordered.stop - (whole or 1):
            count = max(whole, min(most, _SHUFFLED_AHEAD // self._own), 1)
            self._order = None  # so that two orders are never held at once
            self._order = self._shuffle(epoch, count)
            self._order_address = address_of(self._order)
            self._ordered = ordered = range(epoch, epoch + count)
        return self._order_address + (epoch - ordered.start) * self._own * 8

    def _shuffle(self, first: int, epochs: int) -> Array:
        """The order of the rows follows from the seed, the rank and the epoch's number alone."""
        subset = self.data.subset
        if subset is not None and not self._shuffled:
            return np.tile(subset, epochs)
        seed = self.standing.seed ^ self.call.company.rank << 32
        order = runtime().shuffled(self._own, seed, first, epochs)
        return order if subset is None else subset[order]

    def _count(self, losses: Array) -> None:
        """Losses are added one by one, so that it matters not where the native calls ended."""
        standing, count = self.standing, len(losses)
        epochs, place = divmod(standing.place + count, self.steps)
        head = self.steps - standing.place
        if count <= head and count <= _FEW_STEPS:
            sums = [reduce(add, losses.tolist(), standing.partial)]
        else:
            sums = [np.concatenate([[standing.partial], losses[:head]]).cumsum().item(-1)]
        if count > head:
            later = np.zeros((epochs - (place == 0), self.steps))
            later.reshape(-1)[: count - head] = losses[head:]
            sums += later.cumsum(1)[:, -1].tolist()
        standing.partial = sums.pop() if len(sums) > epochs else 0.0
        standing.epoch, standing.place, self._sums = standing.epoch + epochs, place, sums

    def seen(self) -> list[tuple[Array, Array]]:
        y, outputs = self.data.y, self._outputs
        assert y is not None and outputs is not None
        if self._order is None:
            return [(y, outputs)]
        start = (self.standing.epoch - 1 - self._ordered.start) * self._own
        return [(y[self._order[start : start + self._own]], outputs)]


class Batches(Source):
    """A loader draws random numbers for each pass, so it is started no more often than needed."""

    def __init__(self, call: Call, parts: Iterable[Data]) -> None:
        super().__init__(call, parts)
        self._current: Iterator[Data] | None = None
        self._seen: list[tuple[Array, Array]] = []
        self._rows, self._loss = 0, 0.0
        self.steps = max(call.company.gather(length_hint(parts)))
        current = iter(parts)
        first = next(current, None)
        if first is None:
            raise ValueError("x yields no batches.")
        self._latest, self._current = first, chain([first], current)
        self._size = batch_size(max(call.company.gather(len(first))))

    def parts(self) -> Iterable[Data]:
        self._current = None  # some loaders cannot have two passes open
        return self.given

    def example(self) -> Data:
        return self._latest

    def trainer(self) -> Trainer:
        return self._trainer(self._latest, self._size)

    def advance(self, epochs: int) -> Stretch:
        if not self.standing.place:
            self._rows, self._seen = 0, []
        if self._current is None:
            self._current = iter(self.given)
        data = next(self._current, None)
        own = 0 if data is None else len(data)
        shares = self.call.company.gather(own)
        if not (rows := sum(shares)):
            return self._end_epoch()
        # A process that has run out still takes the step, on none of its last batch's rows.
        self._latest = data = self._latest if data is None else data
        self._size = batch_size(max(shares))
        trainer, outputs = self.trainer(), None
        if self.call.options.metrics and data.y is not None:
            outputs = np.empty((own, *trainer.shape), self.network.dtype)
            self._seen.append((data.y[:own].copy(), outputs))
        offset = sum(shares[: self.call.company.rank])
        words = {_STEPS: 1, _EPOCH_STEPS: 1, _PLACE: 0, _ORDER: 0, _ROW_OFFSET: offset}
        words[_ROWS], words[_BATCH] = own, self._size
        finite = self._run(trainer, data, outputs, _Job(words, rows, rows))
        self._rows += rows
        return Stretch(self._loss, rows, [], finite)

    def _count(self, losses: Array) -> None:
        self._loss = sum(losses.tolist())
        self.standing.place += len(losses)
        self.standing.partial += self._loss

    def _end_epoch(self) -> Stretch:
        if not self._rows:
            raise ValueError("x yields no batches the second time: it must start afresh each time.")
        standing = self.standing
        loss, self.steps, self._current = standing.partial / self._rows, standing.place, None
        standing.start_epoch()
        return Stretch(0.0, 0, [loss])

    def seen(self) -> list[tuple[Array, Array]]:
        return self._seen
