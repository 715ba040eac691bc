"""A GEMM of many tokens, as outer products: a weight is broadcast against registers with a token in each lane.

A task is a range of blocks of rows. A block's sums stay on the stack, and one tile of it at a time is decoded into L1.
All the tiles of a stretch meet the same activations, which `token_lanes` laid out, and which stay in L2.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.bytewise import multiply_add
from quantplan_kernels.dsl.cpu.primitives import for_range
from quantplan_kernels.dsl.cpu.vectors import register_count, register_lanes, stack, transposed
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32
from quantplan_kernels.dsl.primitives import at_most, branch, loop, where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.weights.format import ZERO
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.float_dots import Accumulators
from quantplan_kernels.schedules.cpu import token_lanes
from quantplan_kernels.schedules.cpu.stretches import STRETCH, prefetch_weights, registers, stretches

_PITCH = STRETCH + 16  # of a tile's rows, which puts them in different sets of L1
_UNROLL = 4  # columns; one at a time takes 12% longer


def schedule(job: Gemm, rows: int, tokens: int) -> Callable[..., None]:
    """Work is counted in blocks of `rows` rows, a multiple of 48. From `first_token` to `m` are at most `tokens`."""
    tile_rows = 3 * register_count() // 8  # against two registers of tokens, sums get three quarters of them

    @traced
    def multiply(p: Arguments, first_row: Lanes) -> None:
        _Block(job, p, first_row, rows, tile_rows, stack(tile_rows * _PITCH * 4), stack(rows * tokens * 4)).multiply()

    def kernel(p: Arguments, start: int, stop: int) -> None:
        for block in range(start, stop):
            multiply(p, block * rows)

    return kernel


@dataclass(frozen=True)
class _Block:
    """Its rows are counted from `first_row`, and its tokens from `first_token`. Any past the last repeats the last."""

    job: Gemm
    p: Arguments
    first_row: Lanes
    rows: int
    tile_rows: int
    tile: Lanes  # the address of the decoded weights
    sums: Lanes

    def multiply(self) -> None:
        p, width = self.p, register_lanes()
        rows, tokens = at_most(p.n - self.first_row, self.rows), p.m - p.first_token

        def clear(token: Lanes) -> None:
            for_range(0, self.rows, 1, lambda row: memory.store(self._sum(row, token), constant([0] * width, f32)))

        def add_tile(column: Lanes, row: Lanes) -> None:
            for_range(0, self.tile_rows, 1, partial(self._decode, column, row))
            for_range(0, tokens, 2 * width, partial(self._add_products, column, row))

        for_range(0, tokens + 2 * width - 1 & -2 * width, width, clear)
        for_range(0, p.k, STRETCH, lambda column: for_range(0, rows, self.tile_rows, partial(add_tile, column)))
        for_range(0, tokens, width, lambda token: for_range(0, rows, width, partial(self._finish, token)))

    def _sum(self, row: Lanes, token: Lanes) -> Lanes:
        """The address of a row's register of sums."""
        return self.sums + (token * self.rows + row * register_lanes()) * 4

    def _weight(self, row: Lanes | int, column: Lanes) -> Lanes:
        return self.tile + (row * _PITCH + column) * 4

    def _decode(self, column: Lanes, top: Lanes, row: Lanes) -> None:
        """A stretch of one row of the tile that starts at row `top`. The same row of the next tile is asked for."""
        p, format, own = self.p, self.job.weights, self.first_row + top + row
        below, next_stretch = (self.job.weight_row(p, one) * p.k + column for one in (own + self.tile_rows, own - top))
        prefetch_weights(format, p, where(top + self.tile_rows < self.rows, below, next_stretch + STRETCH), 2 * STRETCH)

        def write(count: int, start: Lanes, _: None) -> None:
            for number, values in enumerate(registers(format, p, self.job.weight_row(p, own) * p.k + start, count)):
                memory.store(self._weight(row, start - column + number * len(values)), values)

        stretches(format, column, at_most(column + STRETCH, p.k), write, None)

    def _add_products(self, column: Lanes, top: Lanes, token: Lanes) -> None:
        """Of the tile and two registers of tokens. A stretch is summed apart, which keeps chains of roundings short."""
        p, width, rows = self.p, register_lanes(), range(self.tile_rows)
        tokens = token, token + width

        def add_columns(first: Lanes, sums: Accumulators) -> Accumulators:
            for at in (first + further for further in range(_UNROLL)):
                inputs = [memory.load(token_lanes.address(p, one, column + at), f32, width) for one in tokens]
                weights = (memory.load(self._weight(row, at), f32) for row in rows)
                factors = ((w, x) for w in weights for x in inputs)
                sums = tuple(multiply_add(w, x, total) for (w, x), total in zip(factors, sums, strict=True))
            return sums

        zeros: Accumulators = (constant([0] * width, f32),) * (len(rows) * len(tokens))
        _, sums = loop(ZERO, at_most(p.k - column, STRETCH), _UNROLL, add_columns, zeros)
        for (row, one), more in zip(product(rows, tokens), sums, strict=True):
            place = self._sum(top + row, one)
            memory.store(place, memory.load(place, f32, width) + more)

    def _finish(self, token: Lanes, row: Lanes) -> None:
        """A square of sums, turned so that a register has one token's neighbouring outputs."""
        p, job, width, square = self.p, self.job, register_lanes(), self._sum(row, token)
        places = [square + lane * width * 4 for lane in range(width)]
        for place, totals in zip(places, transposed([memory.load(one, f32, width) for one in places]), strict=True):
            memory.store(place, totals)
        token, row = p.first_token + token, self.first_row + row

        def store(lanes: int, lane: Lanes, further: Lanes = ZERO) -> None:
            totals = memory.load(square + (lane * width + further) * 4, f32, lanes)
            job.epilogue.finish(p, token + lane, row + further, totals)

        def store_token(lane: Lanes) -> None:
            each = job.epilogue.rows_per_output
            branch(
                row + width <= p.n,
                lambda: store(width, lane),
                lambda: for_range(0, width, each, partial(store, each, lane)),
            )

        for_range(0, width, 1, store_token)
