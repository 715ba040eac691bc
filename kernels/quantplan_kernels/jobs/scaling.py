"""The job of working out each block's scale from its elements, and then perhaps encoding them with it.

All that a scale depends on is the block's *amaxes*: its largest magnitude, or the largest on each side of zero. They
merge exactly and in any order, so no schedule and no number of threads changes a result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import or_
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, constant, each, i64
from quantplan_kernels.dsl.primitives import absolute, branch, fold, lane_numbers, larger_amax, negate
from quantplan_kernels.jobs.noise import noise
from quantplan_kernels.jobs.tensors import Tensor

Amaxes: TypeAlias = tuple[Lanes, ...]


class Rule(Protocol):
    """From amaxes to what is stored for a block. Each lane may be another block."""

    def decide(self, p: Arguments, amaxes: Amaxes) -> Any: ...

    def store(self, p: Arguments, block: Lanes, stored: Any) -> None: ...

    def prepare(self, p: Arguments, stored: Any) -> Any:
        """What the job's formula takes beside the elements."""


class Piece(NamedTuple):
    """Neighbouring elements that are loaded together."""

    start: Lanes
    lanes: int
    present: Lanes | bool = True  # where this is false they count as zeros, and memory is not touched
    aligned: bool = True

    def place(self) -> tuple[Lanes, int]:
        """As a `Tensor` takes it: one vector, or an index for each element."""
        return (self.start, self.lanes) if self.aligned else (self.start + lane_numbers(self.lanes, i64), 1)


class Source(NamedTuple):
    """Where the elements come from."""

    inputs: Sequence[Tensor]
    arithmetic: DType
    combine: Callable[..., Any] = lambda x: x

    def load(self, p: Arguments, pieces: Sequence[Piece]) -> list[tuple[Lanes, ...]]:
        """For each piece, the stored bits of each input."""

        def one(tensor: Tensor, piece: Piece) -> Lanes:
            zeros = constant([0] * piece.lanes, tensor.format.storage)
            return branch(piece.present, lambda: tensor.load(p, *piece.place()), lambda: zeros)

        def every(tensor: Tensor) -> tuple[Lanes, ...]:
            return tuple(one(tensor, piece) for piece in pieces)

        return [*zip(*(tensor.for_many(p, every) for tensor in self.inputs), strict=True)]

    def decode(self, raw: Sequence[Lanes]) -> Any:
        pairs = zip(self.inputs, raw, strict=True)
        return self.combine(*(tensor.format.decode(bits).to(self.arithmetic) for tensor, bits in pairs))


class Measure(NamedTuple):
    amaxes: int
    of: Callable[[Any], Amaxes]  # lane by lane; they may be negative until they are merged with zero


MAGNITUDE = Measure(1, lambda x: (absolute(x),))
BOTH_SIDES = Measure(2, lambda x: (x, negate(x)))


def merge(a: Amaxes, b: Amaxes) -> Amaxes:
    return tuple(map(larger_amax, a, b))


def across_lanes(amaxes: Amaxes) -> Amaxes:
    return tuple(fold(larger_amax, amax) for amax in amaxes)


@dataclass(frozen=True)
class Scaling:
    source: Source
    measure: Measure
    rule: Rule
    formula: Callable[..., Lanes] | None = None
    output: Tensor | None = None
    counted: Callable[[Arguments], Lanes] | None = None  # only this many leading elements count towards a scale
    stochastic: bool = False  # the formula takes noise after the elements
    adds: ClassVar[bool] = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.source.inputs, *filter(None, [self.output])

    @property
    def unit(self) -> int:
        """The fewest elements that can be worked on alone."""
        return self.output.format.per_byte if self.output else 1

    def aligned(self, p: Arguments, lanes: int, offset: Lanes | None = None) -> Lanes:
        """Whether `lanes` elements can be moved at once, from any index made of multiples of `lanes` and `offset`."""
        faults = [tensor.misalignment(p, lanes) for tensor in self.tensors]
        faults += [tensor.drift(p, lanes, offset) for tensor in self.tensors if offset is not None]
        misalignment: Lanes = reduce(or_, faults)
        return misalignment == 0

    def for_many(self, p: Arguments, use: Callable[["Scaling"], None]) -> None:
        """`use` the job for a whole walk, which then tests only once whether its input has gaps."""
        first, *rest = self.source.inputs
        first.for_many(p, lambda tensor: use(replace(self, source=self.source._replace(inputs=[tensor, *rest]))))

    def no_amaxes(self, lanes: int) -> Amaxes:
        return (constant([0] * lanes, self.source.arithmetic),) * self.measure.amaxes

    def across_lanes(self, amaxes: Amaxes) -> Amaxes:
        return across_lanes(amaxes)

    def context(self, p: Arguments, first: Lanes, lanes: int) -> Any:
        """What `absorb` needs for so many neighbouring blocks, the first of which starts at that element."""

    def absorb(self, p: Arguments, piece: Piece, x: Any, context: Any, amaxes: Amaxes) -> Amaxes:
        """The amaxes so far, with those of a piece."""
        found = self.measure.of(x)
        return merge(amaxes, found if piece.lanes == len(amaxes[0]) else across_lanes(found))

    def read(self, p: Arguments, pieces: Sequence[Piece]) -> Iterator[Any]:
        """The values of each piece. All the loads come first, so that they overlap, and each is widened when wanted."""
        return map(self.source.decode, self.source.load(p, pieces))

    def settle(self, p: Arguments, block: Lanes, amaxes: Amaxes, stores: Lanes | bool) -> Any:
        """Decide the scales of neighbouring blocks, one for each lane, and return them ready for `write`."""
        stored = self.rule.decide(p, amaxes)
        branch(stores, lambda: self.rule.store(p, block, stored))
        return self.output and self.rule.prepare(p, stored)

    def settle_each(self, p: Arguments, blocks: Sequence[Lanes], amaxes: Amaxes, stores: Sequence[Lanes]) -> list[Any]:
        """The same for blocks that lie apart. Deciding them together does what they share only once."""
        stored = self.rule.decide(p, amaxes)
        for lane, block in enumerate(blocks):
            branch(stores[lane], partial(self.rule.store, p, block, of_lane(stored, lane)))
        scales = self.output and self.rule.prepare(p, stored)
        return [of_lane(scales, lane) for lane in range(len(blocks))]

    def write(self, p: Arguments, piece: Piece, scales: Any, x: Lanes) -> None:
        output, formula = self.output, self.formula
        if not (output and formula):
            return

        def store() -> None:
            result = formula(scales, x, noise(p, piece.start, piece.lanes)) if self.stochastic else formula(scales, x)
            output.store(p, piece.place()[0], output.format.encode(result))

        branch(piece.present, store)


def of_lane(scales: Any, lane: int) -> Any:
    """One block's part of what `settle` returned."""
    return each(lambda values: values[lane % len(values)], scales)
