"""A layer's fields: which only say how weights start, and how the others are shown."""

import dataclasses
from collections.abc import Iterator
from typing import Any


def initializer(default: Any) -> Any:
    """A field that only says how a parameter starts: it is not shown, and need not be saved."""
    return dataclasses.field(
        default=default, repr=False, kw_only=True, metadata={"initializer": True}
    )


def initializers_of(item: Any) -> dict[str, Any]:
    """The defaults of a dataclass's initializer fields."""
    fields = dataclasses.fields(item)
    return {field.name: field.default for field in fields if field.metadata.get("initializer")}


def shown(layer: Any) -> Iterator[str]:
    """The arguments in a layer's `repr`: those that are required or differ from their defaults."""
    values = layer.fields()
    arrow = "inputs" in values and "outputs" in values
    for field in dataclasses.fields(layer):
        name, value = field.name, values[field.name]
        if not field.repr or _is_default(value, field.default) or (arrow and name == "outputs"):
            continue
        if arrow and name == "inputs":
            yield f"{value} => {values['outputs']}"
        elif name == "layers" and isinstance(value, tuple):
            yield from map(repr, value)
        elif field.default is dataclasses.MISSING or name == "activation":
            yield repr(value)
        else:
            yield f"{name}={value!r}"


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and repr(value) == repr(default))
