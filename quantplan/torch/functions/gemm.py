"""GEMMs on packed weights."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.gemm import AffineGemmFields, GgufGemmFields, MxGemmFields, Nf4GemmFields, added
from quantplan.ops import gemm
from quantplan.ops.quantized_gemm import AFFINE_GEMM, MX_GEMM
from quantplan.torch.dispatch.calls import call, warn_if_trained


def nf4_gemm(
    activation: Tensor,
    weight: Tensor,
    absmax: Tensor,
    bias: Tensor | None = None,
    *,
    expert_ids: Tensor | None = None,
    routing_weights: Tensor | None = None,
    activation_scale: Tensor | None = None,
    row_scale: Tensor | None = None,
    **fields: Unpack[Nf4GemmFields],
) -> Any:
    """`activation` and `bias` get gradients. Under autocast it runs in the lower precision, as `linear` does."""
    warn_if_trained("absmax", absmax)
    operands = {"activation": activation, "weight": weight, "absmax": absmax, "bias": bias}
    return call(gemm.NF4_GEMM, {**operands, **added(expert_ids, routing_weights, activation_scale, row_scale)}, fields)


def gguf_gemm(
    activation: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    expert_ids: Tensor | None = None,
    routing_weights: Tensor | None = None,
    activation_scale: Tensor | None = None,
    row_scale: Tensor | None = None,
    **fields: Unpack[GgufGemmFields],
) -> Any:
    """Like `nf4_gemm`, on GGUF blocks."""
    return call(
        gemm.GGUF_GEMM,
        {
            "activation": activation,
            "weight": weight,
            "bias": bias,
            **added(expert_ids, routing_weights, activation_scale, row_scale),
        },
        fields,
    )


def affine_gemm(
    activation: Tensor,
    weight: Tensor,
    scale: Any,
    zero_point: Any = None,
    bias: Tensor | None = None,
    *,
    column_order: Tensor | None = None,
    expert_ids: Tensor | None = None,
    routing_weights: Tensor | None = None,
    activation_scale: Tensor | None = None,
    row_scale: Tensor | None = None,
    **fields: Unpack[AffineGemmFields],
) -> Any:
    """Like `nf4_gemm`, on what `quantize` gave."""
    warn_if_trained("scale", scale)
    operands = {"activation": activation, "weight": weight, "scale": scale, "zero_point": zero_point, "bias": bias}
    return call(
        AFFINE_GEMM,
        {**operands, "column_order": column_order, **added(expert_ids, routing_weights, activation_scale, row_scale)},
        fields,
    )


def mx_gemm(
    activation: Tensor,
    weight: Tensor,
    scale: Tensor,
    global_scale: Any = None,
    bias: Tensor | None = None,
    *,
    expert_ids: Tensor | None = None,
    routing_weights: Tensor | None = None,
    activation_scale: Tensor | None = None,
    row_scale: Tensor | None = None,
    **fields: Unpack[MxGemmFields],
) -> Any:
    """Like `nf4_gemm`, on what `mx_quantize` gave."""
    warn_if_trained("global_scale", global_scale)
    operands = {"activation": activation, "weight": weight, "scale": scale, "global_scale": global_scale, "bias": bias}
    return call(MX_GEMM, {**operands, **added(expert_ids, routing_weights, activation_scale, row_scale)}, fields)
