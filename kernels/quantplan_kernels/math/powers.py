"""Cube roots, and whole powers whose exponent is known only at launch."""

from typing import NamedTuple

import numpy as np

from quantplan_kernels.dsl.lanes import Lanes, constant, f32, i32
from quantplan_kernels.dsl.primitives import absolute, branch, fma, is_nan, loop, where
from quantplan_kernels.math.arithmetic import ratio, times_sign
from quantplan_kernels.math.exponential import exp2
from quantplan_kernels.math.logarithm import log
from quantplan_kernels.math.precision import ROUGH_BITS, good_to, is_rough

_MODEST_POWER = 256  # up to which the losses of rounding stay small enough to add up linearly


def cbrt(x: Lanes) -> Lanes:
    a = absolute(x)
    with good_to(ROUGH_BITS):
        guess = root = exp2(log(a, 2) * (1 / 3))
    if not is_rough():
        for _ in range(1 if x.dtype == f32 else 2):  # each of Newton's steps doubles the 14 bits of the guess
            root = fma(ratio(a, root * root) - root, 1 / 3, root)
        root = where((a > 0) & (a < np.inf), root, guess)
    return times_sign(root, x)


class _Product(NamedTuple):
    """A rounded product and what the roundings have lost, which would otherwise grow with the exponent."""

    value: Lanes
    lost: Lanes

    def times(self, other: "_Product") -> "_Product":
        value = self.value * other.value
        lost = fma(self.lost, other.value, fma(self.value, other.value, -value))
        return _Product(value, fma(self.value, other.lost, lost))

    def settled(self) -> "_Product":
        """The same sum with as much as can be in `value`, unless that is 0 or infinite."""
        value = where(absolute(self.lost) < absolute(self.value), self.value + self.lost, self.value)
        return _Product(value, self.lost - (value - self.value))


def powi(x: Lanes, n: Lanes) -> Lanes:
    """`x^n` by squaring, for one whole float `n`."""
    info, size = np.finfo(n.dtype), absolute(n)
    squarings = (size.bits >> info.nmant).to(i32) - (info.maxexp - 1)

    def inverted() -> _Product:
        inverse = 1 / x
        return _Product(inverse, fma(-inverse, x, 1) * inverse)

    base = branch(n < 0, inverted, lambda: _Product(x, constant([0] * len(x), x.dtype)))

    def raised(settling: bool) -> Lanes:
        def step(turn: Lanes, power: _Product) -> _Product:
            square = power.times(power)
            power = branch(size.to(i32) >> squarings - turn & 1 != 0, lambda: square.times(base), lambda: square)
            return power.settled() if settling else power

        _, power = loop(constant(1, i32), squarings + 1, 1, step, base)
        return power.value if is_rough() else power.settled().value

    power = branch(size > _MODEST_POWER, lambda: raised(True), lambda: raised(False))
    return branch(n == 0, lambda: where(is_nan(x), x, 1), lambda: power)
