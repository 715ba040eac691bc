"""A record for each architecture that a GGUF file can name: how its metadata and tensors map to transformers'."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from quantplan.checkpoints.gguf import fields, undoing
from quantplan.checkpoints.gguf.metadata import Metadata

_MLP = "gate", "up", "down"
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _MLP},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _MLP},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}" for part in (*_MLP, "gate_up")},
}


class Architecture(NamedTuple):
    model_type: str
    model_class: str
    fields: Sequence[Callable[[Metadata], dict[str, Any]]]  # each gives some of the config
    steps: Sequence[Callable[[undoing.Block], None]] = (undoing.split_qkv,)  # each undoes some of the converter's work
    constants: Mapping[str, Any] = {}  # more of the config
    optional_biases: Mapping[str, Sequence[str]] = {}  # for a flag of the config, the modules that it gives a bias
    biases: Sequence[str] = ()  # the modules that always have one
    block: Mapping[str, str] = _BLOCK  # for a block's module, its name within a decoder layer
    tensors: Mapping[str, str] = {}  # likewise, for a tensor that is no module's weight or bias
    outer: Mapping[str, str] = _OUTER  # for a module that is in no block, its name
    with_experts: "Architecture | None" = None  # what it stands for if it has an `expert_count`

    def optionally_biased(self, config: Mapping[str, Any]) -> list[str]:
        return [module for flag, modules in self.optional_biases.items() if config[flag] for module in modules]

    def names(self, layer: int | None, config: Mapping[str, Any]) -> dict[str, str]:
        """Return what transformers calls each tensor that a block may have."""
        if layer is None:
            return {f"{module}.weight": f"{name}.weight" for module, name in self.outer.items()}
        names = {f"{module}.weight": f"{name}.weight" for module, name in self.block.items()}
        names |= {f"{one}.bias": f"{self.block[one]}.bias" for one in (*self.biases, *self.optionally_biased(config))}
        return {key: f"model.layers.{layer}.{name}" for key, name in (names | dict(self.tensors)).items()}


def _block(**modules: str) -> dict[str, str]:
    """Return the usual modules with these changes. No two have one place in the model."""
    return {module: name for module, name in _BLOCK.items() if name not in modules.values()} | modules


_QKV = "attn_q", "attn_k", "attn_v"
_ATTENTION_BIAS = {"attention_bias": (*_QKV, "attn_output")}
_LLAMA_BIASES = _ATTENTION_BIAS | {"mlp_bias": tuple(f"ffn_{part}" for part in _MLP)}
_LLAMA_STEPS = undoing.split_qkv, undoing.unpermute_rope
_DENSE = fields.attention, fields.mlp

ARCHITECTURES = {
    "llama": Architecture(
        "llama",
        "LlamaForCausalLM",
        _DENSE,
        _LLAMA_STEPS,
        optional_biases=_LLAMA_BIASES,
        with_experts=Architecture("mixtral", "MixtralForCausalLM", (*_DENSE, fields.mixtral_experts), _LLAMA_STEPS),
    ),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM", _DENSE, biases=_QKV),
    "qwen2moe": Architecture(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        (*_DENSE, fields.qwen_experts, fields.qwen_shared_expert),
        constants={"norm_topk_prob": False, "tie_word_embeddings": False},
        optional_biases={"qkv_bias": _QKV},
    ),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", _DENSE, optional_biases=_ATTENTION_BIAS),
    "qwen3moe": Architecture(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        (*_DENSE, fields.qwen_experts),
        constants={"norm_topk_prob": True},
        optional_biases=_ATTENTION_BIAS,
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        "GptOssForCausalLM",
        (fields.gpt_oss, fields.mlp, fields.mixtral_experts),
        constants={"tie_word_embeddings": False},
        biases=(*_QKV, "attn_output", "ffn_gate_inp", *(f"ffn_{part}_exps" for part in _MLP)),
        block=_block(ffn_gate_inp="mlp.router", post_attention_norm="post_attention_layernorm"),
        tensors={"attn_sinks.weight": "self_attn.sinks"},
    ),
}
