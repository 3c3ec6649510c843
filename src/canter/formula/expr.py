"""The expression graph. Equal expressions are one object, so shared work is found by identity."""

import math
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from canter.formula.primitives import CONDITIONS, PRIMITIVES


class Expr:
    """An operation on `args`, or else a "constant" or a "leaf" that holds `value`.

    What a leaf stands for is up to its maker: an argument's name, a graph node, a memory access.
    """

    __slots__ = ("__weakref__", "args", "op", "value")

    def __init__(self, op: str, args: tuple["Expr", ...], value: Any) -> None:
        self.op, self.args, self.value = op, args, value

    def __repr__(self) -> str:
        if not self.args:
            return str(self.value)
        return f"{self.op}({', '.join(map(repr, self.args))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.op, self.args, self.value)


_interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()
# Two objects for one leaf would make a derivative miss its variable.
_interning = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_interning.acquire,
        after_in_parent=_interning.release,
        after_in_child=_interning.release,
    )


def _intern(op: str, args: tuple[Expr, ...], value: Any = None) -> Expr:
    # As text, -0.0 differs from 0.0 and NaN equals itself.
    key = (op, value.hex() if op == "constant" else value, *map(id, args))
    found = _interned.get(key)
    if found is None:
        with _interning:
            return _interned.setdefault(key, Expr(op, args, value))
    return found


def constant(value: float) -> Expr:
    return _intern("constant", (), float(value))


def leaf(value: Hashable) -> Expr:
    return _intern("leaf", (), value)


ZERO, ONE = constant(0), constant(1)


def apply(op: str, *args: Expr) -> Expr:
    """`op(*args)`, simplified."""
    if args[0].op == "constant" and op in PRIMITIVES and all(a.op == "constant" for a in args):
        with np.errstate(all="ignore"):
            return constant(PRIMITIVES[op].evaluate(*(np.float64(arg.value) for arg in args)))
    return _simplify(op, args) or _intern(op, args)


def _simplify(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    match op:
        case "add" | "sub" if b is ZERO:
            return a
        case "add" | "sub" if a is ZERO:
            return b if op == "add" else apply("neg", b)
        case "mul" | "gate":
            return _simplify_product(op, a, b)
        case "div" if b is ONE or a is ZERO:
            return a
        case "div" if b.op == "constant" and abs(math.frexp(b.value)[0]) == 0.5:
            return apply("mul", a, constant(1 / b.value))  # exact for a power of two
        case "neg" if a.op == "neg":
            return a.args[0]
        case "abs" if a.op in ("neg", "abs"):
            return apply("abs", a.args[0])
        case "max" | "min" if a.op == "constant":
            return apply(op, b, a)
        case "and" | "or" if a.op == "constant" or b.op == "constant":
            fixed, other = (a, b) if a.op == "constant" else (b, a)
            return other if bool(fixed.value) == (op == "and") else fixed
        case "lt" if a is ZERO and b.op == "where" and b.args[1:] == (ONE, ZERO):
            return b.args[0]
        case "where" if a.op == "constant" or args[1] is b:
            return args[1] if a.value else b
    return None


def _simplify_product(op: str, a: Expr, b: Expr) -> Expr | None:
    for factor, other in ((a, b), (b, a)):
        if factor is ZERO:
            return ZERO
        if factor is ONE:
            return other
        if op == "gate" and factor.op == "constant" and np.isfinite(factor.value):
            return apply("mul", a, b)
        if factor.op == "where" and factor.args[1:] == (ONE, ZERO):
            return apply("where", factor.args[0], other, ZERO)
    return None


def walk(*roots: Expr) -> list[Expr]:
    """Each expression under `roots` once, arguments first."""
    seen: dict[Expr, None] = {}
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for expr in pending[-1]:
            if expr not in seen:
                if expr.args:
                    path.append(expr)
                    pending.append(iter(expr.args))
                    break
                seen[expr] = None
        else:
            pending.pop()
            if path:
                seen[path.pop()] = None
    return list(seen)


def leaves(*roots: Expr) -> list[Any]:
    """The values of the leaves under `roots`, in a fixed order."""
    return [expr.value for expr in walk(*roots) if expr.op == "leaf"]


def rewrite(
    roots: Sequence[Expr], rule: Callable[[Expr, tuple[Expr, ...]], Expr | None]
) -> list[Expr]:
    """Rebuild from the leaves up. `rule(old, new arguments)` gives a replacement, or None."""
    done: dict[Expr, Expr] = {}
    rebuilt = done.__getitem__
    for expr in walk(*roots):
        args = expr.args and tuple(map(rebuilt, expr.args))
        done[expr] = rule(expr, args) or (expr if args == expr.args else apply(expr.op, *args))
    return list(map(rebuilt, roots))


def substitute_all(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    return rewrite(roots, lambda expr, _: replacements.get(expr))


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return substitute_all([root], replacements)[0]


def replace_leaves(root: Expr, replacement: Callable[[Any], Expr | None]) -> Expr:
    return rewrite([root], lambda e, _: replacement(e.value) if e.op == "leaf" else None)[0]


def steady_parts(roots: Sequence[Expr], is_steady: Callable[[Any], bool]) -> list[Expr]:
    """The largest numbers under `roots` that depend on steady leaves only, constants aside."""
    steps, steady = walk(*roots), set[Expr]()
    for expr in steps:
        if is_steady(expr.value) if expr.op == "leaf" else steady.issuperset(expr.args):
            steady.add(expr)
    parts, pending = {}, list(roots)
    for expr in pending:
        if expr not in parts:
            parts[expr] = expr in steady and expr.op not in CONDITIONS
            pending += () if parts[expr] else expr.args
    return [expr for expr, chosen in parts.items() if chosen and expr.op != "constant"]


def evaluate(root: Expr, arguments: Mapping[Any, Any]) -> Any:
    return evaluate_all([root], arguments)[0]


def evaluate_all(roots: Sequence[Expr], arguments: Mapping[Any, Any]) -> list[Any]:
    """The values in NumPy arithmetic: for settings, which change once a step at most."""
    values: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for expr in walk(*roots):
            if expr.args:
                values[expr] = PRIMITIVES[expr.op].evaluate(*(values[arg] for arg in expr.args))
            else:
                values[expr] = np.float64(
                    arguments[expr.value] if expr.op == "leaf" else expr.value
                )
    return [values[root] for root in roots]
