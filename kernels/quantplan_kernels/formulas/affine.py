"""Quantize, dequantize, fake quantize and their gradients."""

from dataclasses import dataclass
from typing import NamedTuple

from quantplan_kernels.dsl.lanes import Lanes
from quantplan_kernels.dsl.primitives import (
    absolute,
    clamp,
    is_nan,
    quotient,
    quotient_inverse,
    replace_nan,
    rint,
    where,
)
from quantplan_kernels.formats.numbers import NumberFormat


class Grid(NamedTuple):
    """The values that codes stand for: `(code - zero) * scale`, for codes from `low` to `high`."""

    scale: Lanes
    inverse: Lanes  # what the division rule makes of the scale beforehand
    zero: Lanes
    low: Lanes
    high: Lanes


@dataclass(frozen=True)
class Affine:
    """The formulas for integer codes, under one division rule."""

    exact: bool

    def invert(self, scale: Lanes) -> Lanes:
        return quotient_inverse(scale) if self.exact else 1 / scale

    def steps(self, grid: Grid, x: Lanes, nan: float | None = None) -> Lanes:
        return quotient(x, grid.scale, grid.inverse, nan) if self.exact else replace_nan(x * grid.inverse, nan)

    def in_range(self, grid: Grid, x: Lanes) -> Lanes:
        code = rint(self.steps(grid, x)) + grid.zero
        return (code >= grid.low) & (code <= grid.high)

    def quantize(self, grid: Grid, x: Lanes) -> Lanes:
        return clamp(rint(self.steps(grid, x, nan=0)) + grid.zero, grid.low, grid.high)

    def dequantize(self, grid: Grid, code: Lanes) -> Lanes:
        return (code - grid.zero) * grid.scale

    def fake_quantize(self, grid: Grid, x: Lanes) -> Lanes:
        return where(is_nan(x), x, self.dequantize(grid, self.quantize(grid, x)))

    def quantize_backward(self, grid: Grid, x: Lanes, dy: Lanes) -> Lanes:
        # Unlike a code, a gradient needs every bit of a tiny quotient.
        return where(self.in_range(grid, x), dy / grid.scale if self.exact else dy * grid.inverse, 0)

    def dequantize_backward(self, grid: Grid, dy: Lanes) -> Lanes:
        return dy * grid.scale

    def fake_quantize_backward(self, grid: Grid, x: Lanes, dy: Lanes) -> Lanes:
        return where(self.in_range(grid, x), dy, 0)


@dataclass(frozen=True)
class FloatAffine(Affine):
    """The formulas for float codes, which have no zero point and whose format does the rounding and the saturating."""

    codes: NumberFormat

    def in_range(self, grid: Grid, x: Lanes) -> Lanes:
        return absolute(self.steps(grid, x)) <= grid.high

    def quantize(self, grid: Grid, x: Lanes) -> Lanes:
        return self.steps(grid, x)

    def dequantize(self, grid: Grid, code: Lanes) -> Lanes:
        return code * grid.scale

    def fake_quantize(self, grid: Grid, x: Lanes) -> Lanes:
        code = self.codes.decode(self.codes.encode(self.quantize(grid, x)))
        return self.dequantize(grid, code.to(x.dtype))
