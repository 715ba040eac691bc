"""The mainloop for many tokens where both operands are 8-bit codes.

Tokens are the MMA's A, so a thread has few tokens' scales to keep and neighbouring outputs to store. Exact sums stay in
the tensor cores to the end. All others are promoted to f32 accumulators after each K tile.

On Hopper one thread asks TMA for the stages, and on other cards a warpgroup copies them with `cp.async`. It does so for
an expert's scattered tokens too. Rows that do not start on 16 bytes are read byte by byte, which is far slower.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from quantplan_kernels.dsl.byte_products import dot4
from quantplan_kernels.dsl.bytewise import EACH_BYTE
from quantplan_kernels.dsl.cuda import hopper, mma, shared, tma, wgmma
from quantplan_kernels.dsl.cuda.pipeline import Pipeline, PipelineState
from quantplan_kernels.dsl.cuda.wgmma import Accumulators
from quantplan_kernels.dsl.lanes import DType, Lanes, constant, f32, i32, i64, join, u32
from quantplan_kernels.dsl.primitives import branch, loop, where
from quantplan_kernels.dsl.target import target
from quantplan_kernels.jobs.gemm import GROUP, Gemm
from quantplan_kernels.jobs.gemm.code_dots import is_aligned
from quantplan_kernels.jobs.gemm.epilogue import Channels, Tokens
from quantplan_kernels.jobs.gemm.routing import SORTED
from quantplan_kernels.math.division import divide_i32, split
from quantplan_kernels.schedules.cuda.gemm.configs import SLICE_BYTES, VECTOR, WARP, WARPGROUP, ScaledConfig, swizzled
from quantplan_kernels.schedules.cuda.gemm.epilogue import store_token_fragment
from quantplan_kernels.schedules.cuda.gemm.mainloops.byte_mma import ByteMma, load_vector_by_bytes
from quantplan_kernels.schedules.cuda.gemm.mainloops.weight_loader import weight_box
from quantplan_kernels.schedules.cuda.gemm.pipeline import (
    empty_barrier_arrivals,
    full_barrier_arrivals,
    warp_specialised,
)
from quantplan_kernels.schedules.cuda.gemm.tile_scheduler import PersistentMainloop, WorkTile

BlockScales: TypeAlias = list[Lanes | None]  # for each of a thread's tokens; under a gate, with a lane for each half

_SCALE, _BIAS, _WEIGHT_SUM = range(3)  # what the epilogue keeps in smem for each row
_ROWS_AT_ONCE = WARPGROUP * VECTOR // SLICE_BYTES


class LoopState(NamedTuple):
    """What a consumer carries from one K tile to the next."""

    stage: PipelineState
    in_flight: Lanes  # the stage that unfinished WGMMAs may still be reading, or -1
    weight_sum: Lanes  # for a zero point: that of the tile's row which has the thread's number
    acc: Accumulators  # for each 16 tokens of the warp in turn


@dataclass(frozen=True)
class ScaledMainloop(PersistentMainloop):
    config: ScaledConfig

    @property
    def pipeline(self) -> Pipeline:
        return self.config.pipelines[0]

    @property
    def uses_tma(self) -> Lanes | bool:
        return self.config.hopper and self.job.routing is not SORTED and is_aligned(self.job, self.p, VECTOR)

    @property
    def mma(self) -> ByteMma:
        return ByteMma(self.job, as_f16=target().sm < 89)

    @property
    def corner(self) -> tuple[Lanes, Lanes]:
        """The warp's first token and first row, within a tile."""
        tokens, rows = self.config.warp_shape
        down, across = split(self.warp, self.config.block_n // rows)
        return down * tokens, across * rows

    def __post_init__(self) -> None:
        branch(self.job.routing is SORTED, hopper.wait_for_the_kernel_ahead)  # which writes the table of tiles
        super().__post_init__()
        vars(self)["_empty_arrivals"] = empty_barrier_arrivals(self.uses_tma, self.cluster)

    def rasterise(self, index: Lanes) -> tuple[Lanes, Lanes]:
        """Go down a band of tokens first, which stays in L2 while all the weights meet it."""
        if self.job.routing is SORTED:
            return super().rasterise(index)
        p, (band, rest) = self.p, divide_i32(index, self.p.band_tiles)
        options = zip(divide_i32(rest, p.last_band_height), divide_i32(rest, p.band_height), strict=True)
        n_tile, m_tile = (where(band == p.last_band.to(i32), *both) for both in options)
        return m_tile + band * p.band_height.value.to(i32), n_tile

    def initialise_barriers(self) -> None:
        consumers = vars(self)["_empty_arrivals"] * (self.config.consumers // WARP)
        self.pipeline.initialise(self.lane, full_barrier_arrivals(self.uses_tma, WARPGROUP), consumers)
        super().initialise_barriers()

    def produce(self, thread: Lanes) -> None:
        def by_tma() -> None:
            ask = partial(branch, thread == 0, partial(self._fill, self._ask_tma))
            branch(self.producer_warp == 1, self.signal_handoff, ask)

        def by_threads() -> None:
            aligned = (self.job.routing is SORTED or not self.config.hopper) and is_aligned(self.job, self.p, VECTOR)
            branch(aligned, *(partial(self._fill, partial(copy, thread)) for copy in (self._copy, self._copy_bytes)))
            shared.finish_copies()

        hopper.wait_for_the_kernel_ahead()
        branch(self.uses_tma, by_tma, by_threads)

    def _fill(self, fill: Callable[[WorkTile, Lanes, PipelineState], None]) -> None:
        def one(work: WorkTile, k_tile: Lanes, state: PipelineState) -> PipelineState:
            self.pipeline.producer_acquire(state)
            fill(work, k_tile, state)
            return self.pipeline.advance(state)

        self.each_work_tile(
            lambda work, state: loop(work.k_start, work.k_end, 1, partial(one, work), state)[1], PipelineState.first()
        )

    def _ask_tma(self, work: WorkTile, k_tile: Lanes, state: PipelineState) -> None:
        """Each CTA of a cluster multicasts its part of the weights. Those that are read once soon leave L2."""
        config, p, word = self.config, self.p, k_tile * (SLICE_BYTES // 4)
        stage, usual = shared.address_of(self.pipeline.buffer(state)), tma.eviction_policy("unchanged")
        full = self.pipeline.expect_bytes(state, (config.block_n + p.box_tokens.to(i32)) * SLICE_BYTES)
        tma.copy_box(stage, tma.tensor_map(0), [word, work.m_tile * config.block_m], full, usual)
        policy = where(p.m <= config.block_m * config.cluster, tma.eviction_policy("first"), usual)
        part = self.rank * (config.block_n // config.cluster)
        box = weight_box(self.job, p, word, work.first_n + part)
        tma.copy_box(
            stage + config.weights_start + part * SLICE_BYTES, tma.tensor_map(1), box, full, policy, config.cluster
        )

    def _copy(self, thread: Lanes, work: WorkTile, k_tile: Lanes, state: PipelineState) -> None:
        first, vector = split(thread, SLICE_BYTES // VECTOR)
        column = (k_tile * SLICE_BYTES + vector * VECTOR).to(i64)
        inside = column < self.p.k
        present, column = where(inside, constant(VECTOR, i32), 0), where(inside, column, 0)
        for start, count, address in self._operands(work):
            place = shared.address_of(self.pipeline.buffer(state) + start + swizzled(first, vector))
            for row in range(0, count, _ROWS_AT_ONCE):
                shared.start_copy(place + row * SLICE_BYTES, address(first + row) + column, VECTOR, present)
        self.pipeline.commit_after_copies(state)

    def _copy_bytes(self, thread: Lanes, work: WorkTile, k_tile: Lanes, state: PipelineState) -> None:
        first, vector = split(thread, SLICE_BYTES // VECTOR)

        def copy(start: int, address: Callable[[Lanes], Lanes], row: Lanes, _: None) -> None:
            words = load_vector_by_bytes(address(row), k_tile * SLICE_BYTES + vector * VECTOR, self.p.k.to(i32))
            shared.store(self.pipeline.buffer(state) + start + swizzled(row, vector), words)

        for start, count, address in self._operands(work):
            loop(first, count, _ROWS_AT_ONCE, partial(copy, start, address), None)
        branch(self.config.hopper, tma.fence_async_proxy)
        self.pipeline.producer_commit(state)

    def _operands(self, work: WorkTile) -> list[tuple[int, int, Callable[[Lanes], Lanes]]]:
        """Return for A and B: the place in a stage, the number of rows, and what gives a row's address."""
        job, config, p = self.job, self.config, work.p
        return [
            (0, config.block_m, lambda row: job.activation_address(p, (work.m_tile * config.block_m + row).to(i64))),
            (
                config.weights_start,
                config.block_n,
                lambda row: p.weight + job.weight_row(p, (work.first_n + row).to(i64)) * p.k,
            ),
        ]

    def consume(self) -> None:
        hopper.wait_for_the_kernel_ahead()
        self.each_work_tile(self._multiply_tile, PipelineState.first())

    def _multiply_tile(self, work: WorkTile, stage: PipelineState) -> PipelineState:
        job, p, config = self.job, work.p, self.config
        first_token = work.m_tile * config.block_m + self.corner[0] + (self.lane >> 2)
        tokens = [(first_token + offset).to(i64) for offset in range(0, config.warp_shape[0], 8)]
        # The epilogue's operands are loaded now, so that the mainloop hides their latency.
        of_tokens = [job.epilogue.tokens(p, token) for token in tokens]
        channel = job.epilogue.channels(p, (work.first_n + self.thread).to(i64))
        zeros: Accumulators = (constant(0, i32 if job.exact else f32),) * config.accumulators
        in_tensor_cores = config.hopper and job.exact
        start = LoopState(
            stage, constant(-1, i32), constant(0, i32), wgmma.in_registers(zeros) if in_tensor_cores else zeros
        )
        stage, in_flight, weight_sum, acc = loop(
            work.k_start, work.k_end, 1, partial(self._multiply_k_tile, work, tokens), start
        )[1]
        if in_tensor_cores:
            acc = wgmma.wait_for_all(acc)
            self._release(in_flight)
        acc += (weight_sum,) * 4 * job.epilogue.takes_zero_point
        self.reduce_or_hand_over(work, acc, partial(self._store, work, tokens, of_tokens, channel), self.uses_tma)
        return stage

    def _multiply_k_tile(self, work: WorkTile, tokens: list[Lanes], k_tile: Lanes, state: LoopState) -> LoopState:
        config, (stage, in_flight, weight_sum, acc) = self.config, state
        scales, buffer = self._block_scales(work, tokens, k_tile.to(i64)), self.pipeline.buffer(stage)
        self.pipeline.consumer_wait(stage)
        branch(config.hopper and self.job.routing is SORTED, tma.fence_async_proxy)
        sums_a_row = self.job.epilogue.takes_zero_point and self.job.epilogue.has_zero_point(self.p) & (
            self.thread < config.block_n
        )
        weight_sum = branch(sums_a_row, partial(self._add_weights, buffer, weight_sum), lambda: weight_sum)
        if not config.hopper:
            acc = self._mma_sync(buffer, acc, scales[0])
            self._release(stage.stage)
        elif self.job.exact:
            wgmma.begin_group()
            acc = wgmma.multiply_bytes("s8", acc, *self._descriptors(buffer, 0))
            wgmma.end_group()
            self._release(in_flight)
        else:
            acc = self._multiply_and_promote(stage, acc, scales)
        return LoopState(self.pipeline.advance(stage), stage.stage, weight_sum, acc)

    def _block_scales(self, work: WorkTile, tokens: list[Lanes], k_tile: Lanes) -> list[BlockScales]:
        """Return the scales that promote a K tile, for each block of weights in the tile."""
        job, p, firsts = self.job, work.p, range(0, self.config.block_n, GROUP)
        if not job.blockwise:
            return [[None] * len(tokens) for _ in firsts]
        of_tokens, halves = (
            [job.activation_block_scale(p, token, k_tile) for token in tokens],
            range(job.epilogue.rows_per_output),
        )
        rows = ((work.first_n + constant([first + half for half in halves], i32)).to(i64) for first in firsts)
        return [
            [one * block for one in of_tokens] for block in (job.weight_block_scale(p, row, k_tile) for row in rows)
        ]

    def _release(self, stage: Lanes) -> None:
        self.pipeline.consumer_release(stage, self.lane, vars(self)["_empty_arrivals"])

    def _add_weights(self, buffer: Lanes, total: Lanes) -> Lanes:
        for vector in range(SLICE_BYTES // VECTOR):
            for word in shared.load(buffer + self.config.weights_start + swizzled(self.thread, vector), u32, 4):
                total = dot4(constant(EACH_BYTE, u32), word, total)
        branch(self.config.hopper, tma.fence_async_proxy)
        return total

    def _descriptors(self, buffer: Lanes, first_row: int) -> tuple[Lanes, Lanes]:
        """Return those of the warpgroup's tokens, and of the weights from a row on."""
        weights = buffer + self.config.weights_start + first_row * SLICE_BYTES
        return wgmma.matrix(buffer + (self.warp >> 2) * (64 * SLICE_BYTES)), wgmma.matrix(weights)

    def _multiply_and_promote(self, stage: PipelineState, acc: Accumulators, scales: list[BlockScales]) -> Accumulators:
        """Take one block of weights at a time, for want of registers. Meanwhile the other warpgroup multiplies."""
        width, promoted = self.config.block_n // len(scales), list[Lanes]()
        for block, of_block in enumerate(scales):
            operands = self._descriptors(self.pipeline.buffer(stage), block * width)
            products = wgmma.product_of_bytes(self.mma.element, width, *operands)
            branch(block == len(scales) - 1, partial(self._release, stage.stage))
            promoted += self._promote(acc[len(promoted) :], products, of_block)
        return tuple(promoted)

    def _promote(self, acc: Accumulators, products: Accumulators, scales: BlockScales) -> Accumulators:
        """Add the products to as many accumulators. Of each four, two are of a token and two of token + 8."""

        def scale(place: int) -> Lanes | None:
            return None if (one := scales[place // 2 % 2]) is None else one[place % len(one)]

        return tuple(self.mma.promote(acc[place], one, scale(place)) for place, one in enumerate(products))

    def _mma_sync(self, buffer: Lanes, acc: Accumulators, scales: BlockScales) -> Accumulators:
        lane, (first_token, first_row), (height, width) = self.lane, self.corner, self.config.warp_shape
        token, row, vectors = first_token + (lane & 15), first_row + (lane & 7) + (lane >> 4) * 8, range(0, 8, 2)
        of_tokens = [buffer + swizzled(token, vector + (lane >> 4)) for vector in vectors]
        of_rows = [buffer + self.config.weights_start + swizzled(row, vector + (lane >> 3 & 1)) for vector in vectors]
        a = [
            [self.mma.operand(mma.load_matrices(at + m * SLICE_BYTES)) for at in of_tokens]
            for m in range(0, height, 16)
        ]
        results = [*acc]
        for n in range(0, width, 8):
            if n % 16 == 0:
                pairs = [mma.load_matrices(at + n * SLICE_BYTES) for at in of_rows]
            b = [self.mma.operand(pair[n % 16 // 4 :][:2]) for pair in pairs]
            for m, fragments in enumerate(a):
                own = slice((m * width + n) // 2, (m * width + n) // 2 + 4)
                products = join(acc[own]) if self.job.exact else self.mma.zeros()
                for left, right in zip(fragments, b, strict=True):
                    products = self.mma.multiply(left, right, products)
                results[own] = [*products] if self.job.exact else self._promote(acc[own], (*products,), scales[2 * m :])
        return tuple(results)

    def _store(
        self, work: WorkTile, tokens: list[Lanes], of_tokens: list[Tokens], channel: Channels, acc: Accumulators
    ) -> None:
        """Each thread has loaded one row's scale and bias, and needs those of many, so they go through smem."""
        epilogue, config, width = self.job.epilogue, self.config, self.config.warp_shape[1]

        def place(what: int, row: Lanes) -> Lanes:
            return (what * config.block_n + row) * 4 + config.channels_start

        def write() -> None:
            own = {
                _SCALE: channel.scale,
                _BIAS: channel.bias,
                _WEIGHT_SUM: acc[-1] if epilogue.takes_zero_point else None,
            }
            for what, value in own.items():
                if value is not None:
                    shared.store(place(what, self.thread), value)

        def read(first_row: Lanes, what: int, dtype: DType) -> Lanes:
            """Of 32 rows, the thread has two in each eight."""
            return join(
                [
                    shared.load(place(what, first_row + (self.lane & 3) * 2) + 4 * row, dtype, 2)
                    for row in range(0, 32, 8)
                ]
            )

        self.sync_consumers()
        branch(self.thread < config.block_n, write)
        self.sync_consumers()
        for n, (number, token) in product(range(0, width, 32), enumerate(tokens)):
            start, row = (number // 2 * width + n) // 2 + number % 2 * 2, self.corner[1] + n
            own = join([acc[start + 4 * eighth + odd] for eighth in range(4) for odd in range(2)])
            own = epilogue.subtract_zero_point(self.p, own, of_tokens[number], partial(read, row, _WEIGHT_SUM, i32))
            channels = Channels(read(row, _SCALE, f32) if epilogue.scaled else None, read(row, _BIAS, f32))
            values = epilogue.linear(own, of_tokens[number], channels)
            store_token_fragment(epilogue, work.p, token, work.first_n + row, self.lane, values)


def schedule(job: Gemm, threads: int, registers: int, **sizes: Any) -> Callable[..., None]:
    return warp_specialised(ScaledMainloop, job, ScaledConfig(**sizes))
