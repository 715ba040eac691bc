"""The job of a GEMM whose two matrices are codes: their sums of products, and the scales and bias that follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.byte_products import dot4
from quantplan_kernels.dsl.bytewise import EACH_BYTE, multiply_add
from quantplan_kernels.dsl.cpu.vectors import totals
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, constant, f32, i8, i32, i64, join, u8, u16, u32
from quantplan_kernels.dsl.primitives import at_most, branch, extend, fma, loop
from quantplan_kernels.formats.minifloat import from_f16
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.tensors import OptionalTensor, Tensor

GROUP = 128  # terms that share a scale, and rows too in a weight's block
SHRUNK = 2.0**-8  # of what `e4m3_as_f16` gives

_SIGNS = 0x80 * EACH_BYTE


def e4m3_as_f16(words: Lanes) -> Lanes:
    """The even codes and then the odd ones, as words of two f16. A carry sets the top exponent bit of a NaN."""
    sizes = words & 0x7F * EACH_BYTE
    sizes |= sizes + EACH_BYTE & _SIGNS
    return join([sizes << 7 & 0x7F807F80 | words << 8 & 0x80008000, sizes >> 1 & 0x7F807F80 | words & 0x80008000])


def _less(sums: Lanes, zero_point: Lanes, weight_sums: Lanes) -> Lanes:
    return sums.to(i64) - zero_point.to(i64) * weight_sums.to(i64)


def _source(p: Arguments, token: Lanes) -> Lanes:
    return experts.activation_row(p, at_most(token, p.m - 1))


class Tokens(NamedTuple):
    """What the epilogue needs of some rows of the activation. With groups, the sums have been scaled already."""

    scale: Lanes | None
    zero_point: Lanes | None


class Channels(NamedTuple):
    """The same for rows of the weight."""

    scale: Lanes | None
    bias: Lanes


@dataclass(frozen=True)
class ScaledGemm:
    """A token or row past the last stands for the last, except in a store."""

    quantized: str
    element: str
    grouped: bool

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.element]

    @property
    def accumulator(self) -> DType:
        """Of a sum of products of codes."""
        return i32 if self.quantized == "s8" else f32

    @property
    def exact(self) -> bool:
        """Whether a whole row's sum is an integer. Only then can there be a zero point."""
        return self.quantized == "s8" and not self.grouped

    def activation_row(self, p: Arguments, token: Lanes) -> Lanes:
        address: Lanes = p.activation + _source(p, token) * (p.k + p.activation_gap)
        return address

    def weight_row(self, p: Arguments, row: Lanes) -> Lanes:
        address: Lanes = p.weight + at_most(row, p.n - 1) * p.k
        return address

    def is_aligned(self, p: Arguments, size: int) -> Lanes:
        """Whether `size` codes can be loaded at once from any multiple of that in any row."""
        return memory.misalignment(p.activation | p.weight | p.k | p.activation_gap, size) == 0

    def group_scale(self, p: Arguments, token: Lanes, group: Lanes) -> Lanes:
        return Tensor("activation_scale", FORMATS["f32"]).load(p, _source(p, token) * p.groups + group)

    def block_scale(self, p: Arguments, row: Lanes, group: Lanes) -> Lanes:
        return Tensor("weight_scale", FORMATS["f32"]).load(p, (at_most(row, p.n - 1) >> 7) * p.groups + group)

    def tokens(self, p: Arguments, token: Lanes) -> Tokens:
        if self.grouped:
            return Tokens(None, None)
        index = _source(p, token) * p.per_token
        zero_point = OptionalTensor("activation_zero_point", FORMATS["i32"]).load(p, index) if self.exact else None
        return Tokens(OptionalTensor("activation_scale", FORMATS["f32"]).load(p, index), zero_point)

    def channels(self, p: Arguments, row: Lanes) -> Channels:
        row, none = at_most(row, p.n - 1), constant([-0.0] * len(row), f32)
        bias = branch(p.bias != 0, lambda: self.format.decode(Tensor("bias", self.format).load(p, row)), lambda: none)
        scales = OptionalTensor("weight_scale", FORMATS["f32"])
        return Channels(None if self.grouped else scales.load(p, row * p.per_channel), bias)

    def has_zero_point(self, p: Arguments) -> Lanes:
        given: Lanes = p.activation_zero_point | p.activation_zero_point_value
        return given != 0

    def centred(self, p: Arguments, sums: Lanes, tokens: Tokens, weight_sums: Callable[[], Lanes]) -> Lanes:
        """Whole rows' sums in f32, as they would be had any zero point been taken from each activation."""
        if (zero_point := tokens.zero_point) is None:
            return sums
        return branch(
            self.has_zero_point(p), lambda: _less(sums, zero_point, weight_sums()).to(f32), lambda: sums.to(f32)
        )

    def outputs(self, sums: Lanes, tokens: Tokens, channels: Channels) -> Lanes:
        """As stored."""
        if tokens.scale is None or channels.scale is None:
            return self.format.encode(sums + channels.bias)
        return self.format.encode(fma(sums.to(f32) * tokens.scale, channels.scale, channels.bias))

    def output_address(self, p: Arguments, token: Lanes, row: Lanes) -> Lanes:
        return Tensor("output", self.format).address(p, experts.output_row(p, token) * (p.n + p.output_gap) + row)

    def store(self, p: Arguments, token: Lanes, row: Lanes, output: Lanes) -> None:
        """One output, if there is such."""
        branch((token < p.m) & (row < p.n), lambda: memory.store(self.output_address(p, token, row), output))


