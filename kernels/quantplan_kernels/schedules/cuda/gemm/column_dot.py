"""A transposed GEMM in f32 arithmetic, for any shape: a thread goes down one column of the weight, for one token."""

from collections.abc import Callable

from numba import cuda

from quantplan_kernels.dsl.lanes import Arguments, Lanes, i64, u32
from quantplan_kernels.dsl.primitives import at_most
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.float_dots import column_dot
from quantplan_kernels.math.division import divide


def schedule(job: Gemm, threads: int) -> Callable[..., None]:
    @traced
    def multiply(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        n_tile, token = (n.to(i64) for n in divide(cta.to(u32), p.m_tiles))
        column, own = n_tile * threads + thread.to(i64), job.routing.tile_arguments(p, token)._replace(k=p.k)
        job.epilogue.finish(own, token, column, column_dot(job, own, at_most(column, p.k - 1), token))

    def kernel(p: Arguments) -> None:
        multiply(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
