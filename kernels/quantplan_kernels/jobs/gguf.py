"""The job of encoding GGUF blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import TypeAlias

import numpy as np

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, boolean, constant, each, f32, i64, join, u32, u64
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import absolute, at_most, branch, clamp, fma, where
from quantplan_kernels.dsl.target import target
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.formats.weights.blocks import BlockFormat, BlockWriter
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS
from quantplan_kernels.formats.weights.search.sub_blocks import Column, SubBlocks, larger, ratio, repeat
from quantplan_kernels.jobs.tensors import PaddedTensor, Tensor
from quantplan_kernels.math.division import divide

Fetch: TypeAlias = Callable[[Lanes, Lanes, int], Lanes]  # of a lane's sub-block, from a place on, so many f32
Merge: TypeAlias = Callable[[Lanes, Lanes], None]  # as in `BlockWriter`

_LEAST_IMPORTANCE = 2.0**-20  # of the block's greatest, so that no weight is left to chance
# Large weights tend to meet large activations. Counting a weight's error 1 + 0.3 x² / mean(x²) times adds 1% to
# the RMS error of Q6_K, and takes 18% off the KL divergence of GPT-2 in that format.
_BY_SIZE = 0.3


class Tile(ABC):
    """What a schedule provides: `lanes` sub-blocks side by side, numbered from 0."""

    lanes: int

    @abstractmethod
    def column(self, dtype: DType, count: int) -> Column: ...

    @abstractmethod
    def exchange(self, x: Lanes, distance: int) -> Lanes: ...

    @abstractmethod
    def fill(self, column: Column, count: int, fetch: Fetch) -> None: ...

    @abstractmethod
    def write(self, address: Lanes, blocks: Lanes, format: BlockFormat, write: Callable[[Lanes, Merge], None]) -> None:
        """Store so many blocks, whose bits `write` sets for one lane at a time."""


@dataclass(frozen=True)
class Encode:
    """`blocks` blocks, in rows of `width` weights."""

    format: BlockFormat
    input: Tensor
    importance = Tensor("importance", FORMATS["f32"])

    def apply(self, p: Arguments, tile: Tile, number: Lanes) -> None:
        format, size, team = self.format, self.format.longest_run, self.format.team
        assert format.encoder
        first_block, write_block = number * (tile.lanes // team), format.encoder.write

        def index(lane: Lanes, place: Lanes) -> Lanes:
            """Lanes past the end do the last sub-block again."""
            return at_most(first_block * team + lane.to(i64), p.blocks * team - 1) * size + place.to(i64)

        def importance(lane: Lanes, place: Lanes, count: int) -> Lanes:
            return _floats(p, self.importance, divide(index(lane, place).to(u64), p.width)[1].to(i64), count)

        x, w, codes = tile.column(f32, size), tile.column(f32, size), tile.column(u32, size // 4)
        tile.fill(x, size, lambda lane, place, count: _floats(p, self.input, index(lane, place), count))
        s = SubBlocks(size, team, x, w, codes, p.importance != 0, x[constant(0, u32)], tile.column, tile.exchange)
        spoiled = _clear_spoiled(s)
        s = _weigh(s, lambda: tile.fill(w, size, importance))
        choice = format.encoder.search(s)
        kept = each(lambda value: _keep(tile, value), choice._replace(unit=where(spoiled, np.nan, choice.unit)))

        def write(lane: Lanes, merge: Merge) -> None:
            def word(number: Lanes) -> Lanes:
                which, within = divmod(Offset(number, 1), size // 4)
                return codes.of_lane(within.value, (lane & -team) + which.value)

            own = each(lambda column: column.of_lane(constant(0, u32), lane), kept)
            write_block(BlockWriter(merge, word, Offset(lane & team - 1, size), size), own)

        blocks = at_most(p.blocks - first_block, tile.lanes // team).to(u32)
        tile.write(p.output + first_block * format.block_bytes, blocks, format, write)


def _floats(p: Arguments, tensor: Tensor, index: Lanes, count: int) -> Lanes:
    address, storage = tensor.address(p, index), tensor.format.storage
    raw = branch(
        target().backend == "cpu" or tensor.misalignment(p, count) == 0,
        lambda: memory.load(address, storage, count),
        lambda: join([memory.load(address + place * storage.itemsize, storage) for place in range(count)]),
    )
    return tensor.format.decode(raw).to(f32)


def _keep(tile: Tile, value: Lanes) -> Column:
    column = tile.column(value.dtype, 1)
    column[constant(0, u32)] = value
    return column


def _clear_spoiled(s: SubBlocks) -> Lanes:
    """Make zeros of each block that has a weight that is not finite, and say which those are."""
    largest = s.reduce(lambda x, _, most: larger(most, absolute(x).bits), s.full(0, u32))
    spoiled = s.across(larger, largest) >= constant(inf, f32).bits
    repeat(s.size, lambda place, _: s.x.__setitem__(place, where(spoiled, 0, s.x[place])), None)
    return spoiled


def _weigh(s: SubBlocks, fetch_importance: Callable[[], None]) -> SubBlocks:
    """Give each weight its share of the block's greatest importance. If there is none, its own size stands in."""
    per_extreme = ratio(1, s.as_one().extreme())  # so that no square overflows
    squares = s.total(s.reduce(lambda x, _, total: fma(x * per_extreme, x * per_extreme, total), s.full(0)))
    per_square = ratio(_BY_SIZE * s.size * s.team, squares)

    def by_size(x: Lanes) -> Lanes:
        return fma(x * per_extreme * per_square, x * per_extreme, 1)

    def sound(importance: Lanes) -> Lanes:
        return clamp(importance, 0, 2.0**120)

    def with_importance() -> Lanes:
        fetch_importance()
        greatest = s.across(larger, s.reduce(lambda _, w, most: larger(most, sound(w)), s.full(0)))
        weighted, inverse = greatest > 2.0**-120, 1 / greatest
        set_all(lambda x, w: where(weighted, sound(w) * inverse + _LEAST_IMPORTANCE, by_size(x)))
        return weighted

    def without() -> Lanes:
        set_all(lambda x, _: by_size(x))
        return s.full(0, boolean)

    def set_all(change: Callable[[Lanes, Lanes], Lanes]) -> None:
        repeat(s.size, lambda place, _: s.w.__setitem__(place, change(s.x[place], s.w[place])), None)

    return replace(s, weighted=branch(s.has_importance, with_importance, without))


def quantize(format: str, element: str, tables: str | None) -> Encode:
    """`tables` names the release that the code books come from, so that a cached kernel never has another's."""
    blocks = WEIGHT_FORMATS[format]
    assert isinstance(blocks, BlockFormat)
    return Encode(blocks, PaddedTensor("input", FORMATS[element]))
