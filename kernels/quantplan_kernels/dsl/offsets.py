"""Small offsets of which a part is known while the kernel compiles."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd

from quantplan_kernels.dsl.lanes import Lanes, constant, u32


@dataclass(frozen=True)
class Offset:
    """`step * variable + fixed`. Keeping the parts apart tells a load how it is aligned, and so how wide it may be."""

    variable: Lanes
    step: int
    fixed: int = 0

    @classmethod
    def of(cls, value: Offset | int) -> Offset:
        return value if isinstance(value, Offset) else cls(constant(0, u32), 0, value)

    @property
    def value(self) -> Lanes:
        return self.variable * self.step + self.fixed

    def __add__(self, other: Offset | int) -> Offset:
        other = Offset.of(other)
        step = gcd(self.step, other.step)
        variable = self.variable * (self.step // (step or 1)) + other.variable * (other.step // (step or 1))
        return Offset(variable, step, self.fixed + other.fixed)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Offset:
        return Offset(self.variable, self.step * factor, self.fixed * factor)

    __rmul__ = __mul__

    def __divmod__(self, divisor: int) -> tuple[Offset, Offset]:
        """`divisor` and `step` are powers of two."""
        if self.step % divisor == 0:
            return Offset(self.variable, self.step // divisor, self.fixed // divisor), Offset.of(self.fixed % divisor)
        steps, ratio = self.variable + self.fixed // self.step, divisor // self.step
        return Offset(steps >> ratio.bit_length() - 1, 1), Offset(steps & ratio - 1, self.step, self.fixed % self.step)

    def __floordiv__(self, divisor: int) -> Offset:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Offset:
        return divmod(self, divisor)[1]
