"""Subclasses of torch's layers, which a packed layer may stand for only if it computes what they do."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, load
from tests.support.language_models import SIZES, TOKENS, logits, tiny


def test_falcon_is_packed(tmp_path, monkeypatch):
    monkeypatch.delitem(SIZES, "head_dim")
    (dense := tiny("falcon")).save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=QuantplanConfig("Q8_0"))
    assert sum(isinstance(one, qt.GgufLinear) for one in model.modules()) == 4
    assert_close(logits(model), logits(dense), rtol=0, atol=0.05)


@pytest.mark.parametrize(("model_type", "fields"), [("gemma3_text", {}), ("xglm", {"num_layers": 1, "ffn_dim": 64})])
def test_a_scaled_embedding_is_packed(model_type, fields, tmp_path):
    (dense := tiny(model_type, torch.bfloat16, hidden_size=96, **fields)).save_pretrained(tmp_path / "dense")
    load(tmp_path / "dense", quantization_config=QuantplanConfig("Q8_0", include="lm_head")).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    packed, theirs = model.get_input_embeddings(), dense.get_input_embeddings()
    assert model.lm_head is packed.layer
    theirs.weight.data = packed.dequantize()
    assert torch.equal(packed(TOKENS), theirs(TOKENS))
    assert torch.equal(model.dequantize().get_input_embeddings()(TOKENS), theirs(TOKENS))
