"""Traced formulas as plain data: a list of steps, each of which refers to earlier ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from canter.formula.expr import Expr, apply, constant, leaf, walk
from canter.formula.primitives import CONDITIONS, CONDITIONS_TAKEN, PRIMITIVES
from canter.formula.tracing import Formula, instantiate
from canter.functions.activator import Activator
from canter.functions.traced import Traced

MOST_STEPS = 10_000


@dataclass(frozen=True)
class Recorded:
    """A plain function in a user's layer, of which a file keeps the formula.

    An activator in its place would end a kernel where the function did not, and round otherwise.
    """

    traced: Traced

    def __call__(self, x: Any) -> Any:
        if isinstance(x, Formula):
            return instantiate(self.traced.body, x=x)
        return Activator(self.traced)(x)

    def __repr__(self) -> str:
        return str(self.traced)


def encode(roots: Sequence[Expr]) -> dict[str, Any]:
    numbers = {expr: number for number, expr in enumerate(walk(*roots))}

    def step(expr: Expr) -> list[Any]:
        if expr.op == "constant":
            return ["constant", expr.value.hex()]
        if expr.op == "leaf":
            return ["leaf", *([expr.value] if isinstance(expr.value, str) else expr.value)]
        return [expr.op, *map(numbers.__getitem__, expr.args)]

    return {"steps": [step(expr) for expr in numbers], "results": [numbers[root] for root in roots]}


def decode(record: Any, names: Collection[Any]) -> tuple[Expr, ...]:
    """The formulas, which may use the leaves `names` and nothing but known operations."""
    if len(record["steps"]) > MOST_STEPS:
        raise ValueError(f"a formula has more than {MOST_STEPS:,} steps")
    made: list[Expr] = []
    truths: list[bool] = []
    for op, *arguments in record["steps"]:
        if op == "constant":
            made.append(constant(float.fromhex(*arguments)))
        elif op == "leaf":
            name = arguments[0] if len(arguments) == 1 else tuple(arguments)
            if name not in names:
                raise ValueError(f"a formula uses the unknown name {name!r}")
            made.append(leaf(name))
        elif op not in PRIMITIVES:
            raise ValueError(f"a formula uses the unknown operation {op!r}")
        else:
            wanted = [n < CONDITIONS_TAKEN.get(op, 0) for n in range(PRIMITIVES[op].arity)]
            if [truths[n] for n in arguments] != wanted:
                raise ValueError(f"a formula gives {op} the wrong arguments")
            made.append(apply(op, *(made[n] for n in arguments)))
        truths.append(op in CONDITIONS)
    if any(truths[n] for n in record["results"]):
        raise ValueError("a formula gives no number")
    return tuple(made[n] for n in record["results"])
