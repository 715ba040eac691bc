"""The jobs of the unary and the gated ops."""

from dataclasses import replace
from math import inf

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64, u64
from quantplan_kernels.dsl.primitives import absolute, branch, lane_numbers, where
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.formulas.unary import GATES, KINDS, Formula, at_precision
from quantplan_kernels.jobs.elementwise import Elementwise, Parameters
from quantplan_kernels.jobs.tensors import GappedTensor, Tensor
from quantplan_kernels.math.division import divide

SIGNIFICAND_BITS = {"bf16": 8, "f16": 11, "f32": 24, "f64": 53}


class RaggedTensor(GappedTensor):
    """For the CPU and rows of any width: a vector that passes the end of its row is moved element by element."""

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        return constant(0, i64)

    def load(self, p: Arguments, index: Lanes, lanes: int = 1) -> Lanes:
        load, singly = super().load, index + lane_numbers(lanes, i64)
        return branch(self._fits(p, index, lanes), lambda: load(p, index, lanes), lambda: load(p, singly))

    def store(self, p: Arguments, index: Lanes, raw: Lanes) -> None:
        cached = replace(self, streaming=False)  # streaming stores must be aligned
        singly = index + lane_numbers(len(raw), i64)
        branch(
            self._fits(p, index, len(raw)),
            lambda: Tensor.store(cached, p, index, raw),
            lambda: Tensor.store(cached, p, singly, raw),
        )

    def _fits(self, p: Arguments, index: Lanes, lanes: int) -> Lanes:
        return divide(index.to(u64), p.width)[1].to(i64) + lanes <= p.width.value  # type: ignore[no-any-return]


def _job(formula: Formula, element: str, parameters: int, inputs: list[Tensor], outputs: list[Tensor]) -> Elementwise:
    arithmetic, precise = FORMATS[element].arithmetic, at_precision(formula, SIGNIFICAND_BITS[element])
    context = Parameters(parameters, arithmetic)
    return Elementwise(lambda given, *values: precise(*values, *given), context, inputs, outputs, arithmetic)


def mapping(kind: str, element: str, backward: bool) -> Elementwise:
    row = KINDS[kind]
    formula, names = (row.gradient, ("dy", row.saves, "dx")) if backward else (row.forward, ("x", "y"))
    assert formula is not None
    *inputs, output = (Tensor(name, FORMATS[element]) for name in names if name)
    return _job(formula, element, len(row.parameters), inputs, [output])


def gating(kind: str, element: str, backward: bool, ragged: bool) -> Elementwise:
    """`a` and `b` are the halves of `x`: rows of `width` elements, which take turns. So are `da` and `db` of `dx`."""
    row, data, half = GATES[kind], FORMATS[element], RaggedTensor if ragged else GappedTensor
    a, b, da, db = (half(name, data, after_gap=name.endswith("b")) for name in ("a", "b", "da", "db"))
    if not backward:
        return _job(lambda a, b: a * row.forward(b), element, 0, [a, b], [Tensor("y", data)])

    def gradients(dy: Lanes, a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
        assert row.gradient is not None
        both = dy * a
        overflows = (absolute(both) == inf) & (absolute(a) < inf)  # a small slope may yet bring it back into range
        return dy * row.forward(b), row.gradient(where(overflows, dy, both), b) * where(overflows, a, 1)

    return _job(gradients, element, 0, [Tensor("dy", data), a, b], [da, db])  # type: ignore[arg-type]
