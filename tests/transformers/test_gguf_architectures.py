"""Files that tools/write_gguf_models.py had llama.cpp convert and quantize, against their source models."""

import random
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import quantplan as qp
import quantplan.torch as qt
from quantplan.checkpoints.gguf.architectures import ARCHITECTURES
from quantplan.checkpoints.gguf.files import GgufFiles
from quantplan.checkpoints.repository import Repository
from quantplan.transformers import load
from tests.transformers.makers import edited_gguf
from tests.transformers.test_gguf_metadata import changes_to

FOLDER = Path(__file__).with_name("gguf")
NAMES = sorted(path.stem for path in FOLDER.glob("*.gguf"))
OPTIONAL = re.compile(r"^output\.|attn_\w+\.bias")
# The layers that cannot stay packed: routers, and those whose blocks the converter cut across.
DENSE = {
    "deepseek2": {"kv_b_proj"},
    "gemma4": {"per_layer_model_projection"},  # which llama-quantize leaves alone
    "gemma4-moe": {"proj"},
    "qwen2moe": {"shared_expert_gate"},
    "qwen35moe": {"shared_expert_gate", "out_proj"},
    "qwen3next": {"shared_expert_gate"},
}


@torch.no_grad()
def agrees(model, name):
    theirs = np.load(FOLDER / f"{name}.npz")
    ours = model(torch.from_numpy(theirs["tokens"]).to(model.device)).logits[0, theirs["positions"]]
    assert_close(ours.cpu(), torch.from_numpy(theirs["logits"]), rtol=1e-3, atol=1e-4)


def has_dense_weights(module):
    if isinstance(module, nn.Linear | nn.Embedding):
        return not isinstance(module, qt.PackedLinear | qt.PackedEmbedding)
    return isinstance(getattr(module, "down_proj", None), nn.Parameter)


def edited(name, tmp_path, **changes):
    return edited_gguf(FOLDER / f"{name}.gguf", tmp_path / "m.gguf", **changes)


def test_each_architecture_has_a_file():
    assert ARCHITECTURES.keys() - {*NAMES} == {"qwen2", "qwen3", "qwen3moe", "gpt-oss"}  # which other tests write


@pytest.mark.parametrize("name", NAMES)
def test_logits_are_those_of_the_source_model(name, device, tmp_path):
    model = load(FOLDER / f"{name}.gguf", device=device, dtype=torch.float32)
    agrees(model, name)
    dense = {path.rpartition(".")[2] for path, one in model.named_modules() if has_dense_weights(one)}
    assert dense == DENSE.get(name, set())
    model.save_pretrained(tmp_path)
    agrees(load(tmp_path, device=device), name)


def fused(prefix, whole, *parts):
    def changes(stored):
        keys = [f"{prefix}{part}.weight" for part in parts]
        values = np.concatenate([gguf.dequantize(*stored[key]) for key in keys])
        return dict.fromkeys(keys) | {f"{prefix}{whole}.weight": values}

    return changes


def split(prefix, whole, **parts):
    def changes(stored):
        blocks, kind = stored[f"{prefix}{whole}.weight"]
        pieces = np.split(blocks, np.cumsum([*parts.values()])[:-1])
        own = {f"{prefix}{part}.weight": (one, kind) for part, one in zip(parts, pieces, strict=True)}
        return {f"{prefix}{whole}.weight": None, **own}

    return changes


def older_mla(stored):
    changes = {}
    for block in "blk.0.attn", "blk.1.attn":
        keys, values = (gguf.dequantize(*stored[f"{block}_{part}_b.weight"]) for part in "kv")
        changes |= {f"{block}_k_b.weight": None, f"{block}_v_b.weight": None}
        changes[f"{block}_kv_b.weight"] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(-1, 64)
    return changes


OLDER_MLA = {"key_length": 48, "value_length": 24, "key_length_mla": None, "value_length_mla": None, "head_count_kv": 4}
DRAFT = {"blk.2.nextn.eh_proj.weight": np.ones((64, 128), "f4"), "blk.2.attn_norm.weight": np.ones(64, "f4")}


