"""A task is a range of strips of columns, each one vector wide."""

from collections.abc import Callable

from quantplan_kernels.cpu.sweep import alone, fetch_ahead, for_each_item
from quantplan_kernels.jobs.scaling import Scaling
from quantplan_kernels.lanes import Lanes
from quantplan_kernels.sweeps import sweep_columns
from quantplan_kernels.tracing import Arguments


def schedule(job: Scaling, lanes: int, steps: int) -> Callable[..., None]:
    def sweep(p: Arguments, strip: Lanes) -> None:
        team = alone()._replace(
            look_ahead=lambda piece, encoding: None if encoding else fetch_ahead(job, p, piece, 2 * lanes)
        )
        sweep_columns(job, p, strip, team, lanes, steps)

    return for_each_item(sweep)
