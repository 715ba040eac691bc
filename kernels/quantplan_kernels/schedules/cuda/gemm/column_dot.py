"""A transposed GEMM in f32 arithmetic, for any shape: a thread goes down one column of the weight, for one token."""

from collections.abc import Callable

from numba import cuda

from quantplan_kernels.dsl.lanes import Arguments, Lanes, i64, u32
from quantplan_kernels.dsl.primitives import at_most
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs import experts
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.math.division import divide


def schedule(job: Gemm, threads: int) -> Callable[..., None]:
    @traced
    def multiply(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        across, token = (n.to(i64) for n in divide(cta.to(u32), p.token_tiles))
        column, own = across * threads + thread.to(i64), experts.of_tile(p, token)._replace(k=p.k)
        total = job.column_dot(own, at_most(column, p.k - 1), token)
        job.finish(own._replace(n=p.k), token, column, total)

    def kernel(p: Arguments) -> None:
        multiply(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
