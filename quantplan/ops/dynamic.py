"""Scales computed from the data: alone, with the codes, and fused with a gated activation."""

from dataclasses import dataclass, replace
from functools import cache
from math import inf, prod
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from pydantic import model_validator

from quantplan import scalars
from quantplan.elements import FP8, TRAITS, ElementKind, arithmetic_of
from quantplan.models import AnyCase
from quantplan.operands import Leeway, Operand
from quantplan.ops import mapping, scaling
from quantplan.ops.affine import QUANTIZE, AffineKernel, affine_job
from quantplan.ops.granularity import Blocks, blocks_of, scale_shape
from quantplan.ops.jobs import Job, Op, words
from quantplan.ops.quantization import (
    SCALE,
    Quantization,
    RealQuantization,
    StoredQuantization,
    code_range,
    codes_operand,
    given_scales,
    optional_float,
    range_arguments,
)
from quantplan.plan import Descriptor, Plan
from quantplan.runtime.launch import Constants, divisor
from quantplan.selection import Setting
from quantplan.sku import exact_guarantee
from quantplan.vocabulary import QuantizeKind

__all__ = [
    "ComputeScaleArgs",
    "ComputeScaleDescriptor",
    "ComputeScalePlan",
    "DynamicQuantizeArgs",
    "DynamicQuantizeDescriptor",
    "DynamicQuantizePlan",
    "GatedQuantizeArgs",
    "GatedQuantizeDescriptor",
    "GatedQuantizePlan",
]

D = TypeVar("D", bound="ComputedScale")
A = TypeVar("A")

_SCALE_UB = optional_float(inf)
_VALID_ROWS = Operand((), ElementKind.I64, "input", True, Leeway(unit_axes=True, number=scalars.count, absent=2**62))


def _check_symmetric(desc: Quantization) -> None:
    if TRAITS[desc.quantized].dtype.name.startswith("uint"):
        raise ValueError(f"a symmetric scale needs a signed type, not {desc.quantized}")
    if code_range(desc)[1] < 1:
        raise ValueError(f"a symmetric scale needs q_max of at least 1, not {desc.q_max}")


class ComputedScale(RealQuantization):
    mode: Annotated[Literal["symmetric", "asymmetric"], AnyCase] = "symmetric"
    """From the largest magnitude alone, or from both ends of the range and with a zero point."""

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode == "symmetric":
            _check_symmetric(self)
        elif self.quantized in FP8:
            raise ValueError(f"{self.quantized} has no zero point, so it cannot be asymmetric")
        return self


class ComputeScaleDescriptor(ComputedScale, Descriptor["ComputeScalePlan"]):
    """The scale, and if asymmetric the zero point, that fit each block to the range of the codes."""


class DynamicQuantizeDescriptor(ComputedScale, StoredQuantization, Descriptor["DynamicQuantizePlan"]):
    """What `ComputeScale` and then `Quantize` give."""


class GatedQuantizeDescriptor(StoredQuantization, Descriptor["GatedQuantizePlan"]):
    """Symmetric codes of `activation(gate) * up`, which is never rounded to `element`."""

    activation: Annotated[Literal["silu", "gelu", "gelu_tanh", "relu"], AnyCase] = "silu"
    dynamic: bool = False
    """Whether `scale` is computed and written, rather than read."""

    @model_validator(mode="after")
    def _check_codes(self) -> Self:
        _check_symmetric(self)
        return self


@dataclass(kw_only=True, slots=True)
class ComputeScaleArgs:
    """`scale_ub` caps the magnitude that a symmetric scale is made for. `valid_rows` is for `per_tensor`."""

    input: Any
    scale_ub: Any = None
    valid_rows: Any = None
    scale: Any
    zero_point: Any = None


@dataclass(kw_only=True, slots=True)
class DynamicQuantizeArgs:
    """As for `ComputeScale`, and `output` gets the codes."""

    input: Any
    scale_ub: Any = None
    valid_rows: Any = None
    scale: Any
    zero_point: Any = None
    output: Any


@dataclass(kw_only=True, slots=True)
class GatedQuantizeArgs:
    """`gate` and `up` may have a row stride, as the two halves of one tensor do. `scale_ub` is for a dynamic scale."""

    gate: Any
    up: Any
    scale: Any
    scale_ub: Any = None
    output: Any


class _Kernel(NamedTuple):
    name: str
    affine: AffineKernel
    mode: str | None  # `None` if the scale is given
    activation: str | None
    limited: bool  # by `valid_rows`


def _source_words(activation: str | None) -> dict[str, str]:
    return words("gate", "up") | {"gate_gap": "gate_value", "up_gap": "up_value"} if activation else words("input")


@cache
def _op(kernel: _Kernel) -> Op:
    name, (_, element, quantized, scale_type, division, arch), mode, activation, limited = kernel
    guarantee = exact_guarantee(element)
    if activation:
        guarantee = guarantee.model_copy(update={"bit_exact_across_backends": False, "max_ulp": 1})
    encodes = name != "compute_scale"
    details = activation, mode, "valid_rows" if limited else None, f"{scale_type}_scale", division if encodes else None
    return Op(name, element, quantized, arch, guarantee, details, 1 + 5 * encodes + 8 * bool(activation))


