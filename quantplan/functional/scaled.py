"""The GEMM whose activation and weight are both codes."""

from typing import Any, Unpack

from quantplan.core.sku import PlanPreference
from quantplan.core.vocabulary import QuantizeKindLike
from quantplan.functional.calls import call
from quantplan.functional.gemm import AnyGemmFields
from quantplan.interop.elements import ElementLike
from quantplan.ops.scaled_gemm import SCALED_GEMM


class ScaledGemmFields(AnyGemmFields, total=False):
    quantized: ElementLike
    activation_kind: QuantizeKindLike
    weight_kind: QuantizeKindLike


def scaled_gemm(
    activation: Any,
    weight: Any,
    activation_scale: Any,
    weight_scale: Any,
    bias: Any = None,
    *,
    activation_zero_point: Any = None,
    expert_ids: Any = None,
    routing_weights: Any = None,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[ScaledGemmFields],
) -> Any:
    """`activation @ weight.T + bias` for s8 or FP8 codes, in bf16 unless told an `element`.

    The kinds follow from the shapes of the scales, which may be of any float type.
    """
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
    return call(SCALED_GEMM, operands, fields, out, preference)["output"]
