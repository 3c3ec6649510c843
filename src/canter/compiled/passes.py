"""Programs that change nothing in the network: outputs, losses and gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from canter.compiled.data import Data, blame
from canter.graph.trace import Graph
from canter.kernels.protocol import Job
from canter.memory import Array, Shape, address_of, round_up
from canter.runtime.program import Program

_CALL_CYCLES = 1e8
"""About the most work in one native call, so that Ctrl-C is heard soon."""
_ROWS = int(Job.ROWS)
_FORWARD_SIZES = (1, 2, 4, 8, 16, 32, 64, 256, 2048, 16384)


def forward_size(rows: int) -> int:
    """The batch size to compile for. There are few, so few programs serve any rows."""
    return next((size for size in _FORWARD_SIZES if size >= rows), _FORWARD_SIZES[-1])


def batch_size(rows: int) -> int:
    """The same, where all rows have to fit in one batch."""
    if rows <= 4:
        return rows
    return round_up(rows, 1 << rows.bit_length() - 2 if rows > 32 else 4)


@dataclass
class Pass:
    """A program, and what to know of its results."""

    graph: Graph
    program: Program
    rows: int
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def compile(cls, graph: Graph, data: Data, rows: int, **notes: Any) -> "Pass":
        return cls(graph, Program.compile(graph, data.forms(), rows), rows, notes)

    @property
    def shape(self) -> Shape | None:
        """Of one row's output."""
        return self.graph.output.shape if self.graph.output else None

    @property
    def stretch(self) -> int:
        """The rows for one native call."""
        chunk = self.program.plan.batching.rows
        affordable = int(self.rows * _CALL_CYCLES / (self.program.plan.cycles + 1))
        return min(self.rows, round_up(affordable + 1, 2 * chunk))

    def run(
        self,
        data: Data,
        words: Mapping[Job, int] = {},
        *,
        whole: bool = False,
        out: Array | None = None,
        settings: Any = (),
    ) -> tuple[Array | None, float]:
        """The outputs and the summed loss. With `whole`, all rows are one batch."""
        if out is None and self.shape is not None:
            out = np.empty((len(data), *self.shape), self.graph.dtype)
        frame, total = self.program.frame(), 0.0
        frame.set(words)
        frame.table[0, 1:] = settings
        size = max(len(data), 1) if whole else self.stretch
        for start in range(0, len(data), size):
            rows, arrays = min(size, len(data) - start), list(data.arguments(out))
            if data.subset is None:
                arrays = [array[start:] for array in arrays]
            elif out is not None:
                arrays[1] = out[start:]
            order = 0 if data.subset is None else address_of(data.subset[start:])
            frame.set({Job.ROWS: rows, Job.ORDER: order, Job.ROW_OFFSET: start})
            if frame.run(rows, *arrays) < 0:
                blame(self.program, data, self.graph.dtype)
            total += frame.table[0, 0]
        frame.words[Job.ORDER] = 0
        self.program.idle.append(frame)
        return out, float(total)

    def shortcut(self, rows: int, shape: Shape) -> Callable[[Array], Array] | None:
        """The quickest way to outputs of `shape`, for arrays just like one that has been run."""
        if rows > self.stretch:
            return None
        program, dtype, empty, idle = self.program, self.graph.dtype, np.empty, self.program.idle

        def run(x: Array) -> Array:
            out, frame = empty(shape, dtype), program.frame()
            frame.words[_ROWS] = rows
            if frame.run(rows, x, out) < 0:
                blame(program, Data(x if len(shape) > len(self.shape or ()) else x[None]), dtype)
            idle.append(frame)
            return out

        return run
