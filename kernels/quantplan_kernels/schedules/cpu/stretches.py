"""A stretch of weights as a CPU decodes it best: all of its scales at once, and then a register at a time.

A format has one decoder, which sees its bytes through a `Block`. Given other kinds of block, it works out many scales
in one vector, or the table of every weight that a run can hold.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, singledispatch
from typing import NamedTuple, TypeVar

import numpy as np

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.bytewise import EACH_BYTE, multiply_add
from quantplan_kernels.dsl.cpu.primitives import prefetch
from quantplan_kernels.dsl.cpu.vectors import permute_floats, register_lanes, stack
from quantplan_kernels.dsl.lanes import (
    Arguments,
    Lanes,
    broadcast,
    constant,
    each,
    f32,
    i8,
    i32,
    i64,
    join,
    u8,
    u32,
    u64,
)
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import lane_numbers, loop
from quantplan_kernels.formats.weights.blocks import Block, BlockFormat
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK, ZERO, WeightFormat
from quantplan_kernels.formats.weights.levels import nibbles
from quantplan_kernels.formats.weights.row_scaled import RowScaled, Scale
from quantplan_kernels.formats.weights.runs import Bytes, Run
from quantplan_kernels.math.division import divide

T = TypeVar("T")

STRETCH = 256  # the most weights in a stretch, and in any block
_TABLE = 16  # floats that AVX-512 looks up in one instruction


def stretches(format: WeightFormat, start: Lanes, stop: Lanes, body: Callable[[int, Lanes, T], T], state: T) -> T:
    """`state = body(count, column, state)` over a part of a row, in long stretches and then in short ones.

    In registers of four lanes a long one would be so much code that NF4 took a third longer.
    """
    short = max(SHORTEST_BLOCK, format.planes[0].weights)
    long = STRETCH if register_lanes() > 4 else max(short, 64)
    column, state = loop(start, stop - (long - 1), long, partial(body, long), state)
    return state if short == long else loop(column, stop, short, partial(body, short), state)[1]


def prefetch_weights(format: WeightFormat, p: Arguments, index: Lanes, count: int) -> None:
    """Ask for the codes of `count` weights from number `index` on."""
    codes = format.planes[0]
    prefetch(p.weight + (index >> codes.weights.bit_length() - 1) * codes.items, format.packed_bytes(count))


@singledispatch
def registers(format: WeightFormat, p: Arguments, index: Lanes, count: int) -> Iterator[Lanes]:
    """The f32 weights of a stretch that starts at number `index`. Each register is decoded as it is taken."""
    for first in range(0, count, SHORTEST_BLOCK):
        for run in format.fetch(p, ZERO + first, SHORTEST_BLOCK, index):
            yield from (run[start : start + register_lanes()] for start in range(0, len(run), register_lanes()))


@registers.register
def _of_blocks(format: BlockFormat, p: Arguments, index: Lanes, count: int) -> Iterator[Lanes]:
    blocks = Blocks(format, p, index, count, stack(count // 2))
    blocks.find_scales()
    for first in range(0, count, SHORTEST_BLOCK):
        yield from _looked_up(blocks, first) or _converted(blocks, first)


@registers.register
def _of_rows(format: RowScaled, p: Arguments, index: Lanes, count: int) -> Iterator[Lanes]:
    """With AVX-512, 4-bit codes pick among the 16 weights that their run can have."""
    run, width = min(format.run, count), register_lanes()
    runs = Runs(format, p, index, count, stack(count // 2))
    runs.find_scales()
    for first in range(0, count, run):
        scale = runs.scales(first)
        if format.bits == 4 and width == _TABLE:
            table = format.values(constant([0x76543210, 0xFEDCBA98], u32), _TABLE, scale)
            for at in range(first, first + run, _TABLE):
                yield permute_floats(table, nibbles(format.codes(p, index + at, _TABLE), _TABLE))
            continue
        length = min(run, SHORTEST_BLOCK)
        for at in range(first, first + run, length):
            values = format.values(format.codes(p, index + at, length), length, scale)
            yield from (values[start : start + width] for start in range(0, length, width))


class Runs:
    """A stretch of a `RowScaled` format. Its scales wait in memory, from where a broadcast costs no arithmetic."""

    def __init__(self, format: RowScaled, p: Arguments, index: Lanes, count: int, scratch: Lanes) -> None:
        """`scratch` is the address of `count / 2` bytes, for `find_scales` to fill."""
        row, column = (n.to(u32) for n in divide(index.to(u64), p.row_length))
        self.run, self.every = format.run, format.scales(p, row, column + constant(range(0, count, format.run), u32))
        self.addresses = Scale(scratch, scratch + count // 4)

    def find_scales(self) -> None:
        each(lambda lanes, address: memory.store(address, lanes), self.every, self.addresses)

    def scales(self, weight: int) -> Scale:
        """Those of that weight, counting from the stretch's first."""
        offset = weight // self.run * 4
        own: Scale = each(lambda like, address: memory.load(address + offset, like.dtype), self.every, self.addresses)
        return own


class Field(NamedTuple):
    """The one narrow field of which a weight's code is a function, for `SHORTEST_BLOCK` weights."""

    steps: Lanes  # the f32 code, less the zero, for each value that the field can have
    in_bytes: Lanes
    in_words: Lanes  # a lane each, with other bits above it


