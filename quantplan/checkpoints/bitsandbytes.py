"""bitsandbytes' NF4, FP4 and int8."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.scheme import Scheme, Settings, expect
from quantplan.checkpoints.stored import FLOATS, Stored, reading
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import AffineLinear, Nf4Linear, PackedWeight, nf4_dequantize
from quantplan.torch.weights.layout import json_in

_QUANT_STATE = "weight.quant_state.bitsandbytes__"


class _QuantState(Settings):
    harmless = "blocksize dtype nested_blocksize nested_dtype nested_offset shape"  # all but the types are read below
    quant_type: str | None = None


class BitsAndBytes(Scheme):
    method = "bitsandbytes"
    # Each layer's tensors say how it is stored, and activations stay floats.
    harmless = """
        _load_in_4bit _load_in_8bit load_in_4bit load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage
        bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
        llm_int8_skip_modules llm_int8_threshold
    """

    @classmethod
    def find(cls, config: Mapping[str, Any], repository: Repository) -> Mapping[str, Any] | None:
        """Its early configs name no method."""
        own = config["quantization_config"]
        return own if own.get("load_in_4bit") or own.get("load_in_8bit") else None

    def layer(self, stored: Stored, name: str) -> Nf4Linear | AffineLinear:
        if not (stored.has("SCB") or stored.has("weight_format")):
            weight = _read_4bit(stored)
            return Nf4Linear.from_packed(weight, stored.bias(weight.shape[0]))
        stored.expect("weight_format", 0, "0, for codes that are stored by rows")
        codes = stored.take("weight", (None, None), torch.int8)
        scale = stored.take("SCB", (len(codes),), *FLOATS).double() / 127
        return AffineLinear.from_codes(codes, scale.float(), None, stored.bias(len(codes)), quantized="s8", axis=0)


def read_bitsandbytes(tensors: Mapping[str, Tensor], prefix: str = "") -> Nf4Linear | AffineLinear:
    """From the tensors of a `Linear4bit`, or of a `Linear8bitLt`, whose activations are then not quantized."""
    with reading(tensors, prefix) as stored:
        return BitsAndBytes().layer(stored, prefix)


def read_4bit(state: Mapping[str, Tensor], prefix: str) -> PackedWeight:
    """Read the weight of the `Linear4bit` whose tensors' names start with `prefix`."""
    with reading(state, prefix) as stored:
        stored.taken.add("bias")
        return _read_4bit(stored)


def _read_4bit(stored: Stored) -> PackedWeight:
    prefix, tensor = stored.prefix, stored.any
    levels = "fp4" if stored.has(f"{_QUANT_STATE}fp4") else "nf4"
    name = _QUANT_STATE + levels
    absmax, about = tensor("weight.absmax"), json_in(prefix + name, tensor(name), "shape", "blocksize")
    layer = _empty_layer(prefix + name, about["shape"], about["blocksize"], levels)
    expect("quant_type", _QuantState.model_validate(about).quant_type or levels, levels)
    stored.expect("weight.quant_map", _levels(levels), f"the levels of {levels}")
    weights = layer.out_features * layer.in_features
    blocks = ceil_div(weights, layer.block_size)
    codes = _sized(f"{prefix}weight", tensor("weight").detach().reshape(-1).view(torch.uint8), ceil_div(weights, 2))
    absmax = _sized(f"{prefix}weight.absmax", absmax, blocks)
    nested = "nested_blocksize" in about or stored.has("weight.nested_absmax")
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


@cache
def _levels(name: Any) -> Any:
    every = torch.arange(16, dtype=torch.uint8, device="cpu") * 17
    return nf4_dequantize(every, torch.ones(1, device="cpu").float(), shape=(32,), levels=name)[::2]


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
