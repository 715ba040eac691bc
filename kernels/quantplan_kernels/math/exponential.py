"""The exponential, and the functions that are made of one."""

from math import e, log, log2

import numpy as np

from quantplan_kernels.dsl.cuda.ptx import instruction
from quantplan_kernels.dsl.lanes import DType, Lanes
from quantplan_kernels.dsl.primitives import absolute, at_most, fma, where
from quantplan_kernels.dsl.target import Primitive
from quantplan_kernels.math.arithmetic import HUGE, limit, nearest_whole, ratio, times_sign
from quantplan_kernels.math.coefficients import EXP, LN2, SINH, TANH
from quantplan_kernels.math.precision import is_rough, pieces, polynomial, rough_on_gpu

LOG2_E = log2(e)


def _reduce(x: Lanes) -> tuple[Lanes, Lanes]:
    """`k`, in an integer's low bits, and `r` within ±log(2) / 2, such that `x = k log(2) + r`."""
    whole, k = nearest_whole(x, LOG2_E)
    high, low = pieces(LN2, x.dtype, 2)
    return k, fma(whole, -low, fma(whole, -high, x))


def _near_one(r: Lanes) -> Lanes:
    return fma(fma(polynomial(EXP, r), r, 1), r, 1)


def _two_to(k: Lanes, dtype: DType) -> Lanes:
    """2^k for a normal result. One step below those it gives 0."""
    info = np.finfo(dtype)
    return ((k << info.nmant) + (info.maxexp - 1 << info.nmant)).view(dtype)


def _scale(x: Lanes, k: Lanes) -> Lanes:
    """`x 2^k` in two steps, so that it overflows and underflows as it should."""
    half = k >> 1
    return x * _two_to(half, x.dtype) * _two_to(k - half, x.dtype)


def _within_reach(x: Lanes, unit: float) -> Lanes:
    """`x`, kept to where `2^(x / unit)` is well past overflow or underflow, but `_scale` still works."""
    reach = 1.5 * np.finfo(x.dtype).maxexp * unit
    return limit(x, -reach, reach)


@Primitive
def exp2(x: Lanes) -> Lanes:
    x = _within_reach(x, 1)
    whole, k = nearest_whole(x, 1)
    return _scale(_near_one((x - whole) * log(2)), k)


@rough_on_gpu(exp2)
def _exp2(x: Lanes) -> Lanes:
    return instruction("ex2.approx", x)


@Primitive
def exp(x: Lanes, halvings: int = 0) -> Lanes:
    """`e^x / 2^halvings`."""
    k, r = _reduce(_within_reach(x, log(2)))
    return _scale(_near_one(r), k - halvings)


@rough_on_gpu(exp)
def _exp(x: Lanes, halvings: int = 0) -> Lanes:
    return exp2(fma(x, LOG2_E, -halvings))


@Primitive
def quick_exp(x: Lanes, correction: Lanes | None = None) -> Lanes:
    """`e^(x + correction)` for `x` up to 80 and a tiny correction. What would be subnormal may be 0."""
    k, r = _reduce(limit(x, low=(1 - np.finfo(x.dtype).maxexp) * log(2)))
    return _near_one(r if correction is None else r + correction) * _two_to(k, x.dtype)


@rough_on_gpu(quick_exp)
def _quick_exp(x: Lanes, correction: Lanes | None = None) -> Lanes:
    return instruction("ex2.approx.ftz", x * LOG2_E)


@Primitive
def gaussian(x: Lanes, rate: float) -> Lanes:
    """`e^(-rate x^2)` for `x` within ±100 and a power of two as `rate`. Rounding the square would cost 60 ulp."""
    scaled = x * -rate
    exponent = scaled * x
    return quick_exp(exponent, fma(scaled, x, -exponent))


@rough_on_gpu(gaussian)
def _gaussian(x: Lanes, rate: float) -> Lanes:
    return instruction("ex2.approx.ftz", x * (-rate * LOG2_E) * x)


@Primitive
def expm1(x: Lanes) -> Lanes:
    k, r = _reduce(limit(x, -40, (np.finfo(x.dtype).maxexp + 0.25) * log(2)))
    half = _two_to(k - 1, x.dtype)  # 2^k itself may overflow where the result does not
    result = fma(fma(polynomial(EXP, r) * r, r, r), half, half - 0.5) * 2
    return where(absolute(x) < 1 / HUGE, x, result)


@rough_on_gpu(expm1)
def _expm1(x: Lanes) -> Lanes:
    return where(absolute(x) < 2.0**-7, x * fma(x, 0.5, 1), quick_exp(x) - 1)


@Primitive
def sigmoid(x: Lanes) -> Lanes:
    small = quick_exp(-absolute(x))
    return ratio(where(x < 0, small, 1), 1 + small)


@rough_on_gpu(sigmoid)
def _sigmoid(x: Lanes) -> Lanes:
    return ratio(1, 1 + quick_exp(-x))  # these instructions take infinities in their stride


def _halves(a: Lanes) -> tuple[Lanes, Lanes]:
    """`e^a / 2` and, as far as it counts beside that, `e^-a / 2`."""
    rising = exp(a, 1)
    return rising, ratio(0.25, at_most(rising, HUGE))


def cosh(x: Lanes) -> Lanes:
    rising, falling = _halves(absolute(x))
    return rising + falling


def sinh(x: Lanes) -> Lanes:
    a, square = absolute(x), x * x
    rising, falling = _halves(a)
    return times_sign(where(a < 1, fma(polynomial(SINH, square) * square, a, a), rising - falling), x)


def _tanh_deficit(a: Lanes) -> Lanes:
    """`(1 - tanh(a)) / 2`."""
    small = quick_exp(a * -2)
    return ratio(small, 1 + small)


@Primitive
def tanh(x: Lanes) -> Lanes:
    a, square = absolute(x), x * x
    return times_sign(where(a < 1, fma(polynomial(TANH, square) * square, a, a), fma(_tanh_deficit(a), -2, 1)), x)


@tanh.overload("cuda")
def _tanh(x: Lanes) -> Lanes | None:
    """The instruction has 11 bits, which is enough for bf16 but not for f16."""
    return instruction("tanh.approx", x) if is_rough(8) else None


def tanhshrink(x: Lanes) -> Lanes:
    """`x - tanh(x)`, with no cancellation."""
    a, square = absolute(x), x * x
    return times_sign(where(a < 1, -polynomial(TANH, square) * square * a, fma(_tanh_deficit(a), 2, a - 1)), x)