@cache
def _codes_job(affine: AffineKernel, activation: str | None) -> Job:
    job = affine_job(affine)
    if not activation:
        return job
    options = {"activation": activation} | {name: value for name, value in job.options.items() if name != "op"}
    operands = _source_words(activation) | words("output", numbers=("scale", "zero_point"))
    return replace(job, name="affine.gated", options=options, operands=operands, inputs=2)


@cache
def _scaling_jobs(kernel: _Kernel) -> tuple[Job, scaling.Stages]:
    name, affine, mode, activation, limited = kernel
    codes = _codes_job(affine, activation)
    source = {"element": affine.element.value, "activation": activation, "mode": mode, "limited": limited}
    reads = _source_words(activation) | words(numbers=("valid_rows",))
    rule = {"mode": mode, "quantized": affine.quantized.value if affine.quantized in FP8 else "i32"}
    rule["scale_element"] = affine.scale_element.value
    writes, workspace = words("scale", "zero_point", numbers=("scale_ub",)), words("workspace")
    scales = Job("dynamic.whole", source | rule | {"division": None}, reads | writes, codes.read_bits, 0, codes.inputs)
    parts = replace(scales, name="dynamic.parts", options=source, operands=reads | workspace)
    peak_bits, peaks = TRAITS[arithmetic_of(affine.element)].bits, 1 if mode == "symmetric" else 2
    from_parts = Job("dynamic.from_parts", rule, workspace | writes, peak_bits, 0, peaks)
    if name == "compute_scale":
        return scales, scaling.Stages(scales, parts, from_parts, None)
    options = {**scales.options, "quantized": affine.quantized.value, "division": affine.division}
    whole = replace(codes, name=scales.name, options=options, operands=reads | writes | words("output"))
    return whole, scaling.Stages(scales, parts, from_parts, codes)


def _constants(desc: Quantization) -> Constants:
    return {**range_arguments(desc), "height": prod(desc.shape[:-1]), "width": divisor(prod(desc.shape[-1:]) or 1)}


def _scaling_problem(kernel: _Kernel, desc: Quantization, setting: Setting) -> scaling.ScalingProblem:
    job, stages = _scaling_jobs(kernel)
    blocks, constants = blocks_of(desc), _constants(desc)
    if not blocks.elements:  # there may be scales all the same, so give each a block that lies past the end
        blocks, constants = Blocks(prod(scale_shape(desc, desc.shape)), 1, 1, 1, 1), {**constants, "count": 0}
    return scaling.ScalingProblem(_op(kernel), setting, job, blocks, constants, stages)


class _ComputedScalePlan(Plan[D, A]):
    _name: ClassVar[str]
    _candidates = scaling.CANDIDATES

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], scaling.ScalingProblem]:
        desc = self.descriptor
        affine, whole = AffineKernel.of(QUANTIZE, desc, setting), desc.kind is QuantizeKind.PER_TENSOR
        operands = {"input": Operand(desc.shape, desc.element, "input")}
        if desc.mode == "symmetric":
            operands["scale_ub"] = _SCALE_UB
        if whole:
            operands["valid_rows"] = _VALID_ROWS
        operands["scale"] = Operand(scale_shape(desc, desc.shape), affine.scale_element, "output", False, SCALE)
        if desc.mode == "asymmetric":
            operands["zero_point"] = Operand(scale_shape(desc, desc.shape), ElementKind.I32, "output", False, SCALE)
        if isinstance(desc, StoredQuantization):
            operands["output"] = codes_operand(desc.shape, desc.quantized, "output")
        kernel = _Kernel(self._name, affine, desc.mode, None, whole)
        return operands, _scaling_problem(kernel, desc, setting)


class ComputeScalePlan(_ComputedScalePlan[ComputeScaleDescriptor, ComputeScaleArgs]):
    """Floats to their scales."""

    _name = "compute_scale"


class DynamicQuantizePlan(_ComputedScalePlan[DynamicQuantizeDescriptor, DynamicQuantizeArgs]):
    """Floats to their scales and their codes."""

    _name = "dynamic_quantize"


class GatedQuantizePlan(Plan[GatedQuantizeDescriptor, GatedQuantizeArgs]):
    """The two halves of a gated layer to the codes of its result."""

    @property
    def _candidates(self) -> Any:  # type: ignore[override]
        return scaling.CANDIDATES if self.descriptor.dynamic else mapping.CANDIDATES

    def _pose(self, setting: Setting) -> tuple[dict[str, Operand], scaling.ScalingProblem | mapping.MappingProblem]:
        desc = self.descriptor
        affine = AffineKernel.of(QUANTIZE, desc, setting)
        kernel = _Kernel("gated_quantize", affine, "symmetric" if desc.dynamic else None, desc.activation, False)
        halves = dict.fromkeys(("gate", "up"), Operand(desc.shape, desc.element, "input", False, Leeway(row_gaps=True)))
        output = {"output": codes_operand(desc.shape, desc.quantized, "output")}
        if desc.dynamic:
            scales = {
                "scale": Operand(scale_shape(desc, desc.shape), affine.scale_element, "output", False, SCALE),
                "scale_ub": _SCALE_UB,
            }
            return halves | scales | output, _scaling_problem(kernel, desc, setting)
        job, whole = _codes_job(affine, desc.activation), desc.kind is QuantizeKind.PER_TENSOR
        problem = mapping.MappingProblem(_op(kernel), job, blocks_of(desc), _constants(desc), whole)
        return halves | given_scales(desc, zero_point=False) | output, problem
