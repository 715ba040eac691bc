"""Reading what state dicts say of a packed weight: our own `layout`, and bitsandbytes' tensors."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan_kernels.formats.weights.nf4 import NF4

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
            raise InvalidProblemError(f"{prefix}{name}: expected this tensor of a bitsandbytes NF4 layer, got none")
        return state[prefix + name]

    if f"{prefix}{_QUANT_STATE}fp4" in state:
        raise UnsupportedError(f"{prefix}weight: expected NF4, got bitsandbytes' FP4")
    name, absmax = f"{_QUANT_STATE}nf4", tensor("weight.absmax")
    about = _from_json(prefix + name, tensor(name), "shape", "blocksize")
    if not absmax.is_floating_point():  # itself quantized: codes, a scale for each block of them, and one offset
        about = _from_json(prefix + name, tensor(name), "shape", "blocksize", "nested_blocksize", "nested_offset")
        scales = tensor("weight.nested_absmax").float().repeat_interleave(about["nested_blocksize"])[: len(absmax)]
        absmax = tensor("weight.nested_quant_map").float()[absmax.long()] * scales + about["nested_offset"]
    rows, columns = about["shape"]
    layout = Layout(NF4.name, rows, columns, about["blocksize"]).stored()
    return {
        "weight": tensor("weight").detach().reshape(-1).view(torch.uint8),
        "absmax": absmax.float(),
        "layout": layout,
    }


def _from_json(name: str, tensor: Tensor, *needed: str) -> dict[str, Any]:
    try:
        fields = dict(json.loads(bytes(tensor.tolist())))
    except (TypeError, ValueError) as error:
        raise InvalidProblemError(f"{name}: expected the bytes of a JSON object: {error}") from None
    if missing := [field for field in needed if field not in fields]:
        raise InvalidProblemError(f"{name}: expected it to hold {', '.join(missing)}")
    return fields
