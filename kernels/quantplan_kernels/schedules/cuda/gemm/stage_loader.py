"""Filling the stages of the `mma.sync` GEMM: where a thread sits, and what it copies for each step."""

from collections.abc import Iterator
from functools import partial
from itertools import product, starmap
from typing import NamedTuple

from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.ptx import keep
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i32, i64, u16, u32
from quantplan_kernels.dsl.primitives import at_most, branch, lane_numbers, loop, where
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.column_order import pick, sources
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.gemm.mma_config import (
    CHUNK,
    PIECE,
    SPAN,
    SPAN_PIECES,
    SPAN_PITCH,
    TILE_ROWS,
    MmaConfig,
)
from quantplan_kernels.schedules.cuda.gemm.streaming import NOWHERE, Copy, Routes, Stream, split
from quantplan_kernels.schedules.cuda.team import WARP


class ThreadCoords(NamedTuple):
    """Where a thread is."""

    first_row: Lanes  # of its CTA, in the whole problem
    first_token: Lanes
    part: Lanes  # its CTA's number in the cluster
    first_step: Lanes
    end_step: Lanes
    thread: Lanes
    lane: Lanes  # in its warp
    row: Lanes  # its first, in the CTA; it has every eighth from there
    chunk: Lanes


def locate_thread(config: MmaConfig, p: Arguments, cta: Lanes, thread: Lanes) -> ThreadCoords:
    """CTAs with the same rows are neighbours, so that they share the cache."""
    thread = thread.to(i32)
    tile, part = split(cta.to(i32), config.split_k)
    row_tile, token_tile = (n.to(i64) for n in divide(tile.to(u32), p.token_tiles))
    first, end = (split((part + end) * p.steps.to(i32), config.split_k)[0] for end in (0, 1))
    warp, lane = split(thread, WARP)
    down, chunk = split(warp, config.warps_k)
    row = down * (config.warp_tiles * TILE_ROWS) + (lane >> 2)
    first_token = experts.first_token(p, token_tile, config.block_m)
    return ThreadCoords(row_tile * config.block_n, first_token, part, first, end, thread, lane, row, chunk)


class StageLoader(NamedTuple):
    """A CTA shares out the copying of weights and activations. Each thread fetches its own staged scales."""

    config: MmaConfig
    p: Arguments
    coords: ThreadCoords

    @property
    def weights(self) -> Stream:
        config, p, coords = self
        return Stream(
            p.weight + coords.first_row * p.row_bytes,
            at_most(p.n - coords.first_row, config.block_n).to(i32),
            p.row_bytes.to(i32),
            p.row_bytes,
            config.packed_bytes(config.block_k),
            config.alignment,
            config.block_n,
            config.row_pieces,
            config.threads,
            lambda row, piece: row * config.row_pitch + piece * PIECE,
        )

    @property
    def activations(self) -> Stream:
        config, p, coords = self

        def place(token: Lanes, piece: Lanes) -> Lanes:
            span, within = split(piece, SPAN_PIECES)
            chunk, quarter = split(span, 4)
            number = (chunk * config.block_m + token) * 4 + quarter
            return number * SPAN_PITCH + within * PIECE + config.activations_start

        return Stream(
            p.activation + experts.activation_row(p, coords.first_token) * (p.k + p.activation_gap) * 2,
            at_most(p.m - coords.first_token, config.block_m).to(i32),
            p.k.to(i32) * 2,
            (p.k + p.activation_gap) * 2,
            config.block_k * 2,
            PIECE,
            config.block_m,
            config.block_k * 2 // PIECE,
            config.threads,
            place,
        )

    def scale_place(self, turn: int, part: int) -> Lanes:
        """In a stage, of the scale for a part of the thread's span in the `turn`th of its rows."""
        config = self.config
        return config.scales_start + ((turn * config.scales + part) * config.threads + self.coords.thread) * 4

    def routes(self) -> tuple[Routes, ...]:
        """For weights, for activations and for scales."""
        _, p, coords = self

        def to_scale(turn: int, part: int) -> tuple[Lanes, Lanes]:
            row = at_most(coords.first_row + (coords.row + 8 * turn).to(i64), p.n - 1)
            index = row * p.k + self._scale_column(part).to(i64)
            return keep(index), keep(shared.address_of(self.scale_place(turn, part)))

        streams = self.weights, self.activations
        return *(stream.routes(coords.thread) for stream in streams), tuple(starmap(to_scale, self._scales()))

    def copies(self, routes: tuple[Routes, ...], step: Lanes, slot: Lanes) -> list[Copy]:
        """Those that put a step in a slot. They do nothing if there is no such step."""
        config, p, coords = self
        step, stage = step.to(i32), slot.to(i32) * config.stage_bytes
        done, wanted = step * config.block_k, step < coords.end_step

        def copy_scale(part: int, index: Lanes, destination: Lanes) -> None:
            present = where(done + self._scale_column(part) < p.k.to(i32), constant(4, i32), 0)
            source = WEIGHT_FORMATS[config.format].scale_address(p, index + done.to(u32).to(i64))
            shared.start_copy(where(wanted, stage, NOWHERE) + destination, source, 4, present)

        copies: list[Copy] = [
            *(partial(copy_scale, part, *route) for (_, part), route in zip(self._scales(), routes[2], strict=True)),
            *self.weights.copies(coords.thread, routes[0], step, stage, wanted),
        ]
        if not WEIGHT_FORMATS[config.format].reorders:
            return [*copies, *self.activations.copies(coords.thread, routes[1], step, stage, wanted)]
        copies += self.activations.copies(coords.thread, routes[1], step, stage, wanted & (p.column_order == 0))
        return [*copies, lambda: branch(wanted & (p.column_order != 0), partial(self._reorder, done, stage))]

    def _reorder(self, done: Lanes, stage: Lanes) -> None:
        """The activations of a step, element by element."""
        rows = self.activations

        def one_piece(piece: Lanes, _: None) -> None:
            def one_token(token: Lanes, _: None) -> None:
                picked = pick(rows.address + token.to(i64) * rows.pitch, columns, u16)
                shared.store(stage + rows.place(token, piece), picked.view(u32))

            columns = sources(self.p, (done + 8 * piece).to(i64) + lane_numbers(8, i64))
            loop(constant(0, i32), rows.rows, 1, one_token, None)

        loop(self.coords.thread, rows.row_pieces, rows.threads, one_piece, None)

    def _scales(self) -> Iterator[tuple[int, int]]:
        return product(range(2 * self.config.warp_tiles), range(self.config.scales))

    def _scale_column(self, part: int) -> Lanes:
        return self.coords.chunk * CHUNK + (self.coords.lane & 3) * SPAN + part * SPAN // self.config.scales
