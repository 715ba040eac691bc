"""What `Quantize` writes for a matrix: integer or FP8 codes, whose weights are `(code - zero_point) * scale`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from quantplan_kernels.dsl.bytewise import EACH_BYTE, spread_nibbles, to_floats
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, join, u8, u32, unsigned
from quantplan_kernels.dsl.primitives import branch
from quantplan_kernels.formats.half2 import Half2
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.formats.weights.format import ScalePlane, Span, StoredScales
from quantplan_kernels.formats.weights.row_scaled import RUNS, RowScaled, Scale, look_up
from quantplan_kernels.math.division import divide

CODES, SCALES = ("u4", "s4", "s8", "u8", "fp8e4m3", "fp8e5m2"), ("f32", "f16", "bf16")

# A byte in the low bits of a 16-bit float is that many of its smallest step: for each type, the step's exponent and
# the largest that the type has.
_EXPONENTS = {"f16": (-24, 15), "bf16": (-133, 127)}


@dataclass(frozen=True)
class Affine(RowScaled):
    """A scale and a zero point for each `block_rows` × `block_size` weights."""

    quantized: str
    scale_element: str
    block_size: int
    block_rows: int = 1
    k: int = 0
    byte_zero_points: bool = False

    family = "affine"
    operands = "scale", "zero_point"
    reorders = True

    def __post_init__(self) -> None:
        run = next((run for run in RUNS if self.block_size % run == 0), RUNS[-1])
        name = f"{self.quantized}_{self.scale_element}_G{run}".upper()
        bits = FORMATS[self.quantized].bits
        vars(self).update(name=name, run=run, bits=bits, interleaves=bits == 4)

    def arguments(self, first: int = 0) -> dict[str, int]:
        return super().arguments(first) | {"byte_zero_points": int(self.byte_zero_points)}

    def divisors(self) -> dict[str, int]:
        return super().divisors() | {"block_rows": self.block_rows}

    def row_starts(self, p: Arguments, rows: Lanes) -> Lanes:
        return super().row_starts(p, divide(rows, p.block_rows)[0])

    def scale_planes(self, p: Arguments) -> list[ScalePlane]:
        scale = ScalePlane(p.scale, FORMATS[self.scale_element].bits // 8, p.scale_value)
        return (
            [scale]
            if self._is_fp8
            else [scale, ScalePlane(p.zero_point, 4 - 3 * p.byte_zero_points, p.zero_point_value)]
        )

    def scale_bytes(self, columns: int) -> list[int]:
        straddles = self.block_size < self.k and columns % self.block_size and self.block_size % columns
        blocks = -(-columns // self.block_size) + bool(straddles)
        sizes = [FORMATS[self.scale_element].bits // 8, 4 - 3 * self.byte_zero_points]
        return [blocks * size for size in sizes[: 2 - self._is_fp8]]

    def scale_index(self, p: Arguments, starts: Lanes, columns: Lanes) -> Lanes:
        return starts + divide(columns, p.group_size)[0]

    def load_scales(self, p: Arguments, starts: Lanes, columns: Lanes) -> StoredScales:
        index = self.scale_index(p, starts, columns)
        scale = look_up(p, "scale", index, unsigned(FORMATS[self.scale_element].storage))
        if self._is_fp8:
            return (scale,)
        return scale, branch(
            p.byte_zero_points != 0,
            lambda: look_up(p, "zero_point", index, u8),
            lambda: look_up(p, "zero_point", index, u32),
        )

    def decode_scales(self, stored: StoredScales) -> Scale:
        format = FORMATS[self.scale_element]
        scale = join([format.decode(one.to(unsigned(format.storage)).view(format.storage)) for one in stored[0]])
        return Scale(scale, None if self._is_fp8 else stored[1].view(i32) + self._offset)

    def values(self, words: Lanes, count: int, scale: Scale) -> Lanes:
        if scale.zero is None:
            return FORMATS[self.quantized].decode(words.view(u8)[:count]) * scale.scale
        codes = self._unsigned(words)
        return to_floats(spread_nibbles(codes) if self.bits == 4 else codes, scale.zero)[:count] * scale.scale

    def levels(self, scale: Scale) -> Lanes:
        assert scale.zero is not None
        return (constant([code ^ self._offset for code in range(16)], f32) - scale.zero.to(f32)) * scale.scale

    def pairs(self, half2: Half2, span: Span) -> Iterator[Lanes]:
        words = span.codes.read(span.first // (8 // self.bits), span.length * self.bits // 8)
        each, eight = len(words) // len(span.scales), self.bits // 4
        runs = [
            ([words[first : first + eight] for first in range(run * each, (run + 1) * each, eight)], scale)
            for run, scale in enumerate(span.scales)
        ]
        if self._is_fp8 or half2.rest or (half2.round_once and not self.rounds_once(half2.element)):
            order = [0, 4, 1, 5, 2, 6, 3, 7] if span.interleaved else [*range(8)]
            return (half2.pairs(self.values(codes, 8, scale)[order]) for eights, scale in runs for codes in eights)
        return (pairs for run in runs for pairs in self._in_half2(half2, *run, span.interleaved))

    def rounds_once(self, element: str) -> bool:
        return self._is_fp8 or self.scale_element == element

    def _in_half2(self, half2: Half2, eights: list[Lanes], scale: Scale, interleaved: bool) -> Iterator[Lanes]:
        """Codes less their zero point are exact, so a scale of the activations' own type leaves just one rounding.

        They come out smaller than they are, which also keeps a small scale within f16's range.
        """
        assert scale.zero is not None
        (smallest, largest), high = _EXPONENTS[half2.element], 4 * (self.bits == 4 and half2.element == "f16")
        unit = 2.0 ** (smallest + largest + high)
        factor = half2.twice(2.0**largest)
        if interleaved and not high:  # every other pair is left a nibble up, which spares it a shift
            factor = join([factor, half2.twice(2.0 ** (largest - 4))] * 2)
        zero, grown = half2.twice(scale.zero.to(f32) * -unit), half2.twice(scale.scale * (1 / unit))
        for words in eights:
            codes = (_as_they_lie if interleaved else self._subnormals)(self._unsigned(words), high)
            yield half2.fma(half2.fma(codes, factor, zero), grown)

    def _subnormals(self, words: Lanes, shift: int) -> Lanes:
        """Eight codes in 16 bits each. Nibbles are `shift` bits up."""
        nothing = constant(0, u32)
        if self.bits == 8:
            return join([permute(word, nothing, selector) for word in words for selector in (0x4140, 0x4342)])
        if shift:
            return join([permute(words << 4, words, 0x0400 + 0x0101 * byte) & 0x00F000F0 for byte in range(4)])
        low, high = words & 15 * EACH_BYTE, words >> 4 & 15 * EACH_BYTE
        return join([permute(low, high, 0x8480 + 0x0101 * byte) for byte in range(4)])  # a sign, which is 0, on top

    @property
    def _is_fp8(self) -> bool:
        return FORMATS[self.quantized].small is not None

    @property
    def _offset(self) -> int:
        """What makes every code positive."""
        return self.quantized.startswith("s") << self.bits - 1

    def _unsigned(self, words: Lanes) -> Lanes:
        return words ^ self._offset * (2**32 - 1) // (2**self.bits - 1) if self._offset else words


def _as_they_lie(word: Lanes, shift: int) -> Lanes:
    """Like `_subnormals`, but a nibble is paired with the fourth after it."""
    if shift:
        return join([word << 4, word, word >> 4, word >> 8]) & 0x00F000F0
    return join([word, word >> 8])[[0, 0, 1, 1]] & constant([0x000F000F, 0x00F000F0] * 2, u32)


AFFINE = tuple(Affine(*kernel) for kernel in product(CODES, SCALES, RUNS))
