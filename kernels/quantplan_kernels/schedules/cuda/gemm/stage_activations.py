"""The launch ahead of the packed mainloop, which copies the activations to the workspace as its stages hold them.

An MMA takes one word of K from each of four threads in turn, and a thread decodes a span of 64 neighbours. So a token's
chunk is transposed as a matrix of words with a row for each span, which lets the weights stay as they are stored.
The copy also takes care of strides, alignment, experts' gathering and the end of a row, and leaves each stage as one
range of bytes, which TMA can multicast.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from numba import cuda

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import hopper
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, i64, join, u32
from quantplan_kernels.dsl.primitives import at_most, branch, loop, where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.half2 import BF16_PARTS
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.column_order import gather_columns, source_columns
from quantplan_kernels.jobs.gemm.routing import SORTED
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.gemm.configs import CHUNK, SLICE_BYTES, SPAN, STAGED_ROWS, WARP, swizzled
from quantplan_kernels.schedules.cuda.team import from_lane

_SLICES = 4  # K slices for each warp, in which a thread has one vector


@dataclass(frozen=True)
class _Warp:
    """It stages `STAGED_ROWS` rows of four K slices. A token in f32 is two rows."""

    job: Gemm
    transposed: bool  # such weights go through smem, so K stays in order
    interleaved: bool
    reorders: bool
    p: Arguments
    first_token: Lanes
    destination: Callable[[Lanes | int], Lanes]  # of the thread's vector, in one of the warp's rows
    k_block: Lanes
    lane: Lanes

    @property
    def size(self) -> int:
        return self.job.activation_format.bits // 8

    @property
    def tokens(self) -> int:
        return STAGED_ROWS // (2 if self.size == 4 else 1)

    @property
    def word_offsets(self) -> range:
        """The distances along K of the four words of the thread's vector."""
        return range(0, 8, 2) if self.transposed else range(0, CHUNK, SPAN)

    @property
    def first_k(self) -> Lanes:
        """Where the first of those starts. Four K slices hold one chunk of 16-bit elements, or two of bytes."""
        if self.size == 1:
            return (2 * self.k_block + (self.lane >> 4)) * CHUNK + 4 * (self.lane & 15)
        return self.k_block * CHUNK + (8 if self.transposed else 2) * self.lane

    def run(self) -> None:
        p, count = self.p, at_most(self.p.m - self.first_token, self.tokens)
        by_words = (p.activation | (p.gemm_k | p.activation_padding) * self.size) & 3 == 0
        reorders = self.reorders and p.column_order != 0
        branch(
            count > 0,
            lambda: branch(by_words & (reorders ^ True), self._copy_words, partial(self._gather, count, reorders)),
        )

    def _rows(self, elements: Lanes) -> list[Lanes]:
        """Return the vector of each row of B that a token's elements become."""
        return [part.pairs(elements.view(f32)) for part in BF16_PARTS] if self.size == 4 else [elements.view(u32)]

    def _copy_words(self) -> None:
        left = (self.p.gemm_k - self.first_k).to(i32)

        def load(token: int, offsets: Iterable[int]) -> Lanes:
            """Load a token's activations at these K offsets. They are zeros past its end."""
            source = self.job.activation_address(self.p, self.first_token + token) + self.size * self.first_k
            loads = ((left > offset, partial(memory.load, source + self.size * offset, u32)) for offset in offsets)
            return join([branch(present, one, lambda: constant(0, u32)) for present, one in loads])

        offsets = [offset + half for offset in self.word_offsets for half in range(2 if self.size == 4 else 1)]
        loaded = [load(token, offsets) for token in range(self.tokens)]
        for row, vector in enumerate(vector for words in loaded for vector in self._rows(words)):
            memory.store(self.destination(row), self._interleave(vector) if self.interleaved else vector)

    def _interleave(self, words: Lanes) -> Lanes:
        """Of the eight elements that four neighbouring threads have in order, the `i`th gets `i` and `i + 4`."""
        first = (self.lane & 28 | self.lane >> 1 & 1).to(u32)
        low, high = (from_lane(words, first + at) for at in (0, 2))
        return permute(low, high, (self.lane & 1).to(u32) * 0x2222 + 0x5410)

    def _gather(self, count: Lanes, reorders: Lanes | bool) -> None:
        """Load element by element, which serves any alignment and a `column_order`."""
        p, within = self.p, (0, 4) if self.interleaved else range(4 if self.size == 1 else 2)
        first = self.first_k - (self.lane & 3) * self.interleaved

        def gather_word(word: Lanes, _: None) -> None:
            columns = first + word * self.word_offsets.step + constant(within, i64)
            sources = branch(
                reorders, lambda: source_columns(p, columns), lambda: where(columns < p.gemm_k, columns, -1).to(i32)
            )
            loop(constant(0, i64), count, 1, partial(copy, word, sources), None)

        def copy(word: Lanes, sources: Lanes, token: Lanes, _: None) -> None:
            address = self.job.activation_address(p, self.first_token + token)
            rows = self._rows(gather_columns(address, sources, self.job.activation_format.storage))
            for part, bits in enumerate(rows):
                memory.store(self.destination(token * len(rows) + part) + 4 * word, bits)

        loop(constant(0, i64), 4, 1, gather_word, None)


def schedule(
    job: Gemm, threads: int, registers: int, transposed: bool, interleaved: bool, reorders: bool
) -> Callable[..., None]:
    """The job names no weight format, so that all formats share these kernels."""

    @traced
    def stage(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        group, k_block = (n.to(i64) for n in divide(cta.to(u32), p.k_blocks))
        warp, lane = group * (threads // WARP) + (thread.to(i64) >> 5), thread.to(i64) & WARP - 1
        m_tile, first_row = (n.to(i64) for n in divide((warp * STAGED_ROWS).to(u32), p.block_m))
        k_slice = (m_tile * p.k_blocks.value + k_block) * _SLICES + (lane >> 3)
        start = p.workspace + p.staged_start + k_slice * p.block_m.value * SLICE_BYTES
        first_token = warp * (STAGED_ROWS // (2 if job.activation_format.bits == 32 else 1))

        def destination(row: Lanes | int) -> Lanes:
            address: Lanes = start + swizzled(first_row + row, lane)
            return address

        def copy() -> None:
            own = job.routing.tile_arguments(p, m_tile)
            _Warp(job, transposed, interleaved, reorders, own, first_token, destination, k_block, lane).run()

        # With experts it waits first, so that the GEMM can read the sorted table as soon as it starts.
        steps = hopper.let_the_next_kernel_start, hopper.wait_for_the_kernel_ahead
        for step in reversed(steps) if job.routing is SORTED else steps:
            step()
        branch(job.routing is not SORTED or m_tile < SORTED.m_tiles(p), copy)

    def kernel(p: Arguments) -> None:
        stage(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
