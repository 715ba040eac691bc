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

_GEMMA = _block(
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_GEMMA4 = Architecture(
    "gemma4_text",
    "Gemma4ForCausalLM",
    (fields.gemma4, fields.gemma4_layers),
    (undoing.split_qkv, undoing.drop_shared_kv),
    block=_GEMMA
    | {"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm"},
    tensors={"layer_output_scale.weight": "layer_scalar"},
    outer=_OUTER
    | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
)
_GEMMA4_MOE = _GEMMA4._replace(
    fields=(*_GEMMA4.fields, fields.gemma4_experts),
    block={
        **_GEMMA4.block,
        **{f"ffn_{part}_exps": f"experts.{part}" for part in (*_MLP, "gate_up")},
        "ffn_gate_inp": "router.proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
    tensors={**_GEMMA4.tensors, "ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale"},
)

_QWEN_MOE = fields.qwen_experts, fields.qwen_shared_expert
_DELTA_NET = _block(
    post_attention_norm="post_attention_layernorm",
    ssm_conv1d="linear_attn.conv1d",
    ssm_norm="linear_attn.norm",
    ssm_out="linear_attn.out_proj",
)
_DELTA_NET_TENSORS = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
_QWEN35 = Architecture(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    (fields.multimodal_attention, fields.gated_delta_net, fields.mlp),
    (undoing.centre_norms, undoing.gated_delta_net, undoing.group_value_heads, undoing.unsqueeze_convolutions),
    block=_DELTA_NET
    | {
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
    },
    tensors=_DELTA_NET_TENSORS,
)

_SHARED_EXPERTS = {f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _MLP}
_ROUTER_BIAS = {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}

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
        (*_DENSE, *_QWEN_MOE),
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
    "qwen3next": Architecture(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        (fields.partly_rotated_attention, fields.gated_delta_net, fields.mlp, *_QWEN_MOE),
        (undoing.centre_norms, undoing.gated_delta_net, undoing.interleave_qkvz, undoing.unsqueeze_convolutions),
        constants={"norm_topk_prob": True},
        block=_DELTA_NET | {"ssm_in": "linear_attn.in_proj_qkvz", "ssm_ba": "linear_attn.in_proj_ba"},
        tensors=_DELTA_NET_TENSORS,
    ),
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35._replace(
        model_type="qwen3_5_moe_text",
        model_class="Qwen3_5MoeForCausalLM",
        fields=(fields.multimodal_attention, fields.gated_delta_net, *_QWEN_MOE),
    ),
    "gemma3": Architecture(
        "gemma3_text",
        "Gemma3ForCausalLM",
        (fields.gemma3, fields.mlp),
        (undoing.split_qkv, undoing.centre_norms),
        block=_GEMMA,
    ),
    "gemma4": _GEMMA4._replace(with_experts=_GEMMA4_MOE),
    "phi3": Architecture(
        "phi3",
        "Phi3ForCausalLM",
        (fields.phi3, fields.partly_rotated_attention, fields.mlp),
        (undoing.fuse_qkv,),
        block=_block(attn_qkv="self_attn.qkv_proj", ffn_up="mlp.gate_up_proj"),
    ),
    "glm4": Architecture(
        "glm4",
        "Glm4ForCausalLM",
        (fields.partly_rotated_attention, fields.mlp),
        optional_biases={"attention_bias": _QKV},
        block=_block(
            post_attention_norm="post_self_attn_layernorm",
            post_ffw_norm="post_mlp_layernorm",
            ffn_up="mlp.gate_up_proj",
        ),
    ),
    "glm4moe": Architecture(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        (fields.partly_rotated_attention, fields.mlp, fields.glm4_moe),
        optional_biases={"attention_bias": _QKV},
        block=_block(post_attention_norm="post_attention_layernorm", **_SHARED_EXPERTS),
        tensors=_ROUTER_BIAS,
    ),
    "deepseek2": Architecture(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        (fields.deepseek_v3, fields.mlp),
        (undoing.fuse_kv_b,),
        constants={"topk_method": "noaux_tc", "scoring_func": "sigmoid"},  # transformers assumes these, and vLLM asks
        block=_block(
            attn_q_a="self_attn.q_a_proj",
            attn_q_a_norm="self_attn.q_a_layernorm",
            attn_q_b="self_attn.q_b_proj",
            attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa",
            attn_kv_a_norm="self_attn.kv_a_layernorm",
            attn_kv_b="self_attn.kv_b_proj",
            **_SHARED_EXPERTS,
        ),
        tensors=_ROUTER_BIAS,
    ),
    "granite": Architecture(
        "granite", "GraniteForCausalLM", (*_DENSE, fields.granite), _LLAMA_STEPS, optional_biases=_LLAMA_BIASES
    ),
    "lfm2": Architecture(
        "lfm2",
        "Lfm2ForCausalLM",
        (fields.lfm2, fields.mlp),
        (undoing.split_qkv, undoing.unsqueeze_convolutions),
        constants={"block_auto_adjust_ff_dim": False},
        block=_block(
            attn_norm="operator_norm",
            attn_output="self_attn.out_proj",
            attn_q_norm="self_attn.q_layernorm",
            attn_k_norm="self_attn.k_layernorm",
            ffn_norm="ffn_norm",
            ffn_gate="feed_forward.w1",
            ffn_down="feed_forward.w2",
            ffn_up="feed_forward.w3",
            **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
        ),
        outer={"token_embd": "model.embed_tokens", "token_embd_norm": "model.embedding_norm", "output": "lm_head"},
    ),
}
