"""A graph's compiled form. Networks of the same structure share it, whatever their weights."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from canter.caches import remembered
from canter.codegen import target as targets
from canter.codegen.jit import LOCK
from canter.graph.trace import Graph
from canter.kernels.protocol import Space
from canter.lowering.feeds import Form
from canter.lowering.lower import Lowered, lower_graph
from canter.lowering.schedule import place_scratch, schedule
from canter.lowering.tasks import Task
from canter.runtime.compiler import Signature, compile_all
from canter.runtime.pace import Pace

T = TypeVar("T")

_CAPACITY = 32
_plans: dict[Hashable, Any] = {}


def signature(task: Task) -> Signature:
    assert task.routine
    return task.routine, tuple(buffer.operand for buffer in task.buffers)


class Plan:
    def __init__(
        self, lowered: Lowered, target: targets.Target, cycles: float | None = None
    ) -> None:
        self.lowered, self.batching, self.target = lowered, lowered.batching, target
        self.entries = schedule(lowered, target)
        tasks = [entry.task for entry in self.entries if entry.task.routine]
        self.functions = dict(zip(tasks, compile_all([signature(task) for task in tasks], target)))
        self.scratch = {
            space: place_scratch(self.entries, space, shared=self.batching.shards == 1)
            for space in (Space.COMMON, Space.TEAM)
        }
        self.cycles = lowered.cycles(target) if cycles is None else cycles
        self.pace = Pace(self.cycles)

    @classmethod
    def of(cls, graph: Graph, forms: Mapping[int, Form], rows: int) -> "Plan":
        """For batches of up to `rows`, from arrays of the given forms."""
        target = targets.current()
        return cls(lower_graph(graph, forms, rows, target), target)


def shared(key: Hashable, make: Callable[[], T]) -> T:
    """A plan, or a record that holds one: made once for each key and target."""
    key = key, targets.current()
    with LOCK:
        if key in _plans:  # one that is in use is the last to give way
            _plans[key] = _plans.pop(key)
        found: T = remembered(_plans, key, make, _CAPACITY)
    return found
