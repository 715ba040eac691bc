"""A task is a range of rows. Each is read from memory for its sum of squares, and then again from the cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cpu.primitives import for_range, prefetch
from quantplan_kernels.dsl.cpu.vectors import spill
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64
from quantplan_kernels.dsl.primitives import absolute, at_most, fold, larger_amax, loop, where
from quantplan_kernels.formulas.normalization import LEAF, SUMS, pairwise
from quantplan_kernels.jobs.normalization import Normalizing, Part
from quantplan_kernels.schedules.cpu.sweep import for_each_item

T = TypeVar("T")


def schedule(job: Normalizing, lanes: int) -> Callable[..., None]:
    norm, dtype = job.norm, job.norm.wide.arithmetic

    def walk(row: Lanes, start: Lanes, end: Lanes, count: int, visit: Callable[[Part, T], T], state: T) -> T:
        """Vectors of `count`, and then what is left of the columns."""
        rest, state = loop(start, end - (count - 1), count, lambda at, s: visit(Part(row, at, count), s), state)
        return loop(rest, end, LEAF, lambda at, s: visit(Part.loose(row, at, end, job.unit), s), state)[1]

    def sum_of_squares(p: Arguments, row: Lanes) -> Lanes:
        sums = spill(constant([0] * SUMS, dtype))

        def add(part: Part, _: None) -> None:
            leaves = norm.leaves(part, norm.add(p, [part])[0])
            address = sums + (part.column[0] >> LEAF.bit_length() - 1 & SUMS - 1) * dtype.itemsize
            memory.store(address, memory.load(address, dtype, len(leaves)) + leaves)

        walk(row, constant(0, i64), p.width.value, 2 * lanes, add, None)
        return pairwise(memory.load(sums, dtype, SUMS))

    def fetch_next_row(p: Arguments, part: Part) -> None:
        below, size = part._replace(row=part.row + 1, column=part.column[0]), lanes * norm.data.bits // 8
        ahead = norm.input.address(p, below.place(p, p.input_padding))
        prefetch(ahead, size)
        prefetch(where(p.residual != 0, norm.residual.address(p, below.place(p)), ahead), size)

    def do_span(p: Arguments, row: Lanes, inverse: Lanes, start: Lanes) -> None:
        over_span: Any = partial(walk, row, start, at_most(start + p.span.value, p.width.value), lanes)

        def values(part: Part) -> Lanes:
            return norm.normalized(p, [part], norm.again(p, [part]), inverse)[0]

        def measure(part: Part, amax: Lanes) -> Lanes:
            return larger_amax(amax, absolute(values(part)) if part.lanes == lanes else job.amax(part, values(part)))

        def encode(part: Part, _: None) -> None:
            fetch_next_row(p, part)
            job.write(p, part, scales, values(part))

        zeros = constant([0] * lanes, dtype)
        scales = job.settle(p, Part(row, start, lanes), lambda: fold(larger_amax, over_span(measure, zeros)))
        if job.output:
            over_span(encode, None)

    def do_row(p: Arguments, row: Lanes) -> None:
        inverse = job.inverse(p, row, sum_of_squares(p, row), True)
        for_range(0, p.width.value, p.span.value, partial(do_span, p, row, inverse))

    return for_each_item(do_row)
