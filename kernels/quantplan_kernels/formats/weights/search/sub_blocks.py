"""What a search is given, `SubBlocks`, and what it gives, a `Choice`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from quantplan_kernels.dsl.lanes import DType, Lanes, Value, broadcast, constant, each, f32, i32, u32
from quantplan_kernels.dsl.primitives import absolute, clamp, loop, where
from quantplan_kernels.formats.minifloat import from_f16, to_f16

T = TypeVar("T")

LARGEST_HALF, SMALLEST_HALF = 65504.0, 2.0**-24


class Column(ABC):
    """An array of 32-bit numbers for each lane, in the nearest memory that a loop can index."""

    @abstractmethod
    def __getitem__(self, index: Lanes) -> Lanes: ...

    @abstractmethod
    def __setitem__(self, index: Lanes, x: Lanes) -> None: ...

    @abstractmethod
    def of_lane(self, index: Lanes, lane: Lanes) -> Lanes:
        """One number of any lane."""


class Choice(NamedTuple):
    """All that is stored for a sub-block, but for its codes. A format leaves out what it lacks."""

    unit: Lanes  # of the block's scales, or its only scale. NaN if a weight is not finite
    scale: Any = None  # as stored, in a u32
    minimum: Any = None  # the block's, or the unit of its depths
    depth: Any = None  # of the sub-block's minimum below 0, in a u32
    signs: Any = None  # a bit for each weight, set if it is negative


@dataclass(frozen=True)
class SubBlocks:
    """The sub-blocks of whole blocks, side by side. A search minimises the sum of `w * (x - decoded) ** 2`."""

    size: int  # in weights
    team: int  # the neighbouring lanes that make up a block
    x: Column
    w: Column
    codes: Column  # for the search to fill: four to a word, or a word for each point of a grid
    has_importance: Lanes  # the same in every lane
    weighted: Lanes  # some importance in this block is positive
    column: Callable[[DType, int], Column]  # makes one of that length
    exchange: Callable[[Lanes, int], Lanes]  # gives each lane's value to the one whose number differs by those bits
    one_scale: bool = False  # sums over a sub-block go on over its whole block
    only: Lanes | None = None  # the lanes whose codes may change

    def as_one(self) -> Self:
        return replace(self, one_scale=True)

    def full(self, value: float, dtype: DType = f32) -> Lanes:
        return broadcast(constant(value, dtype), len(self.weighted))

    def reduce(self, step: Callable[[Lanes, Lanes, T], T], state: T) -> T:
        """`state = step(x, w, state)` for each weight."""

        def four(first: Lanes, state: T) -> T:
            for turn in range(4):
                state = step(self.x[first + turn], self.w[first + turn], state)
            return state

        return repeat(self.size, four, state, step=4)

    def across(self, combine: Callable[[Lanes, Lanes], Lanes], x: Lanes) -> Lanes:
        """A value of each sub-block, reduced over its block."""
        for bit in range(self.team.bit_length() - 1):
            x = combine(x, self.exchange(x, 1 << bit))
        return x

    def total(self, x: Lanes) -> Lanes:
        return self.across(add, x)

    def sums(self, step: Callable[[Lanes, Lanes, T], T], zeros: T) -> T:
        """`reduce`, of sums over the weights under one scale."""
        sums = self.reduce(step, zeros)
        return each(self.total, sums) if self.one_scale else sums

    def bounds(self) -> tuple[Lanes, Lanes]:
        """The least and the greatest weight of the sub-block."""
        first = self.x[constant(0, u32)]
        return self.reduce(lambda x, _, both: (smaller(both[0], x), larger(both[1], x)), (first, first))

    def extreme(self) -> Lanes:
        """Of the weights under one scale, the one that is furthest from 0: in a sub-block, the first such."""
        own = self.reduce(lambda x, _, best: where(absolute(x) > absolute(best), x, best), self.x[constant(0, u32)])
        return self.furthest(own) if self.one_scale else own

    def furthest(self, x: Lanes) -> Lanes:
        """Of a value of each sub-block, the block's that is furthest from 0."""
        low, high = self.across(smaller, x + 0), self.across(larger, x + 0)  # -0 would make the order matter
        return where(high > -low, high, low)

    def set_codes(self, code_of: Callable[[Lanes], Lanes]) -> None:
        """`code_of` a weight is a float from 0 to 255, of which the whole part counts."""

        def four(word: Lanes, _: None) -> None:
            a, b, c, d = (code_of(self.x[word * 4 + turn]).to(i32).view(u32) for turn in range(4))
            codes = a | b << 8 | c << 16 | d << 24
            self.codes[word] = codes if self.only is None else where(self.only, codes, self.codes[word])

        repeat(self.size // 4, four, None)


Search: TypeAlias = Callable[[SubBlocks], Choice]


class Attempt(Protocol):
    @property
    def error(self) -> Lanes: ...


A = TypeVar("A", bound=Attempt)


def repeat(count: Value, body: Callable[[Lanes, T], T], state: T, step: int = 1) -> T:
    return loop(constant(0, u32), count, step, body, state)[1]


def choose(condition: Lanes, if_true: T, if_false: T) -> T:
    chosen: T = each(partial(where, condition), if_true, if_false)
    return chosen


def better(best: A, other: A) -> A:
    """The first, unless the other has less error. An error that is NaN never wins."""
    return choose(other.error < best.error, other, best)


def best_of(count: int, attempt: Callable[[Lanes], A], fallback: A) -> A:
    """`attempt` takes the number of its turn, as an f32."""
    return repeat(count, lambda turn, best: better(best, attempt(turn.to(f32))), fallback)


def larger(a: Lanes, b: Lanes) -> Lanes:
    """Unlike `at_least`, the same on both back ends for zeros of either sign."""
    return where(b > a, b, a)


def smaller(a: Lanes, b: Lanes) -> Lanes:
    return where(b < a, b, a)


def ratio(a: Value, b: Lanes) -> Lanes:
    """`a / b`, or 0 where that is not finite."""
    quotient = a / b
    return where(absolute(quotient) < float("inf"), quotient, 0)


def as_half(x: Lanes) -> Lanes:
    """The nearest finite f16, and never -0."""
    return from_f16(to_f16(clamp(x, -LARGEST_HALF, LARGEST_HALF))) + 0
