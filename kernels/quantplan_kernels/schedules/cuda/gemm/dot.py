"""Dot products on packed weights in f32 arithmetic: a CTA splits k, for a few rows and a few tokens."""

from collections.abc import Callable
from functools import reduce
from operator import add

from numba import cuda

from quantplan_kernels.dsl.cuda.shared import SharedArray
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i64, join, u32
from quantplan_kernels.dsl.primitives import branch, where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.team import WARP, barrier, exchange


def _sum_in_warp(sums: Lanes, thread: Lanes) -> Lanes:
    """The warp's total of lane `thread % len(sums)`. While lanes remain, each exchange hands half of them over."""
    for bit in range(5):
        distance = constant(1 << bit, u32)
        if len(sums) == 1:
            sums += exchange(sums, distance)
        else:
            odd = thread >> bit & 1 == 1
            sums = where(odd, sums[1::2], sums[0::2]) + exchange(where(odd, sums[0::2], sums[1::2]), distance)
    return sums


def schedule(job: Gemm, threads: int, lanes: int, rows: int, tokens: int) -> Callable[..., None]:
    """`rows * tokens` is a power of two up to a warp. CTAs with the same rows are neighbours, to share the cache."""

    @traced
    def multiply(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        thread = thread.to(i64)
        down, across = (n.to(i64) for n in divide(cta.to(u32), p.token_tiles))
        first, p = experts.first_token(p, across, tokens), experts.of_tile(p, across)
        tile = [down * rows + row for row in range(rows)], [first + token for token in range(tokens)]
        partials = SharedArray(f32, threads)
        partials[thread] = _sum_in_warp(join(job.dot(p, *tile, lanes, 1, thread, threads)), thread)
        barrier()

        def finish() -> None:
            total = reduce(add, [partials[thread + first] for first in range(0, threads, WARP)])
            job.finish(p, tile[1][0] + (thread & tokens - 1), tile[0][0] + (thread >> tokens.bit_length() - 1), total)

        branch(thread < rows * tokens, finish)

    def kernel(p: Arguments) -> None:
        multiply(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
