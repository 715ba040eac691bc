"""What a GGUF file says is obeyed or refused, and never passed over."""

import copy
import random
from math import log

import gguf
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import quantplan as qp
from quantplan.transformers import load
from tests.support.language_models import TOKENS, logits, tiny
from tests.transformers.makers import by_gguf, edited_gguf
from tests.transformers.test_mixtures import as_gguf

LONG = torch.randint(256, (1, 96), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 512}
USUAL = 1 + 0.1 * log(4)  # YaRN's gain for that factor


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    by_gguf(tiny(), path := tmp_path_factory.mktemp("gguf") / "m.gguf", lambda _: "F32")
    return path


@pytest.mark.parametrize(
    ("keys", "rope", "gain"),
    [
        ({"scale_linear": 4.0}, {"rope_type": "linear", "factor": 4.0}, 1),
        ({"scale_linear": 2.0, "scaling.factor": 4.0}, {"rope_type": "linear", "factor": 4.0}, 1),
        ({"scaling.type": "none", "scaling.factor": 4.0}, {}, 1),
        ({"scaling.factor": 0.0}, {}, 1),
        ({"scaling.attn_factor": 1.5}, {}, 1.5),
        ({"scaling.attn_factor": 1.5, "scaling.factor": 4.0}, {"rope_type": "linear", "factor": 4.0}, 1.5),
        (YARN_KEYS | {"scaling.attn_factor": 1.5}, YARN, 1.5),
        ({"scaling.type": "yarn", "scaling.factor": 4.0}, YARN | {"original_max_position_embeddings": 2048}, 1),
        (YARN_KEYS | {"scaling.yarn_attn_factor": 1.5}, YARN | {"attention_factor": 1.5}, 1),
        (YARN_KEYS | {"scaling.yarn_attn_factor": 1 / USUAL}, YARN, 1 / USUAL),
        (YARN_KEYS | {"scaling.yarn_beta_fast": 4.0}, YARN | {"beta_fast": 4.0}, 1),
        (YARN_KEYS | {"scaling.yarn_beta_slow": 8.0}, YARN | {"beta_slow": 8.0}, 1),
        (YARN_KEYS | {"scaling.yarn_truncate": False, "scaling.yarn_ext_factor": 1.0}, YARN | {"truncate": False}, 1),
    ],
)
@torch.no_grad()
def test_rope_keys_are_obeyed(keys, rope, gain, llama, tmp_path):
    theirs = tiny(rope_parameters={"rope_type": "default", "rope_theta": 1e4, **rope})
    theirs.model.rotary_emb.attention_scaling *= gain
    ours = load(
        edited_gguf(llama, tmp_path / "m.gguf", metadata={f"llama.rope.{key}": one for key, one in keys.items()})
    )
    assert_close(ours(LONG).logits, theirs(LONG).logits, rtol=1e-4, atol=1e-5)


def test_gpt_oss_obeys_its_pattern_of_windows(tmp_path):
    theirs = as_gguf("gpt_oss", tmp_path / "m.gguf", "F32")
    metadata = {"gpt-oss.attention.sliding_window": 2, "gpt-oss.attention.sliding_window_pattern": [False]}
    ours = load(edited_gguf(tmp_path / "m.gguf", tmp_path / "full.gguf", metadata=metadata))
    assert_close(logits(ours), logits(theirs))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.causal", False),
        ("llama.attention.value_length", 8),
        ("llama.attention.head_count", 0),
        ("llama.attention.head_count_kv", [2, 1]),
        ("llama.attention.layer_norm_rms_epsilon", float("nan")),
        ("llama.embedding_length", "64"),
        ("llama.expert_group_count", 2),
        ("llama.nextn_predict_layers", 1),
        ("llama.rope.scaling.type", "dynamic"),
        ("llama.rope.scaling.attn_factor", 0.0),
        ("llama.rope.scaling.yarn_ext_factor", 0.5),
        ("llama.not_invented_yet", 1),
        ("prism.hadamard.version", 1),
        ("general.type", "adapter"),
        ("tokenizer.ggml.eot_token_id", "7"),
    ],
)
def test_other_keys_are_refused_by_name(key, value, llama, tmp_path):
    with pytest.raises(qp.QuantPlanError, match=f"m.gguf: {key}: "):
        load(edited_gguf(llama, tmp_path / "m.gguf", metadata={key: value}))


def test_harmless_keys(llama, tmp_path):
    own = {"attention.causal": True, "vocab_size": 256, "expert_count": 0, "rope.scaling.finetuned": True}
    metadata = {f"llama.{key}": one for key, one in own.items()} | {"general.tags": ["a"], "someone.quantized_on": "x"}
    assert torch.equal(logits(load(edited_gguf(llama, tmp_path / "m.gguf", metadata=metadata))), logits(load(llama)))


def with_vocabulary(source, path, texts, size=256, **ids):
    metadata = {"tokenizer.ggml.tokens": [texts.get(one, f"t{one}") for one in range(size)]}
    metadata |= {"tokenizer.ggml.token_type": [1] * size}
    return edited_gguf(source, path, metadata=metadata | {f"tokenizer.ggml.{key}": one for key, one in ids.items()})


