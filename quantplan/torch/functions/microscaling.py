"""MXFP8, MXFP4 and NVFP4."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.microscaling import MxCodes, MxFields
from quantplan.ops import microscaling
from quantplan.torch.calls import call, warn_if_trained


def mx_quantize(input: Tensor, global_scale: Any = None, **fields: Unpack[MxFields]) -> MxCodes:
    """The codes and scales of MXFP8, MXFP4 or NVFP4."""
    return MxCodes(*call(microscaling.MX_QUANTIZE, {"input": input, "global_scale": global_scale}, fields))


def mx_dequantize(input: Tensor, scale: Tensor, global_scale: Any = None, **fields: Unpack[MxFields]) -> Any:
    """The values of what `mx_quantize` gave."""
    warn_if_trained("global_scale", global_scale)
    return call(microscaling.MX_DEQUANTIZE, {"input": input, "scale": scale, "global_scale": global_scale}, fields)
