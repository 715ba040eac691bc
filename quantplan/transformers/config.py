"""`QuantplanConfig`: what to quantize a model to, and afterwards what its layers are."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers.utils.quantization_config import QuantizationConfigMixin

import quantplan.torch as qt
from quantplan.core.names import GgufBlockFormat
from quantplan.interop.elements import ElementKind
from quantplan.ops.gguf import check_whole_blocks
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.packed import PackedLinear

METHOD, _VERSION = "quantplan", 1
_GRANULARITY = {"kind", "axis", "group_size", "block_shape"}
_FORMATS: dict[str, tuple[Any, dict[str, Any]]] = {
    "nf4": (qt.Nf4Linear, {}),
    "w4a16": (qt.AffineLinear, {"quantized": "u4", "group_size": 128}),
    "w8a16": (qt.AffineLinear, {"quantized": "s8", "axis": 0}),
    "w8a8": (qt.ScaledLinear, {"quantized": "s8"}),
    "fp8": (qt.ScaledLinear, {"quantized": "fp8e4m3"}),
    **{name.lower(): (qt.GgufLinear, {"format": str(name)}) for name in GgufBlockFormat},
    **{name: (qt.MxLinear, {"format": name}) for name in ("mxfp4", "mxfp8", "nvfp4")},  # two are GGUF's names too
}


class QuantplanConfig(QuantizationConfigMixin):
    """For `from_pretrained(quantization_config=…)`, which then quantizes each weight as it is read.

    `format` is `nf4`, a GGUF or an MX format, `w4a16`, `w8a16`, `w8a8` or `fp8`, and `fields` go to its layer's
    `from_linear`. `skip` has names or patterns, such as `"*.down_proj"`, of layers to leave dense. `include` has those
    of the head, embeddings or routers to pack, which otherwise stay dense.
    """

    layers: list[dict[str, Any]] | None = None  # once they are packed
    tied_head = False  # whether the head is the embedding's packed layer

    def __init__(
        self, format: str, skip: str | Iterable[str] = (), *, include: str | Iterable[str] = (), **fields: Any
    ) -> None:
        self.quant_method, self.format = METHOD, str(format)  # type: ignore[assignment]
        self.skip, self.include = ([one] if isinstance(one, str) else [*one] for one in (skip, include))
        self.fields = {name: _plain(value) for name, value in fields.items()}
        if self.format.lower() not in _FORMATS:
            raise UnsupportedError(f"format: expected one of {', '.join(_FORMATS)}, got {self.format!r}")

    def pack(self, dense: nn.Linear) -> PackedLinear:
        layer, fields = _FORMATS[self.format.lower()]
        if layer is qt.AffineLinear:
            overridden = _GRANULARITY if _GRANULARITY & self.fields.keys() else set()
            fields = {name: one for name, one in fields.items() if name not in overridden}
            fields["scale_element"] = dense.weight.dtype
            if mode := self.fields.get("mode"):
                fields["quantized"] = ("s" if mode == "symmetric" else "u") + fields["quantized"][1:]
        if layer is qt.GgufLinear:
            try:
                check_whole_blocks(GgufBlockFormat(fields["format"]), dense.in_features)
            except ValueError as error:
                raise InvalidProblemError(f"{error}: skip the layer, or take a format with smaller blocks") from None
        try:
            packed: PackedLinear = layer.from_linear(dense, **fields | self.fields)
        except TypeError as error:
            raise InvalidProblemError(f"expected fields that {self.format} has: {error}") from None
        return packed

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **unused: Any) -> Any:
        stored = {"format": None, "skip": [], "include": [], "fields": {}, **config_dict}
        if (version := stored.pop("version", _VERSION)) != _VERSION:
            raise UnsupportedError(
                f"quantization_config: expected version {_VERSION}, got {version}: upgrade quantplan"
            )
        if stored.get("layers") is None:
            config = cls(stored["format"], stored["skip"], include=stored["include"], **stored["fields"])
        else:  # its format may be another tool's
            config = cls.__new__(cls)
            names = "format", "skip", "include", "fields", "layers", "tied_head"
            vars(config).update({name: stored[name] for name in names if name in stored}, quant_method=METHOD)
        return (config, unused) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "version": _VERSION}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantplanConfig) and vars(self) == vars(other)


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    return str(ElementKind(value)) if isinstance(value, torch.dtype) else value
