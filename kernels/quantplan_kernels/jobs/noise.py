"""The noise of stochastic rounding, which depends only on the `seed` and on an element's index."""

from quantplan_kernels.dsl.lanes import Arguments, Lanes, i64, interleave, u32
from quantplan_kernels.dsl.primitives import branch, lane_numbers, rarely, where
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.jobs.tensors import single_value
from quantplan_kernels.math.philox import philox


def noise(p: Arguments, index: Lanes, lanes: int) -> Lanes:
    """For neighbours from one index on, or for several indices. Eight elements share a counter, at 16 bits each."""
    seed = single_value(p, "seed", FORMATS["i64"])

    def at_once() -> Lanes:
        a, b, c, d = philox((index >> 3) + lane_numbers(lanes // 8, i64), seed)
        words = interleave(interleave(a, c), interleave(b, d))
        return interleave(words & 0xFFFF, words >> 16)

    def each_alone(further: Lanes) -> tuple[Lanes]:
        own = index + further.to(i64)
        (a, b, c, d), place = philox(own >> 3, seed), own.to(u32)
        word = where(place & 4 == 0, where(place & 2 == 0, a, b), where(place & 2 == 0, c, d))
        return (word >> (place & 1) * 16 & 0xFFFF,)

    if len(index) > 1:
        return each_alone(lane_numbers(1, u32))[0]
    return branch(lanes % 8 == 0 and index & 7 == 0, at_once, lambda: rarely(each_alone, lane_numbers(lanes, u32))[0])
