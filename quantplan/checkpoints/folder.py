"""A checkpoint that is a config and safetensors files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.experts import WEIGHTS, read_stacks
from quantplan.checkpoints.repository import MissingFileError, Repository
from quantplan.checkpoints.scheme import scheme_of
from quantplan.checkpoints.stored import FLOATS, blaming
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.nn.linear import PackedLinear

_INDEX = "model.safetensors.index.json"
_CACHE_SCALE = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$")  # the cache of keys and values is not quantized
_DENSE = {"weight", "bias", *(name + end for name in WEIGHTS for end in ("", "_bias"))}
_TYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_PINNED_BYTES = 2**25  # at a time


def _uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, which torch fills on all cores where the driver would use one."""
    copy, count = torch.empty_like(tensor, device=device), _PINNED_BYTES // tensor.itemsize
    for target, source in zip(copy.view(-1).split(count), tensor.view(-1).split(count), strict=True):
        target.copy_(source.pin_memory(), non_blocking=True)
    return copy


class Shards(Mapping[str, Tensor]):
    """The tensors of several files, each read when it is asked for."""

    def __init__(self, paths: Iterable[Path | str], device: torch.device | str = "cpu") -> None:
        self.device, self._files = torch.device(device), dict[str, Any]()
        for path in paths:
            try:  # on the CPU, pages that were mapped would count as memory beside their copy
                file = safe_open(path, "pt", backend="pread" if self.device.type == "cpu" else "mmap")
            except SafetensorError as error:
                raise InvalidProblemError(
                    f"{path}: expected a whole safetensors file, got one cut short or damaged: {error}"
                ) from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __getitem__(self, key: str) -> Tensor:
        tensor: Tensor = self._files[key].get_tensor(key)
        return tensor if self.device.type == "cpu" else _uploaded(tensor, self.device)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def unread(self, key: str) -> Any:
        return self._files[key].get_slice(key)

    def like(self, key: str) -> Tensor:
        """A tensor of its shape and type, on the meta device."""
        stored = self.unread(key)
        if (dtype := _TYPES.get(stored.get_dtype())) is None:
            raise UnsupportedError(f"{key}: expected a type that torch has, got {stored.get_dtype()}")
        return torch.empty(stored.get_shape(), dtype=dtype, device="meta")


class Folder(Checkpoint):
    def __init__(self, repository: Repository, device: torch.device) -> None:
        self.device = device
        self.config, quantization = _config(repository)
        with blaming("quantization_config"):
            self.scheme = scheme_of(quantization) if quantization else None
        self.method, self.shards = self.scheme.method if self.scheme else None, Shards(_paths(repository), device)
        self.names = {key: key for key in self.shards if not _CACHE_SCALE.search(key)}
        stored = (one.dtype for one in map(self.shards.like, self.shards) if one.dtype in FLOATS)
        named = self.config.get("dtype") or self.config.get("torch_dtype")
        self.dtype = vars(torch).get(str(named)) or next(stored, torch.float32)
        self.generation_config = repository.json("generation_config.json")

    def is_packed(self, keys: Mapping[str, str]) -> bool:
        ends = {end.rpartition(".")[2] for end in keys}
        return bool(ends - _DENSE) or any(self.shards.like(key).dtype not in FLOATS for key in keys.values())

    def tensor(self, key: str) -> Tensor:
        return self.shards[key]

    def unread(self, key: str) -> Any:
        return self.shards.unread(key)

    def layer(self, prefix: str, name: str) -> PackedLinear:
        return self._read(name, self.shards, prefix)

    def stacks(self, keys: Mapping[str, str], name: str, experts: int) -> dict[str, PackedLinear]:
        return read_stacks(self.shards, keys, experts, partial(self._read, name))

    def _read(self, name: str, tensors: Mapping[str, Tensor], prefix: str) -> PackedLinear:
        if self.scheme is None:
            raise InvalidProblemError(f"{name}: expected floats, as the config has no quantization_config")
        return self.scheme.read(tensors, prefix, name)


def _config(repository: Repository) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the model's config, and apart from it the quantization's."""
    if (config := repository.json("config.json")) is None and repository.json("adapter_config.json") is not None:
        raise InvalidProblemError(
            f"{repository.name}: expected a model, got an adapter: load its base model, and give both to PeftModel"
        )
    path, config = repository.file("config.json"), config or {}
    found = [
        one.pop("quantization_config", None) for one in (config, config.get("text_config")) if isinstance(one, dict)
    ]
    if not (quantization := next(filter(None, found), None)) and (beside := repository.json("quantize_config.json")):
        quantization = {"quant_method": "gptq", **beside}
    if not isinstance(quantization, dict | None):
        raise InvalidProblemError(f"{path}: expected an object as quantization_config, got {quantization!r}")
    return config, quantization


def _paths(repository: Repository) -> list[Path]:
    try:
        return [repository.file("model.safetensors")]
    except MissingFileError:
        if (index := repository.json(_INDEX)) is None:
            raise
    if not isinstance(shards := index.get("weight_map"), dict):
        raise InvalidProblemError(f"{_INDEX}: expected it to hold a weight_map")
    return [repository.file(name) for name in sorted({*map(str, shards.values())})]
