"""Layers, losses and optimizers as plain data. Reading only looks names up: it runs no text."""

import dataclasses
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from canter.compiled.graphs import Objective
from canter.files import formulas
from canter.files.container import ModelFileError
from canter.functions import activators, losses
from canter.functions.activator import Activator, activator
from canter.functions.loss import Loss
from canter.functions.traced import Traced
from canter.layers.base import LAYERS, Layer
from canter.memory import Array
from canter.optimizers.base import OPTIMIZERS, Loaded, Optimizer, Rule
from canter.schedules import SCHEDULES, Schedule

MOST_LAYERS = 20_000
"""Counting a shared layer once for each place where it stands."""
MOST_NESTING = 50


@dataclass(frozen=True)
class Unsaved:
    """Stands for a Python function that a file could not hold, and asks for it when it is used."""

    what: str

    def __call__(self, *arguments: Any) -> NoReturn:
        raise ValueError(
            f"{self.what} was a Python function, which a file cannot hold. Assign it again."
        )


def _saved_fields(item: Any) -> dict[str, Any]:
    """Initializers count only where they have yet to act, or say that there is no parameter."""
    values = {field: getattr(item, field.name) for field in dataclasses.fields(item)}
    waiting = isinstance(item, Layer) and not item._built
    return {
        field.name: value
        for field, value in values.items()
        if not field.metadata.get("initializer")
        or value is None
        or (waiting and value is not field.default)
    }


class Encoder:
    """Gathers `layers`, each after those inside it, and the arrays among their fields."""

    def __init__(self) -> None:
        self.layers: list[Any] = []
        self.tensors: dict[str, Array] = {}
        self._numbers: dict[Layer, int] = {}

    def value(self, value: Any, what: str = "A setting") -> Any:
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
            case np.ndarray():
                key = f"fields/{len(self.tensors)}"
                self.tensors[key] = value.astype(value.dtype.newbyteorder("="))
                return {"array": key}
            case Layer():
                return self._layer(value)
            case Loss():
                return {"loss": self._traced(value.traced)}
            case Objective():
                return {"objective": self._fields(value)}
            case Optimizer():
                return self._optimizer(value)
            case Schedule() if type(value).__module__ == Schedule.__module__:
                return {"schedule": [type(value).__name__, self._fields(value, "The optimizer's ")]}
        if not callable(value):
            raise TypeError(f"{what} is a {type(value).__name__}, which a model file cannot hold.")
        return {"unsaved": getattr(value, "what", what)}

    def _fields(self, item: Any, whose: str = "") -> dict[str, Any]:
        return {
            name: self.value(value, whose + name) for name, value in _saved_fields(item).items()
        }

    def _traced(self, traced: Traced) -> list[Any]:
        if traced.builtin:
            return [traced.name, self.value(traced.settings), None]
        return [traced.name, self.value(traced.settings), formulas.encode([traced.body])]

    def _layer(self, layer: Layer) -> Any:
        if type(layer) is Activator:
            return {"activator": self._traced(layer.traced)}
        if layer not in self._numbers:
            whose = f"{type(layer).__name__}'s "
            given = (
                dict(enumerate(layer._given[0])) | layer._given[1]
                if layer._given
                else _saved_fields(layer)
            )
            fields = [
                [key, self.value(_storable(value, key), f"{whose}{key}")]
                for key, value in given.items()
            ]
            self._numbers[layer] = len(self.layers)
            self.layers.append([type(layer).registered_name(), fields])
        return {"layer": self._numbers[layer]}

    def _optimizer(self, optimizer: Optimizer) -> Any:
        name = optimizer.name
        if OPTIMIZERS.get(name) is type(optimizer):
            return {"optimizer": [name, self._fields(optimizer, "The optimizer's "), None]}
        rule = optimizer.rule()
        settings = {
            key: self.value(value, f"The optimizer's {key}")
            for key, value in optimizer.settings().items()
        }
        return {"optimizer": [name, settings, [list(rule.state), formulas.encode(rule.results)]]}


def _storable(value: Any, key: Any) -> Any:
    """A plain function in a user's layer is kept as a formula, if it can be traced as one."""
    if callable(value) and not isinstance(value, Layer | Unsaved) and key not in ("set_w", "set_b"):
        with suppress(Exception):
            return activator(value)
    return value


