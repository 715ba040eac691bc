"""GGUF's formats whose codes are evenly spaced. A layout lists each part of a block after its byte offset."""

from operator import add

from quantplan_kernels.dsl.bytewise import EACH_BYTE
from quantplan_kernels.dsl.lanes import Lanes, constant, f32, i8, i32, u8, u16, u32, u64
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import at_most, fold, where
from quantplan_kernels.formats.minifloat import from_f16
from quantplan_kernels.formats.weights.blocks import Block, BlockWriter, block_format, half_bits
from quantplan_kernels.formats.weights.runs import Run
from quantplan_kernels.formats.weights.search import plain
from quantplan_kernels.formats.weights.search.levels import Even, centred
from quantplan_kernels.formats.weights.search.minimums import counted_lines, one_line
from quantplan_kernels.formats.weights.search.scales import Reach, counted_scales, mean_magnitude, one_scale
from quantplan_kernels.formats.weights.search.sub_blocks import Choice, Search


def _from_zero(bits: int) -> Even:
    return Even(0, (1 << bits) - 1, 0)


def _centred(bits: int, reach: Reach) -> Search:
    levels = centred(bits)
    return lambda s: plain.unless_weighted(s, plain.extreme_at_lowest(s, levels), lambda s: one_scale(s, levels, reach))


def _with_minimum(bits: int, reach: Reach) -> Search:
    levels = _from_zero(bits)
    return lambda s: plain.unless_weighted(s, plain.whole_range(s, levels), lambda s: one_line(s, levels, reach))


def _symmetric(levels: Even, reach: Reach) -> Search:
    return lambda s: plain.unless_weighted(s, plain.amax_at_highest(s, levels), lambda s: one_scale(s, levels, reach))


_BYTES, _BYTES_REACH = Even(-127, 127, 128), Reach(127, 112, 31)  # llama.cpp's products cannot negate -128
_TERNARY = _symmetric(Even(-1, 1, 1), Reach(1, 8, 15))


@block_format(weights=128, size=18, longest_run=32)
def q1_0(b: Block) -> Run:
    """0: f16 scale | 2: a bit for each weight, set if it is positive"""
    return Run(b.flags(2) << 1, b.half(0), zero=1)


@q1_0.encodes(mean_magnitude)
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.flags(2)


@block_format(weights=32, size=18, longest_run=32)
def q4_0(b: Block) -> Run:
    """0: f16 scale | 2: 4-bit codes"""
    return Run(b.codes(2, bits=4, stride=16), b.half(0), zero=8)


@q4_0.encodes(_centred(4, Reach(-6, -10, 17)))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.codes(2, bits=4, stride=16)


@block_format(weights=32, size=20, longest_run=32)
def q4_1(b: Block) -> Run:
    """0: f16 scale | 2: f16 minimum | 4: 4-bit codes"""
    return Run(b.codes(4, bits=4, stride=16), b.half(0), minimum=b.half(2))


@q4_1.encodes(_with_minimum(4, Reach(-0.8, 1.2, 6)))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.half(2, c.minimum)
    b.codes(4, bits=4, stride=16)


@block_format(weights=32, size=22, longest_run=32)
def q5_0(b: Block) -> Run:
    """0: f16 scale | 2: each code's top bit | 6: its low 4 bits"""
    return Run(b.codes(6, bits=4, stride=16) | b.flags(2) << 4, b.half(0), zero=16)


@q5_0.encodes(_centred(5, Reach(-12.5, -18, 23)))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.flags(2, above=4)
    b.codes(6, bits=4, stride=16)


@block_format(weights=32, size=24, longest_run=32)
def q5_1(b: Block) -> Run:
    """0: f16 scale | 2: f16 minimum | 4: each code's top bit | 8: its low 4 bits"""
    return Run(b.codes(8, bits=4, stride=16) | b.flags(4) << 4, b.half(0), minimum=b.half(2))


@q5_1.encodes(_with_minimum(5, Reach(-1.4, 1, 7)))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.half(2, c.minimum)
    b.flags(4, above=4)
    b.codes(8, bits=4, stride=16)


def _signed_bytes(b: Block, offset: int, scale: Lanes) -> Run:
    return Run(b.read(offset + b.at, b.count) ^ 128 * EACH_BYTE, scale, zero=128)


def _write_signed_bytes(b: BlockWriter, offset: int) -> Lanes:
    """Returns the codes, as i32."""
    codes = b.words(8) ^ 128 * EACH_BYTE
    b.write(offset + b.at, codes)
    return codes.view(i8).to(i32)


