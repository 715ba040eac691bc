"""NF4 as bitsandbytes stores it: two indices into one code book a byte, the first in the high nibble."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.bytewise import look_up, multiply_add, translate
from quantplan_kernels.dsl.cpu.machine import cpu_has
from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.cuda.ptx import instruction, ptx
from quantplan_kernels.dsl.lanes import (
    Arguments,
    Lanes,
    builder,
    constant,
    f32,
    i32,
    interleave,
    join,
    u8,
    u16,
    u32,
    unify,
)
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import at_most, call, fma, low_bytes, where
from quantplan_kernels.dsl.target import Primitive, target
from quantplan_kernels.formats.half2 import Half2
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK, ZERO, Plane, Span, WeightFormat
from quantplan_kernels.formats.weights.runs import Bytes

# Quantiles of the normal distribution, scaled to ±1 (Dettmers et al., "QLoRA", 2023).
CODE_BOOK = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    f32,
)
_MIDPOINTS = np.append((CODE_BOOK[:-1] + CODE_BOOK[1:]) / 2, np.float32(2))
_CUBIC = -3.87, 0.4, 11.3, 6.66
PADDING = 7  # the index of 0, which fills up the last byte of an odd count


@dataclass(frozen=True)
class Nf4(WeightFormat):
    """The codes at `weight`, with an `absmax` for each `1 << block_shift`. Weights are counted from number `first`."""

    block_size: int

    name = "NF4"
    family = "nf4"
    table_entries = 256  # two levels for each byte of codes

    @property
    def planes(self) -> tuple[Plane, ...]:
        return Plane("weight", "u8", 2, flat=True), Plane("absmax", "f32", self.block_size, flat=True)

    def alignment(self, weights: int) -> int:
        return min(weights // 2, memory.WIDEST)

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        of_first: Lanes = p.first & min(lanes, SHORTEST_BLOCK) - 1
        return memory.misalignment(p.weight, lanes // 2) | of_first

    def fetch(self, p: Arguments, index: Lanes, lanes: int, further: Lanes = ZERO) -> Iterator[Lanes]:
        index, length = p.first + index + further, min(lanes, SHORTEST_BLOCK)
        source, parts = Bytes(p.weight + (index >> 1), max(1, length // 2)), range(0, lanes, length)
        codes = [source.read(Offset.of(part // 2), source.alignment) for part in parts]
        if lanes == 1:
            codes[0] <<= (index.to(u32) & 1) * 4
        scales = [memory.load(self.scale_address(p, index + part), f32) for part in parts]
        return (levels(words, length) * scale for words, scale in zip(codes, scales, strict=True))

    def pairs(self, half2: Half2, span: Span) -> Iterator[Lanes]:
        words, each = span.codes.read(span.first // 2, span.length // 2), span.length // 8 // len(span.scales)
        parts = ((words[part * each : (part + 1) * each], absmax) for part, absmax in enumerate(span.scales))
        if half2.round_once:
            return (eight for part in parts for eight in _from_registers(half2, *part))
        return (eight for part in parts for eight in _from_table(half2, *part, span.table))

    def staged_scales(self, span: int, k: int) -> int:
        return span // SHORTEST_BLOCK if (self.block_size | k) % span else 1

    def scale_address(self, p: Arguments, index: Lanes) -> Lanes:
        address: Lanes = p.absmax + (index >> (p.block_shift & 15)) * 4
        return address

    def table_entry(self, half2: Half2, index: Lanes) -> Lanes:
        return half2.pairs(levels(index, 2))

    @staticmethod
    def encode(shares: Lanes) -> Lanes:
        """The bytes for weights that have been divided by their `absmax`."""
        index = nearest(shares)
        return low_bytes(index[0::2] * 16 + index[1::2])


NF4 = Nf4(64)


def _from_table(half2: Half2, words: Lanes, absmax: Lanes, table: Lanes) -> Iterator[Lanes]:
    """`dp4a` picks a byte and indexes the table by it."""
    for word in words:
        picks = [constant(128 << 8 * byte, u32) for byte in range(4)]
        places = [ptx("dp4a.u32.u32 $0, $1, $2, $3;", i32, word, pick, table) for pick in picks]
        yield half2.fma(join([shared.load(place, u32) for place in places]), half2.twice(absmax))


def _from_registers(half2: Half2, words: Lanes, absmax: Lanes) -> Iterator[Lanes]:
    """The block's 16 weights are rounded first. Then `prmt` looks up their low bytes and their high ones."""
    rounded = half2.pairs(constant(CODE_BOOK.tolist(), f32) * absmax)
    planes = [permute(rounded[0::2], rounded[1::2], selector) for selector in (0x6420, 0x7531)]
    for word in words:
        within, upper = (join([x, x >> 16]) for x in (word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210))
        low, high = (permute(permute(a, b, within), permute(c, d, within), upper) for a, b, c, d in planes)
        yield interleave(permute(low, high, 0x4051), permute(low, high, 0x6273))


