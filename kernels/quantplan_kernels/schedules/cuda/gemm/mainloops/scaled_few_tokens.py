"""A GEMM of codes for a few tokens, whose time goes on reading the weights.

Those pass from device memory straight into the registers of `mma.sync`, a K tile of 128 ahead of their use. The warps
of a CTA have the same rows and take the K tiles in turn. At the end their accumulators are added in a fixed order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TypeAlias

from numba import cuda

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.bytewise import EACH_BYTE
from quantplan_kernels.dsl.cuda import hopper, shared
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, i64, interleave, join, u32
from quantplan_kernels.dsl.primitives import branch, lane_numbers, loop
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.gemm import GROUP, Gemm
from quantplan_kernels.jobs.gemm.code_dots import is_aligned
from quantplan_kernels.jobs.gemm.epilogue import Channels
from quantplan_kernels.jobs.gemm.routing import SORTED
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.gemm.configs import VECTOR, ScaledFewTokensConfig
from quantplan_kernels.schedules.cuda.gemm.mainloops.byte_mma import ByteMma, load_vector_by_bytes
from quantplan_kernels.schedules.cuda.team import WARP, barrier

Rows: TypeAlias = tuple[Lanes, ...]  # a thread's words of each of its rows
Tiles: TypeAlias = tuple[Lanes, ...]  # its four accumulators for each 16 rows and, within those, each 8 tokens


@dataclass(frozen=True)
class _Cta:
    job: Gemm
    config: ScaledFewTokensConfig
    p: Arguments
    first_row: Lanes
    first_token: Lanes
    thread: Lanes

    def run(self) -> None:
        job, p, config = self.job, self.p, self.config
        each, shift = job.epilogue.rows_per_output, config.block_n.bit_length() - 1
        row = self.thread * each & config.block_n - 1
        channels = job.epilogue.channels(p, self.first_row + row + lane_numbers(each, i64))  # now, to hide the latency
        self._write_partials(
            branch(is_aligned(job, p, VECTOR), partial(self._multiply, True), partial(self._multiply, False))
        )
        barrier()
        loop(
            self.thread * each >> shift,
            config.block_m,
            p.warps * WARP * each >> shift,
            partial(self._finish, row, channels),
            None,
        )

    @property
    def _quad(self) -> tuple[Lanes, Lanes]:
        """The thread's row among a fragment's first eight, and its place among the four threads that share that."""
        return self.thread >> 2 & 7, self.thread & 3

    @property
    def _token_tiles(self) -> int:
        """Where there can be a zero point, a last tile of ones sums the weights."""
        return self.config.block_m // 8 + self.job.exact

    def _multiply(self, aligned: bool) -> Tiles:
        job, p, config, cores = self.job, self.p, self.config, ByteMma(self.job, as_f16=True)
        weights = [
            p.weight + job.weight_row(p, self.first_row + self._quad[0] + i) * p.k for i in range(0, config.block_n, 8)
        ]
        tokens = [job.activation_address(p, self.first_token + self._quad[0] + i) for i in range(0, config.block_m, 8)]
        start, stride, count = (self.thread >> 5) * GROUP, p.warps * GROUP, config.block_n // 16 * self._token_tiles

        def step(column: Lanes, state: tuple[Rows, Tiles]) -> tuple[Rows, Tiles]:
            (rows, totals), columns = state, self._load(tokens, column, aligned)
            ahead = self._load(weights, column + stride, aligned)
            if job.exact:
                return ahead, _multiply_k_tile(cores, rows, (*columns, constant([EACH_BYTE] * 8, u32)), totals)
            sums = _multiply_k_tile(cores, rows, columns, (cores.zeros(),) * count)
            scales = self._scales(column >> 7) * (config.block_n // 16)
            return ahead, tuple(map(cores.promote, totals, sums, scales))

        zeros: Tiles = (constant([0] * 4, i32 if job.exact else f32),) * count
        return loop(start, p.k, stride, step, (self._load(weights, start, aligned), zeros))[1][1]

    def _load(self, rows: Sequence[Lanes], start: Lanes, aligned: bool) -> Rows:
        """Load eight words of a K tile from each row, in whole sectors. Past the end of K they are zeros."""

        def half(column: Lanes) -> Rows:
            def load(row: Lanes) -> Lanes:
                return memory.load(row + column, u32, 4) if aligned else load_vector_by_bytes(row, column, self.p.k)

            return branch(column < self.p.k, lambda: (*map(load, rows),), lambda: (constant([0] * 4, u32),) * len(rows))

        halves = (half(start + self._quad[1] * VECTOR + further) for further in (0, GROUP // 2))
        return tuple(map(join, zip(*halves, strict=True)))

    def _scales(self, group: Lanes) -> list[Lanes | None]:
        """Return the block scales for each tile of tokens. A CTA's rows, or each half of them, lie in one block."""
        job, p, firsts = self.job, self.p, range(0, self.config.block_m, 8)
        if not job.blockwise:
            return [None] * len(firsts)
        token, block = (
            self.first_token + self._quad[1] * 2,
            job.weight_block_scale(p, self.first_row + (self._quad[0] & 1 if job.epilogue.gate else 0), group),
        )
        return [
            (job.activation_block_scale(p, token + constant([i, i + 1], i64), group) * block)[[0, 1, 0, 1]]
            for i in firsts
        ]

    def _place(self, warp: Lanes, token: Lanes | int, row: Lanes) -> Lanes:
        return (warp * self.config.warp_bytes + (token * self.config.pitch + row) * 4).to(i32)

    def _write_partials(self, tiles: Tiles) -> None:
        corners = product(range(0, self.config.block_n, 16), range(0, 8 * self._token_tiles, 8))
        for (first_row, first_token), tile in zip(corners, tiles, strict=True):
            for (lower, later), total in zip(product((0, 8), (0, 1)), tile, strict=True):
                token, row = self._quad[1] * 2 + first_token + later, self._quad[0] + first_row + lower
                shared.store(self._place(self.thread >> 5, token, row), total)

    def _finish(self, row: Lanes, channels: Channels, token: Lanes, _: None) -> None:
        epilogue, p, dtype = self.job.epilogue, self.p, i32 if self.job.exact else f32

        def total(token: Lanes | int) -> Lanes:
            def add(warp: Lanes, total: Lanes) -> Lanes:
                return total + shared.load(self._place(warp, token, row), dtype, epilogue.rows_per_output)

            return loop(constant(0, i64), p.warps, 1, add, constant([0] * epilogue.rows_per_output, dtype))[1]

        tokens = epilogue.tokens(p, self.first_token + token)
        acc = epilogue.subtract_zero_point(p, total(token), tokens, lambda: total(self.config.block_m))
        epilogue.store(p, self.first_token + token, self.first_row + row, epilogue.linear(acc, tokens, channels))


