"""Starts the contenders' processes and talks to them."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

# Where set, these hold OpenBLAS to another processor's kernels, and slow NumPy and scikit-learn.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
THREAD_CAPS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC")
TORCH_SETTINGS = {
    # Two spinning threads that land on one core cost milliseconds for each operation.
    "OMP_PROC_BIND": "true",
    # Inductor's pool of compilers would start in the background, in the middle of a timing.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# glibc hands large freed blocks back to the system, and the peers then pay for new pages in each
# step: up to 40% of their time, and more in one run than in the next.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


class ContenderError(Exception):
    """A contender raised an exception, or its process died."""


def environment(library: str, threads: int | None) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in UNSET}
    variables |= TORCH_SETTINGS if library == "torch" else {}
    return variables | (dict.fromkeys(THREAD_CAPS, str(threads)) if threads else {})


class Worker:
    """One process. `threads=None` leaves the number of threads to the library."""

    def __init__(self, library: str, threads: int | None, **variables: str) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            cwd=Path(__file__).parent.parent,
            env=environment(library, threads) | variables,
        )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def ask(self, *request: Any) -> Any:
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            answer, error = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            status = self.process.wait()
            self.log.seek(0)
            output = self.log.read().decode(errors="replace")[-2000:]
            error = f"{output}\nthe process ended with status {status}"
        if error:
            raise ContenderError(error)
        return answer

    def close(self) -> None:
        self.process.kill()
        with suppress(BrokenPipeError):
            self.process.communicate()
        self.log.close()


class Pool:
    """One lasting process for each library and thread count, so that imports are paid once."""

    def __init__(self) -> None:
        self.workers: dict[tuple[str, int | None], Worker] = {}

    def worker(self, library: str, threads: int | None) -> Worker:
        key = library, threads
        if key in self.workers and not self.workers[key].alive:
            self.workers.pop(key).close()
        if key not in self.workers:
            variables = {} if library == "canter" else KEEP_FREED_MEMORY
            self.workers[key] = Worker(library, threads, **variables)
        return self.workers[key]

    def clear(self) -> None:
        for worker in self.workers.values():
            if worker.alive:
                worker.ask("clear")

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()
