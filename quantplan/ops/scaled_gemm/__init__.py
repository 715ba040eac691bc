"""The GEMM whose activation and weight are both codes: W8A8 and FP8."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Self

from pydantic import model_validator

from quantplan.core import scalars
from quantplan.core.accepts import Accepts, default
from quantplan.core.op import Backward, Fields, Function, Gradient, Like, Op, Probes, every
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import MAX_ELEMENTS, Element, Extent, FloatElement
from quantplan.core.selection import SelectContext
from quantplan.core.vocabulary import QuantizeKind, QuantizeKindLike
from quantplan.interop.devices import Device
from quantplan.interop.elements import TRAITS, ElementKind, dtype_name
from quantplan.ops.gemm.problem import token_buckets
from quantplan.ops.scaled_gemm import dot, tensor_cores
from quantplan.ops.scaled_gemm.problem import GROUP, NUMBERS, ScaledProblem
from quantplan.planning.experts import Experts, bias_gradient, infer_routed, routed_operands
from quantplan.planning.granularity import ceil_div
from quantplan.planning.quantization import SCALE, ZERO_POINT
from quantplan.planning.routing import Routing
from quantplan.runtime.errors import InvalidProblemError

_ON_A_GPU = (*tensor_cores.CANDIDATES, dot.ON_A_GPU)
_INPUTS = "activation", "weight", "activation_scale", "weight_scale", "bias", "activation_zero_point", "expert_ids"
_CODES = ElementKind.S8, ElementKind.FP8E4M3
_ROWS = OperandRules(any_rows=True, row_gaps=True)
_ONE_SCALE = Operand(
    (), ElementKind.F32, "input", False, SCALE._replace(number=scalars.positive_float(ElementKind.F32))
)


class ScaledGemmDescriptor(Experts, Descriptor["ScaledGemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, where both matrices are codes with scales."""

    element: FloatElement
    """Of the bias and the output: f16, bf16 or f32."""
    m: Extent
    """The rows of the activation and of the output: the tokens."""
    n: Extent
    """The rows of the weight: the output features."""
    k: Extent
    """The columns of the activation and of the weight: the input features."""
    quantized: Element = default(ElementKind.S8)
    """The type of both matrices' codes: s8 or fp8e4m3."""
    activation_kind: Accepts[QuantizeKindLike, QuantizeKind] = default(QuantizeKind.PER_TOKEN)
    """`per_tensor`, `per_token`, or `per_group` for a scale for each 128 along `k`."""
    weight_kind: Accepts[QuantizeKindLike, QuantizeKind] = default(QuantizeKind.PER_CHANNEL)
    """`per_tensor`, `per_channel`, or `per_block` for a scale for each 128 × 128, which goes with `per_group`."""
    variable_m: bool = False
    """If true, the plan runs any number of rows from 0 to `m`, and `select` loads every kernel for that range."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        choices = {
            "quantized": _CODES,
            "activation_kind": ("per_tensor", "per_token", "per_group"),
            "weight_kind": ("per_tensor", "per_channel", "per_block"),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(allowed)}, not {getattr(self, name)}")
        if (self.activation_kind is QuantizeKind.PER_GROUP) != (self.weight_kind is QuantizeKind.PER_BLOCK):
            raise ValueError(
                f"activation_kind {self.activation_kind} does not go with weight_kind {self.weight_kind}: "
                "per_group and per_block need each other"
            )
        if max(self.m * self.n, self.m * self.k, self.n * self.k) > MAX_ELEMENTS:
            raise ValueError(f"m {self.m}, n {self.n} and k {self.k} make a matrix past the limit of 2^40 elements")
        return self


@dataclass(kw_only=True, slots=True)
class ScaledGemmArgs:
    """A scale or zero point that is `per_tensor` may be a Python number."""

    activation: Any
    """`m` rows of `k` codes, under any leading axes, and any one distance apart."""
    activation_scale: Any
    """In f32: one, one for each row, or a row of them for each row."""
    activation_zero_point: Any = None
    """In i32, and in the shape of `activation_scale`. Only for s8 that is not `per_group`."""
    weight: Any
    """`n` rows of `k` codes."""
    weight_scale: Any
    """In f32: one, one for each row, or a matrix with one for each block."""
    bias: Any = None
    """`n` floats."""
    output: Any
    """Gets `m` rows of `n` floats, under any leading axes, and any one distance apart."""
    expert_ids: Any = None
    """With `experts`: `m` rows of `top_k` i32, which are read on the device. One out of range gives a row of zeros."""


class ScaledGemmPlan(Plan[ScaledGemmDescriptor, ScaledGemmArgs]):
    """A linear layer on s8 or FP8 activations and weights."""


def _activation_scales(desc: ScaledGemmDescriptor) -> dict[str, Operand]:
    if desc.activation_kind is QuantizeKind.PER_GROUP:
        shape, rules = (desc.m, ceil_div(desc.k, GROUP)), OperandRules("scale", any_rows=True)
        return {"activation_scale": Operand(shape, ElementKind.F32, "input", False, rules)}
    if desc.activation_kind is QuantizeKind.PER_TOKEN:
        scale = Operand((desc.m,), ElementKind.F32, "input", False, OperandRules("scale", any_shape=True))
        rules = OperandRules("zero_point", any_shape=True)
    else:
        scale, rules = _ONE_SCALE, ZERO_POINT._replace(number=scalars.integer_within(-128, 127))
    zero_point = {"activation_zero_point": Operand(scale.shape, ElementKind.I32, "input", True, rules)}
    return {"activation_scale": scale, **(zero_point if desc.quantized is ElementKind.S8 else {})}


def _weight_scale(desc: ScaledGemmDescriptor) -> Operand:
    if desc.weight_kind is QuantizeKind.PER_BLOCK:
        return Operand(_blocks(desc.n, desc.k), ElementKind.F32, "input", False, OperandRules("scale"))
    per_channel = desc.weight_kind is QuantizeKind.PER_CHANNEL
    return Operand((desc.n,), ElementKind.F32, "input", False, SCALE) if per_channel else _ONE_SCALE


def _blocks(n: int, k: int) -> tuple[int, int]:
    return ceil_div(n, GROUP), ceil_div(k, GROUP)


def _dense_operands(desc: ScaledGemmDescriptor) -> dict[str, Operand]:
    return {
        "activation": Operand((desc.m, desc.k), desc.quantized, "input", False, _ROWS),
        **_activation_scales(desc),
        "weight": Operand((desc.n, desc.k), desc.quantized, "input"),
        "weight_scale": _weight_scale(desc),
        "bias": Operand((desc.n,), desc.element, "input", True, OperandRules("bias")),
        "output": Operand((desc.m, desc.n), desc.element, "output", False, _ROWS),
    }


def _make_problem(desc: ScaledGemmDescriptor, context: SelectContext) -> ScaledProblem:
    per_token, per_channel = desc.activation_kind == "per_token", desc.weight_kind == "per_channel"
    grouped = desc.weight_kind == "per_block"
    sizes, routing = (desc.m, desc.n, desc.k), Routing.of(desc, _dense_operands)
    return ScaledProblem(desc.quantized, desc.element, *sizes, per_token, per_channel, grouped, context, routing)


def _probes(element: ElementKind, device: Device) -> list[Probes]:
    settings = [
        *every(quantized=_CODES),
        *every(quantized=_CODES, activation_kind=["per_group"], weight_kind=["per_block"]),
    ]
    few, wide = every(m=[1, 7], n=[150], k=[400]), [each * device.sm_count - 8 for each in (32, 64, 128, 256)]
    paired = every(m=[250], n=[each * (device.sm_count // 2) - 8 for each in (64, 192, 224)], k=[1040])
    many = [*every(m=[13, 30, 60, 125, 250], n=[152, *wide], k=[1040]), *paired]
    sizes = [*few, *many] if device.sm_count else few[:1]
    routed = [{**one, "experts": count, "top_k": 2} for one in sizes for count in (2, 8)]
    return [Probes(settings, [*few, *many, *routed] if device.sm_count else [*few, *routed])]


def _row_counts(desc: ScaledGemmDescriptor) -> Iterator[int] | None:
    return token_buckets(desc.m) if desc.variable_m else None


def weight_kind_of(n: int, k: int, shape: tuple[int, ...]) -> str:
    """What the shape of a weight's scale tells."""
    if prod(shape) == 1:
        return "per_tensor"
    if shape == _blocks(n, k):
        return "per_block"
    if shape in ((n,), (n, 1), (1, n)):
        return "per_channel"
    raise InvalidProblemError(
        f"weight_scale: expected one scale, {n} for the channels, or shape {_blocks(n, k)} for blocks of "
        f"{GROUP} × {GROUP}, got shape {shape}"
    )


