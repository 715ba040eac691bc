"""Products on the tensor cores, with packed rows streamed through shared memory and decoded in registers.

Weights are the instruction's 16 rows and tokens its 8 columns. Four threads share a row, and each supplies a quarter
of the terms. Which quarter does not matter as long as the activations agree, so each takes a span of neighbours, just
as they lie in the checkpoint. `weights/staging.py` has the sizes, and `feeding.py` the copies.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, product
from operator import add
from typing import Any, TypeAlias

from numba import cuda

from quantplan_kernels.cuda import hopper, shared
from quantplan_kernels.cuda.feeding import Feed, Seat, take_seat
from quantplan_kernels.cuda.fragments import Halves
from quantplan_kernels.cuda.streaming import Copy, Routes, split
from quantplan_kernels.cuda.team import barrier
from quantplan_kernels.jobs.product import Product
from quantplan_kernels.jobs.weights import GgufWeights
from quantplan_kernels.lanes import Lanes, constant, f32, i32, i64, interleave, join, u32
from quantplan_kernels.primitives import at_most, branch, loop, where
from quantplan_kernels.target import target
from quantplan_kernels.tracing import Arguments, traced
from quantplan_kernels.weights.blocks import Bytes
from quantplan_kernels.weights.offsets import Offset
from quantplan_kernels.weights.staging import PIECE, SPAN, SPAN_PIECES, SPAN_PITCH, TILE_ROWS, TILE_TOKENS, Staging

Sums: TypeAlias = tuple[Lanes, ...]  # four lanes for each tile of rows and each tile of tokens


@dataclass(frozen=True)
class Pipeline:
    job: Product
    layout: Staging

    @property
    def halves(self) -> Halves:
        return Halves(self.job.element)

    def fetch(self, p: Arguments, seat: Seat, routes: tuple[Routes, ...], step: Lanes, slot: Lanes) -> None:
        _start(Feed(self.layout, p, seat).copies(routes, step, slot))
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

    def advance(
        self, p: Arguments, seat: Seat, routes: tuple[Routes, ...], step: Lanes, slot: Lanes, vacant: Lanes, sums: Sums
    ) -> Sums:
        """Multiply the stage in `slot`, and meanwhile refill the `vacant` one."""
        layout, feed, stage = self.layout, Feed(self.layout, p, seat), slot.to(i32) * self.layout.stage_bytes
        shared.wait_for_groups(layout.stages - 2)
        barrier()  # the stage is full, and everyone has left the last
        copies = feed.copies(routes, step + (layout.stages - 1), vacant)
        batch, waiting = -(-len(copies) // layout.batches), iter(copies)
        _start(islice(waiting, batch))
        spans = [self._span(feed, step.to(i32), stage, turn) for turn in range(2 * layout.tiles)]
        tiles = [interleave(upper, lower) for upper, lower in zip(spans[::2], spans[1::2], strict=True)]
        lane = seat.lane
        if layout.tokens == TILE_TOKENS:  # threads with no token read the first, which costs no turn of their own
            lane = where(lane >> 2 < feed.activations.rows, lane, lane & 3)
        first = stage + layout.activations_start + (seat.chunk * (4 * layout.tokens) + lane) * SPAN_PITCH
        starts = [first + token * 4 * SPAN_PITCH for token in range(0, layout.tokens, TILE_TOKENS)]
        for piece in range(SPAN_PIECES):
            activations = [shared.load(start + piece * PIECE, u32, 4) for start in starts]
            for half in range(2):
                at = 8 * piece + 4 * half
                sums = tuple(
                    self.halves.multiply(weights[at : at + 4], x[2 * half : 2 * half + 2], total)
                    for (weights, x), total in zip(product(tiles, activations), sums, strict=True)
                )
            _start(islice(waiting, batch))
        shared.close_group()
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
        loop(seat.thread, Feed(layout, p, seat).activations.rows * share, layout.threads, output, None)
        branch(layout.parts > 1, hopper.cluster_barrier)

    def _span(self, feed: Feed, step: Lanes, stage: Lanes, turn: int) -> Lanes:
        """The thread's weights in the `turn`th of its rows."""
        layout, weights, seat, row = self.layout, self.job.weights, feed.seat, feed.seat.row + 8 * turn
        start = stage + row * layout.row_pitch + feed.weights.skew(row, step)
        source = Bytes(start + seat.chunk * layout.chunk_bytes, layout.alignment, shared.load)
        first = Offset((seat.lane & 3).to(u32), SPAN)
        if isinstance(weights, GgufWeights):
            return join([self.halves.of_run(run) for run in weights.format.runs(source, first, SPAN)])
        words, table = source.read(first // 2, SPAN // 2), layout.table_start + seat.lane * 4
        scales = [shared.load(stage + feed.scale_place(turn, part), f32) for part in range(layout.scales)]
        return join([self.halves.of_nf4(x, scales[i * len(scales) // len(words)], table) for i, x in enumerate(words)])


def _start(copies: Iterable[Copy]) -> None:
    for copy in copies:
        copy()


def schedule(job: Product, threads: int, **sizes: Any) -> Callable[..., None]:
    """While a block multiplies one stage, the copies into all the others are under way."""
    pipeline = Pipeline(job, Staging(**sizes))
    stages = pipeline.layout.stages
    find_seat, fetch = traced(partial(take_seat, pipeline.layout)), traced(pipeline.fetch)
    find_routes = traced(lambda p, seat: Feed(pipeline.layout, p, seat).routes())
    begin, advance, finish = traced(pipeline.begin), traced(pipeline.advance), traced(pipeline.finish)

    def kernel(p: Arguments) -> None:
        seat = find_seat(p, cuda.blockIdx.x, cuda.threadIdx.x)
        routes = find_routes(p, seat)
        sums = begin(seat)
        for slot in range(stages - 1):
            fetch(p, seat, routes, seat.first_step + slot, slot)
        slot, vacant = 0, stages - 1
        for step in range(seat.first_step, seat.end_step):
            sums = advance(p, seat, routes, step, slot, vacant, sums)
            slot, vacant = slot + 1 if slot < stages - 1 else 0, slot
        finish(p, seat, sums)

    return kernel
