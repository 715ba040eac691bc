"""The rules by which `gguf` encodes the simple formats, which serve wherever a block has no importance."""

from collections.abc import Callable
from dataclasses import replace
from math import e, log2

from quantplan_kernels.dsl.lanes import Lanes, f32, i32
from quantplan_kernels.dsl.primitives import absolute, branch, clamp, fma, where
from quantplan_kernels.formats.weights.search.levels import Even, Levels, round_codes
from quantplan_kernels.formats.weights.search.sub_blocks import Choice, SubBlocks, choose, ratio

_UNDER_A_HALF = 0.5 - 2.0**-25  # adding a half itself would carry the float just below it up to 1


def unless_weighted(s: SubBlocks, plain: Choice, search: Callable[[SubBlocks], Choice]) -> Choice:
    return branch(
        s.has_importance, lambda: choose(s.weighted, search(replace(s, only=s.weighted)), plain), lambda: plain
    )


def extreme_at_lowest(s: SubBlocks, levels: Even) -> Choice:
    scale = s.extreme() * (1 / levels.low)
    inverse = ratio(1, scale)
    s.set_codes(lambda x: clamp(x * inverse + (levels.zero + 0.5), 0, levels.high + levels.zero))
    return Choice(scale)


def whole_range(s: SubBlocks, levels: Even) -> Choice:
    low, high = s.bounds()
    scale = (high - low) / levels.high
    inverse = ratio(1, scale)
    s.set_codes(lambda x: clamp((x - low) * inverse + 0.5, 0, levels.high))
    return Choice(scale, minimum=low)


def amax_at_highest(s: SubBlocks, levels: Even) -> Choice:
    """A tie goes away from 0."""
    scale = absolute(s.as_one().extreme()) / levels.high
    inverse = ratio(1, scale)

    def code(x: Lanes) -> Lanes:
        steps = clamp(x * inverse, -levels.high, levels.high)
        return ((steps + where(steps < 0, -_UNDER_A_HALF, s.full(_UNDER_A_HALF))).to(i32) + levels.zero).to(f32)

    s.set_codes(code)
    return Choice(scale)


def binade_of_amax(s: SubBlocks, doubled_levels: Levels) -> Choice:
    """`2 ** floor(log2(amax)) / 8`. In f32, the logarithm of a number just under a power of two is whole."""
    bits = absolute(s.extreme()).view(i32)
    exponent, fraction = bits >> 23, (bits & 0x7FFFFF | 126 << 23).view(f32)
    above = (exponent - 126).to(f32)
    exponent += (fma(fraction - 1, log2(e), above) == above).to(i32)
    scale = (clamp(exponent - 3, 0, 254) << 23).view(f32)
    round_codes(s, doubled_levels, scale)
    return Choice(scale)
