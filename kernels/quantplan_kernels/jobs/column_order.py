"""A GEMM's `column_order`: the weight's column `j` meets the activation's column `column_order[j]`."""

from collections.abc import Callable
from dataclasses import dataclass

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, f32, i32, i64, u64
from quantplan_kernels.dsl.primitives import at_least, at_most, lane_numbers, where
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat
from quantplan_kernels.jobs.elementwise import Elementwise
from quantplan_kernels.jobs.tensors import Tensor
from quantplan_kernels.math.division import divide


def sources(p: Arguments, columns: Lanes) -> Lanes:
    """For each of the weight's columns, the activation's as an i32. It is negative where there is none."""
    found = memory.gather(p.column_order + 4 * at_most(columns, p.k - 1), i32)
    return where((columns < p.k) & (found.to(i64) < p.k), found, -1)


def pick(row: Lanes, columns: Lanes, dtype: DType) -> Lanes:
    """From the row at an address, the elements that `sources` named, and zeros for none."""
    return where(columns < 0, 0, memory.gather(row + at_least(columns, 0).to(i64) * dtype.itemsize, dtype))


def reordered(p: Arguments, format: NumberFormat, first: Lanes, column: Lanes, lanes: int) -> Lanes:
    """The bits that meet some neighbouring columns, of the row that starts at the activation's element `first`."""
    row = Tensor("activation", format).address(p, first)
    return pick(row, sources(p, column + lane_numbers(lanes, i64)), format.storage)


@dataclass(frozen=True)
class _Rows:
    """The activation's, from number `first_token` on."""

    format: NumberFormat

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        of_rows: Lanes = p.k & lanes - 1
        return of_rows

    def fetch(self, p: Arguments, index: Lanes, lanes: int) -> Callable[[], Lanes]:
        token, column = (n.to(i64) for n in divide(index.to(u64), p.width))
        raw = reordered(p, self.format, (p.first_token + token) * (p.k + p.activation_gap), column, lanes)
        return lambda: self.format.decode(raw)


class _InWorkspace(Tensor):
    def base(self, p: Arguments) -> Lanes:
        address: Lanes = p.workspace + p.reordered_start
        return address


def reorder(element: str) -> Elementwise:
    """A copy of the activation in the weight's order, for a library to multiply."""
    data = FORMATS[element]
    return Elementwise(lambda values: values, _Rows(data), [], [_InWorkspace("workspace", data)], f32)