class Blocks:
    """The same for GGUF's blocks."""

    def __init__(self, format: BlockFormat, p: Arguments, index: Lanes, count: int, scratch: Lanes) -> None:
        self.format, self.count = format, count
        self.source = Bytes(p.weight + (p.first + index >> format.block_size.bit_length() - 1) * format.block_bytes, 1)
        self.addresses = [scratch, scratch + count // 4][: 1 if self.run(0).minimum is None else 2]

    def find_scales(self) -> None:
        format, length = self.format, self.format.longest_run
        blocks, places = zip(*(divmod(first, format.block_size) for first in range(0, self.count, length)), strict=True)
        start = Offset(constant(blocks if any(blocks) else 0, u32), format.block_bytes)
        at = Offset(constant([place // length for place in places] if any(places) else 0, u32), length)
        every = format.decode(_EveryRun(self.source, start, at, 4))
        parts = [part for part in (every.scale, every.minimum) if part is not None]
        for address, part in zip(self.addresses, parts, strict=True):
            memory.store(address, broadcast(part, len(blocks)))

    def scales(self, weight: int) -> tuple[Lanes, ...]:
        """The scale of that weight, and its minimum if it has one."""
        return tuple(memory.load(one + weight // self.format.longest_run * 4, f32) for one in self.addresses)

    def run(self, first: int) -> Run:
        """The codes of `SHORTEST_BLOCK` weights, and their zero. Its scale may be that of only some of them."""
        return self.format.decode(_Gathering(*self._place(first)))

    def field(self, first: int) -> Field | None:
        run = self.format.decode(block := _EveryCode(*self._place(first)))
        only = block.fields[0] if len(block.fields) == 1 else None
        return only and Field(steps_of(run).to(f32), *only)

    def _place(self, first: int) -> tuple[Bytes, Offset, Offset, int]:
        block, at = divmod(first, self.format.block_size)
        return self.source, Offset.of(block * self.format.block_bytes), Offset.of(at), SHORTEST_BLOCK


class _Gathering(Block):
    """It reads from an offset in each lane, and so works out a run's words of codes side by side."""

    def each(self, size: int, codes_of: Callable[[Offset], Lanes]) -> Lanes:
        return codes_of(Offset(lane_numbers(self.count // size, u32), 1) + self.at // size)

    def read(self, offset: Offset | int, size: int) -> Lanes:
        places = (self.start + offset).value
        if len(places) == 1:
            return super().read(offset, size)
        unit = np.dtype(f"u{size}")
        return join([memory.load(self.source.address + place, unit) for place in places.to(i64)]).to(u32)


class _EveryRun(_Gathering):
    """Many runs, a lane each, for the sake of their scales. Their codes mean nothing."""

    def codes(self, *where: object, **how: object) -> Lanes:
        return constant(0, u32)

    flags = each = codes


@dataclass(frozen=True)
class _EveryCode(Block):
    """In place of a run's fields, it gives each value that they can have. It keeps the real ones too."""

    fields: list[tuple[Lanes, Lanes] | None] = field(default_factory=list)  # None for what is no field of up to 4 bits

    def codes(self, offset: int, *, bits: int, stride: int) -> Lanes:
        size = min(_TABLE, stride)
        places = [self.locate(offset, self.at + part, bits, stride) for part in range(0, self.count, size)]
        parts = [(self.read(byte, size), bit.value) for byte, bit in places]
        shifts = join([broadcast(bit, len(words)) for words, bit in parts])
        in_bytes = join([words for words, _ in parts]) >> shifts & (2**bits - 1) * EACH_BYTE
        # LLVM would move a shift of u32 lanes back to the bytes, and widen them twice.
        in_words = join([(words.view(u8).to(u32).view(u64) >> bit.to(u64)).view(u32) for words, bit in parts])
        self.fields.append((in_bytes, in_words) if 2**bits <= _TABLE else None)
        return constant([code % 2**bits for code in range(_TABLE)], u8).view(u32)

    def flags(self, *where: object, **how: object) -> Lanes:
        self.fields.append(None)
        return constant(0, u32)

    each = flags


def _looked_up(blocks: Blocks, first: int) -> Iterator[Lanes] | None:
    """If a weight's code is a single narrow field, it picks among the 16 weights that its run can have."""
    if register_lanes() != _TABLE or not (codes := blocks.field(first)):
        return None
    return (
        permute_floats(scaled(codes.steps, *blocks.scales(first + at)), codes.in_words[at : at + _TABLE])
        for at in range(0, SHORTEST_BLOCK, _TABLE)
    )


def _converted(blocks: Blocks, first: int) -> Iterator[Lanes]:
    """The codes stay in registers: widening them from the stack saves instructions, yet takes a quarter longer."""
    steps, width = steps_of(blocks.run(first)), register_lanes()
    for at in range(0, len(steps), width):
        yield scaled(steps[at : at + width].to(i32).to(f32), *blocks.scales(first + at))


def steps_of(run: Run) -> Lanes:
    """Its codes less its zero."""
    return (run.codes.view(u8) - run.zero).view(i8)


def scaled(steps: Lanes, scale: Lanes, minimum: Lanes | None = None) -> Lanes:
    return steps * scale if minimum is None else multiply_add(steps, scale, minimum)
