"""A team of threads sweeps a block of any shape and size."""

from collections.abc import Callable

from numba import cuda

from quantplan_kernels.cuda.team import join_team
from quantplan_kernels.jobs.scaling import Scaling
from quantplan_kernels.lanes import Lanes, i64
from quantplan_kernels.sweeps import sweep_block
from quantplan_kernels.tracing import Arguments, traced


def schedule(job: Scaling, threads: int, lanes: int, steps: int) -> Callable[..., None]:
    """`team_across` of a team's threads, a power of two, share each run."""

    @traced
    def sweep(p: Arguments, group: Lanes, thread: Lanes) -> None:
        number, team = join_team(p, thread, p.team_across)
        sweep_block(job, p, group.to(i64) * p.teams + number, team, lanes, steps)

    def kernel(p: Arguments) -> None:
        sweep(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
