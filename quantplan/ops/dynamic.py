"""Scales computed from the data: alone, with the codes, and fused with a gated activation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import inf, prod
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias, get_args

from pydantic import model_validator

from quantplan.core import scalars
from quantplan.core.moved import GrownArgs
from quantplan.core.op import Fields, Function, Like, Op, Probes
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import AnyCase
from quantplan.core.selection import SelectContext
from quantplan.core.sku import exact_guarantee
from quantplan.core.vocabulary import QuantizeKind
from quantplan.interop.devices import Device
from quantplan.interop.elements import FP8, TRAITS, ElementKind, arithmetic_of
from quantplan.ops.affine import GIVEN_SCALES, QUANTIZING, AffineKernel, affine_job
from quantplan.planning import elementwise, scaling
from quantplan.planning.granularity import blocks_of, of_scaled_floats, past_the_end, scale_shape
from quantplan.planning.jobs import Job, KernelOp, words
from quantplan.planning.quantization import (
    SCALE,
    STRIDED,
    STRIDED_INPUT,
    ZERO_POINT,
    Quantization,
    RealQuantization,
    Rounded,
    Rounding,
    StoredQuantization,
    code_range,
    codes_operand,
    given_scales,
    optional_float,
    quantization_settings,
    range_arguments,
    row_width,
    scale_element,
    seed_operand,
    with_seed,
)
from quantplan.runtime.errors import InvalidProblemError
from quantplan.runtime.launch import Constants

Mode: TypeAlias = Literal["symmetric", "asymmetric"]
Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu"]

_COMPUTED_SCALES: list[Fields] = [
    *({"kind": "per_token", "shape": (19, width)} for width in (32, 576, 570)),
    *({"kind": "per_tensor", "shape": shape} for shape in ((3, 1024), (4, 4), (1, 32))),
    *({"kind": "per_channel", "shape": (rows, width), "axis": 1} for rows in (7, 150) for width in (96, 98, 6, 2)),
    *({"kind": "per_channel", "shape": (20, 6, width), "axis": 1} for width in (64, 18, 2)),
    *({"kind": "per_channel", "shape": (rows, 6, 2), "axis": 1} for rows in (7, 40)),
    *({"kind": "per_block", "shape": (batch, 128, 450), "block_shape": (128, 9)} for batch in (1, 5)),
    *({"kind": "per_group", "shape": (19, 66), "group_size": size} for size in (33, 3)),
    {"kind": "per_channel", "shape": (1, 600), "axis": 0},
]
_SCALE_UB = optional_float(inf)
_VALID_ROWS = Operand(
    (), ElementKind.I64, "input", True, OperandRules("count", unit_axes=True, number=scalars.count, absent=2**62)
)


def check_symmetric(desc: Quantization) -> None:
    if TRAITS[desc.quantized].dtype.name.startswith("uint"):
        raise ValueError(f"a symmetric scale needs a signed type, not {desc.quantized}")
    if code_range(desc)[1] < 1:
        raise ValueError(f"a symmetric scale needs q_max of at least 1, not {desc.q_max}")


class ComputedScale(RealQuantization):
    mode: Annotated[Mode, AnyCase] = "symmetric"
    """From the largest magnitude alone, or from both ends of the range and with a zero point."""

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode == "symmetric":
            check_symmetric(self)
        elif self.quantized in FP8:
            raise ValueError(f"{self.quantized} has no zero point, so it cannot be asymmetric")
        return self


class ComputeScaleDescriptor(ComputedScale, Descriptor["ComputeScalePlan"]):
    """The scale, and if asymmetric the zero point, that fit each block to the range of the codes."""


class DynamicQuantizeDescriptor(Rounded, ComputedScale, StoredQuantization, Descriptor["DynamicQuantizePlan"]):
    """What `ComputeScale` and then `Quantize` give."""


class GatedQuantizeDescriptor(StoredQuantization, Descriptor["GatedQuantizePlan"]):
    """Symmetric codes of `activation(gate) * up`, which is never rounded to `element`."""

    activation: Annotated[Activation, AnyCase] = "silu"
    """The function of `gate`."""
    dynamic: bool = False
    """Whether `scale` is computed and written, rather than read."""

    @model_validator(mode="after")
    def _check_codes(self) -> Self:
        check_symmetric(self)
        return self


@dataclass(kw_only=True, slots=True)
class _ScaleArgs:
    input: Any
    """The floats."""
    scale_ub: Any = None
    """Caps the magnitude that a symmetric scale is made for: a number, or one f32."""
    valid_rows: Any = None
    """For `per_tensor`: only so many rows of the last axis count towards the scale. A number, or one i64."""
    scale: Any
    """Gets a scale for each scale block."""
    zero_point: Any = None
    """If asymmetric, gets i32 zero points in the shape of `scale`."""


@dataclass(kw_only=True, slots=True)
class ComputeScaleArgs(_ScaleArgs):
    """Only the scales are written."""


@dataclass(kw_only=True, slots=True)
class DynamicQuantizeArgs(_ScaleArgs, GrownArgs):
    """As for `ComputeScale`, and the codes too."""

    output: Any
    """Gets the codes."""
    seed: Any = None
    """For stochastic rounding: an integer, or one i64 on the device, which a captured graph reads at each replay."""


@dataclass(kw_only=True, slots=True)
class GatedQuantizeArgs:
    """`gate` and `up` may have a row stride, as the two halves of one tensor do. That of `gate` may be 0."""

    gate: Any
    """The floats that go through the activation."""
    up: Any
    """The floats that multiply them."""
    scale: Any
    """One for each scale block: written if `dynamic`, and otherwise read."""
    scale_ub: Any = None
    """Caps the magnitude that a dynamic scale is made for: a number, or one f32."""
    output: Any
    """Gets the codes."""


class _Kernel(NamedTuple):
    name: str
    affine: AffineKernel
    mode: str | None  # `None` if the scale is given
    activation: str | None
    limited: bool  # by `valid_rows`


def _source_words(activation: str | None) -> dict[str, str]:
    return (
        words("gate", "up") | {"gate_padding": "gate_padding", "up_padding": "up_padding"}
        if activation
        else STRIDED_INPUT
    )


@cache
def _kernel_op(kernel: _Kernel) -> KernelOp:
    name, (_, element, quantized, scale_type, division, arch, manner), mode, activation, limited = kernel
    guarantee = exact_guarantee(element)
    if activation:
        guarantee = guarantee.model_copy(update={"bit_exact_across_backends": False, "max_ulp": 1})
    encodes = name != "compute_scale"
    details = activation, mode, "valid_rows" if limited else None, f"{scale_type}_scale", division if encodes else None
    return KernelOp(
        name, element, quantized, arch, guarantee, (*details, manner), 1 + 5 * encodes + 8 * bool(activation)
    )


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
    amax_bits, amaxes = TRAITS[arithmetic_of(affine.element)].bits, 1 if mode == "symmetric" else 2
    from_parts = Job("dynamic.from_parts", rule, workspace | writes, amax_bits, 0, amaxes)
    if name == "compute_scale":
        return scales, scaling.Stages(scales, parts, from_parts, None)
    options = {**scales.options, "quantized": affine.quantized.value, "division": affine.division}
    if affine.manner:
        options, writes = options | {"manner": affine.manner}, writes | words(numbers=("seed",))
    whole = replace(codes, name=scales.name, options=options, operands=reads | writes | words("output"))
    return whole, scaling.Stages(scales, parts, from_parts, codes)


def _constants(desc: Quantization) -> Constants:
    return {**range_arguments(desc), "height": prod(desc.shape[:-1]), **row_width(desc.shape)}


def _scaling_problem(kernel: _Kernel, desc: Quantization, context: SelectContext) -> scaling.ScalingProblem:
    job, stages = _scaling_jobs(kernel)
    blocks, limit = (blocks_of(desc), {}) if prod(desc.shape) else past_the_end(prod(scale_shape(desc)))
    return scaling.ScalingProblem(_kernel_op(kernel), context, job, blocks, {**_constants(desc), **limit}, stages)


class ComputeScalePlan(Plan[ComputeScaleDescriptor, ComputeScaleArgs]):
    """Floats to their scales."""


class DynamicQuantizePlan(Plan[DynamicQuantizeDescriptor, DynamicQuantizeArgs]):
    """Floats to their scales and their codes."""


class GatedQuantizePlan(Plan[GatedQuantizeDescriptor, GatedQuantizeArgs]):
    """The two halves of a gated layer to the codes of its result."""


def _written_scale(desc: Quantization) -> Operand:
    return Operand(scale_shape(desc), scale_element(desc), "output", False, SCALE)


def _operands(desc: ComputedScale) -> dict[str, Operand]:
    operands = {"input": Operand(desc.shape, desc.element, "input", False, STRIDED)}
    if desc.mode == "symmetric":
        operands["scale_ub"] = _SCALE_UB
    if desc.kind is QuantizeKind.PER_TENSOR:
        operands["valid_rows"] = _VALID_ROWS
    operands["scale"] = _written_scale(desc)
    if desc.mode == "asymmetric":
        operands["zero_point"] = Operand(operands["scale"].shape, ElementKind.I32, "output", False, ZERO_POINT)
    if isinstance(desc, StoredQuantization):
        operands["output"] = codes_operand(desc.shape, desc.quantized, "output")
    return operands | seed_operand(desc)


def _define(name: str, plan: type[Any], *results: str) -> Op:
    def make_problem(desc: ComputedScale, context: SelectContext) -> scaling.ScalingProblem:
        affine, whole = AffineKernel.of(QUANTIZING, desc, context), desc.kind is QuantizeKind.PER_TENSOR
        return _scaling_problem(_Kernel(name, affine, desc.mode, None, whole), desc, context)

    def probes(element: ElementKind, device: Device) -> list[Probes]:
        return [Probes(quantization_settings(element, mode=get_args(Mode), **manners), _COMPUTED_SCALES)]

    limits, manners = ("scale_ub", "valid_rows"), {"rounding": get_args(Rounding)} if "output" in results else {}
    function = Function(("input", *limits), results, of_scaled_floats, limits)
    function = with_seed(function) if manners else function
    return Op(name, plan, _operands, make_problem, lambda desc: scaling.CANDIDATES, probes, function)


def scale_operands(desc: Quantization, dynamic: bool) -> dict[str, Operand]:
    """Of an op whose symmetric scales are either written or read."""
    return {"scale": _written_scale(desc), "scale_ub": _SCALE_UB} if dynamic else given_scales(desc, zero_point=False)


def given_or_computed(given: Fields, first: Like, scale: Like | None) -> Fields:
    """The fields of such an op's function."""
    if given.get("dynamic") and scale:
        raise InvalidProblemError("scale: expected None, as a dynamic scale is computed")
    return {"dynamic": scale is None, **of_scaled_floats(given, first)}


