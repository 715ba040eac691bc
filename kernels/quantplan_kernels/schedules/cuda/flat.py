"""The flat walk: each CTA takes one stretch of elements, whatever the shape."""

from collections.abc import Callable
from functools import partial

from numba import cuda

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import hopper
from quantplan_kernels.dsl.cuda.ptx import statement
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64, u64
from quantplan_kernels.dsl.primitives import at_most, branch, loop
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.weights.blocks import BlockFormat
from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.team import WARP

_AHEAD = 2**20  # weights, which take about half a microsecond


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

    @traced
    def read_ahead(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        """The first warp fetches into L2 what a later CTA will decode."""

        def of_blocks(blocks: BlockFormat) -> None:
            def fetch(index: Lanes, _: None) -> None:
                statement("prefetch.global.L2 [$0];", blocks.address(p, index))

            start, line = cta.to(i64) * p.stretch + _AHEAD, memory.LINE * blocks.block_size // blocks.block_bytes
            loop(start + thread.to(i64) * line, at_most(start + p.stretch, p.count), WARP * line, fetch, None)

        if isinstance(job.context, BlockFormat):
            branch(thread < WARP, partial(of_blocks, job.context))

    start_early = traced(hopper.start_early)
    find_vector_end = traced(lambda p: job.vector_end(p, lanes))
    map_vector = traced(lambda p, index: job.apply(p, [index], lanes))
    map_unit = traced(job.apply_to_unit)

    def kernel(p: Arguments) -> None:
        start_early()
        read_ahead(p, cuda.blockIdx.x, cuda.threadIdx.x)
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
