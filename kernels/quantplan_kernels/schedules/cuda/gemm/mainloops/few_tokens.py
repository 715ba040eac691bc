"""The GEMM of a few tokens on packed weights, whose time goes on reading those. It is one launch, with no workspace.

Each CTA has an equal range of the weight's rows, which it takes `block_n` at a time. A consumer warp decodes one chunk
of 16 or 32 rows into `mma.sync`, as the packed mainloop does, and an epilogue warp adds the warps' accumulators in a
fixed order. The tile's sizes are launch arguments, so that one kernel suits every shape.

With the fewest tokens a CTA takes under half of an SM. The next launch can then move in, and fetch its weights while
this one still runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, product
from operator import add
from typing import Any, NamedTuple

from quantplan_kernels.dsl.cuda import hopper, shared, tma
from quantplan_kernels.dsl.cuda.pipeline import PipelineState
from quantplan_kernels.dsl.cuda.ptx import keep, ptx
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, i64, join, u8, u16, u32
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import at_most, branch, fma, lane_numbers, loop, where
from quantplan_kernels.formats.half2 import Half2
from quantplan_kernels.formats.weights.format import ScalePlane, Span
from quantplan_kernels.formats.weights.runs import Bytes
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.routing import DENSE
from quantplan_kernels.math.division import divide_i32
from quantplan_kernels.schedules.cuda.gemm.configs import CHUNK, SPAN, VECTOR, WARP, FewTokensConfig
from quantplan_kernels.schedules.cuda.gemm.mainloops.few_tokens_cta import FewTokensCta, RowTile
from quantplan_kernels.schedules.cuda.gemm.mainloops.few_tokens_loaders import ActivationLoader, WeightLoader
from quantplan_kernels.schedules.cuda.gemm.mainloops.few_tokens_mma import ChunkProduct, Fragments, zero_fragments
from quantplan_kernels.schedules.cuda.gemm.pipeline import warp_specialised
from quantplan_kernels.schedules.cuda.team import exchange, from_lane


class LoopState(NamedTuple):
    """What a consumer carries from one K tile to the next."""

    weights: PipelineState
    activations: PipelineState
    acc: Fragments


class _Row(NamedTuple):
    """What a consumer works out once for each of its rows, rather than for each stage."""

    codes: Lanes  # where a stage has the warp's chunk
    first_byte: Lanes  # of the row, in the weight, if rows may start within a vector
    scale_start: Lanes  # the format's `row_starts`
    scales: list[Lanes]  # where a stage has its items of each scale plane


@dataclass(frozen=True)
class FewTokensMainloop(FewTokensCta):
    @property
    def half2(self) -> Half2:
        return Half2(self.job.epilogue.element)

    def produce(self, thread: Lanes) -> None:
        warp, (first, second, _) = self.producer_warp, accumulate(self.config.producer_warps)
        activations = ActivationLoader(self, thread - WARP * first).run
        others = partial(branch, warp < second, activations, partial(self._run_epilogue, thread - WARP * second))
        branch(warp < first, WeightLoader(self, thread).run, others)

    def consume(self) -> None:
        """Only experts' ids and routing weights come straight from device memory."""
        if self.job.weights.table_entries:
            self.fill_lookup_table(self.half2, self.config.table_start)
        branch(self.job.routing is not DENSE, hopper.wait_for_the_kernel_ahead)
        states: tuple[PipelineState, ...] = (PipelineState.first(),) * 3  # of the weights, activations and partials
        self.each_row_tile(self._multiply_tile, states)

    def _multiply_tile(self, tile: RowTile, states: tuple[PipelineState, ...]) -> tuple[PipelineState, ...]:
        config, resident = self.config, self.p.resident != 0
        warp_n, chunk = divide_i32(self.warp, self.p.warps_k)
        rows = [warp_n * config.warp_rows + (self.lane >> 2) + offset for offset in range(0, config.warp_rows, 8)]
        is_active = warp_n * config.warp_rows < tile.rows
        zeros = zero_fragments(config.warp_rows // 16 * config.token_tiles)
        columns = keep(where(is_active, self.argument("k") - chunk * CHUNK, 0))  # from the warp's first chunk on
        spans, own_k = self._activation_spans(chunk), self._held(chunk * CHUNK + (self.lane & 3) * SPAN)

        def multiply_k_tile(p: Arguments, places: list[_Row], k_tile: Lanes, state: LoopState) -> LoopState:
            def multiply(left: Lanes | None) -> Fragments:
                stage, activations = self.weights.buffer(state.weights), self.activations.buffer(state.activations)
                product = ChunkProduct(config, self.job.weights, self.half2, spans(activations), left)
                return product.add_to(state.acc, [self._span(p, row, k_tile, own_k, stage) for row in places])

            left = columns - k_tile * self.block_k
            self.weights.consumer_wait(state.weights)
            self.activations.consumer_wait(state.activations)
            partly = partial(branch, left > 0, partial(multiply, left - (self.lane & 3) * SPAN), lambda: state.acc)
            acc = branch(left >= CHUNK, partial(multiply, None), partly)
            branch(config.hopper, tma.fence_async_proxy)
            self.weights.consumer_release(state.weights.stage, self.lane, WARP)
            self.activations.consumer_release(where(resident, -1, state.activations.stage), self.lane, WARP)
            return LoopState(self.weights.advance(state.weights), self.activations.advance(state.activations), acc)

        def add_expert(p: Arguments, slot: Lanes, total: LoopState) -> LoopState:
            body = partial(multiply_k_tile, p, self._rows(p, tile, rows[0], chunk))
            done = loop(constant(0, i32), p.k_tiles.to(i32), 1, body, total._replace(acc=zeros))[1]
            if not config.sums_experts:
                return done
            weight = self.routing_weight(slot)
            return done._replace(
                acc=tuple(fma(one, weight, more) for one, more in zip(done.acc, total.acc, strict=True))
            )

        weights, activations, acc = self.each_expert(tile, add_expert, LoopState(states[0], states[1], zeros))
        self.partials.producer_acquire(states[2])
        branch(is_active, partial(self._write_partials, chunk, rows, acc))
        self.partials.producer_commit(states[2])
        return (
            weights,
            activations._replace(phase=where(resident, 0, activations.phase)),
            self.partials.advance(states[2]),
        )

    def _held(self, x: Lanes) -> Lanes:
        """Return `x` as `keep` does. `ptxas` sees through that, and to save a register repeats the work in a loop."""
        return from_lane(x, self.lane.to(u32))

    def _activation_spans(self, chunk: Lanes) -> Callable[[Lanes], list[Lanes]]:
        """Return a function from a stage to the thread's span of a token, for each eight columns of the MMA."""
        column, span, last = self.lane >> 2, self.lane & 3, self.argument("tokens") - 1
        tokens = [column & 1] if self.config.sums_by_span else [column + at for at in range(0, self.config.block_m, 8)]
        places = [self._held(self.span_place(chunk, at_most(token, last), span)) for token in tokens]
        if not self.config.sums_by_span:
            return lambda stage: [stage + place for place in places]
        is_own = self._held((column >> 1 == span).to(i32))
        start = self._held(where(is_own != 0, places[0], self.config.zeros_start))
        return lambda stage: [stage * is_own + start]

    def _rows(self, p: Arguments, tile: RowTile, first: Lanes, chunk: Lanes) -> list[_Row]:
        """The thread has every eighth row from `first` on. Only the first's places take registers."""
        config, format = self.config, self.job.weights
        planes = range(len(format.scale_planes(p)) if config.span_runs else 0)
        pitches = [self.argument("row_pitch"), *(p.scale_pitches[plane].to(i32) for plane in planes)]
        places = [first * pitches[0] + chunk * format.packed_bytes(CHUNK)]
        places = [*map(self._held, places + [self.scales_place(plane, first) for plane in planes])]

        def row(offset: int) -> _Row:
            stored = self.job.weight_row(p, tile.first_row + first + offset)
            codes, *scales = (place + offset * pitch for place, pitch in zip(places, pitches, strict=True))
            first_byte = self._held(stored * self.argument("row_bytes")) if config.alignment < VECTOR else stored
            start = self._held(format.row_starts(p, stored.to(u32))) if planes else stored
            return _Row(codes, first_byte, start, scales)

        return [*map(row, range(0, config.warp_rows, 8))]

    def _span(self, p: Arguments, row: _Row, k_tile: Lanes, own_k: Lanes, stage: Lanes) -> Span:
        """Return the thread's span of one row, which starts `own_k` columns into the K tile."""
        config, format, first_k = self.config, self.job.weights, k_tile * self.block_k
        skew = row.first_byte + k_tile * self.warps_k * format.packed_bytes(CHUNK) & VECTOR - config.alignment
        scales: Sequence[Any] = ()
        if config.span_runs:
            columns = first_k + own_k + constant(range(0, SPAN, SPAN // config.span_runs), i32)
            first, index = (format.scale_index(p, row.scale_start, one.to(u32)).to(i32) for one in (first_k, columns))
            planes = zip(row.scales, format.scale_planes(p), strict=True)
            scales = format.scales_from(
                p, tuple(_read_items(stage + place, plane, first, index) for place, plane in planes)
            )
        codes = Bytes(stage + row.codes + skew, config.alignment, shared.load, padded=True)
        place, table = Offset((self.lane & 3).to(u32), SPAN), config.table_start + self.lane * 4
        return Span(codes, place, SPAN, scales, table, config.interleaved)

    def _write_partials(self, chunk: Lanes, rows: list[Lanes], acc: Fragments) -> None:
        token_tiles = self.config.token_tiles
        for distance in (1, 2) if self.config.sums_by_span else ():  # add up the four spans
            acc = tuple(one + exchange(one, constant(distance, u32)) for one in acc)

        def write(token: Lanes, token_tile: int, odd: int) -> None:
            for number, row in enumerate(rows):
                fragment = acc[number // 2 * token_tiles + token_tile]
                shared.store(self.partial_place(chunk, token, row), fragment[number % 2 * 2 + odd])

        for token_tile, odd in product(range(token_tiles), range(2)):
            token = 8 * token_tile + 2 * (self.lane & 3) + odd
            branch(token < self.argument("tokens"), partial(write, token, token_tile, odd))

    def _run_epilogue(self, thread: Lanes) -> None:
        """A thread finishes four neighbouring rows of one token at a time."""
        config, epilogue, zeros = self.config, self.job.epilogue, constant([0] * 4, f32)

        def of_tile(tile: RowTile, state: PipelineState) -> PipelineState:
            p = self.p if config.sums_experts else self.job.routing.tile_arguments(self.p, tile.m_tile.to(i64))
            first_token, tokens = self.present_tokens(p, tile.m_tile)

            def finish(number: Lanes, _: None) -> None:
                token, quad = divide_i32(number, self.p.row_quads)
                row = (tile.first_row + 4 * quad).to(i64)
                bias = self._bias(p, tile, row + lane_numbers(4, i64))
                self.partials.consumer_wait(state)  # as late as can be, since the next kernel waits for this store
                loads = (
                    partial(shared.load, self.partial_place(chunk, token, 4 * quad), f32, 4)
                    for chunk in range(config.consumer_warps)
                )
                values = (
                    reduce(add, [branch(chunk < self.warps_k, load, lambda: zeros) for chunk, load in enumerate(loads)])
                    + bias
                )
                for first in range(0, 4, each := epilogue.rows_per_output):
                    store = partial(
                        epilogue.store, p, first_token + token.to(i64), row + first, values[first : first + each]
                    )
                    branch(4 * quad < tile.rows, store)

            loop(thread, tokens * self.p.row_quads.value.to(i32), WARP * config.producer_warps[2], finish, None)
            self.partials.consumer_wait(state)
            self.partials.consumer_release(state.stage, self.lane, WARP)
            return self.partials.advance(state)

        hopper.wait_for_the_kernel_ahead()
        self.each_row_tile(of_tile, PipelineState.first())

    def _bias(self, p: Arguments, tile: RowTile, rows: Lanes) -> Lanes:
        """Where experts are summed, so are their biases."""
        if not self.config.sums_experts:
            return self.job.epilogue.channels(p, rows).bias

        def add_expert(own: Arguments, slot: Lanes, total: Lanes) -> Lanes:
            return fma(self.job.epilogue.channels(own, rows).bias, self.routing_weight(slot), total)

        zeros = constant([0] * len(rows), f32)
        return branch(p.bias != 0, lambda: self.each_expert(tile, add_expert, zeros), lambda: zeros)


def _read_items(place: Lanes, plane: ScalePlane, first: Lanes, indices: Lanes) -> Lanes:
    """Read as u32 some items of a scale plane, of which a stage holds those from number `first` on at `place`."""
    size = plane.item_bytes.to(i32) if isinstance(plane.item_bytes, Lanes) else plane.item_bytes
    offsets = place + indices * size - (first * size & -VECTOR)
    if isinstance(size, Lanes):  # a byte or a word
        either = (
            "{.reg .pred byte; setp.eq.u32 byte, $2, 1; @byte ld.shared.u8 $0, [$1]; @!byte ld.shared.u32 $0, [$1];}"
        )
        items = ptx(either, u32, join([*map(shared.address_of, offsets)]), size, volatile=True)
    else:
        items = join([shared.load(offset, {1: u8, 2: u16, 4: u32}[size]).to(u32) for offset in offsets])
    return items if plane.number is None else where(plane.address == 0, plane.number.to(u32), items)


def schedule(job: Gemm, threads: int, registers: int, **sizes: Any) -> Callable[..., None]:
    return warp_specialised(FewTokensMainloop, job, FewTokensConfig(**sizes))
