"""The search for formats whose codes are points of a grid. It tries every point, so lanes never diverge.

A point's error is the sum of its two halves' errors, and there are few different halves: 81 in a grid of up to 2048
points. So the errors of all second halves are tabled first, and a point then costs one load and one minimum.
"""

from collections.abc import Sequence
from math import inf
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from quantplan_kernels.dsl.bytewise import look_up, look_up_uniform, parity
from quantplan_kernels.dsl.lanes import Lanes, f32, i32, u16, u32
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import absolute, at_least, at_most, clamp, fma, rint, where
from quantplan_kernels.formats.weights.search.scales import Fit, best_unit
from quantplan_kernels.formats.weights.search.sub_blocks import (
    Choice,
    SubBlocks,
    as_half,
    best_of,
    better,
    choose,
    larger,
    ratio,
    repeat,
)

Array: TypeAlias = np.ndarray[Any, Any]

_BUNCH = 8  # points with the same first half, which are tried together
_TAG_BITS = 7  # an error's last places hold the number of its half, so that a minimum also says whose it is
_TAG = (1 << _TAG_BITS) - 1
_FAR = 2.0**20  # steps of a scale; it keeps every error finite


class Grid(NamedTuple):
    """A sub-block's weights are points times `unit * (2 * scale + 1)`."""

    points: Array  # one to a row
    scale_bits: int
    guesses: int  # how many scales to try at first
    neighbours: int  # and how many stored scales near the best of them
    nudge: float = 0  # a point moves up by this, or down if the bit above its number is set
    nudged: Literal["each", "together"] = "each"  # whether a sub-block's points all move the same way


