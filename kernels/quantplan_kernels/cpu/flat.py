"""The flat walk: a task is a range of elements, whatever the shape."""

from collections.abc import Callable

from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.tracing import Arguments, traced


def schedule(job: Elementwise, lanes: int) -> Callable[..., None]:
    """Work is counted in vectors of `lanes` elements, of which the last may be short."""
    unit = job.unit
    find_vector_end = traced(lambda p: job.vector_end(p, lanes))
    map_vector = traced(lambda p, index: job.apply(p, index, lanes))
    map_unit = traced(lambda p, index: job.apply(p, index, unit))

    def kernel(p: Arguments, start: int, stop: int) -> None:
        index, end = start * lanes, min(stop * lanes, p.count)
        vector_end = min(end, find_vector_end(p))
        while index < vector_end:
            map_vector(p, index)
            index += lanes
        while index < end:
            map_unit(p, index)
            index += unit

    return kernel
