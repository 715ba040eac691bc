"""Multiplying by a `PackedWeight`."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from quantplan.core.plan import Descriptor
from quantplan.interop import torch_private
from quantplan.ops.gemm.problem import token_buckets
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.dispatch.autograd import sum_rows
from quantplan.torch.dispatch.calls import call, may_autocast
from quantplan.torch.dispatch.eager import Route
from quantplan.torch.dispatch.library import autocast
from quantplan.torch.weights.format import Format
from quantplan.torch.weights.packed_weight import PackedWeight


def packed_linear(
    input: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    expert_ids: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`input @ weight.T + bias`, as the layer that holds `weight` computes it. A stack needs `expert_ids`.

    `out` may be some columns of a wider tensor. As with torch's own `out`, nothing may then require grad.
    """
    if not isinstance(weight, PackedWeight):
        raise InvalidProblemError(f"weight: expected a PackedWeight, such as layer.packed, got {type(weight).__name__}")
    if (expert_ids is None) is not (len(weight.shape) == 2):
        raise InvalidProblemError(f"expert_ids: expected {'some' if expert_ids is None else 'None'} for {weight}")
    if weight.format.quantizer is None:
        return _gemm(weight, {"activation": input, "bias": bias, "expert_ids": expert_ids}, {}, out)
    if input.shape[-1:] != weight.shape[-1:]:
        raise InvalidProblemError(f"input: expected {weight.shape[-1]} features, got shape {tuple(input.shape)}")
    input, planes = input if out is not None else autocast("cuda" if input.is_cuda else "cpu", input), {**weight.planes}
    if expert_ids is not None and "activation_scale" in planes:
        own = expert_ids.clamp(0, weight.shape[0] - 1)
        planes = {name: plane[own] if name.startswith("activation") else plane for name, plane in planes.items()}
        input = input.unsqueeze(-2).expand(*own.shape, -1) if input.dim() == own.dim() else input
    arguments: Any = _Form(weight), input, bias, expert_ids, *planes.values()
    needs_grad = torch.is_grad_enabled() and input.requires_grad
    if out is not None and needs_grad:
        raise InvalidProblemError("out: expected None, as the input requires grad")
    if out is None and torch_private.is_transforming():
        apply: Any = torch.compiler.disable(_WithTangent.apply) if is_dynamo_compiling() else _WithTangent.apply
        return apply(*arguments)
    return _StraightThrough.apply(*arguments) if needs_grad else _quantized_gemm(*arguments, out=out)  # type: ignore[no-untyped-call]


def _gemm(weight: PackedWeight, operands: Mapping[str, Any], fields: Mapping[str, Any], out: Any = None) -> Any:
    return call(
        weight.format.op, {**weight.planes, **operands}, {**_fields(weight.format, weight.shape), **fields}, out
    )


def _fields(format: Format, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"n": shape[-2], "k": shape[-1], **format.gemm_fields()}


class _Form:
    """A weight less its planes, which autograd must be shown one by one."""

    def __init__(self, weight: PackedWeight) -> None:
        self.format, self.shape, self.names = weight.format, weight.shape, [*weight.planes]
        quantizer: Any = weight.format.quantizer
        self.quantizer = quantizer.for_experts() if len(weight.shape) == 3 else quantizer

    def holding(self, planes: Any) -> PackedWeight:
        return PackedWeight(self.format, self.shape, dict(zip(self.names, planes, strict=True)))


def _quantized_gemm(form: _Form, input: Tensor, bias: Any, ids: Any, *planes: Tensor, out: Any = None) -> Any:
    weight = form.holding(planes)
    operands = {**form.quantizer.quantize(input, weight.planes), "bias": bias, "expert_ids": ids}
    return _gemm(weight, operands, {"element": input.dtype, "activation_kind": form.quantizer.kind}, out)


