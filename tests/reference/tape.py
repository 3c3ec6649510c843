"""Arrays that remember how they were computed, so that gradients follow from the formulas."""

import itertools
from contextlib import contextmanager

import numpy as np

_ages = itertools.count()
_noise = []


@contextmanager
def rounding(size, seed):
    """Disturb every result as rounding would: by about `size` times the magnitude of its terms.

    How far the answers move shows how much error a correct implementation may have.
    """
    _noise.append((size, np.random.default_rng(seed)))
    try:
        yield
    finally:
        _noise.pop()


def _rounded(operation, *operands):
    """`operation` is a sum of products, so absolute operands give the magnitude of its terms."""
    result = operation(*operands)
    if not _noise:
        return result
    size, random = _noise[-1]
    return result + size * random.uniform(-1, 1, np.shape(result)) * operation(*map(abs, operands))


def _summed_to(shape, gradient):
    """Undo broadcasting."""
    extra = gradient.ndim - len(shape)
    axes = tuple(n for n in range(gradient.ndim) if n < extra or shape[n - extra] == 1)
    if gradient.shape == shape:
        return gradient
    # NumPy adds up rows one by one, which drifts where many terms are equal.
    total = _rounded(lambda terms: terms.sum(axes, np.longdouble).astype(float), gradient)
    return total.reshape(shape)


class Value:
    """`sources` pairs each operand with a function from this value's gradient to the operand's."""

    __array_ufunc__ = None
    activator = None
    """The name of the activator that gave this value, if one did."""

    def __init__(self, data, *sources):
        self.data, self.sources, self.age = np.asarray(data, np.float64), sources, next(_ages)
        self.shape, self.ndim = self.data.shape, self.data.ndim

    def map(self, value, slope):
        """An elementwise function, given by its values and slopes at this array."""
        result = _rounded(np.positive, value)
        return Value(result, (self, lambda g: _rounded(np.multiply, g, slope)))

    def __add__(self, other):
        other = lift(other)
        total = _rounded(np.add, self.data, other.data)
        return Value(total, (self, lambda g: g), (other, lambda g: g))

    def __mul__(self, other):
        a, b = self, lift(other)
        return Value(
            _rounded(np.multiply, a.data, b.data),
            (a, lambda g: _rounded(np.multiply, g, b.data)),
            (b, lambda g: _rounded(np.multiply, g, a.data)),
        )

    def __matmul__(self, other):
        return Value(
            _rounded(np.matmul, self.data, other.data),
            (self, lambda g: _rounded(np.matmul, g, other.data.mT)),
            (other, lambda g: _rounded(np.matmul, self.data.mT, g)),
        )

    def __pow__(self, power):
        return self.map(self.data**power, power * self.data ** (power - 1))

    def __abs__(self):
        return self * np.sign(self.data)

    def __neg__(self):
        return Value(-self.data, (self, np.negative))

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __truediv__(self, other):
        return self * other**-1.0

    __radd__, __rmul__ = __add__, __mul__

    def __getitem__(self, index):
        def scatter(gradient):
            result = np.zeros(self.shape)
            np.add.at(result, index, gradient)
            return result

        return Value(self.data[index], (self, scatter))

    def reshape(self, *shape):
        return Value(self.data.reshape(shape), (self, lambda g: g.reshape(self.shape)))

    def transpose(self, *order):
        return Value(self.data.transpose(order), (self, lambda g: g.transpose(np.argsort(order))))

    def sum(self, *axes):
        """The summed axes stay, with length 1."""
        total = _rounded(lambda terms: terms.sum(axes, keepdims=True), self.data)
        return Value(total, (self, lambda g: np.broadcast_to(g, self.shape)))

    def mean(self, *axes):
        total = self.sum(*axes)
        return total * (total.data.size / self.data.size)

    def max(self, axis):
        """The first of equal maxima gets the gradient."""
        places = np.indices(self.shape, sparse=True)[axis]
        first = places == self.data.argmax(axis, keepdims=True)
        return Value(self.data.max(axis, keepdims=True), (self, lambda g: g * first))


def lift(operand):
    return operand if isinstance(operand, Value) else Value(operand)


def where(condition, a, b):
    a, b = lift(a), lift(b)
    chosen = np.where(condition, a.data, b.data)
    return Value(chosen, (a, lambda g: g * condition), (b, lambda g: g * ~condition))


def concatenate(parts):
    """Along the axis after the batch's."""
    ends = np.cumsum([part.shape[1] for part in parts])
    sources = [
        (part, lambda g, cut=slice(end - part.shape[1], end): g[:, cut])
        for part, end in zip(parts, ends)
    ]
    return Value(np.concatenate([part.data for part in parts], 1), *sources)


def gradients(result, seed, wanted):
    """The gradient of `(result * seed).sum()` for each of the values `wanted`."""
    pending, found = {result: np.broadcast_to(seed, result.shape)}, {}
    while pending:
        value = max(pending, key=lambda value: value.age)
        gradient = pending.pop(value)
        if not value.sources:
            found[value] = gradient
        for source, pull_back in value.sources:
            if source.sources or source in wanted:
                share = _summed_to(source.shape, np.asarray(pull_back(gradient)))
                pending[source] = pending[source] + share if source in pending else share
    return [found.get(value, np.zeros(value.shape)) for value in wanted]
