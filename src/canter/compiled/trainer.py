"""The program that trains: whole steps, many to a native call."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from canter.compiled.graphs import Objective
from canter.compiled.steps import Step
from canter.formula.expr import evaluate_all
from canter.kernels.protocol import Job
from canter.memory import Array, address_of
from canter.optimizers.base import Optimizer
from canter.runtime import cores
from canter.runtime.program import Frame
from canter.schedules import Schedule, rates, warmup

_MOST_STEPS = 1 << 14
_ROWS, _TABLE, _STEP, _SEED, _DONE = map(int, (Job.ROWS, Job.TABLE, Job.STEP, Job.SEED, Job.DONE))


class Trainer:
    """For one network, optimizer, objective and form of data. The network's lock guards it."""

    def __init__(self, step: Step) -> None:
        optimizer, self.rule, self.parameters = step.optimizer, step.rule, step.parameters
        self.ending, self.shape = step.ending, step.shape
        self.program, self.settings = step.compile()
        self.frame = Frame(self.program)
        self.step_seconds = self.program.plan.cycles / 2e9
        self.revision, self._structure = optimizer.revision, self._structure_of(optimizer)
        self._lines = np.empty((0, 0))
        self._lines_from = self._lines_address = 0
        self._lines_for: Any = None

    def _structure_of(self, optimizer: Optimizer) -> tuple[Any, ...]:
        return optimizer.structure(), optimizer.clocks(self.parameters.values())

    def suits(self, optimizer: Optimizer) -> bool:
        """Get ready for steps with `optimizer`, unless it has changed so much that this cannot."""
        if self.frame.cap < cores.cap:
            self.frame = Frame(self.program)
        if optimizer.revision != self.revision:
            optimizer.begin(self.parameters, self.rule.state)
            if self._structure_of(optimizer) != self._structure:
                return False
            self.revision = optimizer.revision
        return True

    def _table(self, optimizer: Optimizer, objective: Objective, count: int) -> Array:
        """A line for each of the next `count` steps: room for its loss, and its settings."""
        steps = np.arange(optimizer.steps, optimizer.steps + count)
        values: dict[Any, Any] = {("setting", k): v for k, v in optimizer.numbers().items()}
        values["setting", "penalty"] = objective.penalty
        values["setting", "lr"] = lr = rates(optimizer.lr, steps)
        if callable(optimizer.lr) and not np.all(np.isfinite(lr) & (lr >= 0)):
            raise ValueError(
                "The learning rate must be finite and not negative, "
                f"but {optimizer.lr} gave {np.min(lr)}."
            )
        columns, parameters = self.settings.columns, list(self.parameters.values())
        # Fresh pages would cost more than filling them does.
        table = self._lines if len(self._lines) == count else np.empty((count, 1 + len(columns)))
        for clock in dict.fromkeys(clock for _, clock in columns):
            if clock is not None:
                values["steps"] = steps + (1 - optimizer.memory[parameters[clock]].missed)
            formulas = [formula for formula, its_clock in columns if its_clock == clock]
            for formula, value in zip(formulas, evaluate_all(formulas, values)):
                table[:, 1 + columns[formula, clock].column] = value
        return table

    def _line(self, optimizer: Optimizer, objective: Objective, count: int) -> int:
        """Where the next steps are in `_lines`, which runs ahead while settings stay put."""
        line: int = optimizer.steps - self._lines_from
        unchanged = self._lines_for == (self.revision, objective.penalty)
        if unchanged and 0 <= line <= len(self._lines) - count:
            return line
        steady = unchanged and _is_foreseeable(optimizer.lr)
        ahead = min(8 * len(self._lines), 4096) if steady else 0
        self._lines_for = None  # until they are all written
        self._lines = self._table(optimizer, objective, max(count, ahead))
        self._lines_from, self._lines_address = optimizer.steps, address_of(self._lines)
        self._lines_for = self.revision, objective.penalty
        return 0

    def step(
        self,
        optimizer: Optimizer,
        objective: Objective,
        seed: int,
        step: int,
        arrays: tuple[Array, ...],
    ) -> tuple[int, float]:
        """One step on all rows of `arrays`. Gives what `Frame.run` gives, and the summed loss."""
        line, words, rows = self._line(optimizer, objective, 1), self.frame.words, len(arrays[0])
        words[_TABLE] = self._lines_address + line * self._lines.strides[0]
        words[_ROWS], words[_STEP], words[_SEED], words[_DONE] = rows, step, seed, 0
        try:
            return self.frame.run(rows, *arrays), self._lines.item(line, 0)
        finally:  # Ctrl-C is raised as soon as native code returns, and its step still counts
            optimizer.count_steps(words[_DONE])

    def stretch(self) -> tuple[int, int]:
        """The most steps for the next native call, and its threads."""
        threads = self.program.plan.pace.threads()
        seconds = self.program.plan.pace.longest_call()
        return min(max(int(seconds / self.step_seconds), 1), _MOST_STEPS), threads

    def prepare(
        self, optimizer: Optimizer, objective: Objective, words: Mapping[Job, int]
    ) -> Array:
        """Describe the next call. Gives the array in which its steps will leave their losses."""
        count = words[Job.STEPS]
        line = self._line(optimizer, objective, count)
        table = self._lines_address + line * self._lines.strides[0]
        self.frame.set({**words, Job.DONE: 0, Job.TABLE: table})
        return self._lines[line : line + count, 0]

    def run(self, arrays: tuple[Array, ...], rows: int, threads: int) -> int:
        start = perf_counter()
        done = self.frame.run(rows, *arrays, threads=threads)
        if done > 0:
            self.step_seconds = (perf_counter() - start) / done
        return done


def _is_foreseeable(lr: Any) -> bool:
    """A user's function may depend on anything, so it is not asked before its time."""
    if isinstance(lr, warmup):
        return _is_foreseeable(lr.lr)
    return isinstance(lr, Schedule | float | int)
