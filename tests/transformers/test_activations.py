"""8-bit activations on packed weights, which a checkpoint or `load`'s caller asks for."""

import pytest
import torch
from safetensors.torch import load_file

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import export, load
from tests.support.language_models import TOKENS
from tests.transformers.makers import STORED, by_compressed_tensors, edited
from tests.transformers.test_formats import distance, scheme, wide
from tests.transformers.test_mixtures import EXPERTS, mixture


@torch.no_grad()
def on_many_tokens(model):
    return model(TOKENS.repeat(1, 50)).logits


def settings(model):
    layers = (one.packed.activations for one in model.modules() if isinstance(one, qt.PackedLinear))
    return {one and (one.quantized, one.min_tokens) for one in layers}


def test_load_turns_them_on_and_a_saved_model_keeps_them(tmp_path):
    plain, model = (load(STORED / "gptq", dtype="float32", activations=one) for one in (None, "s8"))
    assert (settings(plain), settings(model)) == ({None}, {("s8", None)})
    assert 0 < distance(on_many_tokens(model), on_many_tokens(plain)) < 0.05
    qt.quantize_activations(model, min_tokens=7).save_pretrained(tmp_path)
    assert settings(again := load(tmp_path)) == {("s8", 7)}
    assert torch.equal(on_many_tokens(again), on_many_tokens(model))
    with pytest.raises(qp.UnsupportedError, match="would not quantize its activations"):
        export(model, tmp_path / "out")
    with pytest.raises(qp.InvalidProblemError, match=r"^activations: expected"):
        load(STORED / "gptq", activations="s4")


@pytest.mark.parametrize(("preset", "quantized"), [("W4A8", "s8"), ("W4AFP8", "fp8e4m3")])
def test_a_checkpoint_asks_for_them(preset, quantized, tmp_path):
    by_compressed_tensors(wide(), tmp_path, group_0=scheme(preset))
    assert settings(load(tmp_path)) == {(quantized, None)}


def test_a_checkpoint_asks_for_them_in_its_experts(tmp_path):
    mixture("qwen3_moe").save_pretrained(tmp_path / "dense")
    tensors = {}
    for key, weight in load_file(tmp_path / "dense/model.safetensors").items():
        if ".experts." in key:
            tensors |= {key: torch.randint(-8, 8, weight.shape).char(), f"{key}_scale": torch.rand(len(weight), 1)}
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"}}
    group["input_activations"] = {"strategy": "token", "dynamic": True}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": group}}
    model = load(edited(tmp_path / "dense", tmp_path / "packed", tensors=tensors, quantization_config=config))
    assert model.get_submodule(EXPERTS).gate_up is not None
    assert settings(model) == {("s8", None)}
