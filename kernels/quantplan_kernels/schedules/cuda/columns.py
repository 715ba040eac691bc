"""A CTA sweeps a strip of columns: each warp spans the strip, and the warps take its rows in turn."""

from collections.abc import Callable
from functools import partial

from numba import cuda

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.scaling import Scaling
from quantplan_kernels.schedules.cuda.team import WARP, merge_down_warps
from quantplan_kernels.schedules.sweeps import Team, sweep_columns


def schedule(job: Scaling, threads: int, lanes: int, steps: int, registers: int = 0) -> Callable[..., None]:
    @traced
    def sweep(p: Arguments, strip: Lanes, thread: Lanes, size: Lanes) -> None:
        thread, warps = thread.to(i64), size.to(i64) >> 5
        merge = partial(merge_down_warps, job.adds, thread, warps, threads // WARP)
        team = Team(thread >> 5, thread & WARP - 1, warps, constant(WARP, i64), merge)
        job.for_many(p, lambda one: sweep_columns(one, p, strip.to(i64), team, lanes, steps))

    def kernel(p: Arguments) -> None:
        sweep(p, cuda.blockIdx.x, cuda.threadIdx.x, cuda.blockDim.x)

    return kernel
