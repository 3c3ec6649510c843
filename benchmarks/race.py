"""Measures one case: every entry once, then canter and its closest rivals in turns."""

import sys
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import median_low
from time import perf_counter
from typing import Any

from benchmarks.cases import SUBJECT, Case, Entry, Table
from benchmarks.processes import ContenderError, Pool, Worker

ROUNDS, QUICK_ROUNDS = 6, 2
RIVALS = 2
WITHIN_DOUBT = 2.0
STILL_A_RIVAL = 1.3  # further behind the fastest peer, noise will not change the order
SECONDS_FOR_AN_ENTRY = 3.0


@dataclass
class Result:
    """What is known of one entry so far."""

    entry: Entry
    readings: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    spent: float = 0
    error: str = ""

    @property
    def value(self) -> float:
        return median_low(self.readings)

    @property
    def fault(self) -> str:
        """Why the readings do not count, if they do not."""
        if not self.error and self.losses and not self.losses[1] < self.losses[0]:
            return "the loss did not fall: {:.4g}, then {:.4g}".format(*self.losses)
        return self.error


class Race:
    def __init__(self, table: Table, case: Case, pool: Pool, quick: bool) -> None:
        self.table, self.pool, self.quick = table, pool, quick
        self.arguments = case.load()
        self.results = [Result(entry) for entry in case.entries]

    def run(self) -> list[Result]:
        for result in self.results:
            self.take_turn(result)
        for result in self.doubtful():
            self.take_turn(result)
        if not self.quick:
            self.try_compiling()
        for _ in range(self.later_rounds()):
            for result in self.finalists():
                self.take_turn(result)
        self.pool.clear()
        return self.results

    def later_rounds(self) -> int:
        rounds = QUICK_ROUNDS if self.quick else ROUNDS
        return rounds if self.table.gauge == "steady" else rounds // 3

    def peers(self) -> list[Result]:
        """The peers that have readings, fastest first."""
        peers = (r for r in self.results if r.entry.column != SUBJECT and not r.error)
        return sorted(peers, key=lambda result: result.value)

    def doubtful(self) -> list[Result]:
        """Peers that one disturbed turn may have kept out of the lead.

        Threads suffer most from that, so a variant that is close on one gets another turn on all.
        """
        peers = self.peers() if self.table.gauge == "steady" else []
        close = [result for result in peers if result.value <= WITHIN_DOUBT * peers[0].value]
        ways = {(result.entry.column, result.entry.variant) for result in close}
        return [
            result
            for result in peers[1:]
            if result.entry.threads != 1 and (result.entry.column, result.entry.variant) in ways
        ]

    def finalists(self) -> list[Result]:
        subjects = [r for r in self.results if r.entry.column == SUBJECT and not r.error]
        peers = self.peers()
        rivals = [r for r in peers[:RIVALS] if r.value <= STILL_A_RIVAL * peers[0].value]
        return [result for result in subjects + rivals if result.spent < SECONDS_FOR_AN_ENTRY]

    def try_compiling(self) -> None:
        peers = self.peers()
        eager = next((result for result in peers if result.entry.compile_within), None)
        if eager and eager.value <= eager.entry.compile_within * peers[0].value:
            arguments = eager.entry.arguments | {"compiled": True}
            variant = f"{eager.entry.variant} compiled".strip()
            self.results.append(Result(replace(eager.entry, arguments=arguments, variant=variant)))
            self.take_turn(self.results[-1])

    def take_turn(self, result: Result) -> None:
        read = self.read_steady if self.table.gauge == "steady" else self.read_fresh
        try:
            reading, result.losses = read(result)
            result.readings.append(reading)
        except ContenderError as error:
            result.error = str(error).strip().splitlines()[-1]
            print(f"{result.entry.task} failed:\n{error}", file=sys.stderr)

    def read_steady(self, result: Result) -> Any:
        worker = self.pool.worker(result.entry.library, result.entry.threads)
        if not result.readings:
            self.build(worker, result)
        start = perf_counter()
        answer = worker.ask("read", id(result), "steady", self.table.turn)
        if result.readings:  # the first turn holds the warm-up, which may be a long compilation
            result.spent += perf_counter() - start
        worker.ask("settle")
        return answer

    def read_fresh(self, result: Result) -> Any:
        whole = self.table.gauge == "whole_process"
        start = perf_counter()
        with closing(Worker(result.entry.library, result.entry.threads)) as worker:
            self.build(worker, result)
            gauge = "first_call" if whole else self.table.gauge
            reading, losses = worker.ask("read", id(result), gauge)
            elapsed = perf_counter() - start
        result.spent += elapsed
        return elapsed if whole else reading, losses

    def build(self, worker: Worker, result: Result) -> None:
        worker.ask("build", id(result), result.entry.task, result.entry.arguments | self.arguments)
