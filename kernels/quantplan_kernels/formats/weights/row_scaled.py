"""Formats that are a matrix of codes, and beside it a matrix of scales with one for each block of rows and columns.

The scales are few, of several types, and in rows of any length, so TMA cannot stage them.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, broadcast, constant, each, i64, u32, u64
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import at_most, where
from quantplan_kernels.formats.weights.format import (
    SHORTEST_BLOCK,
    ZERO,
    Plane,
    Requantize,
    Span,
    StoredScales,
    WeightFormat,
)
from quantplan_kernels.formats.weights.levels import look_up_bytes
from quantplan_kernels.formats.weights.runs import Bytes, runs_of
from quantplan_kernels.math.division import divide

RUNS = 64, 32, 16  # neighbours that a kernel may take to share a scale
LARGEST_EXTENT = 2**30  # rows and columns are counted in 32 bits


class Scale(NamedTuple):
    """A lane for each run."""

    scale: Lanes  # f32
    zero: Lanes | None = None  # i32

    def of(self, run: int) -> "Scale":
        one: Scale = each(lambda lanes: lanes[run], self)
        return one


class RowScaled(WeightFormat):
    """The codes at `weight`, in rows of `k`. Weights are counted from number `first`, and scales in rows of `groups`.

    Blocks have `block_size` columns. Where that is not whole runs, weights are decoded singly.
    """

    bits: int
    run: int  # one of `RUNS`
    k: int

    @abstractmethod
    def load_scales(self, p: Arguments, starts: Lanes, columns: Lanes) -> StoredScales:
        """Of the weights in these columns of the rows with those `row_starts`. Both are u32, or both u64."""

    @abstractmethod
    def decode_scales(self, stored: StoredScales) -> Scale:
        """Turn what `load_scales` gave into floats and zero points."""

    @abstractmethod
    def values(self, words: Lanes, count: int, scale: Scale) -> Lanes:
        """The f32 weights of the first `count` codes in some u32 words."""

    @abstractmethod
    def levels(self, scale: Scale) -> Lanes:
        """For 4-bit codes, the f32 weight of each of the 16."""

    def requantized(self, requantize: Requantize, span: Span) -> Iterator[Lanes]:
        runs = runs_of(span.words(self.bits), span.scales)
        if self.bits == 4:
            return (codes for words, scale in runs for codes in look_up_bytes(requantize(self.levels(scale)), words))
        sixteens = ((words[at : at + 4], scale) for words, scale in runs for at in range(0, len(words), 4))
        return (requantize(self.values(codes, 16, scale)) for codes, scale in sixteens)

    def span_runs(self, span: int, k: int) -> int:
        return span // self.run

    def scales_from(self, p: Arguments, items: StoredScales) -> list[Scale]:
        return [*map(self.decode_scales(items).of, range(len(items[0])))]

    @property
    def planes(self) -> tuple[Plane, ...]:
        return (Plane("weight", "u8", 8 // self.bits),)

    def scales(self, p: Arguments, rows: Lanes, columns: Lanes) -> Scale:
        return self.decode_scales(self.load_scales(p, self.row_starts(p, rows), columns))

    def row_starts(self, p: Arguments, rows: Lanes) -> Lanes:
        """The number of each row's first block."""
        starts: Lanes = rows * p.groups.to(rows.dtype)
        return starts

    def arguments(self, first: int = 0) -> dict[str, int]:
        return {"first": first, "groups": -(-self.k // self.block_size)}

    def divisors(self) -> dict[str, int]:
        return {"row_length": self.k or 1, "group_size": self.block_size}

    def raggedness(self, k: int) -> str | None:
        if self.block_size % self.run:
            return f"a group of {self.block_size} is no multiple of {self.run}"
        return super().raggedness(k)

    def alignment(self, weights: int) -> int:
        return min(weights * self.bits // 8, memory.WIDEST)

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        of_runs: Lanes = (p.first | p.row_length.value | p.group_size.value) & self._length(lanes) - 1
        return memory.misalignment(p.weight, lanes * self.bits // 8) | of_runs

    def fetch(self, p: Arguments, index: Lanes, lanes: int, further: Lanes = ZERO) -> Iterator[Lanes]:
        index, length = p.first + index + further, self._length(lanes)
        parts = range(0, lanes, length)
        codes = [self.codes(p, index + part, length) for part in parts]
        if lanes == 1 and self.bits == 4:
            codes[0] >>= (index.to(u32) & 1) * 4
        scales = self.scales(p, *divide(index.to(u64) + constant(parts, u64), p.row_length))
        return (self.values(words, length, scales.of(run)) for run, words in enumerate(codes))

    def codes(self, p: Arguments, index: Lanes, count: int) -> Lanes:
        """As u32 words."""
        size = max(1, count * self.bits // 8)
        return Bytes(p.weight + (index * self.bits >> 3), min(size, memory.WIDEST)).read(Offset.of(0), size)

    def load_span_scales(self, p: Arguments, starts: Lanes, column: Lanes, span: int) -> StoredScales:
        """For a GEMM, those of a span in each of some rows. A column past the last stands for the last."""
        runs = span // self.run
        columns = at_most(column.to(u32) + constant(range(0, span, self.run), u32), p.k.to(u32) - 1)
        places = [divmod(place, runs) for place in range(len(starts) * runs)]
        return self.load_scales(p, starts[[row for row, _ in places]], columns[[run for _, run in places]])

    def span_scales(self, stored: StoredScales, rows: int, span: int) -> list[list[Scale]]:
        scales, runs = self.decode_scales(stored), span // self.run
        return [[scales.of(row * runs + run) for run in range(runs)] for row in range(rows)]

    def _length(self, lanes: int) -> int:
        return min(lanes, self.run, SHORTEST_BLOCK)


def look_up(p: Arguments, name: str, index: Lanes, dtype: DType, wanted: Lanes | bool = True) -> Lanes:
    """As u32, the bits at each index of an operand, or of the number that stands in for it. If not `wanted`, zeros."""
    address, number = getattr(p, name), getattr(p, f"{name}_value").to(u32)
    otherwise = broadcast(number if wanted is True else where(wanted & (address == 0), number, 0), len(index))
    return memory.gather_ahead_if((address != 0) & wanted, address + index.to(i64) * dtype.itemsize, dtype, otherwise)
