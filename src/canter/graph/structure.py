"""What a graph computes, apart from which weights it computes with."""

from collections.abc import Hashable
from dataclasses import fields
from typing import Any

import numpy as np

from canter.formula.expr import Expr, walk
from canter.graph.nodes import Node, Pool, Product, Stored
from canter.graph.trace import Graph


def structure(graph: Graph) -> Hashable:
    """Equal for graphs that differ only in the arrays of `Graph.stored`. It keeps no node alive."""
    order = dict.fromkeys([*graph.nodes(), *graph.assignments])
    numbers = {node: number for number, node in enumerate(order)}

    def plain(value: Any) -> Hashable:
        match value:
            case Node() if value in numbers:
                return numbers[value]
            case Product() | Pool():  # only its gradient is needed
                return value.window, getattr(value, "kind", None), *(n.shape for n in value.inputs)
            case Expr():
                steps = {expr: number for number, expr in enumerate(walk(value))}
                return tuple((e.op, plain(e.value), *map(steps.get, e.args)) for e in steps)
            case np.ndarray():
                return value.shape, value.tobytes()
            case float():
                return value.hex()
            case tuple() | dict():
                return tuple(map(plain, value.items() if isinstance(value, dict) else value))
        return value  # type: ignore[no-any-return]

    def described(item: Node | Graph) -> tuple[Any, ...]:
        if isinstance(item, Stored):
            return Stored, item.shape, item.array.dtype
        return type(item), *(plain(getattr(item, f.name)) for f in fields(item) if f.init)

    return described(graph), *map(described, numbers)
