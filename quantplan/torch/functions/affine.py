"""Affine codes, with scales that are given or computed."""

from typing import Any, Unpack

from torch import Tensor

from quantplan.functional.affine import (
    AffineFields,
    DynamicQuantizeFields,
    FakeQuantizeFields,
    GatedQuantizeFields,
    Quantized,
    QuantizeFields,
    ScaleFields,
    Scales,
)
from quantplan.ops import affine, dynamic
from quantplan.torch.dispatch.calls import call, warn_if_trained


def quantize(
    input: Tensor, scale: Any, zero_point: Any = None, *, seed: Any = None, **fields: Unpack[QuantizeFields]
) -> Any:
    """The codes, which have no gradient."""
    return call(affine.QUANTIZE, {"input": input, "scale": scale, "zero_point": zero_point, "seed": seed}, fields)


def dequantize(input: Tensor, scale: Any, zero_point: Any = None, **fields: Unpack[AffineFields]) -> Any:
    """The values of codes, which have no gradient."""
    warn_if_trained("scale", scale)
    return call(affine.DEQUANTIZE, {"input": input, "scale": scale, "zero_point": zero_point}, fields)


def fake_quantize(input: Tensor, scale: Any, zero_point: Any = None, **fields: Unpack[FakeQuantizeFields]) -> Any:
    """The gradient passes straight through to `input`, wherever that was not clamped.

    With `learnable=True`, `scale` and a `zero_point` of floats get gradients too.
    """
    if not fields.get("learnable"):
        warn_if_trained("scale", scale)
    return call(affine.FAKE_QUANTIZE, {"input": input, "scale": scale, "zero_point": zero_point}, fields)


def compute_scale(input: Tensor, scale_ub: Any = None, valid_rows: Any = None, **fields: Unpack[ScaleFields]) -> Scales:
    """The scales, which have no gradient."""
    return Scales(
        *call(dynamic.COMPUTE_SCALE, {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows}, fields)
    )


def dynamic_quantize(
    input: Tensor,
    scale_ub: Any = None,
    valid_rows: Any = None,
    *,
    seed: Any = None,
    **fields: Unpack[DynamicQuantizeFields],
) -> Quantized:
    """What `compute_scale` and then `quantize` give."""
    operands = {"input": input, "scale_ub": scale_ub, "valid_rows": valid_rows, "seed": seed}
    return Quantized(*call(dynamic.DYNAMIC_QUANTIZE, operands, fields))


def gated_quantize(
    gate: Tensor, up: Tensor, scale: Any = None, scale_ub: Any = None, **fields: Unpack[GatedQuantizeFields]
) -> Quantized:
    """The codes of `activation(gate) * up`, and their scale, which is computed if none is given."""
    operands = {"gate": gate, "up": up, "scale": scale, "scale_ub": scale_ub}
    codes, *computed = call(dynamic.GATED_QUANTIZE, operands, fields)
    return Quantized(codes, computed[0] if computed else scale)
