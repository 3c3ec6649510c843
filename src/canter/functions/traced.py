"""A Python function of numbers, its settings, and the formula that tracing it gives."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from canter import checks
from canter.formula.expr import Expr
from canter.formula.tracing import expression, variable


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
        traced = cls(getattr(function, "__name__", "custom"), arguments, function, builtin=builtin)
        return traced if builtin else traced.verified()

    @cached_property
    def body(self) -> Expr:
        if self.function is None:
            assert self.loaded
            return self.loaded
        return expression(self.function(*map(variable, self.arguments), **self.settings))

    def verified(self) -> "Traced":
        """Trace now, so that a mistake is reported where it was made."""
        assert self.body
        return self

    @cached_property
    def defaults(self) -> dict[str, Any]:
        if not inspect.isfunction(self.function):
            return {}
        parameters = list(inspect.signature(self.function).parameters.values())
        return {
            parameter.name: parameter.default for parameter in parameters[len(self.arguments) :]
        }

    def with_settings(self, *values: Any, **named: Any) -> "Traced":
        if len(values) > len(self.defaults) or not named.keys() <= self.defaults.keys():
            raise TypeError(
                f"{self.name} has the settings {list(self.defaults)}, but got {[*values, *named]}."
            )
        given = self.settings | dict(zip(self.defaults, values)) | named
        plain = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in given.items()
        }
        for name, value in plain.items():
            if type(self.defaults[name]) in (int, float):
                checks.number(value, name)
        return replace(
            self, settings={n: v for n, v in plain.items() if v != self.defaults[n]}
        ).verified()

    @property
    def key(self) -> tuple[Any, ...]:
        return (self.name, *sorted(self.settings.items()))

    def portable(self) -> "Traced":
        """Without the Python function, which pickle may not be able to find."""
        return replace(self, function=None, loaded=self.body)

    def __str__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{self.name}({settings})" if settings else self.name
