"""The GPU's instructions for the primitives and the narrow conversions."""

from collections.abc import Callable

import numpy as np

from quantplan_kernels import formats, minifloat, primitives
from quantplan_kernels.cuda.ptx import instruction, ptx
from quantplan_kernels.lanes import (
    DType,
    Lanes,
    Value,
    constant,
    f32,
    i32,
    interleave,
    join,
    multiply,
    u8,
    u16,
    u32,
    unify,
)
from quantplan_kernels.minifloat import Minifloat
from quantplan_kernels.primitives import branch, fma, loop, replace_nan, where
from quantplan_kernels.target import target


@multiply.overload("cuda")
def _multiply(a: Lanes, b: Value) -> Lanes | None:
    return instruction("mul.rn", *unify(a, b)) if a.dtype.kind == "f" else None


@primitives.absolute.overload("cuda")
def _absolute(x: Lanes) -> Lanes:
    return instruction("abs", x) if x.dtype == f32 else (x.bits << 1 >> 1).view(x.dtype)  # `abs.f64` keeps a NaN's sign


@primitives.negate.overload("cuda")
def _negate(x: Lanes) -> Lanes | None:
    return -x if x.dtype == f32 else None


@primitives.rint.overload("cuda")
def _rint(x: Lanes) -> Lanes:
    return instruction(f"cvt.rni.f{8 * x.dtype.itemsize}", x)


@primitives.fma.overload("cuda")
def _fma(a: Value, b: Value, c: Value) -> Lanes:
    return instruction("fma.rn", *unify(a, b, c))


@primitives.at_least.overload("cuda")
def _at_least(x: Lanes, bound: Value) -> Lanes | None:
    return instruction("max", *unify(x, bound)) if x.dtype.kind == "f" else None


@primitives.at_most.overload("cuda")
def _at_most(x: Lanes, bound: Value) -> Lanes | None:
    return instruction("min", *unify(x, bound)) if x.dtype.kind == "f" else None


@primitives.maximum.overload("cuda")
def _maximum(a: Lanes, b: Value) -> Lanes | None:
    return instruction("max.NaN", *unify(a, b)) if a.dtype == f32 else None


@primitives.higher_peak.overload("cuda")
def _higher_peak(a: Lanes, b: Lanes) -> Lanes | None:
    return primitives.maximum(a, b) if a.dtype == f32 else None


@primitives.minimum.overload("cuda")
def _minimum(a: Lanes, b: Value) -> Lanes | None:
    return instruction("min.NaN", *unify(a, b)) if a.dtype == f32 else None


@primitives.multiply_high.overload("cuda")
def _multiply_high(a: Lanes, b: Lanes) -> Lanes:
    return instruction("mul.hi", a, b)


def permute(a: Lanes, b: Lanes, selector: Lanes | int) -> Lanes:
    """Four of the eight bytes of two words, one for each nibble of `selector`. Adding 8 gives the byte's sign."""
    return ptx(
        "prmt.b32 $0, $1, $2, $3;", u32, a, b, selector if isinstance(selector, Lanes) else constant(selector, u32)
    )


@primitives.low_bytes.overload("cuda")
def _low_bytes(x: Lanes) -> Lanes | None:
    if len(x) % 4:
        return None
    words = x.to(u32)
    pairs = permute(words[0::2], words[1::2], 0x40)
    return permute(pairs[0::2], pairs[1::2], 0x5410).view(u8)


@primitives.extend.overload("cuda")
def _extend(x: Lanes, dtype: DType) -> Lanes | None:
    if x.dtype.itemsize > 1 or len(x) % 4:
        return None
    selectors = [byte | ((8 + byte) * 0x1110 if x.dtype.kind == "i" else 0x4440) for byte in range(4)]
    return join([permute(word, constant(0, u32), s) for word in x.view(u32) for s in selectors]).view(dtype)


def _reciprocal(x: Lanes) -> Lanes:
    """Correctly rounded for a positive f32 within 2^±60. NaN for 0 and infinity."""
    rough = instruction("rcp.approx.ftz", x)
    return fma(fma(-x, rough, 1), rough, rough)


def _refined_quotient(x: Lanes, scale: Lanes, inverse: Lanes) -> Lanes:
    """The steps of `div.rn`, with the reciprocal shared. NaN where the quotient is infinite."""
    guess = x * inverse
    return fma(-fma(guess, scale, -x), inverse, guess)  # in this order, -0 keeps its sign


@primitives.rarely.overload("cuda")
def _rarely(function: Callable[..., tuple[Lanes, ...]], *operands: Lanes) -> tuple[Lanes, ...]:
    """A loop that rotates the lanes. In line, ptxas would spend registers on it, or predicate and issue it."""

    def turn(_: Lanes, state: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        results = function(*(x[0] for x in state))
        return tuple(join([*list(x)[1:], result]) for x, result in zip(state, results, strict=True))

    return loop(constant(0, u32), max(map(len, operands)), 1, turn, operands)[1]


@primitives.quotient_inverse.overload("cuda")
def _quotient_inverse(scale: Lanes) -> Lanes | None:
    if scale.dtype != f32:
        return None
    return where((scale >= 2.0**-60) & (scale <= 2.0**60), _reciprocal(scale), np.nan)


@primitives.quotient.overload("cuda")
def _quotient(x: Lanes, scale: Lanes, inverse: Lanes, nan: float | None = None) -> Lanes | None:
    """`div.rn` costs a sixth of a kernel's time, and its subroutine for odd operands a third of its registers."""
    if x.dtype != f32:
        return None

    def with_care(x: Lanes, scale: Lanes) -> tuple[Lanes, Lanes]:
        size = primitives.absolute(scale)
        factor = where(size < 2.0**-60, 2.0**90, where(size > 2.0**60, 2.0**-68, constant(1, f32)))
        factor = (factor.bits | scale.bits & 0x80000000).view(f32)
        top, bottom = x * factor, scale * factor
        refined = _refined_quotient(top, bottom, _reciprocal(bottom))
        return replace_nan(replace_nan(refined, top * instruction("rcp.approx.ftz", bottom)), nan), scale

    total = constant(0, f32)  # of the magnitudes of the quotients, so NaN or huge if any needs care
    for one, factor in zip(*unify(primitives.absolute(x), inverse), strict=True):
        total = fma(one, factor, total)
    return branch(
        total < 2.0**120,
        lambda: _refined_quotient(x, scale, inverse),
        lambda: primitives.rarely(with_care, x, scale)[0],
    )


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


@formats.to_fp4.overload("cuda")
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
        words = ptx("shf.l.wrap.b32 $0, $1, $2, 1;", u32, x[nibble::8].bits, words)
        words, excess = ptx("mad.lo.u32 $0, $1, 8, $2;", u32, words, codes[nibble::8]), 16 * excess + 0x4B000000
    return (words - excess % 2**32).view(u8)


@formats.from_fp4.overload("cuda")
def _from_fp4(raw: Lanes) -> Lanes | None:
    """Put at the bottom of f32's exponent, the codes keep their proportions, the subnormal one included."""
    if len(raw) % 4:
        return None
    signs_on_top = join([word << constant(range(28, -1, -4), i32) for word in raw.view(i32)])
    return ((signs_on_top >> 6).bits & 0x81C00000).view(f32) * 2.0**126
