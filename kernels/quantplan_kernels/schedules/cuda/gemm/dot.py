"""Dot products on packed weights in f32 arithmetic: a CTA splits K, for a few rows and a few tokens."""

from collections.abc import Callable
from functools import reduce
from operator import add

from numba import cuda

from quantplan_kernels.dsl.cuda.shared import SharedArray
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i64, join, u32
from quantplan_kernels.dsl.primitives import branch, where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.float_dots import dots
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.team import WARP, barrier, exchange


def _sum_in_warp(sums: Lanes, thread: Lanes) -> Lanes:
    """Return the warp's total of `sums[thread % len(sums)]`. Each shuffle hands over half of the values that remain."""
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
        n_tile, m_tile = (n.to(i64) for n in divide(cta.to(u32), p.m_tiles))
        first_row, first_token = n_tile * rows, job.routing.first_token(m_tile, tokens)
        p, each = job.routing.tile_arguments(p, m_tile), job.epilogue.rows_per_output
        tile = [first_row + row for row in range(rows)], [first_token + token for token in range(tokens)]
        partials = SharedArray(f32, threads)
        partials[thread] = _sum_in_warp(join(dots(job, p, *tile, lanes, thread, threads)), thread)
        barrier()

        def total(place: Lanes) -> Lanes:
            return reduce(add, [partials[place + first] for first in range(0, threads, WARP)])

        token, row = thread & tokens - 1, (thread >> tokens.bit_length() - 1) * each
        places = [(row + half) * tokens + token for half in range(each)]
        branch(
            row < rows,
            lambda: job.epilogue.finish(p, first_token + token, first_row + row, join([*map(total, places)])),
        )

    def kernel(p: Arguments) -> None:
        multiply(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
