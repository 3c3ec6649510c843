"""A model file that also holds the state of one call of `fit`, so that the call can go on."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from canter.compiled.data import Data
from canter.files import container, models
from canter.files.container import ModelFileError
from canter.files.objects import Decoder, Encoder
from canter.network import Network
from canter.training.history import History
from canter.training.sources import Batches, Source
from canter.training.standing import Run

_WRITING_SHARE = 0.05
"""Checkpoints are written as often as this share of the time allows."""
_LONG_EPOCH_SECONDS = 2.0


class Checkpoint:
    def __init__(self, path: models.Path, network: Network) -> None:
        """Takes the file's seed at once: the validation rows depend on it."""
        self.path, self.network = path, network
        self._saved = container.read(path) if os.path.exists(path) else None
        self._written, self._cost = perf_counter(), 0.0
        self._signature: dict[str, Any] = {}
        if self._saved:
            with models.refusing(path):
                if "run" not in self._saved[0]:
                    raise ModelFileError(
                        f"{path} is a saved model, not a checkpoint. It is left as it is: use another path."
                    )
                network.standing.seed = int(self._saved[0]["state"]["seed"])

    def resume(
        self, source: Source, validation: Callable[[], Iterable[Data]] | None, fresh: Run
    ) -> Run | None:
        """Put the file's state into the network, if there is a file and it is of this same call."""
        self._signature = _signature(source, validation, fresh)
        if self._saved is None:
            os.scandir(
                os.path.dirname(os.path.abspath(self.path))
            ).close()  # fail now if it is missing
            return None
        (record, tensors), self._saved = self._saved, None
        with models.refusing(self.path):
            run = record["run"]
            # A callback may have changed the settings of the optimizer that is now given again.
            allowed = {key: [value] for key, value in run["signature"].items()}
            allowed["optimizer settings"].append(
                _digest(Decoder([], {}).value(record["optimizer"]))
            )
            if differing := [
                key for key, value in self._signature.items() if value not in allowed[key]
            ]:
                raise ModelFileError(
                    f"The checkpoint {self.path} is from a run with other {' and '.join(differing)}. "
                    "It is left as it is: delete it, or use another path."
                )
            self._signature = run["signature"]
            return self._restore(record, tensors, source)

    def _restore(self, record: Any, tensors: Any, source: Source) -> Run:
        run, decoder, optimizer = record["run"], Decoder([], {}), source.optimizer
        history = History({name: list(decoder.value(values)) for name, values in run["history"]})
        history.best_epoch = run["best_epoch"]
        best = run["best"] and models.decode_state(run["best"], tensors, self.network, "best/")
        models.decode_state(record["state"], tensors, self.network, "").restore(
            self.network, optimizer
        )
        for name, value in decoder.value(record["optimizer"]).settings().items():
            if isinstance(value, float | tuple):
                setattr(optimizer, name, value)
        return Run(history, best, bool(run["stopped"]), int(run["first_epoch"]))

    def is_due(self, epoch_ended: bool) -> bool:
        least = self._cost / _WRITING_SHARE
        return perf_counter() - self._written > (
            least if epoch_ended else max(least, _LONG_EPOCH_SECONDS)
        )

    def write(self, run: Run) -> None:
        start, (record, tensors) = perf_counter(), models.describe(self.network)
        best, kept = (
            models.encode_state(run.best, self.network, "best/") if run.best else (None, {})
        )
        record["run"] = {
            "signature": self._signature,
            "history": [
                [name, Encoder().value(tuple(values))] for name, values in run.history.items()
            ],
            "best_epoch": run.history.best_epoch,
            "best": best,
            "stopped": run.stopped,
            "first_epoch": run.first_epoch,
        }
        container.write(self.path, record, tensors | kept)
        self._written = perf_counter()
        self._cost = self._written - start


def _signature(
    source: Source, validation: Callable[[], Iterable[Data]] | None, fresh: Run
) -> dict[str, Any]:
    network, options = source.network, source.options
    frozen = [prefix for prefix, layer in network.walk() if not layer.trainable]
    # A loader may shuffle or augment, and then only the kind of its batches can be recognized.
    unsteady = isinstance(source, Batches) and not isinstance(source.items, Sequence)
    return {
        "architecture": _digest((network.layers, network.dtype, network.layout, frozen)),
        "data": list(next(iter(source.parts())).x.shape[1:])
        if unsteady
        else _fingerprint(source.parts()),
        "validation data": _fingerprint(validation()) if validation and not unsteady else None,
        "loss": _digest(source.objective),
        "optimizer settings": _digest(source.optimizer),
        "batch size": options.batch_size,
        "shuffle, patience, precision or metrics": [
            bool(options.shuffle),
            options.patience,
            options.bfloat16,
            *fresh.history,
        ],
    }


def _digest(value: Any) -> str:
    encoder = Encoder()
    return container.checksum([encoder.value(value), encoder.layers], encoder.tensors)


def _fingerprint(parts: Iterable[Data]) -> str:
    """Of the values, whatever their type and order in memory."""
    digest = hashlib.sha256()
    for data in parts:
        for array in data.slots.values():
            digest.update(repr((len(data), array[:1].size)).encode())
            for rows in data.blocks(array):
                digest.update(np.ascontiguousarray(array[rows], "<f8").data)
    return digest.hexdigest()
