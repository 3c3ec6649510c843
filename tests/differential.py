"""Compare drawn networks with the naive reference. The long form, for seeds 0 to 4999:

    python tests/differential.py 0 5000 --seconds 3600

A result passes if it is within a few roundings of the reference. Failing that, the reference is run
again with noise of the size of rounding errors in each operation, and the result may be about as
far off as those runs are. So cancellation, kinks and near-ties widen the tolerance only where they
occur; and where they widen it much, the network is compared again on other data.
"""

import argparse
import copy
import itertools
import sys
import time
import traceback
from dataclasses import replace
from functools import cache

import numpy as np
import reference
from drawing import Case, Chance

import canter as ct
from canter.codegen import target
from canter.runtime import cores
from canter.runtime.native import runtime

THREADS = (1, 2, 5)
ROUNDINGS = 64
"""The error that needs no excuse, in roundings of an array's largest element."""
NOISE, NOISY_RUNS, MARGIN = 8, 8, 4
"""The noise in roundings, the most runs with it, and how many times their error is allowed."""
SHARP = 4096
"""A comparison that ends further off than this many roundings says too little."""
DATA_SETS = 4


def in_layout(array, layout, channels=True):
    if layout == "BHWC" and channels:
        return np.moveaxis(array, 1, -1)
    return array.T if layout == "WHCB" else array


def stored(array, storage):
    """The same values, at other strides."""
    if storage == "strided":
        return np.repeat(array, 2, axis=-1)[..., ::2]
    if storage == "reversed":
        return np.flip(np.flip(array).copy())
    return np.array(array, order=storage)


class NthNoise(ct.Layer):
    """Gives the numbers that a network's random layer number `place` would get."""

    place: int
    shape: tuple[int, ...]

    def forward(self, x):
        return [ct.ops.noise(self.shape) for _ in range(self.place + 1)][-1]


class Trial:
    """One case on one set of data, as canter computes it and as the reference does.

    Both give dicts of arrays, with the same names.
    """

    def __init__(self, case, number):
        self.case, self.layout = case, case.layout
        self.x, self.y, weights, self.cotangent = case.data(number)
        self.weights = weights if case.weighted else np.ones(case.rows)
        self.first = slice(case.batch)
        self.probe = cache(lambda place, shape: ct.Network(NthNoise(place, shape), seed=case.seed))
        # Compiling is nearly all of the cost, so a case leaves some programs to the other cases.
        chance = Chance(case.seed, 3)
        self.derivative = chance.one_of("vjp", "gradients", None, None)
        self.fits = chance.happens(0.7)

    def given(self, rows=slice(None)):
        """Inputs and targets, as the caller holds them."""
        x = in_layout(self.x[rows], self.layout)
        y = in_layout(self.y[rows], self.layout, channels=not self.case.labelled)
        return map(stored, (x, y), self.case.storage)

    def given_weights(self, rows=slice(None)):
        return self.weights[rows] if self.case.weighted else None

    def batches(self, epoch):
        case, order = self.case, np.arange(self.case.rows)
        if self.fits and case.shuffled and case.rows > case.batch:
            order = runtime().shuffled(case.rows, case.seed, epoch)
        return np.split(order, range(case.batch, case.rows, case.batch))

    def noise(self, step, rows):
        """The reference takes its random numbers from a network that does nothing but draw them."""
        places = itertools.count()

        def draw(shape):
            probe = self.probe(next(places), shape[1:])
            probe.standing.draws = -step - 1
            return probe(np.zeros((self.case.batch, 1)), training=True)[:rows].astype(np.float64)

        return draw

    def actual(self):
        case, network = self.case, self.case.network
        x, y = self.given(self.first)
        results, found = {"outputs": network(x)}, {}
        if self.derivative == "vjp":
            cotangent = in_layout(self.cotangent[self.first], self.layout)
            results["input gradient"], found = network.vjp(x, stored(cotangent, case.storage[1]))
        elif self.derivative:
            weights = self.given_weights(self.first)
            results["loss"], found = network.gradients(x, y, case.loss, sample_weight=weights)
        network = copy.deepcopy(network)
        results["training losses"] = self._train(network, copy.deepcopy(case.optimizer))
        return _named(results, found, {key: p.array for key, p in network.state().items()})

    def _train(self, network, optimizer):
        case = self.case
        if not self.fits:
            batches = self.batches(0) * case.epochs
            return [network.step(*self.given(rows), case.loss, optimizer) for rows in batches]
        return network.fit(
            *self.given(),
            loss=case.loss,
            optimizer=optimizer,
            epochs=case.epochs,
            batch_size=case.batch,
            shuffle=case.shuffled,
            sample_weight=self.given_weights(),
            init_bias=False,
            progress=False,
        )["loss"]

    @np.errstate(all="ignore")
    def expected(self):
        model, x, y = reference.Model(self.case.network), self.x[self.first], self.y[self.first]
        results, found = {"outputs": in_layout(model.outputs(x), self.layout)}, {}
        if self.derivative == "vjp":
            change, found = model.vjp(x, self.cotangent[self.first])
            results["input gradient"] = in_layout(change, self.layout)
        elif self.derivative:
            weights = self.weights[self.first] / self.weights[self.first].mean()
            results["loss"], found = model.gradients(x, y, self.case.loss, weights)
        epochs = (self._expected_losses(model, epoch) for epoch in range(self.case.epochs))
        results["training losses"] = np.concatenate(list(epochs))
        return _named(results, found, model.arrays())

    def _expected_losses(self, model, epoch):
        case, batches, losses = self.case, self.batches(epoch), []
        for rows in batches:
            weights = self.weights[rows] / self.weights.mean() if self.fits else 1
            noise = self.noise(model.steps, len(rows))
            x, y = self.x[rows], self.y[rows]
            losses.append(model.step(x, y, case.loss, case.optimizer, weights, noise))
        return [np.average(losses, weights=list(map(len, batches)))] if self.fits else losses


