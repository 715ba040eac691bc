"""The GEMM whose activation and weight are both codes."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.scaled import ScaledGemmFields
from quantplan.ops.scaled_gemm import SCALED_GEMM
from quantplan.torch.dispatch.calls import call, warn_if_trained


def scaled_gemm(
    activation: Tensor,
    weight: Tensor,
    activation_scale: Any,
    weight_scale: Any,
    bias: Tensor | None = None,
    *,
    activation_zero_point: Any = None,
    expert_ids: Tensor | None = None,
    routing_weights: Tensor | None = None,
    **fields: Unpack[ScaledGemmFields],
) -> Any:
    """Only `bias` gets a gradient. `ScaledLinear` passes one to the floats that the codes came from."""
    warn_if_trained("activation_scale", activation_scale)
    warn_if_trained("weight_scale", weight_scale)
    operands = {
        "activation": activation,
        "weight": weight,
        "activation_scale": activation_scale,
        "weight_scale": weight_scale,
        "bias": bias,
        "activation_zero_point": activation_zero_point,
        "expert_ids": expert_ids,
        "routing_weights": routing_weights,
    }
    return call(SCALED_GEMM, operands, fields)
