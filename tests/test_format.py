"""The promise that a saved model opens in every later release. These tests may only grow."""

import dataclasses
import json
from pathlib import Path

import every_layer
import numpy as np
import pytest
from numpy.testing import assert_allclose

import canter as ct
from canter.files import classes, container
from canter.files.decoding import Decoder
from canter.files.encoding import Encoder
from canter.formula.primitives import PRIMITIVES
from canter.optimizers.base import OPTIMIZERS
from canter.schedules import SCHEDULES

KEPT = Path(__file__).parent / "kept"


def vocabulary():
    """Every name that a file can hold, with the names that may go with it."""

    def fields(cls):
        return [field.name for field in dataclasses.fields(cls)]

    def settings(function):
        return list(Encoder().value(function).popitem()[1]["settings"])

    formulas = {n: f for n, f in ct.activators.items() if type(f) is ct.Activator}
    kinds = {
        "layer": {name: fields(cls) for name, cls in classes.LAYERS.items()},
        "activator": {name: settings(function) for name, function in formulas.items()},
        "loss": {name: settings(function) for name, function in ct.losses.items()},
        "optimizer": {name: fields(cls) for name, cls in OPTIMIZERS.items()},
        "state": {name: cls().rule().state for name, cls in OPTIMIZERS.items()},
        "schedule": {name: fields(cls) for name, cls in SCHEDULES.items()},
        "operation": {name: [str(each.arity)] for name, each in PRIMITIVES.items()},
    }
    return {(kind, name): [*words] for kind in kinds for name, words in kinds[kind].items()}


@pytest.mark.parametrize("version", range(1, container.FORMAT + 1))
def test_the_kept_file_predicts_and_trains_as_when_it_was_written(version):
    net = ct.load(KEPT / f"format-{version}.safetensors")
    expected = json.loads((KEPT / f"format-{version}.json").read_text())
    for name, outputs in every_layer.results(net).items():
        assert_allclose(outputs, expected[name], atol=1e-5, err_msg=name)
    assert not np.allclose(*expected.values(), atol=1e-3)


def test_the_kept_file_uses_every_layer_and_every_public_layer_has_a_name():
    used = {type(layer) for _, layer in ct.load(KEPT / "format-1.safetensors").walk()}
    named = set(classes.LAYERS.values())
    public = [item for item in map(vars(ct).get, ct.__all__) if isinstance(item, type)]
    assert {cls for cls in public if issubclass(cls, ct.Layer)} - named == {ct.Layer, ct.Activator}
    assert named <= used


def test_no_name_that_a_file_can_hold_goes_away_or_is_missing_from_the_list():
    lines = [line.split() for line in (KEPT / "names.txt").read_text().splitlines()]
    kept = {(kind, name): set(words) for kind, name, *words in lines}
    assert kept == {key: set(words) for key, words in vocabulary().items()}


REGISTERED = [
    *ct.activators.values(),
    ct.softmax,
    ct.gelu(approximate="tanh"),
    *ct.losses.values(),
    ct.cross_entropy(label_smoothing=0.1),
    *(cls(0.5, weight_decay=0.25, clip_norm=2) for cls in OPTIMIZERS.values()),
    *(cls(0.5, 1) for cls in SCHEDULES.values()),
]


@pytest.mark.parametrize("item", REGISTERED, ids=repr)
def test_everything_registered_comes_back_from_json(item):
    encoder = Encoder()
    record, layers = json.loads(json.dumps([encoder.value(item), encoder.layers]))
    decoded = Decoder(layers, encoder.tensors).value(record)
    assert (type(decoded), repr(decoded)) == (type(item), repr(item))
