"""`Optimizer`: settings, an elementwise rule, and the state that the rule keeps for each parameter."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, NamedTuple, dataclass_transform

from canter import checks
from canter.formula.expr import Expr
from canter.formula.tracing import TraceError, expression, variable
from canter.parameter import Parameter

Rate = float | Callable[[int], float]

OPTIMIZERS: dict[str, type["Optimizer"]] = {}
"""The built-in ones."""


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


@dataclass_transform(eq_default=False)
@dataclass(eq=False)
class Optimizer:
    """The base of all optimizers. A subclass is a dataclass with a field `lr` and an `update`.

    Numeric settings are read when a step runs, so changing them compiles nothing.
    """

    decays_itself: ClassVar[bool] = False
    """`update` applies `weight_decay`. Otherwise it is added to the gradient beforehand."""

    _: KW_ONLY
    weight_decay: float = 0.0
    clip_norm: float | None = None
    """The gradients of all parameters are scaled down together, to at most this norm."""

    def __init_subclass__(cls) -> None:
        dataclass(eq=False, init="__init__" not in vars(cls))(cls)
        if cls.__module__ == "canter.optimizers.rules":
            OPTIMIZERS[cls.__name__] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().__new__(cls)
        optimizer._start()
        return optimizer

    def _start(self) -> None:
        self.steps: Any = 0
        """The updates made so far. Inside `update`, the parameter's own, counting this one."""
        self.memory: dict[Parameter, Memory] = {}
        self.revision = 0
        """Rises when a setting changes, or the parameters that are being updated."""
        self._updating: set[Parameter] = set()
        self._settled = 0

    @property
    def name(self) -> str:
        return getattr(self, "_name", type(self).__name__)

    def update(self, weight: Any, gradient: Any, *state: Any) -> Any:
        """The new weight, then each new state. Further arguments name state that starts at 0."""
        raise NotImplementedError(
            f"{type(self).__name__} must define update(self, weight, gradient)."
        )

    def initial_state(self, name: str, key: str) -> Any:
        """What the state `name` of the parameter `key` starts as."""
        return 0.0

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._setting_names():
            value = _checked(name, value)
            vars(self)["revision"] += 1
        vars(self)[name] = value

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._setting_names()}

    def _setting_names(self) -> Collection[str]:
        return [field.name for field in dataclasses.fields(self)]

    def numbers(self) -> dict[str, Any]:
        """The settings that a step reads, with tuples spread out as `name.0`, `name.1`, …"""
        found = {}
        for name, value in self.settings().items():
            if isinstance(value, tuple):
                found |= {f"{name}.{n}": item for n, item in enumerate(value) if _is_number(item)}
            elif name == "lr" or _is_number(value):
                found[name] = value
        return found

    def structure(self) -> tuple[Any, ...]:
        """Equal as long as the rule is."""
        fixed = (item for item in self.settings().items() if isinstance(item[1], bool | str))
        return (*self.numbers(), *fixed)

    def rule(self) -> Rule:
        symbolic, numbers = copy.copy(self), self.numbers()
        vars(symbolic)["steps"] = variable("steps")
        for name, value in self.settings().items():
            if isinstance(value, tuple):
                keys = (f"{name}.{n}" for n in range(len(value)))
                vars(symbolic)[name] = tuple(
                    variable(("setting", k)) if k in numbers else v for k, v in zip(keys, value)
                )
            elif name in numbers:
                vars(symbolic)[name] = variable(("setting", name))
        weight, gradient = variable("weight"), variable("gradient")
        if not self.decays_itself:
            gradient = gradient + symbolic.weight_decay * weight
        state = tuple(inspect.signature(self.update).parameters)[2:]
        results = symbolic.update(weight, gradient, *(variable(("state", name)) for name in state))
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != 1 + len(state):
            raise TraceError(
                f"{type(self).__name__}.update must return: {', '.join(['weight', *state])}."
            )
        return Rule(state, tuple(map(expression, results)))

    def settle(self) -> None:
        """Bring each parameter's count of missed steps up to date."""
        for parameter, memory in self.memory.items():
            if parameter not in self._updating:
                memory.missed += self.steps - self._settled
        self._settled = self.steps

    def rewind(self, steps: int, missed: dict[Parameter, int]) -> None:
        """Put the counts back to what they once were."""
        self.steps = self._settled = steps
        self.revision += 1
        for parameter, memory in self.memory.items():
            memory.missed = missed.get(parameter, min(memory.missed, steps))

    def begin(self, parameters: dict[str, Parameter], state: Sequence[str]) -> None:
        """From now on, steps update these parameters."""
        self.settle()
        for key, parameter in parameters.items():
            memory = self.memory.get(parameter) or Memory(
                {
                    name: Parameter(parameter.shape, self.initial_state(name, key), learned=False)
                    for name in state
                },
                self.steps,
            )
            for array in memory.arrays.values():
                array.adopt((), parameter.dtype)
            self.memory[parameter] = memory
        self._updating = set(parameters.values())
        self.revision += 1


class Loaded(Optimizer):
    """A user's optimizer from a model file: its traced rule, and its settings."""

    def __init__(self, name: str, rule: Rule, settings: dict[str, Any]) -> None:
        self._name, self._rule, self._names = name, rule, tuple(settings)
        for setting, value in settings.items():
            setattr(self, setting, value)

    def _setting_names(self) -> Collection[str]:
        return getattr(self, "_names", ())

    def rule(self) -> Rule:
        return self._rule

    def __repr__(self) -> str:
        return f"{self._name}({', '.join(f'{name}={value!r}' for name, value in self.settings().items())})"


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _checked(name: str, value: Any) -> Any:
    if name == "betas":
        if len(value) != 2:
            raise ValueError(f"betas must be two numbers, but is {value!r}.")
        return tuple(checks.number(beta, "Each of betas", 0, 1, "[)") for beta in value)
    if (name == "lr" and not callable(value)) or name in ("eps", "weight_decay"):
        return checks.number(value, name, 0)
    if name == "clip_norm" and value is not None:
        return checks.number(value, name, 0, ends="()")
    if isinstance(value, list | tuple):
        return tuple(_checked(f"Each of {name}", item) for item in value)
    return checks.number(value, name) if _is_number(value) else value
