"""MXFP8, MXFP4 and NVFP4."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.microscaling import MxCodes, MxFields, MxQuantizeFields
from quantplan.ops import microscaling
from quantplan.torch.dispatch.calls import call, warn_if_trained


def mx_quantize(
    input: Tensor, global_scale: Any = None, *, seed: Any = None, **fields: Unpack[MxQuantizeFields]
) -> MxCodes:
    """The codes and scales of MXFP8, MXFP4 or NVFP4."""
    return MxCodes(
        *call(microscaling.MX_QUANTIZE, {"input": input, "global_scale": global_scale, "seed": seed}, fields)
    )


def mx_fake_quantize(input: Tensor, global_scale: Any = None, **fields: Unpack[MxFields]) -> Any:
    """The gradient passes straight through to `input`."""
    warn_if_trained("global_scale", global_scale)
    return call(microscaling.MX_FAKE_QUANTIZE, {"input": input, "global_scale": global_scale}, fields)


def mx_dequantize(input: Tensor, scale: Tensor, global_scale: Any = None, **fields: Unpack[MxFields]) -> Any:
    """The values of what `mx_quantize` gave."""
    warn_if_trained("global_scale", global_scale)
    return call(microscaling.MX_DEQUANTIZE, {"input": input, "scale": scale, "global_scale": global_scale}, fields)
