"""What `Quantize` writes for a matrix: integer or FP8 codes, whose weights are `(code - zero_point) * scale`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product, starmap
from operator import or_

from quantplan_kernels.dsl.bytewise import EACH_BYTE, spread_nibbles, to_floats
from quantplan_kernels.dsl.cuda.primitives import permute
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, join, u8, u32, unsigned
from quantplan_kernels.formats.half2 import Half2, Unscaled
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.formats.weights.format import ScalePlane, Span, StoredScales
from quantplan_kernels.formats.weights.row_scaled import RUNS, RowScaled, Scale, look_up
from quantplan_kernels.formats.weights.runs import from_subnormals, runs_of, widened
from quantplan_kernels.math.division import divide

CODES, SCALES = ("u4", "s4", "s8", "u8", "fp8e4m3", "fp8e5m2"), ("f32", "f16", "bf16")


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
        # Zero points of either width have a register of their own, since two loads into one would wait for each other.
        in_bytes = p.byte_zero_points != 0
        return (
            scale,
            look_up(p, "zero_point", index, u8, in_bytes),
            look_up(p, "zero_point", index, u32, in_bytes ^ True),
        )

    def decode_scales(self, stored: StoredScales) -> Scale:
        format = FORMATS[self.scale_element]
        scale = join([format.decode(one.to(unsigned(format.storage)).view(format.storage)) for one in stored[0]])
        return Scale(scale, None if self._is_fp8 else reduce(or_, stored[1:]).view(i32) + self._offset)

    def values(self, words: Lanes, count: int, scale: Scale) -> Lanes:
        if scale.zero is None:
            return FORMATS[self.quantized].decode(words.view(u8)[:count]) * scale.scale
        codes = self._unsigned(words)
        return to_floats(spread_nibbles(codes) if self.bits == 4 else codes, scale.zero)[:count] * scale.scale

    def levels(self, scale: Scale) -> Lanes:
        assert scale.zero is not None
        return (constant([code ^ self._offset for code in range(16)], f32) - scale.zero.to(f32)) * scale.scale

    def pairs(self, half2: Half2, span: Span) -> Iterator[Lanes]:
        """Codes less their zero point are exact, so a scale of the activations' own type leaves just one rounding."""
        if self._is_fp8 or half2.rest or (half2.round_once and not self.rounds_once(half2.element)):
            runs, order = self._runs(span), [0, 4, 1, 5, 2, 6, 3, 7] if span.interleaved else [*range(8)]
            return (half2.pairs(self.values(codes, 8, scale)[order]) for eights, scale in runs for codes in eights)
        return (pairs for run in self.unscaled(half2, span) for pairs in run.pairs(half2))

    def unscaled(self, half2: Half2, span: Span) -> Iterable[Unscaled]:
        shift = 4 * (self.bits == 4 and half2.element == "f16")
        spread = _as_they_lie if span.interleaved else _in_order if self.bits == 4 else lambda words, _: widened(words)
        shifts = (0, 4, 0, 4) if span.interleaved and not shift else (shift,)

        def of_run(eights: list[Lanes], scale: Scale) -> Unscaled:
            assert scale.zero is not None
            codes = (spread(self._unsigned(words), shift) for words in eights)
            return from_subnormals(half2, codes, scale.zero.to(f32), scale.scale, shifts)

        return () if self._is_fp8 else starmap(of_run, self._runs(span))

    def rounds_once(self, element: str) -> bool:
        return self._is_fp8 or self.scale_element == element

    def _runs(self, span: Span) -> list[tuple[list[Lanes], Scale]]:
        """Return the words of each eight codes, by their scale."""
        runs, eight = runs_of(span.words(self.bits), span.scales), self.bits // 4
        return [([words[at : at + eight] for at in range(0, len(words), eight)], scale) for words, scale in runs]

    @property
    def _is_fp8(self) -> bool:
        return FORMATS[self.quantized].small is not None

    @property
    def _offset(self) -> int:
        """What makes every code positive."""
        return self.quantized.startswith("s") << self.bits - 1

    def _unsigned(self, words: Lanes) -> Lanes:
        return words ^ self._offset * (2**32 - 1) // (2**self.bits - 1) if self._offset else words


def _in_order(word: Lanes, shift: int) -> Lanes:
    """Give each of eight nibbles 16 bits, in which it is `shift` bits up."""
    if shift:
        return join([permute(word << 4, word, 0x0400 + 0x0101 * byte) & 0x00F000F0 for byte in range(4)])
    low, high = word & 15 * EACH_BYTE, word >> 4 & 15 * EACH_BYTE
    return join([permute(low, high, 0x8480 + 0x0101 * byte) for byte in range(4)])  # a sign, which is 0, on top


def _as_they_lie(word: Lanes, shift: int) -> Lanes:
    """The same, but a nibble is paired with the fourth after it. With no `shift`, odd pairs stay a nibble up."""
    if shift:
        return join([word << 4, word, word >> 4, word >> 8]) & 0x00F000F0
    return join([word, word >> 8])[[0, 0, 1, 1]] & constant([0x000F000F, 0x00F000F0] * 2, u32)


AFFINE = tuple(Affine(*kernel) for kernel in product(CODES, SCALES, RUNS))
