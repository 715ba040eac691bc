"""The tensors that `llama-quantize` treats apart, by their names."""

import re

_LEFT_ALONE = re.compile(  # llama.cpp does not multiply by these, or they are too small to be worth it
    r"_norm\.|ffn_gate_(inp|tid2eid)\.|engram_gate\.|altup|laurel|per_layer_model_proj|position_embd|token_types"
    r"|ssm_conv1d|shortconv\.conv|conv2d_spatial\.|conv_dw|indexer\.[kq]_proj\.|attn_rel_b\."
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\."
    r"|\.rel_pos|\.patch_(embd|merger)|sam\.(pos_embd|neck\.|net_)"
    r"|^a\.(conv1d|gen\.wav\.quant)\.|a\.rvq\.codebook|mm\.a\.code_embd"
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_LEFT_ALONE_IN = {
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)|ssm_([fg]_[ab]|beta)\.|attn_(kv_a_mqa|[kv]_b)\.",
    **dict.fromkeys(["inkling2", "inkling2_loop"], r"_(conv|clip|res_query)\.weight|attn_rel_bias\.|\.loop_"),
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.|mudd_",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}
_Q8_0_IN = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj", "muse-spark": r"ffn_latent|attn_gate\."}


def is_left_alone(name: str, architecture: str) -> bool:
    return bool(_LEFT_ALONE.search(name)) or _matches(_LEFT_ALONE_IN, name, architecture)


def is_q8_0_in_every_mixture(name: str, architecture: str) -> bool:
    return _matches(_Q8_0_IN, name, architecture)


def _matches(patterns: dict[str, str], name: str, architecture: str) -> bool:
    return architecture in patterns and bool(re.search(patterns[architecture], name))
