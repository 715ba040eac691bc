"""What every warp of the few-token kernel knows: its CTA's tiles, and where things lie in the three pipelines."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.pipeline import BARRIER_BYTES, MOST_STAGES, Pipeline
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, i64, u32
from quantplan_kernels.dsl.primitives import at_least, at_most, loop, where
from quantplan_kernels.math.division import divide_i32
from quantplan_kernels.schedules.cuda.gemm.configs import CHUNK, SPAN_PITCH, WARP, FewTokensConfig
from quantplan_kernels.schedules.cuda.gemm.pipeline import Mainloop

T = TypeVar("T")


class RowTile(NamedTuple):
    """Up to `block_n` rows, and the M tile that they meet."""

    m_tile: Lanes
    first_row: Lanes
    rows: Lanes


@dataclass(frozen=True)
class FewTokensCta(Mainloop):
    config: FewTokensConfig

    def argument(self, name: str) -> Lanes:
        value: Lanes = getattr(self.p, name).to(i32)
        return value

    def _pipeline(self, number: int, sizes: Arguments) -> Pipeline:
        start, stage_bytes, num_stages = (one.to(i32) for one in sizes)
        return Pipeline(start, stage_bytes, num_stages, number * MOST_STAGES * BARRIER_BYTES)

    @property
    def weights(self) -> Pipeline:
        """A stage has `warps_k` chunks of `block_n` rows, and then those chunks' scales."""
        return self._pipeline(0, self.p.weights_pipeline)

    @property
    def activations(self) -> Pipeline:
        """A stage has the same chunks of every token."""
        return self._pipeline(1, self.p.activations_pipeline)

    @property
    def partials(self) -> Pipeline:
        """Its one stage has every consumer warp's accumulators, for the epilogue's warp to add up."""
        return self._pipeline(2, self.p.partials_pipeline)

    @property
    def warps_k(self) -> Lanes:
        """The consumer warps that share a row, each with one chunk of a K tile."""
        count: Lanes = self.p.warps_k.value.to(i32)
        return count

    @property
    def block_k(self) -> Lanes:
        return self.warps_k * CHUNK

    @property
    def first_row_group(self) -> Lanes:
        """The rows of all M tiles are counted in groups of 16, end to end, and each CTA has an equal range of those."""
        return self.cta * self.argument("groups_per_cta") + at_most(self.cta, self.argument("remainder_groups"))

    def initialise_barriers(self) -> None:
        consumers, (of_weights, of_activations, of_epilogue) = self.config.consumers, self.config.producer_warps
        self.weights.initialise(self.lane, WARP * of_weights, consumers)
        self.activations.initialise(self.lane, WARP * of_activations, consumers)
        self.partials.initialise(self.lane, consumers, WARP * of_epilogue)
        shared.store(self.config.zeros_start + 4 * self.lane, constant(0, u32))

    def each_row_tile(self, visit: Callable[[RowTile, T], T], state: T) -> T:
        begin, per_m_tile, block_n = self.first_row_group, self.p.groups_per_m_tile, self.argument("block_n")
        end = begin + self.argument("groups_per_cta") + (self.cta < self.argument("remainder_groups")).to(i32)

        def of_m_tile(m_tile: Lanes, state: T) -> T:
            first, last = ((one - m_tile * per_m_tile.value.to(i32)) * 16 for one in (begin, end))
            last = at_most(last, self.argument("n"))

            def one(row: Lanes, state: T) -> T:
                return visit(RowTile(m_tile, row, at_most(last - row, block_n)), state)

            return loop(at_least(first, 0), last, block_n, one, state)[1]

        return loop(divide_i32(begin, per_m_tile)[0], divide_i32(end - 1, per_m_tile)[0] + 1, 1, of_m_tile, state)[1]

    def each_expert(self, tile: RowTile, visit: Callable[[Arguments, Lanes, T], T], state: T) -> T:
        """Visit a tile with its expert's arguments and its slot. Where experts are summed, a tile has several."""

        def one(m_tile: Lanes, state: T) -> T:
            return visit(self.job.routing.tile_arguments(self.p, m_tile), m_tile, state)

        if not self.config.sums_experts:
            return one(tile.m_tile.to(i64), state)
        first = tile.m_tile.to(i64) * self.p.top_k
        return loop(first, first + self.p.top_k, 1, one, state)[1]

    def present_tokens(self, p: Arguments, m_tile: Lanes) -> tuple[Lanes, Lanes]:
        """Return an M tile's first token, and how many it has."""
        first = self.job.routing.first_token(m_tile.to(i64), p.tokens)
        return first, at_most(p.m - first, p.tokens).to(i32)

    def routing_weight(self, slot: Lanes) -> Lanes:
        exists = memory.load(self.p.expert_ids + 4 * slot, u32).to(i64) < self.p.experts
        return where(exists, memory.load(self.p.routing_weights + 4 * slot, f32), 0)

    def scales_place(self, plane: int, row: Lanes) -> Lanes:
        """Return where a stage of weights has a row's items of one scale plane."""
        place: Lanes = self.p.scale_starts[plane].to(i32) + row * self.p.scale_pitches[plane].to(i32)
        return place

    def span_place(self, chunk: Lanes | int, token: Lanes | int, span: Lanes | int) -> Lanes:
        """Return where a stage of activations has one of the four spans of a token's chunk."""
        return ((chunk * self.argument("tokens") + token) * 4 + span) * SPAN_PITCH

    def partial_place(self, chunk: Lanes | int, token: Lanes, row: Lanes) -> Lanes:
        """Return the place of an accumulator. The excess of its pitch puts a warp's stores in different banks."""
        start: Lanes = self.partials.start
        return start + ((chunk * self.argument("tokens") + token) * (self.argument("block_n") + 4) + row) * 4
