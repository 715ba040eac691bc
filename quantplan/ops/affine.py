"""Quantize, dequantize and fake quantize with scales that the caller brings, and their gradients."""

from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar

from quantplan.elements import FP8, TRAITS, ElementKind
from quantplan.operands import Operand, Role
from quantplan.ops import mapping
from quantplan.ops.granularity import blocks_of
from quantplan.ops.jobs import Job, Op, words
from quantplan.ops.quantization import (
    IN_PLACE,
    Quantization,
    RealQuantization,
    StoredQuantization,
    codes_operand,
    given_scales,
    range_arguments,
    scale_element,
)
from quantplan.plan import Descriptor, Plan
from quantplan.selection import Setting
from quantplan.sku import exact_guarantee
from quantplan.vocabulary import ArchSku, QuantizeKind

__all__ = [
    "DequantizeArgs",
    "DequantizeBackwardArgs",
    "DequantizeBackwardDescriptor",
    "DequantizeBackwardPlan",
    "DequantizeDescriptor",
    "DequantizePlan",
    "FakeQuantizeArgs",
    "FakeQuantizeBackwardArgs",
    "FakeQuantizeBackwardDescriptor",
    "FakeQuantizeBackwardPlan",
    "FakeQuantizeDescriptor",
    "FakeQuantizePlan",
    "QuantizeArgs",
    "QuantizeBackwardArgs",
    "QuantizeBackwardDescriptor",
    "QuantizeBackwardPlan",
    "QuantizeDescriptor",
    "QuantizePlan",
]

D = TypeVar("D", bound=Quantization)
A = TypeVar("A")


class QuantizeDescriptor(StoredQuantization, Descriptor["QuantizePlan"]):
    """`output = clamp(rne(input / scale) + zero_point)`, or for FP8 the nearest value to the quotient."""


class DequantizeDescriptor(StoredQuantization, Descriptor["DequantizePlan"]):
    """`output = (input - zero_point) * scale`. `element` and `shape` are those of the output."""


class FakeQuantizeDescriptor(Quantization, Descriptor["FakeQuantizePlan"]):
    """Quantize and then dequantize, in one pass. NaN stays NaN."""


class QuantizeBackwardDescriptor(RealQuantization, Descriptor["QuantizeBackwardPlan"]):
    """`d_input = d_output / scale` where `input` was not clamped, and 0 elsewhere."""


class DequantizeBackwardDescriptor(RealQuantization, Descriptor["DequantizeBackwardPlan"]):
    """`d_input = d_output * scale`."""


class FakeQuantizeBackwardDescriptor(Quantization, Descriptor["FakeQuantizeBackwardPlan"]):
    """`d_input = d_output` where `input` was not clamped, and 0 elsewhere."""


@dataclass(kw_only=True, slots=True)
class _ForwardArgs:
    input: Any
    scale: Any
    zero_point: Any = None
    output: Any


@dataclass(kw_only=True, slots=True)
class _BackwardArgs:
    input: Any
    scale: Any
    zero_point: Any = None
    d_output: Any
    d_input: Any


@dataclass(kw_only=True, slots=True)
class QuantizeArgs(_ForwardArgs):
    """`output` gets the codes."""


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
    d_output: Any
    d_input: Any


class AffineOp(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    output: str
    codes: Role | None  # the operand that holds codes
    divides: bool
    operations: int  # for each element


QUANTIZE = AffineOp("quantize", ("input",), "output", "output", True, 5)


class AffineKernel(NamedTuple):
    """All that the kernel is specialised on, but for its lookup."""

    op: AffineOp
    element: ElementKind
    quantized: ElementKind
    scale_element: ElementKind
    division: str
    arch: ArchSku

    @classmethod
    def of(cls, op: AffineOp, desc: Quantization, setting: Setting) -> "AffineKernel":
        arch = setting.arch(ArchSku.SM89 if desc.quantized in FP8 else ArchSku.SM80)
        return cls(op, desc.element, desc.quantized, scale_element(desc), desc.division, arch)


@cache
def affine_job(kernel: AffineKernel) -> Job:
    op, element, quantized, scale_type, division, _ = kernel
    options = {
        "op": op.name,
        "element": element.value,
        "quantized": quantized.value if op.codes or quantized in FP8 else "i32",  # the range alone tells integers apart
        "scale_element": scale_type.value,
        "division": division if op.divides else "exact",
    }
    read, written = (TRAITS[quantized if op.codes == name else element].bits for name in ("input", "output"))
    operands = words(*op.inputs, op.output, numbers=("scale", "zero_point"))
    return Job("affine.mapping", options, operands, read, written, len(op.inputs))


@cache
def _op(kernel: AffineKernel) -> Op:
    op, element, quantized, scale_type, division, arch = kernel
    details = f"{scale_type}_scale", division if op.divides else None
    return Op(op.name, element, quantized, arch, exact_guarantee(element), details, op.operations)


class _AffinePlan(Plan[D, A]):
    _op: ClassVar[AffineOp]
    _candidates = mapping.CANDIDATES

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], mapping.MappingProblem]:
        desc, op = self.descriptor, self._op
        scales = given_scales(desc, zero_point="input" in op.inputs)
        operands = dict.fromkeys(op.inputs, Operand(desc.shape, desc.element, "input", False, IN_PLACE)) | scales
        if op.codes != op.output:
            operands[op.output] = Operand(desc.shape, desc.element, "output", False, IN_PLACE)
        if op.codes:
            operands[op.codes] = codes_operand(desc.shape, desc.quantized, op.codes)
        kernel, whole = AffineKernel.of(op, desc, setting), desc.kind is QuantizeKind.PER_TENSOR
        return operands, mapping.MappingProblem(
            _op(kernel), affine_job(kernel), blocks_of(desc), range_arguments(desc), whole
        )


class QuantizePlan(_AffinePlan[QuantizeDescriptor, QuantizeArgs]):
    """Floats to codes."""

    _op = QUANTIZE


class DequantizePlan(_AffinePlan[DequantizeDescriptor, DequantizeArgs]):
    """Codes to floats."""

    _op = AffineOp("dequantize", ("input",), "output", "input", False, 2)


class FakeQuantizePlan(_AffinePlan[FakeQuantizeDescriptor, FakeQuantizeArgs]):
    """Floats to the floats that their codes stand for."""

    _op = AffineOp("fake_quantize", ("input",), "output", None, True, 7)


class QuantizeBackwardPlan(_AffinePlan[QuantizeBackwardDescriptor, QuantizeBackwardArgs]):
    """The straight-through gradient of `QuantizePlan`."""

    _op = AffineOp("quantize_backward", ("input", "d_output"), "d_input", None, True, 6)


class DequantizeBackwardPlan(_AffinePlan[DequantizeBackwardDescriptor, DequantizeBackwardArgs]):
    """The gradient of `DequantizePlan`."""

    _op = AffineOp("dequantize_backward", ("d_output",), "d_input", None, False, 1)


class FakeQuantizeBackwardPlan(_AffinePlan[FakeQuantizeBackwardDescriptor, FakeQuantizeBackwardArgs]):
    """The straight-through gradient of `FakeQuantizePlan`."""

    _op = AffineOp("fake_quantize_backward", ("input", "d_output"), "d_input", None, True, 5)
