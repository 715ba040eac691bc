"""Our own scheme, which `save_pretrained` writes: each layer's state dict, and its class and settings in the config."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from quantplan.checkpoints.scheme import Scheme
from quantplan.checkpoints.stored import Stored, blaming
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedExperts, PackedLinear
from quantplan.torch.nn.linear import LAYERS

VERSION = 1


class Entry(BaseModel):
    """The modules that are packed alike."""

    type: str
    settings: dict[str, Any]
    names: list[str]

    def empty_layer(self, dtype: torch.dtype | None) -> PackedLinear:
        """Return such a layer on the meta device."""
        kinds = {kind.__name__: kind for kind in LAYERS.values()}
        if self.type not in kinds:
            raise InvalidProblemError(f"type: expected one of {', '.join(kinds)}, got {self.type!r}")
        try:
            layer: PackedLinear = kinds[self.type](**self.settings, device="meta", dtype=dtype)
        except TypeError as error:
            raise InvalidProblemError(f"settings: {error}") from None
        return layer


class Native(Scheme):
    method = "quantplan"
    version: Any = VERSION
    layers: list[Entry] = []  # noqa: RUF012
    tied_head: bool = False  # the head is the embedding's packed layer

    def model_post_init(self, context: Any) -> None:
        if self.version != VERSION:
            raise UnsupportedError(f"expected version {VERSION}, got {self.version}: upgrade quantplan")

    def read(self, tensors: Mapping[str, Tensor], prefix: str, name: str) -> PackedLinear:
        with blaming(name):
            if not (entry := next((entry for entry in self.layers if name in entry.names), None)):
                raise InvalidProblemError("expected floats, as quantization_config.layers does not name it")
            layer, stored = entry.empty_layer(None), Stored(tensors, prefix)
            state = {end: stored.take(end, like.shape, like.dtype) for end, like in layer.named_buffers()}
            return layer._holding(None if layer.bias is None else tensors[f"{prefix}bias"], **state)


def describe(modules: Iterable[tuple[str, Any]]) -> list[dict[str, Any]]:
    """Return the config's `layers` for some named packed layers and `PackedExperts`."""
    names: dict[str, list[str]] = {}
    for name, module in modules:
        kind = next(kind for kind in (*LAYERS.values(), PackedExperts) if isinstance(module, kind))
        names.setdefault(json.dumps({"type": kind.__name__, "settings": module.settings()}), []).append(name)
    return [json.loads(text) | {"names": alike} for text, alike in names.items()]
