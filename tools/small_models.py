"""A small model with random weights of any architecture that transformers has, and an input for it."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

MOST_PARAMETERS, VOCABULARY = 2 * 10**7, 320
_DEPTH = re.compile(r"(num_hidden_|num_|n_|(num_)?(en|de)coder_)layers?|depth|num_blocks")
_SIZES = {  # by a pattern of their names
    r"(\w+_)?vocab_size\w*": VOCABULARY,
    r"(out_|word_embed_proj_|projection_|encoder_|decoder_)?(hidden_size|hidden_dim|dim)|d_model|n_embd": 64,
    r"emb(ed)?_dim|embedding_(size|dim)|lru_width|text_hidden_size|adapter_in_dim|attention_hidden_size": 64,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_dim)\w*|d_ff|dff|n_inner|d_inner|\w+_lora_rank": 32,
    r"(num_|n_|encoder_|decoder_)(attention_|key_value_|kv_|query_)?heads?": 2,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|experts_top_k|moe_top_k": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|(mamba_)?n_groups": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_HEADS = {r"head_dim|d_kv|d_head|attention_head_dim|kv_channels": 32, r"rotary_dim": 16}
_STATE_SPACES = {r"mamba_(n|num)_heads": 8, r"mamba_(d_head|head_dim)": 16, r"mamba_d_ssm": 128}
_GIVEN: dict[str, dict[str, Any]] = {  # what the default configs of some types lack
    "dots1": {"n_shared_experts": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}, "ffn_config": {"ffn_hidden_size": 64}},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"], "attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 64, "n_mamba_heads": 8, "mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}


def small_models(kind: Any) -> Iterator[Callable[[], Any]]:
    """Yield functions that build one, from the smallest up. Not each fits every architecture."""
    # Some split their rotary dimensions in a way that needs heads of 64 or 128.
    wider = ({names: width if size == 64 else size for names, size in _SIZES.items()} for width in (128, 256))
    tables = _SIZES | _HEADS | _STATE_SPACES, _SIZES | _STATE_SPACES, _SIZES, *wider
    for is_shallow, sizes in [*product([True], tables), *product([False], tables[:2])]:
        yield partial(_built, kind, sizes, is_shallow)


def _shrunk(config: Any, sizes: dict[str, int], is_shallow: bool) -> dict[str, Any]:
    """Return the fields that differ from the config's."""
    config.allow_global_per_layer_attribute_access = True
    fields, own, ids = config.to_dict(), dict[str, Any](), count(VOCABULARY - 1, -1)
    depth = next((one for name, one in fields.items() if _DEPTH.fullmatch(name) and type(one) is int), None)
    lists = {name: one for name, one in fields.items() if isinstance(one, list) and len(one) == depth}
    kinds = [str([one[layer] for one in lists.values()]) for layer in range(depth or 0)]
    kept = sorted({0, 1, *[*map(kinds.index, dict.fromkeys(kinds))][:4]} & {*range(depth or 0)})
    for name, value in fields.items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
        if isinstance(inner := getattr(config, name, None), PreTrainedConfig):
            own[name] = {"model_type": inner.model_type, **_shrunk(inner, sizes, is_shallow)}
        elif is_shallow and name in lists:
            own[name] = [value[layer] for layer in kept]
        elif is_shallow and _DEPTH.fullmatch(name) and type(value) is int:
            own[name] = min(value, len(kept))
        elif size is not None and (
            type(value) is int or (value is None and re.search("expert|head_dim|key_value|moe_inter", name))
        ):
            own[name] = min(size, value) if value and "vocab" in name else size
        elif re.search(r"token_(id|index)$", name) and value is not None and torch.tensor(value).max() >= VOCABULARY:
            own[name] = next(ids)
    return own | _GIVEN.get(config.model_type, {})


def _built(kind: Any, sizes: dict[str, int], is_shallow: bool) -> Any:
    """Each weight of a matrix is -1, 0 or 1 times a constant, so that symmetric 8-bit codes hold it exactly."""
    config = kind.config_class(**_shrunk(kind.config_class(), sizes, is_shallow))
    with torch.device("meta"):
        if (parameters := kind(config).num_parameters()) > MOST_PARAMETERS:
            raise MemoryError(f"{parameters} parameters")
    torch.manual_seed(0)
    model = kind(config).float().eval()
    for one in model.parameters():
        if one.dim() > 1:
            one.data = torch.randint(-1, 2, one.shape).to(one.dtype) * (one.numel() / len(one)) ** -(
                1 / 3 if one.dim() == 3 else 0.5
            )
        elif one.is_floating_point():
            one.data += torch.randn_like(one) * 0.05
    return model


@torch.no_grad()
def output_of(model: Any) -> Tensor:
    """Return its logits, or else its first output, for an input of its main kind that is always the same."""
    torch.manual_seed(0)
    config, main = model.config, model.main_input_name
    taken, tokens = inspect.signature(model.forward).parameters, torch.randint(3, 24, (1, 8))
    if main == "pixel_values" or taken.keys() >= {"pixel_values", "return_loss"}:  # such as CLIP
        size = getattr(vision := getattr(config, "vision_config", config), "image_size", 64)
        shape = getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)
        inputs = {"pixel_values": torch.randn(1, *shape)} | ({"input_ids": tokens} if "input_ids" in taken else {})
    elif main == "input_features":
        inputs = {main: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        inputs = {main: torch.randn(1, 4000)} if main == "input_values" else {"input_ids": tokens}
    if config.is_encoder_decoder and "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = tokens
    outputs = model(**inputs, **({"use_cache": False} if "use_cache" in taken else {}))
    first: Tensor = outputs.logits if getattr(outputs, "logits", None) is not None else outputs[0]
    return first.float()
