"""Autograd for the ops. Scales, zero points and packed weights are constants to it, as in torch's fake quantize."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from quantplan.errors import UnsupportedError
from quantplan.ops.unary import UnaryKind
from quantplan.torch.library import LIBRARY
from quantplan_kernels.formulas.unary import KINDS

ops: Any = torch.ops.quantplan
_STAIRCASES = "sign", "step", "floor", "ceil", "round", "trunc"


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    ctx.fields = keyword_only_inputs
    ctx.save_for_backward(*inputs)


def _fake_quantize(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    return ops.fake_quantize_backward(*ctx.saved_tensors, dy, **ctx.fields), None, None


def _gated_activation(ctx: Any, dy: Tensor) -> Any:
    return ops.gated_activation_backward(*ctx.saved_tensors, dy, **ctx.fields)


def _save_one_side(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    ctx.kind = UnaryKind(keyword_only_inputs["kind"])
    saves = KINDS[ctx.kind].gradient and KINDS[ctx.kind].saves
    _save_inputs(
        ctx, (inputs[0] if saves == "x" else None, output if saves == "y" else None), keyword_only_inputs, output
    )


def _unary(ctx: Any, dy: Tensor) -> Any:
    if ctx.kind in _STAIRCASES:
        return torch.zeros_like(dy)
    return dy if ctx.kind == "frac" else ops.unary_backward(dy, *ctx.saved_tensors, **ctx.fields)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    activation, *weight, _ = inputs
    layout = {name: value for name, value in keyword_only_inputs.items() if name in ("format", "block_size")}
    ctx.k = activation.shape[-1]
    _save_inputs(ctx, tuple(weight), layout, output)


def _product(decode: Callable[..., Tensor]) -> Callable[..., Any]:
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        packed, n, dx, d_bias = ctx.saved_tensors, dy.shape[-1], None, None
        if ctx.needs_input_grad[0]:
            dx = dy @ decode(*packed, element=str(dy.dtype), shape=(n, ctx.k), **ctx.fields)
        if ctx.needs_input_grad[-1]:
            d_bias = dy.sum_to_size(n)
        return dx, *[None] * len(packed), d_bias

    return backward


def _refuse(ctx: Any, dy: Tensor) -> NoReturn:
    raise UnsupportedError("quantplan's gradients have no gradients of their own")


for _name, _backward, _save in (
    ("fake_quantize", _fake_quantize, _save_inputs),
    ("unary", _unary, _save_one_side),
    ("gated_activation", _gated_activation, _save_inputs),
    ("nf4_gemm", _product(ops.nf4_dequantize), _save_weight),
    ("gguf_gemm", _product(ops.gguf_dequantize), _save_weight),
    *((f"{name}_backward", _refuse, None) for name in ("fake_quantize", "unary", "gated_activation")),
):
    torch.library.register_autograd(f"quantplan::{_name}", _backward, setup_context=_save, lib=LIBRARY)

for _name in (
    *("quantize", "compute_scale", "dynamic_quantize", "gated_quantize", "mx_quantize", "nf4_quantize"),
    *("dequantize", "mx_dequantize", "nf4_dequantize", "gguf_dequantize"),
):
    LIBRARY.impl(_name, torch.library.fallthrough_kernel, "Autograd")
