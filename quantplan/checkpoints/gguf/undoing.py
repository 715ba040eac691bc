"""Undoing what llama.cpp's converter does to tensors. Each step changes the views of one block in place."""

from collections.abc import Collection
from functools import partial
from math import prod

import torch

from quantplan.checkpoints.gguf.fields import Fields
from quantplan.checkpoints.gguf.reader import unpermute
from quantplan.checkpoints.gguf.views import View, Views
from quantplan.checkpoints.stored import blaming
from quantplan.runtime.errors import InvalidProblemError


class Block(Views):
    """The tensors of one layer, or of none, by their keys without `blk.N.`."""

    def __init__(self, layer: int | None, config: Fields) -> None:
        self.layer, self.config = layer, config
        self.prefix = "" if layer is None else f"blk.{layer}."

    def keys_of(self, module: str) -> list[str]:
        return [key for key in (f"{module}.weight", f"{module}.bias") if key in self]

    def add(self, key: str, view: View) -> None:
        if key in self:
            raise InvalidProblemError(f"{self.prefix}{key}: expected this tensor or a fused one that has it, got both")
        self[key] = view

    def split(self, module: str, **parts: int) -> None:
        """Cut a fused module into parts with so many rows each."""
        for key in self.keys_of(module):
            with blaming(self.prefix + key):
                if (whole := self.pop(key)).shape[0] != (rows := sum(parts.values())):
                    raise InvalidProblemError(f"expected {rows} rows, given the metadata, got shape {whole.shape}")
                views = [whole.rows(ids) for ids in torch.arange(rows).split([*parts.values()])]
            for part, view in zip(parts, views, strict=True):
                self.add(key.replace(module, part), view)


def fold_scales(block: Block, named: Collection[str]) -> None:
    """A weight's `.scale` multiplies it, unless the architecture has `named` that as a tensor of its own.

    llama.cpp computes nothing with an `.input_scale`.
    """
    for module in [key.removesuffix(".weight") for key in block if key.endswith(".weight")]:
        block.pop(f"{module}.input_scale", None)
        if (key := f"{module}.scale") in block and key not in named:
            with blaming(block.prefix + key):
                block[f"{module}.weight"] = block[f"{module}.weight"].scaled(block.pop(key))


def decode_routers(block: Block) -> None:
    """Routers stay dense. The gate of a shared expert is stored as a vector."""
    for key in block.keys() & {"ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight"}:
        block[key] = block[key].reshaped(prod(block[key].shape[:-1]), block[key].shape[-1])


def split_qkv(block: Block) -> None:
    heads, kv_heads, head_dim = (
        block.config[one] for one in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    block.split("attn_qkv", attn_q=heads * head_dim, attn_k=kv_heads * head_dim, attn_v=kv_heads * head_dim)


def unpermute_rope(block: Block) -> None:
    for module, heads in ("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads"):
        for key in block.keys_of(module):
            with blaming(block.prefix + key):
                block[key] = block[key].rows(unpermute(torch.arange(block[key].shape[0]), block.config[heads]))


def add_zero_biases(block: Block, modules: Collection[str], device: torch.device) -> None:
    """llama.cpp takes each bias if it is there. A config gives one to all of these modules, or to none."""
    for module in modules:
        if weight := block.get(f"{module}.weight"):
            shape = weight.shape[:-1]
            block.setdefault(f"{module}.bias", View(shape, None, partial(torch.zeros, shape, device=device)))


def refuse_repeated_experts(block: Block) -> None:
    if block.keys_of("ffn_gate_up_exps") and (apart := block.keys_of("ffn_gate_exps") + block.keys_of("ffn_up_exps")):
        raise InvalidProblemError(f"{block.prefix}{apart[0]}: expected this tensor or ffn_gate_up_exps, got both")
