"""Searches for formats whose weights are `scale * code + minimum`."""

from math import inf
from typing import NamedTuple

from quantplan_kernels.dsl.lanes import Lanes, i32, u32
from quantplan_kernels.dsl.primitives import at_least, fma, rint, where
from quantplan_kernels.formats.weights.search.levels import Even, Sums, measure, round_codes
from quantplan_kernels.formats.weights.search.scales import Reach, as_unit
from quantplan_kernels.formats.weights.search.sub_blocks import (
    Choice,
    SubBlocks,
    as_half,
    best_of,
    better,
    ratio,
    repeat,
    smaller,
)


class _Line(NamedTuple):
    error: Lanes
    scale: Lanes
    minimum: Lanes
    sums: Sums


def _solve(aa: Lanes, ab: Lanes, bb: Lanes, ra: Lanes, rb: Lanes) -> tuple[Lanes, Lanes]:
    """Least squares in two unknowns, from its normal equations. Where they are all but singular, the first stays."""
    lean = ratio(ab, bb)
    spread = fma(-lean, ab, aa)
    first = where(spread > aa * 2.0**-14, ratio(fma(-lean, rb, ra), spread), 0)
    return first, ratio(fma(-first, ab, rb), bb)


def _row_and_column(turn: Lanes, width: int) -> tuple[Lanes, Lanes]:
    row = rint(fma(turn, 1 / width, 0.5 / width - 0.5))
    return row, fma(row, -width, turn)


def _weight(s: SubBlocks) -> Lanes:
    return s.sums(lambda _, w, total: total + w, s.full(0))


def _best_line(s: SubBlocks, levels: Even, reach: Reach, weight: Lanes, *, from_below_zero: bool) -> _Line:
    """Each end of the weights' range is tried at each place of `reach`, counted outwards from its end of the levels."""

    def refit(scale: Lanes, minimum: Lanes) -> _Line:
        sums = measure(s, levels, scale, minimum)
        wider, higher = _solve(sums.qq, sums.q, weight, sums.rq, sums.r)
        if from_below_zero:
            at_zero = minimum + higher > 0
            wider = where(at_zero, ratio(fma(minimum, sums.q, sums.rq), sums.qq), wider)
            higher = where(at_zero, -minimum, higher)
        error = sums.rr - 2 * fma(wider, sums.rq, higher * sums.r) + _stiffness(sums, weight, wider, higher)
        return _Line(error, scale + wider, minimum + higher, sums)

    def attempt(turn: Lanes) -> _Line:
        step = (reach.last - reach.first) / (reach.places - 1)
        below, above = (fma(place, step, reach.first) for place in _row_and_column(turn, reach.places))
        scale = (high - low) / (below + above + levels.high)
        return refit(scale, fma(below, scale, low))

    low, high = s.bounds()
    low = smaller(low, s.full(0)) if from_below_zero else low
    best = best_of(reach.places**2, attempt, _Line(s.full(inf), (high - low) / levels.high, low, Sums.zeros(s)))
    return repeat(3, lambda _, best: better(best, refit(best.scale, best.minimum)), best)


def _stiffness(sums: Sums, weight: Lanes, wider: Lanes, higher: Lanes) -> Lanes:
    """The weighted squares of how far the decoded weights move, if their scale and minimum change by so much."""
    return fma(wider, fma(wider, sums.qq, 2 * higher * sums.q), higher * higher * weight)


def one_line(s: SubBlocks, levels: Even, reach: Reach) -> Choice:
    """For a block that has one scale and one minimum."""
    line = _best_line(s, levels, reach, _weight(s), from_below_zero=False)
    scale, minimum = as_half(line.scale), as_half(line.minimum)
    round_codes(s, levels, scale, minimum)
    return Choice(scale, minimum=minimum)


class _Counted(NamedTuple):
    error: Lanes
    scale_unit: Lanes
    depth_unit: Lanes
    scale: Lanes
    depth: Lanes
    sums: Sums


def counted_lines(s: SubBlocks, levels: Even, counts: Even, reach: Reach) -> Choice:
    """For scales, and depths of minimums below 0, that are whole `counts` of the block's two units."""
    weight = _weight(s)
    ideal = _best_line(s, levels, reach, weight, from_below_zero=True)
    widest, deepest = s.furthest(at_least(ideal.scale, 0)), s.furthest(-ideal.minimum)
    mean_code = ratio(ideal.sums.q, weight)

    def near_ideal(scale_unit: Lanes, depth_unit: Lanes, wider: Lanes | int = 0, deeper: Lanes | int = 0) -> _Counted:
        """The depth makes up for the scale's rounding. The error is what the ideal's codes would gain."""
        scale = counts.nearest(ideal.scale / scale_unit + wider)
        off = fma(scale, scale_unit, -ideal.scale)
        depth = counts.nearest(fma(off, mean_code, -ideal.minimum) / depth_unit + deeper)
        error = _stiffness(ideal.sums, weight, off, -fma(depth, depth_unit, ideal.minimum))
        return _Counted(error, scale_unit, depth_unit, scale, depth, ideal.sums)

    def estimate(turn: Lanes) -> _Counted:
        scales, depths = (fma(place, -0.25, counts.high + 0.5) for place in _row_and_column(turn, 8))
        counted = near_ideal(as_unit(widest / scales), as_unit(deepest / depths))
        return counted._replace(error=s.total(counted.error))

    def improve(_: Lanes, state: tuple[_Counted, Lanes, Lanes]) -> tuple[_Counted, Lanes, Lanes]:
        best, scale_unit, depth_unit = state

        def attempt(turn: Lanes) -> _Counted:
            wider, deeper = _row_and_column(turn, 3)
            counted = near_ideal(scale_unit, depth_unit, wider - 1, deeper - 1)
            sums = measure(s, levels, counted.scale * scale_unit, -counted.depth * depth_unit)
            return counted._replace(error=sums.rr, sums=sums)

        found = best_of(9, attempt, best._replace(error=s.full(inf)))
        n, m, sums = found.scale, -found.depth, found.sums
        terms = n * n * sums.qq, n * m * sums.q, m * m * weight, n * sums.rq, m * sums.r
        wider, deeper = _solve(*map(s.total, terms))
        best = better(best, found._replace(error=s.total(found.error)))
        return best, as_unit(scale_unit + wider), as_unit(depth_unit + deeper)

    plain = near_ideal(as_unit(widest / counts.high), as_unit(deepest / counts.high))._replace(error=s.full(inf))
    first = best_of(64, estimate, plain)
    best = repeat(3, improve, (first._replace(error=s.full(inf)), first.scale_unit, first.depth_unit))[0]
    round_codes(s, levels, best.scale * best.scale_unit, -best.depth * best.depth_unit)
    return Choice(best.scale_unit, best.scale.to(i32).view(u32), best.depth_unit, best.depth.to(i32).view(u32))
