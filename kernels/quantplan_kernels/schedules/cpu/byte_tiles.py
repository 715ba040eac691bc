"""An exact GEMM of s8 activations, as dot products with four columns in each lane.

A task is a range of tiles, each of a few rows. A span of a tile is requantized or copied into L1, where a block of
tokens meets it. The activations are read where they lie.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cpu.bytes import as_factor, biased_dot4, product_bytes
from quantplan_kernels.dsl.cpu.primitives import for_range, prefetch
from quantplan_kernels.dsl.cpu.vectors import register_count, spill, stack, totals
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i8, i32, i64, u32
from quantplan_kernels.dsl.primitives import at_most, branch, lane_numbers, loop, where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK, ZERO
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.epilogue import Channels
from quantplan_kernels.jobs.gemm.float_dots import Accumulators
from quantplan_kernels.schedules.cpu.requantizing import SPAN, requantize

Load = Callable[[Lanes, int], Lanes]  # gives so many bytes of a span in words, from a column on

_PITCH = SPAN + 64  # of a tile's rows, which puts them in different sets of L1
_AHEAD = 2  # rows to prefetch by; one token takes 70% longer without


def schedule(job: Gemm, rows: int, tokens: int) -> Callable[..., None]:
    """Work is counted in tiles of `rows` rows. Each weight is requantized once for `tokens` tokens."""

    @traced
    def multiply(p: Arguments, first_token: Lanes, first_row: Lanes, last_row: Lanes) -> None:
        scratch = stack(rows * _PITCH), stack(tokens * rows * 8), stack(tokens * 8)
        block = _Block(job, p, first_token, at_most(p.m - first_token, tokens), rows, *scratch)
        for_range(0, block.tokens, 1, block.find_bias)
        for_range(first_row, last_row, rows, block.multiply)

    def kernel(p: Arguments, start: int, stop: int) -> None:
        for token in range(0, p.m, tokens):
            multiply(p, token, start * rows, stop * rows)

    return kernel


def _lying_at(address: Lanes) -> Load:
    return lambda column, size: memory.load(address + column, u32, size // 4)


def _ones(column: Lanes, size: int) -> Lanes:
    return constant([1] * size, i8).view(u32)


def _zero_weights(column: Lanes, size: int) -> Lanes:
    return as_factor(constant([0] * size, i8))


@dataclass(frozen=True)
class _Block:
    """Its tokens are counted from `first_token`. A token or a row past the last repeats the last."""

    job: Gemm
    p: Arguments
    first_token: Lanes
    tokens: Lanes
    rows: int
    tile: Lanes  # the address of the weights, `as_factor`
    sums: Lanes  # of an i64 for each token and row
    biases: Lanes  # of an i64 for each token: what `biased_dot4` adds to each of its sums

    def find_bias(self, token: Lanes) -> None:
        def add_span(start: Lanes, total: Lanes) -> Lanes:
            return total + self._dots(start, [self._activations(token, start)], [_zero_weights])

        memory.store(self.biases + token * 8, loop(ZERO, self.p.k, SPAN, add_span, ZERO)[1])

    def multiply(self, top: Lanes) -> None:
        """Do all the work of the tile that starts at row `top`."""
        p, epilogue, zeros = self.p, self.job.epilogue, constant([0] * self.rows, i64)
        weights = [_lying_at(self.tile + row * _PITCH) for row in range(self.rows)]
        at_once = register_count() // (2 * self.rows)  # tokens, whose sums get half of the registers

        def clear(token: Lanes) -> None:
            memory.store(self._sums(token), zeros - memory.load(self.biases + token * 8, i64))

        def add_products(start: Lanes, token: Lanes) -> None:
            more = self._dots(start, [self._activations(token + one, start) for one in range(at_once)], weights)
            memory.store(self._sums(token), memory.load(self._sums(token), i64, len(more)) + more)

        def add_span(start: Lanes, weight_sums: Lanes) -> Lanes:
            for_range(0, self.rows, 1, partial(self._fill, top, start))
            for_range(0, self.tokens, at_once, partial(add_products, start))
            return weight_sums + branch(
                epilogue.has_zero_point(p),
                lambda: self._dots(start, [_ones], weights) - self._dots(start, [_ones], [_zero_weights]),
                lambda: zeros,
            )

        for_range(0, self.tokens, 1, clear)
        _, weight_sums = loop(ZERO, p.k, SPAN, add_span, zeros)
        channels = epilogue.channels(p, top + lane_numbers(self.rows, i64))
        for_range(0, self.tokens, 1, partial(self._finish, top, channels, weight_sums))

    def _sums(self, token: Lanes) -> Lanes:
        return self.sums + token * (self.rows * 8)

    def _activations(self, token: Lanes, start: Lanes) -> Load:
        return _lying_at(self.job.activation_address(self.p, self.first_token + token) + start)

    def _fill(self, top: Lanes, start: Lanes, row: Lanes) -> None:
        """Write the span at column `start` of one of the tile's rows."""
        job, p, place = self.job, self.p, self.tile + row * _PITCH
        stored, ahead = job.weight_row(p, top + row), self._ahead(top, start, row + _AHEAD)

        def copy(column: Lanes) -> None:
            prefetch(p.weight + ahead + column, SHORTEST_BLOCK)
            codes = memory.load(p.weight + stored * p.k + start + column, i8, SHORTEST_BLOCK)
            memory.store(place + column, as_factor(codes))

        if job.format:
            requantize(job, p, stored, start, place, ahead)
        else:
            for_range(0, at_most(p.k - start, SPAN), SHORTEST_BLOCK, copy)

    def _ahead(self, top: Lanes, start: Lanes, row: Lanes) -> Lanes:
        """Return the number of a span's first weight. Rows past the tile's last are those that are filled next."""
        is_past, has_more = row >= self.rows, start + SPAN < self.p.k
        stored = self.job.weight_row(self.p, top + where(is_past & has_more, row - self.rows, row))
        first: Lanes = stored * self.p.k + where(is_past, where(has_more, start + SPAN, 0), start)
        return first

    def _dots(self, start: Lanes, tokens: Sequence[Load], rows: Sequence[Load]) -> Lanes:
        """Return the biased sums over the span at column `start`, token by token."""
        length = at_most(self.p.k - start, SPAN)

        def add_columns(size: int, column: Lanes, acc: Accumulators) -> Accumulators:
            factors = product(*([load(column, size) for load in side] for side in (tokens, rows)))
            return tuple(biased_dot4(x, w, total) for (x, w), total in zip(factors, acc, strict=True))

        def sum_from(column: Lanes, size: int) -> tuple[Lanes, Lanes]:
            zeros: Accumulators = (constant([0] * (size // 4), i32),) * (len(tokens) * len(rows))
            column, acc = loop(column, length - (size - 1), size, partial(add_columns, size), zeros)
            return column, totals(acc)

        column, sums = sum_from(ZERO, product_bytes())
        has_rest = product_bytes() > SHORTEST_BLOCK and column < length
        return branch(has_rest, lambda: sums + sum_from(column, SHORTEST_BLOCK)[1], lambda: sums).to(i64)

    def _finish(self, top: Lanes, channels: Channels, weight_sums: Lanes, token: Lanes) -> None:
        p, epilogue, acc = self.p, self.job.epilogue, memory.load(self._sums(token), i64, self.rows)
        own, each = epilogue.tokens(p, token := self.first_token + token), epilogue.rows_per_output
        values = epilogue.linear(epilogue.subtract_zero_point(p, acc, own, lambda: weight_sums), own, channels)

        def store_one(row: Lanes) -> None:
            epilogue.store(p, token, top + row, memory.load(spill(values) + row * 4, f32, each))

        branch(
            top + self.rows <= p.n,
            lambda: epilogue.store(p, token, top, values),
            lambda: for_range(0, self.rows, each, store_one),
        )
