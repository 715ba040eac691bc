"""The job of a fake quantize's three gradients: the input's for each element, and two sums for each scale block.

A block too large for one team takes two kernels, as in `dynamic.py`.
"""

from dataclasses import dataclass
from operator import add
from typing import Any

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f64, i64, join
from quantplan_kernels.dsl.primitives import branch, clamp, fold, lane_numbers
from quantplan_kernels.dsl.target import target
from quantplan_kernels.formats.numbers import FORMATS, NumberFormat
from quantplan_kernels.jobs.affine import AffineScales, affine_scales
from quantplan_kernels.jobs.dynamic import KeptAmaxes, scratch_planes
from quantplan_kernels.jobs.granularity import locate
from quantplan_kernels.jobs.scaling import Measure, Piece, Scaling, Source
from quantplan_kernels.jobs.summing import Sums
from quantplan_kernels.jobs.tensors import Tensor

WHOLE = "whole_"  # starts the names of the picture of the scales' blocks, of which a kernel's own may be parts

_TWO_SUMS = Measure(2, tuple)


@dataclass(frozen=True)
class Summing(Scaling):
    """It adds where a `Scaling` takes the larger. A CPU's thread has whole blocks to itself, and so adds in f64."""

    given: AffineScales | None = None
    d_input: Tensor | None = None
    adds = True

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.source.inputs, *filter(None, [self.d_input])

    def no_amaxes(self, lanes: int) -> Sums:
        return (constant([0] * lanes, f64 if target().backend == "cpu" else self.source.arithmetic),) * 2

    def across_lanes(self, amaxes: Sums) -> Sums:
        return tuple(fold(add, one) for one in amaxes)

    def context(self, p: Arguments, first: Lanes, lanes: int) -> Any:
        if not self.given:
            return None
        whole = p._replace(
            **{name.removeprefix(WHOLE): getattr(p, name) for name in p._fields if name.startswith(WHOLE)}
        )
        blocks = locate(whole, clamp(first + lane_numbers(lanes, i64), 0, whole.count - 1)).block
        return self.given.prepare(p, self.given.load(p, blocks))

    def absorb(self, p: Arguments, piece: Piece, x: Any, context: Any, amaxes: Sums) -> Sums:
        if self.given and self.d_input:
            dx, *x = self.given.formulas.learnable_backward(context, *x)
            self.d_input.store(p, piece.place()[0], self.d_input.format.encode(dx))
        terms, lanes = tuple(one.to(amaxes[0].dtype) for one in x), len(amaxes[0])
        if piece.lanes != lanes:
            terms = tuple(join([one, *[constant(0, one.dtype)] * (lanes - 1)]) for one in self.across_lanes(terms))
        return tuple(map(add, amaxes, terms))

    def settle(self, p: Arguments, block: Lanes, amaxes: Sums, stores: Lanes | bool) -> Any:
        return super().settle(p, block, tuple(one.to(self.source.arithmetic) for one in amaxes), stores)


@dataclass(frozen=True)
class _Gradients:
    format: NumberFormat

    def decide(self, p: Arguments, amaxes: Sums) -> Sums:
        return tuple(map(self.format.encode, amaxes))

    def store(self, p: Arguments, block: Lanes, stored: Sums) -> None:
        Tensor("d_scale", self.format).store_anywhere(p, block, stored[0])
        branch(p.d_zero_point != 0, lambda: Tensor("d_zero_point", self.format).store_anywhere(p, block, stored[1]))

    def prepare(self, p: Arguments, stored: Sums) -> None:
        """Nothing is encoded."""


def backward(element: str, quantized: str, scale_element: str, division: str, in_parts: str | None) -> Summing:
    data = FORMATS[element]
    source = Source([Tensor("input", data), Tensor("d_output", data)], data.arithmetic, lambda *both: both)
    rule = KeptAmaxes(scratch_planes(data.arithmetic, 2)) if in_parts else _Gradients(FORMATS[scale_element])
    given = affine_scales(quantized, scale_element, division, single=True, learnable=True)
    return Summing(source, _TWO_SUMS, rule, given=given, d_input=Tensor("d_input", data))


def from_parts(scale_element: str) -> Summing:
    stored = FORMATS[scale_element]
    source = Source(scratch_planes(stored.arithmetic, 2), stored.arithmetic, lambda *both: both)
    return Summing(source, _TWO_SUMS, _Gradients(stored))
