"""A checkpoint that is a GGUF file, in one part or several."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplan.checkpoints.checkpoint import Checkpoint
from quantplan.checkpoints.gguf import fields, tokens, undoing
from quantplan.checkpoints.gguf.architectures import ARCHITECTURES, Architecture
from quantplan.checkpoints.gguf.metadata import Metadata
from quantplan.checkpoints.gguf.undoing import Block
from quantplan.checkpoints.gguf.views import Views, stored_view
from quantplan.checkpoints.repository import Repository
from quantplan.checkpoints.stored import blaming
from quantplan.interop.gguf_files import GgufModel
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch import PackedLinear

_IN_A_BLOCK = re.compile(r"blk\.(0|[1-9][0-9]{0,8})\.(.*)")


class GgufFiles(Checkpoint):
    """Its tensors are those of the source model, so a key may stand for a part of a stored tensor, or for several."""

    def __init__(self, repository: Repository, name: str, device: torch.device) -> None:
        self.device, self.method = device, "gguf"
        self.dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self.names, self._views = {}, Views()
        model = GgufModel(name, repository.file)
        with blaming(str(model.paths[0])):
            record = _architecture(model)
            file = Metadata(model, _stored_views(model, device))
            self.config = _config(file, record)
            file.refuse_unread()
            self.config |= tokens.special_tokens(model, self.config["vocab_size"])
            self.generation_config = tokens.generation_config(model, self.config["vocab_size"])
            for block in _blocks(file, self.config):
                self._add(block, record)

    def _add(self, block: Block, record: Architecture) -> None:
        names = record.names(block.layer, self.config)
        undoing.fold_scales(block, names)
        for step in undoing.decode_routers, undoing.refuse_repeated_experts, *record.steps:
            step(block)
        undoing.add_zero_biases(block, record.optionally_biased(self.config), self.device)
        for key, view in block.items():
            if key not in names:
                raise InvalidProblemError(f"{block.prefix}{key}: expected no such tensor, given the metadata")
            self.names[block.prefix + key], self._views[block.prefix + key] = names[key], view

    def is_packed(self, keys: Mapping[str, str]) -> bool:
        """A layer's experts are packed only if all their stacks are."""
        formats = [self._views[key].format for end, key in keys.items() if end.endswith("weight")]
        return bool(formats) and all(formats)

    def tensor(self, key: str) -> Tensor:
        with blaming(key):
            return self._views[key].values()

    def layer(self, prefix: str, name: str) -> PackedLinear:
        return self._layer(prefix, "a matrix", 2)

    def stacks(self, keys: Mapping[str, str], name: str, experts: int) -> dict[str, PackedLinear]:
        weights = {end.removesuffix(".weight"): key for end, key in keys.items() if end.endswith(".weight")}
        return {
            part: self._layer(key.removesuffix("weight"), "a matrix for each expert", 3)
            for part, key in weights.items()
        }

    def _layer(self, prefix: str, expected: str, axes: int) -> PackedLinear:
        with blaming(key := f"{prefix}weight"):
            if len((view := self._views[key]).shape) != axes:
                raise InvalidProblemError(f"expected {expected}, got shape {view.shape}")
            bias = self._views.get(f"{prefix}bias")
            return PackedLinear.from_packed(view.packed(), bias.values() if bias else None)


def _architecture(model: GgufModel) -> Architecture:
    if (kind := model.value("general.type", "model")) != "model":
        raise UnsupportedError(f"general.type: expected a model, got {kind!r}")
    if not model.architecture:
        raise InvalidProblemError("general.architecture: expected this in the metadata, got none")
    if (record := ARCHITECTURES.get(model.architecture)) is None:
        raise UnsupportedError(
            f"quantplan cannot open GGUF files of the architecture {model.architecture!r} yet. It has "
            f"{', '.join(sorted(ARCHITECTURES))}"
        )
    return record.with_experts if record.with_experts and model.value(f"{model.architecture}.expert_count") else record


def _stored_views(model: GgufModel, device: torch.device) -> Views:
    views = {}
    for key, stored in model.tensors.items():
        with blaming(key):
            views[key] = stored_view(stored, device)
    return views


def _config(file: Metadata, record: Architecture) -> dict[str, Any]:
    if "token_embd.weight" not in file.tensors:
        raise InvalidProblemError("token_embd.weight: expected this tensor, got none")
    config = {
        "model_type": record.model_type,
        "architectures": [record.model_class],
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    for group in fields.decoder, *record.fields:
        config |= group(file)
    for flag, modules in record.optional_biases.items():
        ends = tuple(f".{module}.bias" for module in (*modules, *["attn_qkv"] * ("attn_q" in modules)))
        config[flag] = any(key.endswith(ends) for key in file.tensors)
    return {**config, **record.constants}


def _blocks(file: Metadata, config: dict[str, Any]) -> list[Block]:
    """The blocks that only draft tokens are left out. A tensor beyond the last block keeps its whole key."""
    outer, blocks = Block(None, config), [Block(layer, config) for layer in range(file.blocks)]
    for key, view in file.tensors.items():
        if (found := _IN_A_BLOCK.fullmatch(key)) and int(found[1]) < file.blocks:
            blocks[int(found[1])][found[2]] = view
        else:
            outer[key] = view
    return [outer, *blocks[: file.layers]]
