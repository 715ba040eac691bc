"""Multiplying by a `PackedWeight`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from quantplan.core.op import Fields
from quantplan.core.plan import Descriptor
from quantplan.functional.gemm import ProductFields
from quantplan.interop import torch_private
from quantplan.ops.gated import GATED_ACTIVATION
from quantplan.ops.gemm.problem import token_buckets
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch.dispatch.autograd import sum_rows
from quantplan.torch.dispatch.calls import call, may_autocast
from quantplan.torch.dispatch.eager import Route
from quantplan.torch.dispatch.library import autocast
from quantplan.torch.weights.packed_weight import PackedWeight
from quantplan.torch.weights.requantizing import (
    RequantizedProduct,
    fewest_tokens,
    input_gradient,
    quantizer_of,
    quantizing,
    requantized_linear,
)

_PRODUCT_FIELDS = (*ProductFields.__annotations__,)


def packed_linear(
    input: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    expert_ids: Tensor | None = None,
    routing_weights: Tensor | None = None,
    out: Tensor | None = None,
    **fields: Unpack[ProductFields],
) -> Any:
    """`input @ weight.T + bias`, as the layer that holds `weight` computes it. A stack needs `expert_ids`.

    `routing_weights` and the `fields` are as for the GEMMs. `out` may be some columns of a wider tensor. As with
    torch's own `out`, nothing may then require grad.
    """
    if not isinstance(weight, PackedWeight):
        raise InvalidProblemError(f"weight: expected a PackedWeight, such as layer.packed, got {type(weight).__name__}")
    if (expert_ids is None) is not (len(weight.shape) == 2):
        raise InvalidProblemError(f"expert_ids: expected {'some' if expert_ids is None else 'None'} for {weight}")
    _check_fields(fields)
    operands = {"bias": bias, "expert_ids": expert_ids, "routing_weights": routing_weights}
    if weight.format.quantizer is None and weight.activations is None:
        return _gemm(weight, {"activation": input, **operands}, fields, out)
    if input.shape[-1:] != weight.shape[-1:]:
        raise InvalidProblemError(f"input: expected {weight.shape[-1]} features, got shape {tuple(input.shape)}")
    input, planes = input if out is not None else autocast("cuda" if input.is_cuda else "cpu", input), {**weight.planes}
    if expert_ids is not None and "activation_scale" in planes:
        own = expert_ids.clamp(0, weight.shape[0] - 1)
        planes = {name: plane[own] if name.startswith("activation") else plane for name, plane in planes.items()}
        input = input.unsqueeze(-2).expand(*own.shape, -1) if input.dim() == own.dim() else input
    needs_grad = torch.is_grad_enabled() and any(
        one is not None and one.requires_grad for one in (input, bias, routing_weights)
    )
    if out is not None and needs_grad:
        raise InvalidProblemError("out: expected None, as a tensor requires grad")
    is_transforming = out is None and torch_private.is_transforming()
    if not (needs_grad or is_transforming):
        return _quantized_gemm(_Form(weight).holding(planes.values()), input, operands, fields, out)
    apply: Any = _WithTangent.apply if is_transforming else _StraightThrough.apply
    apply = torch.compiler.disable(apply) if is_transforming and is_dynamo_compiling() else apply
    return _finish_apart(apply(_Form(weight), input, bias, expert_ids, *planes.values()), weight, operands, fields)


def _check_fields(fields: Fields) -> None:
    for name in fields:
        if name not in _PRODUCT_FIELDS:
            raise InvalidProblemError(f"{name}: expected one of {', '.join(_PRODUCT_FIELDS)}")


def _finish_apart(sums: Tensor, weight: PackedWeight, operands: Mapping[str, Any], fields: Fields) -> Any:
    """Apply the gate and add up the experts in ops of their own, which autograd can follow."""
    if fields.get("gated"):
        gate = {name: fields[name] for name in ("gate", "alpha", "limit") if name in fields}
        sums = call(GATED_ACTIVATION, {"x": sums}, {"kind": fields["gated"], **gate})
    if (weights := operands["routing_weights"]) is None:
        return sums
    exists = (operands["expert_ids"] >= 0) & (operands["expert_ids"] < weight.shape[0])
    return (sums * weights.float().where(exists, 0).unsqueeze(-1)).sum(-2).to(sums.dtype)


def _gemm(weight: PackedWeight, operands: Mapping[str, Any], fields: Mapping[str, Any], out: Any = None) -> Any:
    return call(weight.format.op, {**weight.planes, **operands}, {**weight.gemm_fields, **fields}, out)


def _quantizer(weight: PackedWeight) -> Any:
    """Return what quantizes the input of a product that has one."""
    quantizer: Any = quantizer_of(weight.activations) if weight.activations else weight.format.quantizer
    return quantizer.for_experts() if len(weight.shape) == 3 else quantizer


class _Form:
    """A weight less its planes, which autograd must be shown one by one."""

    def __init__(self, weight: PackedWeight) -> None:
        self.format, self.shape, self.names = weight.format, weight.shape, [*weight.planes]
        self.activations, self.quantizer = weight.activations, _quantizer(weight)

    def holding(self, planes: Any) -> PackedWeight:
        return PackedWeight(
            self.format, self.shape, dict(zip(self.names, planes, strict=True)), activations=self.activations
        )


def _quantized_gemm(
    weight: PackedWeight, input: Tensor, operands: Mapping[str, Any], fields: Fields, out: Any = None
) -> Any:
    if weight.activations:
        result = requantized_linear(input, weight, operands, fields)
        if out is not None and (out.shape, out.dtype) != (result.shape, result.dtype):
            raise InvalidProblemError(
                f"out: expected {result.dtype} of shape {tuple(result.shape)}, got {out.dtype} of {tuple(out.shape)}"
            )
        return result if out is None else out.copy_(result)
    quantizer = _quantizer(weight)
    fields = {**fields, "element": input.dtype, "activation_kind": quantizer.kind}
    return _gemm(weight, {**quantizer.quantize(input, weight.planes), **operands}, fields, out)


class _StraightThrough(torch.autograd.Function):
    """A product whose input is quantized has the gradients of a dense layer with the weight's values."""

    generate_vmap_rule = True

    @staticmethod
    def forward(form: _Form, input: Tensor, bias: Any, ids: Any, *planes: Tensor) -> Any:
        return _quantized_gemm(form.holding(planes), input, {"bias": bias, "expert_ids": ids}, {})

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
            if weight.activations:
                dx = input_gradient(dy, weight, ids)
            else:
                dx = _gemm(
                    weight.format.weight_only(weight), {"activation": dy, "expert_ids": ids}, {"transposed": True}
                )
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
        return packed_linear(of_input, _with_floats(weight), of_bias, expert_ids=ids)


