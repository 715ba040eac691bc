"""From a checkpoint's `quantization_config` to the reader of its layers."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from pydantic import BaseModel
from torch import Tensor

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.packed import PackedLinear
from quantplan.torch.readers import read_awq, read_bitsandbytes, read_compressed_tensors, read_fp8, read_gptq
from quantplan.torch.readers.integers import codes_per_word

Reader: TypeAlias = Callable[[Mapping[str, Tensor], str, str], PackedLinear]  # tensors, prefix, the layer's name


def _one_of(name: str, value: Any, *known: Any) -> None:
    if value not in known:
        raise UnsupportedError(f"{name}: expected {' or '.join(map(str, known))}, got {value!r}")


def _matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.match(pattern, name))
    except re.error as error:
        raise InvalidProblemError(f"expected a regular expression, got {pattern!r}: {error}") from None


class _Gptq(BaseModel):
    bits: int
    group_size: int = -1
    checkpoint_format: str | None = None
    format: str | None = None  # its other name
    is_marlin_format: bool = False
    rotation: str | None = None
    dynamic: dict[str, dict[str, Any]] | None = None  # for layers that differ, by a pattern of their names

    def reader(self) -> Reader:
        format = "marlin" if self.is_marlin_format else (self.checkpoint_format or self.format or "gptq").lower()
        _one_of("checkpoint_format", format, "gptq", "gptq_v2")
        _one_of("rotation", self.rotation, None)
        codes_per_word(self.bits)

        def read(tensors: Mapping[str, Tensor], prefix: str, name: str) -> PackedLinear:
            rules = (self.dynamic or {}).items()
            own = next((rule for pattern, rule in rules if _matches(pattern.removeprefix("+:"), prefix[:-1])), {})
            fields = {"bits": own.get("bits", self.bits), "group_size": own.get("group_size", self.group_size)}
            return read_gptq(tensors, prefix, version=2 if format == "gptq_v2" else 1, **fields)

        return read


class _Awq(BaseModel):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None  # its other name

    def reader(self) -> Reader:
        _one_of("version", (self.version or self.format or "gemm").lower(), "gemm")
        _one_of("bits", self.bits, 4)
        return lambda tensors, prefix, _: read_awq(tensors, prefix, group_size=self.group_size)


class _Fp8(BaseModel):
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    fmt: str = "e4m3"

    def reader(self) -> Reader:
        _one_of("activation_scheme", self.activation_scheme, "dynamic", "static")
        _one_of("weight_block_size", self.weight_block_size, (128, 128), None)
        _one_of("fmt", self.fmt, "e4m3")
        fields = {"blocks": self.weight_block_size is not None, "static": self.activation_scheme == "static"}
        return lambda tensors, prefix, _: read_fp8(tensors, prefix, **fields)


class _BitsAndBytes(BaseModel):
    def reader(self) -> Reader:
        return lambda tensors, prefix, _: read_bitsandbytes(tensors, prefix)


class _Mxfp4(BaseModel):
    def reader(self) -> Reader:
        def refuse(tensors: Mapping[str, Tensor], prefix: str, name: str) -> PackedLinear:
            raise InvalidProblemError(f"{name}: expected floats, or the blocks and scales of experts")

        return refuse


class _Group(BaseModel, extra="allow"):
    targets: list[str]
    format: str | None = None


class _CompressedTensors(BaseModel):
    config_groups: dict[str, _Group]
    format: str | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def reader(self) -> Reader:
        _one_of("sparsity_config.format", (self.sparsity_config or {}).get("format", "dense"), "dense")
        if self.transform_config:
            raise UnsupportedError("transform_config: expected none, as layers do not rotate their inputs")
        return lambda tensors, prefix, name: read_compressed_tensors(tensors, prefix, scheme=self._scheme(prefix, name))

    def _scheme(self, prefix: str, name: str) -> dict[str, Any]:
        """A layer's own name counts before a pattern, and that before a class."""
        groups = {target: group for group in self.config_groups.values() for target in group.targets}
        names, patterns = (prefix[:-1], name), sorted(one for one in groups if one.startswith("re:"))
        matched = [one for one in patterns if any(_matches(one[3:], each) for each in names)]
        classes = ["Embedding"] if "embed" in name.rpartition(".")[2] else ["Linear"]
        if not (group := next(filter(None, map(groups.get, (*names, *matched, *classes))), None)):
            raise InvalidProblemError(f"{name}: expected floats, as it is no target of config_groups")
        return group.model_dump() | {"format": group.format or self.format}


_METHODS: dict[str, Any] = {
    "gptq": _Gptq,
    "awq": _Awq,
    "compressed-tensors": _CompressedTensors,
    "fp8": _Fp8,
    "mxfp4": _Mxfp4,
    "bitsandbytes": _BitsAndBytes,
}


def method_of(quantization: Mapping[str, Any]) -> str:
    """Early configs of bitsandbytes do not name theirs."""
    is_bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else str(quantization.get("quant_method")).lower()


def reader_of(method: str, quantization: Mapping[str, Any]) -> Reader:
    _one_of("quant_method", method, *_METHODS)
    reader: Reader = _METHODS[method].model_validate(quantization).reader()
    return reader
