"""One formula over a whole array, straight from the caller's memory to the result's."""

import numpy as np

from canter.codegen import target as targets
from canter.codegen.values import DType
from canter.formula.expr import Expr
from canter.kernels.protocol import Job
from canter.kernels.transfer import Elementwise
from canter.lowering.batching import Batching
from canter.lowering.lower import Lowered
from canter.lowering.tasks import Phase, Task
from canter.memory import Array
from canter.runtime.plans import Plan
from canter.runtime.program import Program

_ROWS = int(Job.ROWS)
_SHARED_CYCLES = 30_000
_WHOLE = Batching(in_lanes=False, panel=1, panels=1 << 60, shards=1, chunks=1, rows=1 << 60)


class Mapper:
    """Applies a formula of one leaf to arrays of one float type."""

    def __init__(self, formula: Expr, dtype: DType) -> None:
        target, self.dtype = targets.current(), dtype
        routine = Elementwise(formula, dtype)
        self.shared_size = int(_SHARED_CYCLES / routine.element_cycles(target))
        lowered = Lowered(_WHOLE, [Task("map", Phase.SWEEP, routine, [], set())])
        self.small, self.large = (Program(Plan(lowered, target, cycles)) for cycles in (0, 1e9))

    def __call__(self, x: Array) -> Array:
        """`x` has this mapper's type, at least one axis, and C order."""
        result, size = np.empty(x.shape, self.dtype), x.size
        program = self.small if size < self.shared_size else self.large
        frame = program.frame()
        frame.words[_ROWS] = size
        frame.run(size, x, result)
        program.idle.append(frame)
        return result
