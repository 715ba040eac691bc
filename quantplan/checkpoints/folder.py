"""A checkpoint that is a config and safetensors files."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.experts import read_stacks
from quantplan.checkpoints.native import activations_of
from quantplan.checkpoints.repository import MissingFileError, Repository
from quantplan.checkpoints.scheme import find_scheme
from quantplan.checkpoints.shards import Shards as Shards
from quantplan.checkpoints.stored import CACHE_SCALE, FLOATS, blaming
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import PackedLinear, quantize_activations

_SCALE = re.compile(r"(\.scales|(weight|proj)_scale\w*)$")
_WIDE = (*FLOATS, torch.float64)
_DEPTH = re.compile(r"(^|_)(n_?layer|layers|blocks|depths?|experts)$")
_MOST_SHARED = 4096  # of the layers or experts that a config may count, if they share or stack their tensors


class Folder(Checkpoint):
    def __init__(
        self,
        repository: Repository,
        device: torch.device,
        *,
        config: Mapping[str, Any] | None = None,
        variant: str | None = None,
    ) -> None:
        """A `config` stands for its own, but for the quantization if it names none. `variant` is transformers'."""
        self.device, stored = device, _flattened(_config(repository))
        self.config = {**stored} if config is None else _flattened(config)
        self.quantization = self.config.pop("quantization_config") or stored["quantization_config"] or {}
        with blaming("quantization_config"):
            self.scheme = find_scheme({**stored, "quantization_config": self.quantization}, repository)
        for other in ("compression_config", "quantization") if self.scheme else ():  # where some schemes have theirs
            self.config.pop(other, None)
        self.method = self.scheme.method if self.scheme else None
        stems = ["model", *(self.scheme.file_stems() if self.scheme else ())]
        self.shards = Shards(_paths(repository, stems, variant, self.config.get("transformers_weights")), device)
        _refuse_endless(self.config, len(self.shards))

        self._rewritten = self.scheme.rewritten(self.shards) if self.scheme else {}
        is_foreign = self.method not in (None, "quantplan")
        self._cache_scales = {key for key in self.shards if is_foreign and CACHE_SCALE.search(key)}
        gone = self._cache_scales.union(*(one.keys for one in self._rewritten.values()))
        keys = *(key for key in self.shards if key not in gone), *self._rewritten
        self.names = {key: self.scheme.name_of(key) if self.scheme else key for key in keys}
        floats = (one.dtype for one in map(self.shards.like, self.shards) if one.dtype in FLOATS)
        named = self.config.get("dtype") or self.config.get("torch_dtype")
        self.dtype = vars(torch).get(str(named)) or next(floats, torch.float32)
        self.generation_config = repository.json("generation_config.json")

    @property
    def unused(self) -> list[str]:
        ends = {key.rpartition(".")[2] for key in self._cache_scales}
        return sorted(ends | (self.scheme.unused if self.scheme else set()))

    def is_packed(self, keys: Mapping[str, str]) -> bool:
        stored = [key for key in keys.values() if key not in self._rewritten]
        has_scales = self.scheme is not None and any(map(_SCALE.search, stored))
        return has_scales or any(self.shards.like(key).dtype not in _WIDE for key in stored)

    def tensor(self, key: str) -> Tensor:
        return self._rewritten[key].compute() if key in self._rewritten else self.shards[key]

    def unread(self, key: str) -> Any:
        return self.tensor(key) if key in self._rewritten else self.shards.unread(key)

    def layer(self, prefix: str, name: str) -> PackedLinear:
        return self._read(name, self.shards, prefix)

    def decoded(self, keys: Mapping[str, str], name: str) -> dict[str, Tensor]:
        prefix = next(key.removesuffix(end) for end, key in keys.items())
        tensors = {prefix + end: self.shards[key] for end, key in keys.items()}
        return self._read(name, tensors, prefix).to_linear(torch.float32).state_dict()

    def stacks(self, keys: Mapping[str, str], name: str, experts: int) -> dict[str, PackedLinear]:
        settings = []

        def read(tensors: Mapping[str, Tensor], prefix: str) -> PackedLinear:
            settings.append(activations_of(layer := self._read(name, tensors, prefix)))
            return layer

        stacks = read_stacks(self.shards, keys, experts, read)
        if any(settings) and all(one == settings[0] for one in settings):  # which stacking has left behind
            quantize_activations(nn.ModuleDict(stacks), **settings[0] or {})
        return stacks

    def _read(self, name: str, tensors: Mapping[str, Tensor], prefix: str) -> PackedLinear:
        if self.scheme is None:
            raise InvalidProblemError(f"{name}: expected floats, as the config has no quantization_config")
        return self.scheme.read(tensors, prefix, name)


def _config(repository: Repository) -> dict[str, Any]:
    if (config := repository.json("config.json")) is not None:
        return config
    if repository.json("adapter_config.json") is not None:
        raise InvalidProblemError(
            f"{repository.name}: expected a model, got an adapter: load its base model, and give both to PeftModel"
        )
    raise repository.missing("config.json")


def _flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy with the key `quantization_config`, which a model of several parts may have in its text's."""
    own, text = {**config}, config.get("text_config")
    if isinstance(text, dict):
        own["text_config"] = text = {**text}
    inner = text.pop("quantization_config", None) if isinstance(text, dict) else None
    return own | {"quantization_config": own.get("quantization_config") or inner}


def _paths(repository: Repository, stems: list[str], variant: str | None, named: Any) -> list[Path]:
    middle = f".{variant}" if variant else ""
    names = [one for stem in stems for one in (f"{stem}{middle}.safetensors", f"{stem}.safetensors.index{middle}.json")]
    for name in (names := [str(named)] if named else names):
        try:
            path = repository.file(name)
        except MissingFileError:
            continue
        if not name.endswith(".json"):
            return [path]
        if not isinstance(shards := (repository.json(name) or {}).get("weight_map"), dict):
            raise InvalidProblemError(f"{name}: expected it to hold a weight_map")
        return [repository.file(one) for one in sorted({*map(str, shards.values())})]
    raise repository.missing(names[0])


def _refuse_endless(config: Mapping[str, Any], tensors: int) -> None:
    """Building the model would take hours, and only then would its tensors be missed."""
    for key, count in _numbers(config):
        if _DEPTH.search(key) and count > max(tensors, _MOST_SHARED):
            raise InvalidProblemError(f"{key}: expected a count that {tensors} tensors can fill, got {count}")


def _numbers(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _numbers(value)
        yield from ((str(key), one) for one in (value if isinstance(value, list) else [value]) if type(one) is int)
