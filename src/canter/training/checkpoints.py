"""A model file that also holds the state of one call of `fit`, so that the call can go on."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from operator import length_hint
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from canter.compiled.data import Data
from canter.files import container, models
from canter.files.decoding import Decoder
from canter.files.encoding import Encoder
from canter.files.errors import ModelFileError
from canter.files.state import decode_state, encode_state
from canter.layers.base import Layer
from canter.layers.normalization import Standardize
from canter.memory import Array
from canter.schedules import Schedule
from canter.sparse import SparseRows, Table
from canter.training.history import History
from canter.training.options import Call
from canter.training.preparing import Loader
from canter.training.sources import Source
from canter.training.standing import Run, Snapshot

_WRITING_SHARE = 0.05
"""Checkpoints are written as often as this share of the time allows."""
_LONG_EPOCH_SECONDS = 2.0

Saved = tuple[Any, dict[str, Array]]


class Checkpoint:
    """Only the first process reads and writes the file."""

    def __init__(self, call: Call) -> None:
        """Takes the file's seed at once: the validation rows depend on it."""
        self.call, self.network, self.path = call, call.network, Path(call.options.checkpoint)
        self._saved = call.company.from_first(self._read)
        self._written, self._cost = perf_counter(), 0.0
        self._signature: dict[str, Any] = {}
        if self._saved:
            with container.refusing(self.path):
                self.network.standing.seed = int(self._saved[0]["state"]["seed"]) % (1 << 63)

    def _read(self) -> Saved | None:
        if not self.path.exists():
            os.scandir(self.path.resolve().parent).close()  # a missing folder should show now
            return None
        record, tensors = container.read(self.path)
        if "run" not in record:
            raise self._refusal("is a saved model, not a checkpoint")
        return record, tensors

    def _refusal(self, reason: str) -> ModelFileError:
        return ModelFileError(
            f"{self.path} {reason}. It is left as it is: delete it, or use another path."
        )

    def resume(self, source: Source, validation: Iterable[Data] | None) -> Run | None:
        """Put the file's state into the network, if there is a file and it is of this same call."""
        signature = self._signature = _signature(source, validation)
        if self._saved is None:
            return None
        (record, tensors), self._saved = self._saved, None
        with container.refusing(self.path):
            decoder, first = Decoder(record["layers"], tensors), record["run"]["signature"]
            network, optimizer = (decoder.value(record[key]) for key in ("network", "optimizer"))
            # The objects that are given may be new, or be those that the run has changed.
            last = first | {"architecture": _architecture(network), "optimizer": _digest(optimizer)}
            if differing := [k for k, v in signature.items() if v not in (first[k], last[k])]:
                raise self._refusal(f"is the checkpoint of a run with other {', '.join(differing)}")
            self._signature = first
            self._take_settings(network, optimizer)
            return self._restore(record, tensors, decoder)

    def _take_settings(self, network: Layer, optimizer: Any) -> None:
        """What callbacks have changed, and the statistics that the run has taken from its data."""
        own, saved = dict(self.network.walk()), dict(network.walk())
        if [*map(type, own.values())] != [*map(type, saved.values())]:
            raise self._refusal("is the checkpoint of a run that has changed its layers since")
        for layer, twin in zip(own.values(), saved.values()):
            if layer.trainable != twin.trainable:
                layer.trainable = twin.trainable
            for name, value in twin.fields().items():
                changed = isinstance(value, float) and value != getattr(layer, name)
                if changed or isinstance(layer, Standardize):
                    setattr(layer, name, value)
        given = self.call.optimizer.settings()
        for name, value in optimizer.settings().items():
            simple = isinstance(value, int | float | tuple | Schedule) or name == "clip_norm"
            if simple and _digest(value) != _digest(given.get(name)):
                setattr(self.call.optimizer, name, value)

    def _restore(self, record: Any, tensors: dict[str, Array], decoder: Decoder) -> Run:
        run, network = record["run"], self.network
        history = History(
            (name, tensors[f"history/{n}"].tolist() if kept is None else decoder.value(kept))
            for n, (name, kept) in enumerate(run["history"])
        )
        history.best_epoch = run["best_epoch"]
        best = run["best"] and decode_state(run["best"], tensors, network, "best/")
        state, prefix = (run["last"], "last/") if run["last"] else (record["state"], "")
        decode_state(state, tensors, network, prefix).restore(network, self.call.optimizer)
        return Run(history, best, bool(run["stopped"]), int(run["first_epoch"]))

    def is_due(self, epoch_ended: bool) -> bool:
        least = max(self._cost / _WRITING_SHARE, 0 if epoch_ended else _LONG_EPOCH_SECONDS)
        return self.call.company.gather(perf_counter() - self._written > least)[0]

    def write(self, run: Run, last: Snapshot | None = None) -> None:
        """`last` is where training stood, if the network has since gone back to its best state."""
        if self.call.company.rank:
            return
        start, encoder = perf_counter(), Encoder()
        history, columns = _encode_history(run.history, encoder)
        record, tensors = models.describe(self.network, encoder)
        record["run"] = {
            "signature": self._signature,
            "history": history,
            "best_epoch": run.history.best_epoch,
            "stopped": run.stopped,
            "first_epoch": run.first_epoch,
        }
        for name, snapshot in (("best", run.best), ("last", last)):
            record["run"][name] = None
            if snapshot:
                record["run"][name], kept = encode_state(snapshot, self.network, f"{name}/")
                tensors |= kept
        container.write(self.path, record, tensors | columns)
        self._written = perf_counter()
        self._cost = self._written - start

    def discard(self) -> None:
        """Remove what this call has written."""
        if self._cost:
            self.path.unlink(missing_ok=True)


