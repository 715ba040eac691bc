"""Dot products of 8-bit activations with 8-bit weights, with no tensor cores. Packed weights are requantized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.byte_products import dot4
from quantplan_kernels.dsl.bytewise import EACH_BYTE, multiply_add
from quantplan_kernels.dsl.cpu.vectors import totals
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i8, i32, i64, join, u8, u16, u32
from quantplan_kernels.dsl.primitives import at_most, branch, extend, fma, loop
from quantplan_kernels.formats.minifloat import from_f16
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK
from quantplan_kernels.jobs.gemm import GROUP, Gemm
from quantplan_kernels.jobs.gemm.column_order import load_activations

E4M3_AS_F16_SCALE = 2.0**-8

_SIGNS = 0x80 * EACH_BYTE

Load = Callable[[Lanes, int], Lanes]  # gives so many codes of one row, from a column on


def e4m3_as_f16(words: Lanes) -> Lanes:
    """Return the even codes and then the odd ones as words of two f16, times `E4M3_AS_F16_SCALE`.

    A carry sets the top exponent bit of a NaN.
    """
    sizes = words & 0x7F * EACH_BYTE
    sizes |= sizes + EACH_BYTE & _SIGNS
    return join([sizes << 7 & 0x7F807F80 | words << 8 & 0x80008000, sizes >> 1 & 0x7F807F80 | words & 0x80008000])


def is_aligned(job: Gemm, p: Arguments, size: int) -> Lanes:
    """Tell whether `size` codes can be loaded at once, from any multiple of that in any row of either operand."""
    of_weight = (
        job.weights.misalignment(p, size) | p.k & SHORTEST_BLOCK - 1
        if job.format
        else memory.misalignment(p.weight, size)
    )
    return of_weight | memory.misalignment(p.activation | p.k | p.activation_padding, size) == 0


@dataclass(frozen=True)
class CodeDots:
    """The dot products of a few tokens with a few neighbouring rows. Each has a lane, token by token."""

    job: Gemm
    p: Arguments
    tokens: Sequence[Lanes]
    rows: Sequence[Lanes]
    words: int  # that are loaded from a row at once
    width: int  # of those, how many are multiplied side by side

    def accumulate(self, chain: int, thread: Lanes | int = 0, threads: int = 1) -> Lanes:
        """Return one thread's share. Each `chain` of K is summed apart, which keeps i32 from overflowing."""
        job, p, chain = self.job, self.p, GROUP if self.job.blockwise else chain
        zero_point = job.epilogue.tokens(p, self._outer(self.tokens, self.rows)[0]).zero_point
        loads = [*map(self._activations, self.tokens)], [*map(self._weights, self.rows)]

        def add_chain(start: Lanes, total: Lanes) -> Lanes:
            acc, weight_sums = self._sum(loads, start, at_most(start + chain, p.k))
            if job.blockwise:
                of_tokens, of_rows = self._outer(
                    [job.activation_block_scale(p, token, start >> 7) for token in self.tokens],
                    [job.weight_block_scale(p, row, start >> 7) for row in self.rows],
                )
                return fma(acc.to(f32), of_tokens * of_rows, total)
            total += acc.to(total.dtype)
            return total if zero_point is None else total - zero_point.to(i64) * weight_sums.to(i64)

        zeros = constant([0] * (len(self.tokens) * len(self.rows)), i64 if job.exact else f32)
        return loop(constant(0, i64) + thread * chain, p.k, threads * chain, add_chain, zeros)[1]

    def finish(self, acc: Lanes) -> None:
        epilogue, p, (tokens, rows) = self.job.epilogue, self.p, self._outer(self.tokens, self.rows)
        values = epilogue.linear(acc, epilogue.tokens(p, tokens), epilogue.channels(p, rows))
        for lane in range(0, len(acc), each := epilogue.rows_per_output):
            epilogue.store(p, tokens[lane], rows[lane], values[lane : lane + each])

    def _activations(self, token: Lanes) -> Load:
        address = self.job.activation_address(self.p, token)
        return lambda column, count: load_activations(self.job, self.p, address, column, count)

    def _weights(self, row: Lanes) -> Load:
        job, p, stored = self.job, self.p, self.job.weight_row(self.p, row)
        if not job.format:
            return lambda column, count: memory.load(p.weight + stored * p.k + column, u8, count)
        requantize = job.requantizer(p, stored)
        return lambda column, count: join([*map(requantize, job.weights.fetch(p, stored * p.k + column, count))])

    def _sum(self, loads: Sequence[Sequence[Load]], start: Lanes, stop: Lanes) -> tuple[Lanes, Lanes]:
        """Return the sums of the products over some of K, and for s8 those of the weights alone."""
        job, size, count = self.job, 4 * self.words, len(self.tokens) * len(self.rows)
        end = branch(is_aligned(job, self.p, size), lambda: stop - size + 1, lambda: start)

        def add_vectors(column: Lanes, acc: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
            vectors = [[load(column, size).view(u32) for load in side] for side in loads]
            for first in range(0, self.words, self.width):
                tokens, rows = ([one[first : first + self.width] for one in side] for side in vectors)
                acc = (self._add_s8 if job.quantized == "s8" else self._add_fp8)(tokens, rows, acc)
            return acc

        def add_one(column: Lanes, sums: tuple[Lanes, Lanes]) -> tuple[Lanes, Lanes]:
            x, w = self._outer(*([self._value(load(column, 1)) for load in side] for side in loads))
            return sums[0] + x * w, sums[1] + w

        zeros = (constant([0] * self.width, job.mma_accumulator),) * (count + len(self.rows))
        column, vectors = loop(start, end, size, add_vectors, zeros)
        acc, weight_sums = totals(vectors[:count]), join([totals(vectors[count:])] * len(self.tokens))
        acc = acc - weight_sums * 128 if job.quantized == "s8" else acc * E4M3_AS_F16_SCALE**-2
        return loop(column, stop, 1, add_one, (acc, weight_sums))[1]

    def _value(self, code: Lanes) -> Lanes:
        return extend(code.view(i8), i32) if self.job.quantized == "s8" else self.job.activation_format.decode(code)

    def _add_s8(self, tokens: list[Lanes], rows: list[Lanes], acc: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        """One factor must be unsigned, so the activations are raised by 128. A last token of ones sums the weights."""
        raised = [*(one ^ _SIGNS for one in tokens), constant([EACH_BYTE] * self.width, u32)]
        return tuple(dot4(x, w, total) for (x, w), total in zip(product(raised, rows), acc, strict=True))

    def _add_fp8(self, tokens: list[Lanes], rows: list[Lanes], acc: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        sides, updated = [[e4m3_as_f16(one).view(u16) for one in side] for side in (tokens, rows)], [*acc]
        for first in range(0, 4 * self.width, self.width):
            values = ([from_f16(one[first : first + self.width]) for one in side] for side in sides)
            for place, (x, w) in enumerate(product(*values)):
                updated[place] = multiply_add(x, w, updated[place])
        return tuple(updated)

    @staticmethod
    def _outer(of_tokens: Sequence[Lanes], of_rows: Sequence[Lanes]) -> tuple[Lanes, Lanes]:
        """Spread a value for each token, and one for each row, over the lanes of their dot products."""
        tokens, rows = zip(*product(range(len(of_tokens)), range(len(of_rows))), strict=True)
        return join(of_tokens)[tokens], join(of_rows)[rows]
