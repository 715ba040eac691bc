"""The flat walk: each CTA takes one stretch of elements, whatever the shape."""

from collections.abc import Callable

from numba import cuda

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64, u64
from quantplan_kernels.dsl.primitives import at_most
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.math.division import divide


def schedule(job: Elementwise, threads: int, lanes: int, steps: int, banded: bool = False) -> Callable[..., None]:
    """A thread takes up to `steps` vectors of `lanes` elements. Tails and misaligned operands go element by element.

    A CTA's `stretch` is a launch argument, so that a small problem can spread over more threads. If `banded`, a
    thread's vectors instead lie one `band` apart, which the host picks so that they share their scales.
    """
    unit = job.unit

    @traced
    def vectors_of(p: Arguments, cta: Lanes, thread: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        """The first index, the stride, and the index to stop at."""
        cta, thread, end = cta.to(i64), thread.to(i64), job.vector_end(p, lanes)
        if banded:
            stack, column = (n.to(i64) for n in divide(((cta * threads + thread) * lanes).to(u64), p.band))
            first = stack * steps * p.band.value + column
            return first, p.band.value, at_most(end, first + steps * p.band.value)
        start = cta * p.stretch
        return start + thread * lanes, constant(threads * lanes, i64), at_most(end, start + p.stretch)

    @traced
    def map_all(p: Arguments, first: Lanes, stride: Lanes) -> None:
        job.apply(p, [first + step * stride for step in range(steps)], lanes, one_context=banded)

    find_vector_end = traced(lambda p: job.vector_end(p, lanes))
    map_vector = traced(lambda p, index: job.apply(p, [index], lanes))
    map_unit = traced(job.apply_to_unit)

    def kernel(p: Arguments) -> None:
        index, stride, end = vectors_of(p, cuda.blockIdx.x, cuda.threadIdx.x)
        if index + (steps - 1) * stride < end:
            map_all(p, index, stride)
        else:
            while index < end:
                map_vector(p, index)
                index += stride
        vector_end, start = find_vector_end(p), cuda.blockIdx.x * p.stretch
        if vector_end < p.count:
            index = max(start, vector_end) + cuda.threadIdx.x * unit
            while index < min(start + p.stretch, p.count):
                map_unit(p, index)
                index += threads * unit

    return kernel
