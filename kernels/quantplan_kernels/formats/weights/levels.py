"""Decoding 4-bit codes that each stand for one of 16 levels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from quantplan_kernels.dsl.bytewise import look_up, translate
from quantplan_kernels.dsl.cpu.machine import cpu_has
from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Lanes, builder, constant, f32, i32, interleave, join, u8, u16, u32
from quantplan_kernels.dsl.primitives import call, where
from quantplan_kernels.dsl.target import Primitive
from quantplan_kernels.formats.half2 import Half2, Unscaled
from quantplan_kernels.formats.weights.runs import runs_of

TABLE_ENTRIES = 256  # two levels for each byte of codes


@dataclass(frozen=True, eq=False)
class Levels:
    table: np.ndarray[Any, Any]  # of f32
    high_first: bool  # of the two codes in a byte
    reach: int = 1  # a power of two that no level's magnitude is above

    def values(self, words: Lanes, count: int) -> Lanes:
        """The levels of the first `count` codes in some u32 words."""
        return _values(self, words, count)

    def times(self, scale: Lanes) -> Lanes:
        return constant(self.table.tolist(), f32) * scale

    def table_entry(self, half2: Half2, index: Lanes) -> Lanes:
        pair = self.values(index, 2)
        return half2.pairs(pair * (1 / shrink) if (shrink := self._shrink(half2)) > 1 else pair)

    def pairs(self, half2: Half2, words: Lanes, scales: Sequence[Lanes], table: Lanes) -> Iterator[Lanes]:
        """Eight weights at a time. The scales share the words equally."""
        if half2.round_once:
            return (pairs for run in runs_of(words, scales) for pairs in self._from_registers(half2, *run))
        return (pairs for run in self.unscaled(half2, words, scales, table) for pairs in run.pairs(half2))

    def unscaled(self, half2: Half2, words: Lanes, scales: Sequence[Lanes], table: Lanes) -> Iterator[Unscaled]:
        shrink = self._shrink(half2)
        for codes, scale in runs_of(words, scales):
            yield Unscaled((_from_table(word, table) for word in codes), scale * shrink if shrink > 1 else scale)

    def _shrink(self, half2: Half2) -> int:
        """A scale that is smaller than its weights would leave f16's range first. So the levels shrink instead."""
        return self.reach if half2.element == "f16" else 1

    def _from_registers(self, half2: Half2, words: Lanes, scale: Lanes) -> Iterator[Lanes]:
        """The block's 16 weights are rounded first. Then `prmt` looks up their low bytes and their high ones."""
        rounded = half2.pairs(self.times(scale))
        planes = [permute(rounded[0::2], rounded[1::2], selector) for selector in (0x6420, 0x7531)]
        selectors = (0x4051, 0x6273) if self.high_first else (0x5140, 0x7362)
        for word in words:
            low, high = (_look_up(plane, word) for plane in planes)
            yield interleave(*(permute(low, high, selector) for selector in selectors))


def _from_table(word: Lanes, table: Lanes) -> Lanes:
    """`dp4a` picks a byte and indexes the table by it."""
    picks = [constant(128 << 8 * byte, u32) for byte in range(4)]
    places = [ptx("dp4a.u32.u32 $0, $1, $2, $3;", i32, word, pick, table) for pick in picks]
    return join([shared.load(place, u32) for place in places])


def look_up_bytes(table: Lanes, words: Lanes, high_first: bool = False) -> Iterator[Lanes]:
    """Yield the byte that a table of four words has for each 4-bit code, sixteen at a time."""
    for first in range(0, len(words), 2):
        found = join([_look_up(table, word) for word in words[first : first + 2]])
        yield permute(found, found, 0x2301) if high_first else found


def _look_up(table: Lanes, word: Lanes) -> Lanes:
    """`prmt` looks up a code's low three bits in both halves of the table, and then chooses by its top bit."""
    a, b, c, d = table
    within, upper = (join([x, _upper_half(x)]) for x in (word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210))
    return permute(permute(a, b, within), permute(c, d, within), upper)


def _upper_half(word: Lanes) -> Lanes:
    """A shift would go through the same pipe as `prmt`, which is the busiest."""
    return ptx("dp2a.lo.u32.u32 $0, $1, 256, 0;", u32, word)


def nibbles(words: Lanes, count: int, high_first: bool = False) -> Lanes:
    """The first `count` codes in some u32 words, each in the lowest bits of a lane. Other codes are left above it."""
    shifts = constant([4 * (lane % 8 ^ high_first) for lane in range(count)], u32)
    return words[[lane // 8 for lane in range(count)]] >> shifts


@Primitive
def _values(levels: Levels, words: Lanes, count: int) -> Lanes:
    return entries(levels.table, nibbles(words, count, levels.high_first) & 15)


@_values.overload("cpu")
def _values_by_bytes(levels: Levels, words: Lanes, count: int) -> Lanes | None:
    """Each byte of the floats has its own table of 16, and the four are woven together.

    AVX2 weaves each half of a register apart, so the codes are first dealt to the halves in fours.
    """
    if count != 32 or not cpu_has("avx2") or cpu_has("avx512f"):
        return None
    dealt = words.view(u16)[[0, 2, 4, 6, 1, 3, 5, 7]].view(u8).to(u16)
    codes = ((dealt >> 4 | dealt << 8 if levels.high_first else dealt | dealt << 4) & 0x0F0F).view(u32)
    a, b, c, d = (translate(codes, plane.tolist()).view(u8) for plane in levels.table.view(u8).reshape(16, 4).T)

    halves = zip(_weave(a, b), _weave(c, d), strict=True)
    return join([eight.view(f32) for low, high in halves for eight in _weave(low.view(u16), high.view(u16))])


def _weave(x: Lanes, y: Lanes) -> list[Lanes]:
    """AVX2's two unpacking instructions. Given as shuffles, LLVM merges them into slower ones."""
    signature, size = ir.FunctionType(x.ir.type, [x.ir.type] * 2), {u8: "bw", u16: "wd"}[x.dtype]
    texts = (f"vpunpck{part}{size} $2, $1, $0" for part in "lh")
    return [Lanes(builder().asm(signature, text, "=x,x,x", [x.ir, y.ir], False), x.dtype) for text in texts]


@Primitive
def entries(table: np.ndarray[Any, Any], index: Lanes) -> Lanes:
    """Of 16 floats."""
    return join([look_up(table, one) for one in index])


@entries.overload("cpu")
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
