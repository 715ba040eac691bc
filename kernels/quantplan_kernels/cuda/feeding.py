"""Filling the stages of the tensor-core product: where a thread sits, and what it copies for each step."""

from collections.abc import Iterator
from functools import partial
from itertools import product, starmap
from typing import NamedTuple

from quantplan_kernels.blocks import divide
from quantplan_kernels.cuda import shared
from quantplan_kernels.cuda.streaming import NOWHERE, Copy, Routes, Stream, keep, split
from quantplan_kernels.cuda.team import WARP
from quantplan_kernels.jobs.weights import absmax_address
from quantplan_kernels.lanes import Lanes, constant, i32, i64, u32
from quantplan_kernels.primitives import at_most, where
from quantplan_kernels.tracing import Arguments
from quantplan_kernels.weights.staging import CHUNK, PIECE, SPAN, SPAN_PIECES, SPAN_PITCH, TILE_ROWS, Staging


class Seat(NamedTuple):
    """Where a thread is."""

    first_row: Lanes  # of its block, in the whole problem
    first_token: Lanes
    part: Lanes  # its block's number in the cluster
    first_step: Lanes
    end_step: Lanes
    thread: Lanes
    lane: Lanes  # in its warp
    row: Lanes  # its first, in the block; it has every eighth from there
    chunk: Lanes


def take_seat(layout: Staging, p: Arguments, block: Lanes, thread: Lanes) -> Seat:
    """Blocks with the same rows are neighbours, so that they share the cache."""
    thread = thread.to(i32)
    tile, part = split(block.to(i32), layout.parts)
    row_tile, token_tile = (n.to(i64) for n in divide(tile.to(u32), p.token_tiles))
    first, end = (split((part + end) * p.steps.to(i32), layout.parts)[0] for end in (0, 1))
    warp, lane = split(thread, WARP)
    down, chunk = split(warp, layout.across)
    row = down * (layout.tiles * TILE_ROWS) + (lane >> 2)
    return Seat(row_tile * layout.rows, token_tile * layout.tokens, part, first, end, thread, lane, row, chunk)


class Feed(NamedTuple):
    """A block shares out the copying of weights and activations. Each thread fetches its own scales of NF4."""

    layout: Staging
    p: Arguments
    seat: Seat

    @property
    def weights(self) -> Stream:
        layout, p, seat = self
        return Stream(
            p.weight + seat.first_row * p.row_bytes,
            at_most(p.n - seat.first_row, layout.rows).to(i32),
            p.row_bytes.to(i32),
            layout.packed_bytes(layout.columns),
            layout.alignment,
            layout.rows,
            layout.row_pieces,
            layout.threads,
            lambda row, piece: row * layout.row_pitch + piece * PIECE,
        )

    @property
    def activations(self) -> Stream:
        layout, p, seat = self

        def place(token: Lanes, piece: Lanes) -> Lanes:
            span, within = split(piece, SPAN_PIECES)
            chunk, quarter = split(span, 4)
            number = (chunk * layout.tokens + token) * 4 + quarter
            return number * SPAN_PITCH + within * PIECE + layout.activations_start

        return Stream(
            p.activation + seat.first_token * p.k * 2,
            at_most(p.m - seat.first_token, layout.tokens).to(i32),
            p.k.to(i32) * 2,
            layout.columns * 2,
            PIECE,
            layout.tokens,
            layout.columns * 2 // PIECE,
            layout.threads,
            place,
        )

    def scale_place(self, turn: int, part: int) -> Lanes:
        """In a stage, of the `absmax` for a part of the thread's span in the `turn`th of its rows."""
        layout = self.layout
        return layout.scales_start + ((turn * layout.scales + part) * layout.threads + self.seat.thread) * 4

    def routes(self) -> tuple[Routes, ...]:
        """For weights, for activations and for scales."""
        _, p, seat = self

        def to_scale(turn: int, part: int) -> tuple[Lanes, Lanes]:
            row = at_most(seat.first_row + (seat.row + 8 * turn).to(i64), p.n - 1)
            index = row * p.k + self._scale_column(part).to(i64)
            return keep(index), keep(shared.address_of(self.scale_place(turn, part)))

        streams = self.weights, self.activations
        return *(stream.routes(seat.thread) for stream in streams), tuple(starmap(to_scale, self._scales()))

    def copies(self, routes: tuple[Routes, ...], step: Lanes, slot: Lanes) -> list[Copy]:
        """Those that put a step in a slot. They do nothing if there is no such step."""
        layout, p, seat = self
        step, stage = step.to(i32), slot.to(i32) * layout.stage_bytes
        done, wanted = step * layout.columns, step < seat.end_step

        def copy_scale(part: int, index: Lanes, destination: Lanes) -> None:
            present = where(done + self._scale_column(part) < p.k.to(i32), constant(4, i32), 0)
            source = absmax_address(p, index + done.to(u32).to(i64))
            shared.start_copy(where(wanted, stage, NOWHERE) + destination, source, 4, present)

        return [
            *(partial(copy_scale, part, *route) for (_, part), route in zip(self._scales(), routes[2], strict=True)),
            *self.weights.copies(seat.thread, routes[0], step, stage, wanted),
            *self.activations.copies(seat.thread, routes[1], step, stage, wanted),
        ]

    def _scales(self) -> Iterator[tuple[int, int]]:
        return product(range(2 * self.layout.tiles), range(self.layout.scales))

    def _scale_column(self, part: int) -> Lanes:
        return self.seat.chunk * CHUNK + (self.seat.lane & 3) * SPAN + part * SPAN // self.layout.scales
