"""The peak resident memory of a process that trains."""

from collections.abc import Iterator

from benchmarks.cases import LEVEL, Case, Options, Table
from benchmarks.entries import enter, training
from benchmarks.workloads import WORKLOADS


def growth_case(name: str, dtype: str) -> Case:
    workload = WORKLOADS[name].using(dtype=dtype)
    larger = workload.using(rows=10 * workload.rows)
    entries = enter("canter", "train", workload=larger)
    entries += enter("canter", "train", column="with a tenth of the rows", workload=workload)
    # LEVEL leaves room for the few bytes a row that a shuffled order takes.
    return Case(f"{name}-growth", entries, LEVEL, about=f"{larger.rows:,} rows")


def tables(options: Options) -> Iterator[Table]:
    entries = training(WORKLOADS["mnist"].using(dtype=options.dtype), compile_within=0)
    # More threads only add buffers, so a peer is leanest on one.
    case = Case("mnist-memory", [entry for entry in entries if entry.threads in (None, 1)], 1)
    yield Table("Peak memory of a training process, data included", [case], "MiB", "peak_memory")
    cases = [growth_case(name, options.dtype) for name in ("mnist", "lenet")]
    yield Table("Peak memory beyond the user's data", cases, "MiB", "memory_beyond_data")
