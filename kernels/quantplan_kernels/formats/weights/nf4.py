"""NF4 and FP4 as bitsandbytes stores them: two indices into one code book a byte, the first in the high nibble."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.bytewise import multiply_add
from quantplan_kernels.dsl.cuda.ptx import instruction
from quantplan_kernels.dsl.lanes import (
    Arguments,
    Lanes,
    f32,
    u32,
    unify,
)
from quantplan_kernels.dsl.offsets import Offset
from quantplan_kernels.dsl.primitives import at_most, fma, low_bytes
from quantplan_kernels.dsl.target import Primitive, target
from quantplan_kernels.formats.half2 import Half2, Unscaled
from quantplan_kernels.formats.weights.format import (
    SHORTEST_BLOCK,
    ZERO,
    Plane,
    Requantize,
    ScalePlane,
    Span,
    StoredScales,
    WeightFormat,
)
from quantplan_kernels.formats.weights.levels import TABLE_ENTRIES, Levels, entries, look_up_bytes
from quantplan_kernels.formats.weights.runs import Bytes, runs_of

# Quantiles of the normal distribution, scaled to ±1 (Dettmers et al., "QLoRA", 2023).
CODE_BOOK = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    f32,
)
_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], f32) / 12
LEVELS = {"nf4": Levels(CODE_BOOK, True), "fp4": Levels(np.append(_FP4_MAGNITUDES, 0 - _FP4_MAGNITUDES), True)}
_MIDPOINTS = np.append((CODE_BOOK[:-1] + CODE_BOOK[1:]) / 2, np.float32(2))
_CUBIC = -3.87, 0.4, 11.3, 6.66
PADDING = 7  # the index of 0, which fills up the last byte of an odd count


@dataclass(frozen=True)
class Nf4(WeightFormat):
    """The codes at `weight`, with an `absmax` for each `1 << block_shift`. Weights are counted from number `first`."""

    block_size: int
    levels: str = "nf4"

    family = "nf4"
    table_entries = TABLE_ENTRIES

    def __post_init__(self) -> None:
        vars(self)["name"] = self.levels.upper()

    @property
    def planes(self) -> tuple[Plane, ...]:
        return Plane("weight", "u8", 2, flat=True), Plane("absmax", "f32", self.block_size, flat=True)

    def alignment(self, weights: int) -> int:
        return min(weights // 2, memory.WIDEST)

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        of_first: Lanes = p.first & min(lanes, SHORTEST_BLOCK) - 1
        return memory.misalignment(p.weight, lanes // 2) | of_first

    def fetch(self, p: Arguments, index: Lanes, lanes: int, further: Lanes = ZERO) -> Iterator[Lanes]:
        index, length = p.first + index + further, min(lanes, SHORTEST_BLOCK)
        source, parts = Bytes(p.weight + (index >> 1), max(1, length // 2)), range(0, lanes, length)
        codes = [source.read(Offset.of(part // 2), source.alignment) for part in parts]
        if lanes == 1:
            codes[0] <<= (index.to(u32) & 1) * 4
        scales = [memory.load(self.scale_address(p, index + part), f32) for part in parts]
        return (LEVELS[self.levels].values(words, length) * scale for words, scale in zip(codes, scales, strict=True))

    def pairs(self, half2: Half2, span: Span) -> Iterator[Lanes]:
        return LEVELS[self.levels].pairs(half2, span.words(4), span.scales, span.table)

    def unscaled(self, half2: Half2, span: Span) -> Iterator[Unscaled]:
        return LEVELS[self.levels].unscaled(half2, span.words(4), span.scales, span.table)

    def requantized(self, requantize: Requantize, span: Span) -> Iterator[Lanes]:
        runs, levels = runs_of(span.words(4), span.scales), LEVELS[self.levels]
        return (codes for words, scale in runs for codes in look_up_bytes(requantize(levels.times(scale)), words, True))

    def scale_planes(self, p: Arguments) -> list[ScalePlane]:
        return [ScalePlane(p.absmax, 4)]

    def scale_bytes(self, columns: int) -> list[int]:
        return [4 * (columns // self.block_size + 2)]

    def row_starts(self, p: Arguments, rows: Lanes) -> Lanes:
        """They count the shortest blocks, of which rows are whole."""
        starts: Lanes = rows * (p.k >> 5).to(rows.dtype)
        return starts

    def scale_index(self, p: Arguments, starts: Lanes, columns: Lanes) -> Lanes:
        index: Lanes = starts + (columns >> 5) >> p.block_shift.to(starts.dtype) - 5
        return index

    def scales_from(self, p: Arguments, items: StoredScales) -> list[Lanes]:
        return [*items[0].view(f32)]

    def staged_scales(self, span: int, k: int) -> int:
        return span // SHORTEST_BLOCK if (self.block_size | k) % span else 1

    def scale_address(self, p: Arguments, index: Lanes) -> Lanes:
        address: Lanes = p.absmax + (index >> (p.block_shift & 15)) * 4
        return address

    def table_entry(self, half2: Half2, index: Lanes) -> Lanes:
        return LEVELS[self.levels].table_entry(half2, index)

    @staticmethod
    def encode(shares: Lanes) -> Lanes:
        """The bytes for weights that have been divided by their `absmax`."""
        index = nearest(shares)
        return low_bytes(index[0::2] * 16 + index[1::2])


NF4, FP4 = Nf4(64), Nf4(64, "fp4")


def nearest(x: Lanes) -> Lanes:
    """The u32 index of the level nearest to an f32 within ±1: how many midpoints lie below it. NaN gives 15.

    A cubic finds the level just below, give or take less than half a step, which leaves one midpoint to compare with.
    """
    if target().backend == "cpu":  # the GPU's NaN is all ones but for the sign, which comes to 15 as it is
        x = at_most(x, 1)
    below = _level_below(x)
    return below + ((entries(_MIDPOINTS, below) - x).bits >> 31)


def _quadratic(x: Lanes, factor: float) -> Lanes:
    """The cubic's first three terms, over `x` and times `factor`."""
    a, b, c = (factor * coefficient for coefficient in _CUBIC[:3])
    return multiply_add(multiply_add(x, a, b), x, c)


@Primitive
def _level_below(x: Lanes) -> Lanes:
    return (multiply_add(_quadratic(x, 1), x, _CUBIC[3]) + 1.5 * 2**23).bits & 15


@_level_below.overload("cuda")
def _level_below_with_no_mask(x: Lanes) -> Lanes:
    """Saturating takes NaN to 0, so this counts down from 15. A subnormal's bits are its multiple of 2^-149."""
    share_above = instruction("fma.rn.sat", *unify(_quadratic(x, -1 / 15), x, 1 - _CUBIC[3] / 15))
    return fma(share_above, -15 * 2.0**-149, 15 * 2.0**-149).bits
