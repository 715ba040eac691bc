"""GEMMs on packed weights."""

from typing import Any, Required, TypedDict, Unpack

from quantplan.core.names import GgufFormatLike
from quantplan.core.sku import PlanPreference
from quantplan.functional.calls import call
from quantplan.interop.elements import FloatLike
from quantplan.ops import gemm


class GemmFields(TypedDict, total=False):
    element: FloatLike
    m: int
    n: int
    k: int
    transposed: bool


class Nf4GemmFields(GemmFields, total=False):
    block_size: int


class GgufGemmFields(GemmFields, total=False):
    format: Required[GgufFormatLike]


def nf4_gemm(
    activation: Any,
    weight: Any,
    absmax: Any,
    bias: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[Nf4GemmFields],
) -> Any:
    """`activation @ weight.T + bias`, with any leading axes. `n` follows from the size of `weight`."""
    operands = {"activation": activation, "weight": weight, "absmax": absmax, "bias": bias}
    return call(gemm.NF4_GEMM, operands, fields, out, preference)["output"]


def gguf_gemm(
    activation: Any,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[GgufGemmFields],
) -> Any:
    """`activation @ weight.T + bias`, with any leading axes. `n` follows from the size of `weight`."""
    operands = {"activation": activation, "weight": weight, "bias": bias}
    return call(gemm.GGUF_GEMM, operands, fields, out, preference)["output"]
