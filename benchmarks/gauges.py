"""The ways to measure a task, inside the contender's process."""

import sys
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.task import Task

SHORTEST_TIMING = 1e-3
PATIENCE = 8


class Gauges:
    """Runs one task and watches its loss. Each public method is one kind of reading."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.losses: list[float] = []
        self.calls = 0

    def steady(self, seconds: float) -> float:
        """The median time of a step, after a warm-up."""
        if not self.calls:
            self._time()
            self.calls = 1
        deadline = perf_counter() + seconds
        # Short calls are timed many at once, to hide the clock's own cost.
        while (first := self._time(self.calls)) < SHORTEST_TIMING and not self.task.trains:
            self.calls *= 4
        times = [first]
        while perf_counter() + times[-1] < deadline:
            times.append(self._time(self.calls))
        # Some networks learn too slowly to show it in the first two epochs.
        while self.losses and not self.losses[1] < self.losses[0] and len(times) < PATIENCE:
            times.append(self._time())
        return median(times) / self.calls / self.task.steps

    def first_call(self) -> float:
        return self._time()

    def compilation(self) -> float:
        return self._time() - self._time()

    def peak_memory(self) -> float:
        self._time()
        self._time()
        return peak_resident_bytes()

    def memory_beyond_data(self) -> float:
        return self.peak_memory() - self.task.data_bytes

    def _time(self, calls: int = 1) -> float:
        run = self.task.run
        start = perf_counter()
        for _ in range(calls - 1):
            run()  # a result held over the next call would keep its memory from being reused
        result = run()
        elapsed = perf_counter() - start
        if self.task.trains:
            first = self.losses[0] if self.losses else float(result[0])
            self.losses = [first, float(result[-1])]
        return elapsed


def peak_resident_bytes() -> int:
    if sys.platform == "linux":
        # Here getrusage starts from the peak of the parent process.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
