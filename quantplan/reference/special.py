"""The constants and functions that NumPy lacks, in long double."""

from fractions import Fraction
from math import comb
from typing import Any

import numpy as np

from quantplan.reference.dispatch import Array

Real = np.longdouble
PI = 4 * np.arctan(Real(1))


def _erf_series(x: Array) -> Any:
    """The series whose terms all have one sign, for `x` within ±1.5."""
    total = np.ones_like(x)
    for n in range(32, 0, -1):
        total = 1 + total * 2 * x * x / (2 * n + 1)
    return 2 / np.sqrt(PI) * x * np.exp(-x * x) * total


def gaussian(x: Array, rate: float) -> Any:
    """`exp(-rate x^2)`, from a short part of `x` whose square is exact, and the rest."""
    x = np.clip(x, -200, 200)
    short = np.rint(x * 1024) / 1024
    return np.exp(-rate * short * short) * np.exp(-rate * (x - short) * (x + short))


def erfc(x: Array, rate: float = 1) -> Any:
    """`erfc(x sqrt(rate))`: by the series near 0, and by Laplace's continued fraction beyond."""
    z = x * np.sqrt(Real(rate))
    near, far = np.abs(z) < 1, np.abs(z) >= 1
    a = fraction = np.minimum(np.abs(z[far]), 200)
    for n in range(300, 0, -1):
        fraction = a + n / 2 / fraction
    tail = gaussian(x[far], rate) / np.sqrt(PI) / fraction
    result = z.copy()
    result[near], result[far] = 1 - _erf_series(z[near]), np.where(z[far] < 0, 2 - tail, tail)
    return result


def erf(x: Array) -> Any:
    return np.where(np.abs(x) < 1, _erf_series(np.clip(x, -1, 1)), 1 - erfc(x))


def _bernoulli(count: int) -> list[Fraction]:
    numbers = [Fraction(1)]
    for n in range(1, count):
        numbers.append(-sum((comb(n + 1, k) * numbers[k] for k in range(n)), Fraction(0)) / (n + 1))
    return numbers


def lgamma(x: Array) -> Any:
    """Stirling's series, after a shift to 10 or more; and the reflection formula for negative `x`."""
    a, product = np.abs(x), np.ones_like(x)
    for _ in range(10):
        product, a = np.where(a < 10, product * a, product), np.where(a < 10, a + 1, a)
    series = sum(
        Real(b.numerator) / (b.denominator * n * (n - 1)) * (1 / a) ** (n - 1)
        for n, b in list(enumerate(_bernoulli(24)))[2::2]
    )
    right = (a - 0.5) * np.log(a) - a + np.log(2 * PI) / 2 + series - np.log(product)
    left = -np.log(np.abs(x * np.sin(PI * (x - np.rint(x))) / PI)) - right
    return np.select([np.isinf(x), (x == 1) | (x == 2), x < 0], [np.inf, 0, left], right)
