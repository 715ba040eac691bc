"""A record for each architecture that a GGUF file can name: how its metadata and tensors map to transformers'."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}" for part in ("gate", "up", "gate_up", "down")},
}


class Architecture(NamedTuple):
    model_type: str
    sizes: Mapping[str, str] = _SIZES  # for a field of the config, its key in the metadata
    biases: Mapping[str, str] = {}  # for a field, the tensor whose presence sets it
    constants: Mapping[str, Any] = {}
    yarn: Mapping[str, Any] = {}  # more of the rope's parameters, where that is YaRN
    block: Mapping[str, str] = _BLOCK  # for a block's tensor or module, its name within a decoder layer
    permutes_rope: bool = False  # the converter reorders the rows of q and k
    with_experts: "Architecture | None" = None  # what it stands for if it has an `expert_count`

    def name_of(self, key: str) -> str:
        """Return what transformers calls a tensor. One that is unknown keeps its key."""
        match key.split("."):
            case ["blk", number, module, end] if f"{module}.{end}" in self.block:
                return f"model.layers.{number}.{self.block[f'{module}.{end}']}"
            case ["blk", number, module, end] if module in self.block:
                return f"model.layers.{number}.{self.block[module]}.{end}"
            case [module, end] if module in _MODULES:
                return f"{_MODULES[module]}.{end}"
        return key


_ATTENTION_BIAS = {"attention_bias": "blk.0.attn_q.bias"}
_ROUTED = _SIZES | {"num_experts_per_tok": "expert_used_count"}
_MIXTRAL = _ROUTED | {"num_local_experts": "expert_count"}
_QWEN_MOE = _ROUTED | {"num_experts": "expert_count", "moe_intermediate_size": "expert_feed_forward_length"}

ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        biases=_ATTENTION_BIAS | {"mlp_bias": "blk.0.ffn_up.bias"},
        permutes_rope=True,
        with_experts=Architecture("mixtral", _MIXTRAL, permutes_rope=True),
    ),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", biases=_ATTENTION_BIAS),
    "qwen2moe": Architecture(
        "qwen2_moe", _QWEN_MOE | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
    ),
    "qwen3moe": Architecture("qwen3_moe", _QWEN_MOE, _ATTENTION_BIAS, {"norm_topk_prob": True}),
    "gpt-oss": Architecture(
        "gpt_oss",
        _MIXTRAL | {"sliding_window": "attention.sliding_window"},
        yarn={"truncate": False},
        block=_BLOCK
        | {
            "ffn_gate_inp": "mlp.router",
            "attn_sinks.weight": "self_attn.sinks",
            "post_attention_norm": "post_attention_layernorm",
        },
    ),
}
