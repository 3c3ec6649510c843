"""The state that a graph is built under, and the finished graph."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from canter.graph.nodes import Node, Stored, ancestry

INPUT, OUTPUT, TARGET, WEIGHT = range(4)
"""The slots of the caller's arrays."""


@dataclass
class Trace:
    dtype: np.dtype[Any]
    random: bool = False
    """Random layers draw."""
    batch_statistics: bool = False
    """Normalization looks at the batch."""
    reversed_axes: bool = False
    """Geometry is given with the last axis first."""
    distributed: bool = False
    """Sums over the batch include the rows of other processes."""

    known: dict[Hashable, Node] = field(default_factory=dict)
    """Nodes by what they compute, so that nothing is made twice."""
    assignments: dict[Stored, Node] = field(default_factory=dict)
    """The new values that a training step gives to state."""
    activations: dict[Node, tuple[Any, Node]] = field(default_factory=dict)
    """For each result of an activator or of softmax: that function, and its argument."""
    draws: int = 0
    merges_batch: bool = False
    """A layer has asked for the whole batch as one vector."""
    unfitted: list[tuple[Any, Node]] | None = None
    """Where it is a list, layers that have yet to see data enter themselves and their input."""


@dataclass(frozen=True)
class Graph:
    """What one step computes."""

    dtype: np.dtype[Any]
    output: Node | None = None
    loss: Node | None = None
    assignments: dict[Stored, Node] = field(default_factory=dict)
    guarded: bool = False
    """Assign nothing unless the data is valid and the loss is finite."""
    settings: int = 0
    distributed: bool = False
    bfloat16: bool = False
    training: bool = False
    """Only an update follows from it, so a value may have the rounding error of its neighbours."""

    def nodes(self) -> list[Node]:
        roots = [root for root in (self.output, self.loss) if root]
        return ancestry([*roots, *self.assignments.values()])

    def stored(self) -> list[Stored]:
        """All that it reads or assigns, in a fixed order."""
        everything = dict.fromkeys([*self.nodes(), *self.assignments])
        return [node for node in everything if isinstance(node, Stored)]


_active: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    token = _active.set(trace)
    try:
        yield trace
    finally:
        _active.reset(token)


def is_tracing() -> bool:
    return _active.get() is not None


def active() -> Trace:
    trace = _active.get()
    if trace is None:
        raise RuntimeError("Tensors can be used only while a layer's `forward` is running.")
    return trace
