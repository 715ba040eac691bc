"""The gradients of a fake quantize whose scale and zero point are learnt."""

from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Any

from quantplan.core.op import NO_SECOND_DERIVATIVE, Fields, Function, Op, Probes
from quantplan.core.operands import Operand
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.selection import SelectContext
from quantplan.core.sku import exact_guarantee
from quantplan.core.vocabulary import ArchSku
from quantplan.interop.devices import Device
from quantplan.interop.elements import FP8, TRAITS, ElementKind, arithmetic_of
from quantplan.planning import scaling
from quantplan.planning.granularity import blocks_of, of_scaled_floats, past_the_end, scale_shape
from quantplan.planning.jobs import Job, KernelOp, words
from quantplan.planning.quantization import (
    SCALE,
    Quantization,
    given_scales,
    quantization_settings,
    range_arguments,
    scale_element,
)

_NAME, _NUMBERS = "learnable_fake_quantize_backward", ("scale", "zero_point")
_SUMS = 1e-4  # chains of up to 1,600 additions in f32
_ROUNDING = {ElementKind.F16: 2**-11, ElementKind.BF16: 2**-8}
_CANDIDATES = [one for one in scaling.CANDIDATES if one.variant in ("columns", "sweep", "two_pass")]
_PROBLEMS: list[Fields] = [
    {"kind": "per_token", "shape": (19, 570)},
    {"kind": "per_tensor", "shape": (3, 1024)},
    *({"kind": "per_channel", "shape": (150, width), "axis": 1} for width in (96, 2)),
    {"kind": "per_channel", "shape": (20, 6, 18), "axis": 1},
]


class LearnableFakeQuantizeBackwardDescriptor(Quantization, Descriptor["LearnableFakeQuantizeBackwardPlan"]):
    """`d_input` as in `FakeQuantizeBackward`, and the gradients that LSQ gives each scale and zero point."""


@dataclass(kw_only=True, slots=True)
class LearnableFakeQuantizeBackwardArgs:
    """The first three are the forward op's."""

    input: Any
    """The floats."""
    scale: Any
    """One for each scale block. For `per_tensor` it may be a number."""
    zero_point: Any = None
    """Floats like `scale`, which are rounded and clamped to the codes' range; 0 if there are none. FP8 has none."""
    d_output: Any
    """The gradient of the forward op's output."""
    d_input: Any
    """Gets the gradient of its input."""
    d_scale: Any
    """Gets that of each scale."""
    d_zero_point: Any = None
    """If given, gets that of each zero point."""


class LearnableFakeQuantizeBackwardPlan(
    Plan[LearnableFakeQuantizeBackwardDescriptor, LearnableFakeQuantizeBackwardArgs]
):
    """The gradients of a `FakeQuantizePlan` that is `learnable`, in one pass."""


def _operands(desc: Quantization) -> dict[str, Operand]:
    data, scales = Operand(desc.shape, desc.element, "input"), given_scales(desc, zero_point=True, learnable=True)
    sums = {f"d_{name}": Operand(one.shape, one.element, "output", one.optional, SCALE) for name, one in scales.items()}
    return {"input": data, **scales, "d_output": data, "d_input": replace(data, role="output"), **sums}


@cache
def _kernel(
    element: ElementKind, quantized: ElementKind, scale_type: ElementKind, division: str, arch: ArchSku
) -> tuple[KernelOp, scaling.Stages]:
    error = round(_SUMS + _ROUNDING.get(scale_type, 0), 5)
    inexact = {"bit_exact_across_backends": False, "max_ulp": None, "max_abs_error": None, "max_relative_error": error}
    guarantee = exact_guarantee(element).model_copy(update=inexact)
    op = KernelOp(_NAME, element, quantized, arch, guarantee, (f"{scale_type}_scale", division), 12)
    options = {"element": element.value, "quantized": quantized.value if quantized in FP8 else "i32"}
    options |= {"scale_element": scale_type.value, "division": division}
    reads, writes = words("input", "d_output", "d_input", numbers=_NUMBERS), words("d_scale", "d_zero_point")
    whole = Job("learnable.backward", {**options, "in_parts": None}, reads | writes, TRAITS[element].bits, inputs=2)
    whole = replace(whole, in_flight=2)  # more would spill
    parts = replace(whole, options={**options, "in_parts": "parts"}, operands=reads | words("workspace"))
    sum_bits, of_sums = TRAITS[arithmetic_of(element)].bits, {"scale_element": scale_type.value}
    from_parts = Job("learnable.from_parts", of_sums, words("workspace") | writes, sum_bits, inputs=2)
    return op, scaling.Stages(whole, parts, from_parts, None)


def _make_problem(desc: Quantization, context: SelectContext) -> scaling.ScalingProblem:
    arch = context.arch(ArchSku.SM89 if desc.quantized in FP8 else ArchSku.SM80)
    op, stages = _kernel(desc.element, desc.quantized, scale_element(desc), desc.division, arch)
    blocks, limit = (blocks_of(desc), {}) if prod(desc.shape) else past_the_end(prod(scale_shape(desc)))
    whole = {f"whole_{name}": value for name, value in blocks.arguments().items()}
    return scaling.ScalingProblem(
        op, context, stages.scales, blocks, {**range_arguments(desc), **whole, **limit}, stages
    )


def _probes(element: ElementKind, device: Device) -> list[Probes]:
    return [Probes(quantization_settings(element), _PROBLEMS)]


LEARNABLE_BACKWARD = Op(
    _NAME,
    LearnableFakeQuantizeBackwardPlan,
    _operands,
    _make_problem,
    lambda desc: _CANDIDATES,
    _probes,
    Function(
        ("input", *_NUMBERS, "d_output"),
        ("d_input", "d_scale", "d_zero_point"),
        of_scaled_floats,
        _NUMBERS,
        NO_SECOND_DERIVATIVE,
    ),
)
