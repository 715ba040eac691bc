"""Multiplying any packed weight by 8-bit activations, once a call has enough tokens to gain by that.

The count of tokens is tested within one op, so that a compiled graph serves every count and has no guard on it.
"""

import sys
from ast import literal_eval
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import lcm, prod
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from quantplan.core.op import Fields, Op
from quantplan.interop import torch_private
from quantplan.ops.dynamic import COMPUTE_SCALE, GATED_QUANTIZE
from quantplan.ops.gemm.heuristics.cost_model import cpu_slowness
from quantplan.planning.granularity import ceil_div
from quantplan.torch.dispatch.autograd import scatter_add, sum_rows
from quantplan.torch.dispatch.calls import call, is_watched
from quantplan.torch.dispatch.eager import Route
from quantplan.torch.weights.format import FORMATS
from quantplan.torch.weights.input_quantizer import InputQuantizer
from quantplan.torch.weights.packed_weight import Activations, PackedWeight

_Scales: TypeAlias = dict[torch.dtype, tuple[Tensor, Tensor]]

_GPU_CROSSOVER, _CPU_CROSSOVER = 128, 64  # tokens for each weight
_SMALLEST_GPU_EXPERT = 2**22  # weights. Smaller ones save less time than quantizing their inputs takes
_CPU_PRODUCTS = 2**25  # of a token and a weight, on which s8 saves the time that it costs the host
_DECODED_AT_ONCE = 2**24  # weights, while their rows' scales are found
_ROW_SCALES: WeakKeyDictionary[Any, dict[Any, tuple[Any, _Scales]]] = WeakKeyDictionary()  # by the codes' storage

