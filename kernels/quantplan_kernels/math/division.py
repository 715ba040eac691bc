"""Integer division by a launch argument, in a multiplication and a shift (Granlund and Montgomery, 1994)."""

from typing import Protocol

from quantplan_kernels.dsl.lanes import Lanes, builder, i32, u32, unify
from quantplan_kernels.dsl.primitives import multiply_high


class Divisor(Protocol):
    """A launch argument that the host has prepared for `divide`."""

    value: Lanes
    multiplier32: Lanes
    multiplier64: Lanes
    shift: Lanes


def divide(n: Lanes, divisor: Divisor) -> tuple[Lanes, Lanes]:
    """The quotient and remainder of a u32 or u64 whose top bit is clear."""
    multiplier = divisor.multiplier32 if n.dtype == u32 else divisor.multiplier64
    whole = multiply_high(n << 1, multiplier.to(n.dtype)) >> divisor.shift.to(n.dtype)
    return whole, n - whole * divisor.value.to(n.dtype)


def divide_i32(n: Lanes, divisor: Divisor) -> tuple[Lanes, Lanes]:
    """The same for an i32 that is not negative."""
    whole, left = divide(n.to(u32), divisor)
    return whole.to(i32), left.to(i32)


def split(n: Lanes, divisor: Lanes | int) -> tuple[Lanes, Lanes]:
    """The same for a divisor that the host has not prepared, which is slow unless it is a constant."""
    whole = Lanes(builder().udiv(n.ir, unify(n, divisor)[1].ir), i32)
    return whole, n - whole * divisor
