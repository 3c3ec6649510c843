"""Prediction with the eight standard networks, for one row and for many."""

from collections.abc import Iterator

from benchmarks.cases import Case, Options, Table
from benchmarks.entries import CLOSE, enter, torch_entries
from benchmarks.workloads import WORKLOADS, Workload


def prediction_case(name: str, workload: Workload, goal: float) -> Case:
    libraries = ["canter", "onnxruntime", "jax"]
    if workload.dtype == "float64" and len(workload.sample) > 1:
        libraries.remove("onnxruntime")  # it has no convolution in float64
    entries = [entry for each in libraries for entry in enter(each, "predict", workload=workload)]
    entries += torch_entries("predict", workload, CLOSE)
    return Case(f"{name}-{workload.rows}", entries, goal)


def tables(options: Options) -> Iterator[Table]:
    for rows, text, goal, mean_goal in ((1, "one row", 1.5, 3), (2048, "2,048 rows", 1.1, 2)):
        cases = [
            prediction_case(name, workload.using(rows=rows, dtype=options.dtype), goal)
            for name, workload in WORKLOADS.items()
        ]
        yield Table(f"Predicting {text} in {options.dtype}", cases, mean_goal=mean_goal, turn=0.04)
