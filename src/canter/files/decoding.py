"""Plain data back into layers, losses and optimizers. Names are only looked up: no text is run."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from canter import checks
from canter.compiled.graphs import Objective
from canter.files import classes, formulas
from canter.files.errors import Unsaved
from canter.functions import activators, losses
from canter.functions.activator import Activator
from canter.functions.loss import Loss
from canter.functions.traced import Traced
from canter.layers.base import Layer
from canter.memory import Array
from canter.optimizers.base import OPTIMIZERS, Loaded, Optimizer, Rule
from canter.schedules import SCHEDULES

MOST_LAYERS = 10_000
"""Counting a shared layer once for each place where it stands."""
MOST_NESTING = 32

_MACHINERY = {*dir(Layer), *vars(Layer.__new__(Layer))}
_DTYPES = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefd"}


class _Made(NamedTuple):
    layer: Layer
    places: int
    """Of the layer and all inside it."""
    depth: int


class Decoder:
    def __init__(
        self,
        layers: list[Any],
        tensors: dict[str, Array],
        find_class: Callable[[str], type[Layer]] = classes.named,
    ) -> None:
        self._records, self._find_class = layers, find_class
        self._unused = dict(tensors)
        """An array is handed out once, so a file cannot have it copied again and again."""
        self._made: dict[int, _Made] = {}
        self._places = self._level = self._deepest = 0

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
                return _DTYPES[content]
            case "array":
                return self._unused.pop(content)
            case "layer":
                return self._layer(checks.whole(content, "A layer's number", 0))
            case "class":
                return self._find_class(content)
            case "activator":
                return self._function(content, activators.named, Activator, ("x",))
            case "function":
                return self._function(content, activators.named, formulas.Recorded, ("x",))
            case "loss":
                return self._function(content, losses.named, Loss, ("output", "target"))
            case "objective":
                return _objective(**self._named(content))
            case "optimizer":
                return self._optimizer(content)
            case "schedule":
                return SCHEDULES[content["name"]](**self._named(content["settings"]))
            case "unsaved":
                return Unsaved(str(content))
        raise ValueError(f"it holds an unknown {kind!r}. A newer canter may read it")

    def _named(self, record: Any) -> dict[str, Any]:
        return {name: self.value(value) for name, value in record.items()}

    def _function(self, record: Any, named: Any, kind: Any, arguments: tuple[str, ...]) -> Any:
        name, settings = str(record["name"]), self._named(record["settings"])
        if "formula" not in record:
            return named(name, settings)
        (body,) = formulas.decode(record["formula"], arguments)
        return kind(Traced(name, arguments, None, settings, body))

    def _optimizer(self, record: Any) -> Optimizer:
        name, settings = str(record["name"]), self._named(record["settings"])
        if "formula" not in record:
            return OPTIMIZERS[name](**settings)
        blank = Loaded(name, Rule((), ()), {})
        shared = {field.name for field in dataclasses.fields(blank)}
        if any(key.startswith("_") or hasattr(blank, key) for key in settings.keys() - shared):
            raise ValueError("an optimizer's setting has a name that is taken")
        state = tuple(map(str, record["state"]))
        leaves: set[Any] = {"weight", "gradient", "steps", *(("state", each) for each in state)}
        leaves |= {("setting", each) for each in Loaded(name, blank.rule(), settings).numbers()}
        results = formulas.decode(record["formula"], leaves)
        if not len(results) - 1 == len(set(state)) == len(state) or "lr" not in settings:
            raise ValueError("an optimizer's rule is incomplete")
        return Loaded(name, Rule(state, results), settings)

    def _layer(self, number: int) -> Layer:
        """Counts places as it goes, since layers that share layers can multiply without end."""
        if made := self._made.get(number):
            self._count(made.places, made.depth)
            return made.layer
        places, deepest, self._deepest = self._places, self._deepest, 0
        self._count(1, 1)
        self._level += 1
        layer = self._make(self._records[number])
        self._level -= 1
        self._made[number] = _Made(layer, self._places - places, self._deepest - self._level)
        self._deepest = max(deepest, self._deepest)
        return layer

    def _count(self, places: int, depth: int) -> None:
        self._places += places
        self._deepest = max(self._deepest, self._level + depth)
        if self._places > MOST_LAYERS:
            raise ValueError(f"it has more than {MOST_LAYERS:,} layers")
        if self._deepest > MOST_NESTING:
            raise ValueError(f"its layers nest deeper than {MOST_NESTING}")

    def _make(self, record: Any) -> Layer:
        cls, settings = self._find_class(record["class"]), self._named(record["settings"])
        if cls._handwritten:
            layer = cls(*self.value(record["arguments"]), **settings)
        else:
            layer = _from_fields(cls, settings)
        if not cls.is_builtin():
            _restore_attributes(layer, self._named(record["attributes"]))
        if not checks.flag(record["trainable"], "trainable"):
            layer.trainable = False
        return layer


def _from_fields(cls: type[Layer], settings: dict[str, Any]) -> Layer:
    """Not through `__init__`, which may take its fields in another form, such as `*layers`."""
    fields = dataclasses.fields(cast(Any, cls))
    if unknown := settings.keys() - {field.name for field in fields}:
        raise ValueError(f"{cls.__name__} has no setting {min(unknown)!r} in this version")
    layer = cls.__new__(cls)
    for field in fields:
        if field.name in settings:
            vars(layer)[field.name] = settings[field.name]
        elif field.default_factory is not dataclasses.MISSING:
            vars(layer)[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            vars(layer)[field.name] = field.default
        elif field.init:
            raise KeyError(field.name)
    layer.__post_init__()
    return layer


def _restore_attributes(layer: Layer, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if name.startswith("_"):
            allowed = isinstance(value, np.ndarray) and name not in _MACHINERY
        else:
            allowed = name not in layer._parameters and not callable(getattr(type(layer), name, 0))
        if not allowed and name not in layer.__dataclass_fields__:
            raise ValueError(f"{type(layer).__name__}.{name} cannot be set")
    vars(layer).update(attributes)
    if not (layer._built or layer._unknown_sizes()):
        layer._build()
        vars(layer).update(attributes)
    layer._changed()


def _objective(loss: Any, scale: Any, penalty: Any, count_weights: Any) -> Objective:
    if not isinstance(loss, Loss):
        raise TypeError("it holds something else in place of the loss")
    return Objective(
        loss,
        checks.number(scale, "scale"),
        None if penalty is None else checks.number(penalty, "penalty"),
        checks.flag(count_weights, "count_weights"),
    )
