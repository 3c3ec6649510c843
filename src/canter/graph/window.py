"""The geometry that convolutions, pooling, their gradients and their export share."""

from dataclasses import dataclass

from canter.memory import Shape, plain_integers

Padding = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Window:
    """A kernel sliding over the spatial axes. With no axes, a convolution is a dense product."""

    kernel: Shape = ()
    stride: Shape = ()
    dilation: Shape = ()
    padding: Padding = ()

    def __post_init__(self) -> None:
        """Lists and NumPy's integers become plain tuples."""
        for name in ("kernel", "stride", "dilation"):
            object.__setattr__(self, name, plain_integers(getattr(self, name)))
        object.__setattr__(self, "padding", tuple(map(plain_integers, self.padding)))

    @property
    def is_valid(self) -> bool:
        parts = (self.kernel, self.stride, self.dilation, self.padding)
        return (
            len({len(part) for part in parts}) == 1
            and all(size > 0 for size in self.kernel + self.stride + self.dilation)
            and all(len(pair) == 2 and min(pair) >= 0 for pair in self.padding)
        )

    @classmethod
    def keeping_size(cls, kernel: Shape, stride: Shape, dilation: Shape, sizes: Shape) -> "Window":
        """The window that gives ceil(size / stride) outputs, with the odd zero at the end."""
        spans = cls(kernel, stride, dilation).spans
        totals = (
            max(span - 1 - (size - 1) % step, 0) for span, size, step in zip(spans, sizes, stride)
        )
        return cls(kernel, stride, dilation, tuple((n // 2, n - n // 2) for n in totals))

    @property
    def spans(self) -> Shape:
        """The length of input that the kernel covers, on each axis."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation))

    def padded(self, sizes: Shape) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(sizes, self.padding))

    def output(self, sizes: Shape) -> Shape:
        room = zip(self.padded(sizes), self.spans, self.stride)
        return tuple((size - span) // step + 1 for size, span, step in room)

    @property
    def overlaps(self) -> bool:
        return any(span > step for span, step in zip(self.spans, self.stride))
