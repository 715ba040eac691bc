"""GGUF files, against a dense model that holds what `gguf` decodes."""

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import load, read_gguf
from tests.support.language_models import logits, tiny
from tests.transformers.makers import by_gguf, edited_gguf
from tests.transformers.test_mixtures import EXPERTS, as_gguf


def mixed(key):
    return {"attn_q": "Q4_0", "attn_k": "F16", "attn_v": "BF16", "attn_output": "F32"}.get(key.split(".")[-2], "Q8_0")


def q8(key):
    return "Q8_0"


def agree(ours, theirs):
    assert_close(logits(ours), logits(theirs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [("llama", {"attention_bias": True}), ("qwen2", {"tie_word_embeddings": True}), ("qwen3", {"head_dim": 32})],
)
def test_weights_and_logits(model_type, fields, device, tmp_path):
    theirs = by_gguf(tiny(model_type, **fields), tmp_path / "m.gguf", mixed)
    ours = load(tmp_path / "m.gguf", device=device, dtype=torch.float32)
    packed = {name: one for name, one in ours.named_modules(remove_duplicate=False) if isinstance(one, qt.GgufLinear)}
    assert len(packed) == 6
    for name, layer in packed.items():
        assert torch.equal(layer.dequantize().cpu(), theirs.get_submodule(name.removesuffix(".layer")).weight)
    agree(ours, theirs)
    assert (ours.lm_head is ours.model.embed_tokens.layer) == (model_type == "qwen2")
    assert ours.num_parameters() == theirs.num_parameters()
    assert ours.num_parameters(exclude_embeddings=True) == theirs.num_parameters(exclude_embeddings=True)


def test_transformers_reads_the_same_model(tmp_path):
    by_gguf(tiny(), tmp_path / "m.gguf", mixed, metadata={"llama.rope.dimension_count": 16})
    agree(load(tmp_path, gguf_file="m.gguf"), AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="m.gguf"))


