"""Integer division by a launch argument, in a multiplication and a shift (Granlund and Montgomery, 1994)."""

from typing import Protocol

from quantplan_kernels.dsl.lanes import Lanes, u32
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
