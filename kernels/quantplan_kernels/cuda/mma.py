"""Products on the tensor cores, with packed rows streamed through shared memory and decoded in registers.

Weights are the instruction's 16 rows and tokens its 8 columns. Four threads share a row, and each supplies a quarter
of the terms. Which quarter does not matter as long as the activations agree, so each takes a span of neighbours, just
as they lie in the checkpoint. `weights/staging.py` has the sizes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product, starmap
from operator import add
from typing import Any, NamedTuple, TypeAlias

from numba import cuda

from quantplan_kernels.blocks import divide
from quantplan_kernels.cuda import hopper, shared
from quantplan_kernels.cuda.fragments import Halves
from quantplan_kernels.cuda.streaming import Routes, Stream, keep, split
from quantplan_kernels.cuda.team import WARP, barrier
from quantplan_kernels.jobs.product import Product
from quantplan_kernels.jobs.weights import GgufWeights, absmax_address
from quantplan_kernels.lanes import Lanes, constant, f32, i32, i64, interleave, join, u32
from quantplan_kernels.primitives import at_most, branch, loop, where
from quantplan_kernels.target import target
from quantplan_kernels.tracing import Arguments, traced
from quantplan_kernels.weights.blocks import Bytes
from quantplan_kernels.weights.offsets import Offset
from quantplan_kernels.weights.staging import CHUNK, PIECE, SPAN, SPAN_PITCH, TILE_ROWS, TILE_TOKENS, Staging

Sums: TypeAlias = tuple[Lanes, ...]  # four lanes for each tile of rows and each tile of tokens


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


@dataclass(frozen=True)
class Pipeline:
    job: Product
    layout: Staging

    @property
    def halves(self) -> Halves:
        return Halves(self.job.element)

    def seat(self, p: Arguments, block: Lanes, thread: Lanes) -> Seat:
        """Blocks with the same rows are neighbours, so that they share the cache."""
        layout, thread = self.layout, thread.to(i32)
        tile, part = split(block.to(i32), layout.parts)
        row_tile, token_tile = (n.to(i64) for n in divide(tile.to(u32), p.token_tiles))
        steps = [split((part + end) * p.steps.to(i32), layout.parts)[0] for end in (0, 1)]
        warp, lane = split(thread, WARP)
        down, chunk = split(warp, layout.across)
        row = down * (layout.tiles * TILE_ROWS) + (lane >> 2)
        return Seat(
            row_tile * layout.rows, token_tile * layout.tokens, part, steps[0], steps[1], thread, lane, row, chunk
        )

    def routes(self, p: Arguments, seat: Seat) -> tuple[Routes, ...]:
        """For weights, for activations, and for NF4's scales, of which each thread fetches its own."""

        def to_scale(turn: int, part: int) -> tuple[Lanes, Lanes]:
            row = at_most(seat.first_row + (seat.row + 8 * turn).to(i64), p.n - 1)
            index = row * p.k + self._scale_column(seat, part).to(i64)
            return keep(index), keep(shared.address_of(self._scale_place(seat, turn, part)))

        streams = self._weights(p, seat), self._activations(p, seat)
        return *(stream.routes(seat.thread) for stream in streams), tuple(starmap(to_scale, self._scales))

    def fetch(self, p: Arguments, seat: Seat, routes: tuple[Routes, ...], step: Lanes, slot: Lanes) -> None:
        """Begin the copies for a step, if there is such a step."""
        step, stage = step.to(i32), slot.to(i32) * self.layout.stage_bytes
        done = step * self.layout.columns

        def copy() -> None:
            self._weights(p, seat).copy(seat.thread, routes[0], step, stage)
            for (_, part), (index, destination) in zip(self._scales, routes[2], strict=True):
                present = where(done + self._scale_column(seat, part) < p.k.to(i32), constant(4, i32), 0)
                shared.start_copy(stage + destination, absmax_address(p, index + done.to(u32).to(i64)), 4, present)
            self._activations(p, seat).copy(seat.thread, routes[1], step, stage)

        branch(step < seat.end_step, copy)
        shared.close_group()

    def begin(self, seat: Seat) -> Sums:
        """Fill NF4's table. From sm_90 on, the kernel ahead may still be running meanwhile."""
        layout, overlaps = self.layout, target().sm >= 90
        if overlaps:
            hopper.let_the_next_kernel_start()

        def fill(piece: Lanes) -> None:
            shared.store(layout.table_start + piece * PIECE, self.halves.nf4_pair((piece >> 3).to(u32))[[0] * 4])

        for first in range(0, (layout.shared_bytes - layout.table_start) // PIECE, layout.threads):
            fill(at_most(seat.thread + first, 256 * 8 - 1) if first + layout.threads > 256 * 8 else seat.thread + first)
        if overlaps:
            hopper.wait_for_the_kernel_ahead()
        return (constant([0] * 4, f32),) * (layout.tiles * layout.tokens // TILE_TOKENS)

    def arrive(self) -> None:
        """Wait until the next stage is full, and everyone has left the last."""
        shared.wait_for_groups(self.layout.stages - 2)
        barrier()

    def multiply(self, p: Arguments, seat: Seat, step: Lanes, slot: Lanes, sums: Sums) -> Sums:
        layout, stage = self.layout, slot.to(i32) * self.layout.stage_bytes
        spans = [self._span(p, seat, step.to(i32), stage, turn) for turn in range(2 * layout.tiles)]
        tiles = [interleave(upper, lower) for upper, lower in zip(spans[::2], spans[1::2], strict=True)]
        lane = seat.lane
        if layout.tokens == TILE_TOKENS:  # threads with no token read the first, which costs no turn of their own
            lane = where(lane >> 2 < self._activations(p, seat).rows, lane, lane & 3)
        first = stage + layout.activations_start + (seat.chunk * (4 * layout.tokens) + lane) * SPAN_PITCH
        starts = [first + token * 4 * SPAN_PITCH for token in range(0, layout.tokens, TILE_TOKENS)]
        for piece in range(2 * SPAN // PIECE):
            activations = [shared.load(start + piece * PIECE, u32, 4) for start in starts]
            for half in range(2):
                at = 8 * piece + 4 * half
                sums = tuple(
                    self.halves.multiply(weights[at : at + 4], x[2 * half : 2 * half + 2], total)
                    for (weights, x), total in zip(product(tiles, activations), sums, strict=True)
                )
        return sums

    def finish(self, p: Arguments, seat: Seat, sums: Sums) -> None:
        """A block lays out its sums where its stages were, then adds up its share of the rows in a fixed order."""
        layout, share = self.layout, self.layout.rows // self.layout.parts

        def place(chunk: Lanes | int, token: Lanes, row: Lanes) -> Lanes:
            return ((chunk * layout.tokens + token) * (layout.rows + 4) + row) * 4

        def term(part: int, offset: Lanes) -> Lanes:
            if layout.parts == 1:
                return shared.load(offset, f32)
            return hopper.load_from(constant(part, i32), shared.address_of(offset), f32)

        def output(number: Lanes, _: None) -> None:
            token, row = split(number, share)
            row += seat.part * share
            sources = product(range(layout.parts), range(layout.across))
            total = reduce(add, [term(part, place(chunk, token, row)) for part, chunk in sources])
            self.job.finish(p, seat.first_token + token.to(i64), seat.first_row + row.to(i64), total)

        barrier()
        corners = product(range(0, layout.tiles * TILE_ROWS, TILE_ROWS), range(0, layout.tokens, TILE_TOKENS))
        for (row, token), tile in zip(corners, sums, strict=True):
            for (down, across), total in zip(product((0, 8), (0, 1)), tile, strict=True):
                shared.store(place(seat.chunk, (seat.lane & 3) * 2 + token + across, seat.row + row + down), total)
        branch(layout.parts > 1, hopper.publish_shared_memory, barrier)
        loop(seat.thread, self._activations(p, seat).rows * share, layout.threads, output, None)
        branch(layout.parts > 1, hopper.cluster_barrier)

    def _weights(self, p: Arguments, seat: Seat) -> Stream:
        layout = self.layout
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

    def _activations(self, p: Arguments, seat: Seat) -> Stream:
        layout = self.layout

        def place(token: Lanes, piece: Lanes) -> Lanes:
            span, within = split(piece, 2 * SPAN // PIECE)
            chunk, quarter = split(span, 4)
            return (
                ((chunk * layout.tokens + token) * 4 + quarter) * SPAN_PITCH + within * PIECE + layout.activations_start
            )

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

    def _scale_place(self, seat: Seat, turn: int, part: int) -> Lanes:
        layout = self.layout
        return layout.scales_start + ((turn * layout.scales + part) * layout.threads + seat.thread) * 4

    @property
    def _scales(self) -> list[tuple[int, int]]:
        """Each of a thread's rows, with each part of its span that has an `absmax`."""
        return [*product(range(2 * self.layout.tiles), range(self.layout.scales))]

    def _scale_column(self, seat: Seat, part: int) -> Lanes:
        return seat.chunk * CHUNK + (seat.lane & 3) * SPAN + part * SPAN // self.layout.scales

    def _span(self, p: Arguments, seat: Seat, step: Lanes, stage: Lanes, turn: int) -> Lanes:
        """The thread's weights in the `turn`th of its rows."""
        layout, weights, row = self.layout, self.job.weights, seat.row + 8 * turn
        start = stage + row * layout.row_pitch + self._weights(p, seat).skew(row, step)
        source = Bytes(start + seat.chunk * layout.packed_bytes(CHUNK), layout.alignment, shared.load)
        first = Offset((seat.lane & 3).to(u32), SPAN)
        if isinstance(weights, GgufWeights):
            return join([self.halves.of_run(run) for run in weights.format.runs(source, first, SPAN)])
        words, table = source.read(first // 2, SPAN // 2), layout.table_start + seat.lane * 4
        size = len(words) // layout.scales
        scales = [shared.load(stage + self._scale_place(seat, turn, part), f32) for part in range(layout.scales)]
        return join([self.halves.of_nf4(words[i * size : (i + 1) * size], s, table) for i, s in enumerate(scales)])


def schedule(job: Product, threads: int, **sizes: Any) -> Callable[..., None]:
    """While a block multiplies one stage, the copies into all the others are under way."""
    pipeline = Pipeline(job, Staging(**sizes))
    stages = pipeline.layout.stages
    take_seat, find_routes, fetch = traced(pipeline.seat), traced(pipeline.routes), traced(pipeline.fetch)
    begin, arrive = traced(pipeline.begin), traced(pipeline.arrive)
    multiply, finish = traced(pipeline.multiply), traced(pipeline.finish)

    def kernel(p: Arguments) -> None:
        seat = take_seat(p, cuda.blockIdx.x, cuda.threadIdx.x)
        routes = find_routes(p, seat)
        sums = begin(seat)
        for slot in range(stages - 1):
            fetch(p, seat, routes, seat.first_step + slot, slot)
        slot, vacant = 0, stages - 1
        for step in range(seat.first_step, seat.end_step):
            arrive()
            fetch(p, seat, routes, step + stages - 1, vacant)
            sums = multiply(p, seat, step, slot, sums)
            slot, vacant = slot + 1 if slot < stages - 1 else 0, slot
        finish(p, seat, sums)

    return kernel
