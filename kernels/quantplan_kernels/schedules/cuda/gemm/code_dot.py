"""Dot products of codes without tensor cores: a warp splits K, for a few rows and a few tokens."""

from collections.abc import Callable

from numba import cuda

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64, u32
from quantplan_kernels.dsl.primitives import branch
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.gemm import GROUP, Gemm
from quantplan_kernels.jobs.gemm.code_dots import CodeDots
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.team import WARP, exchange


def schedule(job: Gemm, threads: int, rows: int, tokens: int) -> Callable[..., None]:
    """Each warp has `rows` rows. CTAs with the same rows are neighbours, to share the cache."""

    @traced
    def multiply(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        n_tile, m_tile = (n.to(i64) for n in divide(cta.to(u32), p.m_tiles))
        warp, lane = thread.to(i64) >> 5, thread.to(i64) & WARP - 1
        token, row = job.routing.first_token(m_tile, tokens), (n_tile * (threads // WARP) + warp) * rows
        tile = [token + i for i in range(tokens)], [row + i for i in range(rows)]
        dots = CodeDots(job, job.routing.tile_arguments(p, m_tile), *tile, words=4, width=1)
        acc = dots.accumulate(GROUP, lane, WARP)
        for bit in range(5):
            acc += exchange(acc, constant(1 << bit, u32))
        branch(lane == 0, lambda: dots.finish(acc))

    def kernel(p: Arguments) -> None:
        multiply(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
