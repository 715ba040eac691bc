"""A stretch of weights as a CPU decodes it best: all of its scales at once, and then a register at a time.

A format has one decoder, which sees its bytes through a `Block`. Given other kinds of block, it works out many scales
in one vector, or the table of every weight that a run can hold.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial, singledispatch
from typing import TypeVar

import numpy as np

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.bytewise import multiply_add
from quantplan_kernels.dsl.cpu.primitives import prefetch
from quantplan_kernels.dsl.cpu.vectors import permute_floats, register_lanes, spill
from quantplan_kernels.dsl.lanes import Arguments, Lanes, broadcast, constant, f32, i8, i32, i64, join, u8, u32, u64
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
    source = Bytes(p.weight + (p.first + index >> format.block_size.bit_length() - 1) * format.block_bytes, 1)
    scales = _Scales(format, source, count)
    for first in range(0, count, SHORTEST_BLOCK):
        block, at = divmod(first, format.block_size)
        place = source, Offset.of(block * format.block_bytes), Offset.of(at), SHORTEST_BLOCK
        scaled = partial(scales.apply, first)
        looked_up = _looked_up(format, _EveryCode(*place), scaled)
        yield from looked_up or _converted(format.decode(_Gathering(*place)), scaled)


@registers.register
def _of_rows(format: RowScaled, p: Arguments, index: Lanes, count: int) -> Iterator[Lanes]:
    """With AVX-512, 4-bit codes pick among the 16 weights that their run can have."""
    run, width = min(format.run, count), register_lanes()
    row, column = (n.to(u32) for n in divide(index.to(u64), p.row_length))
    scales = format.scales(p, row, column + constant(range(0, count, run), u32))
    places = [None if lanes is None else (spill(lanes), lanes.dtype) for lanes in scales]
    for number, first in enumerate(range(0, count, run)):
        scale = Scale._make(place and memory.load(place[0] + 4 * number, place[1]) for place in places)
        if format.bits == 4 and width == _TABLE:
            table = format.values(constant([0x76543210, 0xFEDCBA98], u32), _TABLE, scale)
            for at in range(first, first + run, _TABLE):
                yield permute_floats(table, nibbles(format.codes(p, index + at, _TABLE), _TABLE))
            continue
        length = min(run, SHORTEST_BLOCK)
        for at in range(first, first + run, length):
            values = format.values(format.codes(p, index + at, length), length, scale)
            yield from (values[start : start + width] for start in range(0, length, width))


class _Scales:
    """Those of a stretch. They wait in memory, from where a broadcast costs no arithmetic."""

    def __init__(self, format: BlockFormat, source: Bytes, count: int) -> None:
        self.run_length = length = format.longest_run
        blocks, places = zip(*(divmod(first, format.block_size) for first in range(0, count, length)), strict=True)
        start = Offset(constant(blocks if any(blocks) else 0, u32), format.block_bytes)
        at = Offset(constant([place // length for place in places] if any(places) else 0, u32), length)
        every = format.decode(_EveryRun(source, start, at, 4))
        parts = [part for part in (every.scale, every.minimum) if part is not None]
        self.addresses = [spill(broadcast(part, len(blocks))) for part in parts]

    def apply(self, first: int, further: int, steps: Lanes) -> Lanes:
        """The weights from number `first + further` on, given their codes less the zero."""
        scale, *minimum = (memory.load(each + (first + further) // self.run_length * 4, f32) for each in self.addresses)
        return multiply_add(steps, scale, *minimum) if minimum else steps * scale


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
    """In place of a run's fields, it gives each value that they can have. It keeps the real ones, as indices."""

    indices: list[Lanes | None] = field(default_factory=list)  # None for what is not a field of up to 4 bits

    def codes(self, offset: int, *, bits: int, stride: int) -> Lanes:
        size = min(_TABLE, stride)

        def widened(index: Offset) -> Lanes:
            """Higher bits are left in. LLVM would move a shift of u32 lanes back to the bytes, and widen them twice."""
            byte, bit = self.locate(offset, index, bits, stride)
            return (self.read(byte, size).view(u8).to(u32).view(u64) >> bit.value.to(u64)).view(u32)

        parts = [widened(self.at + part) for part in range(0, self.count, size)]
        self.indices.append(join(parts) if 2**bits <= _TABLE else None)
        return constant([code % 2**bits for code in range(_TABLE)], u8).view(u32)

    def flags(self, *where: object, **how: object) -> Lanes:
        self.indices.append(None)
        return constant(0, u32)

    each = flags


def _looked_up(format: BlockFormat, block: _EveryCode, scaled: Callable[[int, Lanes], Lanes]) -> Iterator[Lanes] | None:
    """If a weight's code is a single narrow field, it picks among the 16 weights that its run can have."""
    if register_lanes() != _TABLE:
        return None
    run = format.decode(block)
    if len(block.indices) != 1 or (indices := block.indices[0]) is None:
        return None
    steps = _steps(run).to(f32)
    return (permute_floats(scaled(at, steps), indices[at : at + _TABLE]) for at in range(0, block.count, _TABLE))


def _converted(run: Run, scaled: Callable[[int, Lanes], Lanes]) -> Iterator[Lanes]:
    """The codes stay in registers: widening them from the stack saves instructions, yet takes a quarter longer."""
    steps, width = _steps(run), register_lanes()
    return (scaled(at, steps[at : at + width].to(i32).to(f32)) for at in range(0, len(steps), width))


def _steps(run: Run) -> Lanes:
    return (run.codes.view(u8) - run.zero).view(i8)
