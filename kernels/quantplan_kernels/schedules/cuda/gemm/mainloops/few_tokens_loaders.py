"""The few-token kernel's producers of weights and of activations.

On Hopper, TMA brings the weights' codes in boxes of 16 rows: a bulk copy for each row would take 40 ns to issue. All
else comes by `cp.async`, and so do the codes where a card, a row's length or an address rules out a tensor map.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import hopper, shared, tma
from quantplan_kernels.dsl.cuda.pipeline import Pipeline, PipelineState
from quantplan_kernels.dsl.cuda.ptx import statement_if
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i32, i64, u8, u16, u32
from quantplan_kernels.dsl.primitives import at_least, at_most, branch, lane_numbers, loop, where
from quantplan_kernels.jobs.gemm.column_order import gather_columns, is_reordered, source_columns
from quantplan_kernels.jobs.gemm.routing import DENSE
from quantplan_kernels.math.division import divide_i32, split
from quantplan_kernels.schedules.cuda.gemm.configs import BOX_ROWS, BOX_WORD, CHUNK, VECTOR, WARP
from quantplan_kernels.schedules.cuda.gemm.mainloops.few_tokens_cta import FewTokensCta, RowTile
from quantplan_kernels.schedules.cuda.gemm.mainloops.weight_loader import weight_box

_LANES_IN_A_ROW = 8  # that copy its codes
_UNROLLED = 4  # copies, since a lone warp takes tens of nanoseconds over each turn of a loop


class _Stage(NamedTuple):
    """One K tile of a row tile, and the stage that it goes to."""

    p: Arguments  # as its expert's GEMM has them
    tile: RowTile
    k_tile: Lanes
    state: PipelineState


class _Range(NamedTuple):
    """The bytes `begin` to `end` of an array that has `size`. In smem they keep their distance from a whole vector."""

    array: Lanes
    begin: Lanes
    end: Lanes
    size: Lanes


def _fill_each(
    cta: FewTokensCta, pipeline: Pipeline, fill: Callable[[_Stage], None], once: Lanes | bool = False
) -> None:
    """Fill a stage for each K tile of each row tile, or with `once` for those of the first alone."""

    def of_tile(tile: RowTile, state: PipelineState) -> PipelineState:
        def of_expert(p: Arguments, m_tile: Lanes, state: PipelineState) -> PipelineState:
            def one(k_tile: Lanes, state: PipelineState) -> PipelineState:
                pipeline.producer_acquire(state)
                fill(_Stage(p, tile._replace(m_tile=m_tile), k_tile, state))
                return pipeline.advance(state)

            is_done = (state.phase != 0) & once
            return loop(constant(0, i32), where(is_done, 0, p.k_tiles.to(i32)), 1, one, state)[1]

        return cta.each_expert(tile, of_expert, state)

    cta.each_row_tile(of_tile, PipelineState.first())
    shared.finish_copies()


@dataclass(frozen=True)
class WeightLoader:
    cta: FewTokensCta
    thread: Lanes

    @property
    def threads(self) -> int:
        return WARP * self.cta.config.producer_warps[0]

    @property
    def uses_tma(self) -> Lanes | bool:
        p = self.cta.p
        return self.cta.config.hopper and (p.has_tensor_map != 0) & (p.weight & VECTOR - 1 == 0)

    def run(self) -> None:
        cta, p, is_dense = self.cta, self.cta.p, self.cta.job.routing is DENSE
        branch(cta.config.hopper and self.uses_tma & (self.thread == 0), lambda: tma.prefetch_map(tma.tensor_map(0)))
        branch(is_dense and cta.config.hopper, self._prefetch)
        branch(not is_dense or p.constant_weight == 0, hopper.wait_for_the_kernel_ahead)
        _fill_each(cta, cta.weights, self._fill)

    def _prefetch(self) -> None:
        """Bring the CTA's first rows to L2. That is safe whatever the kernel ahead still writes."""
        cta, p = self.cta, self.cta.p

        def one(row: Lanes, _: None) -> None:
            start = p.weight + cta.job.epilogue.stored_row(p, row).to(i64) * p.row_bytes
            begin, end = start + VECTOR - 1 & -VECTOR, start + p.prefetched_bytes & -VECTOR
            branch(begin < end, partial(tma.prefetch, begin, end))

        first = divide_i32(cta.first_row_group, p.groups_per_m_tile)[1] * 16
        loop(
            first + self.thread,
            at_most(first + cta.argument("prefetched_rows"), cta.argument("n")),
            self.threads,
            one,
            None,
        )

    def _fill(self, stage: _Stage) -> None:
        cta, none = self.cta, constant(0, i32)

        def by_tma() -> Lanes:
            branch(self.thread == 0, partial(self._ask_tma, stage))
            return none

        def by_threads() -> Lanes:
            first, copy = split(self.thread, _LANES_IN_A_ROW)[0], partial(self._copy_codes, stage)
            return loop(first, stage.tile.rows, self.threads // _LANES_IN_A_ROW, copy, none)[1]

        def after_stores() -> None:
            shared.finish_copies()
            cta.weights.producer_commit(stage.state)

        used_st_shared = branch(self.uses_tma, by_tma, by_threads)
        for plane in range(len(cta.job.weights.scale_planes(stage.p)) if cta.config.span_runs else 0):
            # Each plane's first rows go to another warp, starting from the last, as the first may be asking TMA.
            first, copy = self.threads - 1 - self.thread ^ WARP * plane, partial(self._copy_scales, stage, plane)
            used_st_shared = loop(first, stage.tile.rows, self.threads, copy, used_st_shared)[1]
        branch(used_st_shared != 0, after_stores, partial(cta.weights.commit_after_copies, stage.state))

    def _first_byte(self, k_tile: Lanes) -> Lanes:
        """Return where a K tile starts in a row of codes."""
        return k_tile * self.cta.warps_k * self.cta.job.weights.packed_bytes(CHUNK)

    def _ask_tma(self, stage: _Stage) -> None:
        """Weights that are read once should not push the activations out of L2. Prefetching later stages slows it."""
        cta, tile, pitch = self.cta, stage.tile, self.cta.argument("row_pitch")
        policy = where(cta.p.read_once != 0, tma.eviction_policy("first"), tma.eviction_policy("unchanged"))
        full = cta.weights.expect_bytes(stage.state, (tile.rows + BOX_ROWS - 1 & -BOX_ROWS) * pitch, arrive=False)
        word = split(self._first_byte(stage.k_tile) & -VECTOR, BOX_WORD)[0]

        def copy(row: Lanes, _: None) -> None:
            destination = shared.address_of(cta.weights.buffer(stage.state) + row * pitch)
            tma.copy_box(
                destination, tma.tensor_map(0), weight_box(cta.job, stage.p, word, tile.first_row + row), full, policy
            )

        loop(constant(0, i32), tile.rows, BOX_ROWS, copy, None)

    def _copy_codes(self, stage: _Stage, row: Lanes, used_st_shared: Lanes) -> Lanes:
        cta, p = self.cta, stage.p
        start = cta.job.epilogue.stored_row(p, stage.tile.first_row + row).to(i64) * p.row_bytes
        begin, end = (at_most(self._first_byte(one).to(i64), p.row_bytes) for one in (stage.k_tile, stage.k_tile + 1))
        codes, place = _Range(p.weight, start + begin, start + end, p.n * p.row_bytes), row * cta.argument("row_pitch")
        return used_st_shared | _copy(
            cta.weights.buffer(stage.state) + place, codes, cta.lane & _LANES_IN_A_ROW - 1, _LANES_IN_A_ROW
        )

    def _copy_scales(self, stage: _Stage, plane: int, row: Lanes, used_st_shared: Lanes) -> Lanes:
        cta, p, format = self.cta, stage.p, self.cta.job.weights

        def index(row: Lanes, column: Lanes) -> Lanes:
            return format.scale_index(p, format.row_starts(p, row.to(u32)), column.to(u32)).to(i64)

        stored, last_column = cta.job.epilogue.stored_row(p, stage.tile.first_row + row), cta.argument("k") - 1
        first = index(stored, stage.k_tile * cta.block_k)
        end = index(stored, at_most((stage.k_tile + 1) * cta.block_k - 1, last_column)) + 1
        count = index(cta.argument("n") - 1, last_column) + 1
        array, size, _ = format.scale_planes(p)[plane]
        items = _Range(array, first * size, where(array == 0, first, end) * size, count * size)
        place = cta.weights.buffer(stage.state) + cta.scales_place(plane, row)
        return used_st_shared | _copy(place, items, constant(0, i32), 1)


def _copy(place: Lanes, source: _Range, lane: Lanes, lanes: int) -> Lanes:
    """Have `lanes` threads start to copy a range to smem. Return nonzero if they stored any bytes singly.

    Those are the bytes of a misaligned array, and any that share their vector with the array's end.
    """
    start, destination, step = source.begin & -VECTOR, shared.address_of(place), _UNROLLED * lanes * VECTOR
    whole, address = at_most(source.end + VECTOR - 1 & -VECTOR, source.size & -VECTOR) - start, source.array + start
    whole = where((source.array & VECTOR - 1 == 0) & (source.begin < source.end), whole, 0).to(i32)

    def copy_vectors(offset: Lanes, _: None) -> None:
        for later in range(0, step, lanes * VECTOR):
            text = f"cp.async.cg.shared.global.L2::128B [$0 + {later}], [$1 + {later}], 16;"
            statement_if(offset < whole - later, text, destination + offset, address + offset.to(i64))

    def copy_byte(offset: Lanes, _: None) -> None:
        shared.store(place + offset, memory.load(address + offset.to(i64), u8))

    first, end = at_least(whole, (source.begin - start).to(i32)), (source.end - start).to(i32)
    loop(lane * VECTOR, whole, step, copy_vectors, None)
    loop(first + lane, end, lanes, copy_byte, None)
    return (first < end).to(i32)


@dataclass(frozen=True)
class ActivationLoader:
    """If all of K fits in the pipeline, the activations are `resident`: they are fetched once, and stay."""

    cta: FewTokensCta
    thread: Lanes

    def run(self) -> None:
        cta, p = self.cta, self.cta.p
        is_plain = ((p.activation | 2 * p.activation_padding) & VECTOR - 1 == 0) & (is_reordered(cta.job, p) ^ True)
        fill = partial(_fill_each, cta, cta.activations, once=p.resident != 0)
        hopper.wait_for_the_kernel_ahead()
        branch(is_plain, partial(fill, self._copy), partial(fill, self._gather))

    def _each_token(self, stage: _Stage, copy: Callable[[Lanes, Lanes], None]) -> None:
        """The warps take the tokens in turn. `copy` gets a token's address, and the place of the thread's vector."""
        cta, p = self.cta, stage.p
        first, tokens = cta.present_tokens(p, stage.tile.m_tile)
        start, pitch = cta.job.activation_address(p, first), 2 * (p.k + p.activation_padding)
        own = cta.activations.buffer(stage.state) + (cta.lane & 7) * VECTOR

        def one(token: Lanes, _: None) -> None:
            copy(start + token.to(i64) * pitch, own + cta.span_place(0, token, cta.lane >> 3))

        loop(self.thread >> 5, tokens, cta.config.producer_warps[1], one, None)

    def _columns(self, stage: _Stage) -> tuple[Lanes, Lanes]:
        """Return the thread's first column of a K tile, and how far beyond that the tile goes."""
        cta, first = self.cta, stage.k_tile * self.cta.block_k
        return (first + 8 * cta.lane).to(i64), at_most(cta.argument("k") - first, cta.block_k) - 8 * cta.lane

    def _copy(self, stage: _Stage) -> None:
        cta, (column, width) = self.cta, self._columns(stage)

        def copy(row: Lanes, place: Lanes) -> None:
            for chunk in range(cta.config.consumer_warps):
                destination, text = (
                    shared.address_of(place + cta.span_place(chunk, 0, 0)),
                    f"cp.async.cg.shared.global [$0], [$1 + {2 * chunk * CHUNK}], 16;",
                )
                statement_if(chunk * CHUNK < width, text, destination, row + 2 * column)

        self._each_token(stage, copy)
        cta.activations.commit_after_copies(stage.state)

    def _gather(self, stage: _Stage) -> None:
        """Load element by element, which serves any alignment and a `column_order`."""
        cta, p, (column, width) = self.cta, stage.p, self._columns(stage)

        def of_chunk(offset: Lanes, _: None) -> None:
            columns, chunk = (
                column + offset.to(i64) + lane_numbers(8, i64),
                cta.span_place(split(offset, CHUNK)[0], 0, 0),
            )
            sources = branch(is_reordered(cta.job, p), lambda: source_columns(p, columns), lambda: columns.to(i32))
            self._each_token(
                stage, lambda row, place: shared.store(place + chunk, gather_columns(row, sources, u16).view(u32))
            )

        loop(constant(0, i32), width, CHUNK, of_chunk, None)
        cta.activations.producer_commit(stage.state)
