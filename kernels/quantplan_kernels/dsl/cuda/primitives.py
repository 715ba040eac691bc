"""The GPU's instructions for the primitives."""

from collections.abc import Callable

import numpy as np

from quantplan_kernels.dsl import memory, primitives
from quantplan_kernels.dsl.cuda.ptx import instruction, predicated, ptx
from quantplan_kernels.dsl.lanes import (
    DType,
    Lanes,
    Value,
    constant,
    f32,
    interleave,
    join,
    multiply,
    u8,
    u32,
    unify,
)
from quantplan_kernels.dsl.primitives import branch, fma, loop, replace_nan, where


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


@primitives.floor.overload("cuda")
def _floor(x: Lanes) -> Lanes:
    return instruction(f"cvt.rmi.f{8 * x.dtype.itemsize}", x)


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


@primitives.larger_amax.overload("cuda")
def _larger_amax(a: Lanes, b: Lanes) -> Lanes | None:
    return primitives.maximum(a, b) if a.dtype == f32 else None


@primitives.minimum.overload("cuda")
def _minimum(a: Lanes, b: Value) -> Lanes | None:
    return instruction("min.NaN", *unify(a, b)) if a.dtype == f32 else None


@primitives.multiply_high.overload("cuda")
def _multiply_high(a: Lanes, b: Lanes) -> Lanes:
    return instruction("mul.hi", a, b)


@memory.gather_ahead.overload("cuda")
def _gather_ahead(addresses: Lanes, dtype: DType) -> Lanes:
    return ptx(_load_ahead(dtype), u32, addresses, volatile=True)


@memory.gather_ahead_if.overload("cuda")
def _gather_ahead_if(condition: Lanes, addresses: Lanes, dtype: DType, otherwise: Lanes) -> Lanes:
    """The load has a predicate, as a branch would cost a mainloop more than the loads do."""
    text = f"mov.u32 $0, $3; {predicated(_load_ahead(dtype), 2)}"
    return ptx(text, u32, addresses, condition.to(u32), otherwise, volatile=True)


def _load_ahead(dtype: DType) -> str:
    return f"ld.global.L2::256B.u{8 * dtype.itemsize} $0, [$1];"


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


def interleave_halves(words: Lanes) -> Lanes:
    """Of the eight 16-bit elements in four words, pair each of the first four with the fourth after it."""
    return interleave(*(permute(words[:2], words[2:], selector) for selector in (0x5410, 0x7632)))
