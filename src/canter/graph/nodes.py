"""The array operations. Shapes are those of one sample; `batched` nodes have one for each row."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from canter.formula.expr import Expr
from canter.graph.window import Window
from canter.memory import Array, Shape

_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    shape: Shape
    batched: bool
    inputs: tuple["Node", ...]
    serial: int = field(default_factory=_serials.__next__, init=False)
    """Rises in the order of making, so a node comes after its inputs."""

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}{self.serial}"


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """The caller's array number `slot`. Where there is a `valid` range, values are checked."""

    slot: int
    valid: tuple[float, float] | None = None
    whole: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Node):
    """A weight or other state that outlives the program, in memory from `allocate`."""

    array: Array


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    values: Array


@dataclass(frozen=True, eq=False, repr=False)
class Setting(Node):
    """A number that the caller gives for each step, such as the learning rate."""

    column: int


class Position(Node):
    """0, 1, 2, … along its one axis."""


class RowCount(Node):
    """The number of rows in the batch."""


class RealRow(Node):
    """1 for the batch's rows, and 0 for those that only fill up a vector."""


class Noise(Node):
    """Uniform in [0, 1): a function of the seed, the step, the row, the element and its input."""


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """`formula` for each element. Its leaves are the inputs, which broadcast as in NumPy."""

    formula: Expr


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """`formula` over the shape `domain`, reduced along the axes that have length 1 in `shape`."""

    formula: Expr
    domain: Shape
    kind: Literal["add", "max"]
    over_batch: bool


@dataclass(frozen=True, eq=False, repr=False)
class Product(Node):
    """`(channels, *sizes)` correlated with weights `(outputs, channels / groups, *kernel)`."""

    window: Window
    groups: int


@dataclass(frozen=True, eq=False, repr=False)
class InputGradient(Node):
    """Of a product, from the gradient of its result and its weights."""

    of: Product


@dataclass(frozen=True, eq=False, repr=False)
class WeightGradient(Node):
    """Of a product, from the gradient of its result and its input."""

    of: Product


@dataclass(frozen=True, eq=False, repr=False)
class Pool(Node):
    """The maximum or the mean of each window. Padding takes no part in either."""

    window: Window
    kind: Literal["max", "mean"]


class Winner(Node):
    """Which place in its window each maximum of a `Pool` came from."""


@dataclass(frozen=True, eq=False, repr=False)
class PoolGradient(Node):
    """From the gradient of the result and, for maxima, the `Winner`."""

    of: Pool


class Lookup(Node):
    """The rows of a table (the first input) that whole numbers (the second) point to."""


class LookupGradient(Node):
    """Of the table, from the gradient of the result and the indices."""


class Reshape(Node):
    """The same elements in C order."""


class Detach(Node):
    """The same values, through which no gradient flows."""


@dataclass(frozen=True, eq=False, repr=False)
class Transpose(Node):
    order: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Take(Node):
    """The given places along the first axis."""

    places: tuple[int, ...]


class Concat(Node):
    """The inputs joined along the first axis."""


@dataclass(frozen=True, eq=False, repr=False)
class Rescale(Node):
    """`(x - shift) * scale`; straight after the `Input`, in float64."""

    shift: Array
    scale: Array


def ancestry(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they are computed from, inputs first."""
    found, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += node.inputs
    return sorted(found, key=lambda node: node.serial)


def sums_rows(node: Node) -> bool:
    """Whether `node` is a sum over the whole batch."""
    return isinstance(node, WeightGradient | LookupGradient) or (
        isinstance(node, Reduce) and node.over_batch
    )


def is_picked(node: Node) -> bool:
    """Whether `node` only picks and arranges elements of an `Input`."""
    while isinstance(node, Reshape | Transpose | Take):
        node = node.inputs[0]
    return isinstance(node, Input)