@pytest.mark.parametrize(
    ("texts", "ids", "stops"),
    [
        ({9: "<|eot_id|>", 8: "<|eom_id|>", 7: "<|end_of_text|>", 6: "<|start_header_id|>"}, {}, {2, 7, 8, 9}),
        ({5: "<|im_end|>", 6: "<|fim_pad|>", 7: "<|repo_name|>", 8: "<|file_sep|>"}, {}, {2, 5, 6, 7, 8}),
        ({6: "<|fim_pad|>"}, {"fim_pad_token_id": 3, "eom_token_id": 4, "eot_token_id": 5}, {2, 3, 4, 5}),
        ({5: "<|end|>"}, {}, {2, 5}),
        ({5: "<|end|>", 6: "<|return|>", 7: "<|call|>"}, {}, {2, 6, 7}),
        ({5: "</s>", 6: "<|tool_response>", 7: "<turn|>"}, {}, {2, 6, 7}),
        ({5: "<\uff5cend▁of▁sentence\uff5c>"}, {"eos_token_id": None, "eot_token_id": 999}, {2, 5}),
    ],
)
def test_stop_tokens_are_those_of_llama_cpp(texts, ids, stops, llama, tmp_path):
    ours = load(with_vocabulary(llama, tmp_path / "m.gguf", texts, **ids))
    assert {*np.atleast_1d(ours.generation_config.eos_token_id)} == stops


def test_generation_stops_at_the_end_of_a_turn_and_avoids_suppressed_tokens(tmp_path):
    theirs = by_gguf(tiny(vocab_size=2048), tmp_path / "m.gguf", lambda _: "F32")
    best, second = logits(theirs)[0, -1].topk(2).indices.tolist()
    path = with_vocabulary(
        tmp_path / "m.gguf", tmp_path / "v.gguf", {second: "<|eot_id|>"}, 2048, suppress_tokens=[best]
    )
    assert load(path).generate(TOKENS, max_new_tokens=4)[0, TOKENS.shape[1] :].tolist() == [second]


# llama.cpp computes with each of these in some architecture.
KEYS = {
    "attention.causal": False,
    "attention.clamp_kqv": 0.1,
    "attention.max_alibi_bias": 8.0,
    "attention.temperature_scale": 0.5,
    "attention.rope_pattern": [False],
    "attn_logit_softcapping": 0.5,
    "embedding_length_out": 32,
    "swiglu_clamp_exp": [0.1],
    "rope.section_order": "xyzt",
    "rope.scaling.alpha": 2.0,
}
MODULES = "attn_q attn_qkv attn_k_norm attn_sinks ffn_norm ffn_up ffn_gate_inp ffn_down_exps ffn_gate_up_exps ssm_a"


def changes_to(path, rng, count):
    """Yield a few of each kind: a key more, a tensor more, and a tensor fewer."""
    reader = gguf.GGUFReader(path)
    architecture, stored = reader.fields["general.architecture"].contents(), [one.name for one in reader.tensors]
    for key in rng.sample([*KEYS], count):
        yield {"metadata": {f"{architecture}.{key}": KEYS[key]}}
    others = [
        f"blk.{block}.{one}.{end}" for block in (0, 99) for one in MODULES.split() for end in ("weight", "lora_a")
    ]
    others += ["output.bias", "output_norm.bias", "blk.0.attn_norm.bias", "blk.0.ffn_down_exps.bias", "cls.weight"]
    for key in rng.sample([one for one in others if one not in stored], count):
        yield {"tensors": {key: np.ones(rng.choice([(64,), (64, 64), (4, 64, 64)]), "f4")}}
    for key in rng.sample(stored, count):
        yield {"tensors": {key: None}}


def without(model, key):
    """Return the model that llama.cpp runs if a file lacks this tensor, or None if there is none."""
    model = copy.deepcopy(model)
    if key == "output.weight":
        model.lm_head.weight = model.model.embed_tokens.weight
    elif key in (biases := {f"blk.0.attn_{one}.bias": f"{one[0]}_proj" for one in ("q", "k", "v", "output")}):
        model.model.layers[0].self_attn.get_submodule(biases[key]).bias.data.zero_()
    else:
        return None
    return model


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("format", ["Q8_0", "F16"])
def test_a_changed_file_gives_the_right_logits_or_an_error(model_type, format, tmp_path):
    if model_type in ("llama", "qwen2", "qwen3"):
        theirs = by_gguf(tiny(model_type, attention_bias=True), tmp_path / "m.gguf", lambda _: format)
    else:
        theirs = as_gguf(model_type, tmp_path / "m.gguf", format)
    assert_close(logits(load(tmp_path / "m.gguf")), logits(theirs), rtol=1e-3, atol=1e-4)
    for changes in changes_to(tmp_path / "m.gguf", random.Random(model_type + format), 4):
        path = edited_gguf(tmp_path / "m.gguf", tmp_path / "changed.gguf", **changes)
        try:
            ours = load(path)
        except qp.QuantPlanError:
            continue
        removed = [key for key, one in changes.get("tensors", {}).items() if one is None]
        right = without(theirs, *removed) if removed else None
        assert right is not None, changes
        assert_close(logits(ours), logits(right), rtol=1e-3, atol=1e-4)
