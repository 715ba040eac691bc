"""A thread for each output of a layer. It reads only what it wrote itself, so there is no barrier."""

from collections.abc import Callable

from numba import cuda

from quantplan_kernels.dsl.lanes import Arguments, Lanes, i64
from quantplan_kernels.dsl.primitives import branch
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.gptq import ErrorFeedback


def schedule(job: ErrorFeedback, threads: int) -> Callable[..., None]:
    @traced
    def work(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        output = cta.to(i64) * threads + thread.to(i64)
        branch(output < p.outputs, lambda: job.apply(p, output, 1))

    def kernel(p: Arguments) -> None:
        work(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