def _named(results, gradients, trained):
    results = results | {f"gradient {key}": array for key, array in gradients.items()}
    results |= {f"trained {key}": array for key, array in trained.items()}
    return {name: np.asarray(array) for name, array in results.items()}


def _distances(results, expected):
    assert {k: a.shape for k, a in results.items()} == {k: a.shape for k, a in expected.items()}
    return np.array([abs(results[name] - array).max() for name, array in expected.items()])


def _is_tame(expected):
    """Networks that blow up have no digits to compare."""
    return all(abs(array).max() < 1e4 for array in expected.values())


def _on_each_thread_count(trial):
    first = None
    for threads in THREADS:
        ct.set_threads(threads)
        results = trial.actual()
        first = first or results
        changed = [name for name in first if first[name].tobytes() != results[name].tobytes()]
        assert not changed, f"other bits on {threads} threads: {changed}"
    return first


def _judge(trial, actual, expected):
    """Raises unless rounding explains the errors. Tells whether the comparison was sharp."""
    eps, errors = np.finfo(trial.case.dtype).eps, _distances(actual, expected)
    sizes = np.array([abs(array).max() for array in expected.values()])
    allowed = ROUNDINGS * eps * sizes
    for seed in range(NOISY_RUNS):
        if not (errors <= allowed).all():
            with reference.rounding(NOISE * eps, seed):
                allowed = np.fmax(allowed, MARGIN * _distances(trial.expected(), expected))
    wrong = [
        f"{name} is off by {error:.3g}, of {size:.3g}; rounding explains {bound:.3g}"
        for name, error, size, bound in zip(expected, errors, sizes, allowed)
        if not error <= bound
    ]
    assert not wrong, "\n".join(wrong)
    # A gradient that is 0 by cancellation has no size of its own to be measured against.
    return (errors <= SHARP * eps * np.maximum(sizes, 0.01 * sizes.max())).all()


def compare(case):
    """Raises if canter is wrong. False if no set of data gave a sharp comparison."""
    case.target = Chance(case.seed, 4).one_of(*target.runnable())
    with target.using(replace(target.runnable()[case.target], checked=True)):
        for number in range(DATA_SETS):
            trial = Trial(case, number)
            expected = trial.expected()
            if _is_tame(expected) and _judge(trial, _on_each_thread_count(trial), expected):
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description="Compare drawn networks with the reference.")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed to stop before")
    parser.add_argument("--seconds", type=float, default=np.inf, help="stop early after this time")
    arguments = parser.parse_args()
    start, seeds = time.monotonic(), {"agreed": [], "undecided": [], "failed": []}
    cores.insist = True
    for seed in range(arguments.first, arguments.end):
        if time.monotonic() - start > arguments.seconds:
            break
        case = Case(seed)
        try:
            seeds["agreed" if compare(case) else "undecided"].append(seed)
        except Exception:
            seeds["failed"].append(seed)
            print(f"Seed {seed}: {case}\n{traceback.format_exc(limit=-3)}", flush=True)
    print(
        f"{sum(map(len, seeds.values()))} networks in {time.monotonic() - start:.0f} s:",
        f"{len(seeds['agreed'])} agreed, {len(seeds['failed'])} failed {seeds['failed']},",
        f"{len(seeds['undecided'])} too ill-conditioned to tell {seeds['undecided']}",
    )
    return bool(seeds["failed"])


if __name__ == "__main__":
    sys.exit(main())
