"""The fields of a `config.json`, from a file's metadata. An architecture's record lists the groups that it has."""

from math import nextafter
from typing import Any, TypeAlias

from quantplan.checkpoints.gguf.metadata import Metadata
from quantplan.checkpoints.gguf.rope import divisors, rope_parameters
from quantplan.runtime.errors import UnsupportedError

Fields: TypeAlias = dict[str, Any]

_SIGMOID = 2  # as an `expert_gating_func`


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


def partly_rotated_attention(file: Metadata) -> Fields:
    head_dim = _head_dim(file)
    rotated = file.size("rope.dimension_count", head_dim)
    if rotated > head_dim or rotated % 2:
        raise file.refusal("rope.dimension_count", f"an even number up to a head's {head_dim}")
    share = rotated / head_dim
    share = share if int(share * head_dim) == rotated else nextafter(share, 1)  # transformers rounds the product down
    return _heads(file) | {"rope_parameters": rope_parameters(file, rotated) | {"partial_rotary_factor": share}}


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


def phi3(file: Metadata) -> Fields:
    """llama.cpp passes over the window, which the source model has."""
    file.choice("rope.scaling.type", "none", "longrope")
    file.choice("rope.scaling.factor", 1)
    return {
        "sliding_window": file.size("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": file.size("rope.scaling.original_context_length", 0)
        or file.size("context_length"),
    }


def granite(file: Metadata) -> Fields:
    """A Granite 4 with no Mamba layers is stored as a Granite, with the sizes that those layers would have had."""
    file.choice("rope.scaling.finetuned", True)  # or else there is no RoPE
    for key in "conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank":
        file.get(f"ssm.{key}")
    return {
        "logits_scaling": file.real("logit_scale"),
        "residual_multiplier": file.real("residual_scale", 0) or 1.0,
        "embedding_multiplier": file.real("embedding_scale", 0) or 1.0,
        "attention_multiplier": file.real("attention.scale", 0) or _head_dim(file) ** -0.5,
    }


def lfm2(file: Metadata) -> Fields:
    """A layer with no KV heads is a convolution."""
    counts, head_dim = file.for_each_layer("attention.head_count_kv"), _head_dim(file)
    file.choice("rope.dimension_count", head_dim)
    return {
        "head_dim": head_dim,
        "num_key_value_heads": _shared(file, "attention.head_count_kv", [one for one in counts if one]),
        "layer_types": ["full_attention" if one else "conv" for one in counts],
        **dict.fromkeys(["conv_dim", "block_dim"], file.size("embedding_length")),  # which only vLLM reads
        "conv_L_cache": file.size("shortconv.l_cache"),
        "norm_eps": file.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(file, head_dim),
    }


def _shared(file: Metadata, key: str, values: list[int]) -> int:
    """Return the one value that the layers of one kind have for a key."""
    if len({*values}) != 1 or not values[0]:
        raise file.refusal(key, "one positive value for all the layers of a kind")
    return values[0]


def gemma3(file: Metadata) -> Fields:
    """No key has the scale of attention. llama.cpp knows the one model that differs, 27B, by its depth."""
    fields, window = attention(file), file.size("attention.sliding_window", 0)
    by_width = file.size("embedding_length") // file.size("attention.head_count")
    layer_types = _windows(file, 6)
    return fields | {
        **_gemma(file, fields["rope_parameters"]),
        "query_pre_attn_scalar": by_width if file.layers == 62 else fields["head_dim"],
        "sliding_window": window or file.size("context_length"),
        "layer_types": layer_types if window else ["full_attention"] * file.layers,
    }


def _gemma(file: Metadata, rope: Fields) -> Fields:
    """`rope` is that of the layers with no window. The others' is never scaled."""
    file.choice("rope.scaling.attn_factor", 1)
    sliding = {"rope_type": "default", "rope_theta": file.real("rope.freq_base_swa", 10000)}
    return {
        "rope_parameters": {"full_attention": rope, "sliding_attention": sliding},
        "final_logit_softcapping": file.real("final_logit_softcapping", 0) or None,
    }


def gemma4(file: Metadata) -> Fields:
    """Layers with no window have wider heads, and may have fewer KV heads, whose keys also serve as values."""
    layer_types, wide, narrow = _windows(file, 6), _head_dim(file), file.size("attention.key_length_swa")
    if layer_types[-1] != "full_attention":
        raise file.refusal("attention.sliding_window_pattern", "a last layer with no window")
    for key, size in ("attention.value_length_swa", narrow), ("rope.dimension_count_swa", narrow):
        file.choice(key, size)
    file.choice("rope.dimension_count", wide)
    counts = [*zip(layer_types, file.for_each_layer(key := "attention.head_count_kv"), strict=True)]
    sliding, full = (
        _shared(file, key, [count for kind, count in counts if kind == one])
        for one in ("sliding_attention", "full_attention")
    )
    first_full = f"blk.{layer_types.index('full_attention')}"
    return _gemma(file, _proportional_rope(file, wide)) | {
        "layer_types": layer_types,
        "sliding_window": file.size("attention.sliding_window"),
        "head_dim": narrow,
        "global_head_dim": wide,
        "num_key_value_heads": sliding,
        "num_global_key_value_heads": full,
        "attention_k_eq_v": not {f"{first_full}.attn_v.weight", f"{first_full}.attn_qkv.weight"} & file.tensors.keys(),
    }


def _proportional_rope(file: Metadata, head_dim: int) -> Fields:
    """The converter stills the features that are not rotated, by dividing their frequencies by 1e30."""
    each = divisors(file, "rope_freqs.weight", head_dim)
    rotated = int((each == 1).sum())
    if not (each[rotated:] > 1e29).all():
        raise UnsupportedError("rope_freqs.weight: expected ones, and then 1e30 for the features that are not rotated")
    share, theta = rotated / len(each), file.real("rope.freq_base", 10000)
    return {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": theta}


def gemma4_layers(file: Metadata) -> Fields:
    """The last layers may take their KV cache from earlier ones, and then may have MLPs of twice the width."""
    widths, shared = file.for_each_layer("feed_forward_length"), file.size("attention.shared_kv_layers", 0)
    if shared >= file.layers:
        raise file.refusal("attention.shared_kv_layers", f"fewer than the {file.layers} layers")
    return {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": file.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.tensors["token_embd.weight"].shape[0],
    }


def gemma4_experts(file: Metadata) -> Fields:
    fields = qwen_experts(file)
    return {"enable_moe_block": True, "top_k_experts": fields.pop("num_experts_per_tok"), **fields}


def gated_delta_net(file: Metadata) -> Fields:
    """Qwen's linear attention, which most of its layers have."""
    interval = file.size("full_attention_interval", 4)
    recurs = [(layer + 1) % interval for layer in range(file.layers)]
    if file.get("attention.recurrent_layers") is not None:
        recurs = file.for_each_layer("attention.recurrent_layers")
    key_heads, value_heads = file.size("ssm.group_count"), file.size("ssm.time_step_rank")
    if value_heads % key_heads or file.size("ssm.inner_size") % value_heads:
        raise file.refusal("ssm.time_step_rank", "a multiple of ssm.group_count that divides ssm.inner_size")
    return {
        "layer_types": ["linear_attention" if one else "full_attention" for one in recurs],
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": file.size("ssm.inner_size") // value_heads,
    }


def multimodal_attention(file: Metadata) -> Fields:
    """The frequencies are dealt out among time, height and width, which for text are all the same."""
    fields, sections = partly_rotated_attention(file), file.get("rope.dimension_sections")
    if not isinstance(sections, list) or [*map(type, sections)] != [int] * 4 or sections[3]:
        raise file.refusal("rope.dimension_sections", "three counts and a 0")
    fields["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    return fields


def latent_attention(file: Metadata) -> Fields:
    """DeepSeek's MLA. Newer files describe the latent as the one KV head, and have the real heads in `*_mla`."""
    rank, rotated = file.size("attention.kv_lora_rank"), file.size("rope.dimension_count")
    heads, latent = file.size("attention.head_count"), file.size("attention.key_length_mla", 0)
    key, value = file.size("attention.key_length"), file.size("attention.value_length")
    file.choice("attention.head_count_kv", 1 if latent else heads)
    if latent:
        key, value = latent, file.size("attention.value_length_mla")
    if key <= rotated:
        raise file.refusal("rope.dimension_count", f"fewer than a head's {key}")
    rope = rope_parameters(file, rotated)
    if mscale := round(10 * file.real("rope.scaling.yarn_log_multiplier", 0), 6):
        file.choice("rope.scaling.attn_factor", 1)
        rope |= {"mscale": mscale, "mscale_all_dim": mscale} if rope["rope_type"] != "default" else {}
    return {
        "num_key_value_heads": heads,
        "q_lora_rank": file.size("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": rank,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
        "rope_parameters": rope,
    }


def sigmoid_experts(file: Metadata) -> Fields:
    """The MoE of DeepSeek-V3 and GLM, whose router picks groups of experts first."""
    file.choice("expert_gating_func", _SIGMOID)
    fields, groups = _routing(file, "n_routed_experts"), file.size("expert_group_count", 0) or 1
    used = file.size("expert_group_used_count", 0) or 1
    if fields["n_routed_experts"] % groups or not used <= groups <= fields["n_routed_experts"] // 2:
        raise file.refusal("expert_group_count", f"{used} or more equal groups of two or more experts")
    return fields | {
        "n_group": groups,
        "topk_group": used,
        "moe_intermediate_size": file.size("expert_feed_forward_length"),
        "n_shared_experts": file.size("expert_shared_count"),
        "first_k_dense_replace": file.size("leading_dense_block_count", 0),
        "routed_scaling_factor": file.real("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": bool(file.choice("expert_weights_norm", False, True)),
        "num_nextn_predict_layers": 0,
    }


def deepseek_v3(file: Metadata) -> Fields:
    """With no gating function, a file is of DeepSeek-V2, unless llama.cpp knows it for GLM-4.7-Flash by its sizes."""
    is_glm = file.layers in (47, 48) and file.tensors["token_embd.weight"].shape[0] == 154880
    if file.get("expert_gating_func", _SIGMOID if is_glm else None) != _SIGMOID:
        raise file.refusal("expert_gating_func", f"{_SIGMOID}, the sigmoid, as quantplan cannot open DeepSeek-V2 yet")
    return latent_attention(file) | sigmoid_experts(file)


def glm4_moe(file: Metadata) -> Fields:
    return sigmoid_experts(file) | {"use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors}
