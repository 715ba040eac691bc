"""torch's and FBGEMM's functions under their own names, with their arguments and the shapes of their results.

`docs/migrating.md` lists where results differ on purpose.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.functions import compute_scale, dynamic_quantize, fake_quantize, gated_quantize, quantize
from quantplan.torch.library import call, ops

__all__ = [
    "fake_quantize_per_channel_affine",
    "fake_quantize_per_tensor_affine",
    "get_fp8_per_tensor_scale",
    "per_tensor_dynamic_quantize_i8",
    "per_tensor_quantize_i8",
    "quantize_fp8_per_col",
    "quantize_fp8_per_row",
    "quantize_fp8_per_tensor",
    "quantize_fp8_per_tensor_fixed_scale",
    "silu_mul_quantize_i8",
]

_E4M3 = torch.float8_e4m3fn
_WIDEST_CODE = 2**24


class _MaskedProduct(torch.autograd.Function):
    """torch's gradient is `dy` times the mask, which differs from choosing between `dy` and 0 in -0 and NaN."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, scale: Any, zero_point: Any, fields: dict[str, Any]) -> Any:
        given = {"input": input, "scale": scale, "zero_point": zero_point}
        ctx.fields, ctx.numbers = fields, {name: one for name, one in given.items() if not isinstance(one, Tensor)}
        ctx.save_for_backward(*(one if isinstance(one, Tensor) else None for one in given.values()))
        return fake_quantize(input, scale, zero_point, **fields)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        input, scale, zero_point = (None if one is None else one.detach() for one in ctx.saved_tensors)
        operands = {"input": input, "scale": scale, "zero_point": zero_point, "d_output": torch.ones_like(dy)}
        return dy * call(ops.fake_quantize_backward, {**operands, **ctx.numbers}, ctx.fields), None, None, None


def _as_torch_does(input: Tensor, scale: Any, zero_point: Any, low: int, high: int, **fields: Any) -> Any:
    codes = {"quantized": "i32", "q_min": max(low, -_WIDEST_CODE), "q_max": min(high, _WIDEST_CODE)}
    return _MaskedProduct.apply(input, scale, zero_point, {**codes, "division": "reciprocal", **fields})  # type: ignore[no-untyped-call]


def fake_quantize_per_tensor_affine(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Any:
    return _as_torch_does(input, scale, zero_point, quant_min, quant_max)


def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Any:
    return _as_torch_does(input, scale, zero_point, quant_min, quant_max, axis=axis)


def per_tensor_quantize_i8(X: Tensor, scale: float) -> Any:
    """Flat codes."""
    return quantize(X.reshape(-1), scale, division="reciprocal")


def per_tensor_dynamic_quantize_i8(X: Tensor) -> tuple[Tensor, Tensor]:
    """Flat codes, and a scale of `X`'s type with no axes."""
    codes, scale, _ = dynamic_quantize(X.reshape(-1), scale_element=X.dtype, division="reciprocal")
    return codes, scale


def silu_mul_quantize_i8(X1: Tensor, X2: Tensor, scale: float) -> Any:
    return gated_quantize(X1, X2, scale, division="reciprocal").codes


def get_fp8_per_tensor_scale(input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None) -> Any:
    """Here `bs` counts along the first axis."""
    rows = input.reshape(input.shape[0], prod(input.shape[1:]))
    return compute_scale(rows, scale_ub, bs, quantized=_E4M3).scale.float().reshape(1)


def quantize_fp8_per_tensor_fixed_scale(input: Tensor, scale: Tensor, bs: Tensor | None = None) -> Any:
    """`bs` has no effect."""
    return quantize(input, scale, quantized=_E4M3)


def quantize_fp8_per_tensor(input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None) -> list[Tensor]:
    """Here `bs` counts rows of the last axis."""
    codes, scale, _ = dynamic_quantize(input, scale_ub, bs, quantized=_E4M3)
    return [codes, scale.float().reshape(1)]


def quantize_fp8_per_row(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None, output_dtype: torch.dtype | None = None
) -> list[Tensor]:
    """`bs` has no effect."""
    if output_dtype not in (None, _E4M3, torch.float8_e5m2):
        raise InvalidProblemError(f"output_dtype: expected float8_e4m3fn or float8_e5m2, got {output_dtype}")
    codes, scale, _ = dynamic_quantize(input, scale_ub, kind="per_token", quantized=output_dtype or _E4M3)
    return [codes, scale.float()]


def quantize_fp8_per_col(input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None) -> list[Tensor]:
    """The scales have the shape of all but the first axis. `bs` has no effect."""
    rows = input.reshape(input.shape[0], prod(input.shape[1:]))
    codes, scale, _ = dynamic_quantize(rows, scale_ub, axis=1, quantized=_E4M3)
    return [codes.view(input.shape), scale.float().view(input.shape[1:])]
