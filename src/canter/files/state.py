"""What training changes, as a record and tensors: weights, counts and the optimizer's state."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from canter import checks
from canter.layers import limits
from canter.memory import Array, Shape
from canter.network import Network
from canter.optimizers.base import Optimizer
from canter.parameter import Parameter
from canter.training.standing import Snapshot, Standing

_COUNTS = ("epoch", "place", "steps", "draws")


def keyed_state(network: Network, optimizer: Optimizer | None) -> dict[str, Parameter]:
    """The network's parameters and the optimizer's arrays for them, by their tensors' names."""
    keyed, memory = network.state(), optimizer.memory if optimizer else {}
    return keyed | {
        f"optimizer/{key}/{name}": state
        for key, parameter in keyed.items()
        if parameter in memory
        for name, state in memory[parameter].arrays.items()
    }


def encode_state(
    snapshot: Snapshot, network: Network, prefix: str
) -> tuple[dict[str, Any], dict[str, Array]]:
    standing, arrays, missed = snapshot.standing, snapshot.arrays, snapshot.missed
    keyed = keyed_state(network, standing.optimizer)
    record = {name: getattr(standing, name) for name in ("seed", *_COUNTS, "partial", "columns")}
    record |= {
        "sample_shape": None if standing.sample_shape is None else list(standing.sample_shape),
        "pristine": [key for key, parameter in keyed.items() if parameter in snapshot.pristine],
        "optimizer_steps": snapshot.optimizer_steps,
        "missed": {key: missed[each] for key, each in keyed.items() if each in missed},
    }
    return record, {prefix + key: arrays[each] for key, each in keyed.items() if each in arrays}


def decode_state(record: Any, tensors: dict[str, Array], network: Network, prefix: str) -> Snapshot:
    """A snapshot that can be restored into `network` and the optimizer that it remembers."""
    own, optimizer = network.state(), network.standing.optimizer
    _match(own, tensors, prefix)  # first, so that the optimizer's arrays take the weights' types
    steps = _count(record["optimizer_steps"], "optimizer_steps")
    missed = {key: _count(count, "missed") for key, count in record["missed"].items()}
    if optimizer:
        state = optimizer.rule().state
        if len(missed) * len(state) > len(tensors):
            raise ValueError("it lacks some of the optimizer's state")
        optimizer.begin({key: own[key] for key in missed}, state)
    return Snapshot(
        _standing(record, network.standing),
        _match(keyed_state(network, optimizer), tensors, prefix),
        {own[key] for key in record["pristine"]},
        steps,
        {own[key]: count for key, count in missed.items()},
    )


def _standing(record: Any, current: Standing) -> Standing:
    shape, columns = record["sample_shape"], record["columns"]
    counts: dict[str, Any] = {name: _count(record[name], name) for name in _COUNTS}
    return replace(
        current,
        **counts,
        seed=_count(record["seed"], "seed", bits=63),
        partial=checks.number(record["partial"], "partial"),
        columns=None if columns is None else [str(name) for name in columns],
        sample_shape=None if shape is None else _sample_shape(shape),
    )


def _count(value: Any, name: str, bits: int = 62) -> int:
    """Counts go on rising in signed 64-bit words."""
    if checks.whole(value, name, 0) >> bits:
        raise ValueError(f"its {name} is too large")
    return int(value)


def _sample_shape(sizes: Any) -> Shape:
    shape = tuple(checks.whole(size, "A length") for size in sizes)
    if len(shape) > 32 or math.prod(shape) > limits.MOST_VALUES:
        raise ValueError("its samples are too large")
    return shape


def _match(
    keyed: dict[str, Parameter], tensors: dict[str, Array], prefix: str
) -> dict[Parameter, Array]:
    """Compares shapes before anything is allocated: a file can ask for no more than it holds."""
    found = {}
    for key, parameter in keyed.items():
        if (array := tensors.get(prefix + key)) is not None:
            if array.shape != parameter.shape or array.dtype not in (np.float32, np.float64):
                raise ValueError(
                    f"{key} should have shape {parameter.shape}, "
                    f"but is {array.dtype} of shape {array.shape}"
                )
            parameter.adopt(parameter.seed or (), array.dtype)
            found[parameter] = array
    return found
