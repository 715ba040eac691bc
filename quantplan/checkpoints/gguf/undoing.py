"""Undoing what llama.cpp's converter does to tensors. Each step changes the views of one block in place."""

from collections.abc import Callable, Collection
from functools import partial
from math import prod

import torch
from torch import Tensor

from quantplan.checkpoints.gguf.fields import Fields
from quantplan.checkpoints.gguf.reader import unpermute
from quantplan.checkpoints.gguf.views import View, Views, joined
from quantplan.checkpoints.stored import blaming
from quantplan.runtime.errors import InvalidProblemError


class Block(Views):
    """The tensors of one layer, or of none, by their keys without `blk.N.`."""

    def __init__(self, layer: int | None, config: Fields) -> None:
        self.layer, self.config = layer, config
        self.prefix = "" if layer is None else f"blk.{layer}."
        self.kind = config["layer_types"][layer] if layer is not None and "layer_types" in config else None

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
                rows = _row_numbers(whole := self.pop(key), sum(parts.values()))
                views = [whole.rows(ids) for ids in rows.split([*parts.values()])]
            for part, view in zip(parts, views, strict=True):
                self.add(key.replace(module, part), view)

    def change(self, key: str, how: Callable[[View], View]) -> None:
        """Replace a tensor, if the block has it."""
        if key in self:
            with blaming(self.prefix + key):
                self[key] = how(self[key])

    def fuse(self, module: str, *parts: str, how: Callable[..., View] = joined) -> None:
        """Make one weight out of those of several modules, if the block has them all."""
        keys = [f"{part}.weight" for part in parts]
        if all(key in self for key in keys):
            with blaming(self.prefix + keys[0]):
                self.add(f"{module}.weight", how(*map(self.pop, keys)))


def _row_numbers(view: View, rows: int) -> Tensor:
    if view.shape[0] != rows:
        raise InvalidProblemError(f"expected {rows} rows, given the metadata, got shape {view.shape}")
    return torch.arange(rows)


def _reordered(view: View, rows: int, order: Callable[[Tensor], Tensor]) -> View:
    """`order` takes the stored rows' numbers, and gives them in the source model's order."""
    return view.rows(order(_row_numbers(view, rows)))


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


def split_qkv(block: Block, q_per_head: int = 1) -> None:
    """Gemma 4's layers with no window have heads of their own sizes."""
    config, wide = block.config, block.kind == "full_attention" and "global_head_dim" in block.config
    head_dim = config["global_head_dim" if wide else "head_dim"]
    kv = config["num_global_key_value_heads" if wide else "num_key_value_heads"] * head_dim
    block.split("attn_qkv", attn_q=config["num_attention_heads"] * head_dim * q_per_head, attn_k=kv, attn_v=kv)


def fuse_qkv(block: Block) -> None:
    block.fuse("attn_qkv", "attn_q", "attn_k", "attn_v")


def unpermute_rope(block: Block) -> None:
    for module, field in ("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads"):
        for key in block.keys_of(module):
            order = partial(unpermute, heads=block.config[field])
            block.change(key, partial(_reordered, rows=block[key].shape[0], order=order))


def add_zero_biases(block: Block, modules: Collection[str], device: torch.device) -> None:
    """llama.cpp takes each bias if it is there. A config gives one to all of these modules, or to none."""
    for module in modules:
        if weight := block.get(f"{module}.weight"):
            shape = weight.shape[:-1]
            block.setdefault(f"{module}.bias", View(shape, None, partial(torch.zeros, shape, device=device)))


def refuse_repeated_experts(block: Block) -> None:
    if block.keys_of("ffn_gate_up_exps") and (apart := block.keys_of("ffn_gate_exps") + block.keys_of("ffn_up_exps")):
        raise InvalidProblemError(f"{block.prefix}{apart[0]}: expected this tensor or ffn_gate_up_exps, got both")


def centre_norms(block: Block) -> None:
    """These models scale by 1 + weight, and the converter adds that 1. Linear attention's norm has none."""
    for key in [key for key in block if key.endswith("norm.weight") and key != "ssm_norm.weight"]:
        block[key] = block[key].decoded(lambda weight: weight - 1)


