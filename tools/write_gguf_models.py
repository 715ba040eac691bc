"""Remakes the tiny GGUF models of tests/transformers with llama.cpp's own converter and `llama-quantize`.

    python -m tools.write_gguf_models LLAMA_CPP_SOURCE LLAMA_QUANTIZE [NAME ...]

Beside each file go the logits of its source model, once that holds the weights that `gguf` decodes from the file.
No code of ours says where they belong. The converter does, when given a twin whose weights are their own positions.
"""

import argparse
import copy
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from tests.support.language_models import tiny

FOLDER = Path(__file__).parents[1] / "tests/transformers/gguf"
TOKENS = torch.randint(256, (1, 96), generator=torch.Generator().manual_seed(0))
POSITIONS = [0, 1, 7, 15, 16, 17, 31, 32, 47, 48, 64, 95]  # whose logits are kept

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_MOE |= {"shared_expert_intermediate_size": 64}
_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 32}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_HYBRID = {"num_hidden_layers": 2, "layer_types": [_LINEAR, _FULL], "full_attention_interval": 2, **_DELTA_NET}
_GEMMA4 = {"sliding_window": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0}
_SIGMOID_MOE = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 2}
_SIGMOID_MOE |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "num_mtp_layers": 0}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]}

# For each file, its model's type and config, and the converter's options.
MODELS: dict[str, tuple[str, dict[str, Any], list[str]]] = {
    "llama": (
        "llama",
        {"attention_bias": True, "rope_parameters": _YARN | {"beta_fast": 8.0, "attention_factor": 1.3}},
        ["--fuse-qkv"],
    ),
    "qwen2moe": ("qwen2_moe", _QWEN_MOE, []),
    "qwen3next": ("qwen3_next", _HYBRID | _QWEN_MOE, ["--no-mtp"]),
    "qwen35": (
        "qwen3_5_text",
        _HYBRID | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "rope_parameters": _MROPE},
        ["--no-mtp", "--fuse-qkv"],
    ),
    "qwen35moe": (
        "qwen3_5_moe_text",
        _HYBRID | _QWEN_MOE | {"rope_parameters": _MROPE},
        ["--no-mtp", "--fuse-gate-up-exps"],
    ),
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "intermediate_size": 32,
            "sliding_window": 16,
            "query_pre_attn_scalar": 16,
            "rope_parameters": {
                _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
                _SLIDING: {"rope_type": "default", "rope_theta": 1e3},
            },
        },
        [],
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [_SLIDING, _FULL] * 2, "intermediate_size": 32}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 256},
        [],
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
        [],
    ),
    "phi3": (
        "phi3",
        {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 64, "sliding_window": 48},
        [],
    ),
    "glm4": ("glm4", {}, []),
    "glm4moe": ("glm4_moe", _SIGMOID_MOE | {"attention_bias": True, "use_qk_norm": True}, ["--no-mtp"]),
    "deepseek2": (
        "deepseek_v3",
        _SIGMOID_MOE
        | {"n_group": 4, "topk_group": 2, "scoring_func": "sigmoid", "num_key_value_heads": 4}
        | {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24}
        | {"rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
        [],
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0},
        [],
    ),
    "lfm2": ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", _FULL], "block_multiple_of": 32}, []),
}


def source_model(model_type: str, fields: dict[str, Any]) -> Any:
    """The buffers that it stores, such as a router's bias, are random too."""
    model = tiny(model_type, **{"max_position_embeddings": 512, "pad_token_id": 0} | copy.deepcopy(fields))
    for name, buffer in model.named_buffers():
        if name in model.state_dict():
            buffer += torch.randn_like(buffer) * 0.1
    return model


def convert(model: Any, path: Path, options: list[str]) -> None:
    """The converter knows only real tokenizers, so it is given a vocabulary in place of reading one."""

    def set_vocab(converter: Any) -> None:
        converter.gguf_writer.add_tokenizer_model("llama")
        converter.gguf_writer.add_token_list([chr(256 + one) for one in range(model.config.vocab_size)])
        converter.gguf_writer.add_eos_token_id(model.config.eos_token_id)

    model.save_pretrained(folder := path.with_suffix(""))
    vocabulary = {"model": {"vocab": [*range(model.config.vocab_size)]}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma's embedding is cut to this
    converter = importlib.import_module("conversion").get_model_class(type(model).__name__)
    arguments = ["convert", str(folder), "--outfile", str(path), "--outtype", "f32", *options]
    with mock.patch.object(converter, "set_vocab", set_vocab), mock.patch.object(sys, "argv", arguments):
        importlib.import_module("convert_hf_to_gguf").main()


def hold_decoded(model: Any, path: Path, options: list[str], scratch: Path) -> None:
    """Give `model` the values of each tensor that the file has quantized."""
    gguf = importlib.import_module("gguf")
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    twin = copy.deepcopy(model)
    torch.nn.utils.vector_to_parameters(torch.arange(len(weights), dtype=torch.float32), twin.parameters())
    for parameter in twin.parameters():
        parameter.data = parameter.data.clone()
    convert(twin, scratch / "positions.gguf", options)
    positions = {one.name: one.data for one in gguf.GGUFReader(scratch / "positions.gguf").tensors}
    for one in gguf.GGUFReader(path).tensors:
        if one.tensor_type != gguf.GGMLQuantizationType.F32:
            weights.numpy()[positions[one.name].astype(int)] = gguf.dequantize(one.data, one.tensor_type)
    torch.nn.utils.vector_to_parameters(weights, model.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("quantize", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS])
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.source), str(arguments.source / "gguf-py")]
    FOLDER.mkdir(exist_ok=True)
    for name in arguments.names:
        model_type, fields, options = MODELS[name]
        model, path = source_model(model_type, fields), FOLDER / f"{name}.gguf"
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            convert(model, dense := Path(scratch) / f"{name}.gguf", options)
            subprocess.run([arguments.quantize, dense, path, "Q4_K_M", "1"], check=True)
            hold_decoded(model, path, options, Path(scratch))
            logits = model(TOKENS).logits[0, POSITIONS]
        np.savez(path.with_suffix(".npz"), tokens=TOKENS, positions=POSITIONS, logits=logits)


if __name__ == "__main__":
    main()
