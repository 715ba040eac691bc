"""GGUF's formats, in which a block's bytes hold its scales beside its codes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from math import gcd
from operator import or_
from typing import NamedTuple

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.bytewise import EACH_BYTE, spread_bits
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, join, u8, u16, u32
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import fold, is_nan, lane_numbers, where
from quantplan_kernels.formats.half2 import Half2, Unscaled
from quantplan_kernels.formats.minifloat import from_f16, to_f16
from quantplan_kernels.formats.weights.format import ZERO, Plane, Requantize, Span, WeightFormat
from quantplan_kernels.formats.weights.runs import Bytes, Run
from quantplan_kernels.formats.weights.search.sub_blocks import Choice, Search

SHORTEST_RUN = 8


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

    @staticmethod
    def locate(offset: int, index: Offset, bits: int, stride: int) -> tuple[Offset, Offset]:
        """The byte and the bit at which a field of the planes at `offset` starts."""
        plane, byte = divmod(index, stride)
        stack, level = divmod(plane, 8 // bits)
        return offset + stack * stride + byte, level * bits

    def _fields(self, offset: int, index: Offset, size: int, bits: int, stride: int) -> Lanes:
        byte, bit = self.locate(offset, index, bits, stride)
        return self.read(byte, size) >> bit.value


@dataclass(frozen=True)
class BlockWriter:
    """`Block` the other way round. Bytes start as zeros and bits are only set, so any sub-block may write the unit."""

    merge: Callable[[Lanes, Lanes], None]  # sets the bits of some integers, from a byte of the block on
    word: Callable[[Lanes], Lanes]  # of the block's codes, which has one for each four weights
    at: Offset
    count: int

    def words(self, count: int) -> Lanes:
        """The sub-block's first words of codes."""
        return join([self.word((self.at // 4 + number).value) for number in range(count)])

    def write(self, offset: Offset | int, value: Lanes, size: int = 4) -> None:
        """The lowest `size` bytes of each word."""
        self.merge(Offset.of(offset).value, value.to({1: u8, 2: u16, 4: u32}[size]))

    def half(self, offset: int, value: Lanes) -> None:
        self.write(offset, half_bits(value), 2)

    def field(self, offset: int, index: Offset, value: Lanes, *, bits: int, stride: int = 1) -> None:
        byte, bit = Block.locate(offset, index, bits, stride)
        self.write(byte, (value & (1 << bits) - 1) << bit.value, 1)

    def codes(self, offset: int, *, bits: int, stride: int, above: int = 0) -> None:
        """Of each code, the `bits` that lie `above` its lowest."""
        fields, size = self.words(self.count // 4) >> above & ((1 << bits) - 1) * EACH_BYTE, min(self.count, stride)
        for part in range(0, self.count, size):
            byte, bit = Block.locate(offset, self.at + part, bits, stride)
            self.write(byte, fields[part // 4 : (part + size) // 4] << bit.value)

    def flags(self, offset: int, *, above: int = 0) -> None:
        nibbles = (self.words(self.count // 4) >> above & EACH_BYTE) * 0x10204080 >> 28
        self.write(offset + self.at // 8, fold(or_, nibbles << lane_numbers(len(nibbles), u32) * 4), self.count // 8)


def half_bits(value: Lanes) -> Lanes:
    """An f16 in a u32. Back ends have NaNs of their own, so one is picked."""
    return where(is_nan(value), constant(0x7E00, u32), to_f16(value).to(u32))


Write = Callable[[BlockWriter, Choice], None]


class Encoder(NamedTuple):
    search: Search  # over sub-blocks of the format's `longest_run`
    write: Write


@dataclass(eq=False)
class BlockFormat(WeightFormat):
    """The blocks at `weight`. Weights are counted from number `first`, which starts a block."""

    name: str
    block_size: int
    block_bytes: int
    longest_run: int
    decode: Callable[[Block], Run]
    code_books: bool = False
    encoder: Encoder | None = None

    family = "gguf"

    def encodes(self, search: Search) -> Callable[[Write], None]:
        """Makes the format's encoder of a function that writes what `search` chose."""
        return lambda write: setattr(self, "encoder", Encoder(search, write))

    @property
    def team(self) -> int:
        """The sub-blocks of a block."""
        return self.block_size // self.longest_run

    @property
    def planes(self) -> tuple[Plane, ...]:
        return (Plane("weight", "u8", self.block_size, self.block_bytes),)

    def alignment(self, weights: int = 1) -> int:
        return gcd(self.block_bytes * max(1, weights // self.block_size), memory.WIDEST)

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        return memory.misalignment(p.weight, self.alignment())

    def address(self, p: Arguments, index: Lanes) -> Lanes:
        """Of a weight's block."""
        address: Lanes = p.weight + self._bytes_before(p.first) + self._bytes_before(index)
        return address

    def _bytes_before(self, index: Lanes) -> Lanes:
        return (index >> self.block_size.bit_length() - 1) * self.block_bytes

    def fetch(self, p: Arguments, index: Lanes, lanes: int, further: Lanes = ZERO) -> Iterator[Lanes]:
        address = self.address(p, index) + self._bytes_before(further)
        at = Offset(index.to(u32) >> lanes.bit_length() - 1, lanes) % self.block_size
        runs = self.runs(Bytes(address, self.alignment() if lanes > 1 else 1), at, lanes)
        return (run.values()[:lanes] for run in runs)

    def pairs(self, half2: Half2, span: Span) -> Iterator[Lanes]:
        return chain.from_iterable([run.pairs(half2) for run in self.runs(span.codes, span.first, span.length)])

    def unscaled(self, half2: Half2, span: Span) -> Iterator[Unscaled]:
        return (run.unscaled(half2) for run in self.runs(span.codes, span.first, span.length))

    def requantized(self, requantize: Requantize, span: Span) -> Iterator[Lanes]:
        runs = self.runs(span.codes, span.first, span.length)
        eights = (run._replace(codes=run.codes[at : at + 2]) for run in runs for at in range(0, len(run.codes), 2))
        return (join([requantize(one.values()) for one in pair]) for pair in zip(eights, eights, strict=True))

    def runs(self, source: Bytes, first: Offset, count: int) -> list[Run]:
        """`count` weights of the blocks in `source`. It is a power of two, and `first` is a multiple of it."""
        if count < SHORTEST_RUN:
            whole, within = divmod(first, SHORTEST_RUN)
            (run,) = self.runs(source, whole * SHORTEST_RUN, SHORTEST_RUN)
            return [run._replace(codes=where(within.value < 4, *run.codes) >> (within % 4 * 8).value)]
        length = min(count, self.longest_run)
        places = (divmod(first + part, self.block_size) for part in range(0, count, length))
        return [self.decode(Block(source, block * self.block_bytes, at, length)) for block, at in places]


def block_format(
    *, weights: int, size: int, longest_run: int, code_books: bool = False
) -> Callable[[Callable[[Block], Run]], BlockFormat]:
    """Makes a format of a decoder, named as it is. A block has so many `weights` in `size` bytes."""
    return lambda decode: BlockFormat(decode.__name__.upper(), weights, size, longest_run, decode, code_books)
