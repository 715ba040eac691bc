"""GGUF's formats whose codes are evenly spaced. A layout lists each part of a block after its byte offset."""

from quantplan_kernels.dsl.bytewise import EACH_BYTE
from quantplan_kernels.dsl.lanes import Lanes, constant, f32, i8, u16, u32, u64
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import where
from quantplan_kernels.formats.minifloat import from_f16
from quantplan_kernels.formats.weights.blocks import Block, block_format
from quantplan_kernels.formats.weights.runs import Run


@block_format(weights=32, size=18, longest_run=32)
def q4_0(b: Block) -> Run:
    """0: f16 scale | 2: 4-bit codes"""
    return Run(b.codes(2, bits=4, stride=16), b.half(0), zero=8)


@block_format(weights=32, size=20, longest_run=32)
def q4_1(b: Block) -> Run:
    """0: f16 scale | 2: f16 minimum | 4: 4-bit codes"""
    return Run(b.codes(4, bits=4, stride=16), b.half(0), minimum=b.half(2))


@block_format(weights=32, size=22, longest_run=32)
def q5_0(b: Block) -> Run:
    """0: f16 scale | 2: each code's top bit | 6: its low 4 bits"""
    return Run(b.codes(6, bits=4, stride=16) | b.flags(2) << 4, b.half(0), zero=16)


@block_format(weights=32, size=24, longest_run=32)
def q5_1(b: Block) -> Run:
    """0: f16 scale | 2: f16 minimum | 4: each code's top bit | 8: its low 4 bits"""
    return Run(b.codes(8, bits=4, stride=16) | b.flags(4) << 4, b.half(0), minimum=b.half(2))


def _signed_bytes(b: Block, offset: int, scale: Lanes) -> Run:
    return Run(b.read(offset + b.at, b.count) ^ 128 * EACH_BYTE, scale, zero=128)


@block_format(weights=32, size=34, longest_run=32)
def q8_0(b: Block) -> Run:
    """0: f16 scale | 2: s8 codes"""
    return _signed_bytes(b, 2, b.half(0))


@block_format(weights=32, size=36, longest_run=32)
def q8_1(b: Block) -> Run:
    """0: f16 scale | 2: an f16 sum, for dot products | 4: s8 codes"""
    return _signed_bytes(b, 4, b.half(0))


@block_format(weights=256, size=292, longest_run=32)
def q8_k(b: Block) -> Run:
    """0: f32 scale | 4: s8 codes | 260: 16 i16 sums, for dot products"""
    return _signed_bytes(b, 4, b.read(0, 4).view(f32))


def _two_levels(codes: Lanes, units: Lanes, scale: Lanes, depth: Lanes) -> Run:
    """A run whose scale, and whose minimum's depth below 0, are counted in the two f16 `units` of its block."""
    scale_unit, depth_unit = from_f16(units.view(u16))
    return Run(codes, scale_unit * scale.to(f32), minimum=-depth_unit * depth.to(f32))


@block_format(weights=256, size=84, longest_run=16)
def q2_k(b: Block) -> Run:
    """0: for each 16 weights, a 4-bit scale and a 4-bit depth | 16: 2-bit codes | 80: their f16 units"""
    both = b.read(b.at // 16, 1)
    return _two_levels(b.codes(16, bits=2, stride=32), b.read(80, 4), both & 15, both >> 4)


@block_format(weights=256, size=110, longest_run=16)
def q3_k(b: Block) -> Run:
    """0: each code's top bit | 32: its low 2 bits | 96: 16 scales' low 4 bits | 104: their top 2 | 108: f16 unit"""
    scale = b.field(96, b.at // 16, bits=4, stride=8) | b.field(104, b.at // 16, bits=2, stride=4) << 4
    codes = b.codes(32, bits=2, stride=32) | b.codes(0, bits=1, stride=32) << 2
    return Run(codes, b.half(108) * (scale.to(f32) - 32), zero=4)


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


@block_format(weights=256, size=144, longest_run=32)
def q4_k(b: Block) -> Run:
    """0: header | 16: 4-bit codes"""
    return _under_k_header(b, b.codes(16, bits=4, stride=32))


@block_format(weights=256, size=176, longest_run=32)
def q5_k(b: Block) -> Run:
    """0: header | 16: each code's top bit | 48: its low 4 bits"""
    return _under_k_header(b, b.codes(48, bits=4, stride=32) | b.codes(16, bits=1, stride=32) << 4)


@block_format(weights=256, size=210, longest_run=16)
def q6_k(b: Block) -> Run:
    """0: each code's low 4 bits | 128: its top 2 | 192: 16 s8 scales | 208: their f16 unit"""
    codes = b.codes(0, bits=4, stride=64) | b.codes(128, bits=2, stride=32) << 4
    return Run(codes, b.half(208) * b.read(192 + b.at // 16, 1).to(i8).to(f32), zero=32)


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


@block_format(weights=256, size=66, longest_run=32)
def tq2_0(b: Block) -> Run:
    """0: 2-bit codes | 64: f16 scale"""
    return Run(b.codes(0, bits=2, stride=32), b.half(64), zero=1)