def drop_shared_kv(block: Block) -> None:
    """A layer that takes its KV cache from another never computes with these, which Gemma 4 ships all the same."""
    if (block.layer or 0) >= block.config["num_hidden_layers"] - block.config["num_kv_shared_layers"]:
        for module in "attn_k", "attn_v", "attn_k_norm":
            block.pop(f"{module}.weight", None)


def unsqueeze_convolutions(block: Block) -> None:
    """A depthwise convolution is stored without its axis of one input channel."""
    for key in "ssm_conv1d.weight", "shortconv.conv.weight":
        block.change(key, lambda view: view.reshaped(view.shape[0], 1, *view.shape[1:]))


def fuse_kv_b(block: Block) -> None:
    """MLA's up-projection is stored as the keys' part, transposed for each head, and the values'. It is decoded."""

    def fused(keys: View, values: View) -> View:
        heads, rank = block.config["num_attention_heads"], block.config["kv_lora_rank"]
        key_dim, value_dim = block.config["qk_nope_head_dim"], block.config["v_head_dim"]
        if (got := (keys.shape, values.shape)) != (expected := ((heads, rank, key_dim), (heads, value_dim, rank))):
            raise InvalidProblemError(f"expected this and attn_v_b to have the shapes {expected}, got {got}")
        shape = heads * (key_dim + value_dim), rank
        return View(shape, None, lambda: torch.cat([keys.values().mT, values.values()], 1).reshape(shape))

    block.fuse("attn_kv_b", "attn_k_b", "attn_v_b", how=fused)


def gated_delta_net(block: Block) -> None:
    """The converter stores the decay as -exp(A_log). A layer with full attention has a gate beside each query."""
    block.change("ssm_a", lambda view: view.decoded(lambda decay: (-decay).log()))
    if block.kind == "full_attention":
        split_qkv(block, q_per_head=2)


def _linear_heads(block: Block) -> tuple[int, int, int, int]:
    """Return the numbers of key heads and value heads, and the features in all of each."""
    key_heads, value_heads = block.config["linear_num_key_heads"], block.config["linear_num_value_heads"]
    key_dim, value_dim = block.config["linear_key_head_dim"], block.config["linear_value_head_dim"]
    return key_heads, value_heads, key_heads * key_dim, value_heads * value_dim


def interleave_qkvz(block: Block) -> None:
    """Qwen3-Next has q, k, v and z for each key head in turn. The converter gathers each, and sets z apart."""
    key_heads, _, keys, values = _linear_heads(block)

    def order(rows: Tensor) -> Tensor:
        return torch.cat([one.view(key_heads, -1) for one in rows.split([keys, keys, values, values])], 1).flatten()

    def fused(*parts: View) -> View:
        return _reordered(joined(*parts), 2 * keys + 2 * values, order)

    block.fuse("ssm_in", "attn_qkv", "attn_gate", how=fused)


def group_value_heads(block: Block) -> None:
    """Qwen3.5 has the value heads of one key head side by side. The converter has one of each key head in turn."""
    key_heads, value_heads, keys, values = _linear_heads(block)
    block.split("attn_qkv_gate", attn_qkv=2 * keys + values, attn_gate=values)
    block.split("ssm_beta_alpha", ssm_beta=value_heads, ssm_alpha=value_heads)

    def grouped(rows: Tensor) -> Tensor:
        return rows.view(value_heads // key_heads, key_heads, -1).transpose(0, 1).flatten()

    def after_keys(rows: Tensor) -> Tensor:
        return torch.cat([rows[: 2 * keys], grouped(rows[2 * keys :])])

    for key in "attn_qkv.weight", "ssm_conv1d.weight":
        block.change(key, lambda view: _reordered(view, 2 * keys + values, after_keys))
    block.change("attn_gate.weight", lambda view: _reordered(view, values, grouped))
    for key in "ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias":
        block.change(key, lambda view: _reordered(view, value_heads, grouped))
    if value_heads != key_heads:
        block.change("ssm_out.weight", lambda view: view.columns(grouped(torch.arange(value_heads))))
