"""Reading one layer of compressed-tensors."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from quantplan.checkpoints.integers import affine_layer, as_bytes, codes_per_word, count_groups, pack, unpack
from quantplan.checkpoints.scheme import Settings, expect
from quantplan.checkpoints.stored import FLOATS, Stored, reading
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import AffineLinear, MxLinear, ScaledLinear, quantize_activations

_FORMATS = {f"{one}-quantized" for one in ("pack", "int", "float", "naive", "mxfp4-pack", "nvfp4-pack", "mxfp8")}
_CODES = {"int": torch.int8, "float": torch.float8_e4m3fn}
_MICROSCALED = {("float", 4, 16): "nvfp4", ("float", 4, 32): "mxfp4", ("float", 8, 32): "mxfp8"}
ACTIVATION_KINDS = {"tensor": "per_tensor", "token": "per_token", "group": "per_group"}
WEIGHT_KINDS = {"tensor": "per_tensor", "channel": "per_channel", "block": "per_block"}


class _Numbers(Settings):
    """How weights or activations are quantized."""

    harmless = "observer observer_kwargs scale_dtype zp_dtype"  # tensors have their own types
    num_bits: int = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    dynamic: bool | Literal["local"] = False
    actorder: bool | Literal["weight", "static", "group", "dynamic"] | None = None

    @property
    def granularity(self) -> str:
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def is_reordered(self) -> bool:
        return self.actorder in (True, "group", "dynamic") and self.granularity == "group"

    def __str__(self) -> str:
        size = self.block_structure or self.group_size
        return f"{self.type}{self.num_bits} per {self.granularity}" + f" of {size}" * bool(size)


class _Scheme(Settings):
    harmless = "targets"
    weights: _Numbers
    input_activations: _Numbers | None = None
    output_activations: _Numbers | None = None
    format: str | None = None


def read_compressed_tensors(
    tensors: Mapping[str, Tensor], prefix: str = "", *, scheme: Mapping[str, Any]
) -> AffineLinear | MxLinear | ScaledLinear:
    """`scheme` is the layer's entry in `config_groups`. Under MXFP4, MXFP8 and NVFP4, activations are not quantized."""
    with reading(tensors, prefix) as stored:
        return read_layer(stored, scheme)


def read_layer(stored: Stored, scheme: Mapping[str, Any]) -> AffineLinear | MxLinear | ScaledLinear:
    parsed = _Scheme.model_validate(scheme)
    weights, inputs = parsed.weights, parsed.input_activations
    if parsed.format not in (None, "mixed-precision", *_FORMATS):
        raise UnsupportedError(f"format: expected one of {', '.join(sorted(_FORMATS))}, got {parsed.format!r}")
    if parsed.output_activations:
        raise UnsupportedError(f"output_activations: expected none, got {parsed.output_activations}")
    expect("weights.dynamic", weights.dynamic, False)
    for part, numbers in ("weight", weights), ("input", inputs):
        if numbers and numbers.symmetric:  # its early versions stored these all the same
            stored.expect(f"{part}_zero_point", 0, "zeros, as the config says that it is symmetric")
    kind, group_size = (weights.type, weights.num_bits), weights.group_size or 0
    format = _MICROSCALED.get((*kind, group_size))
    if format and (format != "mxfp8" or parsed.format == "mxfp8-quantized"):
        expect("weights.symmetric", weights.symmetric, True)
        if inputs:
            stored.unused.add("input_activations")
            stored.leave("input_global_scale")
        return _microscaled(stored, format, group_size)
    if kind not in (("int", 4), ("int", 8), ("float", 8)):
        raise UnsupportedError(f"weights: expected int4, int8, FP8, MXFP4, MXFP8 or NVFP4, got {weights}")
    if inputs and weights.num_bits == 8:
        return _scaled(stored, weights, inputs)
    if inputs and (inputs.num_bits, inputs.granularity, inputs.dynamic, inputs.symmetric) != (8, "token", True, True):
        raise UnsupportedError(
            f"input_activations: expected 8 symmetric bits with a dynamic scale per token, got {inputs}"
        )
    is_packed = parsed.format == "pack-quantized" or stored.has("weight_packed")
    layer = _packed(stored, weights) if is_packed else _bytes(stored, weights)
    return quantize_activations(layer, _CODES[inputs.type]) if inputs else layer


def _microscaled(stored: Stored, format: Any, group_size: int) -> MxLinear:
    if format == "mxfp8":
        weight = stored.take("weight", (None, None), torch.float8_e4m3fn)
    else:
        weight = stored.take("weight_packed", (None, None), torch.uint8)
    n, k = len(weight), weight.shape[1] * (1 if format == "mxfp8" else 2)
    shape = n, ceil_div(k, group_size)
    if format != "nvfp4":
        scale = stored.take("weight_scale", shape, torch.uint8, torch.float8_e8m0fnu).view(torch.uint8)
        return MxLinear.from_codes(weight, scale, None, stored.bias(n), format=format)
    scale, divisor = (
        stored.take("weight_scale", shape, torch.float8_e4m3fn),
        stored.take("weight_global_scale", (), *FLOATS),
    )
    return MxLinear.from_codes(weight, scale, 1 / divisor.float(), stored.bias(n), format=format)