def _activation_kind(m: int, k: int, shape: tuple[int, ...], weight_kind: Any) -> str:
    if str(weight_kind).lower() == "per_block":
        if not shape or (prod(shape[:-1]), shape[-1]) != (m, ceil_div(k, GROUP)):
            raise InvalidProblemError(
                f"activation_scale: expected shape {(m, ceil_div(k, GROUP))}, as a weight_scale per_block goes only "
                f"with one per_group, got shape {shape}"
            )
        return "per_group"
    if prod(shape) == 1:
        return "per_tensor"
    if prod(shape) != m:
        raise InvalidProblemError(
            f"activation_scale: expected one scale or {m} for the tokens, as one per_group goes only with a "
            f"weight_scale per_block, got shape {shape}"
        )
    return "per_token"


def _infer(given: Fields, activation: Like | None, weight: Like | None, *others: Like | None) -> Fields:
    if not (activation and activation.shape):
        raise InvalidProblemError("activation: expected an array with at least one axis")
    if not (weight and len(weight.shape) == 2):
        raise InvalidProblemError("weight: expected a matrix, with a row for each output feature")
    if (codes := dtype_name(activation.dtype)) not in (TRAITS[one].dtype.name for one in _CODES):
        raise InvalidProblemError(
            f"activation: expected codes in int8 or float8_e4m3fn, got {codes}: quantize it first"
        )
    if given.get("variable_m"):
        raise InvalidProblemError("variable_m: expected it only of a plan, as a function takes any rows anyway")
    m, n, k = prod(activation.shape[:-1]), weight.shape[0], activation.shape[-1]
    activation_scale, weight_scale = (one.shape if one else () for one in others[:2])
    weight_kind = given.get("weight_kind") or weight_kind_of(n, weight.shape[1], weight_scale)
    activation_kind = given.get("activation_kind") or _activation_kind(m, k, activation_scale, weight_kind)
    kinds = {"activation_kind": activation_kind, "weight_kind": weight_kind}
    return {"element": "bf16", "quantized": activation.dtype, "m": m, "n": n, "k": k, **given, **kinds}


def _gradient(backward: Backward) -> Fields:
    """Codes and scales are constants."""
    return {"bias": bias_gradient(backward)} if "bias" in backward.wanted else {}


SCALED_GEMM = Op(
    "scaled_gemm",
    ScaledGemmPlan,
    lambda desc: routed_operands(desc, _dense_operands(desc)),
    _make_problem,
    lambda desc: (*_ON_A_GPU, dot.ON_THE_CPU if desc.experts is None else dot.BY_EXPERT),
    _probes,
    Function(
        _INPUTS,
        infer=partial(infer_routed, _infer, _INPUTS),
        numbers=NUMBERS,
        gradient=Gradient(_gradient, lambda fields: ("weight", "expert_ids")),
        linear=True,
        per_row=("activation_scale",),
        added=("expert_ids",),
    ),
    row_counts=_row_counts,
)
