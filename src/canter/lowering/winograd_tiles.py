"""Whether Winograd's method pays for a convolution, and how its image is then cut up."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from canter.codegen.values import FLOAT32
from canter.graph import nodes
from canter.graph.window import Padding
from canter.kernels.nest import BANDS, Axis, Index
from canter.lowering.builder import Builder
from canter.lowering.toom import POINTS, matrices
from canter.memory import Array, Shape

_MOVE_CYCLES = 4.5
"""For each transformed axis: to transform a vector, and to pass it through the outer caches."""
_WORTHWHILE = 0.85


@dataclass(frozen=True)
class Tiles:
    """Outputs of `sizes` in tiles of shape `tile`."""

    kernel: Shape
    sizes: Shape
    tile: Shape
    slide: int = 1
    """Taps along the first axis that are summed directly. With few channels, that moves less."""
    band: Shape = ()
    """The tiles that are worked on at a time, so that they stay in the cache. All, if empty."""

    @classmethod
    def best(cls, b: Builder, product: nodes.Product, sizes: Shape) -> "Tiles | None":
        """For `product` or its input gradient, if that is estimated to be the faster way."""
        window, (outputs, channels) = product.window, product.inputs[1].shape[:2]
        plain = product.groups == 1 and set(window.stride + window.dilation) == {1}
        inside = all(max(pair) < taps for pair, taps in zip(window.padding, window.kernel))
        suited = plain and inside and len(window.kernel) <= len(BANDS)
        allowed = b.graph.dtype == FLOAT32 and (b.graph.training or b.graph.bfloat16)
        if not (suited and allowed and b.batching.in_lanes):
            return None
        options = list(cls._options(window.kernel, sizes))
        best = min(options, key=lambda tiles: tiles._cycles(b, channels, outputs), default=None)
        direct = math.prod(product.shape[1:] + window.kernel) * channels * outputs / 2
        return best if best and best._cycles(b, channels, outputs) < _WORTHWHILE * direct else None

    @classmethod
    def _options(cls, whole: Shape, sizes: Shape) -> Iterator["Tiles"]:
        for kernel, slide in [(whole, 1), *[((1, *whole[1:]), whole[0])] * (len(whole) > 1)]:
            # Errors multiply across axes, so only a single one gets the most points.
            most = 8 if sum(taps > 1 for taps in kernel) == 1 else 6
            choices = (
                [n - taps + 1 for n in POINTS if taps <= n <= min(most, taps + 4)]
                if taps > 1
                else [1]  # longer tiles would save nothing, and sliding taps step row by row
                for taps in kernel
            )
            yield from (cls(kernel, sizes, tile, slide) for tile in itertools.product(*choices))

    def _cycles(self, b: Builder, channels: int, outputs: int) -> float:
        weights, count = channels * outputs * self.slide, math.prod(self.counts)
        moved = channels * math.prod(axis.size for axis in self.input_axes) + outputs * count
        copying = 4 * outputs * math.prod(self.sizes) * any(self.overhang)
        mixing = weights * (count / 2 + 1 / b.batching.panels)
        return (
            self.points * (mixing + moved * _MOVE_CYCLES * sum(taps > 1 for taps in self.kernel))
            + copying
        )

    @property
    def counts(self) -> Shape:
        return tuple(-(-size // length) for size, length in zip(self.sizes, self.tile))

    @property
    def overhang(self) -> Shape:
        return tuple(-size % length for size, length in zip(self.sizes, self.tile))

    @property
    def points(self) -> int:
        return math.prod(length + taps - 1 for length, taps in zip(self.tile, self.kernel))

    @property
    def axes(self) -> list[Axis]:
        return [Axis(f"tile {n}", count) for n, count in enumerate(self.band or self.counts)]

    @property
    def input_axes(self) -> list[Axis]:
        """With the further rows that the sliding taps reach."""
        first, *rest = self.axes
        return [first._replace(size=first.size + self.slide - 1), *rest]

    def banded(self, b: Builder, channels: int, least: int) -> "Tiles":
        """With the largest band of `least` tiles or more whose `channels` fit the cache."""
        *rows, columns = self.counts
        options = [(*[1] * len(rows), n) for n in _divisors(columns)]
        options += [(n, columns) for count in rows for n in _divisors(count)]
        size = self.points * channels * b.target.vector_bytes * -(-b.batching.panels // 2)
        enough = [
            band for band in options if math.prod(band) >= least and band[0] >= 2 * self.slide - 1
        ]
        enough = enough or [self.counts]
        fitting = [band for band in enough if math.prod(band) * size <= 0.8 * b.target.second_cache]
        return replace(self, band=fitting[-1] if fitting else enough[0])

    def bands(self) -> list[Shape]:
        return list(np.ndindex(*(count // size for count, size in zip(self.counts, self.band))))

    def matrices(self, kind: str) -> list[Array]:
        return [getattr(matrices(*pair), kind) for pair in zip(self.tile, self.kernel)]

    def margins(self, padding: Padding | None = None) -> Padding:
        """`padding`, and zeros for the tiles that stick out."""
        pairs = padding or ((0, 0),) * len(self.tile)
        return tuple((a, z + extra) for (a, z), extra in zip(pairs, self.overhang))

    def corner(self, axes: Sequence[Axis], offsets: Sequence[Index | int]) -> list[Index]:
        """The place in the whole image that lies `offsets` into the tile at `axes`."""
        numbers = (
            Index.of(axis) + Index.of(band) * (size if size < count else 0)
            for axis, band, size, count in zip(axes, BANDS, self.band, self.counts)
        )
        return [n * length + offset for n, length, offset in zip(numbers, self.tile, offsets)]


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