@block_format(weights=32, size=34, longest_run=32)
def q8_0(b: Block) -> Run:
    """0: f16 scale | 2: s8 codes"""
    return _signed_bytes(b, 2, b.half(0))


@q8_0.encodes(_symmetric(_BYTES, _BYTES_REACH))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    _write_signed_bytes(b, 2)


@block_format(weights=32, size=36, longest_run=32)
def q8_1(b: Block) -> Run:
    """0: f16 scale | 2: an f16 sum, for dot products | 4: s8 codes"""
    return _signed_bytes(b, 4, b.half(0))


@q8_1.encodes(_symmetric(_BYTES, _BYTES_REACH))
def _(b: BlockWriter, c: Choice) -> None:
    b.half(0, c.unit)
    b.half(2, fold(add, _write_signed_bytes(b, 4)).to(f32) * c.unit)


@block_format(weights=256, size=292, longest_run=32)
def q8_k(b: Block) -> Run:
    """0: f32 scale | 4: s8 codes | 260: 16 i16 sums, for dot products"""
    return _signed_bytes(b, 4, b.read(0, 4).view(f32))


@q8_k.encodes(lambda s: one_scale(s, _BYTES, _BYTES_REACH, stored=lambda scale: scale))
def _(b: BlockWriter, c: Choice) -> None:
    b.write(0, c.unit.bits)
    codes = _write_signed_bytes(b, 4).view(u32)
    b.write(260 + b.at // 8, fold(add, codes[:16]) & 0xFFFF | fold(add, codes[16:]) << 16)


def _two_levels(codes: Lanes, units: Lanes, scale: Lanes, depth: Lanes) -> Run:
    """A run whose scale, and whose minimum's depth below 0, are counted in the two f16 `units` of its block."""
    scale_unit, depth_unit = from_f16(units.view(u16))
    return Run(codes, scale_unit * scale.to(f32), minimum=-depth_unit * depth.to(f32))


@block_format(weights=256, size=84, longest_run=16)
def q2_k(b: Block) -> Run:
    """0: for each 16 weights, a 4-bit scale and a 4-bit depth | 16: 2-bit codes | 80: their f16 units"""
    both = b.read(b.at // 16, 1)
    return _two_levels(b.codes(16, bits=2, stride=32), b.read(80, 4), both & 15, both >> 4)


@q2_k.encodes(lambda s: counted_lines(s, _from_zero(2), _from_zero(4), Reach(-0.3, 0.9, 4)))
def _(b: BlockWriter, c: Choice) -> None:
    b.write(b.at // 16, c.scale | c.depth << 4, 1)
    b.codes(16, bits=2, stride=32)
    b.write(80, half_bits(c.unit) | half_bits(c.minimum) << 16)


@block_format(weights=256, size=110, longest_run=16)
def q3_k(b: Block) -> Run:
    """0: each code's top bit | 32: its low 2 bits | 96: 16 scales' low 4 bits | 104: their top 2 | 108: f16 unit"""
    scale = b.field(96, b.at // 16, bits=4, stride=8) | b.field(104, b.at // 16, bits=2, stride=4) << 4
    codes = b.codes(32, bits=2, stride=32) | b.codes(0, bits=1, stride=32) << 2
    return Run(codes, b.half(108) * (scale.to(f32) - 32), zero=4)


@q3_k.encodes(lambda s: counted_scales(s, centred(3), centred(6), Reach(-2.8, -5.2, 11)))
def _(b: BlockWriter, c: Choice) -> None:
    b.codes(0, bits=1, stride=32, above=2)
    b.codes(32, bits=2, stride=32)
    b.field(96, b.at // 16, c.scale, bits=4, stride=8)
    b.field(104, b.at // 16, c.scale >> 4, bits=2, stride=4)
    b.half(108, c.unit)


def _under_k_header(b: Block, codes: Lanes) -> Run:
    """0: two f16 units | 4: scales 0 to 3 | 8: depths 0 to 3 | 12: for 4 to 7, a nibble of scale and one of depth

    Scales and depths have 6 bits. The top two of numbers 4 to 7 lie above numbers 0 to 3, in their bytes.
    """
    units, scales, depths, nibbles = b.read(0, 16)
    half, byte = divmod(b.at // 32, 4)

    def six_bits(early: Lanes, late: Lanes) -> Lanes:
        four = where(half.value == 0, early, late & 0x0F * EACH_BYTE | early >> 2 & 0x30 * EACH_BYTE)
        return four >> (byte * 8).value & 63

    return _two_levels(codes, units, six_bits(scales, nibbles), six_bits(depths, nibbles >> 4))


def _write_k_header(b: BlockWriter, c: Choice) -> None:
    half, byte = divmod(b.at // 32, 4)
    b.write(0, half_bits(c.unit) | half_bits(c.minimum) << 16)
    for offset, value in (4, c.scale), (8, c.depth):
        b.write(offset + byte, where(half.value == 0, value, value >> 4 << 6), 1)
    b.write(12 + byte, where(half.value == 0, 0, c.scale & 15 | c.depth << 4), 1)


@block_format(weights=256, size=144, longest_run=32)
def q4_k(b: Block) -> Run:
    """0: header | 16: 4-bit codes"""
    return _under_k_header(b, b.codes(16, bits=4, stride=32))


@q4_k.encodes(lambda s: counted_lines(s, _from_zero(4), _from_zero(6), Reach(-0.6, 1, 5)))
def _(b: BlockWriter, c: Choice) -> None:
    _write_k_header(b, c)
    b.codes(16, bits=4, stride=32)


@block_format(weights=256, size=176, longest_run=32)
def q5_k(b: Block) -> Run:
    """0: header | 16: each code's top bit | 48: its low 4 bits"""
    return _under_k_header(b, b.codes(48, bits=4, stride=32) | b.codes(16, bits=1, stride=32) << 4)


@q5_k.encodes(lambda s: counted_lines(s, _from_zero(5), _from_zero(6), Reach(-1.2, 0.8, 6)))
def _(b: BlockWriter, c: Choice) -> None:
    _write_k_header(b, c)
    b.codes(16, bits=1, stride=32, above=4)
    b.codes(48, bits=4, stride=32)


@block_format(weights=256, size=210, longest_run=16)
def q6_k(b: Block) -> Run:
    """0: each code's low 4 bits | 128: its top 2 | 192: 16 s8 scales | 208: their f16 unit"""
    codes = b.codes(0, bits=4, stride=64) | b.codes(128, bits=2, stride=32) << 4
    return Run(codes, b.half(208) * b.read(192 + b.at // 16, 1).to(i8).to(f32), zero=32)


@q6_k.encodes(lambda s: counted_scales(s, centred(6), centred(8), Reach(-24.5, -33, 22)))
def _(b: BlockWriter, c: Choice) -> None:
    b.codes(0, bits=4, stride=64)
    b.codes(128, bits=2, stride=32, above=4)
    b.write(192 + b.at // 16, c.scale ^ 128, 1)
    b.half(208, c.unit)


@block_format(weights=256, size=54, longest_run=32)
def tq1_0(b: Block) -> Run:
    """0: 160 codes in 32 bytes | 32: 80 in 16 | 48: 16 in 4 | 52: f16 scale

    A byte is a fraction of 256 whose digits in base 3 are codes. Each digit is a plane.
    """

    def digits(four: Offset) -> Lanes:
        n = four.value
        word = where(n < 40, n & 7, where(n < 60, 8 + (n & 3), 12))
        digit = where(n < 40, n >> 3, where(n < 60, (n >> 2) - 10, n - 60))
        power = (constant(int.from_bytes(bytes([1, 3, 9, 27, 81]), "little"), u64) >> (digit * 8).to(u64)).to(u32) & 255
        packed = b.read(Offset(word, 4), 4)
        even, odd = (((part & 0x00FF00FF) * power & 0x00FF00FF) * 3 for part in (packed, packed >> 8))
        return even >> 8 & 0x00030003 | odd & 0x03000300

    return Run(b.each(4, digits), b.half(52), zero=1)


@tq1_0.encodes(_TERNARY)
def _(b: BlockWriter, c: Choice) -> None:
    """Each of the 8 sub-blocks writes two of the 13 words, whoever's codes they hold."""
    for word in (b.at // 32).value, at_most((b.at // 32).value + 8, 12):
        first = where(word < 8, word, where(word < 12, word + 32, 60))
        stride = where(word < 8, 8, where(word < 12, constant(4, u32), 1))
        numbers = constant(0, u32)
        for place in (first + digit * stride for digit in range(5)):
            numbers = numbers * 3 + where(place < 64, b.word(at_most(place, 63)), 0)
        fractions = (numbers.view(u8).to(u32) * 256 + 242) * 34522 >> 23  # over 243
        b.write(Offset(word, 4), fractions.to(u8).view(u32))
    b.half(52, c.unit)


@block_format(weights=256, size=66, longest_run=32)
def tq2_0(b: Block) -> Run:
    """0: 2-bit codes | 64: f16 scale"""
    return Run(b.codes(0, bits=2, stride=32), b.half(64), zero=1)


@tq2_0.encodes(_TERNARY)
def _(b: BlockWriter, c: Choice) -> None:
    b.codes(0, bits=2, stride=32)
    b.half(64, c.unit)
