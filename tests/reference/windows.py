"""What a sliding kernel sees, for convolution and pooling alike."""

import itertools
from typing import NamedTuple

import numpy as np

from reference.tape import Value


class Axis(NamedTuple):
    """The geometry along one axis of the input."""

    size: int
    kernel: int
    stride: int
    dilation: int
    padding: object

    @property
    def span(self):
        return (self.kernel - 1) * self.dilation + 1

    @property
    def pads(self):
        if self.padding != "same":
            return tuple(np.broadcast_to(self.padding, 2).tolist())
        outputs = -(-self.size // self.stride)
        total = max((outputs - 1) * self.stride + self.span - self.size, 0)
        return total // 2, total - total // 2

    @property
    def outputs(self):
        return (self.size + sum(self.pads) - self.span) // self.stride + 1

    def taps(self):
        """For each place in the kernel, the padded inputs that it meets."""
        starts = range(0, self.span, self.dilation)
        return [slice(n, n + (self.outputs - 1) * self.stride + 1, self.stride) for n in starts]


def axes_of(layer, sizes, layout):
    stride = layer.stride or layer.kernel
    settings = [
        setting if isinstance(setting, tuple | list) else [setting] * len(sizes)
        for setting in (layer.kernel, stride, getattr(layer, "dilation", 1), layer.padding)
    ]
    order = -1 if layout == "WHCB" else 1
    return [Axis(*fields) for fields in zip(sizes, *(setting[::order] for setting in settings))]


def windows(x, axes, fill):
    """From (batch, channels, *sizes) to (batch, channels, places in the kernel, *output sizes)."""
    padded = np.pad(x.data, [(0, 0), (0, 0), *(axis.pads for axis in axes)], constant_values=fill)
    taps = list(itertools.product(*(axis.taps() for axis in axes)))

    def scatter(gradient):
        result = np.zeros(padded.shape)
        for place, tap in enumerate(taps):
            result[..., *tap] += gradient[:, :, place]
        return result[..., *(slice(axis.pads[0], axis.pads[0] + axis.size) for axis in axes)]

    return Value(np.stack([padded[..., *tap] for tap in taps], 2), (x, scatter))
