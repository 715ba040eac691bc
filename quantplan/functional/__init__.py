"""Every op in one call, on NumPy, torch or CuPy arrays. Results are of the first operand's kind, on its device.

Operands come first, and the descriptor's fields are keywords. `element` and `shape` are the first operand's where it
holds floats; a decoder gives f32 unless told an `element`. Without a `kind`, an `axis` means `per_channel`, a
`group_size` `per_group`, a `block_shape` `per_block`, and none of them `per_tensor`.

`out` takes the results in place of new arrays, and is a tuple where they are. `preference` limits the choice of kernel;
unless it says otherwise, a call has at most 256 MiB of workspace.
"""

from quantplan.functional.activations import gated_activation, unary
from quantplan.functional.affine import (
    Quantized,
    Scales,
    compute_scale,
    dequantize,
    dynamic_quantize,
    fake_quantize,
    gated_quantize,
    quantize,
)
from quantplan.functional.gemm import affine_gemm, gguf_gemm, mx_gemm, nf4_gemm
from quantplan.functional.gguf import gguf_dequantize, gguf_quantize
from quantplan.functional.microscaling import MxCodes, mx_dequantize, mx_fake_quantize, mx_quantize
from quantplan.functional.nf4 import Nf4Codes, nf4_dequantize, nf4_quantize
from quantplan.functional.normalization import Normalized, rms_norm_quantize
from quantplan.functional.scaled import scaled_gemm

__all__ = [
    "MxCodes",
    "Nf4Codes",
    "Normalized",
    "Quantized",
    "Scales",
    "affine_gemm",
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
    "unary",
]