def _with_floats(weight: PackedWeight) -> PackedWeight:
    """Return the same values, in a weight that leaves its input as it is."""
    return replace(weight.format.weight_only(weight), activations=None)


def plain_product(
    weight: PackedWeight, fields: Fields, vet: Callable[[Mapping[str, Any]], None]
) -> Callable[[dict[str, Any]], Any]:
    """Return a quicker `packed_linear` for calls that nothing is watching. It takes over a dict of the GEMM's inputs.

    It gives `None` for a call that it cannot serve.
    """
    _check_fields(fields)
    if weight.activations:
        return partial(_plain_requantized, RequantizedProduct(weight, fields, vet), bool(fields.get("gated")))
    op, shape, fields = weight.format.op, weight.shape, {**weight.gemm_fields, **fields}
    if (quantizer := weight.format.quantizer) is None:
        return Route(op, fields, vet).call
    quantize = Route(quantizer.op, quantizer.fields).run
    gemm = cache(lambda dtype: Route(op, {"element": dtype, **fields}, vet).run)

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


def _plain_requantized(product: RequantizedProduct, is_gated: bool, operands: dict[str, Any]) -> Any:
    input, bias, shape = operands["activation"], operands["bias"], product.hollow.shape
    if len(shape) == 2 and not product.takes_codes(operands):
        return product.of_floats.call(operands)
    if may_autocast() or input.shape[-1:] != shape[-1:] or not torch_private.has_values(input):
        return None
    if not (torch.is_grad_enabled() and (input.requires_grad or (bias is not None and bias.requires_grad))):
        return product.run(operands)
    return None if is_gated or len(shape) == 3 else product.run_tracked(operands)


def descriptors(
    weight: PackedWeight, tokens: int, dtype: torch.dtype, backward: bool, **own: Any
) -> Iterator[Descriptor[Any]]:
    """Yield all that a product can call for up to so many tokens. `own` are its fields of routing and its epilogue."""
    experts, floats, top_k = (
        weight.shape[0] if len(weight.shape) == 3 else None,
        _with_floats(weight),
        own.get("top_k", 1),
    )
    sizes = {"element": dtype, "m": tokens, "variable_m": True, "experts": experts, "top_k": top_k}
    if backward:
        yield floats.format.op.descriptor(**floats.gemm_fields, **sizes, transposed=True, shared_activation=not experts)
    fields = weight.gemm_fields | sizes | own
    if weight.activations or weight.format.quantizer:
        quantizer = _quantizer(weight)
        for m in token_buckets(tokens * top_k):
            yield from quantizer.descriptors((m, weight.shape[-1]), dtype)
    if weight.format.quantizer:
        fields["activation_kind"] = quantizer.kind
        fields["shared_activation"] = not experts or (own["shared_activation"] and quantizer.dynamic)
    if weight.activations:
        fewest, codes = fewest_tokens(weight, top_k), {"activation_quantized": weight.activations.quantized}
        if tokens >= fewest:
            yield weight.format.op.descriptor(**fields, **codes)
        if tokens >= fewest and backward and weight.activations.backward and not experts:
            yield weight.format.op.descriptor(**weight.gemm_fields, **sizes, **codes, transposed=True)
            op, gating = quantizing(weight.activations, is_backward=True)
            yield from (
                op.descriptor(element=dtype, shape=(m, weight.shape[0]), **gating) for m in token_buckets(tokens)
            )
        fields["m"] = min(tokens, max(0, fewest - 1))
    yield weight.format.op.descriptor(**fields)
