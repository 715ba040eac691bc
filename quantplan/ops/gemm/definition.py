"""The op that multiplies by a weight format. All of it follows from the format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from quantplan.core.op import Backward, Fields, Function, Gradient, Like, Op, Probes
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.selection import Candidate, SelectContext
from quantplan.interop.devices import Device
from quantplan.interop.elements import ElementKind
from quantplan.ops.gemm import cost_model, cpu
from quantplan.ops.gemm.descriptor import Gemm
from quantplan.ops.gemm.probes import problems
from quantplan.ops.gemm.problem import GemmProblem, token_buckets
from quantplan.planning.experts import bias_gradient, infer_routed, routed_operands
from quantplan.planning.routing import Routing
from quantplan.planning.weights import weight_operands
from quantplan.runtime.errors import InvalidProblemError
from quantplan_kernels.formats.weights.format import Plane, WeightFormat

_CANDIDATES = (*cost_model.CANDIDATES, *cpu.CANDIDATES)
_FOR_EXPERTS = (*cost_model.FOR_EXPERTS, *cpu.FOR_EXPERTS)
_ROWS, _BIAS = OperandRules(any_rows=True, row_gaps=True), OperandRules("bias")


class Packing(NamedTuple):
    """How a GEMM's weight is stored."""

    inputs: tuple[str, ...]  # those of its function
    format: Callable[[Any], WeightFormat]  # from a descriptor
    operands: Callable[[Any], dict[str, Operand]]  # the weight's, from a descriptor whose sizes may be symbolic
    infer: Callable[[Fields, Mapping[str, Any]], Fields]  # all the fields, from the others and each input's `Like`
    numbers: tuple[str, ...] = ()

    @classmethod
    def in_planes(cls, format_of: Callable[[Fields], WeightFormat], *scales: str) -> "Packing":
        """For a format that is nothing but its planes, which may come in any shape."""

        def infer(fields: Fields, likes: Mapping[str, Any]) -> Fields:
            known, other = "nk" if fields.get("transposed") else "kn"
            if other in fields:
                return fields
            return {**fields, other: _other_extent(format_of(fields), likes["weight"], fields, known, other)}

        def operands(desc: Any) -> dict[str, Operand]:
            return weight_operands(format_of(vars(desc)), (desc.n, desc.k), "input")

        return cls(("activation", "weight", *scales, "bias"), lambda desc: format_of(vars(desc)), operands, infer)


def define_gemm(name: str, plan: type[Any], packing: Packing, settings: Sequence[Fields]) -> Op:
    """Each of the `settings`, which are the format's own fields, has kernels of its own."""

    def dense_operands(desc: Any) -> dict[str, Operand]:
        outputs, terms = (desc.k, desc.n) if desc.transposed else (desc.n, desc.k)
        return {
            "activation": Operand((desc.m, terms), desc.element, "input", False, _ROWS),
            **packing.operands(desc),
            "bias": Operand((outputs,), desc.element, "input", True, _BIAS),
            "output": Operand((desc.m, outputs), desc.element, "output", False, _ROWS),
        }

    def make_problem(desc: Any, context: SelectContext) -> GemmProblem:
        format, m, n, k, routing = packing.format(desc), desc.m, desc.n, desc.k, Routing.of(desc, dense_operands)
        if desc.transposed and not m * n * k:  # no weight is read, so any candidate will do
            return GemmProblem(format, desc.element, m, k, 0, context, False, routing)
        return GemmProblem(format, desc.element, m, n, k, context, desc.transposed, routing)

    def probes(element: ElementKind, device: Device) -> list[Probes]:
        return [] if element is ElementKind.F64 else [Probes(settings, problems(element, device.sm_count))]

    def infer(given: Fields, activation: Like | None, weight: Like | None, *others: Like | None) -> Fields:
        if not (activation and activation.shape and weight and weight.shape):
            lacking = "weight" if activation and activation.shape else "activation"
            raise InvalidProblemError(f"{lacking}: expected an array with at least one axis")
        if given.get("variable_m"):
            raise InvalidProblemError("variable_m: expected it only of a plan, as a function takes any rows anyway")
        known = "n" if given.get("transposed") else "k"
        fields = {"element": activation.dtype, "m": prod(activation.shape[:-1]), known: activation.shape[-1], **given}
        return packing.infer(fields, dict(zip(packing.inputs, (activation, weight, *others), strict=False)))

    def gradient(backward: Backward) -> Fields:
        dy, found, saved = backward.dy, {}, dict(backward.saved)
        shape, transposed, ids = backward.shapes["activation"], backward.fields.get("transposed"), saved["expert_ids"]
        outputs, terms = dy.shape[-1], shape[-1]
        if "activation" in backward.wanted:
            own = {field: value for field, value in backward.fields.items() if field not in Gemm.model_fields}
            n, k = (terms, outputs) if transposed else (outputs, terms)
            fields, order = {**own, "n": n, "k": k, "transposed": not transposed}, saved.pop("column_order", None)
            dx = backward.call(op, {"activation": dy, **saved}, fields)
            if order is not None:
                dx = backward.scatter_add(dx, order if ids is None else order[ids.clip(0, order.shape[0] - 1)])
            found["activation"] = dx if ids is None or len(shape) == len(dy.shape) else dx.sum(-2)
        if "bias" in backward.wanted:
            found["bias"] = bias_gradient(backward)
        return found

    def operands(desc: Any) -> dict[str, Operand]:
        return routed_operands(desc, dense_operands(desc))

    def candidates(desc: Any) -> Sequence[Candidate[GemmProblem]]:
        return _CANDIDATES if desc.experts is None else _FOR_EXPERTS

    inputs = *packing.inputs, "expert_ids"
    constants = tuple(one for one in inputs if one not in ("activation", "bias"))
    function = Function(
        inputs,
        infer=partial(infer_routed, infer, inputs),
        numbers=packing.numbers,
        gradient=Gradient(gradient, lambda fields: constants),
        linear=True,
        per_row=("expert_ids",),
        added=("expert_ids",),
    )
    op = Op(name, plan, operands, make_problem, candidates, probes, function, row_counts=_row_counts)
    return op


def _row_counts(desc: Any) -> Iterator[int] | None:
    return token_buckets(desc.m) if desc.variable_m else None


def _other_extent(format: WeightFormat, weight: Like, fields: Fields, known: str, other: str) -> int:
    codes, extent = format.planes[0], fields[known]
    if extent == 0 or (codes.flat and extent < codes.weights):
        raise InvalidProblemError(
            f"{other}: expected a number, as the weight's size does not tell it where {known} is {extent}"
        )
    if known == "k" and not codes.flat and (row := _other_row(weight.shape, codes, extent)):
        raise InvalidProblemError(
            f"weight: expected rows of {extent} weights, as the activation has, got rows of {row}"
        )
    count: int = prod(weight.shape) * codes.weights // (extent * codes.items)
    return count


def _other_row(shape: tuple[int, ...], codes: Plane, k: int) -> int | None:
    """The weights in a row, if the shape shows rows that are not `k` long. Flat bytes and single blocks show none."""
    blocks, rest = shape[-1] // codes.items, shape[-1] % codes.items
    if rest or blocks < 2 or prod(shape[:-1]) == 1:
        return None
    if any(prod(shape[axis:]) * codes.weights == k * codes.items for axis in range(len(shape))):
        return None
    return blocks * codes.weights
