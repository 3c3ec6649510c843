"""A network with all its training state, to and from a file."""

import json
import os
from collections.abc import Callable
from typing import Any

from canter.compiled.graphs import Objective
from canter.files import classes, container
from canter.files.container import refusing
from canter.files.decoding import Decoder
from canter.files.encoding import Encoder
from canter.files.state import decode_state, encode_state, keyed_state
from canter.layers.base import Layer
from canter.memory import Array
from canter.network import Network
from canter.optimizers.base import Optimizer
from canter.training import edge
from canter.training.standing import Snapshot

Path = str | os.PathLike[str]


def describe(
    network: Network, encoder: Encoder | None = None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The record and the tensors of a model file."""
    encoder, standing = encoder or Encoder(), network.standing
    now = Snapshot.of(network, standing.optimizer, list(network.state().values()))
    now.standing.columns = edge.fitted_columns(network)
    state, tensors = encode_state(now, network, "")
    record = {
        "network": encoder.value(network),
        "objective": encoder.value(standing.objective),
        "optimizer": encoder.value(standing.optimizer),
        "layers": encoder.layers,
        "tied": _ties(network),
        "state": state,
    }
    return record, tensors | encoder.tensors


def _places(network: Network) -> dict[str, tuple[Layer, str]]:
    """The layer and the name for each place of a parameter. A shared layer has its first only."""
    prefixes = {layer: prefix for prefix, layer in reversed(network.walk())}
    return {
        prefixes[layer] + name: (layer, name)
        for _, layer in network.walk()
        for name in layer._parameters
    }


def _ties(network: Network) -> dict[str, str]:
    """For each parameter that a second layer holds too: from its key there to its first key."""
    first = {parameter: key for key, parameter in network.state().items()}
    ties = {key: first[layer._parameters[name]] for key, (layer, name) in _places(network).items()}
    return {key: source for key, source in ties.items() if key != source}


def save(network: Network, path: Path) -> None:
    with network.lock:
        network.programs()  # layers that were added since get their seeds
        record, tensors = describe(network, encoder := Encoder())
        with refusing(path, "was not written, because it could not be loaded again"):
            _assemble(json.loads(json.dumps(record)), tensors, encoder.classes.__getitem__)
        container.write(path, record, tensors)


def load(path: Path) -> Network:
    record, tensors = container.read(path)
    with refusing(path):
        network, state = _assemble(record, tensors, classes.named)
        network.reseed(state.standing.seed)
        state.restore(network, network.optimizer)
    edge.hand_down_columns(network)
    return network


def _assemble(
    record: Any, tensors: dict[str, Array], find_class: Callable[[str], type[Layer]]
) -> tuple[Network, Snapshot]:
    """The network without its weights, and the state to put into it. Copies no weights."""
    decoder = Decoder(record["layers"], tensors, find_class)

    def part(name: str, kind: Any) -> Any:
        if not isinstance(value := decoder.value(record[name]), kind):
            raise TypeError(f"it holds something else in place of the {name}")
        return value

    network: Network = part("network", Network)
    network.standing.objective = part("objective", Objective | None)
    network.standing.optimizer = part("optimizer", Optimizer | None)
    _tie(network, record["tied"])
    network.programs()  # users' layers may have got other inner layers, which take its type now
    state = decode_state(record["state"], tensors, network, "")
    wanted = keyed_state(network, network.optimizer).keys()
    if missing := wanted - tensors.keys():
        raise ValueError(f"it lacks the weights {min(missing)!r}")
    # A checkpoint keeps further tensors, under prefixes of its own.
    if spare := {key for key in tensors if key.startswith("optimizer/") or "/" not in key} - wanted:
        raise ValueError(f"no layer has a place for its weights {min(spare)!r}")
    return network, state


def _tie(network: Network, ties: dict[str, str]) -> None:
    places = _places(network)
    for key, source in ties.items():
        (layer, name), (holder, held) = places[key], places[source]
        if layer._parameters[name].shape != holder._parameters[held].shape:
            raise ValueError(f"{key} and {source} differ in shape")
        setattr(layer, name, holder._parameters[held])
