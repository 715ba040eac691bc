"""quantplan in PyTorch: the functions of `quantplan.functional` with autograd and `torch.compile`, and modules."""

from quantplan.torch import compat
from quantplan.torch.formats.affine import AffineLinear
from quantplan.torch.formats.gguf import GgufLinear
from quantplan.torch.formats.mx import MxLinear
from quantplan.torch.formats.nf4 import Nf4Linear
from quantplan.torch.formats.scaled import ScaledLinear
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
from quantplan.torch.integrations.averaging import watch_for_averaging
from quantplan.torch.integrations.ddp import watch_for_ddp
from quantplan.torch.integrations.peft import watch_for_adapters
from quantplan.torch.integrations.saving import watch_for_transformers
from quantplan.torch.integrations.sharding import shardable
from quantplan.torch.nn.activations import quantize_activations
from quantplan.torch.nn.embedding import PackedEmbedding
from quantplan.torch.nn.experts import PackedExperts
from quantplan.torch.nn.linear import PackedLinear
from quantplan.torch.nn.swapping import swap_linears
from quantplan.torch.nn.warming import warm
from quantplan.torch.qat.fake_quantize import FakeQuantize
from quantplan.torch.qat.linear import FakeQuantizedLinear
from quantplan.torch.weights.packed_weight import PackedWeight
from quantplan.torch.weights.product import packed_linear

__all__ = [
    "AffineLinear",
    "FakeQuantize",
    "FakeQuantizedLinear",
    "GgufLinear",
    "MxLinear",
    "Nf4Linear",
    "PackedEmbedding",
    "PackedExperts",
    "PackedLinear",
    "PackedWeight",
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
    "packed_linear",
    "quantize",
    "quantize_activations",
    "rms_norm_quantize",
    "scaled_gemm",
    "shardable",
    "swap_linears",
    "unary",
    "warm",
]

watch_for_averaging()
watch_for_ddp()
watch_for_adapters()
watch_for_transformers()
