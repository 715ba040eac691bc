"""MXFP8, MXFP4 and NVFP4."""

from typing import Any, NamedTuple, Required, Unpack

from quantplan.core.sku import PlanPreference
from quantplan.functional.calls import TensorFields, call
from quantplan.ops import microscaling
from quantplan.ops.microscaling import MxFormat, ScaleRounding
from quantplan.planning.quantization import Rounding


class MxFields(TensorFields, total=False):
    format: Required[MxFormat]
    scale_rounding: ScaleRounding | None


class MxQuantizeFields(MxFields, total=False):
    rounding: Rounding


class MxCodes(NamedTuple):
    """Codes, and a byte of scale for each group."""

    codes: Any
    scale: Any


def mx_quantize(
    input: Any,
    global_scale: Any = None,
    *,
    seed: Any = None,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[MxQuantizeFields],
) -> MxCodes:
    """The codes and scales of MXFP8, MXFP4 or NVFP4."""
    operands = {"input": input, "global_scale": global_scale, "seed": seed}
    done = call(microscaling.MX_QUANTIZE, operands, fields, out, preference)
    return MxCodes(done["output"], done["scale"])


def mx_fake_quantize(
    input: Any,
    global_scale: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[MxFields],
) -> Any:
    """What `mx_quantize` and then `mx_dequantize` give."""
    operands = {"input": input, "global_scale": global_scale}
    return call(microscaling.MX_FAKE_QUANTIZE, operands, fields, out, preference)["output"]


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
