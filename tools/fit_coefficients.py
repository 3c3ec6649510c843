"""Write src/canter/formula/coefficients.py. Run `ruff format` afterwards."""

from pathlib import Path

import mpmath as mp

mp.mp.dps = 60
TAIL_RATE = 0.25
TANH_FLAT = 8.5
TOLERANCE = {32: 3e-7, 64: 1e-15}


def tail(u):
    t = (u + 1) / 2
    x = (1 / t - 1) / TAIL_RATE
    return mp.ncdf(-x) * mp.exp(x * x / 2) / t


def odd(function):
    """function(x) / x, in terms of x²."""
    return lambda square: function(mp.sqrt(square)) / mp.sqrt(square)


TARGETS = {
    "expm1": (lambda x: mp.expm1(x) / x if x else 1, -0.35, 0.35, "(e^x - 1) / x"),
    "log": (odd(lambda s: 2 * mp.atanh(s)), 0, 0.03, "log((1 + s) / (1 - s)) / s, in s²"),
    "sin": (odd(mp.sin), 0, 2.5, "sin(x) / x, in x²"),
    "erf": (odd(mp.erf), 0, 0.25, "erf(x) / x, in x²"),
    "tail": (tail, -1, 1, "Φ(-x) e^(x²/2) / t, in 2t - 1, with t = 1 / (1 + TAIL_RATE x)"),
}


def shortest_fit(function, low, high, tolerance):
    """The Chebyshev interpolant of the lowest degree whose relative error is within tolerance."""
    points = mp.linspace(low, high, 402)[1:-1]
    for terms in range(2, 40):
        fit = mp.chebyfit(function, [low, high], terms)
        if max(abs(mp.polyval(fit, x) / function(x) - 1) for x in points) < tolerance:
            return tuple(map(float, fit))
    raise ValueError("no fit")


def fraction_fit(function, high, degree):
    """P and Q with P(0) = Q(0) = 1, so that P / Q equals `function` at points in (0, high)."""
    count, powers = 2 * degree, range(degree, 0, -1)
    # Chebyshev's points, drawn towards 0 so that the error of tanh is spread evenly.
    points = [high * mp.sin(mp.pi / 2 * (n + 1) / (count + 0.5)) ** 3 for n in range(count)]
    rows = [[x**n for n in powers] + [-function(x) * x**n for n in powers] for x in points]
    found = list(map(float, mp.lu_solve(rows, [function(x) - 1 for x in points])))
    return (*found[:degree], 1.0), (*found[degree:], 1.0)


def parts(value, count, bits):
    """`count` numbers that sum to `value`; all but the last have only `bits` bits."""
    if count == 1:
        return (float(value),)
    with mp.workprec(bits):
        head = +value
    return (float(head), *parts(value - head, count - 1, bits))


def main():
    lines = [
        '"""Written by tools/fit_coefficients.py. Polynomials start with their highest power."""',
        "",
        f"TAIL_RATE = {TAIL_RATE}",
        f"LN2 = { ({32: parts(mp.log(2), 2, 14), 64: parts(mp.log(2), 2, 40)}) }",
        f"PI = { ({32: parts(+mp.pi, 3, 10), 64: parts(+mp.pi, 3, 26)}) }",
        "# tanh(x) / x as a fraction in x², up to x = TANH_FLAT, for float32",
        f"TANH_FLAT = {TANH_FLAT}",
        f"TANH = {fraction_fit(odd(mp.tanh), TANH_FLAT**2, 4)}",
        "FITS: dict[tuple[str, int], tuple[float, ...]] = {",
    ]
    for name, (function, low, high, meaning) in TARGETS.items():
        lines.append(f"    # {meaning}")
        for bits, tolerance in TOLERANCE.items():
            lines.append(f"    {(name, bits)}: {shortest_fit(function, low, high, tolerance)},")
    path = Path(__file__).parents[1] / "src/canter/formula/coefficients.py"
    path.write_text("\n".join([*lines, "}", ""]), encoding="utf-8")


if __name__ == "__main__":
    main()
