"""The warps that decode and multiply, and the kernel that gives each warp its job."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import add
from typing import Any, NamedTuple, TypeAlias

from numba import cuda

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import hopper, mma, shared, tma, wgmma
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.cuda.ptx import keep, statement, statement_if
from quantplan_kernels.dsl.cuda.ring import Turn, publish_barriers
from quantplan_kernels.dsl.cuda.wgmma import Sums
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, constant, f32, i32, i64, interleave, join, u16, u32
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import at_most, branch, loop, where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.half2 import BF16_PARTS, Half2
from quantplan_kernels.formats.weights.format import Span
from quantplan_kernels.formats.weights.row_scaled import Scale, StoredScales
from quantplan_kernels.formats.weights.runs import Bytes
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.schedules.cuda.gemm.mma_config import CHUNK, PIECE, SPAN
from quantplan_kernels.schedules.cuda.gemm.persistent.activations import load_activations
from quantplan_kernels.schedules.cuda.gemm.persistent.config import (
    PANEL,
    PANEL_PITCH,
    WARPGROUP,
    PersistentConfig,
    swizzled,
)
from quantplan_kernels.schedules.cuda.gemm.persistent.stream_k import Segment, Worker
from quantplan_kernels.schedules.cuda.gemm.persistent.weights import LOADERS, Box, has_tensor_maps, load_weights
from quantplan_kernels.schedules.cuda.gemm.streaming import decode_unstaged, fill_table, find_unstaged, load_unstaged
from quantplan_kernels.schedules.cuda.team import WARP, barrier, exchange, warp_uniform

ScaleLoader: TypeAlias = Callable[[Lanes], StoredScales]  # takes a step

_TABLE, _READ, _TURN = 1, 2, 4  # named barriers; there are two of the last two, one for each warpgroup
_ANNOUNCER = 3  # of the producers' warps


def _voices(by_tma: Lanes | bool) -> Lanes:
    """The threads of a warp that release a stage. One would do, but racecheck cannot follow that into `cp.async`."""
    return branch(by_tma, lambda: constant(1, i32), lambda: constant(WARP, i32))


class Progress(NamedTuple):
    weights: Turn
    activations: Turn
    in_use: Lanes  # the slot of activations that instructions under way may still be reading
    sums: Sums
    scales: StoredScales  # those of the next step that are not staged


@dataclass(frozen=True)
class Consumer:
    job: Gemm
    worker: Worker
    thread: Lanes
    warpgroup: Lanes
    voices: tuple[Lanes, Lanes]  # for activations and for weights

    @property
    def config(self) -> PersistentConfig:
        return self.worker.config

    @property
    def parts(self) -> tuple[Half2, ...]:
        """What a weight is multiplied as."""
        return BF16_PARTS if self.config.widened else (Half2(self.job.element, self.config.round_once),)

    @property
    def lane(self) -> Lanes:
        return self.thread & WARP - 1

    @property
    def row(self) -> Lanes:
        """Of the tile's outputs, the thread has this one and the eighth after it."""
        return (self.thread >> 5) * 16 + (self.lane >> 2)

    def run(self) -> None:
        config = self.config
        if self.job.weights.table_entries and not config.round_once:
            fill_table(self.job.weights, self.parts[0], config.scratch_start, self.thread, config.consumers)
            statement(f"bar.sync {_TABLE}, {config.consumers};")
        branch(config.transposed and self.warpgroup == 1, self._pass_the_turn)
        hopper.wait_for_the_kernel_ahead()
        self.worker.each_segment(self._segment, (Turn.first(), Turn.first()))
        branch(config.transposed and self.warpgroup == 0, lambda: statement(f"bar.sync {_TURN}, {config.consumers};"))

    def _segment(self, segment: Segment, turns: tuple[Turn, Turn]) -> tuple[Turn, Turn]:
        load_scales = self._scale_loader(segment)
        step = partial(self._transposed_step if self.config.transposed else self._step, segment, load_scales)
        start = Progress(*turns, constant(-1, i32), self._zeros(), load_scales(segment.first_step))
        _, done = loop(segment.first_step, segment.end_step, 1, step, start)
        sums = self._drain(done).sums
        store = self._store_f32 if self.config.widened else self._store
        branch(
            segment.first_step == 0,
            lambda: store(segment, self.worker.gather(segment, self.thread, sums)),
            lambda: self.worker.hand_over(self.thread, sums),
        )
        return done.weights, done.activations

    def _step(self, segment: Segment, load_scales: ScaleLoader, step: Lanes, progress: Progress) -> Progress:
        """The weights go from the thread's registers straight into the instruction."""
        ring, box, turn = self.config.rings.weights, Box.of(self.config, segment, step), progress.weights
        unstaged = decode_unstaged(self.job.weights, progress.scales, 2)
        progress = progress._replace(scales=load_scales(step + 1))
        ring.wait_until_full(turn)
        parts = [
            [
                self._span(part, box, turn, self.row + 8 * i, self.thread & 3, scales)
                for i, scales in enumerate(unstaged)
            ]
            for part in self.parts
        ]
        totals = progress.sums
        if self.config.widened:  # tensor cores truncate their sums, so those of each step are added up outside them
            progress = progress._replace(sums=self._zeros())
        for panel in range(4):
            pairs = keep(join([interleave(*(join([*islice(row, 2)]) for row in rows)) for rows in parts]))
            progress = self._multiply(progress, panel, [pairs[first : first + 4] for first in range(0, len(pairs), 4)])
        branch(self.config.hopper, tma.publish_to_async)
        ring.release(turn.slot, self.lane, self.voices[1])
        if self.config.widened:
            progress = self._drain(progress)
            progress = progress._replace(sums=tuple(map(add, totals, progress.sums)))
        return progress._replace(weights=ring.after(turn))

    def _zeros(self) -> Sums:
        return wgmma.settled((constant(0, f32),) * (self.config.block_m // 2))

    def _transposed_step(self, segment: Segment, load_scales: ScaleLoader, step: Lanes, progress: Progress) -> Progress:
        """A thread decodes a span of one row into shared memory, where the tensor cores read its transpose.

        The two warpgroups take turns: left to themselves, both would decode at once and leave the tensor cores idle.
        """
        config, row, group = self.config, self.thread & WARPGROUP - 1, self.warpgroup
        ring, box, turn = config.rings.weights, Box.of(config, segment, step), progress.weights
        start = config.scratch_start + group * (config.block_k * PANEL_PITCH)

        def write(pieces: Iterable[Lanes]) -> None:
            for piece, pairs in enumerate(pieces):
                shared.store(start + swizzled(row, piece), pairs)

        def rows(first: int) -> Lanes:
            if config.hopper:
                return wgmma.matrix(start + first * PANEL_PITCH)
            place = swizzled((self.lane & 7) + (self.lane >> 4) * 8, (row >> 5) * 2 + (self.lane >> 3 & 1))
            return mma.load_matrices(start + first * PANEL_PITCH + place, transposed=True)

        (unstaged,) = decode_unstaged(self.job.weights, progress.scales, 1)
        progress = progress._replace(scales=load_scales(step + 1))
        ring.wait_until_full(turn)
        span = self._span(self.parts[0], box, turn, row, self._quarter(segment), unstaged)
        progress = self._drain(progress)
        statement(f"bar.sync $0, {WARPGROUP};", group + _READ)
        present = box.first_row + row < self.worker.p.n.to(i32)
        branch(present, partial(write, span), partial(write, [constant([0] * 4, u32)] * 8))
        branch(config.hopper, tma.publish_to_async)
        ring.release(turn.slot, self.lane, self.voices[1])
        statement(f"bar.sync $0, {config.consumers};", group + _TURN)
        for panel in range(config.block_k // PANEL):
            progress = self._multiply(progress, panel, [rows(panel * PANEL + first) for first in range(0, PANEL, 16)])
        self._pass_the_turn()
        return progress._replace(weights=ring.after(turn))

    def _pass_the_turn(self) -> None:
        statement(f"bar.arrive $0, {self.config.consumers};", (self.warpgroup ^ 1) + _TURN)

    def _multiply(self, progress: Progress, panel: int, weights: Sequence[Lanes]) -> Progress:
        """Begin a panel of terms, and wait for the one before it."""
        config, (_, turn, in_use, sums, _) = self.config, progress
        ring, within = config.rings.activations, panel % config.panels
        if not within:
            ring.wait_until_full(turn)
        tokens = ring.stage(turn) + within * config.block_m * PANEL_PITCH
        if not config.hopper:
            sums = self._by_mma(sums, weights, tokens)
            ring.release(turn.slot, self.lane, self.voices[0])
            return progress._replace(activations=ring.after(turn), sums=sums)
        wgmma.begin_group()
        for part, rows in enumerate(weights):
            sums = wgmma.multiply(self.parts[0].element, sums, rows, wgmma.matrix(tokens) + 2 * (part % 4))
        wgmma.end_group()
        if not within:
            ring.release(in_use, self.lane, self.voices[0])
        if within == config.panels - 1:
            in_use, turn = turn.slot, ring.after(turn)
        return progress._replace(activations=turn, in_use=in_use, sums=sums)

    def _by_mma(self, sums: Sums, weights: Sequence[Lanes], tokens: Lanes) -> Sums:
        """A warp's part of what `wgmma` does, with its operands and its sums in the same places."""
        tiles = [join(sums[first : first + 4]) for first in range(0, len(sums), 4)]
        for part, rows in enumerate(weights):
            start = tokens + swizzled((self.lane & 7) + (self.lane >> 4) * 8, 2 * (part % 4) + (self.lane >> 3 & 1))
            for tile in range(0, len(tiles), 2):
                columns = mma.load_matrices(start + tile * 8 * PANEL_PITCH)
                for half in range(2):
                    tiles[tile + half] = mma.multiply(
                        self.parts[0].element, rows, columns[2 * half : 2 * half + 2], tiles[tile + half]
                    )
        return tuple(one for tile in tiles for one in tile)

    def _drain(self, progress: Progress) -> Progress:
        """Wait for the instructions that are under way."""
        if not self.config.hopper:
            return progress
        sums = wgmma.finished(progress.sums)
        self.config.rings.activations.release(progress.in_use, self.lane, self.voices[0])
        return progress._replace(in_use=constant(-1, i32), sums=sums)

    def _quarter(self, segment: Segment) -> Lanes:
        """Which span of a chunk the thread decodes."""
        return (segment.first_output >> 6) + self.warpgroup & 3 if self.config.transposed else self.thread & 3

    def _scale_loader(self, segment: Segment) -> ScaleLoader:
        """Unless the weight is transposed, a thread has the same rows in every step."""
        config, find = self.config, partial(find_unstaged, self.job.weights, segment.p)
        same = None if config.transposed else find(segment.first_output + self.row + constant([0, 8], i32))

        def load(step: Lanes) -> StoredScales:
            box = Box.of(config, segment, step)
            starts = find(box.first_row + (self.thread & WARPGROUP - 1)) if same is None else same
            return load_unstaged(self.job.weights, box.p, starts, box.chunk * CHUNK + self._quarter(segment) * SPAN)

        return load

    def _span(
        self, half2: Half2, box: Box, turn: Turn, row: Lanes, span: Lanes, unstaged: Sequence[Scale]
    ) -> Iterator[Lanes]:
        config, stage = self.config, self.config.rings.weights.stage(turn)
        start = stage + row * config.row_pitch + box.rows(config).skew(row, box.chunk)
        first = stage + config.scales_start + row * config.scale_pitch + span * (4 * config.scales)
        scales = [shared.load(first + 4 * part, f32) for part in range(config.scales)]

        def load(offset: Lanes, dtype: DType, count: int) -> Lanes:
            return shared.load(offset ^ (row & 7) * PIECE if config.swizzles_weights else offset, dtype, count)

        codes, table = Bytes(start, config.alignment, load, padded=True), config.scratch_start + self.lane * 4
        own = Span(codes, Offset(span.to(u32), SPAN), SPAN, unstaged or scales, table, config.interleaved)
        return self.job.weights.pairs(half2, own)

    def _store_f32(self, segment: Segment, sums: Sums) -> None:
        """A thread's two neighbouring columns are the parts of one token."""
        row = (segment.first_output + self.row).to(i64)
        token = segment.token_tile.to(i64) * self.config.tokens + (self.thread & 3).to(i64)
        for at in range(0, len(sums), 2):
            self.job.finish(segment.p, token + at // 4 * 4, row + at % 4 * 4, sums[at] + sums[at + 1])

    def _store(self, segment: Segment, sums: Sums) -> None:
        job, p, config = self.job, segment.p, self.config
        row, pitch = (segment.first_output + self.row).to(i64), p.outputs + p.output_gap
        token = segment.token_tile.to(i64) * config.block_m + (self.thread & 3).to(i64) * 2
        start, tokens = p.output + 2 * (token * pitch + row), at_most(p.m - token, config.block_m).to(i32)
        bias = join([job.bias(p, at_most(row + lower, p.outputs - 1)) for lower in (0, 8)])
        words = {  # by their token, each with both of the thread's rows
            2 * first + odd: job.format.encode(join([sums[first + odd], sums[first + odd + 2]]) + bias).view(u32)
            for first in range(0, len(sums), 4)
            for odd in range(2)
        }

        def addresses(further: Lanes | int) -> Iterator[Lanes]:
            """An expert's tokens are scattered. Their slots are loaded in batches, for want of registers."""
            if not experts.is_routed(p):
                yield from (start + 2 * (later * pitch + further) for later in words)
                return
            table, even = experts.slot_address(p, token), [*words][::2]
            for batch in (even[first : first + 8] for first in range(0, len(even), 8)):
                slots = join([memory.load(table + 4 * later, u32, 2) for later in batch])
                yield from (p.output + 2 * (slot.to(i64) * pitch + row + further) for slot in slots)

        def store(further: Lanes | int, bits: Callable[[Lanes], Lanes]) -> None:
            present = where(row + further < p.outputs, tokens, 0)
            for later, one, address in zip(words, map(bits, words.values()), addresses(further), strict=True):
                text = f"st.global.b{8 * one.dtype.itemsize} [$0], $1;"
                statement_if(later < present, text, address, one)

        def by_words() -> None:
            """Threads with neighbouring rows swap one each, so that a warp writes whole sectors."""
            odd = row & 1 == 1
            selector = where(odd, 0x3276, constant(0x5410, u32))
            store(
                where(odd, 7, constant(0, i64)), lambda word: permute(word, exchange(word, constant(4, u32)), selector)
            )

        def singly() -> None:
            store(0, lambda word: word.to(u16))
            store(8, lambda word: (word >> 16).to(u16))

        branch((p.output >> 1 | pitch | p.outputs) & 1 == 0, by_words, singly)


def schedule(job: Gemm, threads: int, registers: int, **sizes: Any) -> Callable[..., None]:
    config = PersistentConfig(**sizes)
    few, many = config.traded_registers

    def initialise(lane: Lanes, of_activations: Lanes, of_weights: Lanes) -> None:
        warps, all_ = config.consumers // WARP, constant(config.consumers, i32)
        config.rings.activations.initialise(lane, of_activations, warps * of_activations)
        config.rings.weights.initialise(lane, where(of_weights == 1, of_weights, LOADERS), warps * of_weights)
        config.rings.partial_sums.initialise(lane, all_, all_)
        publish_barriers()

    def consume(consumer: Consumer) -> None:
        branch(config.hopper, partial(wgmma.set_registers, many, more=True))
        consumer.run()
        branch(config.cluster > 1, hopper.cluster_barrier)

    def produce(worker: Worker, thread: Lanes) -> None:
        def load() -> None:
            branch(thread < LOADERS, partial(load_weights, worker, thread), partial(load_activations, worker, lane))

        lane = thread & WARP - 1
        branch(config.hopper, partial(wgmma.set_registers, few, more=False))
        branch(thread >> 5 == _ANNOUNCER, partial(worker.announce, lane), load)
        branch(config.cluster > 1, hopper.cluster_barrier)

    @traced
    def multiply(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        thread, worker = thread.to(i32), Worker.of(config, p, cta.to(i32))
        hopper.let_the_next_kernel_start()
        voices = _voices(config.hopper), _voices(has_tensor_maps(config, p))
        branch(thread < WARP, partial(initialise, thread, *voices))
        barrier()
        branch(config.cluster > 1, hopper.cluster_barrier)
        consumer = Consumer(job, worker, thread, warp_uniform(thread >> 7), voices)
        branch(
            consumer.warpgroup < config.warpgroups,
            partial(consume, consumer),
            partial(produce, worker, thread - config.consumers),
        )

    def kernel(p: Arguments) -> None:
        multiply(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
