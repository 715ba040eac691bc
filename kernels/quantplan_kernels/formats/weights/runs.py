"""What a decoder reads, `Bytes`, and what it gives, a `Run`."""

from collections.abc import Callable, Iterator, Sequence
from math import gcd
from typing import NamedTuple, TypeVar

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.bytewise import multiply_add, to_floats
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.cuda.ptx import instruction, ptx
from quantplan_kernels.dsl.lanes import DType, Lanes, constant, f32, interleave, join, u8, u16, u32
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import clamp, fma
from quantplan_kernels.dsl.target import target
from quantplan_kernels.formats.half2 import Half2, Unscaled
from quantplan_kernels.formats.numbers import FORMATS

T = TypeVar("T")
_MOST_STEPS = 32  # codes of formats that have a minimum are below this

# A byte in the low bits of a 16-bit float is that many of its smallest step: for each type, the step's exponent and
# the largest that the type has.
_EXPONENTS = {"f16": (-24, 15), "bf16": (-133, 127)}


class Run(NamedTuple):
    """Neighbouring weights that share a scale: `scale * (code - zero) + minimum`."""

    codes: Lanes  # a byte each, in u32 words; less `zero`, each fits a signed byte
    scale: Lanes
    zero: int = 0
    minimum: Lanes | None = None

    def values(self) -> Lanes:
        steps = to_floats(self.codes, self.zero)
        return steps * self.scale if self.minimum is None else multiply_add(steps, self.scale, self.minimum)

    def pairs(self, half2: Half2) -> Iterator[Lanes]:
        """Two weights to an instruction. Codes less their zero are exact: only the scale and the product round."""
        if half2.round_once:
            yield from (half2.pairs(self._replace(codes=codes).values()) for codes in self._eights)
        else:
            yield from self.unscaled(half2).pairs(half2)

    def unscaled(self, half2: Half2) -> Unscaled:
        """A scale can be much smaller than its weights, and would leave f16's range first. So the codes shrink."""
        if 2 * self.zero > half2.whole:
            return from_subnormals(half2, map(widened, self._eights), constant(self.zero, f32), self.scale)
        reach = 1 << self.zero.bit_length() if self.minimum is None else _MOST_STEPS
        shrink = reach if half2.element == "f16" else 1
        zero, rest = (half2.twice(-(half2.whole + self.zero) / shrink), None)
        if self.minimum is not None:
            zero, rest = _centre(half2, self.scale, self.minimum, shrink)
        exponents = half2.twice(half2.whole)
        counted = (interleave(permute(one, exponents, 0x5150), permute(one, exponents, 0x5352)) for one in self._eights)
        steps = (half2.fma(eight, half2.twice(1 / shrink), zero) for eight in counted)
        return Unscaled(steps, self.scale * shrink if shrink > 1 else self.scale, rest)

    @property
    def _eights(self) -> list[Lanes]:
        return [self.codes[first : first + 2] for first in range(0, len(self.codes), 2)]


def runs_of(words: Lanes, scales: Sequence[T]) -> Iterator[tuple[Lanes, T]]:
    """Share out words of codes equally among their scales."""
    each = len(words) // len(scales)
    return ((words[run * each : (run + 1) * each], scale) for run, scale in enumerate(scales))


def widened(words: Lanes) -> Lanes:
    """Give each byte 16 bits."""
    return join([permute(word, constant(0, u32), selector) for word in words for selector in (0x4140, 0x4342)])


def from_subnormals(
    half2: Half2, eights: Iterator[Lanes], zero: Lanes, scale: Lanes, shifts: Sequence[int] = (0,)
) -> Unscaled:
    """Subtract an f32 zero point, exactly, from codes that are the low bits of 16-bit floats, or `shifts` above those.

    They come out smaller than they are, which also keeps a small scale within f16's range.
    """
    smallest, largest = _EXPONENTS[half2.element]
    unit = 2.0 ** (smallest + largest + shifts[0])
    factor = join([half2.twice(2.0 ** (largest + shifts[0] - shift)) for shift in shifts])
    negated = half2.twice(zero * -unit)
    return Unscaled((half2.fma(codes, factor, negated) for codes in eights), scale * (1 / unit))


def _centre(half2: Half2, scale: Lanes, minimum: Lanes, shrink: int) -> tuple[Lanes, Lanes]:
    """The code whose weight is nearest to 0, as `Run.unscaled` subtracts it, and that weight.

    Rounding the minimum itself to 16 bits would leave nothing of a weight in which the product all but cancels it.
    """
    ideal = fma(minimum, instruction("rcp.approx.ftz", scale), -half2.whole)
    bounded = clamp(ideal, -half2.whole - _MOST_STEPS, -half2.whole)
    zero = half2.twice(bounded * (1 / shrink) if shrink > 1 else bounded)
    code = fma(FORMATS[half2.element].decode(zero.view(u16))[0], -shrink, -half2.whole)
    return zero, fma(code, scale, minimum)


class Bytes(NamedTuple):
    """The memory from an address on. No load leaves the `alignment`-sized cells that hold the bytes asked for."""

    address: Lanes
    alignment: int
    load: Callable[[Lanes, DType, int], Lanes] = memory.load
    padded: bool = False  # even so, a load may reach a word past them

    def read(self, offset: Offset, size: int) -> Lanes:
        """`size` bytes as u32 words, in the widest loads that their place allows. One or two bytes fill up with 0."""
        start = self.address + (offset.variable * offset.step).to(self.address.dtype)
        first, aligned = offset.fixed, gcd(self.alignment, offset.step)
        if target().backend == "cuda" and aligned >= 4 and (skew := first % 4) and size >= 4:
            words = join([self.load(start + at, u32, 1) for at in range(first - skew, first + size, 4)])
            return words[:-1] >> 8 * skew | words[1:] << 32 - 8 * skew
        if self.padded and aligned == 2 and size >= 8 and first % 2 == 0:  # half as many loads as by halves of words
            start += first % 4  # which leaves two addresses for all reads to share
            cell = ptx("and.b32 $0, $1, -4;", start.dtype, start)  # else the compiler masks each load's address
            words = join([self.load(cell + (first & -4) + at, u32, 1) for at in range(0, size + 4, 4)])
            return permute(words[:-1], words[1:], (start & 2).to(u32) * 0x1111 + 0x3210)
        piece = gcd(aligned, first, size) if target().backend == "cuda" else size
        unit = {1: u8, 2: u16}.get(piece, u32)
        parts = [self.load(start + at, unit, piece // unit.itemsize) for at in range(first, first + size, piece)]
        while unit.itemsize < min(size, 4):
            parts = [a.to(u32) | b.to(u32) << 8 * unit.itemsize for a, b in zip(parts[::2], parts[1::2], strict=True)]
            unit = u16 if unit == u8 else u32
        return join(parts).to(u32)
