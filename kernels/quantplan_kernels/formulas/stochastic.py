"""Stochastic rounding. `noise` is a u32 of 16 random bits for each value."""

from math import frexp

import numpy as np

from quantplan_kernels.dsl.cuda.ptx import instruction, shift_in
from quantplan_kernels.dsl.lanes import Lanes, constant, f32, i32, u8, u32
from quantplan_kernels.dsl.primitives import absolute, at_least, at_most, clamp, floor, where
from quantplan_kernels.dsl.target import Primitive
from quantplan_kernels.formats.minifloat import E2M1, Minifloat
from quantplan_kernels.formats.numbers import NumberFormat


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
    if x.dtype != f32:
        return None
    place, back = 1 << 23 - small.mantissa_bits, constant(2.0 ** (126 + small.smallest_exponent), f32)
    carried = at_most(_carried(x, noise, small), 2**31 - 1)  # NaN stays NaN
    return (carried & 2**32 - place).view(f32) * (back.bits | x.bits & 1 << 31).view(f32)


@Primitive
def to_codes(x: Lanes, noise: Lanes, codes: NumberFormat) -> Lanes:
    """The same, encoded."""
    assert codes.small
    return codes.encode(to_minifloat(x, noise, codes.small))


@to_codes.overload("cuda")
def _to_codes(x: Lanes, noise: Lanes, codes: NumberFormat) -> Lanes | None:
    """No instruction converts to FP4, but the bits that are not dropped are the code already."""
    if codes.small is not E2M1 or len(x) % 8:
        return None
    on_top = at_least(at_most(_carried(x, noise, E2M1).view(i32), 7 << 22), 0).bits << 7
    words = constant(0, u32)
    for nibble in reversed(range(8)):
        words = shift_in(shift_in(words, x[nibble::8].bits, 1), on_top[nibble::8], 3)
    return words.view(u8)


def _carried(x: Lanes, noise: Lanes, small: Minifloat) -> Lanes:
    """Once the format's subnormals are moved onto f32's, the same bits are dropped from every magnitude.

    The move rounds up, so that a fraction just above the threshold stays above it. NaN carries into the top bit.
    """
    place = 1 << 23 - small.mantissa_bits
    moved = instruction("mul.rp", absolute(x), constant(2.0 ** (-126 - small.smallest_exponent), f32)).bits
    return moved - noise * (place >> 16) + (place - 1 - (place >> 17))
