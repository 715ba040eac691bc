"""The job of `output = activation @ weight.T + bias`, for `m` tokens and `n` packed rows of `k` weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import TypeAlias

from quantplan_kernels.dsl.bytewise import multiply_add
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, each, f32, i64, u64
from quantplan_kernels.dsl.primitives import at_most, branch, fold, loop, where
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK, WeightFormat
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.column_order import reordered
from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.jobs.tensors import GappedTensor, Tensor
from quantplan_kernels.math.division import divide

Sums: TypeAlias = tuple[Lanes, ...]  # one for each row and token, row by row

_STRETCH = 256  # single terms that are summed apart, so that no chain of roundings grows as long as k


@dataclass(frozen=True)
class Gemm:
    weights: WeightFormat
    element: str

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.element]

    def dot(
        self,
        p: Arguments,
        rows: Sequence[Lanes],
        tokens: Sequence[Lanes],
        lanes: int,
        width: int = 1,
        member: Lanes | int = 0,
        members: int = 1,
    ) -> Sums:
        """One member's share of some dot products, in f32. It takes `lanes` weights at a time, `width` side by side.

        A row or token past the last repeats the last.
        """
        of_rows = [at_most(row, p.n - 1) * p.k for row in rows]
        of_tokens = [experts.activation_row(p, at_most(token, p.m - 1)) * (p.k + p.activation_gap) for token in tokens]
        end, member = self._vector_end(p, lanes), constant(0, i64) + member

        def zeros(count: int) -> Sums:
            return (constant([0] * count, f32),) * (len(rows) * len(tokens))

        def add_terms(lanes: int, width: int, column: Lanes, sums: Sums) -> Sums:
            more: Sums = each(add, sums, self._terms(p, of_rows, of_tokens, column, lanes, width))
            return more

        def add_stretch(start: Lanes, sums: Sums) -> Sums:
            stop = at_most(start + _STRETCH * members, p.k)
            more: Sums = each(add, sums, loop(start + member, stop, members, partial(add_terms, 1, 1), zeros(1))[1])
            return more

        _, sums = loop(member * lanes, end, members * lanes, partial(add_terms, lanes, width), zeros(width))
        return loop(end, p.k, _STRETCH * members, add_stretch, tuple(fold(add, vector) for vector in sums))[1]

    def column_dot(self, p: Arguments, column: Lanes, token: Lanes) -> Lanes:
        """For the transposed GEMM, one sum down the first `terms` rows."""
        first, zero = experts.activation_row(p, token) * (p.n + p.activation_gap), constant(0, f32)

        def add_term(row: Lanes, total: Lanes) -> Lanes:
            x = self.format.decode(Tensor("activation", self.format).load(p, first + row))
            return multiply_add(next(self.weights.fetch(p, row * p.k + column, 1)), x, total)

        def add_stretch(start: Lanes, total: Lanes) -> Lanes:
            return total + loop(start, at_most(start + _STRETCH, p.terms), 1, add_term, zero)[1]

        return loop(constant(0, i64), p.terms, _STRETCH, add_stretch, zero)[1]

    def activations(self, p: Arguments, first: Lanes, column: Lanes, lanes: int) -> Lanes:
        """In f32, what meets some neighbouring columns, of the row that starts at the activation's element `first`."""
        raw = branch(
            self.is_reordered(p),
            lambda: reordered(p, self.format, first, column, lanes),
            lambda: Tensor("activation", self.format).load(p, first + column, lanes),
        )
        return self.format.decode(raw)

    def is_reordered(self, p: Arguments) -> Lanes | bool:
        return self.weights.reorders and p.column_order != 0

    def bias(self, p: Arguments, row: Lanes, lanes: int = 1) -> Lanes:
        bias, none = Tensor("bias", self.format), constant([-0.0] * lanes, f32)
        return branch(p.bias != 0, lambda: self.format.decode(bias.load(p, row, lanes)), lambda: none)

    def finish(self, p: Arguments, token: Lanes, row: Lanes, total: Lanes) -> None:
        """Add the bias and store, if there is such an output. More lanes are the rows after it, which must exist."""

        def store() -> None:
            place = experts.output_row(p, token) * (p.n + p.output_gap) + row
            Tensor("output", self.format).store(p, place, self.format.encode(total + self.bias(p, row, len(total))))

        branch((token < p.m) & (row < p.n), store)

    def _vector_end(self, p: Arguments, lanes: int) -> Lanes:
        activation = Tensor("activation", self.format)
        misalignment = (
            self.weights.misalignment(p, lanes)
            | activation.misalignment(p, lanes)
            | activation.drift(p, lanes, p.activation_gap)
        )
        return where(misalignment | p.k & min(lanes, SHORTEST_BLOCK) - 1 == 0, p.k & -lanes, 0)

    def _terms(
        self, p: Arguments, rows: Sequence[Lanes], tokens: Sequence[Lanes], column: Lanes, lanes: int, width: int
    ) -> Sums:
        sums = None
        for number, runs in enumerate(zip(*(self.weights.fetch(p, column, lanes, row) for row in rows), strict=True)):
            length = len(runs[0])
            values = [self.activations(p, token, column + number * length, length) for token in tokens]
            terms = tuple(_narrow_dot(w, x, width) for w in runs for x in values)
            sums = terms if sums is None else each(add, sums, terms)
        return sums or ()


def _narrow_dot(a: Lanes, b: Lanes, width: int) -> Lanes:
    """The products of the lanes, summed down to `width` lanes."""
    total = a[:width] * b[:width]
    for first in range(width, len(a), width):
        total = multiply_add(a[first : first + width], b[first : first + width], total)
    return total


def multiply(format: str, element: str, tables: str | None) -> Gemm:
    return Gemm(WEIGHT_FORMATS[format], element)


@dataclass(frozen=True)
class _Bias:
    bias: Tensor

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        of_rows: Lanes = p.width.value & lanes - 1
        return self.bias.misalignment(p, lanes) | of_rows

    def fetch(self, p: Arguments, index: Lanes, lanes: int) -> Callable[[], Lanes]:
        raw = self.bias.load(p, divide(index.to(u64), p.width)[1].to(i64), lanes)
        return lambda: self.bias.format.decode(raw)


def spread_bias(element: str) -> Elementwise:
    """The bias in every row of the output, for a library to add the product to."""
    data = FORMATS[element]
    return Elementwise(lambda bias: bias, _Bias(Tensor("bias", data)), [], [GappedTensor("output", data)], f32)


def nothing() -> None:
    """The job of a schedule that only moves bits."""
