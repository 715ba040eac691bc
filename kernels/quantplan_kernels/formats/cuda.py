"""The GPU's instructions for the narrow formats."""

from quantplan_kernels.dsl import primitives
from quantplan_kernels.dsl.bytewise import EACH_BYTE
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.cuda.ptx import instruction, ptx, shift_in
from quantplan_kernels.dsl.lanes import Lanes, constant, f32, i32, interleave, join, u8, u16, u32
from quantplan_kernels.dsl.primitives import fma
from quantplan_kernels.dsl.target import target
from quantplan_kernels.formats import minifloat, numbers
from quantplan_kernels.formats.half2 import Half2
from quantplan_kernels.formats.minifloat import Minifloat
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat


def _pack_pairs(x: Lanes, name: str) -> Lanes:
    if len(x) == 1:
        return ptx(f"cvt.rn.{name}.f32 $0, $1;", u16, x)
    return ptx(f"cvt.rn.{name}x2.f32 $0, $2, $1;", u32, x[0::2], x[1::2]).view(u16)


@minifloat.to_f16.overload("cuda")
def _to_f16(x: Lanes) -> Lanes:
    return _pack_pairs(x, "f16")


@minifloat.to_bf16.overload("cuda")
def _to_bf16(x: Lanes) -> Lanes:
    return _pack_pairs(x, "bf16")


@minifloat.from_f16.overload("cuda")
def _from_f16(raw: Lanes) -> Lanes:
    if len(raw) == 1:
        return ptx("cvt.f32.f16 $0, $1;", f32, raw)
    text = "{{.reg .b16 low, high; mov.b32 {{low, high}}, $1; cvt.f32.f16 $0, {};}}"
    return interleave(*(ptx(text.format(half), f32, raw.view(u32)) for half in ("low", "high")))


@minifloat.from_bf16.overload("cuda")
def _from_bf16(raw: Lanes) -> Lanes | None:
    if len(raw) == 1:
        return None
    words = raw.view(u32)
    return interleave(words << 16, words & 0xFFFF0000).view(f32)


def _fp8_name(small: Minifloat) -> str:
    return f"e{small.exponent_bits}m{small.mantissa_bits}x2"


@minifloat.to_fp8.overload("cuda")
def _to_fp8(x: Lanes, small: Minifloat) -> Lanes | None:
    if target().sm < 89 or x.dtype != f32:
        return None
    if len(x) % 4:
        return minifloat.to_fp8(x[[lane % len(x) for lane in range(4)]], small)[: len(x)]
    convert = f"cvt.rn.satfinite.{_fp8_name(small)}.f32"
    text = f"{{.reg .b16 low, high; {convert} low, $2, $1; {convert} high, $4, $3; mov.b32 $0, {{low, high}};}}"
    return ptx(text, u32, *(x[lane::4] for lane in range(4))).view(u8)


@minifloat.from_fp8.overload("cuda")
def _from_fp8(raw: Lanes, small: Minifloat) -> Lanes | None:
    if target().sm < 89:
        return None
    pairs = raw.to(u16) if len(raw) == 1 else raw.view(u16)
    halves = ptx(f"cvt.rn.f16x2.{_fp8_name(small)} $0, $1;", u32, pairs).view(u16)
    return minifloat.from_f16(halves)[: len(raw)]


@numbers.encode_clamped.overload("cuda")
def _encode_clamped(whole: Lanes, low: Lanes, high: Lanes, codes: NumberFormat) -> Lanes | None:
    """Two at a time in f16, which holds every code. They are added up into the low byte of each half of a word."""
    if whole.dtype != f32 or len(whole) % (4 * codes.per_byte):
        return None
    half2, excess = Half2("f16"), 0x88 * (codes is FORMATS["s4"])  # a negative nibble would borrow from the next
    total = half2.twice(1.5 * half2.whole + excess)
    for nibble in range(codes.per_byte):
        pairs = half2.clamp(half2.pairs(whole[nibble :: codes.per_byte]), half2.twice(low[0]), half2.twice(high[0]))
        total = half2.fma(pairs, half2.twice(16**nibble), total)
    return (permute(total[0::2], total[1::2], 0x6420) ^ excess * EACH_BYTE).view(u8)


@numbers.to_s8.overload("cuda")
def _to_s8(x: Lanes) -> Lanes | None:
    """ptxas makes one instruction of each two conversions and their packing."""
    if len(x) % 4:
        return None
    rounded = " ".join(f"cvt.rni.s32.f32 i{lane}, ${lane + 1};" for lane in range(4))
    packed = "cvt.pack.sat.s8.s32.b32 i2, i3, i2, 0; cvt.pack.sat.s8.s32.b32 $0, i1, i0, i2;"
    return ptx(f"{{.reg .s32 i<4>; {rounded} {packed}}}", u32, *(x[lane::4] for lane in range(4))).view(u8)


@numbers.to_fp4.overload("cuda")
def _to_fp4(x: Lanes) -> Lanes | None:
    """The code rises in three straight ramps. The sum starts at 2^23, so the one that is under way is rounded."""
    if len(x) % 8:
        return None
    size, total = primitives.absolute(x), constant(2**23, f32)
    for start, rise in enumerate((4, 2, 1)):
        ramp = instruction("fma.rn.sat", size, constant(0.5, f32), constant(-start, f32))  # NaN gives 0
        total = fma(ramp, rise, total)
    codes = total.bits
    words, excess = constant(0, u32), 0
    for nibble in reversed(range(8)):  # shift in the sign, which is clear in the GPU's own NaN, and then the code
        words = shift_in(words, x[nibble::8].bits, 1)
        words, excess = ptx("mad.lo.u32 $0, $1, 8, $2;", u32, words, codes[nibble::8]), 16 * excess + 0x4B000000
    return (words - excess % 2**32).view(u8)


@numbers.from_fp4.overload("cuda")
def _from_fp4(raw: Lanes) -> Lanes | None:
    """Put at the bottom of f32's exponent, the codes keep their proportions, the subnormal one included."""
    if len(raw) % 4:
        return None
    signs_on_top = join([word << constant(range(28, -1, -4), i32) for word in raw.view(i32)])
    return ((signs_on_top >> 6).bits & 0x81C00000).view(f32) * 2.0**126
