"""bitsandbytes' NF4, FP4 and int8."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from quantplan.checkpoints.scheme import Scheme
from quantplan.checkpoints.stored import FLOATS, Stored, blaming
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import AffineLinear, Nf4Linear, PackedWeight
from quantplan.torch.weights.layout import json_in

_QUANT_STATE = "weight.quant_state.bitsandbytes__"


class BitsAndBytes(Scheme):
    method = "bitsandbytes"

    def read(self, tensors: Mapping[str, Tensor], prefix: str, name: str) -> Nf4Linear | AffineLinear:
        return read_bitsandbytes(tensors, prefix)


def read_bitsandbytes(tensors: Mapping[str, Tensor], prefix: str = "") -> Nf4Linear | AffineLinear:
    """From the tensors of a `Linear4bit`, or of a `Linear8bitLt`, whose activations are then not quantized."""
    with blaming(prefix):
        stored = Stored(tensors, prefix)
        if not (stored.has("SCB") or stored.has("weight_format")):
            return Nf4Linear.from_bitsandbytes(tensors, prefix)
        weight = stored.take("weight", (None, None), torch.int8)
        scale = stored.take("SCB", (len(weight),), *FLOATS).double() / 127
        return AffineLinear.from_codes(weight, scale.float(), None, stored.bias(len(weight)), quantized="s8", axis=0)


def read_4bit(state: Mapping[str, Tensor], prefix: str) -> PackedWeight:
    """Read the weight of the `Linear4bit` whose tensors' names start with `prefix`."""

    def tensor(name: str) -> Tensor:
        if prefix + name not in state:
            raise InvalidProblemError(f"{prefix}{name}: expected this tensor of a bitsandbytes 4-bit layer, got none")
        return state[prefix + name]

    levels = "fp4" if f"{prefix}{_QUANT_STATE}fp4" in state else "nf4"
    name = _QUANT_STATE + levels
    absmax, about = tensor("weight.absmax"), json_in(prefix + name, tensor(name), "shape", "blocksize")
    layer = _empty_layer(prefix + name, about["shape"], about["blocksize"], levels)
    weights = layer.out_features * layer.in_features
    blocks = ceil_div(weights, layer.block_size)
    codes = _sized(f"{prefix}weight", tensor("weight").detach().reshape(-1).view(torch.uint8), ceil_div(weights, 2))
    absmax = _sized(f"{prefix}weight.absmax", absmax, blocks)
    nested = "nested_blocksize" in about or f"{prefix}weight.nested_absmax" in state
    if absmax.is_floating_point() == nested or (nested and not torch.equal(absmax.byte().long(), absmax.long())):
        expected = "the u8 codes of a nested absmax" if nested else "floats, as it is not nested"
        raise InvalidProblemError(f"{prefix}weight.absmax: expected {expected}, got {absmax.dtype}")
    if nested:  # itself quantized: codes, a scale for each block of them, and one offset
        size, offset = about.get("nested_blocksize"), about.get("nested_offset")
        if not (_are_counts([size]) and size and isinstance(offset, int | float)):
            raise InvalidProblemError(f"{prefix}{name}: expected numbers as nested_blocksize and nested_offset")
        steps, scales = (
            _sized(prefix + part, tensor(part), count, floats=True).float()
            for part, count in (("weight.nested_quant_map", 256), ("weight.nested_absmax", ceil_div(blocks, size)))
        )
        absmax = steps[absmax.long()] * scales[torch.arange(blocks, device=scales.device) // size] + offset
    return layer._holding(None, weight=codes, absmax=absmax.float()).packed


def _empty_layer(name: str, shape: Any, block_size: Any, levels: Any) -> Nf4Linear:
    if not (_are_counts(shape) and len(shape) == 2):
        raise InvalidProblemError(f"{name}: expected the shape of a matrix, got {shape!r}")
    try:
        return Nf4Linear(shape[1], shape[0], False, block_size=block_size, levels=levels, device="meta")
    except ValidationError as error:
        raise InvalidProblemError(f"{name}: shape {shape} in blocks of {block_size!r}: {error}") from None


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(one) is int and 0 <= one < 2**63 for one in values)


def _sized(name: str, tensor: Tensor, count: int, floats: bool = False) -> Tensor:
    if tensor.numel() != count or (floats and not tensor.is_floating_point()):
        expected = f"{count} {'floats' if floats else 'elements'}"
        raise InvalidProblemError(f"{name}: expected {expected}, got {tensor.numel()} of {tensor.dtype}")
    return tensor.reshape(-1)
