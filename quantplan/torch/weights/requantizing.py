"""Multiplying any packed weight by 8-bit activations, once a call has enough tokens to gain by that.

The count of tokens is tested within one op, so that a compiled graph serves every count and has no guard on it.
"""

import sys
from ast import literal_eval
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import lcm, prod
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from quantplan.core.op import Fields
from quantplan.interop import torch_private
from quantplan.ops.dynamic import COMPUTE_SCALE
from quantplan.ops.gemm.heuristics.cost_model import cpu_slowness
from quantplan.planning.granularity import ceil_div
from quantplan.torch.dispatch.autograd import scatter_add
from quantplan.torch.dispatch.calls import call, is_watched
from quantplan.torch.weights.format import Format
from quantplan.torch.weights.input_quantizer import InputQuantizer
from quantplan.torch.weights.packed_weight import Activations, PackedWeight

_GPU_CROSSOVER, _CPU_CROSSOVER = 128, 64  # tokens for each weight
_SMALLEST_GPU_EXPERT = 2**22  # weights. Smaller ones save less time than quantizing their inputs takes
_CPU_PRODUCTS = 2**25  # of a token and a weight, on which s8 saves the time that it costs the host
_DECODED_AT_ONCE = 2**24  # weights, while their rows' scales are found
_ROW_SCALES: WeakKeyDictionary[Any, dict[Any, tuple[Any, Tensor]]] = WeakKeyDictionary()  # by the codes' storage

_LIBRARY = torch.library.Library("quantplan", "FRAGMENT")
_LIBRARY.define(
    "requantized_linear(Tensor input, Tensor[] planes, Tensor? bias, Tensor? expert_ids, Tensor? routing_weights, "
    "str weight, *, bool transposed=False, bool constant_weight=False, str? gated=None, str? gate=None, "
    "float? alpha=None, float? limit=None) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)


def quantizer_of(activations: Activations) -> InputQuantizer:
    return InputQuantizer(activations.quantized, "per_token", True, "symmetric")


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


def row_scale(weight: PackedWeight) -> Tensor:
    """Return each row's largest magnitude over the largest code. It is kept until a plane is written or replaced."""
    assert weight.activations is not None
    codes, planes = weight.planes["weight"], weight.planes.values()
    known, key = _ROW_SCALES.setdefault(codes.untyped_storage(), {}), (codes.storage_offset(), weight.activations.text)
    state = [(plane.data_ptr(), 0 if plane.is_inference() else plane._version) for plane in planes]
    if key in known and known[key][0] == state:
        return known[key][1]
    with torch.inference_mode(False), torch.no_grad():
        scale = _row_scale(weight, weight.activations.quantized)
        if codes.is_cuda and torch.cuda.is_current_stream_capturing():  # it has yet to be computed
            return scale
        known[key] = state, known[key][1].copy_(scale) if key in known else scale  # a graph may hold its address
    return known[key][1]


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
    planes, others = (
        [*weight.planes.values()],
        [operands.get(name) for name in ("bias", "expert_ids", "routing_weights")],
    )
    is_plain = not is_dynamo_compiling() and not is_watched(input) and torch_private.has_values(input)
    run: Any = _run if is_plain else torch.ops.quantplan.requantized_linear.default
    with torch.no_grad():
        return run(input, planes, *others, weight.activations.text, **fields)


@cache
def _described(text: str) -> tuple[PackedWeight, list[str]]:
    kind, settings, shape, names, quantized, min_tokens, backward = literal_eval(text)
    format = next(one for one in Format.__subclasses__() if one.__name__ == kind)(**settings)
    return PackedWeight(format, shape, {}, activations=Activations(quantized, min_tokens, backward, text)), names


def _run(
    input: Tensor, planes: Sequence[Tensor], bias: Any, ids: Any, routing_weights: Any, text: str, **fields: Any
) -> Any:
    hollow, names = _described(text)
    weight, setting = replace(hollow, planes=dict(zip(names, planes, strict=True))), hollow.activations
    assert setting
    operands = {
        **weight.planes,
        "activation": input,
        "bias": bias,
        "expert_ids": ids,
        "routing_weights": routing_weights,
    }
    tokens, top_k = (prod(input.shape[:-1]), 1) if ids is None else (prod(ids.shape[:-1]), ids.shape[-1])
    fields, is_backward = {**weight.gemm_fields, **fields}, fields.get("transposed")
    order = operands.pop("column_order", None) if is_backward else None
    if tokens >= fewest_tokens(weight, top_k) and (not is_backward or (setting.backward and ids is None)):
        scale = operands["row_scale"] = row_scale(weight)
        fields["element"] = input.dtype
        if is_backward:  # the sums run along the rows, so their scales join the gradient. f16 would underflow
            input = (
                torch.mul(input, scale, out=torch.empty_like(input)) if input.dtype is torch.bfloat16 else input * scale
            )
        operands |= quantizer_of(setting).quantize(input, {})
    result = call(weight.format.op, operands, fields)
    return (
        result if order is None else scatter_add(result, order if ids is None else order[ids.clamp(0, len(order) - 1)])
    )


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
