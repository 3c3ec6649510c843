"""`Optimizer`: settings, an elementwise rule, and the state that it keeps for each parameter."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from functools import partial
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import numpy as np

from canter import checks
from canter.formula.expr import Expr
from canter.formula.tracing import TraceError, expression, trace, variable
from canter.optimizers.pickling import Travelling
from canter.parameter import Parameter
from canter.schedules import check_rate

Rate = float | Callable[[int], float]
Check = Callable[[Any, str], Any]

OPTIMIZERS: dict[str, type["Optimizer"]] = {}
"""The built-in ones."""

_BOOKKEEPING = frozenset({"steps", "memory", "revision"})


class Rule(NamedTuple):
    """The new weight and state, as formulas.

    Leaves are "weight", "gradient", "steps", `("state", name)` and `("setting", name)`.
    """

    state: tuple[str, ...]
    results: tuple[Expr, ...]


@dataclass
class Memory:
    """What an optimizer remembers of one parameter."""

    arrays: dict[str, Parameter]
    missed: int
    """The optimizer's steps that did not update this parameter, as of `Optimizer.settle`."""


def _with_plain_defaults(cls: type) -> dict[str, Any]:
    """The annotations of `cls`, and one for each default that is written as a bare `lr = 0.1`."""
    annotations = inspect.get_annotations(cls)
    bare = {
        name
        for name, value in vars(cls).items()
        if name == "lr" or isinstance(value, Real | tuple)
        if not (name in annotations or name.startswith("_") or name == "decays_itself")
    }
    if not bare:
        return annotations
    order = [name for name in annotations if name not in vars(cls) and name != "_"]
    order += [name for name in vars(cls) if name in bare or name in annotations]
    return {name: annotations.get(name, Any) for name in order}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _plain(value: Any, name: str) -> Any:
    """A setting of a user's rule, in the form that can be compared and saved."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, list | tuple):
        return tuple(_plain(item, f"Each of {name}") for item in value)
    return checks.number(value, name) if _is_number(value) else value


@dataclass_transform(eq_default=False)
@dataclass(eq=False, repr=False)
class Optimizer:
    """The base of all optimizers. A subclass is a dataclass with a field `lr` and an `update`.

    Every public attribute is a setting. Numeric ones are read when a step runs, so changing them
    compiles nothing.
    """

    decays_itself: ClassVar[bool] = False
    """`update` applies `weight_decay`. Otherwise it is added to the gradient beforehand."""
    _checks: ClassVar[dict[str, Check]] = {
        "lr": check_rate,
        "weight_decay": partial(checks.number, low=0),
        "clip_norm": lambda norm, name: None if norm is None else checks.positive(norm, name),
    }

    _: KW_ONLY
    weight_decay: float = 0.0
    clip_norm: float | None = None
    """The gradients of all parameters are scaled down together, to at most this norm."""

    def __init_subclass__(cls) -> None:
        cls.__annotations__ = _with_plain_defaults(cls)
        if taken := cls.__annotations__.keys() & (_BOOKKEEPING | {"name"}):
            raise TypeError(f"{cls.__name__} cannot have a setting {taken.pop()!r}. Rename it.")
        keeps_init = "__init__" in vars(cls) or not cls.__annotations__
        dataclass(eq=False, repr=False, init=not keeps_init)(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        optimizer = super().__new__(cls)
        optimizer._start()
        return optimizer

    def _start(self) -> None:
        self.lr: Any
        vars(self)["steps"] = 0
        self.steps: Any
        """The updates made so far. Inside `update`, the parameter's own, counting this one."""
        self.memory: dict[Parameter, Memory] = {}
        self.revision = 0
        """Rises when a setting changes, or the parameters that are being updated."""
        self._updating: set[Parameter] = set()
        self._settled = 0
        fields = sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)
        self._names = tuple(field.name for field in fields)

    @property
    def name(self) -> str:
        return type(self).__name__

    # What subclasses write

    def update(self, weight: Any, gradient: Any, *state: Any) -> Any:
        """The new weight, then each new state. Further arguments name state that starts at 0."""
        raise NotImplementedError(f"{self.name} must define update(self, weight, gradient).")

    def initial_state(self, name: str, key: str) -> Any:
        """What the state `name` of the parameter `key` starts as."""
        return 0.0

    # Settings

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "steps":  # no parameter may have missed more steps than there were
            self.settle()
            return self.rewind(checks.whole(value, name, 0), {})
        if name not in _BOOKKEEPING and not name.startswith("_"):
            value = self._checks.get(name, _plain)(value, name)
            if name not in self._names:
                self._add_setting(name)
            self.revision += 1
        object.__setattr__(self, name, value)

    def _add_setting(self, name: str) -> None:
        self._names += (name,)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def numbers(self) -> dict[str, Any]:
        """The settings that a step reads, with tuples spread out as `name.0`, `name.1`, …"""
        found: dict[str, Any] = {}
        for name, value in self.settings().items():
            if isinstance(value, tuple):
                found |= {f"{name}.{n}": item for n, item in enumerate(value) if _is_number(item)}
            elif name == "lr" or _is_number(value):
                found[name] = value
        return found

    def _symbolic_settings(self, symbol: Callable[[Any], Any]) -> dict[str, Any]:
        """The settings, with `symbol(leaf)` for each of `numbers`."""
        numbers = self.numbers()

        def symbolic(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(symbolic(f"{name}.{n}", item) for n, item in enumerate(value))
            return symbol(("setting", name)) if name in numbers else value

        return {name: symbolic(name, value) for name, value in self._shown_settings().items()}

    def _shown_settings(self) -> dict[str, Any]:
        """All but those that only say how the state starts."""
        fields = dataclasses.fields(self)
        starts = [field.name for field in fields if field.metadata.get("initializer")]
        return {name: value for name, value in self.settings().items() if name not in starts}

    def structure(self) -> tuple[Any, ...]:
        """Equal as long as the rule is."""
        return tuple(self._symbolic_settings(tuple).items())

    def rule(self) -> Rule:
        if "lr" not in self._names:
            raise TypeError(f"{self.name} needs a setting `lr`, as in `lr: float = 0.01`.")
        symbolic = self.__copy__()
        vars(symbolic).update(self._symbolic_settings(variable), steps=variable("steps"))
        weight, gradient = variable("weight"), variable("gradient")
        if not self.decays_itself:
            gradient = gradient + symbolic.weight_decay * weight
        parameters = list(inspect.signature(self.update).parameters.values())[2:]
        state = tuple(each.name for each in parameters if each.kind is not each.VAR_POSITIONAL)
        results = trace(symbolic.update, weight, gradient, *(variable(("state", s)) for s in state))
        results = results if isinstance(results, tuple | list) else (results,)
        if len(results) != 1 + len(state):
            raise TraceError(f"{self.name}.update must return: {', '.join(['weight', *state])}.")
        return Rule(state, tuple(map(expression, results)))

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        lr = vars(self).get("lr")
        return vars(self) | {"lr": Travelling(lr)} if callable(lr) else vars(self)

    def __repr__(self) -> str:
        optional = [field.name for field in dataclasses.fields(self) if field.kw_only]
        shown = [
            f"{name}={value!r}"
            for name, value in self._shown_settings().items()
            if name not in optional or value != getattr(type(self), name, MISSING)
        ]
        return f"{self.name}({', '.join(shown)})"

    # State

    def count_steps(self, steps: int) -> None:
        """So many more updates have been made."""
        vars(self)["steps"] += steps

    def settle(self) -> None:
        """Bring each parameter's count of missed steps up to date."""
        for parameter, memory in self.memory.items():
            if parameter not in self._updating:
                memory.missed += self.steps - self._settled
        self._settled = self.steps

    def clocks(self, parameters: Iterable[Parameter]) -> tuple[int, ...]:
        """For each, the place of the first among them that has had as many updates."""
        missed = [self.memory[parameter].missed for parameter in parameters]
        return tuple(map(missed.index, missed))

    def rewind(self, steps: int, missed: dict[Parameter, int]) -> None:
        """Put the counts back to what they once were."""
        vars(self)["steps"] = self._settled = steps
        self.revision += 1
        for parameter, memory in self.memory.items():
            memory.missed = missed.get(parameter, min(memory.missed, steps))

    def begin(self, parameters: dict[str, Parameter], state: Sequence[str]) -> None:
        """From now on, steps update these parameters."""
        self.settle()
        for key, parameter in parameters.items():
            if parameter not in self.memory:
                arrays = {
                    name: Parameter(parameter.shape, self.initial_state(name, key), learned=False)
                    for name in state
                }
                self.memory[parameter] = Memory(arrays, self.steps)
            for array in self.memory[parameter].arrays.values():
                array.adopt((), parameter.dtype)
        self._updating = set(parameters.values())
        self.revision += 1


class Loaded(Optimizer):
    """A user's optimizer from a model file: its traced rule, and its settings."""

    def __init__(self, name: str, rule: Rule, settings: dict[str, Any]) -> None:
        self._name, self._rule, self._names = name, rule, tuple(settings)
        for setting, value in settings.items():
            setattr(self, setting, value)

    @property
    def name(self) -> str:
        return self._name

    def rule(self) -> Rule:
        return self._rule
