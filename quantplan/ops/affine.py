"""Quantize, dequantize and fake quantize with scales that the caller brings, and their gradients."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args

from quantplan.core.moved import GrownArgs
from quantplan.core.op import NO_SECOND_DERIVATIVE, Backward, Fields, Function, Gradient, Like, Op, Probes
from quantplan.core.operands import Operand, Role
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import Since
from quantplan.core.selection import SelectContext
from quantplan.core.sku import exact_guarantee
from quantplan.core.vocabulary import ArchSku, QuantizeKind
from quantplan.interop.devices import Device
from quantplan.interop.elements import FP8, TRAITS, ElementKind
from quantplan.ops.learnable import LEARNABLE_BACKWARD
from quantplan.planning.elementwise import CANDIDATES, ElementwiseProblem
from quantplan.planning.granularity import blocks_of, of_scaled_floats
from quantplan.planning.jobs import Job, KernelOp, words
from quantplan.planning.quantization import (
    IN_PLACE,
    STRIDED,
    STRIDED_INPUT,
    Quantization,
    RealQuantization,
    Rounded,
    Rounding,
    StoredQuantization,
    codes_operand,
    given_scales,
    is_stochastic,
    quantization_settings,
    range_arguments,
    row_width,
    scale_element,
    seed_operand,
    unpacked,
    with_seed,
)

GIVEN_SCALES: list[Fields] = [
    {"kind": "per_token", "shape": (37, 96)},
    {"kind": "per_channel", "shape": (68, 96), "axis": 1},
    {"kind": "per_tensor", "shape": (37, 98)},
]


class QuantizeDescriptor(Rounded, StoredQuantization, Descriptor["QuantizePlan"]):
    """`output = clamp(rne(input / scale) + zero_point)`, or for FP8 the nearest value to the quotient."""


class DequantizeDescriptor(StoredQuantization, Descriptor["DequantizePlan"]):
    """`output = (input - zero_point) * scale`. `element` and `shape` are those of the output."""


class FakeQuantizeDescriptor(Quantization, Descriptor["FakeQuantizePlan"]):
    """Quantize and then dequantize, in one pass. NaN stays NaN."""

    learnable: Annotated[bool, Since("0.2")] = False
    """If true, zero points are floats like `scale`, which are rounded and clamped; and both get gradients."""


class QuantizeBackwardDescriptor(RealQuantization, Descriptor["QuantizeBackwardPlan"]):
    """`d_input = d_output / scale` where `input` was not clamped, and 0 elsewhere."""


class DequantizeBackwardDescriptor(RealQuantization, Descriptor["DequantizeBackwardPlan"]):
    """`d_input = d_output * scale`."""


class FakeQuantizeBackwardDescriptor(Quantization, Descriptor["FakeQuantizeBackwardPlan"]):
    """`d_input = d_output` where `input` was not clamped, and 0 elsewhere."""


@dataclass(kw_only=True, slots=True)
class _Scaled:
    input: Any
    """What the forward op reads: floats, or for `Dequantize` the codes."""
    scale: Any
    """One for each scale block. For `per_tensor` it may be a number."""
    zero_point: Any = None
    """i32 in the shape of `scale`, or 0 if there is none. FP8 has none."""


@dataclass(kw_only=True, slots=True)
class _ForwardArgs(_Scaled):
    output: Any
    """Gets floats, or for `Quantize` the codes."""


@dataclass(kw_only=True, slots=True)
class _BackwardArgs(_Scaled):
    d_output: Any
    """The gradient of the forward op's output."""
    d_input: Any
    """Gets the gradient of its input."""


@dataclass(kw_only=True, slots=True)
class QuantizeArgs(_ForwardArgs, GrownArgs):
    """`output` gets the codes."""

    seed: Any = None
    """For stochastic rounding: an integer, or one i64 on the device, which a captured graph reads at each replay."""


@dataclass(kw_only=True, slots=True)
class DequantizeArgs(_ForwardArgs):
    """`input` holds the codes."""


@dataclass(kw_only=True, slots=True)
class FakeQuantizeArgs(_ForwardArgs):
    """`output` may be `input`."""


@dataclass(kw_only=True, slots=True)
class QuantizeBackwardArgs(_BackwardArgs):
    """`input` is the forward op's. `d_input` may be it or `d_output`."""


@dataclass(kw_only=True, slots=True)
class FakeQuantizeBackwardArgs(_BackwardArgs):
    """`input` is the forward op's. `d_input` may be it or `d_output`."""


@dataclass(kw_only=True, slots=True)
class DequantizeBackwardArgs:
    """`d_input` may be `d_output`."""

    scale: Any
    """The forward op's."""
    d_output: Any
    """The gradient of its output."""
    d_input: Any
    """Gets the gradient of its codes, as floats."""


