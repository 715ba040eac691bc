"""LoRA on packed experts and their export, against transformers' dense experts holding the decoded weights."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.torch.nn.grouped import grouped_linear
from quantplan.transformers import QuantplanConfig, export, load
from tests.support.language_models import logits, tiny
from tests.transformers.test_mixtures import ARCHITECTURES, EXPERTS, as_gguf, mixture, saved
from tests.transformers.test_saving import quantized
from tests.transformers.test_training import adapted, gradients, trains_as_its_decoded_twin
from tests.transformers.test_writing import opens_in_transformers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(("tokens", "experts"), [(0, 4), (1, 16), (7, 1), (40, 5)])
@pytest.mark.parametrize("skewed", [False, True])
def test_a_grouped_product_is_each_slots_own(tokens, experts, skewed, device):
    torch.manual_seed(tokens)
    ids = torch.randint(-1, experts + 1, (tokens, 3)) * (torch.rand(tokens, 3) < (0.2 if skewed else 1))
    x, weight = torch.randn(tokens, 8), torch.randn(experts, 6, 8)
    expected = torch.einsum("tk,tsnk->tsn", x, torch.cat([weight, 0 * weight[:1]])[ids])
    assert_close(grouped_linear(x.to(device), ids.to(device), weight.to(device)).cpu(), expected)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        *((one, ON_EXPERTS) for one in ARCHITECTURES),
        ("qwen3_moe", {}),
        ("mixtral", {"target_modules": ["w2"]}),
        ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    ],
)
def test_lora_on_experts(model_type, fields, device, tmp_path):
    folder = saved(mixture(model_type), tmp_path / "dense")
    opened = partial(load, folder, device=device, quantization_config=QuantplanConfig("Q8_0"))
    ours = trains_as_its_decoded_twin(opened, tmp_path, **fields)
    assert any("experts" in name for name in gradients(ours))
    if "modules_to_save" not in fields:
        assert isinstance(ours.get_base_model().get_submodule(EXPERTS).get_base_layer(), qt.PackedExperts)


def test_lora_on_interleaved_experts_that_were_stored_apart(tmp_path):
    as_gguf("gpt_oss", tmp_path / "m.gguf", "Q8_0")
    trains_as_its_decoded_twin(partial(load, tmp_path / "m.gguf"), tmp_path, **ON_EXPERTS)


def test_adapters_on_experts_repeat_switch_and_unload(device, tmp_path):
    model = quantized(saved(mixture("qwen3_moe"), tmp_path), "Q8_0", device=device)
    plain, model = logits(model), adapted(model, **ON_EXPERTS)
    first, expected = {name: one.clone() for name, one in gradients(model).items()}, logits(model)
    assert sum("experts" in name for name in first) == 4
    model.zero_grad()
    model.gradient_checkpointing_enable()
    assert_close(gradients(model), first, rtol=0, atol=0)
    with model.disable_adapter():
        assert torch.equal(logits(model), plain)
    model.add_adapter("new", model.peft_config["default"])
    for name, result in ("new", plain), ("default", expected):
        model.set_adapter(name)
        assert_close(logits(model), result)
    assert torch.equal(logits(model.unload()), plain)


SYMMETRIC = {"mode": "symmetric", "group_size": 32}


@pytest.mark.parametrize(
    ("model_type", "format", "fields"),
    [
        ("mixtral", "w4a16", SYMMETRIC),
        ("qwen3_moe", "w8a16", {}),
        ("mixtral", "w8a16", {"skip": "experts"}),
        ("qwen3_moe", "w4a16", {"skip": "experts", "group_size": 32}),
    ],
)
def test_transformers_opens_exported_experts(model_type, format, fields, tmp_path):
    model = quantized(saved(mixture(model_type), tmp_path / "dense"), format, **fields)
    opens_in_transformers(model, tmp_path / "out")


@pytest.mark.parametrize(("format", "fields"), [("w4a16", {"group_size": 32}), ("nvfp4", {}), ("w8a8", {})])
def test_experts_that_only_vllm_reads(format, fields, tmp_path):
    model = quantized(saved(mixture("qwen3_moe"), tmp_path / "dense"), format, **fields)
    with pytest.raises(qp.UnsupportedError, match=f"{EXPERTS}: .*only_vllm=True"):
        export(model, tmp_path / "out")
    export(model, tmp_path / "out", only_vllm=True)
    assert_close(logits(load(tmp_path / "out")), logits(model))


def test_transformers_decodes_fp8_experts_beside_dense_ones(tmp_path):
    dense = tiny("qwen3_moe", num_experts_per_tok=2, num_hidden_layers=2, **ARCHITECTURES["qwen3_moe"])
    export(model := quantized(saved(dense, tmp_path / "dense"), "fp8", skip="1.mlp.experts"), tmp_path / "out")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for one, other in zip(theirs.model.layers, model.dequantize().model.layers, strict=True):
        got = one.mlp.experts.state_dict()  # some versions decode to bf16
        assert_close(got, other.mlp.experts.to(got["down_proj"].dtype).state_dict())


@pytest.mark.parametrize(
    ("model_type", "format", "fields", "message"),
    [
        ("mixtral", "w8a16", {"quantized": "fp8e4m3"}, "vLLM has no FP8 experts"),
        ("mixtral", "w8a8", {"weight_kind": "per_tensor"}, "as vLLM needs"),
        ("gpt_oss", "w8a16", {}, "with no bias"),
    ],
)
def test_experts_that_vllm_cannot_read(model_type, format, fields, message, tmp_path):
    with pytest.raises(qp.UnsupportedError, match=f"{EXPERTS}: .*{message}"):
        export(quantized(saved(mixture(model_type), tmp_path), format, **fields), tmp_path / "out", only_vllm=True)