@pytest.mark.parametrize(
    ("name", "tensors", "metadata"),
    [
        ("phi3", split("blk.0.", "attn_qkv", attn_q=64, attn_k=32, attn_v=32), {}),
        ("qwen35", split("blk.0.", "attn_qkv_gate", attn_qkv=320, attn_gate=192), {"attention.recurrent_layers": None}),
        ("qwen3next", fused("blk.0.", "attn_gate", "attn_gate"), {}),
        ("qwen3next", fused("blk.1.", "attn_qkv", "attn_q", "attn_k", "attn_v"), {}),
        ("gemma4", fused("blk.1.", "attn_qkv", "attn_q", "attn_k", "attn_v"), {}),
        ("gemma4", {"blk.3.attn_k.weight": np.ones((64, 64), "f4"), "blk.3.attn_k_norm.weight": np.ones(32, "f4")}, {}),
        ("deepseek2", older_mla, {f"attention.{key}": one for key, one in OLDER_MLA.items()}),
        (
            "granite",
            {},
            {"attention.head_count_kv": [2], "ssm.conv_kernel": 4, "expert_count": 0},
        ),  # as Granite 4 has it
        ("gemma3", {}, {"mm.tokens_per_image": 256, "vision.block_count": 27}),
        ("glm4moe", DRAFT, {"block_count": 3, "nextn_predict_layers": 1}),
    ],
)
def test_other_layouts_of_the_same_model(name, tensors, metadata, tmp_path):
    metadata = {f"{name}.{key}": one for key, one in metadata.items()}
    agrees(load(edited(name, tmp_path, tensors=tensors, metadata=metadata)), name)


def test_lfm2_has_the_widths_that_only_vllm_reads():
    config = load(FOLDER / "lfm2.gguf").config
    assert config.conv_dim == config.block_dim == config.hidden_size


def test_the_largest_gemma_3_scales_attention_by_its_width(tmp_path):
    def deeper(stored):
        first = {key.removeprefix("blk.0."): one for key, one in stored.items() if key.startswith("blk.0.")}
        return {f"blk.{layer}.{key}": one for layer in range(6, 62) for key, one in first.items()}

    metadata = {"gemma3.block_count": 62, "gemma3.attention.head_count": 2}
    path = edited("gemma3", tmp_path, tensors=deeper, metadata=metadata)
    assert (
        GgufFiles(Repository(str(tmp_path), {}), path.name, torch.device("cpu")).config["query_pre_attn_scalar"] == 32
    )


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek2", "expert_gating_func", None),
        ("deepseek2", "attention.temperature_scale", 0.1),
        ("glm4", "rope.dimension_sections", [1, 1, 2, 0]),
        ("glm4moe", "expert_gating_func", 1),
        ("glm4moe", "expert_group_count", 3),
        ("granite", "rope.scaling.finetuned", False),
        ("lfm2", "attention.sliding_window", 8),
        ("phi3", "rope.scaling.type", "yarn"),
        ("gemma4", "attention.head_count_kv", [2, 2, 1, 2]),
        ("qwen35", "ssm.time_step_rank", 3),
    ],
)
def test_variants_that_transformers_cannot_run_are_refused(name, key, value, tmp_path):
    with pytest.raises(qp.UnsupportedError, match=f"m.gguf: {name}.{key}: "):
        load(edited(name, tmp_path, metadata={f"{name}.{key}": value}))


@pytest.mark.parametrize("name", NAMES)
def test_a_changed_file_is_an_error_unless_llama_cpp_runs_it(name, tmp_path):
    """It does without a head or a bias. Other tests have the logits for those."""
    for changes in changes_to(FOLDER / f"{name}.gguf", random.Random(name), 2):
        if not any(one is None and OPTIONAL.search(key) for key, one in changes.get("tensors", {}).items()):
            with pytest.raises(qp.QuantPlanError):
                load(edited(name, tmp_path, **changes))
