"""Every op in one call, on NumPy, torch or CuPy arrays. Results are of the first operand's kind, on its device.

Operands come first, and the descriptor's fields are keywords. `element` and `shape` are the first operand's where it
holds floats; a decoder gives f32 unless told an `element`. Without a `kind`, an `axis` means `per_channel`, a
`group_size` `per_group`, a `block_shape` `per_block`, and none of them `per_tensor`.

`out` takes the results in place of new arrays, and is a tuple where they are. `preference` limits the choice of kernel;
unless it says otherwise, a call has at most 256 MiB of workspace.
"""

from typing import Any, NamedTuple, Unpack

from quantplan.core.sku import PlanPreference
from quantplan.functional import fields as keywords
from quantplan.functional.calls import call
from quantplan.ops import affine, dynamic, gated, gemm, gguf, microscaling, nf4
from quantplan.ops.unary import UNARY

__all__ = [
    "MxCodes",
    "Nf4Codes",
    "Quantized",
    "Scales",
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
    "unary",
]


class Scales(NamedTuple):
    """Computed scales, with zero points if they are asymmetric."""

    scale: Any
    zero_point: Any = None


class Quantized(NamedTuple):
    """Codes, and what `dequantize` needs beside them."""

    codes: Any
    scale: Any
    zero_point: Any = None


class MxCodes(NamedTuple):
    """Codes, and a byte of scale for each group."""

    codes: Any
    scale: Any


class Nf4Codes(NamedTuple):
    """Flat codes, and each block's largest magnitude."""

    codes: Any
    absmax: Any


def quantize(
    input: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.AffineFields],
) -> Any:
    """The codes: s8 unless `quantized` says otherwise, and two to a u8 for s4 and u4."""
    operands = {"input": input, "scale": scale, "zero_point": zero_point}
    return call(affine.QUANTIZE, operands, fields, out, preference)["output"]


def dequantize(
    input: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.AffineFields],
) -> Any:
    """The values of codes. `quantized` is their own type, so it need only be given for s4 and u4."""
    operands = {"input": input, "scale": scale, "zero_point": zero_point}
    return call(affine.DEQUANTIZE, operands, fields, out, preference)["output"]


def fake_quantize(
    input: Any,
    scale: Any,
    zero_point: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.AffineFields],
) -> Any:
    """The values that the codes of `input` stand for."""
    operands = {"input": input, "scale": scale, "zero_point": zero_point}
    return call(affine.FAKE_QUANTIZE, operands, fields, out, preference)["output"]


def compute_scale(
    input: Any,
    scale_ub: Any = None,
    valid_rows: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.ScaleFields],
) -> Scales:
    """The scale of each block, and its zero point if `mode` is asymmetric."""
    operands = {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows}
    done = call(dynamic.COMPUTE_SCALE, operands, fields, out, preference)
    return Scales(done["scale"], done.get("zero_point"))


def dynamic_quantize(
    input: Any,
    scale_ub: Any = None,
    valid_rows: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.ScaleFields],
) -> Quantized:
    """What `compute_scale` and then `quantize` give."""
    operands = {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows}
    done = call(dynamic.DYNAMIC_QUANTIZE, operands, fields, out, preference)
    return Quantized(done["output"], done["scale"], done.get("zero_point"))


def gated_quantize(
    gate: Any,
    up: Any,
    scale: Any = None,
    scale_ub: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.GatedQuantizeFields],
) -> Quantized:
    """The codes of `activation(gate) * up`, and their scale, which is computed if none is given."""
    operands = {"gate": gate, "up": up, "scale": scale, "scale_ub": scale_ub}
    done = call(dynamic.GATED_QUANTIZE, operands, fields, out, preference)
    return Quantized(done["output"], done["scale"])


def mx_quantize(
    input: Any,
    global_scale: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.MxFields],
) -> MxCodes:
    """The codes and scales of MXFP8, MXFP4 or NVFP4."""
    done = call(microscaling.MX_QUANTIZE, {"input": input, "global_scale": global_scale}, fields, out, preference)
    return MxCodes(done["output"], done["scale"])


def mx_dequantize(
    input: Any,
    scale: Any,
    global_scale: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.MxFields],
) -> Any:
    """The values of what `mx_quantize` gave."""
    operands = {"input": input, "scale": scale, "global_scale": global_scale}
    return call(microscaling.MX_DEQUANTIZE, operands, fields, out, preference)["output"]


def unary(
    x: Any, *, out: Any = None, preference: PlanPreference | None = None, **fields: Unpack[keywords.UnaryFields]
) -> Any:
    """The function `kind` of each element."""
    return call(UNARY, {"x": x}, fields, out, preference)["y"]


def gated_activation(
    x: Any, *, out: Any = None, preference: PlanPreference | None = None, **fields: Unpack[keywords.GatedFields]
) -> Any:
    """`a * g(b)`, for the halves `a` and `b` of `x` along `axis`."""
    return call(gated.GATED_ACTIVATION, {"x": x}, fields, out, preference)["y"]


def nf4_quantize(
    input: Any, *, out: Any = None, preference: PlanPreference | None = None, **fields: Unpack[keywords.Nf4Fields]
) -> Nf4Codes:
    """Flat NF4 codes and their `absmax`, as bitsandbytes stores them."""
    done = call(nf4.NF4_QUANTIZE, {"input": input}, fields, out, preference)
    return Nf4Codes(done["output"], done["absmax"])


def nf4_dequantize(
    input: Any,
    absmax: Any,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.Nf4Fields],
) -> Any:
    """The weights in `shape`, or else flat and two for each byte."""
    return call(nf4.NF4_DEQUANTIZE, {"input": input, "absmax": absmax}, fields, out, preference)["output"]


def nf4_gemm(
    activation: Any,
    weight: Any,
    absmax: Any,
    bias: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.Nf4GemmFields],
) -> Any:
    """`activation @ weight.T + bias`, with any leading axes. `n` follows from the size of `weight`."""
    operands = {"activation": activation, "weight": weight, "absmax": absmax, "bias": bias}
    return call(gemm.NF4_GEMM, operands, fields, out, preference)["output"]


def gguf_dequantize(
    input: Any, *, out: Any = None, preference: PlanPreference | None = None, **fields: Unpack[keywords.GgufFields]
) -> Any:
    """The weights in `shape`, or else a row of them for each row of bytes, as `gguf.GGUFReader` gives those."""
    return call(gguf.GGUF_DEQUANTIZE, {"input": input}, fields, out, preference)["output"]


def gguf_gemm(
    activation: Any,
    weight: Any,
    bias: Any = None,
    *,
    out: Any = None,
    preference: PlanPreference | None = None,
    **fields: Unpack[keywords.GgufGemmFields],
) -> Any:
    """`activation @ weight.T + bias`, with any leading axes. `n` follows from the size of `weight`."""
    operands = {"activation": activation, "weight": weight, "bias": bias}
    return call(gemm.GGUF_GEMM, operands, fields, out, preference)["output"]
