"""Conversions to and from floats narrower than f32, exact and in plain integer arithmetic."""

from typing import NamedTuple

import numpy as np

from quantplan_kernels.dsl.lanes import Lanes, f32, u16, u32
from quantplan_kernels.dsl.primitives import absolute, at_least, at_most, extend, is_nan, low_bytes, where
from quantplan_kernels.dsl.target import Primitive


class Minifloat(NamedTuple):
    """A sign bit, then the exponent, then the mantissa, with subnormals."""

    exponent_bits: int
    mantissa_bits: int
    ceiling: float  # larger magnitudes become this
    first_special: int | None  # magnitude codes from here on are not finite
    has_infinity: bool

    @property
    def sign_position(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    @property
    def smallest_exponent(self) -> int:
        return 2 - (1 << (self.exponent_bits - 1))


HALF = Minifloat(5, 10, 65536.0, 0x7C00, has_infinity=True)  # the ceiling has infinity's code
E5M2 = Minifloat(5, 2, 57344.0, 0x7C, has_infinity=True)
E4M3 = Minifloat(4, 3, 448.0, 0x7F, has_infinity=False)
E2M1 = Minifloat(2, 1, 6.0, None, has_infinity=False)


def round_to(x: Lanes, small: Minifloat) -> Lanes:
    """The code nearest to an f32 or f64, ties to even, in an integer as wide as `x`. NaN is all ones, or 0 if none."""
    info = np.finfo(x.dtype)
    dropped = info.nmant - small.mantissa_bits
    smallest_normal = (small.smallest_exponent + info.maxexp - 1) << info.nmant
    magnitude = at_most(absolute(x), small.ceiling)
    binade = at_least(magnitude.bits >> info.nmant << info.nmant, smallest_normal)
    # Adding a power of two whose last place is the small format's leaves the rounded mantissa in the sum's low bits.
    offset = binade + (dropped << info.nmant)
    mantissa = (magnitude + offset.view(x.dtype)).bits - offset
    sign = x.bits >> (info.bits - 1) << small.sign_position
    nan = 0 if small.first_special is None else (1 << small.sign_position) - 1
    return where(is_nan(x), nan, sign | (mantissa + ((binade - smallest_normal) >> dropped)))


def value_of(code: Lanes, small: Minifloat) -> Lanes:
    """The f32 value of a u32 code."""
    magnitude = code & ((1 << small.sign_position) - 1)
    bits = (magnitude << (23 - small.mantissa_bits)) + ((small.smallest_exponent + 126) << 23)
    subnormal = (bits + (1 << 23)).view(f32) - 2.0**small.smallest_exponent
    value = where(magnitude < 1 << small.mantissa_bits, subnormal, bits.view(f32))
    if small.first_special is not None:
        value = where(magnitude >= small.first_special, np.nan, value)
        if small.has_infinity:
            value = where(magnitude == small.first_special, np.inf, value)
    return (value.bits | code >> small.sign_position << 31).view(f32)


@Primitive
def to_f16(x: Lanes) -> Lanes:
    return round_to(x, HALF).to(u16)


@Primitive
def from_f16(raw: Lanes) -> Lanes:
    return value_of(raw.to(u32), HALF)


@Primitive
def to_bf16(x: Lanes) -> Lanes:
    rounded = x.bits + 0x7FFF + (x.bits >> 16 & 1)
    return where(is_nan(x), 0x7FFF, rounded >> 16).to(u16)


@Primitive
def from_bf16(raw: Lanes) -> Lanes:
    return (raw.to(u32) << 16).view(f32)


@Primitive
def to_fp8(x: Lanes, small: Minifloat) -> Lanes:
    return low_bytes(round_to(x, small))


@Primitive
def from_fp8(raw: Lanes, small: Minifloat) -> Lanes:
    return value_of(extend(raw, u32), small)


def from_e8m0(byte: Lanes) -> Lanes:
    """`2^(byte - 127)` for a u32, and NaN for 255."""
    return where(byte == 255, np.nan, at_least(byte << 23, 1 << 22).view(f32))
