"""Layers, losses and optimizers as plain data for JSON, with their arrays set aside."""

import dataclasses
import math
from contextlib import suppress
from typing import Any

import numpy as np

from canter.compiled.graphs import Objective
from canter.files import classes, formulas
from canter.files.errors import Unsaved
from canter.functions.activator import Activator, activator
from canter.functions.loss import Loss
from canter.functions.special import Softmax
from canter.functions.traced import Traced
from canter.layers.base import Layer
from canter.layers.fields import initializers_of
from canter.memory import Array
from canter.optimizers.base import OPTIMIZERS, Optimizer
from canter.schedules import SCHEDULES, Schedule


class Encoder:
    """Gathers `layers`, each after those inside it, and the arrays among their settings."""

    def __init__(self) -> None:
        self.layers: list[Any] = []
        self.tensors: dict[str, Array] = {}
        self.classes: dict[str, type[Layer]] = {}
        self._numbers: dict[Layer, int] = {}

    def value(self, value: Any, what: str = "A setting") -> Any:
        """Numbers and text stand as they are, a tuple as a list, the rest as `{kind: content}`."""
        value = value.item() if isinstance(value, np.generic) else value
        match value:
            case float() if not math.isfinite(value):
                return {"float": value.hex()}
            case None | bool() | int() | float() | str():
                return value
            case tuple() | range():
                return [self.value(item, what) for item in value]
            case list():
                return {"list": self.value(tuple(value), what)}
            case dict():
                return {"dict": self.value(tuple(value.items()), what)}
            case np.dtype():
                return {"dtype": value.name}
            case np.ndarray() if _is_data(value):
                key = f"fields/{len(self.tensors)}"
                self.tensors[key] = value.astype(value.dtype.newbyteorder("="))
                return {"array": key}
        return self._object(value, what)

    def _object(self, value: Any, what: str) -> Any:
        match value:
            case Activator() if type(value) is Activator:
                return {"activator": self._traced(value.traced)}
            case formulas.Recorded():
                return {"function": self._traced(value.traced)}
            case Softmax():
                return {"activator": {"name": "softmax", "settings": {}}}
            case Layer():
                return {"layer": self._layer(value)}
            case type() if issubclass(value, Layer):
                return {"class": self._class(value)}
            case Loss():
                return {"loss": self._traced(value.traced)}
            case Objective():
                return {"objective": self._named(_fields(value))}
            case Optimizer():
                return {"optimizer": self._optimizer(value)}
            case Schedule() if type(value) in SCHEDULES.values():
                settings = self._named(_fields(value), "The optimizer's ")
                return {"schedule": {"name": type(value).__name__, "settings": settings}}
        if not callable(value):
            raise TypeError(
                f"{what} is of the type {type(value).__name__}, which a model file cannot hold. "
                "Use numbers, text, arrays of numbers, layers, or tuples, lists and dicts of these."
            )
        return {"unsaved": value.what if isinstance(value, Unsaved) else what}

    def _named(self, values: dict[str, Any], whose: str = "") -> dict[str, Any]:
        return {name: self.value(value, whose + name) for name, value in values.items()}

    def _traced(self, traced: Traced) -> dict[str, Any]:
        if traced.builtin:  # with its defaults, so that the file does not depend on them
            return {"name": traced.name, "settings": self._named(traced.defaults | traced.settings)}
        # These settings are in the formula already, and are kept only to be shown.
        settings = self._named({k: v for k, v in traced.settings.items() if _is_data(v)})
        formula = formulas.encode([traced.body])
        return {"name": traced.name, "settings": settings, "formula": formula}

    def _optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        settings, whose = optimizer.settings(), "The optimizer's "
        if type(optimizer) in OPTIMIZERS.values():
            settings = {name: settings[name] for name in _fields(optimizer)}
            return {"name": optimizer.name, "settings": self._named(settings, whose)}
        rule = optimizer.rule()
        kept = {name: value for name, value in settings.items() if name == "lr" or _is_data(value)}
        return {
            "name": optimizer.name,
            "settings": self._named(kept, whose),
            "state": list(rule.state),
            "formula": formulas.encode(rule.results),
        }

    def _class(self, cls: type[Layer]) -> str:
        self.classes[classes.name_of(cls)] = cls
        return classes.name_of(cls)

    def _layer(self, layer: Layer) -> int:
        if layer not in self._numbers:
            whose = f"{type(layer).__name__}'s "
            placed, named = layer._given or ((), _layer_fields(layer))
            record = {
                "class": self._class(type(layer)),
                "settings": self._named({k: _traceable(v, k) for k, v in named.items()}, whose),
                "trainable": bool(layer.trainable),
            }
            if not layer.is_builtin():
                record["arguments"] = self.value(tuple(map(_traceable, placed)), f"{whose}argument")
                record["attributes"] = self._named(_attributes(layer))
            self._numbers[layer] = len(self.layers)
            self.layers.append(record)
        return self._numbers[layer]


def _fields(item: Any) -> dict[str, Any]:
    fields = dataclasses.fields(item)
    return {field.name: getattr(item, field.name) for field in fields if field.init}


def _layer_fields(layer: Layer) -> dict[str, Any]:
    """Initializers count only where they have yet to act, or say that there is no parameter."""
    starts = initializers_of(layer)
    return {
        name: value
        for name, value in _fields(layer).items()
        if name not in starts or value is None or not (layer._built or value is starts[name])
    }


def _attributes(layer: Layer) -> dict[str, Any]:
    """What making a user's layer anew might not bring back: inner layers change, draws differ."""
    given = {"trainable"} | (set() if layer._given else _fields(layer).keys())
    return {
        name: value
        for name, value in vars(layer).items()
        if (name[0] != "_" or isinstance(value, np.ndarray)) and name not in given
        if _is_data(value)
    }


def _is_data(value: Any) -> bool:
    """Whether a file holds it in full."""
    if isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value) in (tuple, list, dict) and all(map(_is_data, items))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.itemsize <= 8
    return isinstance(value, bool | int | float | str | Layer | None)


def _traceable(value: Any, name: str = "") -> Any:
    """A plain function in a user's layer is kept as a formula, if it can be traced as one."""
    known = isinstance(value, Layer | Unsaved | formulas.Recorded | Loss | Schedule | type)
    if callable(value) and not known and name not in ("set_w", "set_b"):
        with suppress(Exception):
            return formulas.Recorded(activator(value).traced)
    return value
