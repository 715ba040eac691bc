"""GGUF files, against a dense model that holds what `gguf` decodes."""

import gguf
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import load, read_gguf
from tests.support.language_models import logits, tiny
from tests.transformers.makers import by_gguf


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
        ({"metadata": {"llama.rope.dimension_count": 8}}, "m.gguf: llama.rope.dimension_count: expected a head's 16"),
        ({"metadata": {"general.architecture": "mamba"}}, "m.gguf: general.architecture: expected one of llama"),
    ],
)
def test_what_disagrees_with_the_metadata(changes, message, tmp_path):
    by_gguf(tiny(), tmp_path / "m.gguf", q8, **changes)
    with pytest.raises(qp.QuantPlanError, match=message):
        load(tmp_path / "m.gguf")
