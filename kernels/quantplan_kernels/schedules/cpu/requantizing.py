"""Rounding a span of a row of packed weights to s8, as a CPU does it best.

Where codes have four bits, only the 16 weights that a run can have are rounded, and the codes pick among those. Scales,
tables and codes each take a pass over the span: in a single one, the chains of latencies are too long to overlap.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, singledispatch
from itertools import islice
from math import nan
from typing import NamedTuple, TypeVar

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cpu.bytes import as_factor, round_to_bytes, shuffle_halves
from quantplan_kernels.dsl.cpu.machine import cpu_has
from quantplan_kernels.dsl.cpu.primitives import for_range
from quantplan_kernels.dsl.cpu.vectors import any_lane, register_lanes, stack
from quantplan_kernels.dsl.lanes import Arguments, Lanes, broadcast, constant, each, f32, i8, i32, join, u8, u16, u32
from quantplan_kernels.dsl.primitives import absolute, at_most, branch, where
from quantplan_kernels.formats.weights.blocks import BlockFormat
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK, ZERO, WeightFormat
from quantplan_kernels.formats.weights.nf4 import LEVELS, Nf4
from quantplan_kernels.formats.weights.row_scaled import RowScaled, Scale
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.schedules.cpu.stretches import (
    Blocks,
    Runs,
    prefetch_weights,
    registers,
    scaled,
    steps_of,
    stretches,
)

T = TypeVar("T")
Scaled = TypeVar("Scaled", Blocks, Runs)
Stretch = Callable[[int, Lanes], Iterable[T]]  # gives something for each part of so many weights, from a column on

SPAN = 2048  # the most columns that are requantized at once

_HALF = SHORTEST_BLOCK // 2  # bytes in each half of a register, and weights in a table
_FOURS = [[first + lane % 4 for lane in range(8)] for first in range(0, _HALF, 4)]  # as `round_to_bytes` packs a half


class _Span(NamedTuple):
    """Its columns are counted from weight number `first`."""

    format: WeightFormat
    p: Arguments
    first: Lanes
    length: Lanes
    inverse: Lanes  # of its `row_scale`
    ahead: Lanes  # the first weight of a span that will soon be wanted

    def sweep(self, body: Callable[[int, Lanes], None]) -> None:
        stretches(self.format, ZERO, self.length, lambda count, column, _: body(count, column), None)

    def with_scales(self, kind: Callable[..., Scaled]) -> Callable[[int, Lanes], Scaled]:
        """Find all of its scales, and return what gives the stretch of so many weights from a column on."""
        scratch = stack(SPAN // 2)

        def stretch(count: int, column: Lanes) -> Scaled:
            return kind(self.format, self.p, self.first + column, count, scratch + (column >> 1))

        self.sweep(lambda count, column: stretch(count, column).find_scales())
        return stretch

    def prefetch(self, count: int, column: Lanes) -> None:
        """The longest pass does this, so that the requests are spread over most of the time."""
        prefetch_weights(self.format, self.p, self.ahead + column, count)


def requantize(job: Gemm, p: Arguments, row: Lanes, start: Lanes, destination: Lanes, ahead: Lanes) -> None:
    """Write a stored row's span from column `start` on, `as_factor`, and prefetch the span at weight number `ahead`.

    AVX2's rounding gives -128 for NaN and on overflow. The usual `row_scale` gives that code to no weight, so only
    where it turns up is the span done again, in the way that any CPU can.
    """
    format = job.weights
    span = _Span(format, p, row * p.k + start, at_most(p.k - start, SPAN), job.inverse_row_scale(p, row), ahead)

    def quickly(decode: Stretch[Lanes], count: int, column: Lanes, least: Lanes) -> Lanes:
        for number, codes in enumerate(decode(count, column)):
            memory.store(destination + column + number * SHORTEST_BLOCK, as_factor(codes))
            least = at_most(least, codes.view(i8))
        return least

    def carefully(column: Lanes) -> None:
        codes = map(job.requantizer(p, row), format.fetch(p, span.first + column, SHORTEST_BLOCK))
        memory.store(destination + column, as_factor(join([*codes])))

    is_doubtful: Lanes | bool = True
    if cpu_has("avx2"):
        zeros = constant([0] * SHORTEST_BLOCK, i8)
        least = stretches(format, ZERO, span.length, partial(quickly, _decoder(format, span)), zeros)
        is_doubtful = any_lane(least == -128)
    branch(is_doubtful, lambda: for_range(0, span.length, SHORTEST_BLOCK, carefully))


@singledispatch
def _decoder(format: WeightFormat, span: _Span) -> Stretch[Lanes]:
    """Make any passes that go first, and return what gives the s8 codes, `SHORTEST_BLOCK` at a time."""

    def decode(count: int, column: Lanes) -> Iterator[Lanes]:
        span.prefetch(count, column)
        values = registers(format, span.p, span.first + column, count)
        for _ in range(0, count, SHORTEST_BLOCK):
            ratios = join([*islice(values, SHORTEST_BLOCK // register_lanes())]) * span.inverse
            codes = round_to_bytes([ratios[at : at + 8] for at in range(0, SHORTEST_BLOCK, 8)])
            yield codes.view(u32)[[0, 4, 1, 5, 2, 6, 3, 7]]

    return decode


@_decoder.register
def _of_blocks(format: BlockFormat, span: _Span) -> Stretch[Lanes]:
    def scales(count: int, column: Lanes) -> Iterator[tuple[Lanes, ...]]:
        return map(blocks(count, column).scales, range(0, count, format.longest_run))

    def indices(count: int, column: Lanes) -> Iterator[Lanes]:
        fields = map(blocks(count, column).field, range(0, count, SHORTEST_BLOCK))
        return (one.in_bytes for one in fields if one)

    def decode(count: int, column: Lanes) -> Iterator[Lanes]:
        span.prefetch(count, column)
        return map(partial(_converted, blocks(count, column), span.inverse), range(0, count, SHORTEST_BLOCK))

    blocks = span.with_scales(Blocks)
    if not (field := blocks(SHORTEST_BLOCK, ZERO).field(0)):
        return decode
    return _looking_up(span, format.longest_run, scales, lambda codes, own: scaled(field.steps[codes], *own), indices)


@_decoder.register
def _of_rows(format: RowScaled, span: _Span) -> Stretch[Lanes]:
    def scales(count: int, column: Lanes) -> Iterator[Scale]:
        return map(runs(count, column).scales, range(0, count, format.run))

    def weights(codes: list[int], scale: Scale) -> Lanes:
        return format.values(constant(sum(code << 4 * lane for lane, code in enumerate(codes)), u32), len(codes), scale)

    if format.bits != 4:
        return _decoder.dispatch(WeightFormat)(format, span)
    runs = span.with_scales(Runs)
    return _looking_up(span, format.run, scales, weights, partial(_nibbles, span, False))


@_decoder.register
def _of_nf4(format: Nf4, span: _Span) -> Stretch[Lanes]:
    def scales(count: int, column: Lanes) -> Iterator[Lanes]:
        places = (format.scale_address(span.p, span.first + column + at) for at in range(0, count, SHORTEST_BLOCK))
        return (memory.load(place, f32) for place in places)

    def weights(codes: list[int], scale: Lanes) -> Lanes:
        return constant(LEVELS[format.levels].table[codes].tolist(), f32) * scale

    return _looking_up(span, SHORTEST_BLOCK, scales, weights, partial(_nibbles, span, True))


def _nibbles(span: _Span, high_first: bool, count: int, column: Lanes) -> Iterator[Lanes]:
    for at in range(0, count // 2, _HALF):
        pairs = memory.load(span.p.weight + (span.first + column >> 1) + at, u8, _HALF).to(u16)
        yield (pairs >> 4 | pairs << 8 if high_first else pairs | pairs << 4) & 0x0F0F


def _in_halves(low: T, high: T) -> T:
    """Return the scales of two runs, each in its own half of a register."""
    both: T = each(lambda *pair: join([broadcast(one, 4) for one in pair]), low, high)
    return both


def _looking_up(
    span: _Span, run: int, scales: Stretch[T], weights: Callable[[list[int], T], Lanes], indices: Stretch[Lanes]
) -> Stretch[Lanes]:
    """Make a table for each `run` weights, two at a time. `weights` gives those of some codes, under some `scales`."""

    def fill(count: int, column: Lanes) -> None:
        span.prefetch(count, column)
        for number, first in enumerate(runs := iter(scales(count, column))):
            both = _in_halves(first, next(runs, first))
            pair = round_to_bytes([weights(codes, both) * span.inverse for codes in _FOURS])
            memory.store(tables + column + number * len(pair), pair)

    def decode(count: int, column: Lanes) -> Iterator[Lanes]:
        for first, picks in zip(range(0, count, SHORTEST_BLOCK), indices(count, column), strict=True):
            own = memory.load(tables + column + first // run * _HALF, u8, SHORTEST_BLOCK if run == _HALF else _HALF)
            yield shuffle_halves(join([own] * (SHORTEST_BLOCK // len(own))), picks)

    tables = stack(SPAN)
    span.sweep(fill)
    return decode


def _converted(blocks: Blocks, inverse: Lanes, first: int) -> Lanes:
    """Round `SHORTEST_BLOCK` weights one by one. Their codes are widened within each half of the register.

    A signed code goes to the top of its word, which makes it 2^24 times too large. `inverse` undoes that, or is NaN
    if it would lose bits.
    """
    run, scales = blocks.run(first), _in_halves(blocks.scales(first), blocks.scales(first + _HALF))
    shift = 24 if run.zero else 0
    inverse = where(absolute(inverse) < 2.0 ** (shift - 126), nan, inverse * 2.0**-shift)
    picks = (constant([0x80808080 ^ (0x80 ^ byte) << shift for byte in four], u32) for four in _FOURS)
    steps = (shuffle_halves(steps_of(run), pick).view(i32).to(f32) for pick in picks)
    return round_to_bytes([scaled(one, *scales) * inverse for one in steps])
