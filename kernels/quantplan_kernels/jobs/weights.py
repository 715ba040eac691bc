"""The job of decoding packed weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from quantplan_kernels.dsl.lanes import Arguments, Lanes, f32, i64, u64
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.formats.weights.format import WeightFormat
from quantplan_kernels.formats.weights.registry import WEIGHT_FORMATS
from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.jobs.tensors import Tensor
from quantplan_kernels.math.division import divide


@dataclass(frozen=True)
class Decode(Elementwise):
    """A map with no input but its context. The vectors of one call lie whole blocks apart."""

    context: "WeightFormat | _Columns"  # type: ignore[assignment]

    def apply(self, p: Arguments, indices: Sequence[Lanes], lanes: int, *, one_context: bool = False) -> None:
        fetched = [self.context.fetch(p, indices[0], lanes, index - indices[0]) for index in indices]
        for index, runs in zip(indices, fetched, strict=True):
            for number, values in enumerate(runs):
                self._finish(p, index + number * len(values), values, [])


def dequantize(format: str, element: str, tables: str | None) -> Decode:
    """`tables` names the release that the code books come from, so that a cached kernel never has another's."""
    return Decode(lambda values: values, WEIGHT_FORMATS[format], [], [Tensor("output", FORMATS[element])], f32)


@dataclass(frozen=True)
class _Columns:
    """`width` weights of each row from `first_column` on. A row has `weight_padding` more."""

    format: WeightFormat

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        of_rows: Lanes = (p.first_column | p.width.value | p.weight_padding) & lanes - 1
        return self.format.misalignment(p, lanes) | of_rows

    def fetch(self, p: Arguments, index: Lanes, lanes: int, further: Lanes) -> Iterator[Lanes]:
        index += further
        row = divide(index.to(u64), p.width)[0].to(i64)
        return self.format.fetch(p, p.first_column + index + row * p.weight_padding, lanes)


def dequantize_columns(format: str, element: str, tables: str | None) -> Decode:
    return replace(dequantize(format, element, tables), context=_Columns(WEIGHT_FORMATS[format]))