@Primitive
def levels(words: Lanes, count: int) -> Lanes:
    """The code book's entries for the first `count` codes in some u32 words."""
    shifts = constant([4 * (lane % 8 ^ 1) for lane in range(count)], u32)
    return _entries(CODE_BOOK, words[[lane // 8 for lane in range(count)]] >> shifts & 15)


@levels.overload("cpu")
def _levels_by_bytes(words: Lanes, count: int) -> Lanes | None:
    """Each byte of the floats has its own table of 16, and the four are woven together.

    AVX2 weaves each half of a register apart, so the codes are first dealt to the halves in fours.
    """
    if count != 32 or not cpu_has("avx2") or cpu_has("avx512f"):
        return None
    dealt = words.view(u16)[[0, 2, 4, 6, 1, 3, 5, 7]].view(u8).to(u16)
    codes = ((dealt >> 4 | dealt << 8) & 0x0F0F).view(u32)
    a, b, c, d = (translate(codes, plane.tolist()).view(u8) for plane in CODE_BOOK.view(u8).reshape(16, 4).T)

    halves = zip(_weave(a, b), _weave(c, d), strict=True)
    return join([eight.view(f32) for low, high in halves for eight in _weave(low.view(u16), high.view(u16))])


def _weave(x: Lanes, y: Lanes) -> list[Lanes]:
    """AVX2's two unpacking instructions. Given as shuffles, LLVM merges them into slower ones."""
    signature, size = ir.FunctionType(x.ir.type, [x.ir.type] * 2), {u8: "bw", u16: "wd"}[x.dtype]
    texts = (f"vpunpck{part}{size} $2, $1, $0" for part in "lh")
    return [Lanes(builder().asm(signature, text, "=x,x,x", [x.ir, y.ir], False), x.dtype) for text in texts]


def nearest(x: Lanes) -> Lanes:
    """The u32 index of the level nearest to an f32 within ±1: how many midpoints lie below it. NaN gives 15.

    A cubic finds the level just below, give or take less than half a step, which leaves one midpoint to compare with.
    """
    if target().backend == "cpu":  # the GPU's NaN is all ones but for the sign, which comes to 15 as it is
        x = at_most(x, 1)
    below = _level_below(x)
    return below + ((_entries(_MIDPOINTS, below) - x).bits >> 31)


def _quadratic(x: Lanes, factor: float) -> Lanes:
    """The cubic's first three terms, over `x` and times `factor`."""
    a, b, c = (factor * coefficient for coefficient in _CUBIC[:3])
    return multiply_add(multiply_add(x, a, b), x, c)


@Primitive
def _level_below(x: Lanes) -> Lanes:
    return (multiply_add(_quadratic(x, 1), x, _CUBIC[3]) + 1.5 * 2**23).bits & 15


@_level_below.overload("cuda")
def _level_below_with_no_mask(x: Lanes) -> Lanes:
    """Saturating takes NaN to 0, so this counts down from 15. A subnormal's bits are its multiple of 2^-149."""
    share_above = instruction("fma.rn.sat", *unify(_quadratic(x, -1 / 15), x, 1 - _CUBIC[3] / 15))
    return fma(share_above, -15 * 2.0**-149, 15 * 2.0**-149).bits


@Primitive
def _entries(table: np.ndarray[Any, Any], index: Lanes) -> Lanes:
    """Of 16 floats."""
    return join([look_up(table, one) for one in index])


@_entries.overload("cpu")
def _entries_by_permuting(table: np.ndarray[Any, Any], index: Lanes) -> Lanes | None:
    if len(index) % 16 == 0 and cpu_has("avx512f"):
        whole, parts = constant(table.tolist(), f32).ir, (index[at : at + 16].ir for at in range(0, len(index), 16))
        return join([Lanes(call("llvm.x86.avx512.permvar.sf.512", whole.type, whole, part), f32) for part in parts])
    if len(index) % 8 or not cpu_has("avx2"):
        return None
    halves = [constant(half.tolist(), f32).ir for half in table.reshape(2, 8)]

    def eight(index: Lanes) -> Lanes:
        low, high = (Lanes(call("llvm.x86.avx2.permps", half.type, half, index.ir), f32) for half in halves)
        return where(index << 28 >= 2**31, high, low)

    return join([eight(index[start : start + 8]) for start in range(0, len(index), 8)])
