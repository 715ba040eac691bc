"""A task is a range of strips of columns, each one vector wide."""

from collections.abc import Callable

from quantplan_kernels.jobs.scaling import Scaling
from quantplan_kernels.schedules.cpu.sweep import for_each_item, looking_ahead
from quantplan_kernels.schedules.sweeps import sweep_columns


def schedule(job: Scaling, lanes: int, steps: int) -> Callable[..., None]:
    return for_each_item(lambda p, strip: sweep_columns(job, p, strip, looking_ahead(job, p), lanes, steps))
