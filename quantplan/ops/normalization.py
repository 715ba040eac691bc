"""RMS normalization fused with the residual before it and the quantization after it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from quantplan.core import scalars
from quantplan.core.op import Fields, Function, Gradient, Like, Op, Probes
from quantplan.core.operands import Operand, OperandRules, Role
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.selection import SelectContext
from quantplan.core.sku import exact_guarantee
from quantplan.core.vocabulary import QuantizeKind
from quantplan.interop.devices import Device
from quantplan.interop.elements import FP8, TRAITS, ElementKind, arithmetic_of
from quantplan.ops.affine import QUANTIZING, AffineKernel
from quantplan.ops.dynamic import check_symmetric, given_or_computed, scale_operands
from quantplan.planning.granularity import blocks_of, scale_shape
from quantplan.planning.jobs import Job, KernelOp, words
from quantplan.planning.normalization import CANDIDATES, NormJobs, NormProblem
from quantplan.planning.quantization import (
    IN_PLACE,
    StoredQuantization,
    codes_operand,
    quantization_settings,
    range_arguments,
    row_width,
)
from quantplan.runtime.launch import Constants

_PROBLEMS: list[Fields] = [
    {"kind": "per_token", "shape": (19, 576)},
    {"kind": "per_group", "shape": (19, 576), "group_size": 128},
    *(
        {**fields, "shape": (3, width)}
        for width in (570, 2056, 4104, 8200, 16392)
        for fields in ({"kind": "per_tensor"}, {"kind": "per_block", "block_shape": (2, 128)})
    ),
]


class RmsNormQuantizeDescriptor(StoredQuantization, Descriptor["RmsNormQuantizePlan"]):
    """Symmetric codes of `h / sqrt(mean(h²) + eps) * weight` along the last axis, where `h = input + residual`."""

    eps: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 1e-6
    """Added to the mean of a row's squares."""
    dynamic: bool = True
    """Whether `scale` is computed and written, rather than read."""
    with_residual: bool | None = None
    """Whether every run has `residual` and `residual_output`, or none does. By default, any run may have either."""

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if not self.shape:
            raise ValueError("shape () has no rows to normalize")
        check_symmetric(self)
        return self


@dataclass(kw_only=True, slots=True)
class RmsNormQuantizeArgs:
    """The normalized values are never rounded to `element`."""

    input: Any
    """The floats. Their rows may lie any fixed distance apart."""
    residual: Any = None
    """Added to `input`."""
    weight: Any
    """One for each column: f32, or of the type of `input`."""
    scale: Any
    """One for each scale block: written if `dynamic`, and otherwise read."""
    scale_ub: Any = None
    """Caps the magnitude that a dynamic scale is made for: a number, or one f32."""
    residual_output: Any = None
    """Gets `h`, rounded to `element`. It may be `residual` or `input`."""
    output: Any
    """Gets the codes."""


class RmsNormQuantizePlan(Plan[RmsNormQuantizeDescriptor, RmsNormQuantizeArgs]):
    """A transformer's hidden state to the codes that its next product takes."""


def _operands(desc: RmsNormQuantizeDescriptor) -> dict[str, Operand]:
    shape, element, wide = desc.shape, desc.element, arithmetic_of(desc.element)
    narrower = {ElementKind.F32: None, ElementKind.F64: ElementKind.F32}.get(element, element)
    roles: dict[str, Role] = {} if desc.with_residual is False else {"residual": "input", "residual_output": "output"}
    return {
        "input": Operand(shape, element, "input", False, IN_PLACE._replace(padded_rows=True)),
        **{name: Operand(shape, element, role, not desc.with_residual, IN_PLACE) for name, role in roles.items()},
        "weight": Operand(shape[-1:], wide, "input", False, OperandRules("scale", narrower=narrower)),
        **scale_operands(desc, desc.dynamic),
        "output": codes_operand(shape, desc.quantized, "output"),
    }


