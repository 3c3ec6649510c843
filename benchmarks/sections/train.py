"""Training the eight standard workloads."""

from collections.abc import Iterator
from math import inf

from benchmarks.cases import Case, Options, Table
from benchmarks.entries import enter, training, training_peers
from benchmarks.workloads import WORKLOADS

GOALS = {
    "tiny": 9,
    "fullbatch": 6,
    "tabular": 3.5,
    "mnist": 2,
    "wide": 1.6,
    "lenet": 11,
    "vgg": 3,
    "signal": 3,
}
BFLOAT16_GOALS = {"mnist": 2, "wide": 2.5}


def standard_case(name: str, dtype: str) -> Case:
    workload = WORKLOADS[name].using(dtype=dtype)
    entries = training(workload, compile_within=inf)
    return Case(name, entries, GOALS[name], flops=workload.step_flops)


def bfloat16_case(name: str, peers_too: bool) -> Case:
    workload = WORKLOADS[name]
    entries = enter("canter", "train", workload=workload, precision="bfloat16")
    entries += training_peers(workload, bfloat16=peers_too)
    if peers_too:
        return Case(f"{name}-all-bfloat16", entries)
    return Case(f"{name}-bfloat16", entries, BFLOAT16_GOALS[name], flops=workload.step_flops)


def tables(options: Options) -> Iterator[Table]:
    cases = [standard_case(name, options.dtype) for name in WORKLOADS]
    yield Table(f"A training step in {options.dtype}", cases, mean_goal=4)
    if options.dtype == "float32":
        for peers_too, precision in ((False, "float32"), (True, "their own bfloat16")):
            cases = [bfloat16_case(name, peers_too) for name in BFLOAT16_GOALS]
            yield Table(f"A training step: canter in bfloat16, the peers in {precision}", cases)
