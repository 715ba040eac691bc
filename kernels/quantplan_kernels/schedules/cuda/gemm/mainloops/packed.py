"""The mainloop for many tokens on packed weights, which are decoded in registers straight into the MMA's A operand.

Four threads share a row of A, and each supplies a quarter of K. Which quarter is of no account so long as B agrees, so
each takes a span of neighbours, just as they lie in the checkpoint, and `stage_activations.py` orders B to match.
For tiles of few tokens, `activation_gatherer.py` does that within the kernel.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import add
from typing import Any, NamedTuple

from quantplan_kernels.dsl.cuda import hopper, mma, shared, tma, wgmma
from quantplan_kernels.dsl.cuda.pipeline import PipelineState
from quantplan_kernels.dsl.cuda.ptx import keep, statement
from quantplan_kernels.dsl.cuda.wgmma import Accumulators
from quantplan_kernels.dsl.lanes import DType, Lanes, constant, f32, i32, i64, interleave, join, u32
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import branch, loop
from quantplan_kernels.formats.half2 import BF16_PARTS, Half2
from quantplan_kernels.formats.weights.format import Span, StoredScales
from quantplan_kernels.formats.weights.runs import Bytes
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.schedules.cuda.gemm.configs import (
    CHUNK,
    SLICE_BYTES,
    SPAN,
    VECTOR,
    WARP,
    WARPGROUP,
    PackedConfig,
    swizzled,
)
from quantplan_kernels.schedules.cuda.gemm.epilogue import store_row_fragment
from quantplan_kernels.schedules.cuda.gemm.mainloops.activation_gatherer import GATHERER_THREADS, ActivationGatherer
from quantplan_kernels.schedules.cuda.gemm.mainloops.weight_loader import (
    LOADER_THREADS,
    WeightLoader,
    WeightTile,
    uses_tma,
)
from quantplan_kernels.schedules.cuda.gemm.pipeline import (
    CONSUMER_BARRIER,
    empty_barrier_arrivals,
    full_barrier_arrivals,
    warp_specialised,
)
from quantplan_kernels.schedules.cuda.gemm.sort_in_shared import sort_in_shared
from quantplan_kernels.schedules.cuda.gemm.tile_scheduler import PersistentMainloop, WorkTile

Decode = Callable[[Span], Iterator[Lanes]]  # gives a span's weights as registers of A, four at a time


class LoopState(NamedTuple):
    """What a consumer carries from one K tile to the next."""

    weights: PipelineState
    activations: PipelineState
    in_flight: Lanes  # the stage of activations that unfinished WGMMAs may still be reading, or -1
    acc: Accumulators
    next_scales: StoredScales  # the unstaged ones, loaded a K tile ahead


@dataclass(frozen=True)
class PackedMainloop(PersistentMainloop):
    config: PackedConfig

    @property
    def row(self) -> Lanes:
        """The thread holds accumulator rows `row` and `row + 8` of its tile."""
        return (self.thread >> 5) * 16 + (self.lane >> 2)

    @property
    def half2(self) -> Half2:
        return BF16_PARTS[0] if self.config.splits_f32 else Half2(self.job.epilogue.element, self.config.round_once)

    @property
    def mma_element(self) -> str:
        return self.job.quantized.removeprefix("fp8") if self.job.quantized else self.half2.element

    @property
    def by_tma(self) -> tuple[Lanes | bool, Lanes | bool]:
        """Whether TMA brings the activations, and whether it brings the weights."""
        return self.config.hopper and not self.config.gathers, uses_tma(self.config, self.p)

    def __post_init__(self) -> None:
        branch(self.config.sorts, partial(sort_in_shared, self))
        super().__post_init__()
        vars(self)["_empty_arrivals"] = (*map(empty_barrier_arrivals, self.by_tma),)

    def initialise_barriers(self) -> None:
        threads, warps = (
            (GATHERER_THREADS if self.config.gathers else WARP, LOADER_THREADS),
            self.config.consumers // WARP,
        )
        producers = map(full_barrier_arrivals, self.by_tma, threads)
        for pipeline, full, empty in zip(self.config.pipelines, producers, vars(self)["_empty_arrivals"], strict=True):
            pipeline.initialise(self.lane, full, warps * empty)
        super().initialise_barriers()

    def produce(self, thread: Lanes) -> None:
        """Warps 0 and 1 load the weights, warp 2 loads the activations, and warp 3 raises stream-K's flags.

        To gather the activations takes warp 3 too. Then warp 1 raises the flags, if TMA leaves it nothing to do.
        """
        warp, config = self.producer_warp, self.config
        load_activations, is_spare = self._load_activations, warp == 3
        if config.gathers:
            load_activations, is_spare = (
                ActivationGatherer(self, config, warp & 1).run,
                (warp == 1) & uses_tma(config, self.p),
            )
        load = partial(branch, warp < LOADER_THREADS // WARP, WeightLoader(self, config, thread).run, load_activations)
        branch(is_spare, self.signal_handoff, load)

    def _load_activations(self) -> None:
        """One warp fetches the staged activations. Each CTA of a cluster multicasts a share of every stage."""
        config, p, pipeline = self.config, self.p, self.config.pipelines[0]
        stages_per_k_tile, share = (
            config.k_slices // config.slices_per_stage,
            int(pipeline.stage_bytes) // config.cluster,
        )

        def load(work: WorkTile, state: PipelineState) -> PipelineState:
            def load_stage(number: Lanes, state: PipelineState) -> PipelineState:
                destination, source = (
                    shared.address_of(pipeline.buffer(state) + own),
                    start + number.to(i64) * pipeline.stage_bytes,
                )
                pipeline.producer_acquire(state)
                if config.hopper:
                    tma.copy(
                        destination, source, share, pipeline.expect_bytes(state, pipeline.stage_bytes), config.cluster
                    )
                else:
                    for offset in range(0, share, WARP * VECTOR):
                        statement(
                            f"cp.async.cg.shared.global [$0 + {offset}], [$1 + {offset}], 16;", destination, source
                        )
                    pipeline.commit_after_copies(state)
                return pipeline.advance(state)

            own = self.rank * share + self.lane * VECTOR
            start = p.workspace + p.staged_start + work.m_tile.to(i64) * p.staged_tile_bytes + own.to(i64)
            return loop(work.k_start * stages_per_k_tile, work.k_end * stages_per_k_tile, 1, load_stage, state)[1]

        def load_all() -> None:
            hopper.wait_for_the_kernel_ahead()
            self.each_work_tile(load, PipelineState.first())

        branch(not config.hopper or self.lane == 0, load_all)
        shared.finish_copies()

    def consume(self) -> None:
        if self.config.has_table:
            self.fill_lookup_table(self.half2, self.config.scratch_start)
        hopper.wait_for_the_kernel_ahead()
        self.each_work_tile(self._multiply_tile, (PipelineState.first(), PipelineState.first()))

    def _multiply_tile(
        self, work: WorkTile, stages: tuple[PipelineState, PipelineState]
    ) -> tuple[PipelineState, PipelineState]:
        multiply, load_scales = self.k_tile_functions(work)
        start = LoopState(*stages, constant(-1, i32), self._zeros(), load_scales(work.k_start))
        done = self.drain(loop(work.k_start, work.k_end, 1, multiply, start)[1])
        self.reduce_or_hand_over(work, done.acc, partial(self._store, work))
        return done.weights, done.activations

    def k_tile_functions(
        self, work: WorkTile
    ) -> tuple[Callable[[Lanes, LoopState], LoopState], Callable[[Lanes], StoredScales]]:
        """Return the loop's body, and what loads the unstaged scales for a K tile."""
        job, config, format, quarter = self.job, self.config, self.job.weights, self.thread & 3
        rows, first = self.row + constant([0, 8], i32), WeightTile.of(job, config, work, work.k_start)
        starts, decoders = first.row_starts(rows), self._decoders(work, rows)
        # Tensor cores truncate as they accumulate, so where that would show, K tiles are added up outside them.
        promotes = config.splits_f32 or job.quantized == "fp8e4m3"

        def load_scales(k_tile: Lanes) -> StoredScales:
            return format.load_span_scales(work.p, starts, k_tile * CHUNK + quarter * SPAN, SPAN)

        def multiply(k_tile: Lanes, state: LoopState) -> LoopState:
            tile, scales, totals = (
                first._replace(chunk=k_tile),
                format.span_scales(state.next_scales, 2, SPAN),
                state.acc,
            )
            state = state._replace(next_scales=load_scales(k_tile + 1), acc=self._zeros() if promotes else totals)
            config.pipelines[1].consumer_wait(state.weights)
            parts = [
                [
                    decode(self.span(tile, state, row, quarter, own))
                    for decode, row, own in zip(part, rows, scales, strict=True)
                ]
                for part in decoders
            ]
            for k_slice in range(config.k_slices):
                a = keep(join([interleave(*(join([*islice(row, 2)]) for row in part)) for part in parts]))
                state = self.multiply_slice(state, k_slice, [a[first : first + 4] for first in range(0, len(a), 4)])
            state = self.release_weights(state)
            if not promotes:
                return state
            state = self.drain(state)
            return state._replace(acc=tuple(map(add, totals, state.acc)))

        return multiply, load_scales

    def _decoders(self, work: WorkTile, rows: Lanes) -> list[list[Decode]]:
        """Return a decoder for each of the thread's two rows, and that for each part that a weight is multiplied as."""
        job, format = self.job, self.job.weights
        if job.quantized:
            stored = job.weight_row(work.p, (work.first_n + rows).to(i64))
            return [[partial(format.requantized, job.requantizer(work.p, row)) for row in stored]]
        return [[partial(format.pairs, part)] * 2 for part in (BF16_PARTS if self.config.splits_f32 else [self.half2])]

    def span(self, tile: WeightTile, state: LoopState, row: Lanes, quarter: Lanes, unstaged: Sequence[Any]) -> Span:
        """Return one of the four spans of a row, in the stage of weights that `state` is at."""
        config, stage = self.config, self.config.pipelines[1].buffer(state.weights)
        first_scale = stage + config.scales_start + row * config.scale_pitch + quarter * (4 * config.scales)
        scales = unstaged or [shared.load(first_scale + 4 * run, f32) for run in range(config.scales)]

        def load(offset: Lanes, dtype: DType, count: int) -> Lanes:
            return shared.load(offset ^ (row & 7) * VECTOR if config.swizzles_weights else offset, dtype, count)

        codes = Bytes(stage + row * config.row_pitch + tile.skew(row), config.alignment, load, padded=True)
        table = config.scratch_start + self.lane * 4
        return Span(codes, Offset(quarter.to(u32), SPAN), SPAN, scales, table, config.interleaved)

    def release_weights(self, state: LoopState) -> LoopState:
        branch(self.config.hopper, tma.fence_async_proxy)
        self.config.pipelines[1].consumer_release(state.weights.stage, self.lane, vars(self)["_empty_arrivals"][1])
        return state._replace(weights=self.config.pipelines[1].advance(state.weights))

    def _release_activations(self, stage: Lanes) -> None:
        self.config.pipelines[0].consumer_release(stage, self.lane, vars(self)["_empty_arrivals"][0])

    def multiply_slice(self, state: LoopState, k_slice: int, a: Sequence[Lanes]) -> LoopState:
        """Issue the WGMMAs of one K slice, and wait for the previous slice. Other cards multiply at once."""
        config, pipeline, (_, activations, in_flight, acc, _) = self.config, self.config.pipelines[0], state
        if not (within := k_slice % config.slices_per_stage):
            pipeline.consumer_wait(activations)
        b = pipeline.buffer(activations) + within * config.block_m * SLICE_BYTES
        if not config.hopper:
            acc = self._mma_sync(acc, a, b)
            if within < config.slices_per_stage - 1:
                return state._replace(acc=acc)
            self._release_activations(activations.stage)
            return state._replace(activations=pipeline.advance(activations), acc=acc)
        wgmma.begin_group()
        for number, fragment in enumerate(a):
            acc = wgmma.multiply(self.mma_element, acc, fragment, wgmma.matrix(b) + 2 * (number % 4))
        wgmma.end_group()
        if not within:
            self._release_activations(in_flight)
        if within == config.slices_per_stage - 1:
            in_flight, activations = activations.stage, pipeline.advance(activations)
        return state._replace(activations=activations, in_flight=in_flight, acc=acc)

    def _mma_sync(self, acc: Accumulators, a: Sequence[Lanes], b: Lanes) -> Accumulators:
        """Do a warp's part of what `wgmma` does, with the operands and the accumulators in the same places."""
        tiles = [join(acc[first : first + 4]) for first in range(0, len(acc), 4)]
        for number, fragment in enumerate(a):
            start = b + swizzled((self.lane & 7) + (self.lane >> 4) * 8, 2 * (number % 4) + (self.lane >> 3 & 1))
            for tile in range(len(tiles)):
                if tile % 2 == 0:
                    columns = mma.load_matrices(start + tile * 8 * SLICE_BYTES)
                tiles[tile] = mma.multiply(self.mma_element, fragment, columns[tile % 2 * 2 :][:2], tiles[tile])
        return tuple(one for tile in tiles for one in tile)

    def drain(self, state: LoopState) -> LoopState:
        """Wait for the WGMMAs in flight, and release their stage."""
        if not self.config.hopper:
            return state
        acc = wgmma.wait_for_all(state.acc)
        self._release_activations(state.in_flight)
        return state._replace(in_flight=constant(-1, i32), acc=acc)

    def _zeros(self) -> Accumulators:
        return wgmma.in_registers((constant(0, self.job.mma_accumulator),) * self.config.accumulators)

    def _store(self, work: WorkTile, acc: Accumulators) -> None:
        """Of each eight columns of B, the thread has two neighbours: two tokens, or the two parts of one in f32."""
        columns = {
            2 * first + odd: join([acc[first + odd], acc[first + odd + 2]])
            for first in range(0, len(acc), 4)
            for odd in (0, 1)
        }
        token = work.m_tile.to(i64) * self.config.tokens + (self.thread & 3).to(i64) * (2 - self.config.splits_f32)
        if self.config.splits_f32:
            columns = {column // 2: columns[column] + columns[column + 1] for column in [*columns][::2]}
        store_row_fragment(self.job.epilogue, work.p, token, (work.first_n + self.row).to(i64), columns)


class TransposedMainloop(PackedMainloop):
    """For the gradient: a thread decodes a span of one row into smem, where the tensor cores read its transpose.

    The two consumer warpgroups ping-pong. Left alone, both would decode at once and leave the tensor cores idle.
    """

    _SCRATCH_READ, _ORDER = CONSUMER_BARRIER + 1, CONSUMER_BARRIER + 3  # named barriers, one of each for a warpgroup

    @property
    def warpgroup(self) -> Lanes:
        return self.warp >> 2

    def consume(self) -> None:
        branch(self.warpgroup == 1, self._let_the_other_multiply)
        super().consume()
        branch(self.warpgroup == 0, self._wait_to_multiply)

    def _let_the_other_multiply(self) -> None:
        statement(f"bar.arrive $0, {self.config.consumers};", (self.warpgroup ^ 1) + self._ORDER)

    def _wait_to_multiply(self) -> None:
        statement(f"bar.sync $0, {self.config.consumers};", self.warpgroup + self._ORDER)

    def k_tile_functions(
        self, work: WorkTile
    ) -> tuple[Callable[[Lanes, LoopState], LoopState], Callable[[Lanes], StoredScales]]:
        job, config, format, row = self.job, self.config, self.job.weights, self.thread & WARPGROUP - 1
        quarter = (work.first_n >> 6) + self.warpgroup & 3
        scratch = config.scratch_start + self.warpgroup * (config.block_k * SLICE_BYTES)

        def load_scales(k_tile: Lanes) -> StoredScales:
            tile = WeightTile.of(job, config, work, k_tile)
            return format.load_span_scales(work.p, tile.row_starts(row), tile.chunk * CHUNK + quarter * SPAN, SPAN)

        def write(vectors: Iterable[Lanes]) -> None:
            for vector, pairs in enumerate(vectors):
                shared.store(scratch + swizzled(row, vector), pairs)

        def a_operand(first_row: int) -> Lanes:
            if config.hopper:
                return wgmma.matrix(scratch + first_row * SLICE_BYTES)
            place = swizzled((self.lane & 7) + (self.lane >> 4) * 8, (row >> 5) * 2 + (self.lane >> 3 & 1))
            return mma.load_matrices(scratch + first_row * SLICE_BYTES + place, transposed=True)

        def multiply(k_tile: Lanes, state: LoopState) -> LoopState:
            tile, (scales,) = WeightTile.of(job, config, work, k_tile), format.span_scales(state.next_scales, 1, SPAN)
            state = state._replace(next_scales=load_scales(k_tile + 1))
            config.pipelines[1].consumer_wait(state.weights)
            decoded = format.pairs(self.half2, self.span(tile, state, row, quarter, scales))
            state = self.drain(state)
            statement(f"bar.sync $0, {WARPGROUP};", self.warpgroup + self._SCRATCH_READ)
            exists = tile.first_row + row < self.p.n.to(i32)
            branch(exists, partial(write, decoded), partial(write, [constant([0] * 4, u32)] * 8))
            state = self.release_weights(state)
            self._wait_to_multiply()
            for k_slice in range(config.k_slices):
                state = self.multiply_slice(state, k_slice, [a_operand(64 * k_slice + 16 * part) for part in range(4)])
            self._let_the_other_multiply()
            return state

        return multiply, load_scales


def schedule(job: Gemm, threads: int, registers: int, **sizes: Any) -> Callable[..., None]:
    config = PackedConfig(**sizes)
    return warp_specialised(TransposedMainloop if config.transposed else PackedMainloop, job, config)