def _gated_operands(desc: GatedQuantizeDescriptor) -> dict[str, Operand]:
    half = Operand(desc.shape, desc.element, "input", False, STRIDED)
    scales = scale_operands(desc, desc.dynamic)
    gate = replace(half, _rules=STRIDED._replace(repeated_rows=True))
    return {"gate": gate, "up": half, **scales, "output": codes_operand(desc.shape, desc.quantized, "output")}


def _gated_problem(
    desc: GatedQuantizeDescriptor, context: SelectContext
) -> scaling.ScalingProblem | elementwise.ElementwiseProblem:
    affine = AffineKernel.of(QUANTIZING, desc, context)
    kernel = _Kernel("gated_quantize", affine, "symmetric" if desc.dynamic else None, desc.activation, False)
    if desc.dynamic:
        return _scaling_problem(kernel, desc, context)
    job, whole = _codes_job(affine, desc.activation), desc.kind is QuantizeKind.PER_TENSOR
    return elementwise.ElementwiseProblem(_kernel_op(kernel), job, blocks_of(desc), _constants(desc), whole)


def _gated_probes(element: ElementKind, device: Device) -> Iterator[Probes]:
    for dynamic, problems in ((False, GIVEN_SCALES), (True, _COMPUTED_SCALES)):
        yield Probes(quantization_settings(element, activation=get_args(Activation), dynamic=[dynamic]), problems)


def _of_halves(given: Fields, gate: Like, up: Like, scale: Like | None, scale_ub: Like | None) -> Fields:
    return given_or_computed(given, gate, scale)


COMPUTE_SCALE = _define("compute_scale", ComputeScalePlan, "scale", "zero_point")
DYNAMIC_QUANTIZE = _define("dynamic_quantize", DynamicQuantizePlan, "output", "scale", "zero_point")
GATED_QUANTIZE = Op(
    "gated_quantize",
    GatedQuantizePlan,
    _gated_operands,
    _gated_problem,
    lambda desc: scaling.CANDIDATES if desc.dynamic else elementwise.CANDIDATES,
    _gated_probes,
    Function(("gate", "up", "scale", "scale_ub"), ("output", "scale"), _of_halves, ("scale", "scale_ub")),
)
