"""Write `quantplan_kernels/math/coefficients.py`. Run `python tools/fit_polynomials.py`; it needs mpmath.

For each precision, a polynomial has the lowest degree at which Remez's exchange brings its weighted error under
2^-(bits + GUARD_BITS[bits]). The weight turns an error in the polynomial into a relative error in the final result.
"""

import textwrap
from collections.abc import Callable, Iterator
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

from mpmath import MPContext

mp = MPContext()
mp.dps = 60

OUTPUT = Path(__file__).parent.parent / "kernels/quantplan_kernels/math/coefficients.py"
GUARD_BITS = {8: 3, 11: 3, 24: 1, 53: 1}
GRID_POINTS, EXCHANGES = 300, 5
PIVOT = 3
GELU_MINIMUM = -mp.findroot(lambda x: mp.ncdf(x) + x * mp.npdf(x), -0.75)


class Fit(NamedTuple):
    meaning: str
    function: Callable[[Any], Any]
    interval: tuple[float, float]
    weight: Callable[[Any], Any] | None = None  # by default, the error is relative to `function`
    precisions: tuple[int, ...] = tuple(GUARD_BITS)


def odd_part(name: str, top: float, weight: float) -> Fit:
    def function(z: Any) -> Any:
        return (getattr(mp, name)(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

    return Fit(f"{name}(x) = x + x^3 P(x^2)", function, (0, top), lambda z: weight * z)


def tail(meaning: str, function: Callable[[Any], Any], top: float, precisions: tuple[int, ...]) -> Fit:
    """A function of a in [0, top] that levels off, in the variable q = a / (a + PIVOT) - 1/2."""
    interval = -0.5, round(top / (top + PIVOT) - 0.5, 3)
    return Fit(meaning, lambda q: function(PIVOT * (0.5 + q) / (0.5 - q)), interval, None, precisions)


def fits(bits: int) -> dict[str, Fit]:
    underflow = 26.7 if bits == 53 else 9.4  # where exp(-a^2) does
    saturation = round(float(mp.sqrt((bits + 2) * mp.ln2)), 2)  # where erf rounds to 1
    every, rough, full = tuple(GUARD_BITS), (8, 11), (24, 53)
    return {
        "EXP": Fit(
            "exp(r) = 1 + r + r^2 P(r)", lambda r: (mp.expm1(r) - r) / r**2, (-0.347, 0.347), lambda r: 0.42, full
        ),
        "LOG": Fit("log(1 + f) = f + f^2 P(f)", lambda f: (mp.log1p(f) - f) / f**2, (-0.293, 0.415), lambda f: 0.45),
        "SINH": odd_part("sinh", 1, 1),
        "TANH": odd_part("tanh", 1, 1)._replace(weight=None),
        "SIN": odd_part("sin", 0.625, 2),
        "COS": Fit("cos(x) = 1 + x^2 P(x^2)", lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, (0, 0.625), lambda z: 3 * z),
        "ASIN": odd_part("asin", 0.25, 2),
        "ATAN": odd_part("atan", 1, 1.3),
        "ERF": Fit("erf(x) = x + x P(x^2)", lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, (0, 1), lambda z: 1.2),
        "LOG_ERFC": Fit(
            "erfc(1 + d) = exp(P(d))",
            lambda d: mp.log(mp.erfc(1 + d)),
            (0, round(saturation - 1, 2)),
            lambda d: 1.2 * mp.erfc(1 + d) + 2.0 ** (2 - bits),
        ),
        "ERFC": tail(
            "erfc(a) = exp(-a^2) P(q) / (a + PIVOT)",
            lambda a: mp.erfc(a) * mp.exp(a**2) * (a + PIVOT),
            underflow,
            every,
        ),
        "NORMAL_TAIL": tail(
            "Phi(-a) = exp(-a^2 / 2) P(q) / (a + PIVOT)",
            lambda a: mp.ncdf(-a) * mp.exp(a**2 / 2) * (a + PIVOT),
            underflow * 2**0.5,
            full,
        ),
        "LOG_NORMAL_TAIL": Fit("Phi(-a) = exp(P(a))", lambda a: mp.log(mp.ncdf(-a)), (0, 13.25), lambda a: 1, rough),
        "GELU_SLOPE": tail(
            "gelu'(-a) = exp(-a^2 / 2) P(q) (GELU_MINIMUM - a)",
            lambda a: (mp.ncdf(-a) - a * mp.npdf(a)) * mp.exp(a**2 / 2) / (GELU_MINIMUM - a),
            underflow * 2**0.5,
            every,
        ),
        "INVERSE_GAMMA": Fit(
            "1 / gamma(1 + f) = 1 + f P(f)", lambda f: (mp.rgamma(1 + f) - 1) / f, (-0.5, 0.5), lambda f: 0.5, full
        ),
        "STIRLING": Fit(
            "lgamma(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x^2) / x",
            lambda z: (mp.loggamma(x := z**-0.5) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x,
            (0, 0.05),
            lambda z: 0.1,
        ),
    }


def minimax(fit: Fit, tolerance: float) -> list[float]:
    """The coefficients, lowest power first."""
    low, high = map(mp.mpf, fit.interval)
    grid = [low + (high - low) * mp.sinpi((i + 0.5) / mp.mpf(2 * GRID_POINTS)) ** 2 for i in range(GRID_POINTS)]
    values = [fit.function(x) for x in grid]
    weights = [mp.mpf(fit.weight(x)) if fit.weight else 1 / abs(value) for x, value in zip(grid, values, strict=True)]
    for terms in count(1):
        nodes = [i * (GRID_POINTS - 1) // terms for i in range(terms + 1)]
        for _ in range(EXCHANGES):
            rows = [[grid[i] ** k for k in range(terms)] + [(-1) ** n / weights[i]] for n, i in enumerate(nodes)]
            *coefficients, ripple = mp.lu_solve(rows, [values[i] for i in nodes])
            if abs(ripple) > tolerance:  # no polynomial of this degree can do better than the ripple
                break
            errors = [
                (mp.polyval(coefficients[::-1], x) - v) * w for x, v, w in zip(grid, values, weights, strict=True)
            ]
            nodes = alternating_peaks(errors, terms + 1)
        else:
            if max(map(abs, errors)) <= tolerance:
                return [float(coefficient) for coefficient in coefficients]
    raise AssertionError


def alternating_peaks(errors: list[Any], wanted: int) -> list[int]:
    runs = groupby(range(len(errors)), lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > wanted:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def entry(name: str, bits: int) -> str:
    fit = fits(bits)[name]
    coefficients = minimax(fit, 2.0 ** -(bits + GUARD_BITS[bits]))
    numbers = ", ".join(repr(c if bits == 53 else float(f"{c:.9g}")) for c in coefficients)
    text = f"{bits}: Fit({fit.interval[1]}, ({numbers}{',' * (len(coefficients) == 1)})),"
    return textwrap.fill(text, 120, initial_indent=" " * 4, subsequent_indent=" " * 8)


def source() -> Iterator[str]:
    yield '"""Minimax polynomials by precision, and long constants. Written by `tools/fit_polynomials.py`."""\n'
    yield "from fractions import Fraction\n\nfrom quantplan_kernels.math.precision import Fit\n\n# fmt: off"
    yield f'LN2 = Fraction("{mp.nstr(mp.ln2, 40)}")'
    with mp.workprec(1300):
        digits = textwrap.wrap(f"{int(mp.ldexp(2 / mp.pi, 1200)):x}", 100)
    yield "TWO_OVER_PI = Fraction(int(\n" + "\n".join(f'    "{line}"' for line in digits) + ", 16,\n), 2**1200)"
    yield f'GELU_MINIMUM = Fraction("{mp.nstr(GELU_MINIMUM, 40)}")  # the slope of gelu is 0 at minus this'
    yield f"PIVOT = {PIVOT}  # q stands for a / (a + PIVOT) - 1/2"
    for name, fit in fits(24).items():
        yield f"\n{name} = {{  # {fit.meaning}"
        yield from (entry(name, bits) for bits in fit.precisions)
        yield "}"


if __name__ == "__main__":
    OUTPUT.write_text("\n".join(source()) + "\n")
