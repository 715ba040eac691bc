"""Models and trainers whose own code computes with `layer.weight` get what the decoded weights give."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, load
from tests.support.language_models import TOKENS, bytewise_tokenizer, logits, tiny

LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 4}
MODELS = {
    "mamba": {"state_size": 8},
    "rwkv": {"num_hidden_layers": 3, "rescale_every": 1, "attention_hidden_size": 64},
    "longcat_flash": {**LATENT, "num_layers": 1, "num_hidden_layers": 2, "zero_expert_num": 2, "moe_topk": 2}
    | {"ffn_hidden_size": 64, "expert_ffn_hidden_size": 32},
    "deepseek_v32": {**LATENT, "num_hidden_layers": 2, "first_k_dense_replace": 1, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 32, "n_group": 1, "topk_group": 1, "index_topk": 4, "index_head_dim": 32},
}


def packed(folder, **options):
    return load(folder, quantization_config=QuantplanConfig("nf4", **options))


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_model_gives_the_logits_of_its_decoded_twin(model_type, everything, tmp_path):
    tiny(model_type, **MODELS[model_type]).save_pretrained(tmp_path / "dense")
    model = packed(tmp_path / "dense", include="*" if everything else ())
    model.save_pretrained(tmp_path / "packed")
    names = [name for name, one in model.named_modules() if isinstance(one, qt.PackedLinear)]
    assert names
    assert any("router" in name for name in names) == (everything and model_type == "longcat_flash")
    assert_close(logits(model), logits(copy.deepcopy(model).dequantize()), rtol=1e-4, atol=1e-4)
    assert torch.equal(logits(load(tmp_path / "packed")), logits(model))


def test_the_loss_of_trl_on_a_packed_head_is_the_models_own(dense, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    model = packed(dense, include="lm_head")
    expected = model(TOKENS, labels=TOKENS).loss.item()
    arguments = SFTConfig(tmp_path, use_cpu=True, bf16=False, max_steps=1, report_to=[], save_strategy="no")
    examples, adapter = Dataset.from_dict({"input_ids": TOKENS.tolist()}), LoraConfig(target_modules=["q_proj"])
    trainer = SFTTrainer(model, arguments, None, examples, processing_class=bytewise_tokenizer(), peft_config=adapter)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-3)


def test_an_adapter_that_rewrites_the_base_weight_is_an_error(dense):
    with pytest.raises(qp.UnsupportedError, match="q_proj: its weight is packed"):
        get_peft_model(packed(dense), LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"))