def _encode_history(history: History, encoder: Encoder) -> Saved:
    """Scores go in tensors, as there may be millions. Callbacks may have added anything else."""
    record, tensors = [], {}
    for number, (name, values) in enumerate(history.items()):
        if plain := isinstance(values, list) and set(map(type, values)) <= {float}:
            tensors[f"history/{number}"] = np.array(values, np.float64)
        record.append([name, None if plain else encoder.value(values, f"history[{name!r}]")])
    return record, tensors


def _signature(source: Source, validation: Iterable[Data] | None) -> dict[str, Any]:
    network, objective, optimizer, options, company, _ = source.call
    return {
        "architecture": _architecture(network),
        "data": company.gather(_fingerprint(source.given)),
        "validation data": company.gather(validation is not None and _fingerprint(validation)),
        "loss": _digest(objective),
        "optimizer": _digest(optimizer),
        "batch size": None if isinstance(source.given, Loader) else options.batch_size,
        "shuffle": bool(options.shuffle),
        "patience": options.patience,
        "precision": options.bfloat16,
        "metrics": list(options.metrics),
    }


def _architecture(network: Any) -> str:
    return _digest((network.layers, network.dtype, network.layout))


def _digest(value: Any) -> str:
    encoder = Encoder()
    return container.checksum([encoder.value(value), encoder.layers], encoder.tensors)


def _fingerprint(parts: Iterable[Data]) -> str:
    """Of the values, whatever their type and order in memory."""
    digest = hashlib.sha256()
    if isinstance(parts, Loader) and not isinstance(parts.items, Sequence):
        # It may shuffle or augment, so it is known by its size and by the tensors that it shows.
        loader = parts.items
        digest.update(repr((length_hint(loader), getattr(loader, "batch_size", None))).encode())
        tensors = getattr(getattr(loader, "dataset", None), "tensors", ())
        parts = [Data(np.asarray(tensor)) for tensor in tensors]
    for data in parts:
        for array in data.slots.values():
            digest.update(repr((len(data), array[:1].size)).encode())
            for block in _contents(data, array):
                digest.update(np.ascontiguousarray(block, "<f8").data)
    return digest.hexdigest()


def _contents(data: Data, array: Table) -> Iterable[Array]:
    if isinstance(array, SparseRows):
        return array.canonical(data.subset)
    return (array[rows] for rows in data.blocks(array))
