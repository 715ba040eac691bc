"""GEMMs on packed weights."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.gemm import GgufGemmFields, Nf4GemmFields
from quantplan.ops import gemm
from quantplan.torch.calls import call, warn_if_trained


def nf4_gemm(
    activation: Tensor,
    weight: Tensor,
    absmax: Tensor,
    bias: Tensor | None = None,
    **fields: Unpack[Nf4GemmFields],
) -> Any:
    """`activation` and `bias` get gradients. Under autocast it runs in the lower precision, as `linear` does."""
    warn_if_trained("absmax", absmax)
    operands = {"activation": activation, "weight": weight, "absmax": absmax, "bias": bias}
    return call(gemm.NF4_GEMM, operands, fields)


def gguf_gemm(activation: Tensor, weight: Tensor, bias: Tensor | None = None, **fields: Unpack[GgufGemmFields]) -> Any:
    """Like `nf4_gemm`, on GGUF blocks."""
    return call(gemm.GGUF_GEMM, {"activation": activation, "weight": weight, "bias": bias}, fields)
