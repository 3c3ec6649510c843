"""A Python function of numbers, its settings, and the formula that tracing it gives."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from canter import checks
from canter.formula.expr import Expr
from canter.formula.tracing import TraceError, expression, trace, variable

T = TypeVar("T")


@dataclass(frozen=True)
class Traced:
    name: str
    arguments: tuple[str, ...]
    """The names of the formula's leaves."""
    function: Callable[..., Any] | None = None
    """None after loading a user's formula: only its trace is left."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that differ from the function's defaults."""
    loaded: Expr | None = None
    builtin: bool = False

    @classmethod
    def of(
        cls, function: Callable[..., Any], arguments: tuple[str, ...], builtin: bool = False
    ) -> "Traced":
        if not callable(function):
            raise TypeError(f"Expected a function of {', '.join(arguments)}, not {function!r}.")
        traced = cls(getattr(function, "__name__", "custom"), arguments, function, builtin=builtin)
        return traced if builtin else traced._verified()

    @cached_property
    def body(self) -> Expr:
        return self.loaded or self._trace()

    def _trace(self) -> Expr:
        assert self.function
        return expression(trace(self.function, *map(variable, self.arguments), **self.settings))

    def _verified(self) -> "Traced":
        """Trace now, so that a mistake is reported where it was made."""
        if self.body is not self._trace():
            raise TraceError(
                f"{self.name} no longer computes what it did when it was defined. A formula is "
                "recorded once, so it cannot draw random numbers, or follow a variable that "
                f"changes. Make that a setting: def {self.name}({', '.join(self.arguments)}, a=1)."
            )
        return self

    @cached_property
    def defaults(self) -> dict[str, Any]:
        if not inspect.isfunction(self.function):
            return {}
        parameters = list(inspect.signature(self.function).parameters.values())
        return {
            parameter.name: parameter.default
            for parameter in parameters[len(self.arguments) :]
            if parameter.default is not parameter.empty
        }

    def named_settings(self, values: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """These settings, with those given by place or by name put over them."""
        placed = dict(zip(self.defaults, values))
        if len(placed) < len(values) or not named.keys() <= self.defaults.keys() - placed.keys():
            has = f"the settings {list(self.defaults)}" if self.defaults else "no settings"
            since = "" if self.function else " since it was loaded"
            raise TypeError(f"{self.name} has {has}{since}, but got {[*values, *named]}.")
        return self.settings | placed | named

    def with_settings(self, values: tuple[Any, ...], named: dict[str, Any]) -> "Traced":
        given = self.named_settings(values, named)
        plain = {name: _plain(name, value, self.defaults[name]) for name, value in given.items()}
        self._verified()
        changed = {name: value for name, value in plain.items() if value != self.defaults[name]}
        return replace(self, settings=changed)._verified()

    @property
    def key(self) -> tuple[Any, ...]:
        return (self.name, *sorted(self.settings.items()))

    def portable(self) -> "Traced":
        """Without the Python function, which pickle may not be able to find."""
        return replace(self, function=None, loaded=self.body)

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{self.name}({settings})" if settings else self.name


def _plain(name: str, value: Any, default: Any) -> Any:
    if type(default) in (int, float):
        checks.number(value, name)
    if isinstance(default, bool):
        return checks.flag(value, name)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def variant(make: Callable[..., T], values: tuple[Any, ...], named: dict[str, Any]) -> T:
    """`make(values, named)`, remembered so that `elu(x, 2)` in a loop compiles once."""
    try:
        hash((*values, *named.values()))
    except TypeError:
        return make(values, named)
    made: T = _remembered(make, *values, **named)
    return made


@lru_cache(maxsize=128, typed=True)
def _remembered(make: Callable[..., Any], /, *values: Any, **named: Any) -> Any:
    return make(values, named)
