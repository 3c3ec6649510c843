"""The epoch loop."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from canter.arrays import column_names
from canter.compiled.data import Data, DataError
from canter.training import edge, splitting, starting
from canter.training.divergence import Diverged, DivergenceError, Watch, advice
from canter.training.history import History
from canter.training.options import Options
from canter.training.progress import Progress
from canter.training.scoring import measured, score
from canter.training.sources import Arrays, Batches, Source, check_reiterable
from canter.training.standing import Run, Snapshot

if TYPE_CHECKING:
    from canter.network import Network
    from canter.training.checkpoints import Checkpoint

Validation = Callable[[], Iterable[Data]]


def fit(network: "Network", x: Any, y: Any, loss: Any, optimizer: Any, options: Options) -> History:
    standing = network.standing
    objective, optimizer = standing.objective_for(loss), standing.optimizer_for(optimizer)
    with ExitStack() as undo:  # until training has seen all the data, an error leaves no trace
        undo.callback(vars(standing).update, vars(replace(standing)))
        checkpoint = None
        if options.checkpoint is not None:
            from canter.training.checkpoints import Checkpoint

            checkpoint = Checkpoint(options.checkpoint, network)
        source, validation = _sources(network, x, y, (network, objective, optimizer, options))
        starting.fit_standardizers(network, source.parts, undo)
        loop = _Loop(source, validation, checkpoint, undo)
        loop.start()
        return loop.run()


def _sources(
    network: "Network", x: Any, y: Any, common: tuple[Any, ...]
) -> tuple[Source, Validation | None]:
    _, objective, _, options = common
    standing, given, held = network.standing, options.validation, None
    source: Source
    if y is None:
        if (
            isinstance(given, Real)
            or options.sample_weight is not None
            or options.class_weight is not None
        ):
            raise ValueError(
                "A validation fraction, sample_weight and class_weight need arrays. With batches, "
                "pass validation=(x, y), and give each batch as (x, y, weights)."
            )
        source = Batches(x, *common)
    else:
        data = edge.pairs(network, x, y, options.sample_weight)[0]
        standing.columns, standing.sample_shape = (
            standing.columns or column_names(x),
            data.x.shape[1:],
        )
        if isinstance(given, Real):
            data, held = splitting.split(data, float(given), objective.loss, standing.seed)
        if options.class_weight is not None:
            data = splitting.with_class_weights(
                data, options.class_weight, splitting.class_counts(data)
            )
        source = Arrays(data if objective.count_weights else edge.normalized(data), *common)
    if given is None:
        return source, None
    if held is None and not _is_pair(given):
        check_reiterable(given)
        return source, lambda: (edge.batch(network, item) for item in given)
    parts = [edge.normalized(held or edge.batch(network, given))]
    return source, lambda: parts


def _is_pair(given: Any) -> bool:
    """`(x, y)` or `(x, y, weights)`, as opposed to a list of such batches."""
    return isinstance(given, tuple) or (
        isinstance(given, list) and bool(given) and hasattr(given[0], "shape")
    )


class _Loop:
    def __init__(
        self,
        source: Source,
        validation: Validation | None,
        checkpoint: "Checkpoint | None",
        undo: ExitStack,
    ) -> None:
        self.source, self.validation, self.checkpoint, self.undo = (
            source,
            validation,
            checkpoint,
            undo,
        )
        self.network, self.optimizer, self.options = (
            source.network,
            source.optimizer,
            source.options,
        )
        self.loss, self.standing = source.objective.loss, source.network.standing
        names = ["loss", *self.options.metrics]
        names += [f"val_{name}" for name in names if validation]
        self.state = Run(History({name: [] for name in names}))
        self.monitored = "val_loss" if validation else "loss"

    def start(self) -> None:
        network, standing, trainer = self.network, self.standing, self.source.trainer()
        self.ending = trainer.ending
        for data in self.validation() if self.validation else ():  # wrong shapes show now
            network.programs().scoring(
                network, data, self.loss, bool(self.options.metrics), self.options.bfloat16
            )
            break
        standing.objective, standing.optimizer = self.source.objective, self.optimizer
        if standing.place:  # an interrupted epoch is not taken up again
            standing.epoch, standing.place, standing.partial = standing.epoch + 1, 0, 0.0
        self.state.first_epoch = standing.epoch
        resumed = self.checkpoint and self.checkpoint.resume(
            self.source, self.validation, self.state
        )
        self.state = resumed or self.state
        snapshot = Snapshot.take(network, self.optimizer)
        self.undo.callback(snapshot.restore, network, self.optimizer)
        self.watch = Watch(network, self.optimizer, snapshot)
        if self.options.init_bias and self.options.epochs and not resumed:
            starting.start_bias(network, self.source.parts, self.loss, self.ending)
        for parameter in trainer.parameters.values() if self.options.epochs else ():
            parameter.pristine = False

    def run(self) -> History:
        state, options = self.state, self.options
        progress = Progress(options.epochs, state.history.epochs, options.progress)
        try:
            while state.history.epochs < options.epochs and not state.stopped:
                self._advance(progress)
            self.watch.check_weights()
            self._restore_best()
            if self.checkpoint:
                self.checkpoint.write(state)
        except Diverged:
            self.undo.pop_all()
            raise self._go_back() from None
        except BaseException as error:
            if not isinstance(error, DataError):
                self.undo.pop_all()
            self._restore_best()
            raise
        finally:
            progress.close()
        self.undo.pop_all()
        return state.history

    def _advance(self, progress: Progress) -> None:
        history = self.state.history
        stretch = self.source.advance(self.options.epochs - history.epochs)
        self.watch.observe(stretch.loss, stretch.epoch_losses)
        if stretch.epoch_losses:
            scores = self._scores() if self.options.watches_epochs else {}
            history["loss"] += stretch.epoch_losses
            for name, value in scores.items():
                history[name].append(value)
            self.undo.pop_all()
            self._judge_epoch()
        progress.show(history.epochs + stretch.share, history, stretch.loss)
        if (
            self.checkpoint
            and (stretch.epoch_losses or self.source.resumable)
            and self.checkpoint.is_due(bool(stretch.epoch_losses))
        ):
            self.watch.check_weights()
            self.checkpoint.write(self.state)

    def _scores(self) -> dict[str, float]:
        network, metrics = self.network, self.options.metrics
        scores = (
            measured(network, metrics, self.source.seen(), self.loss, self.ending)
            if metrics
            else {}
        )
        if self.validation:
            try:
                held = score(network, self.validation(), self.loss, metrics, self.options.bfloat16)
            except DataError as error:
                raise DataError(f"In the validation data, {error}") from None
            scores |= {f"val_{name}": value for name, value in held.items()}
        return scores

    def _judge_epoch(self) -> None:
        state, history, patience = self.state, self.state.history, self.options.patience
        if patience is not None:
            values, epoch = history[self.monitored], history.epochs - 1
            if values[-1] < (
                math.inf if history.best_epoch is None else values[history.best_epoch]
            ):
                state.best, history.best_epoch = Snapshot.take(self.network, self.optimizer), epoch
            state.stopped = epoch - (
                -1 if history.best_epoch is None else history.best_epoch
            ) >= max(patience, 1)
        for callback in self.options.callbacks:
            answer = callback(self.network, history)
            state.stopped |= getattr(answer, "shape", ()) == () and answer in (True,)

    def _restore_best(self) -> None:
        if self.state.best:
            self.state.best.restore(self.network, self.optimizer)

    def _go_back(self) -> DivergenceError:
        first, cause = self.state.first_epoch, advice(self.optimizer)
        epoch = min(self.standing.epoch - first + 1, self.options.epochs)
        (self.state.best or self.watch.good).restore(self.network, self.optimizer)
        done, steps = self.standing.epoch - first, self.standing.place
        moment = f"{done} epochs and {steps} steps into" if done or steps else "the start of"
        return DivergenceError(
            f"Training diverged by epoch {epoch}. The network is back at its snapshot from {moment} this fit. {cause}"
        )
