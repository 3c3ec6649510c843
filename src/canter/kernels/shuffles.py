"""Moving data between lanes."""

from collections.abc import Callable, Sequence

from canter.codegen.values import Value


def _unzip(a: Value, b: Value, grain: int, span: int) -> tuple[Value, Value]:
    """In each `span` of lanes: the even grains of `a` and then of `b`; likewise the odd ones."""

    def picked(parity: int) -> list[int]:
        return [
            source + start + place
            for start in range(0, a.width, span)
            for source in (0, a.width)
            for place in range(span)
            if place // grain % 2 == parity
        ]

    return a.shuffle(picked(0), b), a.shuffle(picked(1), b)


def _transpose_grains(rows: list[Value], grain: int) -> list[Value]:
    for _ in range(len(rows).bit_length() - 1):
        pairs = [_unzip(a, b, grain, grain * len(rows)) for a, b in zip(rows[::2], rows[1::2])]
        rows = [even for even, _ in pairs] + [odd for _, odd in pairs]
    return rows


def transposed(rows: list[Value]) -> list[Value]:
    """The columns of a square of vectors: first within each 16 bytes, where shuffles are cheap."""
    near = min(16 // rows[0].dtype.itemsize, len(rows))
    groups = [_transpose_grains(rows[n : n + near], 1) for n in range(0, len(rows), near)]
    columns = [_transpose_grains(list(alike), near) for alike in zip(*groups)]
    return [column for group in zip(*columns) for column in group]


def lane_totals(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """One vector whose lane i combines all the lanes of `vectors[i]`."""
    level = list(vectors)
    near = min(16 // level[0].dtype.itemsize, level[0].width)
    for turn in range(level[0].width.bit_length() - 1):
        # First within each 16 bytes, where shuffles are cheap.
        grain, span = (1, near) if 1 << turn < near else (near, level[0].width)
        if len(level) == 1 and grain > 1:
            halves = ([n for n in range(span) if n // grain % 2 == odd] for odd in (0, 1))
            level = [combine(*map(level[0].shuffle, halves))]
        else:
            pairs = zip(level[::2], [*level[1::2], level[-1]])
            level = [combine(*_unzip(a, b, grain, span)) for a, b in pairs]
    return level[0].shuffle(range(len(vectors)))
