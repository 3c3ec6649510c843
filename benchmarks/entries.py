"""The ways in which each library enters a case, so that every peer is met at its best."""

from dataclasses import replace
from typing import Any

from benchmarks.cases import LIBRARIES, Entry
from benchmarks.machine import cores
from benchmarks.networks import Dense
from benchmarks.workloads import Workload

SKLEARN_ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "sigmoid": "logistic"}

# torch.compile takes many seconds and gains little on a CPU, so by default it is tried only
# where eager PyTorch is already close to the fastest peer.
CLOSE = 1.25
LARGEST_SCANNED_CONVOLUTION = 5e8  # FLOPs in a step


def enter(
    library: str, task: str, *, column: str = "", variant: str = "", **arguments: Any
) -> list[Entry]:
    """canter with its default settings, or a peer on one thread and on all cores.

    `task` names a function in the library's module of `contenders`, or is "module.function".
    """
    path = task if "." in task else f"{library}.{task}"
    column = column or LIBRARIES[library]
    counts = [None] if library == "canter" else sorted({1, cores()})
    return [
        Entry(library, f"benchmarks.contenders.{path}", arguments, column, variant, threads)
        for threads in counts
    ]


def torch_entries(task: str, workload: Workload, within: float, **settings: Any) -> list[Entry]:
    entries = enter("torch", task, workload=workload, **settings)
    if len(workload.sample) > 1:
        settings |= {"variant": "channels-last", "channels_last": True}
        entries += enter("torch", task, workload=workload, **settings)
    return [replace(entry, compile_within=within) for entry in entries]


def sklearn_entries(workload: Workload) -> list[Entry]:
    """None, unless the network is one that scikit-learn's MLP can express."""
    if all(isinstance(layer, Dense) for layer in workload.layers):
        activation = SKLEARN_ACTIVATIONS.get(workload.layers[0].activation)
        if activation:
            return enter("sklearn", "train", workload=workload, activation=activation)
    return []


def scan_entries(workload: Workload, bfloat16: bool) -> list[Entry]:
    """XLA's convolutions are many times slower inside a scan, the more so the larger they are.

    So a small network gets two steps to show otherwise, and a large one is not tried.
    """
    if len(workload.sample) > 1:
        if workload.step_flops > LARGEST_SCANNED_CONVOLUTION:
            return []
        workload = workload.using(rows=2 * workload.batch)
    return enter("jax", "train", variant="scan", workload=workload, scan=True, bfloat16=bfloat16)


def training_peers(
    workload: Workload, *, compile_within: float = CLOSE, bfloat16: bool = False
) -> list[Entry]:
    settings = {"workload": workload, "bfloat16": bfloat16}
    return [
        *scan_entries(workload, bfloat16),
        *enter("jax", "train", variant="stepwise", scan=False, **settings),
        *torch_entries("train", within=compile_within, **settings),
        *([] if bfloat16 else sklearn_entries(workload)),
    ]


def training(workload: Workload, *, compile_within: float = CLOSE) -> list[Entry]:
    peers = training_peers(workload, compile_within=compile_within)
    return enter("canter", "train", workload=workload) + peers
