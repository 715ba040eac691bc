"""The GEMM whose activation and weight are both codes: W8A8 and FP8."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, Self

from pydantic import model_validator

from quantplan.core import scalars
from quantplan.core.accepts import Accepts, default
from quantplan.core.op import Fields, Function, Like
from quantplan.core.operands import Operand, OperandRules
from quantplan.core.plan import Descriptor, Plan
from quantplan.core.schema import Element
from quantplan.core.selection import SelectContext
from quantplan.core.vocabulary import QuantizeKind, QuantizeKindLike
from quantplan.interop.elements import ElementKind, dtype_name
from quantplan.ops.gemm import candidates, probes
from quantplan.ops.gemm.definition import CODES_OF_DTYPE, TOKEN_SCALES, define_any_gemm, matrices
from quantplan.ops.gemm.descriptor import CODES, AnyGemm, AnyGemmArgs
from quantplan.ops.gemm.problem import SCALES, GemmProblem
from quantplan.planning.granularity import ceil_div
from quantplan.planning.quantization import SCALE, ZERO_POINT
from quantplan.runtime.errors import InvalidProblemError
from quantplan_kernels.jobs.gemm import GROUP

_ADDED = "expert_ids", "routing_weights"
_INPUTS = "activation", "weight", "activation_scale", "weight_scale", "bias", "activation_zero_point", *_ADDED
_ONE_SCALE = SCALE._replace(number=scalars.positive_float(ElementKind.F32))


class ScaledGemmDescriptor(AnyGemm, Descriptor["ScaledGemmPlan"]):
    """`output[m, n] = activation[m, k] @ weight[n, k].T + bias`, where both matrices are codes with scales."""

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
            "quantized": CODES,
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
        return self


@dataclass(kw_only=True, slots=True)
class ScaledGemmArgs(AnyGemmArgs):
    """`weight` is `n` rows of `k` codes. A scale or zero point that is `per_tensor` may be a Python number."""

    activation_scale: Any
    """In f32: one, one for each row, or a row of them for each row."""
    activation_zero_point: Any = None
    """In i32, and in the shape of `activation_scale`. Only for s8 that is not `per_group`."""
    weight_scale: Any
    """In f32: one, one for each row, or a matrix with one for each block."""


class ScaledGemmPlan(Plan[ScaledGemmDescriptor, ScaledGemmArgs]):
    """A linear layer on s8 or FP8 activations and weights."""


def _activation_scales(desc: ScaledGemmDescriptor) -> dict[str, Operand]:
    if desc.activation_kind is QuantizeKind.PER_GROUP:
        shape, rules = (desc.m, ceil_div(desc.k, GROUP)), OperandRules("scale", any_rows=True, axes_of="activation")
        return {"activation_scale": Operand(shape, ElementKind.F32, "input", False, rules)}
    if desc.activation_kind is QuantizeKind.PER_TOKEN:
        scale = Operand((desc.m,), ElementKind.F32, "input", False, TOKEN_SCALES)
        rules = TOKEN_SCALES._replace(holds="zero_point")
    else:
        scale = Operand((), ElementKind.F32, "input", False, _ONE_SCALE._replace(axes_of="activation"))
        rules = ZERO_POINT._replace(number=scalars.integer_within(-128, 127), axes_of="activation")
    zero_point = {"activation_zero_point": Operand(scale.shape, ElementKind.I32, "input", True, rules)}
    return {"activation_scale": scale, **(zero_point if desc.quantized is ElementKind.S8 else {})}


def _weight_scale(desc: ScaledGemmDescriptor) -> Operand:
    if desc.weight_kind is QuantizeKind.PER_BLOCK:
        return Operand(_blocks(desc.n, desc.k), ElementKind.F32, "input", False, OperandRules("scale"))
    per_channel = desc.weight_kind is QuantizeKind.PER_CHANNEL
    return Operand(
        (desc.n,) if per_channel else (), ElementKind.F32, "input", False, SCALE if per_channel else _ONE_SCALE
    )


def _blocks(n: int, k: int) -> tuple[int, int]:
    return ceil_div(n, GROUP), ceil_div(k, GROUP)


def _dense_operands(desc: ScaledGemmDescriptor) -> dict[str, Operand]:
    weight = {"weight": Operand((desc.n, desc.k), desc.quantized, "input"), "weight_scale": _weight_scale(desc)}
    return matrices(desc, desc.quantized, _activation_scales(desc) | weight)


def _make_problem(desc: ScaledGemmDescriptor, context: SelectContext) -> GemmProblem:
    scales = {"per_token": desc.activation_kind == "per_token", "per_channel": desc.weight_kind == "per_channel"}
    return GemmProblem.of(
        desc, context, _dense_operands, quantized=desc.quantized, blockwise=desc.weight_kind == "per_block", **scales
    )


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


def _infer(given: Fields, likes: Mapping[str, Like | None]) -> Fields:
    activation, weight = likes["activation"], likes["weight"]
    if not (activation and activation.shape):
        raise InvalidProblemError("activation: expected an array with at least one axis")
    if not (weight and len(weight.shape) == 2):
        raise InvalidProblemError("weight: expected a matrix, with a row for each output feature")
    if (codes := dtype_name(activation.dtype)) not in CODES_OF_DTYPE:
        raise InvalidProblemError(
            f"activation: expected codes in int8 or float8_e4m3fn, got {codes}: quantize it first"
        )
    m, n, k = prod(activation.shape[:-1]), weight.shape[0], activation.shape[-1]
    activation_scale, weight_scale = (one.shape if one else () for one in map(likes.get, SCALES[:2]))
    weight_kind = given.get("weight_kind") or weight_kind_of(n, weight.shape[1], weight_scale)
    activation_kind = given.get("activation_kind") or _activation_kind(m, k, activation_scale, weight_kind)
    kinds = {"activation_kind": activation_kind, "weight_kind": weight_kind}
    return {"element": "bf16", "quantized": activation.dtype, "m": m, "n": n, "k": k, **given, **kinds}


SCALED_GEMM = define_any_gemm(
    "scaled_gemm",
    ScaledGemmPlan,
    _dense_operands,
    _make_problem,
    lambda desc: candidates.CODES,
    probes.for_codes,
    Function(_INPUTS, infer=_infer, numbers=SCALES, added=_ADDED),
)
