"""What `MxQuantize` writes for a matrix: FP8 or E2M1 codes, and a byte of scale for each 32 or 16 of a row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i64, join, u8, u32
from quantplan_kernels.dsl.primitives import at_most, branch, low_bytes
from quantplan_kernels.formats.half2 import Half2, Unscaled
from quantplan_kernels.formats.minifloat import from_e8m0
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.formats.weights.format import ScalePlane, Span, StoredScales
from quantplan_kernels.formats.weights.levels import TABLE_ENTRIES, Levels
from quantplan_kernels.formats.weights.row_scaled import RowScaled, Scale, look_up

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], f32)
_E2M1, _E4M3 = Levels(np.append(_MAGNITUDES, -_MAGNITUDES), high_first=False, reach=8), FORMATS["fp8e4m3"]


@dataclass(frozen=True)
class Microscaled(RowScaled):
    format: str
    k: int = 0

    family = "mx"
    operands = "scale", "global_scale"

    def __post_init__(self) -> None:
        bits, run = 8 if self.format == "mxfp8" else 4, 16 if self.format == "nvfp4" else 32
        name = f"{self.format}_rows".upper()  # GGUF has blocks of the same names
        vars(self).update(name=name, bits=bits, run=run, block_size=run, table_entries=TABLE_ENTRIES * (bits == 4))

    def scale_planes(self, p: Arguments) -> list[ScalePlane]:
        return [ScalePlane(p.scale, 1)]

    def scale_bytes(self, columns: int) -> list[int]:
        return [columns // self.run]

    def scale_index(self, p: Arguments, starts: Lanes, columns: Lanes) -> Lanes:
        return starts + (columns >> self.run.bit_length() - 1)

    def scales_from(self, p: Arguments, items: StoredScales) -> list[Scale]:
        return super().scales_from(p, (*items, *self._global_scale(p)))

    def load_scales(self, p: Arguments, starts: Lanes, columns: Lanes) -> StoredScales:
        return memory.gather_ahead(self._address(p, starts, columns), u8), *self._global_scale(p)

    def load_span_scales(self, p: Arguments, starts: Lanes, column: Lanes, span: int) -> StoredScales:
        """A word for each row. Byte by byte, the loads would take as long in L1 as the look-ups of levels."""
        runs = span // self.run

        def load(column: Lanes, size: int) -> Lanes:
            last = (p.groups.to(u32) - size) * self.run
            return memory.gather_ahead(self._address(p, starts, at_most(column, last)), np.dtype(f"u{size}"))

        def singly() -> Lanes:
            return reduce(or_, (load(column.to(u32) + run * self.run, 1) << 8 * run for run in range(runs)))

        words = branch((p.scale | p.groups) & runs - 1 == 0, lambda: load(column.to(u32), runs), singly)
        return words, *self._global_scale(p)

    def span_scales(self, stored: StoredScales, rows: int, span: int) -> list[list[Scale]]:
        shifts = constant(range(0, 8 * span // self.run, 8), u32)
        return super().span_scales((join([word >> shifts & 255 for word in stored[0]]), *stored[1:]), rows, span)

    def decode_scales(self, stored: StoredScales) -> Scale:
        if self.format != "nvfp4":
            return Scale(from_e8m0(stored[0]))
        return Scale(_E4M3.decode(low_bytes(stored[0])) * stored[1].view(f32))

    def values(self, words: Lanes, count: int, scale: Scale) -> Lanes:
        codes = _E2M1.values(words, count) if self.bits == 4 else _E4M3.decode(words.view(u8)[:count])
        return codes * scale.scale

    def levels(self, scale: Scale) -> Lanes:
        return _E2M1.times(scale.scale)

    def pairs(self, half2: Half2, span: Span) -> Iterator[Lanes]:
        words = span.words(self.bits)
        if self.bits == 4:
            return _E2M1.pairs(half2, words, [one.scale for one in span.scales], span.table)
        eights = ((words[at // 4 : at // 4 + 2], span.scales[at // self.run]) for at in range(0, span.length, 8))
        return (half2.pairs(self.values(codes, 8, scale)) for codes, scale in eights)

    def unscaled(self, half2: Half2, span: Span) -> Iterable[Unscaled]:
        scales = [one.scale for one in span.scales]
        return _E2M1.unscaled(half2, span.words(4), scales, span.table) if self.bits == 4 else ()

    def rounds_once(self, element: str) -> bool:
        """bf16 holds every level, and every power of two that is a scale."""
        return self.bits == 8 or (self.format == "mxfp4" and element == "bf16")

    def table_entry(self, half2: Half2, index: Lanes) -> Lanes:
        return _E2M1.table_entry(half2, index)

    def _address(self, p: Arguments, starts: Lanes, columns: Lanes) -> Lanes:
        address: Lanes = p.scale + self.scale_index(p, starts, columns).to(i64)
        return address

    def _global_scale(self, p: Arguments) -> StoredScales:
        return (look_up(p, "global_scale", constant(0, i64), u32),) if self.format == "nvfp4" else ()


MICROSCALED = tuple(map(Microscaled, ("mxfp8", "mxfp4", "nvfp4")))
