"""The number formats: how many bits each takes, and how its stored bits become floats and back."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from quantplan_kernels.dsl.lanes import DType, Lanes, f32, f64, i8, i32, i64, interleave, u8, u16, u32
from quantplan_kernels.dsl.primitives import clamp, extend, low_bytes, replace_nan
from quantplan_kernels.dsl.target import Primitive
from quantplan_kernels.formats import minifloat
from quantplan_kernels.formats.minifloat import Minifloat


class NumberFormat(NamedTuple):
    bits: int
    storage: DType
    decode: Callable[[Lanes], Lanes]  # to floats that hold every value exactly; i32 and i64 stay as they are
    encode: Callable[[Lanes], Lanes]  # floats round to nearest even; an integer format takes whole numbers in its range
    small: Minifloat | None = None  # set for the floats that serve as codes

    @property
    def per_byte(self) -> int:
        """The fewest elements that can be stored on their own."""
        return max(1, 8 // self.bits)

    @property
    def arithmetic(self) -> DType:
        """The type that formulas work in on data of this format."""
        return f64 if self.bits == 64 else f32

    @property
    def encoded(self) -> "NumberFormat":
        """For the results of a formula that does its own encoding."""
        return self._replace(encode=_as_is)


def _as_is(x: Lanes) -> Lanes:
    return x


def _twos_complement(whole: Lanes, excess: int = 0) -> Lanes:
    """Small whole floats as integers, right in the low 22 bits. An addition is cheaper than a conversion."""
    return (whole + (1.5 * 2.0 ** np.finfo(whole.dtype).nmant + excess)).bits.to(u32)


@Primitive
def encode_clamped(whole: Lanes, low: Lanes, high: Lanes, codes: NumberFormat) -> Lanes:
    """Whole floats of any size as integer codes, within bounds that are the same in every lane."""
    return codes.encode(clamp(whole, low, high))


@Primitive
def to_s8(x: Lanes) -> Lanes:
    """Round any f32 to the nearest s8, with ties to even. NaN gives 0."""
    return low_bytes(_twos_complement(clamp(replace_nan(x, 0), -128, 127)))


def pack_nibbles(codes: Lanes) -> Lanes:
    """Two codes a byte, the first in the low nibble. Each is a low byte under 16."""
    return low_bytes(codes[0::2] + codes[1::2] * 16)


def unpack_nibbles(raw: Lanes, dtype: DType) -> Lanes:
    """The inverse of `pack_nibbles`, to u32, or to i32 with the sign extended."""
    byte = extend(raw, dtype)
    return interleave(byte << 28 >> 28, byte >> 4)


@Primitive
def to_fp4(x: Lanes) -> Lanes:
    return pack_nibbles(minifloat.round_to(x, minifloat.E2M1))


@Primitive
def from_fp4(raw: Lanes) -> Lanes:
    return minifloat.value_of(unpack_nibbles(raw, u32), minifloat.E2M1)


def _byte(storage: DType, wide: DType) -> NumberFormat:
    return NumberFormat(8, storage, lambda raw: extend(raw, wide).to(f32), lambda x: low_bytes(_twos_complement(x)))


def _nibble(storage: DType, wide: DType) -> NumberFormat:
    def encode(x: Lanes) -> Lanes:
        if storage == u8:
            return pack_nibbles(_twos_complement(x))
        packed = pack_nibbles(_twos_complement(x, 8))
        return packed ^ 0x88 if len(packed) % 4 else (packed.view(u32) ^ 0x88888888).view(u8)

    return NumberFormat(4, storage, lambda raw: unpack_nibbles(raw, wide).to(f32), encode)


def _fp8(small: Minifloat) -> NumberFormat:
    return NumberFormat(8, u8, partial(minifloat.from_fp8, small=small), partial(minifloat.to_fp8, small=small), small)


FORMATS = {
    "f16": NumberFormat(16, u16, minifloat.from_f16, minifloat.to_f16),
    "bf16": NumberFormat(16, u16, minifloat.from_bf16, minifloat.to_bf16),
    "f32": NumberFormat(32, f32, _as_is, lambda x: x.to(f32)),
    "f64": NumberFormat(64, f64, _as_is, lambda x: x.to(f64)),
    "i32": NumberFormat(32, i32, _as_is, lambda x: x.to(i32)),
    "i64": NumberFormat(64, i64, _as_is, lambda x: x.to(i64)),
    "s8": _byte(i8, i32),
    "u8": _byte(u8, u32),
    "s4": _nibble(i8, i32),
    "u4": _nibble(u8, u32),
    "fp8e4m3": _fp8(minifloat.E4M3),
    "fp8e5m2": _fp8(minifloat.E5M2),
    "fp4e2m1": NumberFormat(4, u8, from_fp4, to_fp4, minifloat.E2M1),
}
