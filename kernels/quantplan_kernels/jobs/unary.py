"""The jobs of the unary and the gated ops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64, interleave, u64
from quantplan_kernels.dsl.primitives import absolute, branch, lane_numbers, where
from quantplan_kernels.dsl.target import target
from quantplan_kernels.formats.numbers import FORMATS
from quantplan_kernels.formulas.unary import GATES, KINDS, UPS, Formula, Up, at_precision
from quantplan_kernels.jobs.elementwise import Elementwise, Parameters
from quantplan_kernels.jobs.tensors import PaddedTensor, SmallPaddedTensor, Tensor
from quantplan_kernels.math.division import divide

SIGNIFICAND_BITS = {"bf16": 8, "f16": 11, "f32": 24, "f64": 53}


class RaggedTensor(PaddedTensor):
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


class _Singly(Elementwise):
    """For a GPU and rows of any width. Each element finds its own row, so it pays to do that in 32 bits."""

    def apply(self, p: Arguments, indices: Sequence[Lanes], lanes: int, *, one_context: bool = False) -> None:
        def small(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [SmallPaddedTensor(**vars(one)) if isinstance(one, PaddedTensor) else one for one in tensors]

        in_32_bits = replace(self, inputs=small(self.inputs), outputs=small(self.outputs))
        branch(p.count <= 2**30, *(partial(Elementwise.apply, job, p, indices, lanes) for job in (in_32_bits, self)))


class PairedTensor(Tensor):
    """Each index stands for two neighbours. A lone pair is moved element by element, as it may have any alignment."""

    def address(self, p: Arguments, index: Lanes) -> Lanes:
        return super().address(p, index * 2)

    def misalignment(self, p: Arguments, lanes: int) -> Lanes:
        return super().misalignment(p, 2 * lanes)

    def load(self, p: Arguments, index: Lanes, lanes: int = 1) -> Lanes:
        if lanes > 1:
            return super().load(p, index, 2 * lanes)
        return Tensor(self.name, self.format).load(p, index * 2 + lane_numbers(2, i64))

    def store(self, p: Arguments, index: Lanes, raw: Lanes) -> None:
        if len(raw) > 2:
            super().store(p, index, raw)
        else:
            Tensor(self.name, self.format).store(p, index * 2 + lane_numbers(2, i64), raw)


def _job(
    formula: Formula, element: str, parameters: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Elementwise:
    arithmetic, precise = FORMATS[element].arithmetic, at_precision(formula, SIGNIFICAND_BITS[element])
    context = Parameters(parameters, arithmetic)
    return Elementwise(lambda given, *values: precise(*values, *given), context, inputs, outputs, arithmetic)


def mapping(kind: str, element: str, backward: bool) -> Elementwise:
    row = KINDS[kind]
    formula, names = (row.gradient, ("dy", row.saves, "dx")) if backward else (row.forward, ("x", "y"))
    assert formula is not None
    *inputs, output = (Tensor(name, FORMATS[element]) for name in names if name)
    return _job(formula, element, len(row.parameters), inputs, [output])


def _gated_formula(kind: str, backward: bool) -> Formula:
    """Of `a`, `b` and the parameters. The backward one takes `dy` first, and gives `da` and `db`."""
    gate, up = GATES[kind], UPS.get(kind, Up())

    def gradients(dy: Lanes, a: Lanes, b: Lanes, *given: Lanes) -> Any:
        assert gate.gradient is not None
        factor = up.forward(a, *given)
        both = dy * factor
        overflows = (absolute(both) == inf) & (absolute(factor) < inf)  # a small slope may yet bring it back into range
        da = up.gradient(dy * gate.forward(b, *given), a, *given)
        return da, gate.gradient(where(overflows, dy, both), b, *given) * where(overflows, factor, 1)

    return gradients if backward else lambda a, b, *given: up.forward(a, *given) * gate.forward(b, *given)


def gating(kind: str, element: str, backward: bool, ragged: bool, gate: str = "second") -> Elementwise:
    """`a` and `b` are the halves of `x`: rows of `width` elements, which take turns. So are `da` and `db` of `dx`.

    Rows are `ragged` if they are not whole vectors.
    """
    data, later = FORMATS[element], "b" if gate == "second" else "a"
    on_cpu = target().backend == "cpu"
    half = RaggedTensor if ragged and on_cpu else PaddedTensor
    a, b, da, db = (half(name, data, after_padding=name.endswith(later)) for name in ("a", "b", "da", "db"))
    inputs, outputs = ([Tensor("dy", data), a, b], [da, db]) if backward else ([a, b], [Tensor("y", data)])
    job = _job(_gated_formula(kind, backward), element, len(GATES[kind].parameters), inputs, outputs)
    return _Singly(**vars(job)) if ragged and not on_cpu else job


def paired_gating(kind: str, element: str, backward: bool) -> Elementwise:
    """Each `b` lies just before its `a`, so the halves are parted in registers."""
    data, formula, parameters = FORMATS[element], _gated_formula(kind, backward), len(GATES[kind].parameters)
    x, dx = PairedTensor("x", data), PairedTensor("dx", data)

    def gradients(dy: Lanes, x: Lanes, *given: Lanes) -> Lanes:
        da, db = formula(dy, x[1::2], x[::2], *given)
        return interleave(db, da)

    if backward:
        return _job(gradients, element, parameters, [Tensor("dy", data), x], [dx])
    return _job(lambda x, *given: formula(x[1::2], x[::2], *given), element, parameters, [x], [Tensor("y", data)])
