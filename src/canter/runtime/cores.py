"""How many threads canter may use."""

import math
import operator
import os
from contextlib import suppress
from pathlib import Path

MOST = 256


def available(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The least of the CPU affinity, the container's quota and `OMP_NUM_THREADS`."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [MOST, len(affinity(0)) if affinity else os.cpu_count() or 1]
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such file, or no limit in it
            text = " ".join((cgroup / name).read_text() for name in names)
            quota, period = map(int, text.split())
            limits.append(math.ceil(quota / period) if quota > 0 else MOST)
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    return max(min(limits), 1)


cap = available()
insist = False
"""For tests: use `cap` threads even where fewer would be faster."""


def set_threads(count: int | None) -> None:
    """Use at most `count` threads; None restores the default. Results never depend on it."""
    global cap
    if count is not None and operator.index(count) < 1:
        raise ValueError(f"The number of threads must be at least 1, but is {count}.")
    cap = available() if count is None else min(operator.index(count), MOST)


def get_threads() -> int:
    """The most threads that canter will use."""
    return cap
