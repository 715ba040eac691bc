"""The fields of a `config.json`, from a file's metadata. An architecture's record lists the groups that it has."""

from typing import Any, TypeAlias

from quantplan.checkpoints.gguf.metadata import Metadata
from quantplan.checkpoints.gguf.rope import rope_parameters

Fields: TypeAlias = dict[str, Any]


def decoder(file: Metadata) -> Fields:
    return {
        "hidden_size": file.size("embedding_length"),
        "num_hidden_layers": file.layers,
        "num_attention_heads": file.size("attention.head_count"),
        "max_position_embeddings": file.size("context_length"),
        "rms_norm_eps": file.real("attention.layer_norm_rms_epsilon"),
    }


def mlp(file: Metadata) -> Fields:
    return {"intermediate_size": file.size("feed_forward_length")}


def attention(file: Metadata, truncate: bool = True) -> Fields:
    """Grouped-query attention, in which a whole head is rotated."""
    head_dim = _head_dim(file)
    file.choice("rope.dimension_count", head_dim)
    return _heads(file) | {"rope_parameters": rope_parameters(file, head_dim, truncate)}


def _heads(file: Metadata) -> Fields:
    heads = file.size("attention.head_count")
    return {"head_dim": _head_dim(file), "num_key_value_heads": file.size("attention.head_count_kv", heads)}


def _head_dim(file: Metadata) -> int:
    usual = file.size("embedding_length") // file.size("attention.head_count")
    head_dim = file.size("attention.key_length", max(usual, 1))
    file.choice("attention.value_length", head_dim)
    return head_dim


def _windows(file: Metadata, period: int) -> list[str]:
    """The file has a flag for each layer, or a period, of which only the last layer attends to everything."""
    if isinstance(file.get(key := "attention.sliding_window_pattern"), list):
        slides = file.for_each_layer(key)
    else:
        period = file.size(key, period)
        slides = [(layer + 1) % period for layer in range(file.layers)]
    return ["sliding_attention" if one else "full_attention" for one in slides]


def _routing(file: Metadata, count: str) -> Fields:
    """`count` is what the config calls the number of experts."""
    if file.size("expert_used_count") > (experts := file.size("expert_count")):
        raise file.refusal("expert_used_count", f"at most the {experts} experts")
    return {count: experts, "num_experts_per_tok": file.size("expert_used_count")}


def mixtral_experts(file: Metadata) -> Fields:
    return _routing(file, "num_local_experts")


def qwen_experts(file: Metadata) -> Fields:
    size = file.size("expert_feed_forward_length", 0)
    size = size or file.size("feed_forward_length") // file.size("expert_used_count")
    return _routing(file, "num_experts") | {"moe_intermediate_size": size}


def qwen_shared_expert(file: Metadata) -> Fields:
    size = file.size("expert_shared_feed_forward_length", 0) or file.size("feed_forward_length")
    return {"shared_expert_intermediate_size": size}


def gpt_oss(file: Metadata) -> Fields:
    file.choice("rope.freq_base_swa", file.real("rope.freq_base", 10000))
    return attention(file, truncate=False) | {
        "sliding_window": file.size("attention.sliding_window"),
        "layer_types": _windows(file, 2),
    }
