"""llama.cpp's blocks."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.gguf import GgufFields
from quantplan.ops import gguf
from quantplan.torch.dispatch.calls import call


def gguf_quantize(input: Tensor, importance: Tensor | None = None, **fields: Unpack[GgufFields]) -> Any:
    """A row of bytes for each row of weights. `importance` weighs each column's squared error."""
    return call(gguf.GGUF_QUANTIZE, {"input": input, "importance": importance}, fields)


def gguf_dequantize(input: Tensor, **fields: Unpack[GgufFields]) -> Any:
    """The weights in `shape`, or else a row of them for each row of bytes."""
    return call(gguf.GGUF_DEQUANTIZE, {"input": input}, fields)
