"""A checkpoint that is a GGUF file, in one part or several."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.gguf.metadata import ROPE_FACTORS, architecture_of, config_of
from quantplan.checkpoints.gguf.reader import read_gguf, unpermute
from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.stored import blaming
from quantplan.interop.allocation import torch_type
from quantplan.interop.gguf_files import FLOATS, GgufModel
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import PackedLinear, PackedWeight


class GgufFiles(Checkpoint):
    def __init__(self, repository: Repository, name: str, device: torch.device) -> None:
        self.device, self.method = device, "gguf"
        model = GgufModel(name, repository.file)
        self._tensors = model.tensors
        with blaming(str(model.paths[0])):
            metadata = {key: model.value(key) for key in model.fields if not key.startswith("general.name")}
            self._architecture = architecture_of(metadata)
            shapes = {key: one.shape for key, one in self._tensors.items()}
            self.config = config_of(metadata, shapes, self.tensor)
        self.dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self.names = {key: self._architecture.name_of(key) for key in self._tensors if key != ROPE_FACTORS}
        self.generation_config = {name: one for name, one in self.config.items() if name.endswith("_token_id")}
        if (end_of_turn := metadata.get("tokenizer.ggml.eot_token_id")) is not None:
            self.generation_config["eos_token_id"] = sorted({end_of_turn, self.config["eos_token_id"]} - {None})

    def is_packed(self, keys: Mapping[str, str]) -> bool:
        return any(self._tensors[key].kind not in FLOATS for key in keys.values())

    def tensor(self, key: str) -> Tensor:
        stored = self._read(key)
        if (element := FLOATS.get(stored.tensor_type.name)) is None:  # a router, say, which stays dense
            values = read_gguf(stored._replace(data=stored.data.reshape(-1, stored.data.shape[-1]))).dequantize()
            return values.view(*stored.data.shape[:-1], -1)
        values = stored.data.view(torch_type(element))
        with blaming(key):
            return values if (heads := self._rotary_heads(key)) is None else unpermute(values, heads)

    def layer(self, prefix: str, name: str) -> PackedLinear:
        if f"{prefix}weight" not in self._tensors:
            raise InvalidProblemError(f"{prefix}weight: expected this tensor, got none")
        bias = self.tensor(f"{prefix}bias") if f"{prefix}bias" in self._tensors else None
        layer = read_gguf(self._read(f"{prefix}weight"), rotary_heads=self._rotary_heads(prefix))
        return layer if bias is None else layer.from_packed(layer.packed, bias)

    def stacks(self, keys: Mapping[str, str], name: str, experts: int) -> dict[str, PackedLinear]:
        def stack(weight: str, bias: str | None) -> PackedLinear:
            stored, shape = self._read(weight), self._tensors[weight].shape
            if len(shape) != 3:
                raise InvalidProblemError(f"{weight}: expected a matrix for each expert, got shape {shape}")
            first = read_gguf(stored._replace(data=stored.data[0])).packed
            whole = PackedWeight(first.format, shape, {"weight": stored.data})
            return PackedLinear.from_packed(whole, self.tensor(bias) if bias else None)

        parts = [end.removesuffix(".weight") for end in keys if end.endswith(".weight")]
        return {part: stack(keys[f"{part}.weight"], keys.get(f"{part}.bias")) for part in parts}

    def _read(self, key: str) -> Any:
        """As `gguf` has it, with a tensor of bytes as its `data`."""
        stored = self._tensors[key]
        data = stored.mapped.data.view(np.uint8)
        if self.device.type == "cpu":
            data = stored.read().reshape(data.shape)
        return stored.mapped._replace(data=torch.from_numpy(data).to(self.device))

    def _rotary_heads(self, key: str) -> int | None:
        fields = {".attn_q.": "num_attention_heads", ".attn_k.": "num_key_value_heads"}
        heads = (self.config[field] for part, field in fields.items() if part in key)
        return next(heads, None) if self._architecture.permutes_rope else None
