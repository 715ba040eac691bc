"""A GEMM of a few tokens, as dot products: weights are decoded in registers, with a column in each lane.

A task is a range of rows. It takes them a block at a time, and copies a span of the activations to the stack for all of
a block's rows to meet: there they are in f32, aligned, and in L1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from operator import add

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.bytewise import multiply_add
from quantplan_kernels.dsl.cpu.primitives import for_range
from quantplan_kernels.dsl.cpu.vectors import register_count, register_lanes, stack, totals
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, each, f32, join
from quantplan_kernels.dsl.primitives import at_most
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.float_dots import Accumulators, activations
from quantplan_kernels.schedules.cpu.stretches import prefetch_weights, registers, stretches

_BLOCK = 128  # rows
_SPAN_FLOATS = 8192  # of activations, which leave room in L1 for the weights passing through
_LONGEST_SPAN = 4096  # spans are summed apart, so that no chain of roundings grows as long as k
_AHEAD = 4  # rows to prefetch by; one token takes 40% longer without
_IN_FLIGHT = 8  # multiply-adds that keep two units of four stages busy


def schedule(job: Gemm, rows: int, tokens: int) -> Callable[..., None]:
    """Work is counted in `rows` rows. Each weight is decoded once for `tokens` tokens."""
    tile_rows = min(rows, register_count() // max(8, 2 * tokens))  # sums get up to half of the registers
    span = min(_LONGEST_SPAN, _SPAN_FLOATS // tokens)

    @traced
    def multiply(p: Arguments, first_row: Lanes, last_row: Lanes, first_token: Lanes) -> None:
        scratch = stack(tokens * span * 4), stack(_BLOCK * tokens * 4)
        _Block(job, p, first_row, last_row - first_row, first_token, tokens, tile_rows, span, *scratch).multiply()

    def kernel(p: Arguments, start: int, stop: int) -> None:
        for row in range(start * rows, stop * rows, _BLOCK):
            for token in range(0, p.m, tokens):
                multiply(p, row, min(row + _BLOCK, stop * rows), token)

    return kernel


@dataclass(frozen=True)
class _Block:
    """Its rows are counted from `first_row`, and its tokens from `first_token`. Any past the last repeats the last."""

    job: Gemm
    p: Arguments
    first_row: Lanes
    rows: Lanes
    first_token: Lanes
    tokens: int
    tile_rows: int
    span: int
    inputs: Lanes  # the address of the span's activations
    sums: Lanes

    def multiply(self) -> None:
        def add_span(start: Lanes) -> None:
            stop = at_most(start + self.span, self.p.k)
            for_range(0, self.tokens, 1, partial(self._copy, start, stop))
            for_range(0, self.rows, self.tile_rows, partial(self._add_tile, start, stop))

        def finish(token: Lanes, row: Lanes) -> None:
            acc = join([memory.load(self._sum(row + half) + token * 4, f32) for half in range(rows_per_output)])
            self.job.epilogue.finish(self.p, self.first_token + token, self.first_row + row, acc)

        rows_per_output = self.job.epilogue.rows_per_output
        for_range(0, self.rows, 1, lambda row: memory.store(self._sum(row), constant([0] * self.tokens, f32)))
        for_range(0, self.p.k, self.span, add_span)
        for_range(0, self.tokens, 1, lambda token: for_range(0, self.rows, rows_per_output, partial(finish, token)))

    def _sum(self, row: Lanes) -> Lanes:
        """The address of a row's sums, one for each token."""
        return self.sums + row * (self.tokens * 4)

    def _input(self, token: Lanes | int, column: Lanes) -> Lanes:
        return self.inputs + (token * self.span + column) * 4

    def _copy(self, start: Lanes, stop: Lanes, token: Lanes) -> None:
        p, width = self.p, register_lanes()
        address = self.job.activation_address(p, self.first_token + token)

        def copy(column: Lanes) -> None:
            memory.store(self._input(token, column - start), activations(self.job, p, address, column, width))

        for_range(start, stop, width, copy)

    def _add_tile(self, start: Lanes, stop: Lanes, row: Lanes) -> None:
        p, format, width, outputs = self.p, self.job.weights, register_lanes(), self.tile_rows * self.tokens
        rows = [self.job.weight_row(p, self.first_row + row + further) * p.k for further in range(self.tile_rows)]

        def add_stretch(count: int, column: Lanes, chains: tuple[Accumulators, ...]) -> tuple[Accumulators, ...]:
            """Chains of sums take turns."""
            for first in rows:
                prefetch_weights(format, p, first + _AHEAD * p.k + column, count)
            decoding = zip(*(registers(format, p, first + column, count) for first in rows), strict=True)
            for at, weights in zip(range(0, count, width), decoding, strict=True):
                inputs = [memory.load(self._input(t, column - start + at), f32, width) for t in range(self.tokens)]
                terms = zip(product(weights, inputs), chains[0], strict=True)
                chains = *chains[1:], tuple(multiply_add(w, x, total) for (w, x), total in terms)
            return chains

        zeros = ((constant([0] * width, f32),) * outputs,) * max(1, _IN_FLIGHT // outputs)
        sums = reduce(partial(each, add), stretches(format, start, stop, add_stretch, zeros))
        memory.store(self._sum(row), memory.load(self._sum(row), f32, outputs) + totals(sums))
