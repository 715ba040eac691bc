"""The values that one weight can take, in steps of its scale, and what rounding to them costs."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from quantplan_kernels.dsl.lanes import Lanes, constant, f32
from quantplan_kernels.dsl.primitives import clamp, fma, rint, where
from quantplan_kernels.formats.weights.search.sub_blocks import SubBlocks, ratio


class Even(NamedTuple):
    """The whole numbers from `low` to `high`. A level's code is `zero` more."""

    low: int
    high: int
    zero: int

    @property
    def furthest(self) -> int:
        return max(self.high, self.low, key=abs)

    def nearest(self, steps: Lanes) -> Lanes:
        return rint(clamp(steps, self.low, self.high))

    def code(self, steps: Lanes) -> Lanes:
        return self.nearest(steps) + self.zero


class Table(NamedTuple):
    """The level of each code. A tie goes towards 0."""

    values: Sequence[int]

    def nearest(self, steps: Lanes) -> Lanes:
        return self._pick(steps, self.values)

    def code(self, steps: Lanes) -> Lanes:
        return self._pick(steps, range(len(self.values)))

    def _pick(self, steps: Lanes, results: Sequence[int]) -> Lanes:
        levels = sorted(set(self.values))
        result = constant(results[self.values.index(levels[0])], f32)
        for below, level in pairwise(levels):
            middle = (below + level) / 2
            result = where(steps > middle if middle > 0 else steps >= middle, results[self.values.index(level)], result)
        return result


Levels: TypeAlias = Even | Table


def centred(bits: int) -> Even:
    zero = 1 << bits - 1
    return Even(-zero, zero - 1, zero)


class Sums(NamedTuple):
    """Weighted sums over the levels `q` and the residuals `r`: all that least squares needs to improve a scale."""

    rr: Lanes
    rq: Lanes
    qq: Lanes
    r: Lanes
    q: Lanes

    @classmethod
    def zeros(cls, s: SubBlocks) -> "Sums":
        return cls(*[s.full(0)] * len(cls._fields))


def measure(s: SubBlocks, levels: Levels, scale: Lanes, minimum: Lanes | None = None) -> Sums:
    """Round each weight to the nearest `scale * level + minimum`."""
    inverse = ratio(1, scale)

    def step(x: Lanes, w: Lanes, sums: Sums) -> Sums:
        x = x if minimum is None else x - minimum
        q = levels.nearest(x * inverse)
        r = fma(q, -scale, x)
        wr, wq = w * r, w * q
        return Sums(fma(wr, r, sums.rr), fma(wr, q, sums.rq), fma(wq, q, sums.qq), sums.r + wr, sums.q + wq)

    return s.sums(step, Sums.zeros(s))


def round_codes(s: SubBlocks, levels: Levels, scale: Lanes, minimum: Lanes | None = None) -> None:
    inverse = ratio(1, scale)
    s.set_codes(lambda x: levels.code((x if minimum is None else x - minimum) * inverse))
