"""exp, log, tanh, sin, erf and their kin, spelled out in arithmetic that vectorizes.

The expansions use three operations that only code generation knows:

- `power_of_two(s)`: 2^(n - 1), where `s` is the integer n plus `Precision.exponent_shift`;
- `exponent(x)` and `mantissa(x)`: e and m with x = m 2^e and √½ ≤ m < √2.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from canter.formula import coefficients
from canter.formula.composed import polynomial
from canter.formula.expr import Expr, rewrite
from canter.formula.tracing import Formula, call, expression


@dataclass(frozen=True)
class Precision:
    """The elementary functions in one float type. A method expands the primitive of its name."""

    bits: int
    fraction_bits: int
    bias: int
    ln2: tuple[float, ...]
    pi: tuple[float, ...]
    """Constants in parts so short that small multiples of them are exact."""

    @property
    def rounder(self) -> float:
        """Adding this leaves no bits for a fraction, and so rounds to an integer."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def exponent_shift(self) -> float:
        return self.rounder + self.bias - 1

    def _fit(self, name: str, x: Any) -> Any:
        return polynomial(x, coefficients.FITS[name, self.bits])

    def _round(self, x: Any) -> Any:
        return (x + self.rounder) - self.rounder

    def _split_exp(self, x: Any, doubled: bool = False) -> tuple[Any, Any]:
        """s and p with e^x = s (2 + p), or e^2x if `doubled`; x must be in range."""
        rate = 2 if doubled else 1
        shifted = x * (rate / math.log(2)) + self.exponent_shift
        n = shifted - self.exponent_shift
        for part in self.ln2:
            x = n * (-part / rate) + x
        fit = coefficients.FITS["expm1", self.bits]
        scaled = [2 * c * rate ** (len(fit) - power) for power, c in enumerate(fit)]
        return call("power_of_two", shifted), polynomial(x, scaled) * x

    def _exp_range(self, x: Any) -> Any:
        return np.clip(x, (1 - self.bias) * math.log(2), (self.bias + 1.1) * math.log(2))

    def exp(self, x: Any) -> Any:
        scale, part = self._split_exp(self._exp_range(x))
        return scale * (part + 2)

    def expm1(self, x: Any) -> Any:
        scale, part = self._split_exp(self._exp_range(x))
        return ((scale - 0.5) + scale * (0.5 * part)) * 2

    def tanh(self, x: Any) -> Any:
        if self.bits == 32:  # two short chains, which run side by side
            square = np.minimum(x * x, coefficients.TANH_FLAT**2)
            above, below = (polynomial(square, fit) for fit in coefficients.TANH)
            return np.clip(x * above / below, -1, 1)
        flat = (self.fraction_bits + 4) * math.log(2) / 2
        scale, part = self._split_exp(np.clip(x, -flat, flat), doubled=True)
        grown = scale * part + (scale + scale - 1)
        return grown / (grown + 2)

    def sigmoid(self, x: Any) -> Any:
        small = self.exp(-abs(x))
        return np.where(x < 0, small, 1) * (1 / (1 + small))

    def softplus(self, x: Any) -> Any:
        small = self.exp(-abs(x))
        halved = small > math.sqrt(2) - 1
        log = self._log_near_one(np.where(halved, 0.5 * small - 0.5, small))
        return np.maximum(x, 0) + (log + np.where(halved, math.log(2), 0))

    def _log_near_one(self, excess: Any) -> Any:
        s = excess / (2 + excess)
        return s * self._fit("log", s * s)

    def _log(self, x: Any, excess: Any) -> Any:
        value = call("exponent", x) * math.log(2) + self._log_near_one(excess)
        special = np.where(x == 0, -math.inf, np.where(x < 0, math.nan, x))
        return np.where((x > 0) & (x < math.inf), value, special)

    def log(self, x: Any) -> Any:
        return self._log(x, call("mantissa", x) - 1)

    def log1p(self, x: Any) -> Any:
        whole = 1 + x
        excess = np.where(call("exponent", whole) == 0, x, call("mantissa", whole) - 1)
        return self._log(whole, excess)

    def pow(self, base: Any, exponent: Any) -> Any:
        neutral = (exponent == 0) | (abs(base) == 1)
        size = np.where(neutral, 1, self.exp(exponent * self.log(abs(base))))
        fractional = np.where(base == -math.inf, 1, math.nan)
        sign = np.where(
            self._is_whole(0.5 * exponent), 1, np.where(self._is_whole(exponent), -1, fractional)
        )
        return np.where(base < 0, sign, 1) * size

    def _is_whole(self, x: Any) -> Any:
        least = 2.0**self.fraction_bits  # from here on, floats have no fraction
        return (abs(x) >= least) | ((abs(x) + least) - least == abs(x))

    def _sine(self, x: Any, offset: float) -> Any:
        """sin(x + offset π)."""
        n = self._round(x * (1 / math.pi) + offset)
        for part in self.pi:
            x = (n - offset) * -part + x
        x = np.clip(x, -2, 2)  # keeps the result bounded where x is too large to reduce
        turned = np.where(self._round(0.5 * n) == 0.5 * n, x, -x)
        return np.clip(turned * self._fit("sin", x * x), -1, 1)

    def sin(self, x: Any) -> Any:
        return self._sine(x, 0)

    def cos(self, x: Any) -> Any:
        return self._sine(x, 0.5)

    def _normal_tail(self, x: Any) -> Any:
        t = 1 / (1 + abs(x) * coefficients.TAIL_RATE)
        return self.exp(-0.5 * x * x) * (t * self._fit("tail", 2 * t - 1))

    def normal_cdf(self, x: Any) -> Any:
        tail = self._normal_tail(x)
        return np.where(x < 0, tail, 1 - tail)

    def erf(self, x: Any) -> Any:
        far = 1 - 2 * self._normal_tail(math.sqrt(2) * x)
        return np.where(abs(x) < 0.5, x * self._fit("erf", x * x), np.where(x < 0, -far, far))

    def gate(self, value: Any, opening: Any) -> Any:
        return np.where(opening == 0, 0, value * opening)


PRECISIONS = {
    32: Precision(32, 23, 127, coefficients.LN2[32], coefficients.PI[32]),
    64: Precision(64, 52, 1023, coefficients.LN2[64], coefficients.PI[64]),
}


@lru_cache(maxsize=512)
def expand(roots: tuple[Expr, ...], bits: int) -> tuple[Expr, ...]:
    """`roots` with every elementary function spelled out for floats of `bits` bits."""

    def spell_out(expr: Expr, args: tuple[Expr, ...]) -> Expr | None:
        expansion = getattr(PRECISIONS[bits], expr.op, None)
        return expression(expansion(*map(Formula, args))) if expansion else None

    return tuple(rewrite(roots, spell_out))
