"""The `layout` of a state dict, which tells what the bytes of a packed weight do not."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

LAYOUT_VERSION = 1


class Layout(NamedTuple):
    """It is stored as JSON in a u8 tensor, which safetensors takes."""

    format: str
    out_features: int
    in_features: int
    block_size: int

    def stored(self, device: Any = None) -> Tensor:
        text = json.dumps({"version": LAYOUT_VERSION, **self._asdict()})
        return torch.tensor([*text.encode()], dtype=torch.uint8, device=device)

    @classmethod
    def read(cls, name: str, tensor: Tensor) -> "Layout":
        if (version := json_in(name, tensor, "version")["version"]) != LAYOUT_VERSION:
            raise UnsupportedError(f"{name}: expected version {LAYOUT_VERSION}, got {version}: upgrade quantplan")
        fields = json_in(name, tensor, *cls._fields)
        return cls(*(fields[field] for field in cls._fields))

    def __str__(self) -> str:
        return f"{self.out_features} × {self.in_features} {self.format} weights in blocks of {self.block_size}"


def json_in(name: str, tensor: Tensor, *needed: str) -> dict[str, Any]:
    """Parse a tensor of bytes as a JSON object that has the `needed` keys."""
    try:
        fields = dict(json.loads(bytes(tensor.tolist())))
    except (TypeError, ValueError) as error:
        raise InvalidProblemError(f"{name}: expected the bytes of a JSON object: {error}") from None
    if missing := [field for field in needed if field not in fields]:
        raise InvalidProblemError(f"{name}: expected it to hold {', '.join(missing)}")
    return fields
