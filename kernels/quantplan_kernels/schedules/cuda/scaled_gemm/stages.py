"""Which tiles a CTA of the tiled GEMM takes, and how their codes reach its stages.

On Hopper one thread asks TMA for them, and on other cards a warpgroup copies them with `cp.async`. Rows that do not
start on 16 bytes are read byte by byte, which is several times slower. An expert's tokens are scattered, so threads
copy those on every card.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from quantplan_kernels.dsl.cuda import shared, tma
from quantplan_kernels.dsl.cuda.ring import Turn
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i32, i64, u32
from quantplan_kernels.dsl.primitives import branch, loop, where
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.scaled_gemm import GROUP, ScaledGemm
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.gemm.mma_config import PIECE
from quantplan_kernels.schedules.cuda.gemm.persistent.config import PANEL_PITCH, WARPGROUP, swizzled
from quantplan_kernels.schedules.cuda.gemm.streaming import split
from quantplan_kernels.schedules.cuda.scaled_gemm.codes import piece_by_bytes
from quantplan_kernels.schedules.cuda.scaled_gemm.config import TiledConfig

T = TypeVar("T")

_ROWS_AT_ONCE = WARPGROUP * PIECE // GROUP


class Tile(NamedTuple):
    p: Arguments  # as its expert's GEMM has them
    first_token: Lanes
    first_row: Lanes


class Worker(NamedTuple):
    """A CTA that stays on its SM."""

    job: ScaledGemm
    config: TiledConfig
    p: Arguments
    number: Lanes  # of its cluster
    rank: Lanes  # within that

    @property
    def by_tma(self) -> Lanes | bool:
        return self.config.hopper and not experts.is_routed(self.p) and self.job.is_aligned(self.p, PIECE)

    def each_tile(self, visit: Callable[[Tile, Turn], Turn]) -> None:
        """Tiles are numbered down a band of tokens, which stays in L2 while all the weights meet it."""
        _, config, p, number, rank = self

        def one(tile: Lanes, turn: Turn) -> Turn:
            band, rest = divide(tile.to(u32), p.band_tiles)
            is_last, in_whole, in_last = (
                band == p.last_band.to(u32),
                divide(rest, p.height),
                divide(rest, p.last_height),
            )
            across, down = (where(is_last, *both).to(i32) for both in zip(in_last, in_whole, strict=True))
            down += band.to(i32) * p.height.value.to(i32)
            return visit(Tile(p, (down * config.cluster + rank) * config.block_m, across * config.block_n), turn)

        def of_an_expert(tile: Lanes, turn: Turn) -> Turn:
            down, across = (n.to(i32) for n in divide(tile.to(u32), p.row_tiles))
            return visit(Tile(experts.of_tile(p, down), down * config.block_m, across * config.block_n), turn)

        tiles, visit_one = (
            (experts.tile_count(p) * p.row_tiles.value, of_an_expert) if experts.is_routed(p) else (p.tiles, one)
        )
        loop(number, tiles.to(i32), p.workers.to(i32), visit_one, Turn.first())

    def each_step(self, visit: Callable[[Lanes, T], T], state: T) -> T:
        return loop(constant(0, i32), self.p.groups.to(i32), 1, visit, state)[1]

    def load(self, thread: Lanes) -> None:
        """For the warpgroup that loads."""

        def by_threads() -> None:
            in_place = (experts.is_routed(self.p) or not self.config.hopper) and self.job.is_aligned(self.p, PIECE)
            branch(
                in_place,
                lambda: self._fill(partial(self._copy, thread)),
                lambda: self._fill(partial(self._gather, thread)),
            )
            shared.finish_copies()

        branch(self.by_tma, lambda: branch(thread == 0, lambda: self._fill(self._ask_tma)), by_threads)

    def _fill(self, fill: Callable[[Tile, Lanes, Turn], None]) -> None:
        def one(tile: Tile, step: Lanes, turn: Turn) -> Turn:
            self.config.ring.wait_until_empty(turn)
            fill(tile, step, turn)
            return self.config.ring.after(turn)

        self.each_tile(lambda tile, turn: self.each_step(partial(one, tile), turn))

    def _ask_tma(self, tile: Tile, step: Lanes, turn: Turn) -> None:
        """Each CTA of a cluster fetches its part of the weights for all. Those that are read once soon leave L2."""
        config, ring, word = self.config, self.config.ring, step * (GROUP // 4)
        rows = config.block_n + self.p.box_tokens.to(i32)
        stage, full = shared.address_of(ring.stage(turn)), ring.filled_by_tma(turn, rows * PANEL_PITCH)
        part, usual = self.rank * (config.block_n // config.cluster), tma.eviction_policy("unchanged")
        tma.copy_box(stage, tma.tensor_map(0), word, tile.first_token, full, usual)
        policy = where(self.p.m <= config.block_m * config.cluster, tma.eviction_policy("first"), usual)
        weights = stage + config.weights_start + part * PANEL_PITCH
        tma.copy_box(weights, tma.tensor_map(1), word, tile.first_row + part, full, policy, config.cluster)

    def _copy(self, thread: Lanes, tile: Tile, step: Lanes, turn: Turn) -> None:
        (first, piece), ring = split(thread, GROUP // PIECE), self.config.ring
        column = (step * GROUP + piece * PIECE).to(i64)
        inside = column < self.p.k
        present, column = where(inside, constant(PIECE, i32), 0), where(inside, column, 0)
        for start, count, address in self._matrices(tile):
            place = shared.address_of(ring.stage(turn) + start + swizzled(first, piece))
            for further in range(0, count, _ROWS_AT_ONCE):
                shared.start_copy(place + further * PANEL_PITCH, address(first + further) + column, PIECE, present)
        ring.filled_once_copied(turn)

    def _gather(self, thread: Lanes, tile: Tile, step: Lanes, turn: Turn) -> None:
        (first, piece), ring = split(thread, GROUP // PIECE), self.config.ring

        def one(start: int, address: Callable[[Lanes], Lanes], row: Lanes, _: None) -> None:
            words = piece_by_bytes(address(row), step * GROUP + piece * PIECE, self.p.k.to(i32))
            shared.store(ring.stage(turn) + start + swizzled(row, piece), words)

        for start, count, address in self._matrices(tile):
            loop(first, count, _ROWS_AT_ONCE, partial(one, start, address), None)
        branch(self.config.hopper, tma.publish_to_async)
        ring.filled(turn)

    def _matrices(self, tile: Tile) -> list[tuple[int, int, Callable[[Lanes], Lanes]]]:
        """For each: its place in a stage, its rows there, and the address of such a row."""
        job, config, p = self.job, self.config, tile.p
        return [
            (0, config.block_m, lambda row: job.activation_row(p, (tile.first_token + row).to(i64))),
            (config.weights_start, config.block_n, lambda row: job.weight_row(p, (tile.first_row + row).to(i64))),
        ]
