"""llama.cpp's blocks."""

from typing import Any, Required, Unpack

from quantplan.core.names import GgufFormatLike
from quantplan.core.sku import PlanPreference
from quantplan.functional.calls import TensorFields, call
from quantplan.ops import gguf


class GgufFields(TensorFields, total=False):
    format: Required[GgufFormatLike]


def gguf_dequantize(
    input: Any, *, out: Any = None, preference: PlanPreference | None = None, **fields: Unpack[GgufFields]
) -> Any:
    """The weights in `shape`, or else a row of them for each row of bytes, as `gguf.GGUFReader` gives those."""
    return call(gguf.GGUF_DEQUANTIZE, {"input": input}, fields, out, preference)["output"]
