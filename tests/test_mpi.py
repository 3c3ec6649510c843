"""`fit(comm=)`, on ranks that the tests start in a network namespace with nothing but loopback."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.mpi import ISOLATED

HERE = Path(__file__).parent
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)

pytestmark = pytest.mark.skipif(
    not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py, and mpich for its mpiexec"
)


@pytest.fixture(scope="module")
def launch():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make a network namespace that has only loopback")

    def launch(ranks, *arguments):
        command = [*ISOLATED, MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=400
        )

    return launch


@pytest.fixture
def run(launch, tmp_path):
    return lambda ranks, *names: launch(ranks, HERE / "ranks.py", tmp_path, *names)


def finished(job):
    assert job.returncode == 0, job.stderr
    return job.stdout.count("finished")


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_train_as_one_process_does_on_the_joined_batches(run, ranks):
    assert finished(run(ranks, "equal_one_process", "add_arrays", "free_communicators")) == ranks


def test_a_rank_that_waits_lets_mpi_go_on_sending(run):
    assert finished(run(2, "add_when_late")) == 2


def test_ranks_need_no_shared_memory(run):
    assert finished(run(2, "through_mpi")) == 2


def test_ranks_may_differ_in_their_threads(run):
    assert finished(run(2, "large_batches_on_threads", "deferred_gradients")) == 2


def test_ranks_decide_together_and_raise_together(run):
    assert finished(run(2, "go_on_and_decide_together", "raise_together")) == 2


def test_a_killed_rank_ends_the_job_which_then_resumes(run, tmp_path):
    job = run(2, "be_killed")
    assert job.returncode != 0
    assert "finished" not in job.stdout
    assert "Timeout" not in job.stderr
    assert [path.name for path in tmp_path.glob("run*")] == ["run0"]
    assert finished(run(2, "resume")) == 2


@pytest.mark.parametrize("failure", ["fail_between_fits", "fail_unheard"])
def test_an_error_that_the_others_cannot_be_told_of_ends_the_job(run, failure):
    job = run(2, failure)
    assert job.returncode != 0
    assert "the data has gone" in job.stderr
    assert "Timeout" not in job.stderr


def test_the_example(launch):
    job = launch(2, HERE.parent / "examples" / "mpi_digits.py")
    assert job.returncode == 0, job.stderr
    assert float(job.stdout.split()[-1]) > 0.95
