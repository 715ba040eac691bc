"""Searches for formats whose weights are `scale * level`."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple, Protocol

from quantplan_kernels.dsl.lanes import Lanes, f32, i32, u32
from quantplan_kernels.dsl.primitives import absolute, clamp, fma, where
from quantplan_kernels.formats.minifloat import E4M3, round_to, value_of
from quantplan_kernels.formats.weights.search.levels import Even, Levels, Sums, measure, round_codes
from quantplan_kernels.formats.weights.search.sub_blocks import (
    SMALLEST_HALF,
    Choice,
    SubBlocks,
    as_half,
    best_of,
    better,
    ratio,
    repeat,
)


class Reach(NamedTuple):
    """The scales to try: those that put the extreme weight at so many `places`, evenly from one level to another."""

    first: float
    last: float
    places: int


class Fit(NamedTuple):
    error: Lanes
    scale: Lanes
    stiffness: Lanes  # with the same codes, a scale that is off by 1 has this much more error

    @classmethod
    def of(cls, scale: Lanes, rr: Lanes, rq: Lanes, qq: Lanes) -> "Fit":
        """A scale that was tried stands for its codes, to which least squares fits a better one."""
        change = ratio(rq, qq)
        return cls(fma(-change, rq, rr), scale + change, qq)


class _Pick(NamedTuple):
    error: Lanes
    value: Lanes


def _best_scale(s: SubBlocks, levels: Levels, reaches: tuple[Reach, ...]) -> Fit:
    def refit(scale: Lanes) -> Fit:
        return Fit.of(scale, *measure(s, levels, scale)[:3])

    def attempt(turn: Lanes) -> Fit:
        place, start = s.full(0), 0
        for first, last, count in reaches:
            place = where(turn >= start, fma(turn - start, (last - first) / (count - 1), first), place)
            start += count
        return refit(extreme / place)

    extreme = s.extreme()
    fallback = Fit(s.full(inf), extreme * (1 / reaches[0].first), s.full(1))
    best = best_of(sum(reach.places for reach in reaches), attempt, fallback)
    return repeat(2, lambda _, best: better(best, refit(best.scale)), best)


def one_scale(s: SubBlocks, levels: Levels, *reaches: Reach, stored: Callable[[Lanes], Lanes] = as_half) -> Choice:
    """For a block that has only one scale."""
    s = s.as_one()
    scale = _best_scale(s, levels, reaches).scale
    scale = stored(absolute(scale) if isinstance(levels, Even) and levels.low == -levels.high else scale)
    round_codes(s, levels, scale)
    return Choice(scale)


def as_unit(x: Lanes) -> Lanes:
    """An f16 for scales to be counted in. Too small a one would turn its whole block to zeros."""
    return as_half(where(absolute(x) < SMALLEST_HALF, where(x < 0, -SMALLEST_HALF, x * 0 + SMALLEST_HALF), x))


class Counts(Protocol):
    """The multiples of its unit that a stored scale can be."""

    @property
    def furthest(self) -> int: ...

    def nearest(self, steps: Lanes) -> Lanes: ...


def best_unit(s: SubBlocks, ideal: Fit, counts: Counts) -> Lanes:
    """The one whose multiples miss the `ideal` scales least, with their codes as they are."""
    largest = s.furthest(ideal.scale)

    def estimate(turn: Lanes) -> _Pick:
        unit = as_unit(largest / (fma(turn, -0.008, 1.05) * counts.furthest))
        miss = fma(counts.nearest(ideal.scale / unit), unit, -ideal.scale)
        return _Pick(s.total(ideal.stiffness * miss * miss), unit)

    return best_of(32, estimate, _Pick(s.full(inf), as_unit(largest * (1 / counts.furthest)))).value


class _Counted(NamedTuple):
    error: Lanes
    multiple: Lanes
    sums: Sums


def counted_scales(s: SubBlocks, levels: Levels, counts: Even, *reaches: Reach) -> Choice:
    """For scales that are whole `counts` of the block's unit."""
    ideal = _best_scale(s, levels, reaches)

    def improve(_: Lanes, state: tuple[Lanes, Lanes]) -> tuple[Lanes, Lanes]:
        unit, middle = state

        def attempt(turn: Lanes) -> _Counted:
            count = counts.nearest(middle + (turn - 1))
            sums = measure(s, levels, unit * count)
            return _Counted(sums.rr, count, sums)

        _, count, sums = best_of(3, attempt, _Counted(s.full(inf), middle, Sums.zeros(s)))
        return as_unit(unit + ratio(s.total(count * sums.rq), s.total(count * count * sums.qq))), count

    unit = best_unit(s, ideal, counts)
    unit, count = repeat(2, improve, (unit, counts.nearest(ideal.scale / unit)))
    round_codes(s, levels, unit * count)
    return Choice(unit, counts.code(count).to(i32).view(u32))


def _listed_scale(
    s: SubBlocks, levels: Levels, codes: Lanes, turns: range, scale_of: Callable[[Lanes], Lanes]
) -> Lanes:
    """The best of the scale codes that are `turns` from `codes`."""

    def attempt(turn: Lanes) -> _Pick:
        code = codes + (turn.to(i32) + turns.start)
        return _Pick(measure(s, levels, scale_of(code)).rr, code)

    code = best_of(len(turns), attempt, _Pick(s.full(inf), codes)).value
    round_codes(s, levels, scale_of(code))
    return code


def e4m3_scales(s: SubBlocks, doubled_levels: Levels) -> Choice:
    def finite(code: Lanes) -> Lanes:
        return clamp(code, 0, 0x7E).view(u32)

    filling = round_to(absolute(s.extreme()) / 6, E4M3).view(i32)
    code = _listed_scale(s, doubled_levels, filling, range(-3, 8), lambda code: value_of(finite(code), E4M3) * 0.5)
    return Choice(s.full(1), finite(code))


def power_of_two_scale(s: SubBlocks, levels: Levels, plain: Choice) -> Choice:
    """The `plain` scale, or a neighbour of it."""

    def scale_of(exponent: Lanes) -> Lanes:
        return (clamp(exponent, 0, 251) << 23).view(f32)

    return Choice(scale_of(_listed_scale(s, levels, plain.unit.view(i32) >> 23, range(-1, 2), scale_of)))


def mean_magnitude(s: SubBlocks) -> Choice:
    """For codes that are only signs, this is the best scale. With no importance it is the plain mean, as in libggml."""

    def add(x: Lanes, w: Lanes, sums: tuple[Lanes, Lanes]) -> tuple[Lanes, Lanes]:
        w = where(s.weighted, w, 1)
        return fma(w, absolute(x), sums[0]), sums[1] + w

    s = s.as_one()
    total, weight = s.sums(add, (s.full(0), s.full(0)))
    s.set_codes(lambda x: where(x < 0, 0, s.full(1)))
    return Choice(as_half(total / weight))
