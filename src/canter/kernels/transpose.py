"""Between the two layouts of a chunk: row by row, and in panels with samples in the lanes."""

from dataclasses import dataclass

from canter.codegen.target import Target
from canter.kernels.protocol import Call, Context
from canter.kernels.shuffles import transposed


@dataclass(frozen=True)
class Transpose:
    """Operands: rows `[row][stride]`, then panels `[panel][size][sample]`.

    `stride` and `panel` are whole vectors.
    """

    size: int
    stride: int
    panel: int
    panels: int
    to_panels: bool
    by_columns: bool
    """Threads share out the features, and not the rows."""

    def cycles(self, target: Target) -> float:
        return 3 * self.stride * self.panel * self.panels / (target.vector_bytes / 4)

    def emit(self, call: Call) -> None:
        k, (rows, panels) = call.k, call.operands
        lanes = k.target.lanes(rows.dtype)
        across = -(-self.size // lanes)
        features = min(lanes, self.size)
        down = call.context[Context.PANELS] * (self.panel // lanes)
        start, stop = call.share(across) if self.by_columns else (0, across)
        count = stop - start
        with k.loop(*(0, down * count) if self.by_columns else call.share(down * count)) as square:
            first = ((square % count + start) * lanes).at_most(self.size - features)
            row = square // count * lanes
            by_row = rows.at(row * self.stride + first)
            panel, sample = row // self.panel, row % self.panel
            by_feature = panels.at((panel * self.size + first) * self.panel + sample)
            row_views = [by_row.at(n * self.stride) for n in range(lanes)]
            feature_views = [by_feature.at(n * self.panel) for n in range(features)]
            sources = row_views if self.to_panels else feature_views
            targets = feature_views if self.to_panels else row_views
            vectors = [view.load(lanes) for view in sources]
            vectors += vectors[-1:] * (lanes - len(vectors))
            for view, vector in zip(targets, transposed(vectors)):
                view.store(vector)
