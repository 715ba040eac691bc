"""RMS normalization with quantization."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.normalization import Normalized, RmsNormFields
from quantplan.ops.normalization import RMS_NORM_QUANTIZE
from quantplan.torch.dispatch.calls import call


def rms_norm_quantize(
    input: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    scale: Any = None,
    scale_ub: Any = None,
    **fields: Unpack[RmsNormFields],
) -> Normalized:
    """The codes of the RMS norm of `input + residual`, their scale, and that sum. Only the sum has a gradient."""
    operands = {"input": input, "weight": weight, "residual": residual, "scale": scale, "scale_ub": scale_ub}
    codes, *others = call(RMS_NORM_QUANTIZE, operands, fields)
    return Normalized(codes, *others) if scale is None else Normalized(codes, scale, *others)
