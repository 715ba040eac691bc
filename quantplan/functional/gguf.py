"""llama.cpp's blocks."""

from typing import Any, Required, Unpack

from quantplan.core.names import GgufFormatLike
from quantplan.core.sku import PlanPreference
from quantplan.functional.calls import TensorFields, call
from quantplan.ops import gguf


class GgufFields(TensorFields, total=False):
    format: Required[GgufFormatLike]


def gguf_quantize(
    input: Any,
    importance: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[GgufFields],
) -> Any:
    """A row of bytes for each row of weights. `importance` weighs each column's squared error."""
    return call(gguf.GGUF_QUANTIZE, {"input": input, "importance": importance}, fields, out, preference)["output"]


def gguf_dequantize(
    input: Any, *, out: Any = None, preference: PlanPreference | None = None, **fields: Unpack[GgufFields]
) -> Any:
    """The weights in `shape`, or else a row of them for each row of bytes, as `gguf.GGUFReader` gives those."""
    return call(gguf.GGUF_DEQUANTIZE, {"input": input}, fields, out, preference)["output"]