class _StraightThrough(torch.autograd.Function):
    """A product whose input is quantized has the gradients of a dense layer with the weight's values."""

    generate_vmap_rule = True

    @staticmethod
    def forward(form: _Form, input: Tensor, bias: Any, ids: Any, *planes: Tensor) -> Any:
        return _quantized_gemm(form, input, bias, ids, *planes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.form, input, _, *constants = inputs
        ctx.axes = input.dim()
        ctx.save_for_backward(None if ctx.form.quantizer.dynamic else input, *constants)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        input, ids, *planes = ctx.saved_tensors
        weight, dx = ctx.form.holding(planes), None
        if ctx.needs_input_grad[1]:
            dx = _gemm(weight.format.weight_only(weight), {"activation": dy, "expert_ids": ids}, {"transposed": True})
            dx = ctx.form.quantizer.mask(dx if dx.dim() == ctx.axes else dx.sum(-2), input, weight.planes)
        d_bias = sum_rows(dy, ids, weight.shape[0]) if ctx.needs_input_grad[2] else None
        return None, dx, d_bias, None, *[None] * len(planes)


class _WithTangent(_StraightThrough):
    """The same for `torch.func` and forward mode. The compiler refuses a function that has a `jvp`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _StraightThrough.setup_context(ctx, inputs, output)
        ctx.save_for_forward(inputs[1], *inputs[3:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        (input, ids, *planes), (_, of_input, of_bias, *_) = ctx.saved_tensors, tangents
        weight = ctx.form.holding(planes)
        of_input = ctx.form.quantizer.mask(of_input, input, weight.planes)
        return packed_linear(of_input, weight.format.weight_only(weight), of_bias, expert_ids=ids)


def plain_product(
    format: Format, shape: tuple[int, ...], vet: Callable[[Mapping[str, Any]], None]
) -> Callable[[dict[str, Any]], Any]:
    """Return a quicker `packed_linear` for calls that nothing is watching. It takes over a dict of the GEMM's inputs.

    It gives `None` for a call that it cannot serve.
    """
    if (quantizer := format.quantizer) is None:
        return Route(format.op, _fields(format, shape), vet).call
    quantize = Route(quantizer.op, quantizer.fields).run
    gemm = cache(lambda dtype: Route(format.op, {"element": dtype, **_fields(format, shape)}, vet).run)

    def product(operands: dict[str, Any]) -> Any:
        input = operands["activation"]
        if torch.is_grad_enabled() or may_autocast() or len(shape) == 3 or input.shape[-1:] != shape[-1:]:
            return None
        done = {"input": input, "scale": operands["activation_scale"], "zero_point": operands["activation_zero_point"]}
        done |= quantize(done)
        operands["activation_scale"], operands["activation_zero_point"] = done["scale"], done["zero_point"]
        operands["activation"] = done["output"]
        return gemm(input.dtype)(operands)["output"]

    return product


def descriptors(weight: PackedWeight, tokens: int, dtype: torch.dtype, **routing: Any) -> Iterator[Descriptor[Any]]:
    """Yield all that a product can call for up to so many tokens, forward and backward."""
    experts, floats = weight.shape[0] if routing else None, weight.format.weight_only(weight)
    sizes = {"element": dtype, "m": tokens, "variable_m": True, "experts": experts, **routing}
    backward = sizes | {"transposed": True, "shared_activation": not experts}
    yield floats.format.op.descriptor(**_fields(floats.format, floats.shape), **backward)
    if quantizer := _Form(weight).quantizer if weight.format.quantizer else None:
        sizes["activation_kind"] = quantizer.kind
        sizes["shared_activation"] = not experts or (routing["shared_activation"] and quantizer.dynamic)
        for m in token_buckets(tokens * routing.get("top_k", 1)):
            yield from quantizer.descriptors((m, weight.shape[-1]), dtype)
    yield weight.format.op.descriptor(**_fields(weight.format, weight.shape) | sizes)
