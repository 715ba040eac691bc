"""A team of threads sweeps a block of any shape and size."""

from collections.abc import Callable
from functools import partial

from numba import cuda

from quantplan_kernels.dsl.lanes import Arguments, Lanes, i64
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.scaling import Scaling
from quantplan_kernels.schedules.cuda.team import add_in_team, join_team
from quantplan_kernels.schedules.sweeps import sweep_block


def schedule(job: Scaling, threads: int, lanes: int, steps: int) -> Callable[..., None]:
    """`team_across` of a team's threads, a power of two, share each run."""

    @traced
    def sweep(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        number, team = join_team(p, thread, p.team_across)
        team = team._replace(merge=partial(add_in_team, p, thread)) if job.adds else team
        job.for_many(p, lambda one: sweep_block(one, p, cta.to(i64) * p.teams + number, team, lanes, steps))

    def kernel(p: Arguments) -> None:
        sweep(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
