"""`quantplan.functional`, function for function, through the ops that autograd and `torch.compile` can see."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional import MxCodes, Nf4Codes, Quantized, Scales
from quantplan.functional import fields as keywords
from quantplan.ops import affine, dynamic, gated, gemm, gguf, microscaling, nf4
from quantplan.ops.unary import UNARY
from quantplan.torch.calls import call, warn_if_trained


def quantize(input: Tensor, scale: Any, zero_point: Any = None, **fields: Unpack[keywords.AffineFields]) -> Any:
    """The codes, which have no gradient."""
    return call(affine.QUANTIZE, {"input": input, "scale": scale, "zero_point": zero_point}, fields)


def dequantize(input: Tensor, scale: Any, zero_point: Any = None, **fields: Unpack[keywords.AffineFields]) -> Any:
    """The values of codes, which have no gradient."""
    warn_if_trained("scale", scale)
    return call(affine.DEQUANTIZE, {"input": input, "scale": scale, "zero_point": zero_point}, fields)


def fake_quantize(input: Tensor, scale: Any, zero_point: Any = None, **fields: Unpack[keywords.AffineFields]) -> Any:
    """The gradient passes straight through to `input`, wherever that was not clamped."""
    warn_if_trained("scale", scale)
    return call(affine.FAKE_QUANTIZE, {"input": input, "scale": scale, "zero_point": zero_point}, fields)


def compute_scale(
    input: Tensor, scale_ub: Any = None, valid_rows: Any = None, **fields: Unpack[keywords.ScaleFields]
) -> Scales:
    """The scales, which have no gradient."""
    return Scales(
        *call(dynamic.COMPUTE_SCALE, {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows}, fields)
    )


def dynamic_quantize(
    input: Tensor, scale_ub: Any = None, valid_rows: Any = None, **fields: Unpack[keywords.ScaleFields]
) -> Quantized:
    """What `compute_scale` and then `quantize` give."""
    operands = {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows}
    return Quantized(*call(dynamic.DYNAMIC_QUANTIZE, operands, fields))


def gated_quantize(
    gate: Tensor, up: Tensor, scale: Any = None, scale_ub: Any = None, **fields: Unpack[keywords.GatedQuantizeFields]
) -> Quantized:
    """The codes of `activation(gate) * up`, and their scale, which is computed if none is given."""
    operands = {"gate": gate, "up": up, "scale": scale, "scale_ub": scale_ub}
    codes, *computed = call(dynamic.GATED_QUANTIZE, operands, fields)
    return Quantized(codes, computed[0] if computed else scale)


def mx_quantize(input: Tensor, global_scale: Any = None, **fields: Unpack[keywords.MxFields]) -> MxCodes:
    """The codes and scales of MXFP8, MXFP4 or NVFP4."""
    return MxCodes(*call(microscaling.MX_QUANTIZE, {"input": input, "global_scale": global_scale}, fields))


def mx_dequantize(input: Tensor, scale: Tensor, global_scale: Any = None, **fields: Unpack[keywords.MxFields]) -> Any:
    """The values of what `mx_quantize` gave."""
    warn_if_trained("global_scale", global_scale)
    return call(microscaling.MX_DEQUANTIZE, {"input": input, "scale": scale, "global_scale": global_scale}, fields)


def unary(x: Tensor, **fields: Unpack[keywords.UnaryFields]) -> Any:
    """Every kind but `lgamma` has a gradient."""
    return call(UNARY, {"x": x}, fields)


def gated_activation(x: Tensor, **fields: Unpack[keywords.GatedFields]) -> Any:
    """`a * g(b)` for the halves of `x`, with a gradient."""
    return call(gated.GATED_ACTIVATION, {"x": x}, fields)


def nf4_quantize(input: Tensor, **fields: Unpack[keywords.Nf4Fields]) -> Nf4Codes:
    """Flat NF4 codes and their `absmax`."""
    return Nf4Codes(*call(nf4.NF4_QUANTIZE, {"input": input}, fields))


def nf4_dequantize(input: Tensor, absmax: Tensor, **fields: Unpack[keywords.Nf4Fields]) -> Any:
    """The weights in `shape`, or else flat."""
    warn_if_trained("absmax", absmax)
    return call(nf4.NF4_DEQUANTIZE, {"input": input, "absmax": absmax}, fields)


def nf4_gemm(
    activation: Tensor,
    weight: Tensor,
    absmax: Tensor,
    bias: Tensor | None = None,
    **fields: Unpack[keywords.Nf4GemmFields],
) -> Any:
    """`activation` and `bias` get gradients. Under autocast it runs in the lower precision, as `linear` does."""
    warn_if_trained("absmax", absmax)
    operands = {"activation": activation, "weight": weight, "absmax": absmax, "bias": bias}
    return call(gemm.NF4_GEMM, operands, fields)


def gguf_dequantize(input: Tensor, **fields: Unpack[keywords.GgufFields]) -> Any:
    """The weights in `shape`, or else a row of them for each row of bytes."""
    return call(gguf.GGUF_DEQUANTIZE, {"input": input}, fields)


def gguf_gemm(
    activation: Tensor, weight: Tensor, bias: Tensor | None = None, **fields: Unpack[keywords.GgufGemmFields]
) -> Any:
    """Like `nf4_gemm`, on GGUF blocks."""
    return call(gemm.GGUF_GEMM, {"activation": activation, "weight": weight, "bias": bias}, fields)
