"""GGUF's formats whose codes index a table. A layout lists each part of a block after its byte offset.

In the IQ1 to IQ3 formats an index stands for a *point* of a grid: 4 or 8 neighbouring weights at once.
"""

from functools import cache
from typing import Any, Literal

import numpy as np

from quantplan_kernels.dsl.bytewise import EACH_BYTE, look_up, parity, spread_bits, translate
from quantplan_kernels.dsl.lanes import Lanes, constant, f32, interleave, join, u8, u16, u32
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import is_nan, where
from quantplan_kernels.formats.minifloat import from_f16
from quantplan_kernels.formats.weights.blocks import Block, BlockWriter, block_format, half_bits
from quantplan_kernels.formats.weights.runs import Run
from quantplan_kernels.formats.weights.search import plain
from quantplan_kernels.formats.weights.search.grids import Grid, nearest_points, take_signs
from quantplan_kernels.formats.weights.search.levels import Table, centred
from quantplan_kernels.formats.weights.search.scales import (
    Reach,
    counted_scales,
    e4m3_scales,
    one_scale,
    power_of_two_scale,
)
from quantplan_kernels.formats.weights.search.sub_blocks import Choice, Search, SubBlocks

_GRID_ZERO = 64  # no point of a grid is this far from 0


def _published(name: str) -> Any:
    """A format's class in the `gguf` package, which has its tables. The package is slow to import."""
    from gguf import quants

    return getattr(quants, name)


@cache
def grid(name: str) -> np.ndarray[Any, Any]:
    """A format's points, one to a row."""
    published = _published(name)
    published.init_grid()
    return np.asarray(published.grid).reshape(published.grid_shape)


def _point(name: str, index: Lanes, spacing: int = 1) -> Lanes:
    return look_up((grid(name) * spacing + _GRID_ZERO).astype(u8).view(u32), index)


def _signed(points: Lanes, negative: Lanes, scale: Lanes) -> Run:
    return Run((points ^ negative * 127) + negative, scale, _GRID_ZERO)


def _even_signs(seven: Lanes) -> Lanes:
    """Eight signs, of which the last makes the number of negative ones even."""
    return spread_bits(seven | parity(seven) << 7, 8)


def _odd(number: Lanes) -> Lanes:
    return (2 * number + 1).to(f32)


def _under_xxs_word(b: Block, points: Lanes, word: Lanes, unit: Lanes) -> Run:
    """A u32 for 32 weights: 7 signs for each 8 of them, then a 4-bit scale."""
    negative = b.each(8, lambda eight: _even_signs(word >> (eight % 4 * 7).value & 127))
    return _signed(points, negative, unit * _odd(word >> 28))


def _xxs_word(c: Choice) -> Lanes:
    word: Lanes = sum((c.signs >> eight & 127 << 7 * eight for eight in range(4)), c.scale << 28)
    return word


def _signed_points(name: str, step: float, *, even: bool) -> Search:
    """`step` is what the format multiplies its points by."""

    def search(s: SubBlocks) -> Choice:
        return nearest_points(
            s, Grid(grid(name) * step, scale_bits=4, guesses=7, neighbours=4), take_signs(s, even=even)
        )

    return search


