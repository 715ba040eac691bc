"""The error function, the normal distribution, and the logarithm of the gamma function."""

import math

import numpy as np

from quantplan_kernels.dsl.lanes import Lanes, Value, constant, f32
from quantplan_kernels.dsl.primitives import absolute, at_most, branch, fma, loop, rint, where
from quantplan_kernels.math import coefficients as fitted
from quantplan_kernels.math.arithmetic import HUGE, any_lane, limit, ratio, times_sign
from quantplan_kernels.math.exponential import gaussian, quick_exp
from quantplan_kernels.math.logarithm import log
from quantplan_kernels.math.precision import Fits, is_rough, pieces, polynomial, shortest

_STIRLING_FROM = 4.5


def _distance(x: Lanes) -> Lanes:
    """`|x|`, up to a point where every Gaussian has long been 0."""
    return limit(absolute(x), high=64)


def _levelling(fits: Fits, a: Lanes) -> tuple[Lanes, Lanes]:
    """A polynomial in a variable that brings infinity close, and `1 / (a + PIVOT)`."""
    inverse = ratio(1, a + fitted.PIVOT)
    return polynomial(fits, fma(a, inverse, -0.5)), inverse


def erf(x: Lanes) -> Lanes:
    a = absolute(x)
    beyond = limit(a - 1, high=shortest(fitted.LOG_ERFC).end)
    outer = 1 - quick_exp(polynomial(fitted.LOG_ERFC, beyond))
    return times_sign(where(a < 1, fma(polynomial(fitted.ERF, x * x), a, a), outer), x)


def erf_slope(x: Lanes) -> Lanes:
    return gaussian(_distance(x), 1) * (2 / math.sqrt(math.pi))


def erfc(x: Lanes) -> Lanes:
    a = _distance(x)
    level, inverse = _levelling(fitted.ERFC, a)
    tail = level * inverse * gaussian(a, 1)
    return where(x < 0, 2 - tail, tail)


def gelu(x: Lanes) -> Lanes:
    """`x Φ(x)`, as relu less `|x| Φ(-|x|)`. Unlike `1 + erf`, that keeps every digit of the negative tail."""
    if is_rough():  # one short polynomial and one exponential, with no division
        a = limit(absolute(x), high=shortest(fitted.LOG_NORMAL_TAIL).end)
        return fma(-a, quick_exp(polynomial(fitted.LOG_NORMAL_TAIL, a)), limit(x, low=-0.0))
    a = _distance(x)
    level, inverse = _levelling(fitted.NORMAL_TAIL, a)
    return fma(-(a * inverse * level), gaussian(a, 0.5), limit(x, low=-0.0))


def gelu_slope(x: Lanes) -> Lanes:
    """`Φ(x) + x φ(x)`. Its root is a factor of its own, so that nothing cancels there."""
    a = _distance(x)
    root, root_rest = pieces(fitted.GELU_MINIMUM, x.dtype, 2)
    on_the_left = (root - a + root_rest) * _levelling(fitted.GELU_SLOPE, a)[0] * gaussian(a, 0.5)
    return where(x < 0, on_the_left, 1 - on_the_left)


def lgamma(x: Lanes) -> Lanes:
    """`log |Γ(x)|`."""

    def with_far_left_lanes() -> Lanes:
        # The reflection formula would cancel at the roots. Beyond `reach` they are closer to a pole than any float.
        reach = 16.5 if x.dtype == f32 else 28.5
        f, a = x - rint(x), absolute(x)
        sine = f * _inverse_gamma(f) * _inverse_gamma(-f)  # sin(π f) / π
        reflected = where(absolute(f) > 0, -log(absolute(sine * a)) - _stirling(a, log(a)), np.inf)
        return where(x < -reach, reflected, _lgamma_from(-reach, x))

    return branch(any_lane(x < -_STIRLING_FROM), with_far_left_lanes, lambda: _lgamma_from(-_STIRLING_FROM, x))


def _inverse_gamma(f: Lanes) -> Lanes:
    """`1 / Γ(1 + f)` for `f` within ±½."""
    return fma(polynomial(fitted.INVERSE_GAMMA, f), f, 1)


def _lgamma_from(lowest: float, x: Lanes) -> Lanes:
    """Below Stirling's range, `Γ(x + 1) = x Γ(x)` leads from `Γ(1 + f)` to `x` in a few steps up or down."""
    whole = rint(x)
    f, downward, a = x - whole, whole < 1, absolute(x)
    steps = where(downward, 1 - whole, whole - 1)
    first = where(downward, a, x - 1)
    product = where(steps > 0, first, 1)

    def take(step: Value, product: Lanes) -> Lanes:
        return where(steps > step, product * (first - step), product)

    if lowest < -_STIRLING_FROM:  # unrolled, this would take seconds to compile
        _, product = loop(constant(1, x.dtype), -lowest, 1, take, product)
    else:
        for step in range(1, math.ceil(-lowest)):
            product = take(step, product)
    inverse = _inverse_gamma(f)
    large = x >= _STIRLING_FROM
    logarithm = log(where(large, x, absolute(where(downward, product * inverse, ratio(product, inverse)))))
    return where(large, _stirling(x, logarithm), where(downward, -logarithm, logarithm))


def _stirling(x: Lanes, logarithm: Lanes) -> Lanes:
    inverse = ratio(1, at_most(x, HUGE))
    rest = fma(polynomial(fitted.STIRLING, inverse * inverse), inverse, (math.log(2 * math.pi) - 1) / 2)
    return fma(x - 0.5, logarithm - 1, rest)
