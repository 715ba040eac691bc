"""Codes on their way into a warp's `mma.sync`: 16 bytes of a row from any address, and 32 terms to an instruction."""

from functools import reduce
from operator import or_
from typing import NamedTuple

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import mma
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Lanes, constant, f32, i64, join, u8, u16, u32
from quantplan_kernels.dsl.primitives import at_most, fma, loop, where
from quantplan_kernels.dsl.target import target
from quantplan_kernels.jobs.scaled_gemm import SHRUNK, ScaledGemm, e4m3_as_f16
from quantplan_kernels.schedules.cuda.gemm.mma_config import PIECE


def piece_by_bytes(row: Lanes, column: Lanes, k: Lanes) -> Lanes:
    """Four words of a row at any address, with zeros past its end. Unrolled, this would set a kernel's registers."""

    def byte(at: Lanes) -> Lanes:
        return where(at < k, memory.load(row + at_most(at, k - 1).to(i64), u8).to(u32), 0)

    def shift_in(at: Lanes, words: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        return *words[1:], reduce(or_, (byte(at + i) << 8 * i for i in range(4)))

    zeros: tuple[Lanes, ...] = (constant(0, u32),) * 4
    return join(loop(column, column + PIECE, 4, shift_in, zeros)[1])


class TensorCores(NamedTuple):
    """Which terms meet in an instruction is of no account, so long as both operands agree."""

    job: ScaledGemm
    widens: bool  # FP8 is multiplied as f16, which every card can, and which keeps the sums' bits

    @property
    def element(self) -> str:
        return "s8" if self.job.quantized == "s8" else "f16" if self.widens else "e4m3"

    @property
    def _shrinks(self) -> bool:
        return self.element == "f16" and target().sm < 89

    def zeros(self) -> Lanes:
        return constant([0] * 4, self.job.accumulator)

    def operand(self, words: Lanes) -> list[Lanes]:
        """A thread's share of 32 terms, as the operand of each instruction that they take."""
        if self.element != "f16":
            return [words]
        if self._shrinks:
            both = e4m3_as_f16(words)
            return [both[: len(words)], both[len(words) :]]
        return [ptx("cvt.rn.f16x2.e4m3x2 $0, $1;", u32, half.to(u16)) for half in (words, words >> 16)]

    def multiply(self, a: list[Lanes], b: list[Lanes], sums: Lanes) -> Lanes:
        for left, right in zip(a, b, strict=True):
            sums = mma.multiply(self.element, left, right, sums)
        return sums

    def promote(self, total: Lanes, sums: Lanes, scale: Lanes | None) -> Lanes:
        """The sums of 128 terms, added to an f32 total outside the tensor cores, which truncate."""
        if not self._shrinks:
            return total + sums if scale is None else fma(sums.to(f32), scale, total)
        return fma(sums, SHRUNK**-2, total) if scale is None else fma(sums * SHRUNK**-2, scale, total)
