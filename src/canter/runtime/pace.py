"""Choosing the number of threads from timings. Results do not depend on it, so it is free to vary."""

from canter.runtime import cores

_WORTH_SHARING = 12_000
"""Estimated cycles for each thread, below which meeting the others cannot pay."""
_TRIAL_SHARE = 0.01
"""The share of the time that may be lost to trying a count that was slower before."""


class Pace:
    """Keeps to the fastest count so far, and now and then tries its neighbours again."""

    def __init__(self, cycles: float) -> None:
        self.most = max(int(cycles // _WORTH_SHARING), 1)
        self._start()

    def _start(self) -> None:
        self._cap = cores.cap
        counts = [min(self.most, cores.cap)]
        while counts[-1] > 1:
            counts.append(counts[-1] // 2)
        self.best, self.trying = counts[0], False
        self._costs = dict.fromkeys(counts, 0.0)
        """Seconds for each unit of work; 0 until it is measured."""
        self._credit = self._loss = 0.0
        self._turn = 0

    def threads(self) -> int:
        if cores.insist:
            return cores.cap
        if self._cap != cores.cap:
            self._start()
        counts = list(self._costs)
        self.trying = len(counts) > 1 and self._credit > self._loss
        if not self.trying:
            return self.best
        place = counts.index(self.best)
        neighbours = counts[max(place - 1, 0) : place] + counts[place + 1 : place + 2]
        return neighbours[self._turn // 2 % len(neighbours)]

    def record(self, threads: int, seconds: float, work: float) -> None:
        if cores.insist or threads not in self._costs:
            return
        cost, usual = seconds / work, self._costs[self.best]
        if threads == self.best:
            self._costs[threads] = min(0.75 * usual + 0.25 * cost, 1.5 * usual) if usual else cost
            self._credit += seconds * _TRIAL_SHARE
            self._loss = self._loss or seconds / 4
            return
        # A trial takes two calls: the first one wakes threads and moves data between the caches.
        self._turn += 1
        if self._turn % 2 == 0:
            self._costs[threads] = cost
            self._credit, self._loss = 0, max(2 * (seconds - usual * work), seconds / 4)
            if cost < 0.97 * usual:
                self.best, self._loss = threads, seconds / 20
