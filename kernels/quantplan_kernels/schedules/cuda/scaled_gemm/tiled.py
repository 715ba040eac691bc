"""A GEMM of codes for many tokens: on `wgmma` for Hopper, and on `mma.sync` for other cards.

Tokens are the tensor cores' first operand, so a thread has few tokens' scales to keep and neighbouring outputs to
store. Exact sums stay in the tensor cores to the end. All others are added to f32 totals after each step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from numba import cuda

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.byte_products import dot4
from quantplan_kernels.dsl.bytewise import EACH_BYTE
from quantplan_kernels.dsl.cuda import hopper, mma, shared, tma, wgmma
from quantplan_kernels.dsl.cuda.ptx import statement, statement_if
from quantplan_kernels.dsl.cuda.ring import Turn, publish_barriers
from quantplan_kernels.dsl.cuda.wgmma import Sums
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, constant, f32, i32, i64, join, u32
from quantplan_kernels.dsl.primitives import at_most, branch, where
from quantplan_kernels.dsl.target import target
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.scaled_gemm import GROUP, Channels, ScaledGemm, Tokens
from quantplan_kernels.schedules.cuda.gemm.mma_config import PIECE
from quantplan_kernels.schedules.cuda.gemm.persistent.config import PANEL_PITCH, WARPGROUP, swizzled
from quantplan_kernels.schedules.cuda.gemm.streaming import split
from quantplan_kernels.schedules.cuda.scaled_gemm.codes import TensorCores
from quantplan_kernels.schedules.cuda.scaled_gemm.config import TiledConfig
from quantplan_kernels.schedules.cuda.scaled_gemm.stages import Tile, Worker
from quantplan_kernels.schedules.cuda.team import WARP, barrier, exchange, warp_uniform

_CONSUMERS = 1  # their named barrier
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232  # once two warpgroups have traded with a third
_SCALE, _BIAS, _WEIGHT_SUM = range(3)  # what the epilogue keeps in shared memory for each row


class Progress(NamedTuple):
    turn: Turn
    in_use: Lanes  # the slot that instructions under way may still be reading
    weight_sum: Lanes  # of the row of the tile that has the thread's number
    sums: tuple[Sums, ...]  # for each 16 tokens of the warp


@dataclass(frozen=True)
class Consumer:
    job: ScaledGemm
    config: TiledConfig
    worker: Worker
    thread: Lanes
    warp: Lanes
    voices: Lanes  # the threads of a warp that release a stage

    @property
    def lane(self) -> Lanes:
        return self.thread & WARP - 1

    @property
    def corner(self) -> tuple[Lanes, Lanes]:
        """The warp's first token and first row, within a tile."""
        tokens, rows = self.config.warp_shape
        down, across = split(self.warp, self.config.block_n // rows)
        return down * tokens, across * rows

    @property
    def cores(self) -> TensorCores:
        return TensorCores(self.job, widens=target().sm < 89)

    def multiply(self, tile: Tile, turn: Turn) -> Turn:
        job, p, config, (height, width) = self.job, tile.p, self.config, self.config.warp_shape
        tokens = [(tile.first_token + self.corner[0] + (self.lane >> 2) + i).to(i64) for i in range(0, height, 8)]
        of_tokens = [job.tokens(p, token) for token in tokens]  # now, so that their latency is hidden
        channel = job.channels(p, (tile.first_row + self.thread).to(i64))
        zeros = (constant(0, i32 if job.exact else f32),) * (width // 2)
        sums = (wgmma.settled(zeros) if config.hopper and job.exact else zeros,) * (height // 16)
        done = self.worker.each_step(
            partial(self._step, tile, tokens), Progress(turn, constant(-1, i32), constant(0, i32), sums)
        )
        sums = done.sums
        if config.hopper and job.exact:
            sums = (wgmma.finished(sums[0]),)
            self._release(done.in_use)
        self._share(channel, done.weight_sum)
        for first, (place, token) in product(range(0, width, 32), enumerate(tokens)):
            own = join([sums[place // 2][first // 2 + 4 * i + place % 2 * 2 + j] for i in range(4) for j in range(2)])
            outputs = self._outputs(own, of_tokens[place], self.corner[1] + first)
            self._store(p, token, tile.first_row + self.corner[1] + first, outputs)
        return done.turn

    def _step(self, tile: Tile, tokens: list[Lanes], step: Lanes, progress: Progress) -> Progress:
        config, ring, (turn, in_use, weight_sum, sums) = self.config, self.config.ring, progress
        scales = self._scales(tile, tokens, step.to(i64))
        ring.wait_until_full(turn)
        branch(config.hopper and experts.is_routed(tile.p), tma.publish_to_async)
        stage, sums_a_row = (
            ring.stage(turn),
            self.job.exact and self.job.has_zero_point(self.worker.p) & (self.thread < config.block_n),
        )
        weight_sum = branch(sums_a_row, partial(self._add_weights, stage, weight_sum), lambda: weight_sum)
        if not config.hopper:
            sums = tuple(self._by_mma(stage, sums, scales[0]))
            self._release(turn.slot)
        elif self.job.exact:
            wgmma.begin_group()
            sums = (wgmma.multiply_bytes("s8", sums[0], *self._matrices(stage, 0)),)
            wgmma.end_group()
            self._release(in_use)
        else:
            sums = (self._by_promoting(turn, sums[0], scales),)
        return Progress(ring.after(turn), turn.slot, weight_sum, sums)

    def _scales(self, tile: Tile, tokens: list[Lanes], group: Lanes) -> list[list[Lanes | None]]:
        """For each block of weights in the tile, and each of the thread's tokens."""
        job, p, firsts = self.job, tile.p, range(0, self.config.block_n, GROUP)
        if not job.grouped:
            return [[None] * len(tokens) for _ in firsts]
        of_tokens = [job.group_scale(p, token, group) for token in tokens]
        blocks = [job.block_scale(p, (tile.first_row + first).to(i64), group) for first in firsts]
        return [[one * block for one in of_tokens] for block in blocks]

    def _release(self, slot: Lanes) -> None:
        self.config.ring.release(slot, self.lane, self.voices)

    def _add_weights(self, stage: Lanes, total: Lanes) -> Lanes:
        for piece in range(GROUP // PIECE):
            for word in shared.load(stage + self.config.weights_start + swizzled(self.thread, piece), u32, 4):
                total = dot4(constant(EACH_BYTE, u32), word, total)
        branch(self.config.hopper, tma.publish_to_async)
        return total

    def _matrices(self, stage: Lanes, first_row: int) -> tuple[Lanes, Lanes]:
        weights = stage + self.config.weights_start + first_row * PANEL_PITCH
        return wgmma.matrix(stage + (self.warp >> 2) * (64 * PANEL_PITCH)), wgmma.matrix(weights)

    def _by_promoting(self, turn: Turn, totals: Sums, scales: list[list[Lanes | None]]) -> Sums:
        """One block of weights at a time, for want of registers. Meanwhile the other warpgroup has the tensor cores."""
        cores, width, promoted = self.cores, self.config.block_n // len(scales), list[Lanes]()
        for block, of_tokens in enumerate(scales):
            sums = wgmma.product_of_bytes(
                cores.element, width, *self._matrices(self.config.ring.stage(turn), block * width)
            )
            branch(block == len(scales) - 1, lambda: self._release(turn.slot))
            promoted += _promoted(cores, totals[len(promoted) :], sums, of_tokens)
        return tuple(promoted)

    def _by_mma(self, stage: Lanes, totals: tuple[Sums, ...], scales: list[Lanes | None]) -> list[Sums]:
        cores, lane, (first_token, first_row), pieces = self.cores, self.lane, self.corner, range(0, GROUP // PIECE, 2)
        token, row = first_token + (lane & 15), first_row + (lane & 7) + (lane >> 4) * 8
        of_tokens = [stage + swizzled(token, piece + (lane >> 4)) for piece in pieces]
        of_rows = [stage + self.config.weights_start + swizzled(row, piece + (lane >> 3 & 1)) for piece in pieces]
        a = [
            [cores.operand(mma.load_matrices(at + i * 16 * PANEL_PITCH)) for at in of_tokens]
            for i in range(len(totals))
        ]
        results: list[Sums] = [() for _ in totals]
        for first in range(0, self.config.warp_shape[1], 16):
            pairs = [mma.load_matrices(at + first * PANEL_PITCH) for at in of_rows]
            for half in (0, 2):
                b = [cores.operand(pair[half : half + 2]) for pair in pairs]
                for i, done in enumerate(results):
                    own = totals[i][len(done) : len(done) + 4]
                    sums = join(own) if self.job.exact else cores.zeros()
                    for left, right in zip(a[i], b, strict=True):
                        sums = cores.multiply(left, right, sums)
                    results[i] += (*sums,) if self.job.exact else _promoted(cores, own, (*sums,), scales[2 * i :])
        return results

    def _of_row(self, what: int, row: Lanes) -> Lanes:
        return (what * self.config.block_n + row) * 4 + self.config.ring.end

    def _share(self, channel: Channels, weight_sum: Lanes) -> None:
        """Each thread has one row's part of the epilogue, and needs that of many."""

        def write() -> None:
            for what, value in {_SCALE: channel.scale, _BIAS: channel.bias, _WEIGHT_SUM: weight_sum}.items():
                if value is not None:
                    shared.store(self._of_row(what, self.thread), value)

        statement(f"bar.sync {_CONSUMERS}, {self.config.consumers};")
        branch(self.thread < self.config.block_n, write)
        statement(f"bar.sync {_CONSUMERS}, {self.config.consumers};")

    def _outputs(self, sums: Lanes, tokens: Tokens, first_row: Lanes) -> Lanes:
        """Of one token and 32 rows, the thread has two in each eight."""

        def of_rows(what: int, dtype: DType) -> Lanes:
            first = self._of_row(what, first_row + (self.lane & 3) * 2)
            return join([shared.load(first + further * 4, dtype, 2) for further in range(0, 32, 8)])

        sums = self.job.centred(self.worker.p, sums, tokens, partial(of_rows, _WEIGHT_SUM, i32))
        channels = Channels(None if self.job.grouped else of_rows(_SCALE, f32), of_rows(_BIAS, f32))
        return self.job.outputs(sums, tokens, channels)

    def _store(self, p: Arguments, token: Lanes, first_row: Lanes, outputs: Lanes) -> None:
        """The four threads that share a token trade outputs, so that each has eight neighbours."""
        size, words = outputs.dtype.itemsize, outputs.view(u32)
        pairs = [words[first : first + size // 2] for first in range(0, len(words), size // 2)]
        for bit in (1, 2):
            odd = self.lane & bit != 0
            for low, high in ((place, place + bit) for place in range(4) if not place & bit):
                other = exchange(where(odd, pairs[low], pairs[high]), constant(bit, u32))
                pairs[low], pairs[high] = where(odd, other, pairs[low]), where(odd, pairs[high], other)
        row, outputs = (first_row + (self.lane & 3) * 8).to(i64), join(pairs).view(outputs.dtype)
        address, present = self.job.output_address(p, token, row), where(token < p.m, at_most(p.n - row, 8), 0).to(i32)

        def singly() -> None:
            for place, output in enumerate(outputs):
                statement_if(present > place, f"st.global.b{8 * size} [$0+{place * size}], $1;", address, output)

        branch(
            (present == 8) & (memory.misalignment(address, PIECE) == 0), lambda: memory.store(address, outputs), singly
        )


def _promoted(cores: TensorCores, totals: Sums, sums: Sums, scales: list[Lanes | None]) -> Sums:
    """As many totals as there are sums. Of each four, two have the first scale and two the second."""
    return tuple(cores.promote(totals[place], one, scales[place // 2 % 2]) for place, one in enumerate(sums))


def schedule(job: ScaledGemm, threads: int, registers: int, **sizes: Any) -> Callable[..., None]:
    config = TiledConfig(**sizes)
    trades = config.hopper and config.consumers > WARPGROUP

    def initialise(lane: Lanes, producers: Lanes, voices: Lanes) -> None:
        config.ring.initialise(lane, producers, voices * (config.consumers // WARP))
        publish_barriers()

    def consume(consumer: Consumer) -> None:
        branch(trades, partial(wgmma.set_registers, _CONSUMER_REGISTERS, more=True))
        hopper.wait_for_the_kernel_ahead()
        consumer.worker.each_tile(consumer.multiply)
        branch(config.cluster > 1, hopper.cluster_barrier)

    def produce(worker: Worker, thread: Lanes) -> None:
        branch(trades, partial(wgmma.set_registers, _PRODUCER_REGISTERS, more=False))
        hopper.wait_for_the_kernel_ahead()
        worker.load(thread)
        branch(config.cluster > 1, hopper.cluster_barrier)

    @traced
    def multiply(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        thread, worker = thread.to(i32), Worker(job, config, p, *split(cta.to(i32), config.cluster))
        hopper.let_the_next_kernel_start()
        # One voice would always do, but racecheck cannot follow that into `cp.async`.
        producers, voices = branch(
            worker.by_tma,
            lambda: (*constant([1, 1], i32),),
            lambda: (*constant([WARPGROUP, WARP // config.cluster], i32),),
        )
        branch(thread < WARP, partial(initialise, thread, producers, voices))
        barrier()
        branch(config.cluster > 1, hopper.cluster_barrier)
        warp = warp_uniform(thread >> 5)
        branch(
            warp < config.consumers // WARP,
            partial(consume, Consumer(job, config, worker, thread, warp, voices)),
            partial(produce, worker, thread - config.consumers),
        )

    def kernel(p: Arguments) -> None:
        multiply(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
