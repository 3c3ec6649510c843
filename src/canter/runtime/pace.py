"""Choosing the number of threads from timings. No result depends on it, so it is free to vary."""

from dataclasses import dataclass

from canter.runtime import cores

_WORTH_SHARING = 12_000
"""Estimated cycles for each thread, below which meeting the others cannot pay."""
_TRIAL_SHARE = 0.01
"""The share of the time that may be lost to trying other counts."""
_FIRST_SECONDS, _PROVING_SECONDS = 0.0003, 0.03
"""A trial starts briefly. It has to win for long enough to meet any competition for the cores."""


@dataclass
class _Trial:
    threads: int
    warm: bool = False
    seconds: float = 0.0
    work: float = 0.0


class Pace:
    """Keeps to the fastest count so far, and now and then tries twice or half as many."""

    def __init__(self, cycles: float) -> None:
        self.most = max(int(cycles // _WORTH_SHARING), 1)
        self._start()

    def _start(self) -> None:
        self._cap = cores.cap
        self._counts = [min(self.most, cores.cap)]
        while self._counts[-1] > 1:
            self._counts.append(self._counts[-1] // 2)
        self.best, self._trials = self._counts[0], 0
        self._trial: _Trial | None = None
        self._cost: float | None = None
        """Seconds for each unit of work: None before the first call, which is not typical."""
        self._debt = _FIRST_SECONDS / 4

    def threads(self) -> int:
        if cores.insist:
            return cores.cap
        if self._cap != cores.cap:
            self._start()
        return self._trial.threads if self._trial else self.best

    def longest_call(self) -> float:
        """In seconds, for callers that can choose."""
        if self._trial:
            return max(self._trial.seconds, _FIRST_SECONDS)
        return _PROVING_SECONDS if self._cost or len(self._counts) == 1 else 10 * _FIRST_SECONDS

    def record(self, threads: int, seconds: float, work: float) -> None:
        if self._trial and threads == self._trial.threads:
            self._judge(self._trial, seconds, work)
        elif threads == self.best and len(self._counts) > 1:
            usual, cost = self._cost, seconds / max(work, 1)
            # One call that was interrupted says little.
            self._cost = 0 if usual is None else min(0.75 * usual + cost / 4, 1.25 * usual) or cost
            # Idle cores are the costlier mistake, so that way back is tried more often.
            self._debt -= seconds * _TRIAL_SHARE * (1 if threads == self._counts[0] else 3)
            if self._debt < 0 and self._cost:
                self._begin_trial()

    def _begin_trial(self) -> None:
        place, self._trials = self._counts.index(self.best), self._trials + 1
        neighbours = self._counts[place + 1 : place + 2] + self._counts[max(place - 1, 0) : place]
        self._trial, self._debt = _Trial(neighbours[self._trials % len(neighbours)]), 0

    def _judge(self, trial: _Trial, seconds: float, work: float) -> None:
        usual = self._cost or 0
        self._debt += seconds - usual * work
        if trial.warm or seconds > 20 * _FIRST_SECONDS:
            trial.seconds, trial.work = trial.seconds + seconds, trial.work + work
        trial.warm = True  # the first call wakes threads and moves data between the caches
        losing = trial.seconds > 0.98 * usual * trial.work
        if losing or trial.seconds > _PROVING_SECONDS:
            if not losing:
                self.best, self._cost = trial.threads, trial.seconds / trial.work
            self._trial, self._debt = None, max(self._debt, _FIRST_SECONDS)