class Decoder:
    def __init__(self, layers: list[Any], tensors: dict[str, Array]) -> None:
        self._tensors = tensors
        self._layers: list[tuple[Layer, int, int]] = []
        """Each with the count and the depth of the layers that it stands for."""
        if len(layers) > MOST_LAYERS:
            raise ValueError(f"it has more than {MOST_LAYERS} layers")
        for name, fields in layers:
            self._count = self._depth = 1
            given = {key: self.value(value) for key, value in fields}
            if self._count > MOST_LAYERS or self._depth > MOST_NESTING:
                raise ValueError(
                    f"it has more than {MOST_LAYERS} layers, or they nest deeper than {MOST_NESTING}"
                )
            self._layers.append((_rebuild(name, given), self._count, self._depth))

    def value(self, record: Any) -> Any:
        if isinstance(record, list):
            return tuple(map(self.value, record))
        if not isinstance(record, dict):
            return record
        ((kind, content),) = record.items()
        match kind:
            case "float":
                return float.fromhex(content)
            case "list" | "dict":
                return (list if kind == "list" else dict)(self.value(content))
            case "dtype":
                return {name: np.dtype(name) for name in ("float32", "float64")}[content]
            case "array":
                return self._tensors[content]
            case "layer":
                layer, count, depth = self._layers[content]
                self._count, self._depth = self._count + count, max(self._depth, depth + 1)
                return layer
            case "activator":
                return self._formula(activators.named, Activator, ("x",), *content)
            case "loss":
                return self._formula(losses.named, Loss, ("output", "target"), *content)
            case "objective":
                return Objective(**self._fields(content))
            case "optimizer":
                return self._optimizer(*content)
            case "schedule":
                return SCHEDULES[content[0]](**self._fields(content[1]))
            case "unsaved":
                return Unsaved(str(content))
        raise ValueError(f"it holds an unknown {kind!r}")

    def _fields(self, record: Any) -> dict[str, Any]:
        return {name: self.value(value) for name, value in record.items()}

    def _formula(
        self, named: Any, kind: Any, arguments: tuple[str, ...], name: Any, settings: Any, body: Any
    ) -> Any:
        if body is None:
            return named(name, self.value(settings))
        (expr,) = formulas.decode(body, arguments)
        return kind(Traced(str(name), arguments, None, dict(self.value(settings)), expr))

    def _optimizer(self, name: Any, record: Any, rule: Any) -> Optimizer:
        settings = self._fields(record)
        if rule is None:
            return OPTIMIZERS[name](**settings)
        state = tuple(map(str, rule[0]))
        if any(
            key.startswith("_") or hasattr(Loaded("", Rule((), ()), {}), key)
            for key in settings.keys() - {"weight_decay", "clip_norm"}
        ):
            raise ValueError("an optimizer's setting has a name that is taken")
        numbers = Loaded("", Rule((), ()), settings).numbers()
        names = [
            "weight",
            "gradient",
            "steps",
            *(("state", s) for s in state),
            *(("setting", n) for n in numbers),
        ]
        results = formulas.decode(rule[1], names)
        if len(results) != 1 + len(set(state)) or "lr" not in settings:
            raise ValueError("an optimizer's rule is incomplete")
        return Loaded(str(name), Rule(state, results), settings)


def _rebuild(name: str, given: dict[Any, Any]) -> Layer:
    if name not in LAYERS:
        raise ModelFileError(
            f"The model has a layer of the class {name.removeprefix('user.')!r}, which is not registered. "
            "Defining a subclass of ct.Layer registers it: import that class before loading."
        )
    cls = LAYERS[name]
    if cls._keeps_arguments:
        named = {key: value for key, value in given.items() if isinstance(key, str)}
        return cls(*(value for key, value in given.items() if key not in named), **named)
    layer: Layer = cls.__new__(cls)
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        if field.name in given or field.default is dataclasses.MISSING:
            setattr(layer, field.name, given[field.name])
        else:
            setattr(layer, field.name, field.default)
    layer.__post_init__()
    return layer
