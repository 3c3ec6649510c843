"""Looking inside: what a network compiles to, and where its time goes.

Each function looks at prediction for the rows `x`. Given `y` and a `loss`, it looks at a training
step with these rows as one batch instead, on a copy of the network.
"""

import copy
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from canter.compiled.data import Data
from canter.compiled.steps import Step
from canter.compiled.trainer import Trainer
from canter.graph.trace import Graph
from canter.kernels.protocol import Instruction, Job
from canter.kernels.tiles import Tiled
from canter.network import Network
from canter.runtime.compiler import emit
from canter.runtime.plans import signature
from canter.runtime.program import Frame, Program
from canter.training import edge
from canter.training.options import wants_bfloat16


class _Subject(NamedTuple):
    graph: Graph
    program: Program
    frame: Frame
    run: Callable[[], object]


def _prepare(
    network: Network, x: Any, y: Any = None, loss: Any = None, precision: str | None = None
) -> _Subject:
    bfloat16 = wants_bfloat16(precision, network.dtype)
    if y is None:
        data = Data(edge.inputs(network, x)[0])
        forward = network.programs().forward(network, data, bfloat16=bfloat16)
        forward.run(data)
        program = forward.program
        return _Subject(forward.graph, program, program.idle[-1], lambda: forward.run(data))
    network = copy.deepcopy(network)
    data, standing = edge.pairs(network, x, y)[0], network.standing
    objective, optimizer = standing.objective_for(loss), standing.optimizer_for(None)
    trace = network.programs().trace()
    step = Step(network, trace, data, len(data), objective, optimizer, bfloat16=bfloat16)
    trainer = Trainer(step)
    run = partial(trainer.step, optimizer, objective, 0, 0, data.arguments())
    return _Subject(step.graph[0], trainer.program, trainer.frame, run)


def graph(network: Network, *data: Any, **options: Any) -> str:
    """The array operations, one a line."""
    return "\n".join(
        f"{node!r} {node.shape} = {getattr(node, 'formula', None) or list(node.inputs)}"
        for node in _prepare(network, *data, **options).graph.nodes()
    )


def code(network: Network, *data: Any, assembly: bool = False, **options: Any) -> str:
    """The kernels' LLVM IR, or their assembly."""
    program = _prepare(network, *data, **options).program
    module = emit(map(signature, program.plan.functions), program.plan.target)
    return module.assembly() if assembly else str(module)


def profile(network: Network, *data: Any, seconds: float = 0.3, **options: Any) -> str:
    """Each kernel's microseconds on the calling thread, and the wait for other threads before it.

    Loops are listed by length, with `v` on the one in the vector lanes and `/n` for a tile's size.
    """
    _, program, frame, run = _prepare(network, *data, **options)
    for frame.words[Job.TIMED] in (0, 1):  # the first round warms up
        start, runs = perf_counter(), 0
        while not runs or perf_counter() - start < seconds / 2:
            run()
            runs += 1
    frame.words[Job.TIMED] = 0
    ticks = frame.instructions[:, Instruction.WAITING_TICKS : Instruction.WORKING_TICKS + 1]
    whole = 1e6 * (perf_counter() - start) / runs
    times, ticks[:] = ticks * (whole / ticks.sum()), 0
    lines = [
        f"{whole:.2f} µs, shared out by clock ticks; {program.plan.batching}",
        "   wait    work",
    ]
    for entry, (waiting, working) in zip(program.plan.entries, times):
        routine = entry.task.routine
        loops = routine.describe(program.plan.target) if isinstance(routine, Tiled) else ""
        lines.append(f"{waiting:7.2f} {working:7.2f}  {entry.task.label:15} {loops}".rstrip())
    return "\n".join(lines)