def _write_top_bits(b: BlockWriter, offset: int, *, width: int, bits: int) -> None:
    """Of the index of each point of `width` weights, the bits above its lowest 8."""
    for place, index in enumerate(b.words(b.count // width)):
        b.field(offset, b.at // width + place, index >> 8, bits=bits)


@block_format(weights=256, size=66, longest_run=32, code_books=True)
def iq2_xxs(b: Block) -> Run:
    """0: f16 unit | 2: for each 32 weights, four u8 indices and a word of signs and scale"""
    start = 2 + b.at // 32 * 8
    points = b.each(8, lambda eight: _point("IQ2_XXS", b.read(start + eight % 4, 1)))
    return _under_xxs_word(b, points, b.read(start + 4, 4), b.half(0) * 0.125)


@iq2_xxs.encodes(_signed_points("IQ2_XXS", 0.125, even=True))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.write(2 + b.at // 32 * 8, b.words(4), 1)
    b.write(6 + b.at // 32 * 8, _xxs_word(c))


@block_format(weights=256, size=74, longest_run=16, code_books=True)
def iq2_xs(b: Block) -> Run:
    """0: f16 unit | 2: for each 8 weights, a 9-bit index and 7 signs | 66: 16 4-bit scales"""
    points = b.each(8, lambda eight: _point("IQ2_XS", b.read(2 + eight * 2, 2) & 511))
    negative = b.each(8, lambda eight: _even_signs(b.read(2 + eight * 2, 2) >> 9))
    return _signed(points, negative, b.half(0) * 0.125 * _odd(b.field(66, b.at // 16, bits=4)))


@iq2_xs.encodes(_signed_points("IQ2_XS", 0.125, even=True))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.write(2 + b.at // 8 * 2, b.words(2) | join([c.signs, c.signs >> 8]) << 9, 2)
    b.field(66, b.at // 16, c.scale, bits=4)


@block_format(weights=256, size=82, longest_run=16, code_books=True)
def iq2_s(b: Block) -> Run:
    """0: f16 unit | 2: 32 indices' low 8 bits | 34: signs | 66: the indices' top 2 bits | 74: 16 4-bit scales"""
    points = b.each(8, lambda eight: _point("IQ2_S", b.read(2 + eight, 1) | b.field(66, eight, bits=2) << 8))
    return _signed(points, b.flags(34), b.half(0) * 0.125 * _odd(b.field(74, b.at // 16, bits=4)))


@iq2_s.encodes(_signed_points("IQ2_S", 0.125, even=False))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.write(2 + b.at // 8, b.words(2), 1)
    b.write(34 + b.at // 8, c.signs, 2)
    _write_top_bits(b, 66, width=8, bits=2)
    b.field(74, b.at // 16, c.scale, bits=4)


@block_format(weights=256, size=98, longest_run=32, code_books=True)
def iq3_xxs(b: Block) -> Run:
    """0: f16 unit | 2: 64 u8 indices | 66: 8 words of signs and scale"""
    points = b.each(4, lambda four: _point("IQ3_XXS", b.read(2 + four, 1)))
    return _under_xxs_word(b, points, b.read(66 + b.at // 32 * 4, 4), b.half(0) * 0.25)


@iq3_xxs.encodes(_signed_points("IQ3_XXS", 0.25, even=True))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.write(2 + b.at // 4, b.words(8), 1)
    b.write(66 + b.at // 32 * 4, _xxs_word(c))


@block_format(weights=256, size=110, longest_run=32, code_books=True)
def iq3_s(b: Block) -> Run:
    """0: f16 unit | 2: 64 indices' low 8 bits | 66: their top bit | 74: signs | 106: 8 4-bit scales"""
    points = b.each(4, lambda four: _point("IQ3_S", b.read(2 + four, 1) | b.field(66, four, bits=1) << 8))
    return _signed(points, b.flags(74), b.half(0) * _odd(b.field(106, b.at // 32, bits=4)))


@iq3_s.encodes(_signed_points("IQ3_S", 1, even=False))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.write(2 + b.at // 4, b.words(8), 1)
    _write_top_bits(b, 66, width=4, bits=1)
    b.write(74 + b.at // 8, c.signs)
    b.field(106, b.at // 32, c.scale, bits=4)


def _nudged_point(index: Lanes, down: Lanes) -> Lanes:
    """In eighths: a point of IQ1's grid, moved up or down by one."""
    points, nudges = _point("IQ1_S", index, spacing=8) + EACH_BYTE, down * (2 * EACH_BYTE)
    return points - (interleave(nudges, nudges) if len(nudges) > 1 else nudges)


def _nudged_points(nudged: Literal["each", "together"], guesses: int, neighbours: int) -> Search:
    """Bit 11 of an index is its nudge."""
    return lambda s: nearest_points(s, Grid(grid("IQ1_S"), 3, guesses, neighbours, 0.125, nudged))


@block_format(weights=256, size=50, longest_run=32, code_books=True)
def iq1_s(b: Block) -> Run:
    """0: f16 unit | 2: 32 indices' low 8 bits | 34: a u16 for each four: their top 3 bits, a 3-bit scale, a nudge"""
    rest = b.read(34 + b.at // 32 * 2, 2)

    def point(eight: Offset) -> Lanes:
        return _nudged_point(b.read(2 + eight, 1) | (rest >> (eight % 4 * 3).value & 7) << 8, rest >> 15)

    return Run(b.each(8, point), b.half(0) * 0.125 * _odd(rest >> 12 & 7), _GRID_ZERO)


@iq1_s.encodes(_nudged_points("together", guesses=1, neighbours=2))
def _(b: BlockWriter, c: Choice) -> None:
    indices = b.words(4)
    b.half(0, c.unit)
    b.write(2 + b.at // 8, indices, 1)
    tops = ((index >> 8 & 7) << 3 * place for place, index in enumerate(indices))
    b.write(34 + b.at // 32 * 2, sum(tops, c.scale << 12 | indices[0] >> 11 << 15), 2)


@block_format(weights=256, size=56, longest_run=16, code_books=True)
def iq1_m(b: Block) -> Run:
    """0: 32 indices' low 8 bits | 32: their top 3, and a nudge | 48: four u16: four 3-bit scales, 4 bits of the unit"""

    def point(eight: Offset) -> Lanes:
        rest = b.field(32, eight, bits=4)
        return _nudged_point(b.read(eight, 1) | (rest & 7) << 8, rest >> 3)

    low, high = b.read(48, 8) >> 12 & 0x000F000F
    nibbles = low | high << 8
    unit = from_f16((nibbles | nibbles >> 12).to(u16))
    scale = b.read(48 + b.at // 64 * 2, 2) >> (b.at // 16 % 4 * 3).value & 7
    return Run(b.each(8, point), unit * 0.125 * _odd(scale), _GRID_ZERO)


@iq1_m.encodes(_nudged_points("each", guesses=3, neighbours=3))
def _(b: BlockWriter, c: Choice) -> None:
    b.write(b.at // 8, b.words(2), 1)
    _write_top_bits(b, 32, width=8, bits=4)
    quarter, place = divmod(b.at // 16, 4)
    b.write(48 + quarter * 2, c.scale << (place * 3).value | half_bits(c.unit) >> (quarter * 4).value << 12, 2)


def _iq4(codes: Lanes, scale: Lanes) -> Run:
    return Run(translate(codes, [value + 128 for value in _published("IQ4_NL").kvalues]), scale, zero=128)


def _iq4_levels() -> Table:
    return Table(_published("IQ4_NL").kvalues)


_IQ4_REACHES = Reach(-98, -150, 14), Reach(86, 134, 13)  # the table is lopsided, so each end is worth a try


@block_format(weights=32, size=18, longest_run=32, code_books=True)
def iq4_nl(b: Block) -> Run:
    """0: f16 scale | 2: 4-bit indices"""
    return _iq4(b.codes(2, bits=4, stride=16), b.half(0))


@iq4_nl.encodes(lambda s: one_scale(s, _iq4_levels(), *_IQ4_REACHES))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.codes(2, bits=4, stride=16)


@block_format(weights=256, size=136, longest_run=32, code_books=True)
def iq4_xs(b: Block) -> Run:
    """0: f16 unit | 2: 8 scales' top 2 bits | 4: their low 4 | 8: 4-bit indices"""
    scale = b.field(4, b.at // 32, bits=4) | b.field(2, b.at // 32, bits=2) << 4
    return _iq4(b.codes(8, bits=4, stride=16), b.half(0) * (scale.to(f32) - 32))


@iq4_xs.encodes(lambda s: counted_scales(s, _iq4_levels(), centred(6), *_IQ4_REACHES))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.field(2, b.at // 32, c.scale >> 4, bits=2)
    b.field(4, b.at // 32, c.scale, bits=4)
    b.codes(8, bits=4, stride=16)


# Twice an E2M1 value is a whole number. As in llama.cpp, there is no -0.
_DOUBLED_E2M1 = Table([sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)])


def _e2m1(codes: Lanes, half_scale: Lanes) -> Run:
    return Run(translate(codes, [value + 12 for value in _DOUBLED_E2M1.values]), half_scale, zero=12)


@block_format(weights=32, size=17, longest_run=32)
def mxfp4(b: Block) -> Run:
    """0: the scale's exponent, plus 127 | 1: E2M1 codes"""
    exponent = b.read(0, 1)
    return _e2m1(b.codes(1, bits=4, stride=16), where(exponent < 2, exponent + 1 << 21, exponent - 1 << 23).view(f32))


def _mxfp4_scale(s: SubBlocks) -> Choice:
    usual = plain.binade_of_amax(s, _DOUBLED_E2M1)
    return plain.unless_weighted(s, usual, lambda s: power_of_two_scale(s, _DOUBLED_E2M1, usual))


@mxfp4.encodes(_mxfp4_scale)
def _(b: BlockWriter, c: Choice) -> None:
    """The nearest that it has to a NaN is the largest scale with the largest codes, which overflows."""
    b.write(0, where(is_nan(c.unit), 255, where(c.unit == 0, 0, (c.unit.bits >> 23) + 1)), 1)
    b.codes(1, bits=4, stride=16)
    b.write(1, where(is_nan(c.unit), constant([0x77777777] * 4, u32), 0))


@block_format(weights=64, size=36, longest_run=16)
def nvfp4(b: Block) -> Run:
    """0: four E4M3 scales, whose sign is ignored and of which 0x7F is 0 | 4: E2M1 codes"""
    scale = b.read(b.at // 16, 1)
    as_f16 = where(scale == 0x7F, 0, (scale & 0x7F) << 7).to(u16)  # 2^-8 of its value
    return _e2m1(b.codes(4, bits=4, stride=8), from_f16(as_f16) * 128)


@nvfp4.encodes(lambda s: e4m3_scales(s, _DOUBLED_E2M1))
def _(b: BlockWriter, c: Choice) -> None:
    b.write(b.at // 16, where(is_nan(c.unit), 0x7F, c.scale), 1)
    b.codes(4, bits=4, stride=8)