_LIBRARY = torch.library.Library("quantplan", "FRAGMENT")
_LIBRARY.define(
    "requantized_linear(Tensor input, Tensor[] planes, Tensor? bias, Tensor? expert_ids, Tensor? routing_weights, "
    "str weight, *, bool transposed=False, bool constant_weight=False, str? gated=None, str? gate=None, "
    "float? alpha=None, float? limit=None) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)


def quantizer_of(activations: Activations) -> InputQuantizer:
    return InputQuantizer(activations.quantized, "per_token", True, "symmetric")


def quantizing(activations: Activations, is_backward: bool) -> tuple[Op, Fields]:
    """Return the op that quantizes a product's input, and its fields.

    The backward pass sums along the weight's rows, so their scales must first multiply the gradient. They are positive,
    so a gate of `relu` does just that, with no pass of its own.
    """
    forward = quantizer_of(activations)
    gated = {"quantized": forward.quantized, "kind": forward.kind, "activation": "relu", "dynamic": True}
    return (GATED_QUANTIZE, gated) if is_backward else (forward.op, forward.fields)


def fewest_tokens(weight: PackedWeight, top_k: int = 1) -> int:
    """Return the tokens from which a call's activations are quantized."""
    assert weight.activations is not None
    if weight.activations.min_tokens is not None:
        return weight.activations.min_tokens
    if weight.device.type == "cuda" and len(weight.shape) == 3 and prod(weight.shape[1:]) < _SMALLEST_GPU_EXPERT:
        return sys.maxsize
    crossover = _GPU_CROSSOVER if weight.device.type == "cuda" else _cpu_crossover(weight)
    return ceil_div(crossover * prod(weight.shape[:-2]), top_k)


def _cpu_crossover(weight: PackedWeight) -> int:
    """With AVX2, the kernel for s8 is as fast as those for floats from two tokens on. FP8's never is."""
    assert weight.activations is not None
    if weight.activations.quantized != "s8" or cpu_slowness() > 2:
        return _CPU_CROSSOVER
    return min(max(2, _CPU_PRODUCTS // (prod(weight.shape[-2:]) or 1)), _CPU_CROSSOVER)


def row_scales(weight: PackedWeight) -> _Scales:
    """Return each row's largest magnitude over the largest code. It is kept until a plane is written or replaced.

    That is the entry for f32. For a backward pass in a narrower type, another has it rounded up to a value of that
    type. Each entry has the scales in f32, and in its own type.
    """
    assert weight.activations is not None
    codes, planes = weight.planes["weight"], weight.planes.values()
    known, key = _ROW_SCALES.setdefault(codes.untyped_storage(), {}), (codes.storage_offset(), weight.activations.text)
    state = [(plane.data_ptr(), 0 if plane.is_inference() else plane._version) for plane in planes]
    if key in known and known[key][0] == state:
        return known[key][1]
    with torch.inference_mode(False), torch.no_grad():
        scale = _row_scale(weight, weight.activations.quantized)
        narrow = [_rounded_up(scale, dtype) for dtype in (torch.bfloat16, torch.float16) if weight.activations.backward]
        scales = {one.dtype: (one.float(), one) for one in (scale, *narrow)}
        if codes.is_cuda and torch.cuda.is_current_stream_capturing():  # they have yet to be computed
            return scales
        for dtype, kept in known[key][1].items() if key in known else ():  # a graph may hold their addresses
            scales[dtype] = kept[0].copy_(scales[dtype][0]), kept[1].copy_(scales[dtype][1])
        known[key] = state, scales
    return scales


def _rounded_up(scale: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    return (scale * (1 + limits.eps) + limits.tiny * limits.eps).to(dtype)


def _row_scale(weight: PackedWeight, quantized: str) -> Tensor:
    if len(weight.shape) == 3:
        return torch.stack([_row_scale(weight.expert(number), quantized) for number in range(weight.shape[0])])
    n, k = weight.shape
    if not n * k:
        return torch.ones(n, device=weight.device)
    grain = lcm(*(cell.rows or 1 for cell in weight.format.cells(k).values()))
    rows, fields = grain * ceil_div(_DECODED_AT_ONCE, grain * k), {"kind": "per_token", "quantized": quantized}
    values = (weight.rows(first, min(n, first + rows)).dequantize(torch.float32) for first in range(0, n, rows))
    return torch.cat([call(COMPUTE_SCALE, {"input": one}, fields)[0].flatten() for one in values])


def requantized_linear(input: Tensor, weight: PackedWeight, operands: Mapping[str, Any], fields: Fields) -> Any:
    """`operands` may have a bias, expert ids and routing weights. Nothing is differentiated."""
    assert weight.activations is not None
    planes, others = [*weight.planes.values()], map(operands.get, ("bias", "expert_ids", "routing_weights"))
    is_plain = not is_dynamo_compiling() and not is_watched(input) and torch_private.has_values(input)
    run: Any = _run if is_plain else torch.ops.quantplan.requantized_linear.default
    with torch.no_grad():
        return run(input, planes, *others, weight.activations.text, **fields)


def input_gradient(dy: Tensor, weight: PackedWeight, ids: Tensor | None) -> Any:
    """Return `dy @ weight`. Where autograd records that, a product of zeros carries the dense layer's derivative."""
    dx = requantized_linear(dy, weight, {"expert_ids": ids}, {"transposed": True})
    if torch.is_grad_enabled() and dy.requires_grad:
        operands = {**weight.planes, "column_order": None, "activation": dy - dy.detach(), "expert_ids": ids}
        dx = dx + call(weight.format.op, operands, {**weight.gemm_fields, "transposed": True})
    if (order := weight.planes.get("column_order")) is None:
        return dx
    return scatter_add(dx, order if ids is None else order[ids.clamp(0, len(order) - 1)])


class RequantizedProduct:
    """The product of any weight that is like a `hollow` one, which has no planes of its own, on plain tensors.

    As a `Route` does, it skips torch's dispatcher, and takes over a dict of the GEMM's inputs.
    """

    def __init__(
        self, hollow: PackedWeight, fields: Fields, vet: Callable[[Mapping[str, Any]], None] = lambda operands: None
    ) -> None:
        assert hollow.activations
        self.hollow, self.setting, self.is_backward = hollow, hollow.activations, bool(fields.get("transposed"))
        op, fields = hollow.format.op, {**hollow.gemm_fields, **fields}
        self.names, self._fewest = _described(self.setting.text)[1], cache(partial(fewest_tokens, hollow))
        self.of_floats, self._quantize = Route(op, fields, vet), Route(*quantizing(self.setting, self.is_backward)).run
        self._of_codes = cache(lambda dtype: Route(op, {**fields, "element": dtype}, vet))

    def takes_codes(self, operands: Mapping[str, Any]) -> bool:
        ids = operands.get("expert_ids")
        rows, top_k = (operands["activation"].shape[:-1], 1) if ids is None else (ids.shape[:-1], ids.shape[-1])
        return prod(rows) >= self._fewest(top_k) and (not self.is_backward or (self.setting.backward and ids is None))

    def run(self, operands: dict[str, Any]) -> Any:
        """Nothing is differentiated."""
        route = self._with_codes(operands) if self.takes_codes(operands) else self.of_floats
        if self.is_backward:  # `input_gradient` undoes the order
            operands.pop("column_order", None)
        return route.run(operands)["output"]

    def holding(self, planes: Iterable[Tensor]) -> PackedWeight:
        named = dict(zip(self.names, planes, strict=True))
        return PackedWeight(self.hollow.format, self.hollow.shape, named, activations=self.setting)

    def run_tracked(self, operands: dict[str, Any]) -> Any:
        """For one matrix with no gate, where the activation and the bias may need gradients."""
        return _apply_tracked(operands["activation"], operands["bias"], self, operands)

    def _with_codes(self, operands: dict[str, Any]) -> Route:
        """Quantize the activation, and return the GEMM for that."""
        input, scales = operands["activation"], row_scales(self.holding(map(operands.__getitem__, self.names)))
        scale, gate = scales[input.dtype if self.is_backward else torch.float32]
        codes = self._quantize({"gate": gate.expand_as(input), "up": input} if self.is_backward else {"input": input})
        operands.update(activation=codes["output"], activation_scale=codes["scale"], row_scale=scale)
        return self._of_codes(input.dtype)


class _Tracked(torch.autograd.Function):
    """The gradients are those of a dense layer with the weight's values."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, bias: Any, product: RequantizedProduct, operands: dict[str, Any]) -> Any:
        ctx.product = product
        ctx.save_for_backward(*map(operands.__getitem__, product.names))
        return product.run(operands)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        wants_input, wants_bias, *_ = ctx.needs_input_grad
        dx = input_gradient(dy, ctx.product.holding(ctx.saved_tensors), None) if wants_input else None
        return dx, sum_rows(dy) if wants_bias else None, None, None


_apply_tracked = torch_private.bare_apply(_Tracked)


@cache
def _described(text: str) -> tuple[PackedWeight, list[str]]:
    kind, settings, shape, names, quantized, min_tokens, backward = literal_eval(text)
    activations = Activations(quantized, min_tokens, backward, text)
    return PackedWeight(FORMATS[kind](**settings), shape, {}, activations=activations), names


@cache
def _product(text: str, device: torch.device, **fields: Any) -> RequantizedProduct:
    hollow = replace(_described(text)[0], planes={"weight": torch.empty(0, device=device)})
    return RequantizedProduct(hollow, fields)


def _run(
    input: Tensor, planes: Sequence[Tensor], bias: Any, ids: Any, routing_weights: Any, text: str, **fields: Any
) -> Any:
    product = _product(text, planes[0].device, **fields)
    operands = dict(zip(product.names, planes, strict=True), activation=input, bias=bias)
    operands["expert_ids"], operands["routing_weights"] = ids, routing_weights
    return product.run(operands)


def _fake(input: Tensor, planes: Any, bias: Any, ids: Any, routing_weights: Any, text: str, **fields: Any) -> Tensor:
    *_, n, k = _described(text)[0].shape
    leading = input.shape[:-1] if ids is None else ids.shape if routing_weights is None else ids.shape[:-1]
    return input.new_empty((*leading, k if fields.get("transposed") else n // 2 if fields.get("gated") else n))


def _batched(
    info: Any, axes: Sequence[Any], input: Tensor, planes: Sequence[Tensor], *others: Any, **fields: Any
) -> Any:
    """Each sample is a call of its own, and so counts only its own tokens."""

    def sample(index: int, tensors: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
        return [one if axis is None else one.select(axis, index) for one, axis in zip(tensors, axes, strict=True)]

    def run(index: int) -> Any:
        first, *rest = sample(index, (input, *others), (axes[0], *axes[2:]))
        return torch.ops.quantplan.requantized_linear(first, sample(index, planes, axes[1]), *rest, **fields)

    return torch.stack([*map(run, range(info.batch_size))]), 0


_LIBRARY.impl("requantized_linear", _run, "CompositeExplicitAutograd")
_LIBRARY.impl("requantized_linear", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("quantplan::requantized_linear", _fake, lib=_LIBRARY)
torch.library.register_vmap("quantplan::requantized_linear", _batched, lib=_LIBRARY)
