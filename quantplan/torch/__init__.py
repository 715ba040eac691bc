"""quantplan in PyTorch: the functions of `quantplan.functional` with autograd and `torch.compile`, and modules."""

from quantplan.torch import compat
from quantplan.torch.functions import (
    compute_scale,
    dequantize,
    dynamic_quantize,
    fake_quantize,
    gated_activation,
    gated_quantize,
    gguf_dequantize,
    gguf_gemm,
    mx_dequantize,
    mx_quantize,
    nf4_dequantize,
    nf4_gemm,
    nf4_quantize,
    quantize,
    unary,
)
from quantplan.torch.linear import GgufLinear, Nf4Linear, swap_linears
from quantplan.torch.modules import FakeQuantize

__all__ = [
    "FakeQuantize",
    "GgufLinear",
    "Nf4Linear",
    "compat",
    "compute_scale",
    "dequantize",
    "dynamic_quantize",
    "fake_quantize",
    "gated_activation",
    "gated_quantize",
    "gguf_dequantize",
    "gguf_gemm",
    "mx_dequantize",
    "mx_quantize",
    "nf4_dequantize",
    "nf4_gemm",
    "nf4_quantize",
    "quantize",
    "swap_linears",
    "unary",
]
