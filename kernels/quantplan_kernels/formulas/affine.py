"""Quantize, dequantize, fake quantize and their gradients."""

from dataclasses import dataclass
from typing import NamedTuple

from quantplan_kernels.dsl.lanes import Lanes
from quantplan_kernels.dsl.primitives import (
    absolute,
    clamp,
    is_nan,
    maximum,
    minimum,
    quotient,
    quotient_inverse,
    replace_nan,
    rint,
    where,
)
from quantplan_kernels.formats.numbers import NumberFormat, encode_clamped
from quantplan_kernels.formulas import stochastic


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
    codes: NumberFormat

    def invert(self, scale: Lanes) -> Lanes:
        return quotient_inverse(scale) if self.exact else 1 / scale

    def steps(self, grid: Grid, x: Lanes, nan: float | None = None) -> Lanes:
        return quotient(x, grid.scale, grid.inverse, nan) if self.exact else replace_nan(x * grid.inverse, nan)

    def in_range(self, grid: Grid, x: Lanes) -> Lanes:
        code = rint(self.steps(grid, x)) + grid.zero
        return (code >= grid.low) & (code <= grid.high)

    def quantize(self, grid: Grid, x: Lanes, noise: Lanes | None = None) -> Lanes:
        """The codes, encoded."""
        return encode_clamped(self._unclamped(grid, x, noise), grid.low, grid.high, self.codes)

    def dequantize(self, grid: Grid, code: Lanes) -> Lanes:
        return (code - grid.zero) * grid.scale

    def fake_quantize(self, grid: Grid, x: Lanes) -> Lanes:
        return where(is_nan(x), x, self.dequantize(grid, clamp(self._unclamped(grid, x), grid.low, grid.high)))

    def quantize_backward(self, grid: Grid, x: Lanes, dy: Lanes) -> Lanes:
        # Unlike a code, a gradient needs every bit of a tiny quotient.
        return where(self.in_range(grid, x), dy / grid.scale if self.exact else dy * grid.inverse, 0)

    def dequantize_backward(self, grid: Grid, dy: Lanes) -> Lanes:
        return dy * grid.scale

    def fake_quantize_backward(self, grid: Grid, x: Lanes, dy: Lanes) -> Lanes:
        return where(self.in_range(grid, x), dy, 0)

    def learnable_backward(self, grid: Grid, x: Lanes, dy: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        """The gradient of `x`, and its terms in those of the scale and the zero point (Esser et al., "LSQ", 2020)."""
        steps = self.steps(grid, x)
        nearest, inside = self.nearest(grid, steps)
        slope = where(inside, nearest - steps, nearest)
        return where(inside, dy, 0), dy * slope, where(inside, 0, -dy * grid.scale)

    def nearest(self, grid: Grid, steps: Lanes) -> tuple[Lanes, Lanes]:
        """The steps of a code, or NaN for NaN; and whether that needed no clamping."""
        wanted = rint(steps)
        nearest = minimum(maximum(wanted, grid.low - grid.zero), grid.high - grid.zero)
        return nearest, nearest == wanted

    def _unclamped(self, grid: Grid, x: Lanes, noise: Lanes | None = None) -> Lanes:
        steps = self.steps(grid, x, nan=0)
        return (rint(steps) if noise is None else stochastic.to_whole(steps, noise)) + grid.zero


@dataclass(frozen=True)
class FloatAffine(Affine):
    """The formulas for float codes, which have no zero point and whose format does the rounding and the saturating."""

    def in_range(self, grid: Grid, x: Lanes) -> Lanes:
        return self.nearest(grid, self.steps(grid, x))[1]

    def quantize(self, grid: Grid, x: Lanes, noise: Lanes | None = None) -> Lanes:
        steps = self.steps(grid, x)
        return self.codes.encode(steps) if noise is None else stochastic.to_codes(steps, noise, self.codes)

    def nearest(self, grid: Grid, steps: Lanes) -> tuple[Lanes, Lanes]:
        return self._rounded(steps), absolute(steps) <= grid.high

    def dequantize(self, grid: Grid, code: Lanes) -> Lanes:
        return code * grid.scale

    def fake_quantize(self, grid: Grid, x: Lanes) -> Lanes:
        return self.dequantize(grid, self._rounded(self.steps(grid, x)))

    def _rounded(self, steps: Lanes) -> Lanes:
        return self.codes.decode(self.codes.encode(steps)).to(steps.dtype)
