"""Our own scheme, which `save_pretrained` writes: each layer's state dict, and its class and settings in the config."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from pydantic import Field, model_validator

from quantplan.checkpoints.scheme import Scheme, Settings
from quantplan.checkpoints.stored import FLOATS, Stored
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedExperts, PackedLinear, quantize_activations
from quantplan.torch.nn.linear import LAYERS
from quantplan.torch.nn.stacks import MixedStack

VERSION = 1


class Entry(Settings):
    """The modules that are packed alike."""

    type: str
    settings: dict[str, Any]
    names: list[str]
    activations: dict[str, Any] | None = None  # the keywords of `quantize_activations`

    def empty_layer(self, dtype: torch.dtype | None) -> PackedLinear:
        """Return such a layer on the meta device."""
        kinds = {kind.__name__: kind for kind in LAYERS.values()}
        if self.type not in kinds:
            raise InvalidProblemError(f"type: expected one of {', '.join(kinds)}, got {self.type!r}")
        try:
            layer: PackedLinear = kinds[self.type](**self.settings, device="meta", dtype=dtype)
            return quantize_activations(layer, **self.activations) if self.activations else layer
        except TypeError as error:
            raise InvalidProblemError(f"settings: {error}") from None


class Native(Scheme):
    method = "quantplan"
    harmless = "fields format include skip unused"  # what was asked for, which `layers` spells out
    version: Any = VERSION
    layers: list[Entry] = []  # noqa: RUF012
    tied_head: bool = False  # the head is the embedding's packed layer
    source_unused: list[str] = Field([], alias="unused")  # the `unused` of the checkpoint that it came from

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_versions(cls, given: Any) -> Any:
        """This comes before any complaint about keys that a later version has added."""
        if (version := given.get("version", VERSION)) != VERSION:
            raise UnsupportedError(f"expected version {VERSION}, got {version}: upgrade quantplan")
        return given

    @property
    def unused(self) -> set[str]:
        return {*self.source_unused}

    def layer(self, stored: Stored, name: str) -> PackedLinear:
        if not (entry := next((entry for entry in self.layers if name in entry.names), None)):
            raise InvalidProblemError("expected floats, as quantization_config.layers does not name it")
        layer = entry.empty_layer(None)
        state = {end: stored.take(end, like.shape, like.dtype) for end, like in layer.named_buffers()}
        return layer._holding(None if layer.bias is None else stored.take("bias", layer.bias.shape, *FLOATS), **state)


def activations_of(layer: Any) -> dict[str, Any] | None:
    """Return the keywords with which `quantize_activations` was called on a packed layer, if it was."""
    own = getattr(layer, "_activations", None)
    return own and {name: getattr(own, name) for name in ("quantized", "min_tokens", "backward")}


def describe(modules: Iterable[tuple[str, Any]]) -> list[dict[str, Any]]:
    """Return the config's `layers` for some named packed layers, mixed stacks and `PackedExperts`."""
    names: dict[str, list[str]] = {}
    for name, module in modules:
        kind = next(kind for kind in (*LAYERS.values(), MixedStack, PackedExperts) if isinstance(module, kind))
        entry = {"type": kind.__name__, "settings": module.settings()}
        entry |= {"activations": own} if (own := activations_of(module)) else {}
        names.setdefault(json.dumps(entry), []).append(name)
    return [json.loads(text) | {"names": alike} for text, alike in names.items()]
