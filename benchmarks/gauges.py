"""The ways to measure a task, inside the contender's process."""

import sys
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.task import Task

SHORTEST_TIMING = 1e-3
WARM_UP_SECONDS, WARM_UP_CALLS = 0.15, 50
PATIENCE = 8


class Gauges:
    """Runs one task and watches its loss. Each public method is one kind of reading."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.losses: list[float] = []
        self.calls = 0

    def steady(self, seconds: float) -> float:
        """The median time of a step, after a warm-up."""
        times = [] if self.calls else self._warm_up()
        deadline = perf_counter() + seconds
        while not times or perf_counter() + times[-1] < deadline:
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

    def _warm_up(self) -> list[float]:
        """Returns the time of the second call, if that is too long to throw away.

        The first call compiles. The next few still touch fresh pages, and new threads may share
        a core until the system moves them.
        """
        self._time()
        self.calls, deadline = 1, perf_counter() + WARM_UP_SECONDS
        if (second := self._time()) > WARM_UP_SECONDS:
            return [second]
        for _ in range(WARM_UP_CALLS):
            if perf_counter() + second < deadline:
                self._time()
        # Short calls are timed many at once, to hide the clock's own cost.
        while not self.task.trains and self._time(self.calls) < SHORTEST_TIMING:
            self.calls *= 4
        return []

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
