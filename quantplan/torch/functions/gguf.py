"""llama.cpp's blocks."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.gguf import GgufFields
from quantplan.ops import gguf
from quantplan.torch.calls import call


def gguf_dequantize(input: Tensor, **fields: Unpack[GgufFields]) -> Any:
    """The weights in `shape`, or else a row of them for each row of bytes."""
    return call(gguf.GGUF_DEQUANTIZE, {"input": input}, fields)
