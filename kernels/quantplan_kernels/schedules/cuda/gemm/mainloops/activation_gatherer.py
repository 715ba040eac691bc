"""The producer that gathers a tile's few tokens from the activation, straight into the packed mainloop's stages.

It leaves them as `stage_activations.py` would. Two warps take eight tokens each. They alternate in taking the first
eight, so that with no more than that, two K tiles are in flight. A load from a busy L2 takes as long as a K tile does,
and registers hold no more tokens, so a tile has at most 16.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import hopper, shared, tma
from quantplan_kernels.dsl.cuda.pipeline import PipelineState
from quantplan_kernels.dsl.cuda.primitives import interleave_halves
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i32, i64, join, u32
from quantplan_kernels.dsl.primitives import at_most, branch, lane_numbers, loop
from quantplan_kernels.jobs.gemm.column_order import gather_columns, is_reordered, source_columns
from quantplan_kernels.schedules.cuda.gemm.configs import CHUNK, SLICE_BYTES, WARP, PackedConfig, swizzled
from quantplan_kernels.schedules.cuda.gemm.mainloops.weight_loader import uses_tma
from quantplan_kernels.schedules.cuda.gemm.sort_experts import zero_invalid_slots
from quantplan_kernels.schedules.cuda.gemm.tile_scheduler import PersistentMainloop, WorkTile
from quantplan_kernels.schedules.cuda.team import from_lane

GATHERER_THREADS = 2 * WARP
_TOKENS, _ELEMENTS = 8, CHUNK // WARP  # that a thread loads at once, and its neighbours in each of those

Load = Callable[[Arguments, Lanes, Lanes], Lanes]  # gives the words that a token, at an address, has from a column on


@dataclass(frozen=True)
class ActivationGatherer:
    cta: PersistentMainloop
    config: PackedConfig
    warp: Lanes  # 0 or 1

    def run(self) -> None:
        """With no launch ahead to sort the slots, the output rows of invalid experts are these warps' to zero too."""
        assert self.config.slices_per_stage == self.config.k_slices
        cta, p, size = self.cta, self.cta.p, self.config.activation_bits // 8
        is_aligned = (p.activation | p.activation_padding * size) & _ELEMENTS * size - 1 == 0
        fillers = (partial(self._fill, *way) for way in ((self._load_vector, _TOKENS), (self._load_singly, 1)))
        hopper.wait_for_the_kernel_ahead()
        branch(is_aligned & (is_reordered(cta.job, p) ^ True), *fillers)
        if self.config.sorts:
            zero_invalid_slots(p, (2 * cta.cta + self.warp).to(i64), 2 * p.workers.value, cta.lane)

    def _load_vector(self, p: Arguments, address: Lanes, column: Lanes) -> Lanes:
        dtype = self.cta.job.activation_format.storage
        return memory.load(address + column * dtype.itemsize, dtype, _ELEMENTS).view(u32)

    def _load_singly(self, p: Arguments, address: Lanes, column: Lanes) -> Lanes:
        """This serves any alignment and a `column_order`."""
        job, columns = self.cta.job, column + lane_numbers(_ELEMENTS, i64)
        sources = branch(is_reordered(job, p), lambda: source_columns(p, columns), lambda: columns.to(i32))
        return gather_columns(address, sources, job.activation_format.storage).view(u32)

    def _fill(self, load: Load, at_once: int) -> None:
        cta, config, pipeline = self.cta, self.config, self.config.pipelines[0]
        zeros = (constant([0] * (config.activation_bits // 4), u32),) * at_once
        signals = (self.warp == 1) & (uses_tma(config, cta.p) ^ True)  # stream-K's flags, as no other warp is spare

        def of_tile(work: WorkTile, state: PipelineState) -> PipelineState:
            def of_k_tile(k_tile: Lanes, state: PipelineState) -> PipelineState:
                def copy(first: Lanes, _: None) -> None:
                    tokens = [join([*from_lane(addresses, (first + at).to(u32))]).view(i64) for at in range(at_once)]
                    loaded = branch(column < p.k, lambda: (*(load(p, one, column) for one in tokens),), lambda: zeros)
                    for at, words in enumerate(loaded):
                        self._store(pipeline.buffer(state), first + at, words)

                column = (k_tile * CHUNK + cta.lane * _ELEMENTS).to(i64)
                pipeline.producer_acquire(state)
                loop(((self.warp + state.stage) & 1) * at_once, count, 2 * at_once, copy, None)
                branch(config.hopper, tma.fence_async_proxy)
                pipeline.producer_commit(state)
                return pipeline.advance(state)

            p, first = work.p, work.m_tile * config.block_m
            addresses = cta.job.activation_address(p, (first + cta.lane).to(i64)).view(u32)  # one for each thread
            count = at_most(p.m.to(i32) - first, config.block_m)
            state = loop(work.k_start, work.k_end, 1, of_k_tile, state)[1]
            branch(signals & (work.k_start > 0), cta.signal_handoff)
            return state

        cta.each_work_tile(of_tile, PipelineState.first())

    def _store(self, stage: Lanes, token: Lanes, words: Lanes) -> None:
        """Word `w` of a span goes to vector `w` of the token's K slices, where each of the four spans has a word."""
        lane, slice_bytes = self.cta.lane, self.config.block_m * SLICE_BYTES
        first = (lane & 7) * len(words)
        start = stage + (first >> 3) * slice_bytes + (lane >> 3) * 4
        for later, word in enumerate(interleave_halves(words) if self.config.interleaved else words):
            shared.store(start + swizzled(token, first + later), word)
