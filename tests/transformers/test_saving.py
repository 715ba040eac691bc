"""Quantizing while loading, `save_pretrained` and `export`."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, export, load
from tests.support.language_models import TOKENS, logits, tiny
from tests.transformers.makers import STORED, by_gguf, edited
from tests.transformers.test_formats import by_its_own_decoder, projections, wide


def quantized(folder, *arguments, device="cpu", **fields):
    config = QuantplanConfig(*arguments, **fields)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=device)


def comes_back(model, folder):
    model.save_pretrained(folder, max_shard_size="40KB")
    for again in (AutoModelForCausalLM.from_pretrained(folder), load(folder)):
        assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False)
        assert torch.equal(logits(again.to(model.device)), logits(model))
    return again


FORMATS = [
    ("nf4", {"block_size": 32}, qt.Nf4Linear, {"block_size": 32}),
    ("q8_0", {}, qt.GgufLinear, {"format": "Q8_0"}),
    ("nvfp4", {"global_scale": 2e-4}, qt.MxLinear, {"format": "nvfp4", "global_scale": 2e-4}),
    ("W4A16", {}, qt.AffineLinear, {"quantized": "u4", "mode": "asymmetric", "group_size": 128}),
    ("w4a16", {"mode": "symmetric", "group_size": 32}, qt.AffineLinear, {"quantized": "s4", "group_size": 32}),
    ("w8a16", {}, qt.AffineLinear, {"quantized": "s8", "axis": 0}),
    ("w8a8", {}, qt.ScaledLinear, {"quantized": "s8"}),
    ("fp8", {"weight_kind": "per_block"}, qt.ScaledLinear, {"quantized": "fp8e4m3", "weight_kind": "per_block"}),
]


@pytest.mark.parametrize(("format", "fields", "kind", "meant"), FORMATS, ids=[one[0] for one in FORMATS])
def test_quantizing_while_loading_is_swapping_afterwards(format, fields, kind, meant, dense, device, tmp_path):
    model, swapped = quantized(dense, format, device=device, **fields), AutoModelForCausalLM.from_pretrained(dense)
    count = swapped.num_parameters()
    qt.swap_linears(swapped.to(device), lambda linear: kind.from_linear(linear, **meant), skip="lm_head")
    assert_close(model.state_dict(), swapped.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(model), logits(swapped))
    assert model.num_parameters() == count
    again = comes_back(model, tmp_path)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert again.config.quantization_config.format == format


def test_skip_and_include(dense, tmp_path):
    model = quantized(dense, "nf4", ["down_proj", "model.layers.0", "*.[kv]_proj"], include="lm_head")
    packed = {name.rpartition(".")[2] for name, one in projections(model).items() if isinstance(one, qt.Nf4Linear)}
    assert packed == {"q_proj", "o_proj", "gate_proj", "up_proj"}
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear
    for one in (model, comes_back(model, tmp_path)):
        one.tie_weights()
        assert one.lm_head is one.model.embed_tokens.layer
    assert not [
        key
        for key in json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
        if "head" in key
    ]

    expected = logits(model)
    assert_close(logits(model.dequantize()), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_what_load_gave_comes_back(tmp_path):
    by_gguf(tiny(tie_word_embeddings=True), tmp_path / "m.gguf", lambda _: "Q8_0")
    comes_back(load(tmp_path / "m.gguf"), tmp_path / "gguf")
    comes_back(qt.shardable(load(STORED / "gptq-act-order", dtype="float32")), tmp_path / "gptq")


def test_another_type_leaves_the_scales_as_they_are(tmp_path):
    (model := load(STORED / "awq")).save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_close(*(dict(one.model.layers.named_buffers()) for one in (again, model)), rtol=0, atol=0)
    assert {one.dtype for one in again.parameters()} == {torch.bfloat16}


def test_gpt2_and_other_tasks(tmp_path):
    tiny("gpt2").transformer.save_pretrained(tmp_path / "dense")  # whose names lack the base model's
    model = quantized(tmp_path / "dense", "q8_0")
    assert isinstance(model.transformer.h[0].mlp.c_proj, qt.GgufLinear)
    assert_close(logits(model), logits(AutoModelForCausalLM.from_pretrained(tmp_path / "dense")), rtol=0, atol=0.03)
    comes_back(model, tmp_path / "packed")
    for task in (AutoModel, AutoModelForSequenceClassification):
        body = task.from_pretrained(tmp_path / "packed").base_model
        assert torch.equal(body(TOKENS).last_hidden_state, model.transformer(TOKENS).last_hidden_state)


def test_copies_count_their_own_parameters(dense):
    model = quantized(dense, "nf4")
    count = model.num_parameters()
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(copied), logits(model))
        del copied.model.layers[1]
        assert copied.num_parameters() < count == model.num_parameters()


@pytest.mark.parametrize(
    ("arguments", "fields", "message"),
    [
        (["int3"], {}, "format: expected one of fp8, .* nf4"),
        (["Q4_K_M"], {}, "format: expected one of fp8, .* nf4"),
        (["nf4"], {"group_size": 32}, "group_size"),
        (["w4a16"], {"group_size": 0}, "group_size"),
        (["nf4", "lm-head"], {}, "skip: .* none matches 'lm-head'"),
        (["Q4_K"], {}, "^model.layers.0.self_attn.q_proj: .*256"),
    ],
)
def test_a_config_that_cannot_be_met(arguments, fields, message, dense):
    with pytest.raises(qp.QuantPlanError, match=message):
        quantized(dense, *arguments, **fields)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {f"{UP}.absmax": None}}, f"{UP}.absmax: expected this tensor"),
        ({"tensors": lambda state: {f"{UP}.absmax": state[f"{UP}.absmax"].half()}}, "absmax: expected torch.float32"),
        ({"intermediate_size": 64}, "_proj: expected weights of the config's shape"),
        ({"vocab_size": 64}, "embed_tokens.weight: expected the config's shape"),
        ({"quantization": {"version": 2}}, "expected version 1, got 2"),
        (
            {"quantization": {"layers": [{"type": "os.system", "settings": {}, "names": [UP]}]}},
            "type: expected one of Aff",
        ),
        ({"quantization": {"layers": []}}, "_proj.weight: expected the config's shape"),
    ],
)
def test_a_saved_model_is_never_half_loaded(changes, message, dense, tmp_path):
    quantized(dense, "nf4").save_pretrained(tmp_path / "saved")
    with pytest.raises(qp.QuantPlanError, match=message):
        AutoModelForCausalLM.from_pretrained(edited(tmp_path / "saved", tmp_path / "edited", **changes))


def test_a_quantization_config_of_none_is_no_config(dense, tmp_path):
    (model := quantized(dense, "nf4")).save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, quantization_config=None)), logits(model))


@pytest.mark.parametrize(
    ("format", "fields", "message"),
    [("w4a16", {"groupsize": 64}, "groupsize: expected a field"), ("Q4_K", {}, "skip the layer")],
)
def test_a_format_that_does_not_fit_says_why(format, fields, message, dense):
    with pytest.raises(qp.InvalidProblemError, match=message):
        quantized(dense, format, **fields)


def test_a_missing_weight_is_not_quantized(dense, tmp_path):
    with pytest.raises(qp.InvalidProblemError, match=f"{UP}.weight: expected this tensor"):
        quantized(edited(dense, tmp_path, tensors={f"{UP}.weight": None}), "nf4")


@pytest.mark.parametrize(
    ("format", "fields"),
    [
        ("w4a16", {}),
        ("w4a16", {"mode": "symmetric", "group_size": 32, "skip": "down_proj"}),
        ("w8a16", {}),
        ("w8a16", {"quantized": "fp8e4m3"}),
        ("w8a8", {}),
        ("fp8", {"weight_kind": "per_block"}),
        ("fp8", {"weight_kind": "per_tensor", "activation_scale": 0.05}),
        ("nvfp4", {}),
        ("mxfp4", {}),
        ("mxfp8", {}),
    ],
)
def test_compressed_tensors_opens_an_export(format, fields, tmp_path):
    wide().save_pretrained(tmp_path / "dense")
    export(model := quantized(tmp_path / "dense", format, **fields), tmp_path / "out")
    theirs, _ = by_its_own_decoder(tmp_path / "out")
    for name, layer in projections(model).items():
        weight = theirs.get_submodule(name).decoded
        ours = layer.weight if type(layer) is nn.Linear else layer.dequantize(weight.dtype)
        assert torch.equal(ours, weight)
    assert_close(logits(load(tmp_path / "out")), logits(model))


@pytest.mark.parametrize("name", ["awq", "gptq-v2-mixed"])
def test_exporting_what_load_gave(name, tmp_path):
    export(model := load(STORED / name), tmp_path)
    theirs, _ = by_its_own_decoder(tmp_path, dtype=torch.float16)  # it casts the scales, which are f16
    for path, layer in projections(model).items():
        assert torch.equal(layer.dequantize(torch.float16), theirs.get_submodule(path).weight)
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert model.config.quantization_config.quant_method == "quantplan"


def test_what_cannot_be_exported_leaves_nothing(dense, tmp_path):
    models = {
        "q_proj and .*k_proj and .*v_proj: expected one format": quantized(dense, "w8a16", skip="k_proj"),
        "Nf4Linear": quantized(dense, "nf4"),
        "column_order": load(STORED / "gptq-act-order"),
        "no packed": tiny(),
        "groups of 48": quantized(dense, "w4a16", group_size=48),
    }
    for message, model in models.items():
        with pytest.raises(qp.QuantPlanError, match=message):
            export(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
