"""A network with all its training state, to and from a file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from canter import checks
from canter.files import container
from canter.files.container import ModelFileError
from canter.files.objects import Decoder, Encoder
from canter.memory import Array
from canter.network import Network
from canter.optimizers.base import Optimizer
from canter.parameter import Parameter
from canter.training.standing import Snapshot, Standing

Path = str | os.PathLike[str]
_COUNTS = ("seed", "epoch", "place", "steps", "draws")


def describe(network: Network) -> tuple[dict[str, Any], dict[str, Array]]:
    """The record and the tensors of a model file."""
    encoder, standing = Encoder(), network.standing
    record = {
        "network": encoder.value(network),
        "objective": encoder.value(standing.objective),
        "optimizer": encoder.value(standing.optimizer),
        "layers": encoder.layers,
        "frozen": [prefix for prefix, layer in network.walk() if not layer.trainable],
    }
    now = Snapshot.of(network, standing.optimizer, list(network.state().values()))
    record["state"], tensors = encode_state(now, network, "")
    return record, tensors | encoder.tensors


def save(network: Network, path: Path) -> None:
    with network.lock:
        network.programs()  # layers that were added since get their seeds
        container.write(path, *describe(network))


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    """Whatever is wrong with a file's content ends in one kind of error."""
    try:
        yield
    except ModelFileError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        AssertionError,
        RecursionError,
    ) as error:
        raise ModelFileError(
            f"{path} is not a valid model: {str(error)[:300]} ({type(error).__name__})."
        ) from error


def load(path: Path) -> Network:
    record, tensors = container.read(path)
    with refusing(path):
        decoder = Decoder(record["layers"], tensors)
        network = decoder.value(record["network"])
        if not isinstance(network, Network):
            raise TypeError("it holds no network")
        standing = network.standing
        standing.objective, standing.optimizer = (
            decoder.value(record[key]) for key in ("objective", "optimizer")
        )
        if standing.objective is not None:
            standing.objective_for(standing.objective.loss)
        if standing.optimizer is not None:
            standing.optimizer_for(standing.optimizer)
        if missing := network.state().keys() - tensors.keys():
            raise ValueError(f"it lacks the weights {sorted(missing)}")
        state = decode_state(record["state"], tensors, network, "")
        network.reseed(state.standing.seed)
        state.restore(network, standing.optimizer)
        frozen = set(record["frozen"])
        for prefix, layer in network.walk():
            if prefix in frozen and layer.state():
                layer.trainable = False
    return network


def _keyed(network: Network, optimizer: Optimizer | None) -> dict[str, Parameter]:
    keyed = network.state()
    for key, parameter in list(keyed.items()):
        if optimizer and parameter in optimizer.memory:
            keyed |= {
                f"optimizer/{key}/{name}": state
                for name, state in optimizer.memory[parameter].arrays.items()
            }
    return keyed


def encode_state(
    snapshot: Snapshot, network: Network, prefix: str
) -> tuple[dict[str, Any], dict[str, Array]]:
    standing = snapshot.standing
    keyed = _keyed(network, standing.optimizer)
    record = {name: getattr(standing, name) for name in (*_COUNTS, "partial", "columns")} | {
        "sample_shape": standing.sample_shape and list(standing.sample_shape),
        "pristine": [key for key, parameter in keyed.items() if parameter in snapshot.pristine],
        "optimizer_steps": snapshot.optimizer_steps,
        "missed": {
            key: snapshot.missed[parameter]
            for key, parameter in keyed.items()
            if parameter in snapshot.missed
        },
    }
    return record, {
        prefix + key: snapshot.arrays[p] for key, p in keyed.items() if p in snapshot.arrays
    }


def decode_state(record: Any, tensors: dict[str, Array], network: Network, prefix: str) -> Snapshot:
    """A snapshot that can be restored into `network` and the optimizer that it remembers."""
    own, optimizer = network.state(), network.standing.optimizer
    _match(own, tensors, prefix)
    if optimizer:
        optimizer.begin({key: own[key] for key in record["missed"]}, optimizer.rule().state)
    counts = {name: checks.whole(record[name], name, 0) % (1 << 63) for name in _COUNTS}
    shape, columns = record["sample_shape"], record["columns"]
    standing: Standing = replace(
        network.standing,
        **counts,
        partial=checks.number(record["partial"], "partial"),
        columns=None if columns is None else [str(name) for name in columns],
        sample_shape=None
        if shape is None
        else tuple(checks.whole(size, "A size") for size in shape),
    )
    return Snapshot(
        standing,
        _match(_keyed(network, optimizer), tensors, prefix),
        {own[key] for key in record["pristine"]},
        checks.whole(record["optimizer_steps"], "steps", 0) % (1 << 62),
        {
            own[key]: checks.whole(count, "missed", 0) % (1 << 62)
            for key, count in record["missed"].items()
        },
    )


def _match(
    keyed: dict[str, Parameter], tensors: dict[str, Array], prefix: str
) -> dict[Parameter, Array]:
    """Shapes are compared before anything is allocated, so a file can ask for no more than it holds."""
    found = {}
    for key, parameter in keyed.items():
        if (array := tensors.get(prefix + key)) is not None:
            if array.shape != parameter.shape or array.dtype not in (np.float32, np.float64):
                raise ValueError(
                    f"{key} should have shape {parameter.shape}, but is {array.dtype} of shape {array.shape}"
                )
            parameter.adopt(parameter.seed or (), array.dtype)
            found[parameter] = array
    return found
