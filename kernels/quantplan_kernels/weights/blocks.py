"""What a decoder reads, a `Block`, and what it gives, a `Run`."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from quantplan_kernels import memory
from quantplan_kernels.lanes import DType, Lanes, join, u8, u16, u32
from quantplan_kernels.minifloat import from_f16
from quantplan_kernels.primitives import where
from quantplan_kernels.target import target
from quantplan_kernels.weights.bytewise import EACH_BYTE, multiply_add, spread_bits, to_floats
from quantplan_kernels.weights.offsets import Offset

SHORTEST_RUN = 8


class Run(NamedTuple):
    """Neighbouring weights that share a scale: `scale * (code - zero) + minimum`."""

    codes: Lanes  # a byte each, in u32 words
    scale: Lanes
    zero: int = 0
    minimum: Lanes | None = None

    def values(self) -> Lanes:
        steps = to_floats(self.codes, self.zero)
        return steps * self.scale if self.minimum is None else multiply_add(steps, self.scale, self.minimum)


class Bytes(NamedTuple):
    """The memory from an address on. No load leaves the `alignment`-sized cells that hold the bytes asked for."""

    address: Lanes
    alignment: int
    load: Callable[[Lanes, DType, int], Lanes] = memory.load

    def read(self, offset: Offset, size: int) -> Lanes:
        """`size` bytes as u32 words, in the widest loads that their place allows. One or two bytes fill up with 0."""
        start = self.address + (offset.variable * offset.step).to(self.address.dtype)
        first, aligned = offset.fixed, gcd(self.alignment, offset.step)
        if target().backend == "cuda" and aligned >= 4 and (skew := first % 4) and size >= 4:
            words = join([self.load(start + at, u32, 1) for at in range(first - skew, first + size, 4)])
            return words[:-1] >> 8 * skew | words[1:] << 32 - 8 * skew
        piece = gcd(aligned, first, size) if target().backend == "cuda" else size
        unit = {1: u8, 2: u16}.get(piece, u32)
        parts = [self.load(start + at, unit, piece // unit.itemsize) for at in range(first, first + size, piece)]
        while unit.itemsize < min(size, 4):
            parts = [a.to(u32) | b.to(u32) << 8 * unit.itemsize for a, b in zip(parts[::2], parts[1::2], strict=True)]
            unit = u16 if unit == u8 else u32
        return join(parts).to(u32)


@dataclass(frozen=True)
class Block:
    """One block's bytes, seen from the run of `count` weights that starts at its weight number `at`.

    Narrow fields are packed in *planes*: `stride` bytes hold `stride` fields in their lowest bits, the next `stride`
    fields in the bits above, and so on until they are full. With a stride of 1 that is plain little-endian packing.
    """

    source: Bytes
    start: Offset
    at: Offset
    count: int

    def read(self, offset: Offset | int, size: int) -> Lanes:
        return self.source.read(self.start + offset, size)

    def half(self, offset: int) -> Lanes:
        return from_f16(self.read(offset, 2).to(u16))

    def field(self, offset: int, index: Offset, *, bits: int, stride: int = 1) -> Lanes:
        """One field of the planes at `offset`."""
        return self._fields(offset, index, 1, bits, stride) & (1 << bits) - 1

    def codes(self, offset: int, *, bits: int, stride: int) -> Lanes:
        """The run's fields, of planes that have one for each weight."""
        size = min(self.count, stride)
        parts = [self._fields(offset, self.at + part, size, bits, stride) for part in range(0, self.count, size)]
        return join(parts) & ((1 << bits) - 1) * EACH_BYTE

    def flags(self, offset: int) -> Lanes:
        """The run's part of a string of one bit for each weight."""
        return spread_bits(self.read(offset + self.at // 8, self.count // 8), self.count)

    def each(self, size: int, codes_of: Callable[[Offset], Lanes]) -> Lanes:
        """The run's codes, from a function of the number of each `size` weights."""
        return join([codes_of((self.at + part) // size) for part in range(0, self.count, size)])

    def _fields(self, offset: int, index: Offset, size: int, bits: int, stride: int) -> Lanes:
        plane, byte = divmod(index, stride)
        stack, level = divmod(plane, 8 // bits)
        return self.read(offset + stack * stride + byte, size) >> (level * bits).value


class BlockFormat(NamedTuple):
    weights: int
    size: int  # in bytes
    longest_run: int
    decode: Callable[[Block], Run]

    def alignment(self, weights: int = 1) -> int:
        """What every stretch of that many weights, or else of one block, keeps of its tensor's alignment."""
        return gcd(self.size * max(1, weights // self.weights), memory.WIDEST)

    def runs(self, source: Bytes, first: Offset, count: int) -> list[Run]:
        """`count` weights of the blocks in `source`. It is a power of two, and `first` is a multiple of it."""
        if count < SHORTEST_RUN:
            whole, within = divmod(first, SHORTEST_RUN)
            (run,) = self.runs(source, whole * SHORTEST_RUN, SHORTEST_RUN)
            return [run._replace(codes=where(within.value < 4, *run.codes) >> (within % 4 * 8).value)]
        length = min(count, self.longest_run)
        places = (divmod(first + part, self.weights) for part in range(0, count, length))
        return [self.decode(Block(source, block * self.size, at, length)) for block, at in places]


def block_format(*, weights: int, size: int, longest_run: int) -> Callable[[Callable[[Block], Run]], BlockFormat]:
    return lambda decode: BlockFormat(weights, size, longest_run, decode)