def _packed(stored: Stored, weights: _Numbers) -> AffineLinear:
    bits, per_word = weights.num_bits, codes_per_word(weights.num_bits)
    if weights.granularity not in ("group", "channel"):
        raise UnsupportedError(f"weights: expected packed integers per group or per channel, got {weights}")
    n, k = stored.take("weight_shape", (2,), torch.int64, torch.int32).tolist()
    if k * bits % 8:
        raise UnsupportedError(f"weight_shape: expected whole bytes in a row, got {k} codes of {bits} bits")
    packed = as_bytes(stored.take("weight_packed", (n, ceil_div(k, per_word)), torch.int32))[:, : k * bits // 8]
    group_size = weights.group_size or 0 if weights.granularity == "group" else -1
    count, zero_point = count_groups(k, group_size), None
    scale = stored.take("weight_scale", (n, count), *FLOATS)
    if not weights.symmetric:
        words = stored.take("weight_zero_point", (ceil_div(n, per_word), count), torch.int32)
        zero_point = unpack(words.T, bits).T[:n]
    is_reordered = stored.has("weight_g_idx") or (weights.is_reordered and count > 1)
    groups = stored.take("weight_g_idx", (k,), torch.int32, torch.int64) if is_reordered else None
    return affine_layer(packed, scale, zero_point, stored.bias(n), bits=bits, group_size=group_size, groups=groups)


def _codes_and_scales(stored: Stored, weights: _Numbers) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Of a weight with a byte for each code, and the fields that name its granularity."""
    weight = stored.take("weight", (None, None), _CODES[weights.type])
    (n, k), size, block = weight.shape, weights.group_size or 0, weights.block_structure
    shape: tuple[int, ...]
    fields: dict[str, Any]
    match weights.granularity:
        case "tensor":
            shape, fields = (), {"kind": "per_tensor"}
        case "channel":
            shape, fields = (n,), {"axis": 0}
        case "group" if size > 0:
            shape, fields = (n, ceil_div(k, size)), {"group_size": size}
        case "block" if block:
            shape, fields = (ceil_div(n, block[0]), ceil_div(k, block[1])), {"block_shape": block}
        case _:
            raise InvalidProblemError(f"weights: expected scales per tensor, channel, group or block, got {weights}")
    if stored.has("weight_g_idx") or weights.is_reordered:
        raise UnsupportedError("weight_g_idx: expected it and actorder by group only with packed integers")
    if stored.has("weight_shape") and stored.take("weight_shape", (2,), torch.int64, torch.int32).tolist() != [n, k]:
        raise InvalidProblemError(f"weight_shape: expected that of the weight, {n} by {k}")
    return weight, stored.take("weight_scale", shape, *FLOATS), fields


def _bytes(stored: Stored, weights: _Numbers) -> AffineLinear:
    weight, scale, fields = _codes_and_scales(stored, weights)
    zero_point = None if weights.symmetric else stored.take("weight_zero_point", scale.shape, torch.int8).int()
    quantized: Any = weight.dtype
    if weights.num_bits == 4:  # which W4A8 stores in a byte each
        if weight.shape[1] % 2 or ((weight < -8) | (weight > 7)).any():
            raise InvalidProblemError(f"{stored.prefix}weight: expected an even number of codes from -8 to 7 in a row")
        weight, quantized = pack(as_bytes(weight) & 15, 4), "s4"
    return AffineLinear.from_codes(weight, scale, zero_point, stored.bias(len(weight)), quantized=quantized, **fields)


def _scaled(stored: Stored, weights: _Numbers, inputs: _Numbers) -> ScaledLinear:
    weight_kind, activation_kind = WEIGHT_KINDS.get(weights.granularity), ACTIVATION_KINDS.get(inputs.granularity)
    alike = weights.num_bits == inputs.num_bits == 8 and weights.type == inputs.type
    blocks = weights.block_structure if weight_kind == "per_block" else None
    groups = inputs.group_size if activation_kind == "per_group" else None
    sized = (blocks, groups) in ((None, None), ((128, 128), 128))
    if not (alike and sized and weights.symmetric and weight_kind and activation_kind):
        raise UnsupportedError(f"expected W8A8 or FP8 with symmetric weights, got {weights} on inputs of {inputs}")
    weight, scale, _ = _codes_and_scales(stored, weights)
    fields: dict[str, Any] = {"weight_kind": weight_kind, "activation_kind": activation_kind}
    fields["mode"] = "symmetric" if inputs.symmetric else "asymmetric"
    if inputs.dynamic is not True:
        fields["activation_scale"] = stored.take("input_scale", (), *FLOATS)
        if not inputs.symmetric:
            fields["activation_zero_point"] = stored.take("input_zero_point", (), torch.int8, torch.int32)
    return ScaledLinear.from_codes(weight, scale, stored.bias(len(weight)), **fields)
