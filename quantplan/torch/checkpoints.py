"""Reading what state dicts say of a packed weight: our own `layout`, and bitsandbytes' tensors."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError
from torch import Tensor

from quantplan.ops.gemm import Nf4GemmDescriptor
from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

LAYOUT_VERSION = 1
_QUANT_STATE = "weight.quant_state.bitsandbytes__"


class Layout(NamedTuple):
    """What the bytes of a packed weight do not tell. It is stored as JSON in a u8 tensor, which safetensors takes."""

    format: str
    out_features: int
    in_features: int
    block_size: int

    def stored(self, device: Any = None) -> Tensor:
        text = json.dumps({"version": LAYOUT_VERSION, **self._asdict()})
        return torch.tensor([*text.encode()], dtype=torch.uint8, device=device)

    @classmethod
    def read(cls, name: str, tensor: Tensor) -> "Layout":
        fields = _from_json(name, tensor, "version")
        if fields["version"] != LAYOUT_VERSION:
            raise UnsupportedError(
                f"{name}: expected version {LAYOUT_VERSION}, got {fields['version']}: upgrade quantplan"
            )
        fields = _from_json(name, tensor, *cls._fields)
        return cls(*(fields[field] for field in cls._fields))

    def __str__(self) -> str:
        return f"{self.out_features} × {self.in_features} {self.format} weights in blocks of {self.block_size}"


def is_from_bitsandbytes(state: Mapping[str, Tensor], prefix: str) -> bool:
    return any(f"{prefix}{_QUANT_STATE}{kind}" in state for kind in ("nf4", "fp4"))


def from_bitsandbytes(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The `weight`, `absmax` and `layout` of the `Linear4bit` whose tensors' names start with `prefix`."""

    def tensor(name: str) -> Tensor:
        if prefix + name not in state:
            raise InvalidProblemError(f"{prefix}{name}: expected this tensor of a bitsandbytes 4-bit layer, got none")
        return state[prefix + name]

    levels = "fp4" if f"{prefix}{_QUANT_STATE}fp4" in state else "nf4"
    name = _QUANT_STATE + levels
    absmax, about = tensor("weight.absmax"), _from_json(prefix + name, tensor(name), "shape", "blocksize")
    layout = _bitsandbytes_layout(prefix + name, about, levels)
    weights = layout.out_features * layout.in_features
    blocks = ceil_div(weights, layout.block_size)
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
    return {"weight": codes, "absmax": absmax.float(), "layout": layout.stored(codes.device)}


def _bitsandbytes_layout(name: str, about: dict[str, Any], levels: str) -> Layout:
    shape, block_size = about["shape"], about["blocksize"]
    if not (_are_counts(shape) and len(shape) == 2):
        raise InvalidProblemError(f"{name}: expected the shape of a matrix, got {shape!r}")
    try:
        desc = Nf4GemmDescriptor(element="f32", m=1, n=shape[0], k=shape[1], block_size=block_size)
    except ValidationError as error:
        raise InvalidProblemError(f"{name}: shape {shape} in blocks of {block_size!r}: {error}") from None
    return Layout(levels.upper(), desc.n, desc.k, desc.block_size)


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(one) is int and 0 <= one < 2**63 for one in values)


def _sized(name: str, tensor: Tensor, count: int, floats: bool = False) -> Tensor:
    if tensor.numel() != count or (floats and not tensor.is_floating_point()):
        expected = f"{count} {'floats' if floats else 'elements'}"
        raise InvalidProblemError(f"{name}: expected {expected}, got {tensor.numel()} of {tensor.dtype}")
    return tensor.reshape(-1)


def _from_json(name: str, tensor: Tensor, *needed: str) -> dict[str, Any]:
    try:
        fields = dict(json.loads(bytes(tensor.tolist())))
    except (TypeError, ValueError) as error:
        raise InvalidProblemError(f"{name}: expected the bytes of a JSON object: {error}") from None
    if missing := [field for field in needed if field not in fields]:
        raise InvalidProblemError(f"{name}: expected it to hold {', '.join(missing)}")
    return fields
