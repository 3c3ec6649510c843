"""Copying slices from places that follow no pattern."""

from dataclasses import dataclass

from canter.codegen.target import Target
from canter.kernels.protocol import Call, Context
from canter.kernels.transfer import pieces


@dataclass(frozen=True)
class Pick:
    """`target[group][n] = source[group][places[n]]`, for `count` slices of `size` elements.

    Operands: source, target and places. A group is a panel or a row; without `groups` in each
    panel, the arrays are not batched.
    """

    count: int
    size: int
    source_stride: int = 0
    target_stride: int = 0
    groups: int = 0
    panels: int = 0

    def cycles(self, target: Target) -> float:
        slices = max(self.groups * self.panels, 1) * self.count
        return slices * (4 + 4 * self.size / target.vector_bytes)

    def emit(self, call: Call) -> None:
        k, (source, target, places) = call.k, call.operands
        groups = call.context[Context.PANELS] * self.groups if self.groups else 1
        with k.loop(*call.share(groups * self.count)) as unit:
            group, number = unit // self.count, unit % self.count
            old = source.at(group * self.source_stride + places[number] * self.size)
            new = target.at(group * self.target_stride + number * self.size)
            for start, width in pieces(k, self.size, k.target.lanes(source.dtype)):
                new.at(start).store(old.at(start).load(width))
