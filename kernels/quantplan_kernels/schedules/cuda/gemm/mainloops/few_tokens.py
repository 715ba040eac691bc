"""The GEMM of a few tokens on packed weights, whose time goes on reading those. It is one launch, with no workspace.

Each CTA has an equal range of the weight's rows, which it takes `block_n` at a time. A consumer warp decodes one chunk
of 16 or 32 rows into `mma.sync`, as the packed mainloop does, and an epilogue warp adds the warps' accumulators in a
fixed order. The tile's sizes are launch arguments, so that one kernel suits every shape.

With the fewest tokens a CTA takes under half of an SM. The next launch can then move in, and fetch its weights while
this one still runs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, product
from operator import add
from typing import Any, NamedTuple, TypeAlias

from quantplan_kernels.dsl.cuda import hopper, mma, shared, tma
from quantplan_kernels.dsl.cuda.pipeline import PipelineState
from quantplan_kernels.dsl.cuda.ptx import keep
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, i64, interleave, join, u8, u16, u32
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
from quantplan_kernels.schedules.cuda.gemm.pipeline import warp_specialised

Fragments: TypeAlias = tuple[Lanes, ...]  # a warp's accumulators: four lanes for each 16 rows and, in those, 8 tokens


class LoopState(NamedTuple):
    """What a consumer carries from one K tile to the next."""

    weights: PipelineState
    activations: PipelineState
    acc: Fragments


class _Row(NamedTuple):
    """What a consumer works out once for each of its rows, rather than for each stage."""

    codes: Lanes  # where a stage has the warp's chunk
    first_byte: Lanes  # of the row, in the weight
    scale_start: Lanes  # the format's `row_starts`
    scales: list[Lanes]  # where a stage has its items of each scale plane


@dataclass(frozen=True)
class FewTokensMainloop(FewTokensCta):
    @property
    def half2(self) -> Half2:
        return Half2(self.job.epilogue.element)

    def produce(self, thread: Lanes) -> None:
        first, second, _ = accumulate(WARP * warps for warps in self.config.producer_warps)
        activations, epilogue = ActivationLoader(self, thread - first).run, partial(self._run_epilogue, thread - second)
        branch(thread < first, WeightLoader(self, thread).run, partial(branch, thread < second, activations, epilogue))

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
        zeros: Fragments = (constant([0] * 4, f32),) * (config.warp_rows // 16 * config.block_m // 8)
        columns = keep(where(is_active, self.argument("k") - chunk * CHUNK, 0))  # from the warp's first chunk on
        tokens = (
            at_most((self.lane >> 2) + first, self.argument("tokens") - 1) for first in range(0, config.block_m, 8)
        )
        spans = [keep(self.span_place(chunk, token, self.lane & 3)) for token in tokens]
        own_k = keep(chunk * CHUNK + (self.lane & 3) * SPAN)

        def multiply_k_tile(p: Arguments, places: list[_Row], k_tile: Lanes, state: LoopState) -> LoopState:
            def multiply(left: Lanes | None) -> Fragments:
                decoded = [self._decode(p, row, k_tile, own_k, self.weights.buffer(state.weights)) for row in places]
                return self._multiply_chunk(
                    decoded, [self.activations.buffer(state.activations) + one for one in spans], state.acc, left
                )

            left = columns - k_tile * self.block_k
            self.weights.consumer_wait(state.weights)
            self.activations.consumer_wait(state.activations)
            partly = partial(branch, left > 0, partial(multiply, left), lambda: state.acc)
            acc = branch(left >= CHUNK, partial(multiply, None), partly)
            branch(config.hopper, tma.fence_async_proxy)
            self.weights.consumer_release(state.weights.stage, self.lane, WARP)
            self.activations.consumer_release(where(resident, -1, state.activations.stage), self.lane, WARP)
            return LoopState(self.weights.advance(state.weights), self.activations.advance(state.activations), acc)

        def add_expert(p: Arguments, slot: Lanes, total: LoopState) -> LoopState:
            body = partial(multiply_k_tile, p, [self._row(p, tile, row, chunk) for row in rows])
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

    def _row(self, p: Arguments, tile: RowTile, row: Lanes, chunk: Lanes) -> _Row:
        format, stored = self.job.weights, self.job.weight_row(p, tile.first_row + row)
        codes, first_byte = (
            keep(row * self.argument("row_pitch") + chunk * format.packed_bytes(CHUNK)),
            stored * self.argument("row_bytes"),
        )
        if not self.config.span_runs:
            return _Row(codes, first_byte, stored, [])
        planes = [keep(self.scales_place(number, row)) for number in range(len(format.scale_planes(p)))]
        return _Row(codes, first_byte, keep(format.row_starts(p, stored.to(u32))), planes)

    def _decode(self, p: Arguments, row: _Row, k_tile: Lanes, own_k: Lanes, stage: Lanes) -> Iterator[Lanes]:
        """Decode the thread's span of one row, which starts `own_k` columns into the K tile."""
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
        codes, first = (
            Bytes(stage + row.codes + skew, config.alignment, shared.load, padded=True),
            (self.lane & 3).to(u32),
        )
        return format.pairs(
            self.half2, Span(codes, Offset(first, SPAN), SPAN, scales, config.table_start + self.lane * 4)
        )

    def _multiply_chunk(
        self, rows: list[Iterator[Lanes]], spans: list[Lanes], acc: Fragments, left: Lanes | None
    ) -> Fragments:
        """Multiply decoded spans by those of the tokens. If K ends `left` columns into the chunk, zeros follow."""
        # A lone chain of MMAs would wait on itself, so it alternates with a second.
        chains = [acc] if len(acc) > 1 else [acc, (constant([0] * 4, f32),)]
        for vector, eights in enumerate(zip(*rows, strict=True)):
            a = [interleave(upper, lower) for upper, lower in zip(eights[::2], eights[1::2], strict=True)]
            b = [shared.load(span + vector * VECTOR, u32, 4) for span in spans]
            if left is not None:
                exists = (self.lane & 3) * SPAN + vector // 4 * 32 < left
                a, b = ([where(exists, one, 0) for one in side] for side in (a, b))
            for half in range(2):
                operands = zip(product(a, b), chains[0], strict=True)
                done = (
                    mma.multiply(self.half2.element, w[4 * half :][:4], x[2 * half :][:2], one)
                    for (w, x), one in operands
                )
                chains = [*chains[1:], (*done,)]
        return tuple(reduce(add, parts) for parts in zip(*chains, strict=True))

    def _write_partials(self, chunk: Lanes, rows: list[Lanes], acc: Fragments) -> None:
        token_tiles = self.config.block_m // 8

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
    offsets = place + (first * size & VECTOR - 1) + (indices - first) * size
    if isinstance(size, Lanes):  # a byte or a word
        words = join([shared.load(offset & -4, u32) for offset in offsets])
        items = words >> (offsets.to(u32) & 3) * 8 & where(size == 1, constant(255, u32), 2**32 - 1)
    else:
        items = join([shared.load(offset, {1: u8, 2: u16, 4: u32}[size]).to(u32) for offset in offsets])
    return items if plane.number is None else where(plane.address == 0, plane.number.to(u32), items)


def schedule(job: Gemm, threads: int, registers: int, **sizes: Any) -> Callable[..., None]:
    return warp_specialised(FewTokensMainloop, job, FewTokensConfig(**sizes))
