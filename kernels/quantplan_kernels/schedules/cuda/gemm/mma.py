"""The GEMM on `mma.sync`, with packed rows streamed through shared memory and decoded in registers.

Weights are the instruction's 16 rows and tokens its 8 columns. Four threads share a row, and each supplies a quarter
of the terms. Which quarter does not matter as long as the activations agree, so each takes a span of neighbours, just
as they lie in the checkpoint. `mma_config.py` has the sizes, and `stage_loader.py` the copies.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice, product
from operator import add
from typing import Any, TypeAlias

from numba import cuda

from quantplan_kernels.dsl.cuda import hopper, mma, shared
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, i64, interleave, join, u32
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import branch, loop, where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.half2 import Half2
from quantplan_kernels.formats.weights.format import Span
from quantplan_kernels.formats.weights.row_scaled import Scale, StoredScales
from quantplan_kernels.formats.weights.runs import Bytes
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.schedules.cuda.gemm.mma_config import (
    CHUNK,
    PIECE,
    SPAN,
    SPAN_PIECES,
    SPAN_PITCH,
    TILE_ROWS,
    TILE_TOKENS,
    MmaConfig,
)
from quantplan_kernels.schedules.cuda.gemm.stage_loader import StageLoader, ThreadCoords, locate_thread
from quantplan_kernels.schedules.cuda.gemm.streaming import (
    Copy,
    Routes,
    decode_unstaged,
    fill_table,
    find_unstaged,
    load_unstaged,
    split,
)
from quantplan_kernels.schedules.cuda.team import barrier

Sums: TypeAlias = tuple[Lanes, ...]  # four lanes for each tile of rows and each tile of tokens


@dataclass(frozen=True)
class Pipeline:
    job: Gemm
    config: MmaConfig

    @property
    def half2(self) -> Half2:
        return Half2(self.job.element)

    def fetch(self, p: Arguments, coords: ThreadCoords, routes: tuple[Routes, ...], step: Lanes, slot: Lanes) -> None:
        _start(StageLoader(self.config, p, coords).copies(routes, step, slot))
        shared.close_group()

    def begin(self, coords: ThreadCoords) -> Sums:
        """Fill the format's table. From sm_90 on, the kernel ahead may still be running meanwhile."""
        config = self.config
        hopper.let_the_next_kernel_start()
        fill_table(self.job.weights, self.half2, config.table_start, coords.thread, config.threads)
        hopper.wait_for_the_kernel_ahead()
        return (constant([0] * 4, f32),) * (config.warp_tiles * config.block_m // TILE_TOKENS)

    def advance(
        self,
        p: Arguments,
        coords: ThreadCoords,
        routes: tuple[Routes, ...],
        step: Lanes,
        slot: Lanes,
        vacant: Lanes,
        sums: Sums,
        starts: Lanes,
        stored: StoredScales,
    ) -> tuple[Sums, StoredScales]:
        """Multiply the stage in `slot`. Meanwhile refill the `vacant` one, and load the next step's scales."""
        config, loader, stage = self.config, StageLoader(self.config, p, coords), slot.to(i32) * self.config.stage_bytes
        unstaged = decode_unstaged(self.job.weights, stored, 2 * config.warp_tiles)
        stored = self.load_scales(p, coords, starts, step + 1)
        shared.wait_for_groups(config.num_stages - 2)
        barrier()  # the stage is full, and everyone has left the last
        copies = loader.copies(routes, step + (config.num_stages - 1), vacant)
        batch, waiting = -(-len(copies) // config.batches), iter(copies)
        _start(islice(waiting, batch))
        spans = [self._span(loader, step.to(i32), stage, turn, scales) for turn, scales in enumerate(unstaged)]
        tiles = [interleave(upper, lower) for upper, lower in zip(spans[::2], spans[1::2], strict=True)]
        lane = coords.lane
        if config.block_m == TILE_TOKENS:  # threads with no token read the first, which costs no turn of their own
            lane = where(lane >> 2 < loader.activations.rows, lane, lane & 3)
        first = stage + config.activations_start + (coords.chunk * (4 * config.block_m) + lane) * SPAN_PITCH
        spans_at = [first + token * 4 * SPAN_PITCH for token in range(0, config.block_m, TILE_TOKENS)]
        for piece in range(SPAN_PIECES):
            activations = [shared.load(start + piece * PIECE, u32, 4) for start in spans_at]
            for half in range(2):
                at = 8 * piece + 4 * half
                sums = tuple(
                    mma.multiply(self.job.element, weights[at : at + 4], x[2 * half : 2 * half + 2], total)
                    for (weights, x), total in zip(product(tiles, activations), sums, strict=True)
                )
            _start(islice(waiting, batch))
        shared.close_group()
        return sums, stored

    def finish(self, p: Arguments, coords: ThreadCoords, sums: Sums) -> None:
        """A CTA lays out its sums where its stages were, then adds up its share of the rows in a fixed order."""
        config, share = self.config, self.config.block_n // self.config.split_k

        def place(chunk: Lanes | int, token: Lanes, row: Lanes) -> Lanes:
            return ((chunk * config.block_m + token) * (config.block_n + 4) + row) * 4

        def term(part: int, offset: Lanes) -> Lanes:
            if config.split_k == 1:
                return shared.load(offset, f32)
            return hopper.load_from(constant(part, i32), shared.address_of(offset), f32)

        def output(number: Lanes, _: None) -> None:
            token, row = split(number, share)
            row += coords.part * share
            sources = product(range(config.split_k), range(config.warps_k))
            total = reduce(add, [term(part, place(chunk, token, row)) for part, chunk in sources])
            self.job.finish(p, coords.first_token + token.to(i64), coords.first_row + row.to(i64), total)

        barrier()
        corners = product(range(0, config.warp_tiles * TILE_ROWS, TILE_ROWS), range(0, config.block_m, TILE_TOKENS))
        for (row, token), tile in zip(corners, sums, strict=True):
            for (down, across), total in zip(product((0, 8), (0, 1)), tile, strict=True):
                shared.store(
                    place(coords.chunk, (coords.lane & 3) * 2 + token + across, coords.row + row + down), total
                )
        branch(config.split_k > 1, hopper.publish_shared_memory, barrier)
        loop(coords.thread, StageLoader(config, p, coords).activations.rows * share, config.threads, output, None)
        branch(config.split_k > 1, hopper.cluster_barrier)

    def find_scales(self, p: Arguments, coords: ThreadCoords) -> Lanes:
        rows = coords.first_row.to(i32) + coords.row + constant(range(0, self.config.warp_tiles * TILE_ROWS, 8), i32)
        return find_unstaged(self.job.weights, p, rows)

    def load_scales(self, p: Arguments, coords: ThreadCoords, starts: Lanes, step: Lanes) -> StoredScales:
        column = step.to(i32) * self.config.block_k + coords.chunk * CHUNK + (coords.lane & 3) * SPAN
        return load_unstaged(self.job.weights, p, starts, column)

    def _span(self, loader: StageLoader, step: Lanes, stage: Lanes, turn: int, unstaged: Sequence[Scale]) -> Lanes:
        """The thread's weights in the `turn`th of its rows."""
        config, weights, coords, row = self.config, self.job.weights, loader.coords, loader.coords.row + 8 * turn
        start = stage + row * config.row_pitch + loader.weights.skew(row, step)
        source = Bytes(start + coords.chunk * config.chunk_bytes, config.alignment, shared.load)
        first = Offset((coords.lane & 3).to(u32), SPAN)
        scales = [shared.load(stage + loader.scale_place(turn, part), f32) for part in range(config.scales)]
        span = Span(source, first, SPAN, unstaged or scales, config.table_start + coords.lane * 4)
        return join([*weights.pairs(self.half2, span)])


def _start(copies: Iterable[Copy]) -> None:
    for copy in copies:
        copy()


def schedule(job: Gemm, threads: int, **sizes: Any) -> Callable[..., None]:
    """While a CTA multiplies one stage, the copies into all the others are under way."""
    pipeline = Pipeline(job, MmaConfig(**sizes))
    stages = pipeline.config.num_stages
    find_coords, fetch = traced(partial(locate_thread, pipeline.config)), traced(pipeline.fetch)
    find_routes = traced(lambda p, coords: StageLoader(pipeline.config, p, coords).routes())
    begin, advance, finish = traced(pipeline.begin), traced(pipeline.advance), traced(pipeline.finish)
    find_scales, load_scales = traced(pipeline.find_scales), traced(pipeline.load_scales)

    @traced
    def find_expert(p: Arguments, coords: ThreadCoords, routes: tuple[Routes, ...], cta: Lanes, thread: Lanes) -> Any:
        """Ids cannot be read before the kernel ahead has ended."""
        if not experts.is_routed(p):
            return p, coords, routes
        p = experts.of_tile(p, coords.first_token)
        coords = locate_thread(pipeline.config, p, cta, thread)
        return p, coords, StageLoader(pipeline.config, p, coords).routes()

    def kernel(arguments: Arguments) -> None:
        start = find_coords(arguments, cuda.blockIdx.x, cuda.threadIdx.x)
        first_routes = find_routes(arguments, start)
        sums = begin(start)
        p, coords, routes = find_expert(arguments, start, first_routes, cuda.blockIdx.x, cuda.threadIdx.x)
        for slot in range(stages - 1):
            fetch(p, coords, routes, coords.first_step + slot, slot)
        if coords.first_step < coords.end_step:
            starts = find_scales(p, coords)
            slot, vacant, scales = 0, stages - 1, load_scales(p, coords, starts, coords.first_step)
            for step in range(coords.first_step, coords.end_step):
                sums, scales = advance(p, coords, routes, step, slot, vacant, sums, starts, scales)
                slot, vacant = slot + 1 if slot < stages - 1 else 0, slot
        finish(p, coords, sums)

    return kernel
