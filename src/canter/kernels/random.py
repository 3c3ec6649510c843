"""Counter-based random numbers: the same whatever the layout and the threads."""

from dataclasses import dataclass

from canter.codegen.kernel import Kernel
from canter.codegen.values import INT32, INT64, UINT32, UINT64, DType, Integer, Value

SHUFFLE_SLACK = 32
"""The words past its end that a shuffle may touch."""
_GOLDEN = 0x9E3779B97F4A7C15


def scramble(*words: Integer) -> Value:
    """64 well-mixed bits from a tuple that starts with a value, by SplitMix64's finalizer."""
    assert isinstance(words[0], Value)
    state = words[0].to(UINT64)
    for word in words[1:]:
        state = state + (word + 1) * _GOLDEN if isinstance(word, Value) else state + _GOLDEN
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        state = state ^ (state >> 31)
    return state


@dataclass(frozen=True)
class Stream:
    """The numbers of one layer in one step."""

    key: Value

    def uniform(self, counter: Value, dtype: DType) -> Value:
        """A number in [0, 1) with 24 random bits for each 32-bit counter."""
        x = counter.to(UINT32) * 0x9E3779B1 + self.key.to(UINT32)
        x = (x ^ (x >> 16)) * 0x21F0AAAD
        x = (x ^ (x >> 15) ^ (self.key >> 32).to(UINT32)) * 0x735A2D97
        return ((x ^ (x >> 15)) >> 8).to(INT32).to(dtype) * 2.0**-24


def shuffle(k: Kernel) -> None:
    """(order, rows, epochs, seed, first epoch): a Fisher-Yates permutation for each epoch.

    All draws are made first, so that far rows can be fetched early. `order` needs `SHUFFLE_SLACK`.
    """
    address, rows, epochs, seed, first = k.arguments
    lanes = k.target.lanes(INT64)
    with k.loop(0, epochs) as epoch:
        order, key = k.view(address).at(epoch * rows), scramble(seed, first + epoch, 0)
        with k.loop(0, rows, lanes) as start:
            row = k.integers(range(lanes), INT64) + start
            order.at(start).store(_scale(scramble(key.splat(lanes), row), (row + 1).to(UINT64)))
        with k.loop(0, rows) as row:
            other = order[row]
            order.at(order[row + SHUFFLE_SLACK]).prefetch(writing=True)
            order[row] = order[other]
            order[other] = row
    k.finish()


def _scale(fraction: Value, bound: Value) -> Value:
    """About `fraction * bound / 2^64`, always below `bound`, for bounds under 2^40."""
    high, low = fraction >> 40, (fraction >> 16) & 0xFFFFFF
    return (high * bound + (low * bound >> 24)) >> 24
