"""`QuantplanConfig`: what to quantize a model to, and afterwards what its layers are."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers.utils.quantization_config import QuantizationConfigMixin

from quantplan.checkpoints.native import VERSION, Native
from quantplan.checkpoints.stored import blaming
from quantplan.interop.elements import ElementKind
from quantplan.torch import PackedLinear
from quantplan.torch.formats import encoder

METHOD = Native.method


class QuantplanConfig(QuantizationConfigMixin):
    """For `from_pretrained(quantization_config=…)`, which then quantizes each weight as it is read.

    `format` is `nf4`, a GGUF or an MX format, `w4a16`, `w8a16`, `w8a8` or `fp8`, and `fields` go to its layer's
    `from_linear`. `skip` has names or patterns, such as `"*.down_proj"`, of layers to leave dense. `include` has those
    of the head, embeddings or routers to pack, which otherwise stay dense.
    """

    layers: list[dict[str, Any]] | None = None  # once they are packed
    tied_head = False  # whether the head is the embedding's packed layer
    unused: Sequence[str] = ()  # its source's keys and tensors for 4-bit activations or a quantized cache, all dropped

    def __init__(
        self, format: str, skip: str | Iterable[str] = (), *, include: str | Iterable[str] = (), **fields: Any
    ) -> None:
        self.quant_method, self.format = METHOD, str(format)  # type: ignore[assignment]
        self.skip, self.include = ([one] if isinstance(one, str) else [*one] for one in (skip, include))
        self.fields = {name: _plain(value) for name, value in fields.items()}
        encoder(self.format)

    def pack(self, dense: nn.Linear) -> PackedLinear:
        return encoder(self.format, **self.fields)(dense)

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **unused: Any) -> Any:
        stored = {"format": None, "skip": [], "include": [], "fields": {}, **config_dict}
        with blaming("quantization_config"):
            Native.model_validate(
                {key: one for key, one in stored.items() if key != "packs_the_rest" and one is not None}
            )
        if stored.get("layers") is None:
            config = cls(stored["format"], stored["skip"], include=stored["include"], **stored["fields"])
        else:  # its format may be another tool's
            config = cls.__new__(cls)
            names = "format", "skip", "include", "fields", "layers", "tied_head", "unused", "packs_the_rest"
            vars(config).update({name: stored[name] for name in names if name in stored}, quant_method=METHOD)
        return (config, unused) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "version": VERSION}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantplanConfig) and vars(self) == vars(other)


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    return str(ElementKind(value)) if isinstance(value, torch.dtype) else value
