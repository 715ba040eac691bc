"""A lane for each output of a layer. Those past the last whole vector go one at a time."""

from collections.abc import Callable

from quantplan_kernels.dsl.cpu.primitives import for_range
from quantplan_kernels.dsl.lanes import Arguments, Lanes
from quantplan_kernels.dsl.primitives import branch
from quantplan_kernels.jobs.gptq import ErrorFeedback
from quantplan_kernels.schedules.cpu.sweep import for_each_item


def schedule(job: ErrorFeedback, lanes: int) -> Callable[..., None]:
    def work(p: Arguments, vector: Lanes) -> None:
        first = vector * lanes
        branch(
            first + lanes <= p.outputs,
            lambda: job.apply(p, first, lanes),
            lambda: for_range(first, p.outputs, 1, lambda output: job.apply(p, output, 1)),
        )

    return for_each_item(work)
