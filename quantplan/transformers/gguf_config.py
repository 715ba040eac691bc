"""The config of transformers that a GGUF file's metadata stands for."""

from collections.abc import Callable, Mapping
from math import pi
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from quantplan.runtime.errors import InvalidProblemError, UnsupportedError

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "gpt-oss": "gpt_oss",
}
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_ROUTING = {"num_experts_per_tok": "expert_used_count"}
_QWEN_EXPERTS = {"num_experts": "expert_count", "moe_intermediate_size": "expert_feed_forward_length", **_ROUTING}
_OWN_SIZES = {
    "mixtral": {"num_local_experts": "expert_count", **_ROUTING},
    "qwen2_moe": {"shared_expert_intermediate_size": "expert_shared_feed_forward_length", **_QWEN_EXPERTS},
    "qwen3_moe": _QWEN_EXPERTS,
    "gpt_oss": {"num_local_experts": "expert_count", "sliding_window": "attention.sliding_window", **_ROUTING},
}
_TOKENS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
ROPE_FACTORS = "rope_freqs.weight"


def config_of(metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], Tensor]) -> Any:
    """`shapes` has every tensor of every part of the file."""
    architecture = metadata.get("general.architecture")
    if architecture not in _MODEL_TYPES:
        raise UnsupportedError(f"general.architecture: expected one of {', '.join(_MODEL_TYPES)}, got {architecture!r}")

    def value(key: str, default: Any = None) -> Any:
        if (found := metadata.get(f"{architecture}.{key}", default)) is None:
            raise InvalidProblemError(f"{architecture}.{key}: expected this in the metadata, got none")
        if not isinstance(found, str if key.endswith("type") else int | float):
            raise UnsupportedError(f"{architecture}.{key}: expected one value for all layers, got {found!r}")
        return found

    if "token_embd.weight" not in shapes:
        raise InvalidProblemError("token_embd.weight: expected this tensor, got none")
    model_type = "mixtral" if architecture == "llama" and value("expert_count", 0) else _MODEL_TYPES[architecture]
    fields = {name: value(key) for name, key in (_SIZES | _OWN_SIZES.get(model_type, {})).items()}
    heads = fields["num_attention_heads"]
    head_dim = value("attention.key_length", fields["hidden_size"] // max(heads, 1))
    if (rotated := value("rope.dimension_count", head_dim)) != head_dim:
        raise UnsupportedError(f"{architecture}.rope.dimension_count: expected a head's {head_dim}, got {rotated}")
    fields |= {name: metadata.get(f"tokenizer.ggml.{key}_token_id") for name, key in _TOKENS.items()}
    fields |= {
        "head_dim": head_dim,
        "num_key_value_heads": value("attention.head_count_kv", heads),
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "rope_parameters": _rope(value, read(ROPE_FACTORS) if ROPE_FACTORS in shapes else None),
    }
    if model_type in ("llama", "qwen3", "qwen3_moe"):
        fields["attention_bias"] = "blk.0.attn_q.bias" in shapes
    if model_type == "llama":
        fields["mlp_bias"] = "blk.0.ffn_up.bias" in shapes
    if model_type == "qwen3_moe":
        fields["norm_topk_prob"] = True
    if model_type == "gpt_oss" and fields["rope_parameters"]["rope_type"] == "yarn":
        fields["rope_parameters"]["truncate"] = False
    return AutoConfig.for_model(model_type, **fields)


def _rope(value: Callable[..., Any], factors: Tensor | None) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": float(value("rope.freq_base", 10000))}
    kind = value("rope.scaling.type", "linear" if value("rope.scaling.factor", 1) != 1 else "none")
    if kind not in ("none", "linear", "yarn") or (kind != "none" and factors is not None):
        raise UnsupportedError(f"rope.scaling.type: expected none, linear or yarn, or else {ROPE_FACTORS}, got {kind}")
    if kind != "none":
        rope |= {"rope_type": kind, "factor": float(value("rope.scaling.factor"))}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = value("rope.scaling.original_context_length")
    if factors is not None:
        rope |= _divided_by(factors.double().cpu(), rope["rope_theta"], value("context_length"))  # type: ignore[arg-type]
    return rope


def _divided_by(factors: Tensor, theta: float, context: int) -> dict[str, Any]:
    """A file has only a divisor for each frequency. Those of Llama 3 get their name back, which compiles better."""
    factor, low, high, trained = float(factors.max()), 1.0, 4.0, 8192
    turns = trained / (2 * pi) * theta ** -(torch.arange(len(factors), dtype=torch.float64) / len(factors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    if torch.allclose(factors, 1 / (kept + (1 - kept) / factor), rtol=1e-5):
        fields: dict[str, Any] = {"rope_type": "llama3", "low_freq_factor": low, "high_freq_factor": high}
        return fields | {"factor": factor, "original_max_position_embeddings": trained}
    fields = dict.fromkeys(["short_factor", "long_factor"], factors.tolist())
    fields |= dict.fromkeys(["factor", "attention_factor"], 1.0)
    return fields | {"rope_type": "longrope", "original_max_position_embeddings": context}