def _multiply_k_tile(cores: ByteMma, rows: Rows, columns: Rows, tiles: Tiles) -> Tiles:
    for word in range(0, 8, 2):
        own = slice(word, word + 2)
        a = [
            cores.operand(interleave(upper[own], lower[own]))
            for upper, lower in zip(rows[0::2], rows[1::2], strict=True)
        ]
        b = [cores.operand(column[own]) for column in columns]
        tiles = tuple(cores.multiply(*pair, tile) for pair, tile in zip(product(a, b), tiles, strict=True))
    return tiles


def schedule(job: Gemm, threads: int, block_m: int, block_n: int) -> Callable[..., None]:
    """A launch may have fewer `warps` than `threads` allows. CTAs with the same rows are neighbours."""
    config = ScaledFewTokensConfig(block_m, block_n)

    @traced
    def multiply(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        def run() -> None:
            first_token = job.routing.first_token(m_tile, block_m)
            _Cta(
                job, config, job.routing.tile_arguments(p, m_tile), n_tile * block_n, first_token, thread.to(i64)
            ).run()

        n_tile, m_tile = (n.to(i64) for n in divide(cta.to(u32), p.m_tiles))
        hopper.let_the_next_kernel_start()
        hopper.wait_for_the_kernel_ahead()
        branch(job.routing is not SORTED or m_tile < SORTED.m_tiles(p), run)

    def kernel(p: Arguments) -> None:
        multiply(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
