"""The scales of the MX formats, which are powers of two, and of NVFP4, which are e4m3 under one f32."""

import numpy as np

from quantplan_kernels.dsl.lanes import Lanes, f32, i32, u32
from quantplan_kernels.dsl.primitives import at_least, maximum, minimum, where

_MANTISSA = 2**23 - 1


def exponent_byte(amax: Lanes, largest: float, *, round_up: bool) -> Lanes:
    """`amax`'s exponent less `largest`'s, biased; if rounding up, one more where `amax`'s mantissa is the greater."""
    top = int(np.float32(largest).view(np.int32))
    bits = amax.view(i32)
    exponent = (bits + (_MANTISSA - (top & _MANTISSA)) * round_up) >> 23
    return where(amax < np.inf, at_least(exponent - ((top >> 23) - 127), 0), 255).view(u32)


def inverse_power_of_two(byte: Lanes) -> Lanes:
    """For the bytes that `exponent_byte` gives, of which 254 is not one."""
    return where(byte == 255, np.nan, ((254 - byte) << 23).view(f32))


def nvfp4_scale(amax: Lanes, global_scale: Lanes) -> Lanes:
    """Before it is rounded to e4m3."""
    return minimum(maximum(amax / 6 / global_scale, 2.0**-6), 448)
