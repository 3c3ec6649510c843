"""Fixtures that choose how the engine runs: on which instruction set, and on how many threads."""

import os
from collections.abc import Iterator
from dataclasses import replace

import pytest

import canter as ct
from canter.codegen import target
from canter.runtime import cores

os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture
def checked() -> Iterator[None]:
    """Programs compiled in the test check every access, and start from scratch memory of NaN."""
    with target.using(replace(target.current(), checked=True)):
        yield


@pytest.fixture(params=list(target.runnable()))
def instruction_set(request: pytest.FixtureRequest) -> Iterator[str]:
    """Run the test, with checked programs, on each instruction set that this processor has."""
    with target.using(replace(target.runnable()[request.param], checked=True)):
        yield request.param


@pytest.fixture
def use_threads(monkeypatch: pytest.MonkeyPatch):
    """`use_threads(n)` makes the engine really use n threads, however small the work."""
    monkeypatch.setattr(cores, "insist", True)
    return ct.set_threads


@pytest.fixture(params=[1, 2, 5], ids="{}-threads".format)
def threads(request: pytest.FixtureRequest, use_threads) -> int:
    """Run the test on one thread, on two, and on a number that divides nothing evenly."""
    use_threads(request.param)
    return request.param


@pytest.fixture(autouse=True)
def _restore_the_thread_cap() -> Iterator[None]:
    cap = ct.get_threads()
    yield
    ct.set_threads(cap)
