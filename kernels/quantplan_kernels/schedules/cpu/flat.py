"""The flat walk: a task is a range of elements, whatever the shape."""

from collections.abc import Callable
from functools import reduce
from operator import and_

from quantplan_kernels.dsl.cpu.primitives import finish_streaming, prefetch
from quantplan_kernels.dsl.lanes import Arguments, Lanes
from quantplan_kernels.dsl.memory import WIDEST
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.elementwise import Elementwise

STREAMING_BYTES = 16 * 2**20  # an output this large leaves the cache anyway, so reading it in first is a waste
LOOK_AHEAD = 1024  # elements; the hardware's own prefetch stops at the end of each page


def schedule(job: Elementwise, lanes: int) -> Callable[..., None]:
    """Work is counted in vectors of `lanes` elements, of which the last may be short."""
    unit = job.unit
    streaming_job = job.streaming()

    @traced
    def should_stream(p: Arguments) -> Lanes:
        large = p.count * job.outputs[0].format.bits >= 8 * STREAMING_BYTES
        aligned = [tensor.base(p) & (WIDEST - 1) == 0 for tensor in job.outputs]
        apart = [output.base(p) != tensor.base(p) for output in job.outputs for tensor in job.inputs]
        every: Lanes = reduce(and_, (*aligned, *apart), large)
        return every

    def vector_mapper(job: Elementwise) -> Callable[..., None]:
        def map_vector(p: Arguments, index: Lanes) -> None:
            for tensor in job.inputs:
                prefetch(tensor.address(p, index + LOOK_AHEAD), lanes * tensor.format.bits // 8)
            job.apply(p, [index], lanes)

        return traced(map_vector)

    find_vector_end = traced(lambda p: job.vector_end(p, lanes))
    map_vector, stream_vector, fence = vector_mapper(job), vector_mapper(streaming_job), traced(finish_streaming)
    map_unit = traced(job.apply_to_unit)

    def kernel(p: Arguments, start: int, stop: int) -> None:
        index, end = start * lanes, min(stop * lanes, p.count)
        vector_end = min(end, find_vector_end(p))
        if should_stream(p):
            while index < vector_end:
                stream_vector(p, index)
                index += lanes
            fence()
        while index < vector_end:
            map_vector(p, index)
            index += lanes
        while index < end:
            map_unit(p, index)
            index += unit

    return kernel
