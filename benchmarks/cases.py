"""What a section declares: tables of cases, each with the entries that compete in it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

LIBRARIES = {
    "canter": "canter",
    "jax": "JAX",
    "torch": "PyTorch",
    "sklearn": "scikit-learn",
    "onnxruntime": "ONNX Runtime",
    "numpy": "NumPy",
}
SUBJECT = "canter"

# The goal for "no worse": equal things measure a few percent apart.
LEVEL = 0.95


@dataclass(frozen=True)
class Options:
    """The choices on the command line that change what a section measures."""

    contenders: tuple[str, ...] = tuple(LIBRARIES)
    dtype: str = "float32"
    seed: int = 0
    quick: bool = False


@dataclass(frozen=True)
class Entry:
    """One library doing the job in one way. A column shows the best of its entries."""

    library: str
    task: str  # the full name of a function that takes `arguments` and returns a Task
    arguments: dict[str, Any]
    column: str
    variant: str = ""
    threads: int | None = None
    # The best entry of a column is tried again with compiled=True if it comes within this
    # factor of the fastest peer.
    compile_within: float = 0


@dataclass(frozen=True)
class Case:
    """One row of a table. Its ratio is the best other column over canter's."""

    name: str
    entries: list[Entry]
    goal: float | None = None  # the least ratio
    ceiling: float | None = None  # the most that canter may take, in seconds or bytes
    flops: int | None = None
    about: str = ""
    load: Callable[[], dict[str, Any]] = field(default=dict)  # more arguments, fetched if needed


@dataclass(frozen=True)
class Table:
    title: str
    cases: list[Case]
    unit: str = "µs"
    # A method of Gauges, or "whole_process". All but "steady" get a new process for each reading.
    gauge: str = "steady"
    mean_goal: float | None = None
    turn: float = 0.15  # seconds that an entry runs before the next takes over
    near_peak_suffices: bool = False
