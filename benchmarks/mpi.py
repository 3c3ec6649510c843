"""Training on two ranks of one thread each, beside one rank and DistributedDataParallel on gloo.

`python -m benchmarks mpi` gives the tables, and `python -m benchmarks.mpi` the constants of the
model in docs/scaling.md. Ranks run in a network namespace that has only loopback, so this needs
Linux. Each has a core of its own, and waits for its turn on a named pipe.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from ast import literal_eval
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, median
from time import perf_counter
from typing import Any

from benchmarks.cases import SUBJECT, Case, Entry, Options, Table
from benchmarks.processes import THREAD_CAPS
from benchmarks.task import Task
from benchmarks.workloads import WORKLOADS, Workload

# The launcher listens on every interface that it finds.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
OVER_TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
RANKS, EPOCHS = 2, 4
SCALING_GOAL, PYTORCH_GOAL = 1.8, 2

# What the ranks do. Each of these gets ready, and gives the call that is timed.


def shard(workload: Workload, rank: int, ranks: int) -> tuple[Any, ...]:
    from benchmarks.data import synthetic

    return tuple(array[rank::ranks].copy() for array in synthetic(workload))


def train_canter(folder: Path, rank: int, ranks: int, workload: Workload) -> Callable[[], Any]:
    from mpi4py import MPI

    from benchmarks.contenders.canter import train

    return train(workload, shard(workload, rank, ranks), comm=MPI.COMM_WORLD).run


def train_torch(
    folder: Path, rank: int, ranks: int, workload: Workload, channels_last: bool
) -> Callable[[], Any]:
    import torch

    from benchmarks.contenders.torch import adam, build, stepper

    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    model, x, y = build(workload, channels_last, shard(workload, rank, ranks))
    settings = {"gradient_as_bucket_view": True, "static_graph": True}
    step = stepper(torch.nn.parallel.DistributedDataParallel(model, **settings), adam(model))

    def epoch() -> float:
        return fmean(
            step(x[rows], y[rows]) for rows in torch.randperm(len(x)).split(workload.batch)
        )

    return lambda: [epoch() for _ in range(workload.epochs)]


def sum_arrays(folder: Path, rank: int, ranks: int, size: int) -> Callable[[], float]:
    import numpy as np
    from mpi4py import MPI

    from canter.interop.sums import Sums

    array, one_host = np.zeros(size // 4, np.float32), "MPIR_CVAR_NOLOCAL" not in os.environ
    add = Sums(MPI.COMM_WORLD, one_host, print).adder(array)

    def once() -> float:
        MPI.COMM_WORLD.Barrier()
        start = perf_counter()
        add()
        return perf_counter() - start

    return lambda: median(once() for _ in range(50))


def serve(folder: Path) -> None:
    rank, ranks = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[-1 - rank % len(cores)]})
    with (folder / f"turns{rank}").open("rb", buffering=0) as turns:
        name, arguments = pickle.loads((folder / "job").read_bytes())
        run = globals()[name](folder, rank, ranks, **arguments)
        while turns.read(1):
            result = run()
            if not rank:
                os.write(1, f"result {result!r}\n".encode())


# Starting them


class Job:
    """Ranks that run their call whenever this is called, and end when it is dropped."""

    def __init__(self, name: str, ranks: int, variables: dict[str, str], **arguments: Any) -> None:
        self.folder = tempfile.TemporaryDirectory()
        folder, self.pipes = Path(self.folder.name), []
        (folder / "job").write_bytes(pickle.dumps((name, arguments)))
        for rank in range(ranks):
            os.mkfifo(folder / f"turns{rank}")
            self.pipes.append(os.open(folder / f"turns{rank}", os.O_RDWR))
        launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks)]
        variables = variables | dict.fromkeys(THREAD_CAPS, "1") | {"GLOO_SOCKET_IFNAME": "lo"}
        self.process = subprocess.Popen(
            [*ISOLATED, *launcher, sys.executable, "-m", "benchmarks.mpi", folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parent.parent,
            env=os.environ | variables,
            text=True,
        )
        weakref.finalize(self, self.end, self.pipes, self.process)

    @staticmethod
    def end(pipes: list[int], process: subprocess.Popen) -> None:
        for pipe in pipes:
            os.close(pipe)
        process.communicate()

    def __call__(self) -> Any:
        for pipe in self.pipes:
            os.write(pipe, b"!")
        for line in self.process.stdout:
            if line.startswith("result "):
                return literal_eval(line.removeprefix("result "))
        raise RuntimeError(f"the ranks ended with status {self.process.wait()}")


def training(name: str, ranks: int, workload: Workload, **arguments: Any) -> Task:
    """The rows are shared out, so the time is that for one rank's batch of them."""
    return Task(Job(name, ranks, {}, workload=workload, **arguments), workload.steps, trains=True)


def shared_out(name: str) -> Workload:
    return WORKLOADS[name].using(rows=RANKS * WORKLOADS[name].rows, epochs=EPOCHS)


def cases(name: str, dtype: str) -> Iterator[Case]:
    workload = shared_out(name).using(dtype=dtype)

    def entry(library: str, column: str, ranks: int, variant: str = "", **more: Any) -> Entry:
        arguments = {"name": f"train_{library}", "ranks": ranks, "workload": workload, **more}
        return Entry(library, "benchmarks.mpi.training", arguments, column, variant)

    own = entry("canter", SUBJECT, RANKS)
    yield Case(f"{name}-ranks", [own, entry("canter", "canter on one rank", 1)], SCALING_GOAL)
    peers = [
        entry("torch", "PyTorch", RANKS, "channels-last" * last, channels_last=last)
        for last in (False, True)
    ]
    yield Case(f"{name}-ddp", [own, *peers], PYTORCH_GOAL)


def tables(options: Options) -> Iterator[Table]:
    found = [case for name in ("lenet", "vgg") for case in cases(name, options.dtype)]
    yield Table(f"Training on {RANKS} ranks of one thread, for each 64 rows", found)


def print_sums() -> None:
    for link, variables in (("shared memory", {}), ("TCP on loopback", OVER_TCP)):
        for size in (4, 1 << 16, 1 << 20, 1 << 23):
            job = Job("sum_arrays", RANKS, variables, size=size)
            print(f"a sum of {size} bytes, {link}: {min(job() for _ in range(3)) * 1e6:.1f} µs")


def print_steps(*names: str) -> None:
    for name in names:
        workload = shared_out(name)
        jobs = {n: Job("train_canter", n, {}, workload=workload) for n in (1, RANKS)}
        rounds = [{n: timed(job) * n / workload.steps for n, job in jobs.items()} for _ in range(4)]
        times = [f"{min(each[n] for each in rounds) * 1e6:.1f} µs on {n}" for n in jobs]
        print(f"a step of {name}: {', '.join(times)}")


def timed(call: Callable[[], Any]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(Path(sys.argv[1]))
    else:
        print_sums()
        print_steps("tiny", "tabular", "mnist", "lenet", "vgg")
