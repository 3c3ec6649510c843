"""The epoch loop."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.compiled.data import Data, DataError
from canter.metrics import Reading
from canter.parameter import Parameter
from canter.training import starting
from canter.training.company import company_of
from canter.training.divergence import Diverged, Watch
from canter.training.history import History
from canter.training.options import Call, Options
from canter.training.preparing import prepare
from canter.training.progress import Progress
from canter.training.scoring import measured, score
from canter.training.sources import Source
from canter.training.standing import Run, Snapshot

if TYPE_CHECKING:
    from canter.network import Network
    from canter.training.checkpoints import Checkpoint


def fit(network: "Network", x: Any, y: Any, loss: Any, optimizer: Any, options: Options) -> History:
    standing = network.standing
    # Until training has seen all the data, `undo` sees to it that bad data leaves no trace.
    with company_of(options.comm) as company, ExitStack() as undo:
        options.check()
        undo.callback(vars(standing).update, vars(standing).copy())
        standing.objective = objective = standing.objective_for(loss)
        standing.optimizer = optimizer = standing.optimizer_for(optimizer)
        calls_back = any(company.gather(bool(options.callbacks)))
        call = Call(network, objective, optimizer, options, company, calls_back)
        company.agree(lambda: _settings(call) | {"use of batches": y is None})
        standing.seed = company.gather(standing.seed)[0]
        checkpoint = None
        if options.checkpoint is not None:
            from canter.training.checkpoints import Checkpoint  # slow to import

            checkpoint = Checkpoint(call)
        loop = _Loop(*prepare(call, x, y), checkpoint, undo)
        return loop.run()


def _settings(call: Call) -> dict[str, Any]:
    """What all processes must have in common, beside the network."""
    options = call.options
    return {
        "loss": repr(call.objective),
        "optimizer": repr(call.optimizer),
        "epochs": options.epochs,
        "batch_size": options.batch_size,
        "validation": (options.validation is None, isinstance(options.validation, Real)),
        "patience": options.patience,
        "metrics": list(options.metrics),
        "class_weight": options.class_weight is None,
        "checkpoint": options.checkpoint is None,
        "init_bias": bool(options.init_bias),
    }


class _Loop:
    def __init__(
        self,
        source: Source,
        validation: Iterable[Data] | None,
        checkpoint: "Checkpoint | None",
        undo: ExitStack,
    ) -> None:
        self.source, self.validation, self.checkpoint = source, validation, checkpoint
        self.call, self.undo, self.undoable = source.call, undo, True
        self.network, self.objective, self.optimizer, self.options, self.company, _ = self.call
        self.state, self.watch = self._start()

    def _start(self) -> tuple[Run, Watch]:
        network, source, options = self.network, self.source, self.options
        standing = network.standing
        if self.company.size > 1 or self.checkpoint:  # layers that infer their sizes need them now
            network.programs().output_shape(network, source.example().x.shape[1:])
        self.company.share_state(network)
        if standing.place:  # an interrupted epoch is not taken up again
            standing.start_epoch()
        names = ["loss", *options.metrics]
        names += [f"val_{name}" for name in names if self.validation is not None]
        resumed = self.checkpoint and self.checkpoint.resume(source, self.validation)
        if resumed:
            self._commit()
        starting.fit_standardizers(source, self.undo)
        met = set(self.optimizer.memory)
        ending = source.trainer().ending
        if isinstance(self.validation, list):  # so that wrong shapes show at once
            wanted = self.objective.loss, bool(options.metrics), options.bfloat16
            network.programs().scoring(network, self.validation[0], *wanted)
        start = Snapshot.take(self.call, self.optimizer.memory.keys() - met)
        if not resumed:
            self.undo.callback(start.restore, network, self.optimizer)
            if self.checkpoint:
                self.undo.callback(self.checkpoint.discard)
            if options.init_bias and options.epochs:
                starting.start_bias(source, ending)
        fresh = Run(History({name: [] for name in names}), first_epoch=standing.epoch)
        return resumed or fresh, Watch(source, start)

    def _commit(self) -> None:
        """From now on, what has been learned stays."""
        if self.undoable:
            self.undo.pop_all()
            self.undoable = False

    def run(self) -> History:
        state, options = self.state, self.options
        shown = options.progress and not self.company.rank
        progress, diverged = Progress(options.epochs, state.history, shown), None
        try:
            self._train(progress)
        except Diverged as failure:
            diverged = self.watch.go_back(failure.args[0], state)
        except BaseException as error:
            if not isinstance(error, ValueError | TypeError):  # which is how bad data shows
                self._commit()
            self._restore_best()
            raise
        finally:
            progress.close()
        if diverged:
            self.watch.check_outputs()
        self._commit()
        if diverged:
            raise diverged
        self.watch.close()
        return state.history

    def _train(self, progress: Progress) -> None:
        state, source, checkpoint = self.state, self.source, self.checkpoint
        losses, epochs, standing = state.history["loss"], self.options.epochs, source.standing
        while len(losses) < epochs and not state.stopped:
            self.watch.keep(len(losses))
            stretch = source.advance(epochs - len(losses))
            self.watch.observe(stretch, len(losses))
            if ended := stretch.epoch_losses:
                self._end_epochs(ended, progress)
                losses = state.history["loss"]  # a callback may have put another list there
            if progress.shown:
                progress.show(standing.place, source.steps, stretch.loss, stretch.rows)
            if checkpoint and (ended or source.resumable) and checkpoint.is_due(bool(ended)):
                self.watch.check_weights(len(losses) + (not ended))
                checkpoint.write(state)
        self.watch.check_result(losses)
        last = Snapshot.take(self.call) if checkpoint and state.best else None
        self._restore_best()
        if checkpoint:
            checkpoint.write(state, last)
        progress.finish()

    def _end_epochs(self, losses: list[float], progress: Progress) -> None:
        """There is only one, unless nothing was to be done between them."""
        state, history = self.state, self.state.history
        if self.options.scores_epochs:
            for name, value in self._scores().items():
                history[name].append(value)
        history["loss"] += losses
        self._commit()
        if self.options.patience is not None:
            self._keep_best(self.options.patience)
        if self.call.calls_back:
            with progress.making_way():
                stop = self._call_back()
            state.stopped |= any(self.company.gather(stop))

    def _call_back(self) -> bool:
        """Tells whether a callback asks to stop."""
        network, stop = self.network, False
        programs = network.programs()
        weights = programs.parameters(network, trainable=False)
        for callback in self.options.callbacks:
            answer = callback(network, self.state.history)
            stop = stop or answer is True or answer is np.True_
        if network.programs() is not programs:
            self._forget_snapshots_unless(weights)
        return stop

    def _forget_snapshots_unless(self, weights: list[Parameter]) -> None:
        """Unless the network still has just these: else they would put back only a part of it."""
        network = self.network
        network.programs().output_shape(network, self.source.example().x.shape[1:])  # infers sizes
        if network.programs().parameters(network, trainable=False) != weights:
            self.state.best = self.state.history.best_epoch = None
            self.watch = Watch(self.source, Snapshot.take(self.call))

    def _scores(self) -> Mapping[str, float]:
        network, metrics, loss = self.network, self.options.metrics, self.objective.loss
        scores: dict[str, float] = {}
        if any(map(callable, metrics.values())):  # a user's function would blame its input
            self.watch.check_weights(self.state.history.epochs + 1)
        if metrics:
            reading = Reading(loss, self.source.trainer().ending, network.layout)
            scores = measured(metrics, self.source.seen(), reading, self.company)
        if self.validation is not None:
            try:
                bfloat16 = self.options.bfloat16
                held = score(network, self.validation, loss, metrics, bfloat16, self.company)
            except DataError as error:
                raise DataError(f"In the validation data, {error}") from None
            scores |= {f"val_{name}": value for name, value in held.items()}
        return scores

    def _keep_best(self, patience: int) -> None:
        state, history = self.state, self.state.history
        values = history["loss" if self.validation is None else "val_loss"]
        epoch, best = len(values) - 1, history.best_epoch
        if values[epoch] < (math.inf if best is None else values[best]):
            state.best, history.best_epoch = Snapshot.take(self.call), epoch
        else:
            state.stopped = epoch - (-1 if best is None else best) >= patience

    def _restore_best(self) -> None:
        if self.state.best:
            self.state.best.restore(self.network, self.optimizer)
