"""MXFP8, MXFP4 and NVFP4."""

from typing import Any, NamedTuple, Required, Unpack

from quantplan.core.sku import PlanPreference
from quantplan.functional.calls import TensorFields, call
from quantplan.ops import microscaling
from quantplan.ops.microscaling import MxFormat, ScaleRounding


class MxFields(TensorFields, total=False):
    format: Required[MxFormat]
    scale_rounding: ScaleRounding | None


class MxCodes(NamedTuple):
    """Codes, and a byte of scale for each group."""

    codes: Any
    scale: Any


def mx_quantize(
    input: Any,
    global_scale: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[MxFields],
) -> MxCodes:
    """The codes and scales of MXFP8, MXFP4 or NVFP4."""
    done = call(microscaling.MX_QUANTIZE, {"input": input, "global_scale": global_scale}, fields, out, preference)
    return MxCodes(done["output"], done["scale"])


def mx_dequantize(
    input: Any,
    scale: Any,
    global_scale: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[MxFields],
) -> Any:
    """The values of what `mx_quantize` gave."""
    operands = {"input": input, "scale": scale, "global_scale": global_scale}
    return call(microscaling.MX_DEQUANTIZE, operands, fields, out, preference)["output"]
