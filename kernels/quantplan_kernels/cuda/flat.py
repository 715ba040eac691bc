"""The flat walk: each block of threads takes one stretch of elements, whatever the shape."""

from collections.abc import Callable

from numba import cuda

from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.lanes import Lanes
from quantplan_kernels.primitives import at_most, branch
from quantplan_kernels.tracing import Arguments, traced


def schedule(job: Elementwise, threads: int, lanes: int, steps: int) -> Callable[..., None]:
    """A thread takes `steps` vectors of `lanes` elements. Tails and misaligned operands go element by element."""
    stretch, unit = threads * lanes * steps, job.unit

    @traced
    def map_vectors(p: Arguments, first: Lanes, end: Lanes) -> None:
        # A step past the end loads the last vector again: that is cheaper than a branch between the loads.
        indices = [first + step * threads * lanes for step in range(steps)]
        finishers = job.fetch(p, [first, *(at_most(index, end - lanes) for index in indices[1:])], lanes)
        for index, finish in zip(indices, finishers, strict=True):
            branch(index < end, finish)

    find_vector_end = traced(lambda p: job.vector_end(p, lanes))
    map_unit = traced(lambda p, index: job.apply(p, index, unit))

    def kernel(p: Arguments) -> None:
        start, thread = cuda.blockIdx.x * stretch, cuda.threadIdx.x
        vector_end = find_vector_end(p)
        if start + thread * lanes < vector_end:
            map_vectors(p, start + thread * lanes, vector_end)
        if start + stretch > vector_end:
            index = max(start, vector_end) + thread * unit
            while index < min(start + stretch, p.count):
                map_unit(p, index)
                index += threads * unit

    return kernel
