"""`merge`, and packing again what PEFT merged, after a short LoRA run."""

import copy
from functools import cache

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from torch.testing import assert_close

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, calibrate, load, merge
from quantplan.transformers.calibrating import rounded
from quantplan.transformers.experts import as_rows, weights_of
from tests.support.language_models import logits, tiny
from tests.transformers.test_mixtures import EXPERTS, mixture

IDS = torch.randint(3, 256, (4, 24), generator=torch.Generator().manual_seed(0))
CONFIGS = {
    "u4": QuantplanConfig("w4a16", group_size=64),
    "nf4": QuantplanConfig("nf4"),
    "Q4_K": QuantplanConfig("Q4_K"),
}


@torch.no_grad()
def loss(model):
    return float(model(IDS.to(model.device), labels=IDS.to(model.device)).loss)


def wide(config):
    return rounded(tiny(hidden_size=256, intermediate_size=256, head_dim=64), config)


@cache
def _tuned(format):
    model = wide(CONFIGS[format])
    before, tuned = loss(model), get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.Adam([one for one in tuned.parameters() if one.requires_grad], 1e-3)
    for _ in range(8):
        optimizer.zero_grad()
        tuned(IDS, labels=IDS).loss.backward()
        optimizer.step()
    return tuned, before, loss(tuned)


def tuned(format):
    """A model with its adapter, and a function that tells what share of the adapter's gain another model has."""
    model, before, after = _tuned(format)
    assert after < before - 0.5
    return copy.deepcopy(model), lambda other: (before - loss(other)) / (before - after)


@pytest.mark.parametrize("format", CONFIGS)
@pytest.mark.filterwarnings("error:merge kept")
def test_it_keeps_the_tuning_and_the_format(format, device, tmp_path):
    (model, gain), base = tuned(format), wide(CONFIGS[format])
    merged = merge(model.to(device))
    assert gain(merged) > 0.85
    assert [*map(type, merged.modules())] == [*map(type, base.modules())]
    changed = {key for key, one in base.state_dict().items() if not torch.equal(one, merged.state_dict()[key].cpu())}
    assert changed == {f"{name}.weight" for name, one in base.named_modules() if isinstance(one, qt.PackedLinear)}
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, device=device)), logits(merged))


def test_the_seed_decides():
    first, again, other = (logits(merge(tuned("u4")[0], seed=seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("format", CONFIGS)
def test_what_peft_merged_keeps_its_tuning_when_it_is_packed_again(format, tmp_path):
    model, gain = tuned(format)
    model.merge_and_unload().save_pretrained(tmp_path)
    again = load(tmp_path, quantization_config=CONFIGS[format])
    assert gain(again) > 0.85
    assert "quantplan_merged_from" not in again.config.to_dict()
    assert gain(calibrate(tuned(format)[0].merge_and_unload(), CONFIGS[format], IDS)) > 0.85
    del (forgetful := load(tmp_path)).config.quantplan_merged_from
    assert gain(rounded(forgetful, CONFIGS[format])) < 0.5


@pytest.mark.parametrize(
    "adapter",
    [
        LoraConfig(target_modules=["q_proj", "up_proj"], use_dora=True, init_lora_weights=False),
        LoraConfig(target_modules=["o_proj"], modules_to_save=["gate_proj"], init_lora_weights=False),
        IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False),
    ],
    ids=["dora", "saved module", "ia3"],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_other_adapters_and_dense_layers(adapter, dense, tmp_path):
    """Under 8 bits the merged model is close to the tuned one."""
    model = get_peft_model(
        load(dense, quantization_config=QuantplanConfig("Q8_0", "up_proj", include="lm_head")), adapter
    )
    before, embedding = logits(load(dense)), model.get_input_embeddings().layer.dequantize()
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "ia3" in name:
            parameter.data = parameter.data * 0.2 if "lora" in name else torch.full_like(parameter, 0.7)
    expected, merged = logits(model), merge(model)
    assert (logits(merged) - expected).norm() < 0.3 * (before - expected).norm()
    assert torch.equal(merged.get_input_embeddings().layer.dequantize(), embedding)
    merged.save_pretrained(tmp_path)
    assert_close(logits(load(tmp_path)), logits(merged))


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_adapters_on_experts(model_type, tmp_path):
    config, targets = QuantplanConfig("Q5_0"), ["experts.gate_up_proj", "experts.down_proj"]
    base = rounded(mixture(model_type), config)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(target_modules=[], target_parameters=targets))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.005)
    copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path)
    dense, old = load(tmp_path).get_submodule(EXPERTS), base.get_submodule(EXPERTS)
    for merged in merge(model), load(tmp_path, quantization_config=config):
        for end, part in weights_of(dense).items():
            before, after = (one.get_submodule(part).dequantize() for one in (old, merged.get_submodule(EXPERTS)))
            change = as_rows(dense, getattr(dense, end).detach()) - before
            assert 0 < change.std() < 0.03 * before.std()
            assert float(((after - before) * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.12)


def test_a_change_that_the_scales_cannot_hold_is_reported():
    model = get_peft_model(wide(CONFIGS["u4"]), IA3Config(target_modules=["v_proj"], feedforward_modules=[]))
    model.base_model.model.model.layers[0].self_attn.v_proj.ia3_l.default.data.fill_(3)
    with pytest.warns(UserWarning, match=r"merge kept only \d\d% of"):
        merge(model)


def test_a_refusal_changes_nothing():
    model = tuned("u4")[0]
    before = copy.deepcopy(model.state_dict())
    last = model.base_model.model.model.layers[0].mlp.down_proj
    last.lora_A.default.weight.data[0, 0] = before[
        "base_model.model.model.layers.0.mlp.down_proj.lora_A.default.weight"
    ][0, 0] = torch.inf
    with pytest.raises(qp.InvalidProblemError, match="down_proj: expected a finite adapter"):
        merge(model)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    last.base_layer = qt.GgufLinear(256, 256, False, format="IQ3_S")
    with pytest.raises(qp.UnsupportedError, match=r"down_proj: .*IQ3_S"):
        merge(model)
    with pytest.raises(qp.InvalidProblemError, match="got a LlamaForCausalLM"):
        merge(tiny())
