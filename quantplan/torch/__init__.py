"""quantplan in PyTorch: the functions of `quantplan.functional` with autograd and `torch.compile`, and modules."""

from quantplan.core.moved import keep_old_place
from quantplan.torch import compat
from quantplan.torch.distributed import watch_for_ddp
from quantplan.torch.embedding import PackedEmbedding
from quantplan.torch.experts import PackedExperts
from quantplan.torch.functions.activations import gated_activation, unary
from quantplan.torch.functions.affine import (
    compute_scale,
    dequantize,
    dynamic_quantize,
    fake_quantize,
    gated_quantize,
    quantize,
)
from quantplan.torch.functions.gemm import affine_gemm, gguf_gemm, mx_gemm, nf4_gemm
from quantplan.torch.functions.gguf import gguf_dequantize, gguf_quantize
from quantplan.torch.functions.microscaling import mx_dequantize, mx_fake_quantize, mx_quantize
from quantplan.torch.functions.nf4 import nf4_dequantize, nf4_quantize
from quantplan.torch.functions.normalization import rms_norm_quantize
from quantplan.torch.functions.scaled import scaled_gemm
from quantplan.torch.linear import GgufLinear, Nf4Linear
from quantplan.torch.modules import FakeQuantize
from quantplan.torch.quantized import AffineLinear, MxLinear
from quantplan.torch.scaled import ScaledLinear
from quantplan.torch.sharding import shardable
from quantplan.torch.swapping import swap_linears
from quantplan.torch.training import FakeQuantizedLinear
from quantplan.torch.warming import warm

__all__ = [
    "AffineLinear",
    "FakeQuantize",
    "FakeQuantizedLinear",
    "GgufLinear",
    "MxLinear",
    "Nf4Linear",
    "PackedEmbedding",
    "PackedExperts",
    "ScaledLinear",
    "affine_gemm",
    "compat",
    "compute_scale",
    "dequantize",
    "dynamic_quantize",
    "fake_quantize",
    "gated_activation",
    "gated_quantize",
    "gguf_dequantize",
    "gguf_gemm",
    "gguf_quantize",
    "mx_dequantize",
    "mx_fake_quantize",
    "mx_gemm",
    "mx_quantize",
    "nf4_dequantize",
    "nf4_gemm",
    "nf4_quantize",
    "quantize",
    "rms_norm_quantize",
    "scaled_gemm",
    "shardable",
    "swap_linears",
    "unary",
    "warm",
]

keep_old_place("quantplan.torch.functions", *(globals()[name] for name in __all__))
keep_old_place("quantplan.torch.linear", swap_linears)
watch_for_ddp()
