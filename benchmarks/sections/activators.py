"""Activators alone, and their share of a training step."""

from collections.abc import Iterator

from benchmarks.cases import LEVEL, Case, Entry, Options, Table
from benchmarks.entries import enter
from benchmarks.networks import dense_stack
from benchmarks.workloads import WORKLOADS, Workload

SHARED_WITH_PEERS = ("relu", "tanh", "sigmoid", "elu", "softplus", "swish", "mish")
WRITTEN_BY_A_USER = ("swish", "lisht")
SLOWEST_BESIDE_RELU = 1.4


def alone(size: int, peers: tuple[str, ...], dtype: str, **goals: float) -> Iterator[Case]:
    for name in SHARED_WITH_PEERS:
        for part in ("value", "gradient"):
            settings = {"name": name, "size": size, "dtype": dtype, "gradient": part == "gradient"}
            entries = [
                e for each in ("canter", *peers) for e in enter(each, "activate", **settings)
            ]
            yield Case(f"{name}-{part}-{size}", entries, **goals)


def tabular(activation: str, dtype: str, column: str = "") -> list[Entry]:
    standard = WORKLOADS["tabular"]
    widths = (*standard.sample, *(layer.outputs for layer in standard.layers))
    layers = dense_stack(*widths, activation=activation)
    if activation == "exp":  # exp of a sum of exps overflows, so only the wider layer has it
        layers = (layers[0], *dense_stack(*widths[1:]))
    workload = Workload(standard.sample, layers, standard.batch, standard.rows, dtype=dtype)
    return enter("canter", "train", column=column, workload=workload)


def users_case(name: str, dtype: str) -> Case:
    entries = tabular(f"users_{name}", dtype) + tabular(name, dtype, "built in")
    return Case(f"{name}-by-user", entries, LEVEL)


def step_cases(dtype: str) -> Iterator[Case]:
    import canter as ct

    # Second names come after the first, and lead to the same activator.
    names: dict[int, str] = {id(ct.activators["relu"]): "relu"}
    for name, activator in ct.activators.items():
        if names.setdefault(id(activator), name) == name != "relu":
            entries = tabular(name, dtype) + tabular("relu", dtype, "with relu")
            yield Case(f"{name}-step", entries, 1 / SLOWEST_BESIDE_RELU)


def tables(options: Options) -> Iterator[Table]:
    dtype = options.dtype
    cases = list(alone(1_000_000, ("jax", "torch"), dtype, goal=LEVEL))
    yield Table(f"An activator on a million values in {dtype}", cases, mean_goal=2, turn=0.03)
    cases = list(alone(100, ("numpy",), dtype, ceiling=2e-6))
    yield Table(f"An activator on 100 values in {dtype}", cases, turn=0.01)
    if "canter" in options.contenders:
        cases = [users_case(name, dtype) for name in WRITTEN_BY_A_USER]
        yield Table("The tabular step with a user's activator", cases)
        yield Table("The tabular step with each activator", list(step_cases(dtype)), turn=0.04)
