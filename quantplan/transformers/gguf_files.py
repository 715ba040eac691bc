"""A checkpoint that is a GGUF file, in one part or several."""

import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.packed import PackedLinear
from quantplan.torch.readers.gguf import read_gguf, unpermute
from quantplan.torch.readers.stored import blaming
from quantplan.transformers.checkpoint import Checkpoint, Repository
from quantplan.transformers.gguf_config import ROPE_FACTORS, config_of

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Reader(gguf.GGUFReader):  # type: ignore[misc]
    """It steps over arrays, which it gives as empty. Parsing a vocabulary would take longer than loading the model."""

    def _get_field_parts(self, start: int, kind: int) -> Any:
        if kind != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(start, kind)
        data = memoryview(self.data)
        (item, count), end = struct.unpack_from("<IQ", data, start), start + 12
        if item == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        elif item in self.gguf_scalar_to_np:
            end += count * np.dtype(self.gguf_scalar_to_np[item]).itemsize
        else:
            return super()._get_field_parts(start, kind)
        return end - start, [], [], [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(item)]


def _opened(path: Path) -> Any:
    try:
        reader = _Reader(path, "c")
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise InvalidProblemError(
            f"{path}: expected a whole GGUF file, got one cut short or damaged: {error}"
        ) from None
    if reader.byte_order != "I":
        raise UnsupportedError(f"{path}: expected a little-endian file")
    return reader


def _parts(name: str) -> list[str]:
    if not (match := _PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(max(1, int(match[2])))]


class GgufFiles(Checkpoint):
    def __init__(self, repository: Repository, name: str, device: torch.device) -> None:
        self.device, self.method = device, "gguf"
        readers = {path: _opened(path) for path in map(repository.file, _parts(name))}
        self._tensors = {one.name: (path, one) for path, reader in readers.items() for one in reader.tensors}
        path, first = next(iter(readers.items()))
        with blaming(str(path)):
            metadata = {key: one.contents() for key, one in first.fields.items() if not key.startswith("general.name")}
            if (count := metadata.get("split.count") or 1) != len(readers):
                raise InvalidProblemError(f"expected a name that ends in -00001-of-{count:05}.gguf, as it is one part")
            self._architecture, self._is_permuted = metadata.get("general.architecture"), False
            shapes = {key: tuple(one.shape.tolist()[::-1]) for key, (_, one) in self._tensors.items()}
            self.config = config_of(metadata, shapes, self.tensor)
        self._is_permuted = self._architecture == "llama"
        self.dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self.generation_config = GenerationConfig.from_model_config(self.config)
        if (end_of_turn := metadata.get("tokenizer.ggml.eot_token_id")) is not None:
            self.generation_config.eos_token_id = sorted({end_of_turn, self.config.eos_token_id} - {None})

    def keys(self, model: Any) -> dict[str, str]:
        architecture = next(one for one, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
        theirs = gguf.get_tensor_name_map(architecture, self.config.num_hidden_layers)
        ours = {theirs.get_name(key, (".weight", ".bias")): key for key in model.state_dict()}
        return {key: ours.get(key, key) for key in self._tensors if key != ROPE_FACTORS}

    def is_packed(self, keys: Mapping[str, str]) -> bool:
        return any(self._tensors[key][1].tensor_type.name not in _FLOATS for key in keys.values())

    def tensor(self, key: str) -> Tensor:
        stored = self._read(key)
        if (dtype := _FLOATS.get(stored.tensor_type.name)) is None:  # a router, say, which stays dense
            values = read_gguf(stored._replace(data=stored.data.reshape(-1, stored.data.shape[-1]))).dequantize()
            return values.view(*stored.data.shape[:-1], -1)
        values = stored.data.view(dtype)
        with blaming(key):
            return values if (heads := self._rotary_heads(key)) is None else unpermute(values, heads)

    def layer(self, prefix: str, name: str) -> PackedLinear:
        if f"{prefix}weight" not in self._tensors:
            raise InvalidProblemError(f"{prefix}weight: expected this tensor, got none")
        bias = self.tensor(f"{prefix}bias") if f"{prefix}bias" in self._tensors else None
        layer = read_gguf(self._read(f"{prefix}weight"), rotary_heads=self._rotary_heads(prefix))
        return layer if bias is None else type(layer).from_blocks(layer.weight, bias, format=layer.format)

    def _read(self, key: str) -> Any:
        """With a tensor of bytes as its `data`. Pages that were mapped would count as memory beside their copy."""
        path, stored = self._tensors[key]
        data = stored.data.view(np.uint8)
        if self.device.type == "cpu":
            data = np.fromfile(path, np.uint8, data.size, offset=stored.data_offset).reshape(data.shape)
        return stored._replace(data=torch.from_numpy(data).to(self.device))

    def _rotary_heads(self, key: str) -> int | None:
        if not self._is_permuted:
            return None
        heads = {".attn_q.": self.config.num_attention_heads, ".attn_k.": self.config.num_key_value_heads}
        return next((count for part, count in heads.items() if part in key), None)
