"""Normalization, residual branches and embeddings; what validation and compilation cost."""

from collections.abc import Iterator

from benchmarks.cases import LEVEL, Case, Options, Table
from benchmarks.entries import enter, training
from benchmarks.networks import BatchNorm, Dense, Embedding, LayerNorm, Residual, dense_stack
from benchmarks.workloads import POOL, WORKLOADS, Workload, headed, same_size

BLOCK = Residual((LayerNorm(128), *dense_stack(128, 256, 128)))
RESIDUAL = (Dense(64, 128), BLOCK, BLOCK, BLOCK, LayerNorm(128), Dense(128, 10))
NORMALIZED = (
    *(same_size((3, 3), 1, 16, "identity"), BatchNorm(16, "relu"), POOL),
    *(same_size((3, 3), 16, 32, "identity"), BatchNorm(32, "relu"), POOL),
)
LAYERED = {
    "residual": Workload((64,), RESIDUAL, batch=128, rows=128 * 50),
    "batchnorm": headed((1, 28, 28), NORMALIZED, 64, 10, batch=64, steps=12),
    "embedding": headed((16,), (Embedding(1000, 16),), 128, 64, 10, batch=128, steps=200),
}


def validation_case(name: str, workload: Workload) -> Case:
    # With many more rows to validate than to train on, a slow validation cannot hide.
    settings = {"workload": workload.using(rows=workload.rows // 5), "rows": 2 * workload.rows}
    entries = enter("canter", "validate", inside_fit=True, **settings)
    entries += enter("canter", "validate", column="fit + predict", inside_fit=False, **settings)
    return Case(f"{name}-validation", entries, LEVEL)


def tables(options: Options) -> Iterator[Table]:
    every = {name: job.using(dtype=options.dtype) for name, job in (WORKLOADS | LAYERED).items()}
    cases = [Case(name, training(every[name]), 2, flops=every[name].step_flops) for name in LAYERED]
    yield Table(f"A training step with other layers in {options.dtype}", cases)

    cases = [validation_case(name, every[name]) for name in ("tabular", "lenet")]
    yield Table("An epoch with validation, against a forward pass on the same rows", cases, "ms")

    cases = [
        Case(f"{name}-compile", enter("canter", "train", workload=workload), ceiling=1)
        for name, workload in every.items()
    ]
    yield Table("Compiling: a new process's first fit minus its second", cases, "ms", "compilation")