class _Halves(NamedTuple):
    """A row of `terms` is a half's coordinates, and then their squares."""

    second_terms: Array
    bunch_terms: Array  # of each bunch's first half
    bunch_firsts: Array  # its number, above the tag
    bunch_seconds: Array
    numbers: Array  # of the point that has both halves

    @classmethod
    def of(cls, points: Array) -> "_Halves":
        (firsts, first), (seconds, second) = (np.unique(x, axis=0, return_inverse=True) for x in np.hsplit(points, 2))
        numbers = np.zeros(len(firsts) << _TAG_BITS, u16)
        numbers[first << _TAG_BITS | second] = range(len(points))
        partners = [second[first == one] for one in range(len(firsts))]
        bunches = [np.resize(some, (-(-len(some) // _BUNCH), _BUNCH)) for some in partners]
        owners = np.repeat(range(len(firsts)), [len(some) for some in bunches])
        of_seconds, of_firsts = (np.hstack([halves, halves**2]).astype(f32) for halves in (seconds, firsts[owners]))
        return cls(of_seconds, of_firsts, (owners << _TAG_BITS).astype(u32), np.vstack(bunches).astype(u32), numbers)


class _Nearest(NamedTuple):
    error: Lanes
    halves: Lanes


class _Points(NamedTuple):
    """Weighted sums over the residuals `r` and the coordinates `q` of one point or more."""

    error: Lanes
    rq: Lanes
    qq: Lanes
    code: Lanes  # of one


class _Rounding:
    """Rounds a sub-block's weights to the nearest points, whose codes it leaves in `tried`."""

    def __init__(self, s: SubBlocks, grid: Grid) -> None:
        self.s, self.grid, self.halves = s, grid, _Halves.of(grid.points)
        self.width = grid.points.shape[1]
        self.groups = s.size // self.width
        self.errors, self.tried = s.column(f32, len(self.halves.second_terms)), s.column(u32, self.groups)
        self.none = _Points(s.full(inf), s.full(0), s.full(0), s.full(0, u32))

    def turns(self) -> int:
        """How many roundings one scale needs."""
        return 2 if self.grid.nudged == "together" else 1

    def measure(self, scale: Lanes, turn: Lanes) -> _Points:
        def add_group(group: Lanes, total: _Points) -> _Points:
            if self.grid.nudge and self.grid.nudged == "each":
                point = repeat(2, lambda down, best: better(best, self._point(group, scale, down)), self.none)
            else:
                point = self._point(group, scale, turn)
            self.tried[group] = point.code
            return _Points(total.error + point.error, total.rq + point.rq, total.qq + point.qq, total.code)

        return repeat(self.groups, add_group, self.none._replace(error=self.s.full(0)))

    def keep(self, wanted: Lanes) -> None:
        def one(group: Lanes, _: None) -> None:
            self.s.codes[group] = where(wanted, self.tried[group], self.s.codes[group])

        repeat(self.groups, one, None)

    def _point(self, group: Lanes, scale: Lanes, down: Lanes) -> _Points:
        s, points = self.s, self.grid.points.astype(f32)
        x, w = ([column[group * self.width + place] for place in range(self.width)] for column in (s.x, s.w))
        inverse, nudge = ratio(1, scale), fma(down.to(f32), -2 * self.grid.nudge, self.grid.nudge)
        number = self._nearest([clamp(fma(one, inverse, -nudge), -_FAR, _FAR) for one in x], w)
        coordinates, rr, rq, qq = look_up(points, number), s.full(0), s.full(0), s.full(0)
        for place in range(self.width):
            q = coordinates[place :: self.width] + nudge
            r = fma(q, -scale, x[place])
            rr, rq, qq = fma(w[place] * r, r, rr), fma(w[place] * r, q, rq), fma(w[place] * q, q, qq)
        return _Points(rr, rq, qq, number + down * len(points))

    def _nearest(self, steps: list[Lanes], w: list[Lanes]) -> Lanes:
        """The number of the point `g` with the least sum of `w g g - 2 w steps g`."""
        halves, half = self.halves, self.width // 2
        slopes = [weight * step * -2 for weight, step in zip(w, steps, strict=True)]
        of_first, of_second = slopes[:half] + w[:half], slopes[half:] + w[half:]

        def table(number: Lanes, _: None) -> None:
            error = _dot(of_second, look_up_uniform(halves.second_terms, number))
            self.errors[number] = (error.bits & ~_TAG | number).view(f32)

        def try_bunch(bunch: Lanes, best: _Nearest) -> _Nearest:
            errors = [self.errors[number] for number in look_up_uniform(halves.bunch_seconds, bunch)]
            while len(errors) > 1:
                errors = list(map(at_most, errors[0::2], errors[1::2]))
            error = _dot(of_first, look_up_uniform(halves.bunch_terms, bunch)) + errors[0]
            return better(best, _Nearest(error, errors[0].bits & _TAG | look_up_uniform(halves.bunch_firsts, bunch)))

        repeat(len(halves.second_terms), table, None)
        best = repeat(len(halves.bunch_terms), try_bunch, _Nearest(self.s.full(inf), self.s.full(0, u32)))
        return look_up(halves.numbers, best.halves).to(u32)


def _dot(factors: Sequence[Lanes], terms: Lanes) -> Lanes:
    total = factors[0] * terms[0]
    for place in range(1, len(factors)):
        total = fma(factors[place], terms[place], total)
    return total


def _typical(s: SubBlocks) -> Lanes:
    """A mean of the magnitudes that leans towards the large ones."""
    zeros = s.full(0), s.full(0)
    return ratio(*s.sums(lambda x, w, sums: (fma(w * x, x, sums[0]), fma(w, absolute(x), sums[1])), zeros))


def take_signs(s: SubBlocks, *, even: bool) -> Lanes:
    """A bit for each negative weight, which becomes its magnitude.

    Where each eight must have an `even` number of them, the one that loses least gets the wrong sign. What it loses is
    in proportion to its level, which is never much under a quarter of the typical weight.
    """
    least_level = _typical(s) * 0.25

    def eight(first: Lanes, signs: Lanes) -> Lanes:
        x = [s.x[first + place] for place in range(8)]
        negative, cheapest, least = s.full(0, u32), s.full(1, u32), s.full(inf)
        for place, size in enumerate(map(absolute, x)):
            negative |= (x[place] < 0).to(u32) << place
            loss = s.w[first + place] * size * larger(size, least_level)
            cheapest, least = choose(loss < least, (s.full(1 << place, u32), loss), (cheapest, least))
        if even:
            negative ^= parity(negative) * cheapest
        for place in range(8):
            s.x[first + place] = where(negative >> place & 1 == 1, -x[place], x[place])
        return signs | negative << first

    return repeat(s.size, eight, s.full(0, u32), step=8)


class _Odd(NamedTuple):
    """The odd numbers up to `furthest`."""

    furthest: int

    def nearest(self, steps: Lanes) -> Lanes:
        return fma(rint(clamp(fma(steps, 0.5, -0.5), 0, self.furthest // 2)), 2, 1)


def _ideal_scale(s: SubBlocks, grid: Grid, rounding: _Rounding) -> Fit:
    """The guesses run from well under the scale that suits the typical weight to one that holds the extreme."""
    sizes = np.abs(grid.points)
    usual = _typical(s) * float(f32.type(sizes.sum() / (sizes**2).sum()))
    low, high = usual * 0.6, larger(usual * 1.2, absolute(s.extreme()) * (1.1 / float(sizes.max())))
    low, high = (low, high) if grid.guesses > 1 else (usual, usual)

    def attempt(turn: Lanes) -> Fit:
        guess, nudge = divmod(Offset(turn.to(u32), 1), rounding.turns())
        scale = fma((guess.value.to(f32) + 0.5) * (1 / grid.guesses), high - low, low)
        return Fit.of(scale, *rounding.measure(scale, nudge.value)[:3])

    return best_of(grid.guesses * rounding.turns(), attempt, Fit(s.full(inf), usual, s.full(1)))


class _Counted(NamedTuple):
    error: Lanes
    multiple: Lanes
    rq: Lanes
    qq: Lanes


def nearest_points(s: SubBlocks, grid: Grid, signs: Lanes | None = None) -> Choice:
    """Each sub-block's own best scale, then a unit that suits those, and then the best stored scale near each."""
    rounding, counts = _Rounding(s, grid), _Odd((2 << grid.scale_bits) - 1)
    ideal = _ideal_scale(s, grid, rounding)
    unit = best_unit(s, ideal._replace(scale=at_least(ideal.scale, 0)), counts)
    lowest = _Odd(counts.furthest + 2 - 2 * grid.neighbours).nearest(ideal.scale / unit + (1 - grid.neighbours))

    def attempt(turn: Lanes, best: _Counted) -> _Counted:
        neighbour, nudge = divmod(Offset(turn, 1), rounding.turns())
        count = fma(neighbour.value.to(f32), 2, lowest)
        error, rq, qq, _ = rounding.measure(unit * count, nudge.value)
        wanted = (error < best.error) | (turn == 0)
        rounding.keep(wanted)
        return choose(wanted, _Counted(error, count, rq, qq), best)

    _, count, rq, qq = repeat(grid.neighbours * rounding.turns(), attempt, _Counted(*[s.full(0)] * 4))
    unit = as_half(unit + ratio(s.total(count * rq), s.total(count * count * qq)))
    return Choice(unit, count.to(i32).view(u32) >> 1, signs=signs)
