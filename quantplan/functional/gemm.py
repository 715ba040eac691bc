"""GEMMs on packed weights."""

from collections.abc import Sequence
from typing import Any, Literal, Required, TypedDict, Unpack

from quantplan.core.names import GgufFormatLike
from quantplan.core.sku import PlanPreference
from quantplan.core.vocabulary import QuantizeKindLike
from quantplan.functional.calls import call
from quantplan.interop.elements import ElementLike, FloatLike
from quantplan.ops import gemm
from quantplan.ops.gated import GatedKindLike, GatePlace
from quantplan.ops.microscaling import MxFormat
from quantplan.ops.nf4 import Levels
from quantplan.ops.quantized_gemm import AFFINE_GEMM, MX_GEMM


class ProductFields(TypedDict, total=False):
    gated: GatedKindLike | None
    gate: GatePlace
    alpha: float | None
    limit: float | None
    constant_weight: bool


class AnyGemmFields(ProductFields, total=False):
    element: FloatLike
    m: int
    n: int
    k: int
    experts: int | None
    top_k: int
    shared_activation: bool
    sum_experts: bool


class GemmFields(AnyGemmFields, total=False):
    transposed: bool
    activation_quantized: ElementLike | None


class Nf4GemmFields(GemmFields, total=False):
    block_size: int
    levels: Levels


class GgufGemmFields(GemmFields, total=False):
    format: Required[GgufFormatLike]


class AffineWeightFields(TypedDict, total=False):
    kind: QuantizeKindLike
    axis: int | None
    group_size: int | None
    block_shape: Sequence[int] | None
    quantized: ElementLike
    scale_element: FloatLike
    zero_point_element: Literal["i32", "u8"]


class AffineGemmFields(GemmFields, AffineWeightFields):
    pass


class MxGemmFields(GemmFields, total=False):
    format: Required[MxFormat]


def added(ids: Any, weights: Any, token_scale: Any, row_scale: Any) -> dict[str, Any]:
    """Name the keyword operands that all these functions have."""
    return {"expert_ids": ids, "routing_weights": weights, "activation_scale": token_scale, "row_scale": row_scale}


def nf4_gemm(
    activation: Any,
    weight: Any,
    absmax: Any,
    bias: Any = None,
    *,
    expert_ids: Any = None,
    routing_weights: Any = None,
    activation_scale: Any = None,
    row_scale: Any = None,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[Nf4GemmFields],
) -> Any:
    """`activation @ weight.T + bias`, with any leading axes. `n` follows from the size of `weight`."""
    operands = {"activation": activation, "weight": weight, "absmax": absmax, "bias": bias}
    return call(
        gemm.NF4_GEMM,
        {**operands, **added(expert_ids, routing_weights, activation_scale, row_scale)},
        fields,
        out,
        preference,
    )["output"]


def gguf_gemm(
    activation: Any,
    weight: Any,
    bias: Any = None,
    *,
    expert_ids: Any = None,
    routing_weights: Any = None,
    activation_scale: Any = None,
    row_scale: Any = None,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[GgufGemmFields],
) -> Any:
    """`activation @ weight.T + bias`, with any leading axes. `n` follows from the size of `weight`."""
    operands = {"activation": activation, "weight": weight, "bias": bias}
    return call(
        gemm.GGUF_GEMM,
        {**operands, **added(expert_ids, routing_weights, activation_scale, row_scale)},
        fields,
        out,
        preference,
    )["output"]


def affine_gemm(
    activation: Any,
    weight: Any,
    scale: Any,
    zero_point: Any = None,
    bias: Any = None,
    *,
    column_order: Any = None,
    expert_ids: Any = None,
    routing_weights: Any = None,
    activation_scale: Any = None,
    row_scale: Any = None,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[AffineGemmFields],
) -> Any:
    """`activation @ weight.T + bias` on what `quantize` gave. s4 and u4 need `quantized`, and groups their size."""
    operands = {"activation": activation, "weight": weight, "scale": scale, "zero_point": zero_point, "bias": bias}
    return call(
        AFFINE_GEMM,
        {**operands, "column_order": column_order, **added(expert_ids, routing_weights, activation_scale, row_scale)},
        fields,
        out,
        preference,
    )["output"]


def mx_gemm(
    activation: Any,
    weight: Any,
    scale: Any,
    global_scale: Any = None,
    bias: Any = None,
    *,
    expert_ids: Any = None,
    routing_weights: Any = None,
    activation_scale: Any = None,
    row_scale: Any = None,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[MxGemmFields],
) -> Any:
    """`activation @ weight.T + bias` on what `mx_quantize` gave."""
    operands = {"activation": activation, "weight": weight, "scale": scale, "global_scale": global_scale, "bias": bias}
    return call(
        MX_GEMM,
        {**operands, **added(expert_ids, routing_weights, activation_scale, row_scale)},
        fields,
        out,
        preference,
    )["output"]
