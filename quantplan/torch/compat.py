"""torch's and FBGEMM's functions under their own names, with their arguments and the shapes of their results.

`docs/migrating.md` lists where results differ on purpose.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from quantplan.ops.affine import FAKE_QUANTIZE, FAKE_QUANTIZE_BACKWARD
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.dispatch.autograd import with_gradient_times
from quantplan.torch.dispatch.calls import call, warn_if_trained
from quantplan.torch.dispatch.library import dispatch
from quantplan.torch.functions.affine import compute_scale, dynamic_quantize, fake_quantize, gated_quantize, quantize

__all__ = [
    "_fake_quantize_learnable_per_channel_affine",
    "_fake_quantize_learnable_per_tensor_affine",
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

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, scale: Any, zero_point: Any, low: int, high: int, axis: int | None) -> Any:
        operands = {"input": input, "scale": scale, "zero_point": zero_point}
        return dispatch(FAKE_QUANTIZE, operands, _fields(low, high, axis))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        given = {"input": inputs[0], "scale": inputs[1], "zero_point": inputs[2]}
        ctx.fields = _fields(*inputs[3:])
        ctx.numbers = {name: one for name, one in given.items() if not isinstance(one, Tensor)}
        ctx.save_for_backward(*(one if isinstance(one, Tensor) else None for one in given.values()))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        input, scale, zero_point = (None if one is None else one.detach() for one in ctx.saved_tensors)
        operands = {"input": input, "scale": scale, "zero_point": zero_point, "d_output": torch.ones_like(dy)}
        return dy * call(FAKE_QUANTIZE_BACKWARD, {**operands, **ctx.numbers}, ctx.fields), *[None] * 5


def _fields(low: int, high: int, axis: int | None) -> dict[str, Any]:
    codes = {"quantized": "i32", "q_min": max(low, -_WIDEST_CODE), "q_max": min(high, _WIDEST_CODE)}
    return {**codes, "division": "reciprocal", "axis": axis}


def _as_torch_does(input: Tensor, scale: Any, zero_point: Any, low: int, high: int, axis: int | None = None) -> Any:
    """The result lies in memory as the input does, such as channels last."""
    if axis is not None and not -input.ndim <= axis < input.ndim:
        raise InvalidProblemError(f"input: expected an axis {axis}, got shape {(*input.shape,)}")
    warn_if_trained("scale", scale)
    apply: Any = _MaskedProduct.apply
    if input.is_contiguous():
        return apply(input, scale, zero_point, low, high, axis)
    order = [*torch.empty_like(input, device="meta").dim_order()]
    axis = None if axis is None else order.index(axis % input.ndim)
    result = apply(input.permute(order), scale, zero_point, low, high, axis)
    return result.permute([order.index(one) for one in range(input.ndim)])


def _rows(input: Tensor) -> Tensor:
    if not input.ndim:
        raise InvalidProblemError("input: expected a tensor with at least one axis")
    return input.reshape(input.shape[0], prod(input.shape[1:]))


def _noise(input: Tensor, stochastic_rounding: bool) -> Any:
    """The keywords for it, with a seed from torch's generator."""
    return (
        {"rounding": "stochastic", "seed": torch.randint(2**62, (), device=input.device)} if stochastic_rounding else {}
    )


def _fake_quantize_learnable_per_tensor_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int, grad_factor: float = 1.0
) -> Any:
    learnt = (with_gradient_times(one, grad_factor) for one in (scale, zero_point))
    return fake_quantize(input, *learnt, learnable=True, **_fields(quant_min, quant_max, None))


def _fake_quantize_learnable_per_channel_affine(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> Any:
    learnt = (with_gradient_times(one, grad_factor) for one in (scale, zero_point))
    return fake_quantize(input, *learnt, learnable=True, **_fields(quant_min, quant_max, axis))


def fake_quantize_per_tensor_affine(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Any:
    return _as_torch_does(input, scale, zero_point, quant_min, quant_max)


def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Any:
    return _as_torch_does(input, scale, zero_point, quant_min, quant_max, axis)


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
    return compute_scale(_rows(input), scale_ub, bs, quantized=_E4M3).scale.float().reshape(1)


def quantize_fp8_per_tensor_fixed_scale(
    input: Tensor,
    scale: Tensor,
    bs: Tensor | None = None,
    stochastic_rounding: bool = False,
    *,
    stochatic_rounding: bool = False,
) -> Any:
    """`bs` has no effect. The last keyword is spelt as FBGEMM's schema has it."""
    return quantize(input, scale, quantized=_E4M3, **_noise(input, stochastic_rounding or stochatic_rounding))


def quantize_fp8_per_tensor(
    input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None, stochastic_rounding: bool = False
) -> list[Tensor]:
    """Here `bs` counts rows of the last axis."""
    codes, scale, _ = dynamic_quantize(input, scale_ub, bs, quantized=_E4M3, **_noise(input, stochastic_rounding))
    return [codes, scale.float().reshape(1)]


def quantize_fp8_per_row(
    input: Tensor,
    bs: Tensor | None = None,
    scale_ub: Tensor | None = None,
    output_dtype: torch.dtype | None = None,
    stochastic_rounding: bool = False,
) -> list[Tensor]:
    """`bs` has no effect."""
    if output_dtype not in (None, _E4M3, torch.float8_e5m2):
        raise InvalidProblemError(f"output_dtype: expected float8_e4m3fn or float8_e5m2, got {output_dtype}")
    codes, scale, _ = dynamic_quantize(
        input, scale_ub, kind="per_token", quantized=output_dtype or _E4M3, **_noise(input, stochastic_rounding)
    )
    return [codes, scale.float()]


def quantize_fp8_per_col(input: Tensor, bs: Tensor | None = None, scale_ub: Tensor | None = None) -> list[Tensor]:
    """The scales have the shape of all but the first axis. `bs` has no effect."""
    codes, scale, _ = dynamic_quantize(_rows(input), scale_ub, axis=1, quantized=_E4M3)
    return [codes.view(input.shape), scale.float().view(input.shape[1:])]