def test_the_reader_on_a_files_own_tensor(tmp_path):
    theirs = by_gguf(tiny(), tmp_path / "m.gguf", q8)
    stored = {one.name: one for one in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    layer = read_gguf(stored["blk.0.attn_k.weight"], rotary_heads=2)
    assert torch.equal(layer.dequantize(), theirs.model.layers[0].self_attn.k_proj.weight)


LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "factor": 8.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("rope", "named"),
    [
        ({"rope_type": "llama3", **LLAMA_3}, "llama3"),
        ({"rope_type": "llama3", **LLAMA_3, "original_max_position_embeddings": 64}, "longrope"),
        ({"rope_type": "linear", "factor": 4.0}, "linear"),
        ({"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8192}, "yarn"),
    ],
)
def test_scaled_rotations(rope, named, tmp_path):
    model = tiny(max_position_embeddings=131072, rope_parameters={"rope_theta": 5e5, **rope})
    frequencies, tensors, metadata = model.model.rotary_emb.inv_freq, None, {}
    if rope["rope_type"] == "llama3":
        tensors = lambda _: {"rope_freqs.weight": 5e5 ** -(torch.arange(8) / 8) / frequencies}  # noqa: E731
    else:
        scaling = {"type": named, "factor": rope["factor"], "original_context_length": 8192}
        metadata = {f"llama.rope.scaling.{key}": one for key, one in scaling.items()}
    theirs = by_gguf(model, tmp_path / "m.gguf", q8, tensors=tensors, metadata=metadata)
    ours = load(tmp_path / "m.gguf")
    assert ours.config.rope_parameters["rope_type"] == named
    assert_close(ours.model.rotary_emb.inv_freq, frequencies, rtol=1e-5, atol=0)
    agree(ours, theirs)


def test_a_file_in_parts(tmp_path):
    theirs = by_gguf(tiny(), tmp_path / "m.gguf", q8, split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    agree(load(first), theirs)
    agree(load(tmp_path, gguf_file=second.name), theirs)

    with pytest.raises(qp.InvalidProblemError, match=r"-00001-of-00003.gguf, as it is one part"):
        load(first.rename(tmp_path / "renamed.gguf"))
    (tmp_path / "renamed.gguf").rename(first)
    third.unlink()
    with pytest.raises(qp.InvalidProblemError, match=f"{third.name}: expected this file"):
        load(first)


@pytest.mark.parametrize("kept", [0, 3, 40, 1500, 4000, -100])
def test_a_file_that_is_cut_short(kept, tmp_path):
    by_gguf(tiny(), path := tmp_path / "m.gguf", q8)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(qp.InvalidProblemError, match=r"m\.gguf: expected a whole GGUF file"):
        load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": lambda _: {"blk.0.ffn_up.weight": None}}, "mlp.up_proj.weight: expected this tensor"),
        ({"tensors": lambda _: {"blk.0.ffn_up.weight": torch.ones(96, 64)}}, r"up_proj: .*\(128, 64\), got \(96, 64\)"),
        ({"tensors": lambda _: {"blk.1.ffn_up.weight": torch.ones(128, 64)}}, "blk.1.ffn_up.weight: expected no such"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "m.gguf: llama.rope.dimension_count: expected 16, got 8"),
        ({"metadata": {"general.architecture": "mamba"}}, "m.gguf: quantplan cannot open .* 'mamba' yet. It has"),
    ],
)
def test_what_disagrees_with_the_metadata(changes, message, tmp_path):
    by_gguf(tiny(), tmp_path / "m.gguf", q8, **changes)
    with pytest.raises(qp.QuantPlanError, match=message):
        load(tmp_path / "m.gguf")


@pytest.mark.parametrize("absent", ["attn_output", "attn_q", "ffn_up"])
@pytest.mark.parametrize("format", ["Q8_0", "F32"])
def test_each_bias_may_be_absent(absent, format, tmp_path):
    model = tiny(attention_bias=True, mlp_bias=True)
    name = {"attn_output": "self_attn.o_proj", "attn_q": "self_attn.q_proj", "ffn_up": "mlp.up_proj"}[absent]
    model.model.layers[0].get_submodule(name).bias.data.zero_()
    theirs = by_gguf(model, tmp_path / "m.gguf", lambda _: format, tensors=lambda _: {f"blk.0.{absent}.bias": None})
    agree(load(tmp_path / "m.gguf"), theirs)


@pytest.mark.parametrize(
    ("model_type", "format", "ends"),
    [("llama", "Q8_0", ["weight"]), ("llama", "F16", ["weight", "bias"]), ("qwen2", "Q4_0", ["weight", "bias"])],
)
def test_fused_qkv(model_type, format, ends, tmp_path):
    def fused(stored):
        changes = {}
        for end in ends:
            parts, kinds = zip(*(stored[f"blk.0.attn_{part}.{end}"] for part in "qkv"), strict=True)
            changes |= {f"blk.0.attn_{part}.{end}": None for part in "qkv"}
            changes[f"blk.0.attn_qkv.{end}"] = np.concatenate(parts), kinds[0]
        return changes

    theirs = by_gguf(tiny(model_type, attention_bias=True), tmp_path / "m.gguf", lambda _: format)
    ours = load(edited_gguf(tmp_path / "m.gguf", tmp_path / "fused.gguf", tensors=fused))
    agree(ours, theirs)
    assert isinstance(ours.model.layers[0].self_attn.k_proj, qt.GgufLinear) == (format != "F16")


def scaled_nvfp4(weight):
    """Return random blocks and a factor for each matrix, and fill `weight` with what `gguf` makes of them."""
    rng, kind = np.random.default_rng(weight.numel()), gguf.GGMLQuantizationType.NVFP4
    blocks = rng.integers(0, 256, (*weight.shape[:-1], weight.shape[-1] // 64, 36), np.uint8)
    blocks[..., :4] = rng.choice([0x30, 0x35, 0x3A, 0x41, 0x03, 0x7F], blocks[..., :4].shape)
    blocks, scale = blocks.reshape(*weight.shape[:-1], -1), rng.uniform(0.02, 0.05, weight.shape[:-2] or 1).astype("f4")
    weight.data.copy_(torch.from_numpy(gguf.dequantize(blocks, kind) * scale.reshape(*weight.shape[:-2], 1, 1)))
    return {"weight": (blocks, kind), "scale": scale, "input_scale": scale * 3}


def test_scales_multiply_their_weights(device, tmp_path):
    theirs = by_gguf(tiny(), tmp_path / "m.gguf", q8)
    layer = theirs.model.layers[0]
    tensors = {f"blk.0.ffn_down.{end}": one for end, one in scaled_nvfp4(layer.mlp.down_proj.weight).items()}
    tensors["blk.0.attn_q.scale"] = np.float32([1.5])
    layer.self_attn.q_proj.weight.data *= 1.5
    ours = load(edited_gguf(tmp_path / "m.gguf", tmp_path / "s.gguf", tensors=tensors), device=device, dtype="float32")
    decoded = ours.model.layers[0].mlp.down_proj.packed.dequantize().cpu()
    assert_close(decoded, layer.mlp.down_proj.weight.data, rtol=2**-22, atol=0)  # the two scales are multiplied first
    agree(ours, theirs)


def test_each_expert_has_its_own_scale(device, tmp_path):
    theirs = as_gguf("qwen3_moe", tmp_path / "m.gguf", "Q8_0")
    gate, up = theirs.get_submodule(EXPERTS).gate_up_proj.data.chunk(2, 1)
    tensors = {f"blk.0.ffn_gate_exps.{end}": one for end, one in scaled_nvfp4(gate).items()}
    tensors |= {f"blk.0.ffn_up_exps.{end}": one for end, one in scaled_nvfp4(up).items()}
    tensors["blk.0.ffn_up_exps.scale"] = tensors["blk.0.ffn_up_exps.scale"] * 2
    up *= 2
    ours = load(edited_gguf(tmp_path / "m.gguf", tmp_path / "s.gguf", tensors=tensors), device=device, dtype="float32")
    assert isinstance(ours.get_submodule(EXPERTS), qt.PackedExperts)
    agree(ours, theirs)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_a_dense_stack_of_experts_beside_quantized_ones(model_type, tmp_path):
    theirs = as_gguf(model_type, tmp_path / "m.gguf", lambda key: "F16" if "down" in key else "Q8_0")
    agree(load(tmp_path / "m.gguf"), theirs)


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_a_quantized_router_is_decoded(model_type, tmp_path):
    theirs = as_gguf(model_type, tmp_path / "m.gguf", lambda _: "Q8_0")
    agree(load(tmp_path / "m.gguf"), theirs)


@pytest.mark.parametrize("format", ["Q8_0", "F32"])
def test_the_model_does_not_depend_on_its_file(format, tmp_path):
    theirs = by_gguf(tiny(), path := tmp_path / "m.gguf", lambda _: format)
    ours = load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    agree(ours, theirs)
