"""Stochastic rounding. `noise` is a u32 of 16 random bits for each value."""

from math import frexp

import numpy as np

from quantplan_kernels.dsl.cuda.ptx import instruction
from quantplan_kernels.dsl.lanes import Lanes, constant, f32
from quantplan_kernels.dsl.primitives import absolute, at_most, clamp, floor, where
from quantplan_kernels.dsl.target import Primitive
from quantplan_kernels.formats.minifloat import Minifloat


def _threshold(noise: Lanes) -> Lanes:
    return (noise | 0x43000000).view(f32) - (128 - 2.0**-17)  # the last place of 128 is 2^-16


@Primitive
def to_whole(x: Lanes, noise: Lanes) -> Lanes:
    """Up, where the fraction is above `(noise + 0.5) / 2^16`. It is measured from the side of zero, which is exact."""
    below, threshold = floor(x), _threshold(noise).to(x.dtype)
    shift = where(x < 0, constant(1, x.dtype), 0)
    return where(x - (below + shift) > threshold - shift, below + 1, below)


@to_whole.overload("cuda")
def _to_whole(x: Lanes, noise: Lanes) -> Lanes | None:
    """A difference that rounds up never passes a whole number."""
    return instruction("cvt.rpi.f32", instruction("sub.rp", x, _threshold(noise))) if x.dtype == f32 else None


@Primitive
def to_minifloat(x: Lanes, noise: Lanes, small: Minifloat) -> Lanes:
    """The magnitude, counted in the format's last places, goes to a whole number. Encoding will saturate it."""
    info = np.finfo(x.dtype)
    bias, place = info.maxexp - 1, 1 << info.nmant
    bounds = ((exponent + bias) * place for exponent in (small.smallest_exponent, frexp(small.ceiling)[1]))
    binade = clamp(x.bits & (2 * bias + 1) * place, *bounds)
    steps = absolute(x) * ((2 * bias + small.mantissa_bits) * place - binade).view(x.dtype)
    sign = x.bits & 1 << info.bits - 1
    return to_whole(steps, noise) * (binade - small.mantissa_bits * place | sign).view(x.dtype)


@to_minifloat.overload("cuda")
def _to_minifloat(x: Lanes, noise: Lanes, small: Minifloat) -> Lanes | None:
    """Once the format's subnormals are moved onto f32's, the same bits are dropped from every value.

    The move rounds up, so that a fraction just above the threshold stays above it.
    """
    if x.dtype != f32:
        return None
    place, back = 1 << 23 - small.mantissa_bits, constant(2.0 ** (126 + small.smallest_exponent), f32)
    moved = instruction("mul.rp", absolute(x), constant(2.0 ** (-126 - small.smallest_exponent), f32)).bits
    carried = at_most(moved - noise * (place >> 16) + (place - 1 - (place >> 17)), 2**31 - 1)  # NaN stays NaN
    return (carried & 2**32 - place).view(f32) * (back.bits | x.bits & 1 << 31).view(f32)
