"""bitsandbytes' 4-bit codes."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.nf4 import Nf4Codes, Nf4DecodingFields, Nf4Fields
from quantplan.ops import nf4
from quantplan.torch.dispatch.calls import call, warn_if_trained


def nf4_quantize(input: Tensor, **fields: Unpack[Nf4Fields]) -> Nf4Codes:
    """Flat NF4 codes and their `absmax`."""
    return Nf4Codes(*call(nf4.NF4_QUANTIZE, {"input": input}, fields))


def nf4_dequantize(input: Tensor, absmax: Tensor, **fields: Unpack[Nf4DecodingFields]) -> Any:
    """The weights in `shape`, or else flat."""
    warn_if_trained("absmax", absmax)
    return call(nf4.NF4_DEQUANTIZE, {"input": input, "absmax": absmax}, fields)
