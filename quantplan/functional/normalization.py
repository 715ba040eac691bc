"""RMS normalization with quantization."""

from typing import Any, NamedTuple, Unpack

from quantplan.core.sku import PlanPreference
from quantplan.functional.affine import AffineFields
from quantplan.functional.calls import call
from quantplan.ops.normalization import RMS_NORM_QUANTIZE


class RmsNormFields(AffineFields, total=False):
    eps: float
    dynamic: bool
    with_residual: bool | None


class Normalized(NamedTuple):
    """Codes, their scale, and the sum that the next layer takes as its residual, if there was one to add."""

    codes: Any
    scale: Any
    residual: Any = None


def rms_norm_quantize(
    input: Any,
    weight: Any,
    residual: Any = None,
    scale: Any = None,
    scale_ub: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[RmsNormFields],
) -> Normalized:
    """The codes of the RMS norm of `input + residual`, and their scale, which is computed if none is given."""
    operands = {"input": input, "weight": weight, "residual": residual, "scale": scale, "scale_ub": scale_ub}
    done = call(RMS_NORM_QUANTIZE, operands, fields, out, preference)
    return Normalized(done["output"], done["scale"], done.get("residual_output"))
