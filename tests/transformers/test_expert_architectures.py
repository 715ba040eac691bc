"""Experts with unusual gates, and layers in which only some are packed, against their decoded twins."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, calibrate, export, load, merge
from tests.support.language_models import logits, tiny
from tests.transformers.makers import edited
from tests.transformers.test_expert_adapters import ON_EXPERTS
from tests.transformers.test_mixtures import EXPERTS, agree, mixture, saved
from tests.transformers.test_saving import quantized
from tests.transformers.test_training import adapted, trains_as_its_decoded_twin
from tests.transformers.test_writing import opens_in_transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ARCHITECTURES = {  # the limits are low enough to clamp
    "llama4_text": {"num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 32},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 0,
    },
    "nemotron_h": {
        "layers_block_type": ["full_attention", "moe"],
        "num_hidden_layers": 2,
        "n_routed_experts": 4,
        "moe_intermediate_size": 64,
        "moe_shared_expert_intermediate_size": 32,
        "moe_latent_size": 32,
    },
    "lfm2_moe": {
        "num_dense_layers": 0,
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "layer_types": ["full_attention"],
    },
    "deepseek_v4": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 64,
        "intermediate_size": 64,
        "mlp_layer_types": ["moe"],
        "num_key_value_heads": 1,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "swiglu_limit": 0.5,
    },
    "minimax_m3_vl_text": {
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "rotary_dim": 8,
        "swiglu_limit": 0.5,
    },
}


def dense_folder(model_type, folder):
    return saved(tiny(model_type, num_experts_per_tok=2, **ARCHITECTURES[model_type]), folder / "dense")


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_logits_and_lora_gradients_are_the_decoded_twins(model_type, device, tmp_path):
    folder = dense_folder(model_type, tmp_path)
    ours, dense = quantized(folder, "Q8_0", device=device), AutoModelForCausalLM.from_pretrained(folder)
    (name,) = [name for name, one in ours.named_modules() if isinstance(one, qt.PackedExperts)]
    opened = partial(load, saved(ours, tmp_path / "packed"), device=device)
    assert torch.equal(logits(opened()), logits(ours))
    twin = opened().dequantize()
    assert_close(logits(ours), logits(twin), rtol=1e-3, atol=1e-4)
    assert_close(twin.get_submodule(name).cpu().state_dict(), dense.get_submodule(name).state_dict(), rtol=0, atol=4e-3)
    weights = [f"experts.{end}" for end, _ in dense.get_submodule(name).named_parameters()]
    tuned = trains_as_its_decoded_twin(opened, tmp_path, target_modules=[], target_parameters=weights)
    assert all(one.grad.any() for one in tuned.parameters() if one.requires_grad)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_export(model_type, tmp_path):
    model = quantized(dense_folder(model_type, tmp_path), "w8a16")
    if model_type in ("gemma4_text", "minimax_m3_vl_text"):
        with pytest.raises(qp.UnsupportedError, match="only_vllm=True"):
            export(model, tmp_path / "out")
        export(model, tmp_path / "out", only_vllm=True)
        assert_close(logits(load(tmp_path / "out")), logits(model))
    else:
        opens_in_transformers(model, tmp_path / "out")


@pytest.mark.parametrize("model_type", ["llama4_text", "nemotron_h", "deepseek_v4"])
def test_calibrating_and_merging(model_type, tmp_path):
    dense = load(dense_folder(model_type, tmp_path))
    config, samples = QuantplanConfig("w4a16", group_size=32), torch.randint(256, (16, 64))
    name = next(name for name, _ in dense.named_modules() if name.endswith(".experts"))
    nearest, ours = (
        load(tmp_path / "dense", quantization_config=config),
        calibrate(dense, config, samples, device="cpu"),
    )
    errors = []

    def measure(module, args, output):
        errors.extend((one.get_submodule(name)(*args) - output).norm() for one in (ours, nearest))

    dense.get_submodule(name).register_forward_hook(measure)
    dense(samples)
    assert errors[0] < errors[1]

    weights = [f"experts.{end}" for end, _ in dense.get_submodule(name).named_parameters()]
    model = load(tmp_path / "dense", quantization_config=QuantplanConfig("w8a16"))
    plain, tuned = logits(model), adapted(model, target_modules=[], target_parameters=weights)
    expected, merged = logits(tuned.eval()), merge(tuned)
    assert isinstance(merged.get_submodule(name), qt.PackedExperts)
    assert (logits(merged) - expected).norm() < 0.3 * (plain - expected).norm()


@pytest.mark.parametrize("others", ["dense", "fp8"])
def test_a_layer_whose_experts_are_not_packed_alike(others, device, tmp_path):
    source, codes, values = saved(mixture("qwen3_moe"), tmp_path / "dense"), {}, {}
    for key, weight in load_file(source / "model.safetensors").items():
        is_other = ".experts.1." in key or ".experts.2.down" in key
        if ".experts." in key and (others == "fp8" or not is_other):
            codes[key] = torch.randint(-127, 128, weight.shape).to(torch.float8_e4m3fn if is_other else torch.int8)
            codes[f"{key}_scale"] = torch.rand(len(weight), 1) / 400
            values[key] = codes[key].float() * codes[f"{key}_scale"]
    weights = {"num_bits": 8, "strategy": "channel", "symmetric": True}
    groups = {
        "int": {"targets": ["Linear"], "weights": weights | {"type": "int"}},
        "float": {"targets": [r"re:.*experts\.(1\.|2\.down)"], "weights": weights | {"type": "float"}},
    }
    config = {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": groups}
    ours = load(edited(source, tmp_path / "mixed", tensors=codes, quantization_config=config), device=device)
    theirs = AutoModelForCausalLM.from_pretrained(edited(source, tmp_path / "decoded", tensors=values))
    agree(ours, theirs)
    assert ours.num_parameters() == theirs.num_parameters()
    opened = partial(load, saved(ours, tmp_path / "packed"), device=device)
    assert torch.equal(logits(opened()), logits(ours))
    assert_close(opened().dequantize().cpu().state_dict(), theirs.state_dict())
    trains_as_its_decoded_twin(opened, tmp_path, **ON_EXPERTS)
    with pytest.raises(qp.UnsupportedError, match=f"{EXPERTS}: expected experts that are packed alike"):
        export(ours, tmp_path / "out")


def test_from_layers_takes_dense_experts_with_biases_and_compiles(device):
    torch.manual_seed(0)
    dense = [[nn.Linear(32, 32, device=device) for _ in range(3)] for _ in range(3)]
    layers = [[qt.GgufLinear.from_linear(one) if number else one for number, one in enumerate(part)] for part in dense]
    module = qt.PackedExperts.from_layers(*layers, limit=0.3, top_k=2)
    x, ids = torch.randn(4, 32, device=device), torch.tensor([[0, 1], [2, 0], [-1, 1], [3, 2]], device=device)
    weights, expected = torch.rand(4, 2, device=device), 0
    for number, (gate, up, down) in enumerate(zip(*layers, strict=True)):
        inner = nn.functional.silu(gate(x).clamp(max=0.3)) * up(x).clamp(-0.3, 0.3)
        expected += down(inner) * (weights * (ids == number)).sum(1, keepdim=True)
    assert_close(module(x, ids, weights), expected, rtol=1e-4, atol=1e-5)
    assert_close(torch.compile(module, backend="eager", fullgraph=True)(x, ids, weights), module(x, ids, weights))
