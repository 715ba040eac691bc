"""`quantplan.functional`, function for function, through the ops that autograd and `torch.compile` can see."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional import MxCodes, Nf4Codes, Quantized, Scales
from quantplan.functional import fields as keywords
from quantplan.torch.library import call, ops


def quantize(input: Tensor, scale: Any, zero_point: Any = None, **fields: Unpack[keywords.AffineFields]) -> Any:
    """The codes, which have no gradient."""
    return call(ops.quantize, {"input": input, "scale": scale, "zero_point": zero_point}, fields)


def dequantize(input: Tensor, scale: Any, zero_point: Any = None, **fields: Unpack[keywords.AffineFields]) -> Any:
    """The values of codes, which have no gradient."""
    return call(ops.dequantize, {"input": input, "scale": scale, "zero_point": zero_point}, fields)


def fake_quantize(input: Tensor, scale: Any, zero_point: Any = None, **fields: Unpack[keywords.AffineFields]) -> Any:
    """The gradient passes straight through to `input`, wherever that was not clamped."""
    return call(ops.fake_quantize, {"input": input, "scale": scale, "zero_point": zero_point}, fields)


def compute_scale(
    input: Tensor, scale_ub: Any = None, valid_rows: Any = None, **fields: Unpack[keywords.ScaleFields]
) -> Scales:
    """The scales, which have no gradient."""
    return Scales(*call(ops.compute_scale, {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows}, fields))


def dynamic_quantize(
    input: Tensor, scale_ub: Any = None, valid_rows: Any = None, **fields: Unpack[keywords.ScaleFields]
) -> Quantized:
    """What `compute_scale` and then `quantize` give."""
    operands = {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows}
    return Quantized(*call(ops.dynamic_quantize, operands, fields))


def gated_quantize(
    gate: Tensor, up: Tensor, scale: Any = None, scale_ub: Any = None, **fields: Unpack[keywords.GatedQuantizeFields]
) -> Quantized:
    """The codes of `activation(gate) * up`, and their scale, which is computed if none is given."""
    codes, *computed = call(ops.gated_quantize, {"gate": gate, "up": up, "scale": scale, "scale_ub": scale_ub}, fields)
    return Quantized(codes, computed[0] if computed else scale)


def mx_quantize(input: Tensor, global_scale: Any = None, **fields: Unpack[keywords.MxFields]) -> MxCodes:
    """The codes and scales of MXFP8, MXFP4 or NVFP4."""
    return MxCodes(*call(ops.mx_quantize, {"input": input, "global_scale": global_scale}, fields))


def mx_dequantize(input: Tensor, scale: Tensor, global_scale: Any = None, **fields: Unpack[keywords.MxFields]) -> Any:
    """The values of what `mx_quantize` gave."""
    return call(ops.mx_dequantize, {"input": input, "scale": scale, "global_scale": global_scale}, fields)


def unary(x: Tensor, **fields: Unpack[keywords.UnaryFields]) -> Any:
    """Every kind but `lgamma` has a gradient."""
    return call(ops.unary, {"x": x}, fields)


def gated_activation(x: Tensor, **fields: Unpack[keywords.GatedFields]) -> Any:
    """`a * g(b)` for the halves of `x`, with a gradient."""
    return call(ops.gated_activation, {"x": x}, fields)


def nf4_quantize(input: Tensor, **fields: Unpack[keywords.Nf4Fields]) -> Nf4Codes:
    """Flat NF4 codes and their `absmax`."""
    return Nf4Codes(*call(ops.nf4_quantize, {"input": input}, fields))


def nf4_dequantize(input: Tensor, absmax: Tensor, **fields: Unpack[keywords.Nf4Fields]) -> Any:
    """The weights in `shape`, or else flat."""
    return call(ops.nf4_dequantize, {"input": input, "absmax": absmax}, fields)


def nf4_gemm(
    activation: Tensor,
    weight: Tensor,
    absmax: Tensor,
    bias: Tensor | None = None,
    **fields: Unpack[keywords.Nf4GemmFields],
) -> Any:
    """`activation` and `bias` get gradients. Under autocast it runs in the lower precision, as `linear` does."""
    return call(ops.nf4_gemm, {"activation": activation, "weight": weight, "absmax": absmax, "bias": bias}, fields)


def gguf_dequantize(input: Tensor, **fields: Unpack[keywords.GgufFields]) -> Any:
    """The weights in `shape`, or else a row of them for each row of bytes."""
    return call(ops.gguf_dequantize, {"input": input}, fields)


def gguf_gemm(
    activation: Tensor, weight: Tensor, bias: Tensor | None = None, **fields: Unpack[keywords.GgufGemmFields]
) -> Any:
    """Like `nf4_gemm`, on GGUF blocks."""
    return call(ops.gguf_gemm, {"activation": activation, "weight": weight, "bias": bias}, fields)
