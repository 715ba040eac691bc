"""The op that multiplies by a weight format. All of it follows from the format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from quantplan.core.op import Fields, Function, Gradient, Like, Op, Probes
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.selection import SelectContext
from quantplan.interop.devices import Device
from quantplan.interop.elements import TRAITS, ElementKind, dtype_name
from quantplan.ops.gemm import candidates, gradient, probes
from quantplan.ops.gemm.descriptor import CODES
from quantplan.ops.gemm.experts import OF_TOKENS, infer_routed, routed_operands
from quantplan.ops.gemm.problem import GemmProblem, token_buckets
from quantplan.planning.weights import weight_operands
from quantplan.runtime.errors import InvalidProblemError
from quantplan_kernels.formats.weights.format import Plane, WeightFormat

ADDED = "expert_ids", "routing_weights", "activation_scale", "row_scale"  # the last inputs of each function
TOKEN_SCALES = OperandRules("scale", any_shape=True, axes_of="activation")
CODES_OF_DTYPE = {TRAITS[one].dtype.name: one for one in CODES}

_ACTIVATION, _OUTPUT = (
    OperandRules(any_rows=True, padded_rows=True, axes_of=side) for side in ("activation", "output")
)
_BIAS, _ROW_SCALES = OperandRules("bias"), OperandRules("scale")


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


def matrices(
    desc: Any, quantized: ElementKind | None, others: dict[str, Operand], transposed: bool = False
) -> dict[str, Operand]:
    """Return one expert's operands: the activation, the `others`, the bias and the output."""
    gemm_n, gemm_k = (desc.k, desc.n) if transposed else (desc.n, desc.k)
    return {
        "activation": Operand((desc.m, gemm_k), quantized or desc.element, "input", False, _ACTIVATION),
        **others,
        "bias": Operand((gemm_n,), desc.element, "input", True, _BIAS),
        "output": Operand((desc.m, gemm_n // 2 if desc.gated else gemm_n), desc.element, "output", False, _OUTPUT),
    }


def define_any_gemm(
    name: str,
    plan: type[Any],
    dense_operands: Callable[[Any], dict[str, Operand]],
    make_problem: Callable[[Any, SelectContext], GemmProblem],
    tables: Callable[[Any], tuple[candidates.Table, candidates.Table]],
    probes: Callable[[ElementKind, Device], list[Probes]],
    function: Function,
) -> Op:
    """`function` infers the fields of one expert's GEMM, from those given and its inputs' `Like`s by name."""
    inputs = function.inputs
    function = function._replace(
        infer=partial(infer_routed, function.infer, inputs),
        gradient=Gradient(lambda backward: gradient.gradients(op, backward), partial(gradient.saved_for, inputs)),
        linear=True,
        per_row=tuple(one for one in inputs[1:] if one in OF_TOKENS),
    )

    def operands(desc: Any) -> dict[str, Operand]:
        return routed_operands(desc, dense_operands(desc))

    def table(desc: Any) -> candidates.Table:
        return tables(desc)[desc.experts is not None]

    op = Op(name, plan, operands, make_problem, table, probes, function, row_counts=_row_counts)
    return op


def define_gemm(name: str, plan: type[Any], packing: Packing, settings: Sequence[Fields]) -> Op:
    """Each of the `settings`, which are the format's own fields, has kernels of its own."""

    def dense_operands(desc: Any) -> dict[str, Operand]:
        others = packing.operands(desc)
        if desc.activation_quantized:
            others["activation_scale"] = Operand((desc.m,), ElementKind.F32, "input", False, TOKEN_SCALES)
            others["row_scale"] = Operand((desc.n,), ElementKind.F32, "input", False, _ROW_SCALES)
        return matrices(desc, desc.activation_quantized, others, desc.transposed)

    def make_problem(desc: Any, context: SelectContext) -> GemmProblem:
        scaled = dict.fromkeys(("per_token", "per_channel"), bool(desc.activation_quantized))
        problem = GemmProblem.of(
            desc, context, dense_operands, format=packing.format(desc), quantized=desc.activation_quantized, **scaled
        )
        if desc.transposed and not problem.operations:  # no weight is read, so any candidate will do
            return problem._replace(n=desc.k, k=0, per_channel=False)
        return problem._replace(transposed=True) if desc.transposed else problem

    def infer(given: Fields, likes: Mapping[str, Like | None]) -> Fields:
        activation, weight = likes["activation"], likes["weight"]
        if not (activation and activation.shape and weight and weight.shape):
            lacking = "weight" if activation and activation.shape else "activation"
            raise InvalidProblemError(f"{lacking}: expected an array with at least one axis")
        codes = likes["activation_scale"] and CODES_OF_DTYPE.get(dtype_name(activation.dtype))
        types = {"element": "bf16", "activation_quantized": codes} if codes else {"element": activation.dtype}
        known = "n" if given.get("transposed") else "k"
        return packing.infer({**types, "m": prod(activation.shape[:-1]), known: activation.shape[-1], **given}, likes)

    def tables(desc: Any) -> tuple[candidates.Table, candidates.Table]:
        return candidates.REQUANTIZED if desc.activation_quantized else candidates.FLOATS

    function = Function((*packing.inputs, *ADDED), infer=infer, numbers=packing.numbers, added=ADDED)
    return define_any_gemm(
        name, plan, dense_operands, make_problem, tables, partial(probes.for_packed, settings), function
    )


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