@dataclass(frozen=True)
class Dots:
    """The dot products of a few tokens with a few rows, without tensor cores. Each has a lane, token by token."""

    job: ScaledGemm
    p: Arguments
    tokens: Sequence[Lanes]
    rows: Sequence[Lanes]
    words: int  # that are loaded from a row at once
    width: int  # of those, how many are multiplied side by side

    def sums(self, span: int, member: Lanes | int = 0, members: int = 1) -> Lanes:
        """One member's share. It sums `span` terms apart, which keeps i32 from overflowing and chains of f32 short."""
        job, p, span = self.job, self.p, GROUP if self.job.grouped else span
        token = self._spread(self.tokens, self.rows)[0]
        zero_point = job.tokens(p, token).zero_point

        def add_span(start: Lanes, total: Lanes) -> Lanes:
            sums, weight_sums = self._span(start, at_most(start + span, p.k))
            if job.grouped:
                scales = [job.group_scale(p, one, start >> 7) for one in self.tokens]
                blocks = [job.block_scale(p, one, start >> 7) for one in self.rows]
                of_tokens, of_rows = self._spread(scales, blocks)
                return fma(sums.to(f32), of_tokens * of_rows, total)
            return total + (sums if zero_point is None else _less(sums, zero_point, weight_sums))

        zeros = constant([0] * len(token), i64 if job.exact else f32)
        return loop(constant(0, i64) + member * span, p.k, members * span, add_span, zeros)[1]

    def finish(self, sums: Lanes) -> None:
        job, p, (token, row) = self.job, self.p, self._spread(self.tokens, self.rows)
        for place in zip(token, row, job.outputs(sums, job.tokens(p, token), job.channels(p, row)), strict=True):
            job.store(p, *place)

    def _span(self, start: Lanes, stop: Lanes) -> tuple[Lanes, Lanes]:
        """The sums of the products, and for s8 those of the weights alone."""
        job, p, size, count = self.job, self.p, 4 * self.words, len(self.tokens) * len(self.rows)
        sides = [job.activation_row(p, one) for one in self.tokens], [job.weight_row(p, one) for one in self.rows]
        end = branch(job.is_aligned(p, size), lambda: stop - size + 1, lambda: start)

        def loaded(load: Callable[[Lanes], Lanes], column: Lanes) -> list[list[Lanes]]:
            return [[load(address + column) for address in side] for side in sides]

        def add_vectors(column: Lanes, sums: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
            vectors = loaded(lambda address: memory.load(address, u32, self.words), column)
            for first in range(0, self.words, self.width):
                tokens, rows = ([one[first : first + self.width] for one in side] for side in vectors)
                sums = (self._add_s8 if job.quantized == "s8" else self._add_fp8)(tokens, rows, sums)
            return sums

        def add_one(column: Lanes, sums: tuple[Lanes, Lanes]) -> tuple[Lanes, Lanes]:
            x, w = self._spread(*loaded(self._value, column))
            return sums[0] + x * w, sums[1] + w

        zeros = (constant([0] * self.width, job.accumulator),) * (count + len(self.rows))
        column, vectors = loop(start, end, size, add_vectors, zeros)
        sums, weight_sums = totals(vectors[:count]), join([totals(vectors[count:])] * len(self.tokens))
        sums = sums - weight_sums * 128 if job.quantized == "s8" else sums * SHRUNK**-2
        return loop(column, stop, 1, add_one, (sums, weight_sums))[1]

    def _value(self, address: Lanes) -> Lanes:
        if self.job.quantized == "s8":
            return extend(memory.load(address, i8), i32)
        return FORMATS[self.job.quantized].decode(memory.load(address, u8))

    def _add_s8(self, tokens: list[Lanes], rows: list[Lanes], sums: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        """One factor must be unsigned, so the activations are raised by 128. A last token of ones sums the weights."""
        raised = [*(one ^ _SIGNS for one in tokens), constant([EACH_BYTE] * self.width, u32)]
        return tuple(dot4(x, w, total) for (x, w), total in zip(product(raised, rows), sums, strict=True))

    def _add_fp8(self, tokens: list[Lanes], rows: list[Lanes], sums: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        sides, updated = [[e4m3_as_f16(one).view(u16) for one in side] for side in (tokens, rows)], [*sums]
        for first in range(0, 4 * self.width, self.width):
            values = ([from_f16(one[first : first + self.width]) for one in side] for side in sides)
            for place, (x, w) in enumerate(product(*values)):
                updated[place] = multiply_add(x, w, updated[place])
        return tuple(updated)

    @staticmethod
    def _spread(of_tokens: Sequence[Lanes], of_rows: Sequence[Lanes]) -> tuple[Lanes, Lanes]:
        """A value for each token and one for each row, in the lanes of their dot products."""
        tokens, rows = zip(*product(range(len(of_tokens)), range(len(of_rows))), strict=True)
        return join(of_tokens)[tokens], join(of_rows)[rows]


def multiply(quantized: str, element: str, scales: str | None) -> ScaledGemm:
    return ScaledGemm(quantized, element, scales == "grouped")
