"""`mma.sync` on 8-bit codes, which takes a K of 32 at a time, and loading such codes from any address."""

from functools import reduce
from operator import or_
from typing import NamedTuple

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import mma
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Lanes, constant, f32, i64, join, u8, u16, u32
from quantplan_kernels.dsl.primitives import at_most, fma, loop, where
from quantplan_kernels.dsl.target import target
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.code_dots import E4M3_AS_F16_SCALE, e4m3_as_f16
from quantplan_kernels.schedules.cuda.gemm.configs import VECTOR


def load_vector_by_bytes(row: Lanes, column: Lanes, k: Lanes) -> Lanes:
    """Load 16 bytes of a row at any address, with zeros past its end. Unrolled, this would set a kernel's registers."""

    def byte(at: Lanes) -> Lanes:
        return where(at < k, memory.load(row + at_most(at, k - 1).to(i64), u8).to(u32), 0)

    def shift_in(at: Lanes, words: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        return *words[1:], reduce(or_, (byte(at + i) << 8 * i for i in range(4)))

    zeros: tuple[Lanes, ...] = (constant(0, u32),) * 4
    return join(loop(column, column + VECTOR, 4, shift_in, zeros)[1])


class ByteMma(NamedTuple):
    """Which 32 columns of K meet in an instruction is of no account, so long as both operands agree."""

    job: Gemm
    as_f16: bool  # FP8 is multiplied as f16, which every card can, and which accumulates in full f32

    @property
    def element(self) -> str:
        return "s8" if self.job.quantized == "s8" else "f16" if self.as_f16 else "e4m3"

    @property
    def _is_scaled_down(self) -> bool:
        """Before sm_89 no instruction widens FP8, and `e4m3_as_f16` does it by moving bits."""
        return self.element == "f16" and target().sm < 89

    def zeros(self) -> Lanes:
        return constant([0] * 4, self.job.mma_accumulator)

    def operand(self, words: Lanes) -> list[Lanes]:
        """Turn a thread's share of a K of 32 into the operand of each instruction that this takes."""
        if self.element != "f16":
            return [words]
        if self._is_scaled_down:
            both = e4m3_as_f16(words)
            return [both[: len(words)], both[len(words) :]]
        return [ptx("cvt.rn.f16x2.e4m3x2 $0, $1;", u32, half.to(u16)) for half in (words, words >> 16)]

    def multiply(self, a: list[Lanes], b: list[Lanes], acc: Lanes) -> Lanes:
        for left, right in zip(a, b, strict=True):
            acc = mma.multiply(self.element, left, right, acc)
        return acc

    def promote(self, total: Lanes, acc: Lanes, scale: Lanes | None) -> Lanes:
        """Add one K tile's products to an f32 total outside the tensor cores, which truncate."""
        if not self._is_scaled_down:
            return total + acc if scale is None else fma(acc.to(f32), scale, total)
        return (
            fma(acc, E4M3_AS_F16_SCALE**-2, total) if scale is None else fma(acc * E4M3_AS_F16_SCALE**-2, scale, total)
        )