class Formula(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    output: str
    codes: Role | None  # the operand that holds codes
    divides: bool
    operations: int  # for each element


QUANTIZING = Formula("quantize", ("input",), "output", "output", True, 5)


class AffineKernel(NamedTuple):
    """All that the kernel is specialised on, but for its lookup."""

    op: Formula
    element: ElementKind
    quantized: ElementKind
    scale_element: ElementKind
    division: str
    arch: ArchSku
    manner: str | None  # `stochastic` or `learnable`

    @classmethod
    def of(cls, op: Formula, desc: Quantization, context: SelectContext) -> "AffineKernel":
        arch = context.arch(ArchSku.SM89 if desc.quantized in FP8 else ArchSku.SM80)
        manner = "stochastic" if is_stochastic(desc) else "learnable" if _is_learnable(desc) else None
        return cls(op, desc.element, desc.quantized, scale_element(desc), desc.division, arch, manner)


def _is_learnable(desc: Quantization) -> bool:
    return isinstance(desc, FakeQuantizeDescriptor) and desc.learnable and desc.quantized not in FP8


@cache
def affine_job(kernel: AffineKernel) -> Job:
    op, element, quantized, scale_type, division, _, manner = kernel
    options = {
        "op": op.name,
        "element": element.value,
        "quantized": quantized.value if op.codes or quantized in FP8 else "i32",  # the range alone tells integers apart
        "scale_element": scale_type.value,
        "division": division if op.divides else "exact",
        **({"manner": manner} if manner else {}),
    }
    read, written = (TRAITS[quantized if op.codes == name else element].bits for name in ("input", "output"))
    operands = words(*op.inputs, op.output, numbers=("scale", "zero_point", *["seed"] * (manner == "stochastic")))
    operands |= STRIDED_INPUT if op is QUANTIZING else {}
    return Job("affine.mapping", options, operands, read, written, len(op.inputs))


@cache
def _kernel_op(kernel: AffineKernel) -> KernelOp:
    op, element, quantized, scale_type, division, arch, manner = kernel
    details = f"{scale_type}_scale", division if op.divides else None, manner
    return KernelOp(op.name, element, quantized, arch, exact_guarantee(element), details, op.operations)


class QuantizePlan(Plan[QuantizeDescriptor, QuantizeArgs]):
    """Floats to codes."""


class DequantizePlan(Plan[DequantizeDescriptor, DequantizeArgs]):
    """Codes to floats."""


class FakeQuantizePlan(Plan[FakeQuantizeDescriptor, FakeQuantizeArgs]):
    """Floats to the floats that their codes stand for."""


class QuantizeBackwardPlan(Plan[QuantizeBackwardDescriptor, QuantizeBackwardArgs]):
    """The straight-through gradient of `QuantizePlan`."""


class DequantizeBackwardPlan(Plan[DequantizeBackwardDescriptor, DequantizeBackwardArgs]):
    """The gradient of `DequantizePlan`."""


class FakeQuantizeBackwardPlan(Plan[FakeQuantizeBackwardDescriptor, FakeQuantizeBackwardArgs]):
    """The straight-through gradient of `FakeQuantizePlan`."""


def _define(plan: type[Any], formula: Formula, function: Function | None = None, **manners: Any) -> Op:
    def operands(desc: Quantization) -> dict[str, Operand]:
        rules = STRIDED if formula is QUANTIZING else IN_PLACE
        found = dict.fromkeys(formula.inputs, Operand(desc.shape, desc.element, "input", False, rules))
        found |= given_scales(desc, zero_point="input" in formula.inputs, learnable=_is_learnable(desc))
        if formula.codes != formula.output:
            found[formula.output] = Operand(desc.shape, desc.element, "output", False, IN_PLACE)
        if formula.codes:
            found[formula.codes] = codes_operand(desc.shape, desc.quantized, formula.codes)
        return found | seed_operand(desc)

    def make_problem(desc: Quantization, context: SelectContext) -> ElementwiseProblem:
        kernel, whole = AffineKernel.of(formula, desc, context), desc.kind is QuantizeKind.PER_TENSOR
        constants = {**range_arguments(desc), **(row_width(desc.shape) if formula is QUANTIZING else {})}
        return ElementwiseProblem(_kernel_op(kernel), affine_job(kernel), blocks_of(desc), constants, whole)

    def probes(element: ElementKind, device: Device) -> list[Probes]:
        return [Probes(quantization_settings(element, **manners), GIVEN_SCALES)]

    return Op(formula.name, plan, operands, make_problem, lambda desc: CANDIDATES, probes, function)


def _of_codes(given: Fields, codes: Like, *others: Like | None) -> Fields:
    quantized = given.get("quantized", codes.dtype)
    return {"quantized": quantized, **of_scaled_floats(given, unpacked(codes, TRAITS[ElementKind(quantized)].bits))}


def _straight_through(backward: Backward) -> Fields:
    operands, fields = {**backward.saved, "d_output": backward.dy}, dict(backward.fields)
    if not fields.pop("learnable", False):
        return {"input": backward.call(FAKE_QUANTIZE_BACKWARD, operands, fields)}
    found = zip(_FORWARD.inputs, backward.call(LEARNABLE_BACKWARD, operands, fields), strict=False)
    return {name: one.reshape(operands[name].shape) for name, one in found if name in backward.wanted}


_FORWARD = Function(("input", "scale", "zero_point"), infer=of_scaled_floats, numbers=("scale", "zero_point"))
_BACKWARD = _FORWARD._replace(
    inputs=(*_FORWARD.inputs, "d_output"), results=("d_input",), gradient=NO_SECOND_DERIVATIVE
)

QUANTIZE = _define(QuantizePlan, QUANTIZING, with_seed(_FORWARD), rounding=get_args(Rounding))
DEQUANTIZE = _define(
    DequantizePlan, Formula("dequantize", ("input",), "output", "input", False, 2), _FORWARD._replace(infer=_of_codes)
)
FAKE_QUANTIZE = _define(
    FakeQuantizePlan,
    Formula("fake_quantize", ("input",), "output", None, True, 7),
    _FORWARD._replace(gradient=Gradient(_straight_through, lambda *_: _FORWARD.inputs, diagonal=True)),
    learnable=[False, True],
)
_define(QuantizeBackwardPlan, Formula("quantize_backward", ("input", "d_output"), "d_input", None, True, 6))
_define(DequantizeBackwardPlan, Formula("dequantize_backward", ("d_output",), "d_input", None, False, 1))
FAKE_QUANTIZE_BACKWARD = _define(
    FakeQuantizeBackwardPlan,
    Formula("fake_quantize_backward", ("input", "d_output"), "d_input", None, True, 5),
    _BACKWARD,
)