@cache
def _kernel(affine: AffineKernel, dynamic: bool) -> tuple[KernelOp, NormJobs]:
    _, element, quantized, scale_type, division, arch, _ = affine
    details = "dynamic" if dynamic else "static", f"{scale_type}_scale", division
    op = KernelOp("rms_norm_quantize", element, quantized, arch, exact_guarantee(element), details, 10)
    rows = words("input", "residual", "weight", "residual_output")
    rows |= {"input_padding": "input_padding", "weight_is_narrow": "weight_value"}
    stored, workspace = words(numbers=("scale", "zero_point", "scale_ub")), words("workspace")
    source, bits = {"element": element.value}, TRAITS[element].bits
    rule = {"quantized": quantized.value if quantized in FP8 else "i32", "scale_element": scale_type.value}
    options = source | rule | {"quantized": quantized.value, "division": division}
    codes = Job(
        "normalization.codes", options, rows | stored | words("output") | workspace, bits, TRAITS[quantized].bits
    )
    fused = replace(codes, name="normalization.fused", options={**options, "dynamic": dynamic, "added": False})
    again = replace(fused, options={**options, "dynamic": False, "added": True})
    norms = Job("normalization.norms", source, rows | workspace, bits)
    if not dynamic:
        return op, NormJobs(fused, norms, None, again, None, codes)
    amax_bits = TRAITS[arithmetic_of(element)].bits
    from_amaxes = Job("dynamic.from_parts", {"mode": "symmetric", **rule}, workspace | stored, amax_bits)
    scales = Job("normalization.scales", source | rule, rows | stored | workspace, amax_bits)
    return op, NormJobs(fused, norms, from_amaxes, again, scales, codes)


def _span(desc: RmsNormQuantizeDescriptor) -> int | None:
    """Return the columns that share a scale, or `None` if a scale is computed over several rows."""
    width, last_axis = desc.shape[-1], desc.axis in (-1, len(desc.shape) - 1)
    if desc.group_size and last_axis:
        return min(desc.group_size, width)
    rows_of_a_matrix = desc.kind is QuantizeKind.PER_CHANNEL and len(desc.shape) == 2 and not last_axis
    given_for_all = desc.kind is QuantizeKind.PER_TENSOR and not desc.dynamic
    return width if desc.kind is QuantizeKind.PER_TOKEN or rows_of_a_matrix or given_for_all else None


def _make_problem(desc: RmsNormQuantizeDescriptor, context: SelectContext) -> NormProblem:
    op, jobs = _kernel(AffineKernel.of(QUANTIZING, desc, context), desc.dynamic)
    (*outer, width), wide, blocks = desc.shape, arithmetic_of(desc.element), blocks_of(desc)
    constants: Constants = {
        **range_arguments(desc),
        **row_width(desc.shape),
        "height": prod(outer),
        "terms": scalars.bits(width, wide),
        "eps": scalars.bits(abs(desc.eps), wide),
    }
    whole = desc.kind is QuantizeKind.PER_TENSOR
    return NormProblem(
        op, context.backend, jobs, desc.shape, blocks, prod(scale_shape(desc)), whole, _span(desc), constants
    )


def _probes(element: ElementKind, device: Device) -> Iterator[Probes]:
    yield Probes(quantization_settings(element, dynamic=[False, True]), _PROBLEMS)


def _of_rows(given: Fields, input: Like, weight: Like, residual: Like | None, scale: Like | None, *_: Any) -> Fields:
    return {"with_residual": residual is not None, **given_or_computed(given, input, scale)}


RMS_NORM_QUANTIZE = Op(
    "rms_norm_quantize",
    RmsNormQuantizePlan,
    _operands,
    _make_problem,
    lambda desc: CANDIDATES,
    _probes,
    Function(
        ("input", "weight", "residual", "scale", "scale_ub"),
        ("output", "scale", "residual_output"),
        _of_rows,
        ("scale", "scale_ub"),
        Gradient(lambda backward: dict.fromkeys(("input", "residual"), backward.dy), result="residual_output"),
    ),
)
