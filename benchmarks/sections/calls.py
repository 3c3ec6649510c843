"""Jobs in which the cost of starting, or of each call, matters more than the arithmetic."""

from collections.abc import Iterator

from benchmarks.cases import Case, Entry, Options, Table
from benchmarks.data import digits
from benchmarks.entries import enter, sklearn_entries
from benchmarks.networks import dense_stack
from benchmarks.workloads import WORKLOADS, Workload

DIGITS = Workload((64,), dense_stack(64, 100, 10), batch=64, rows=1797, epochs=30)
SHORT_EPOCHS = Workload((4,), dense_stack(4, 16, 3), batch=30, rows=150, epochs=5000)

# Rows and goal. Files have none: canter's are checksummed and flushed to disk, PyTorch's are not.
OTHER_CALLS = {
    "gradients": (128, 2),
    "evaluate": (2048, 2),
    "jacobian": (128, 2),
    "save": (128, None),
    "load": (128, None),
}


def each(libraries: tuple[str, ...], task: str, workload: Workload) -> list[Entry]:
    return [entry for name in libraries for entry in enter(name, task, workload=workload)]


def new_process(dtype: str) -> Case:
    workload = DIGITS.using(dtype=dtype)
    entries = each(("canter", "torch"), "train", workload) + sklearn_entries(workload)
    entries += enter("jax", "train", variant="scan", workload=workload, scan=True)
    about = "digits: 64-100-10, 30 epochs, batch 64"
    return Case("new-process", entries, 4, about=about, load=lambda: {"data": digits(dtype)})


def small_steps(dtype: str) -> list[Case]:
    loop = each(("canter", "jax", "torch"), "own_loop", WORKLOADS["tiny"].using(dtype=dtype))
    workload = SHORT_EPOCHS.using(dtype=dtype)
    epochs = enter("canter", "train_in_terminal", workload=workload)
    epochs += enter("jax", "train", variant="scan", workload=workload, scan=True)
    about = "4-16-3, 150 rows, batch 30, 5,000 epochs, with history and progress bar"
    return [
        Case("own-loop", loop, 8, about="tiny, one call for each step"),
        Case("short-epochs", epochs, 2, about=about),
    ]


def other_calls(dtype: str) -> Iterator[Case]:
    for name in ("tabular", "mnist"):
        for call, (rows, goal) in OTHER_CALLS.items():
            workload = WORKLOADS[name].using(rows=rows, dtype=dtype)
            about = f"{rows:,} rows" if goal else "weights and Adam's state"
            entries = each(("canter", "torch"), call, workload)
            yield Case(f"{name}-{call}", entries, goal, about=about)


def tables(options: Options) -> Iterator[Table]:
    title = "From a new process to a trained network"
    yield Table(title, [new_process(options.dtype)], "s", "whole_process")
    yield Table("A step in small calls", small_steps(options.dtype))
    yield Table("Other calls", list(other_calls(options.dtype)), turn=0.04)
