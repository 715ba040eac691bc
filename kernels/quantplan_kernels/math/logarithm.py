"""The logarithm, and the functions that are made of one."""

import math

import numpy as np

from quantplan_kernels.dsl.cuda.ptx import instruction
from quantplan_kernels.dsl.lanes import Lanes, constant, i32
from quantplan_kernels.dsl.primitives import absolute, fma, minimum, where
from quantplan_kernels.dsl.target import Primitive
from quantplan_kernels.math.arithmetic import HUGE, choose, divide, ratio, tame_sqrt, times_sign
from quantplan_kernels.math.coefficients import LOG
from quantplan_kernels.math.precision import polynomial, rough_on_gpu

_LN2 = math.log(2)
_LIFT = 54  # doublings that make any subnormal normal


def _exponent(x: Lanes) -> tuple[Lanes, Lanes]:
    """The `k` that puts a normal `x / 2^k` between √½ and √2: as a float, and in the place of an exponent field."""
    info = np.finfo(x.dtype)
    field = x.bits - constant(math.sqrt(0.5), x.dtype).bits & -1 << info.nmant
    top = (field >> info.bits - 32).to(i32)
    return top.to(x.dtype) * 2.0 ** (info.bits - 32 - info.nmant), field


def _near_one(f: Lanes) -> Lanes:
    return fma(polynomial(LOG, f) * f, f, f)


def _with_edges(x: Lanes, logarithm: Lanes) -> Lanes:
    """`logarithm` where `x` is positive and finite, and the logarithm of `x` elsewhere."""
    return where(x > 0, where(x < np.inf, logarithm, x), choose(x == 0, -np.inf, np.nan, x))


@Primitive
def log(x: Lanes, base: float = math.e) -> Lanes:
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    normal = where(subnormal, x * 2.0**_LIFT, x)
    k, field = _exponent(normal)
    rest = _near_one((normal.bits - field).view(x.dtype) - 1)
    rest = rest if base == math.e else rest * (1 / math.log(base))
    return _with_edges(x, fma(where(subnormal, k - _LIFT, k), math.log(2, base), rest))


@rough_on_gpu(log)
def _log(x: Lanes, base: float = math.e) -> Lanes:
    return _by_instruction(x, x - 1, "lg2.approx", base)


def _by_instruction(x: Lanes, excess: Lanes, name: str, base: float) -> Lanes:
    """The instruction's error is absolute, so near 1 two terms of the series in `excess = x - 1` take over."""
    series = excess * fma(excess, -0.5 / math.log(base), 1 / math.log(base))
    return where(absolute(excess) < 2.0**-7, series, instruction(name, x) * math.log(2, base))


@Primitive
def finite_log1p(x: Lanes) -> Lanes:
    """`log(1 + x)` for a finite `x` above -1."""
    k, field = _exponent(1 + x)
    shrink = (constant(4, x.dtype).bits - field).view(x.dtype) * 0.25  # 2^-k, which may be subnormal
    return fma(k, _LN2, _near_one(fma(x, shrink, shrink - 1)))


@Primitive
def log1p(x: Lanes) -> Lanes:
    return where(x == 0, x, _with_edges(1 + x, finite_log1p(x)))


@rough_on_gpu(log1p)
@rough_on_gpu(finite_log1p)
def _log1p(x: Lanes) -> Lanes:
    return _by_instruction(1 + x, x, "lg2.approx.ftz", math.e)


def _area(a: Lanes, excess: Lanes) -> Lanes:
    """`log(1 + excess)`, which for a huge `a` is `log(2 a)`, though `excess` has overflowed."""
    huge = a > HUGE
    return where(a < np.inf, finite_log1p(where(huge, a, excess)) + choose(huge, _LN2, 0, a), a)


def asinh(x: Lanes) -> Lanes:
    a = absolute(x)
    return times_sign(_area(a, fma(a, ratio(a, 1 + tame_sqrt(fma(a, a, 1))), a)), x)


@Primitive
def acosh(x: Lanes) -> Lanes:
    return where(x < 1, np.nan, _area(x, x - 1 + tame_sqrt(fma(x, x, -1))))


@rough_on_gpu(acosh)
def _acosh(x: Lanes) -> Lanes:
    """The root is never more than `x`, though the square may overflow. Halving keeps the sum finite."""
    root = minimum(tame_sqrt(fma(x, x, -1)), x)
    return where(x == 1, 0, fma(instruction("lg2.approx.ftz", fma(x, 0.5, root * 0.5)), _LN2, _LN2))


def _log_odds(gap: Lanes, lesser: Lanes) -> Lanes:
    """`log((lesser + gap) / lesser)` for two shares of a whole that lie `gap` apart. NaN if `lesser` is negative."""
    return where(lesser > 0, finite_log1p(divide(gap, lesser)), choose(lesser == 0, np.inf, np.nan, gap))


def atanh(x: Lanes) -> Lanes:
    a = absolute(x)
    return times_sign(_log_odds(a + a, 1 - a) * 0.5, x)


@Primitive
def logit(x: Lanes) -> Lanes:
    lesser, gap = where(x < 0.5, x, 1 - x), fma(x, 2, -1)
    tiny = lesser < 2.0**-120  # the odds might overflow
    lifted = _log_odds(absolute(gap), where(tiny, lesser * 2.0**_LIFT, lesser))
    return times_sign(lifted + choose(tiny, _LIFT * _LN2, 0, x), gap)


@rough_on_gpu(logit)
def _logit(x: Lanes) -> Lanes:
    gap, difference = fma(x, 2, -1), instruction("lg2.approx", x) - instruction("lg2.approx.ftz", 1 - x)
    return where(absolute(gap) < 2.0**-4, gap * fma(gap * gap, 2 / 3, 2), difference * _LN2)
