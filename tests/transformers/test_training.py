"""PEFT, `Trainer` and `generate` on packed models, against a dense one that holds the same values."""

import copy
import json
from functools import partial

import pytest
import torch
from peft import LoftQConfig, LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, export, load
from tests.support.language_models import TOKENS, logits, tiny
from tests.transformers.makers import STORED, by_gguf


def packed(folder, format="nf4", device="cpu"):
    return load(folder, device=device, quantization_config=QuantplanConfig(format))


def adapted(model, **fields):
    config = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **fields}
    model = get_peft_model(model, LoraConfig(**config))
    torch.manual_seed(1)
    for _, parameter in sorted(model.named_parameters()):
        if parameter.requires_grad:
            parameter.data.copy_(torch.randn(parameter.shape) * 0.1)
    return model


def gradients(model):
    tokens = TOKENS.to(model.device)
    model.train()(tokens, labels=tokens).loss.backward()
    return {name: one.grad for name, one in model.named_parameters() if one.requires_grad}


@pytest.mark.parametrize(("source", "fields"), [("nf4", {"use_dora": True}), ("gptq-act-order", {}), ("gguf", {})])
def test_lora_has_the_dense_gradients_and_merges(source, fields, dense, device, tmp_path):
    by_gguf(tiny(tie_word_embeddings=True), tmp_path / "m.gguf", lambda _: "Q8_0")
    path = tmp_path / "m.gguf" if source == "gguf" else STORED / source

    def opened():
        return packed(dense, device=device) if source == "nf4" else load(path, device=device, dtype="float32")

    ours, theirs = adapted(opened(), **fields), adapted(opened().dequantize(), **fields)
    ours.gradient_checkpointing_enable()
    assert_close(gradients(ours), gradients(theirs), rtol=1e-3, atol=1e-5)

    expected = logits(ours.eval())
    ours.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(PeftModel.from_pretrained(opened(), tmp_path / "adapter")), expected)
    merged = copy.deepcopy(ours).merge_and_unload()
    assert type(merged.model.layers[0].mlp.up_proj) is nn.Linear
    assert_close(logits(merged), expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(logits(ours), expected)

    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(load(tmp_path / "merged", device=device)), logits(merged))
    assert ("quantization_config" in json.loads((tmp_path / "merged/config.json").read_text())) == (source == "gguf")


def test_merging_leaves_other_layers_packed(tmp_path):
    tiny("gpt2").save_pretrained(tmp_path / "dense")
    model = adapted(packed(tmp_path / "dense", "q8_0"), target_modules=["c_attn", "attn.c_proj"])
    with pytest.raises(qp.InvalidProblemError, match="merge"):
        export(model, tmp_path / "out")
    expected = logits(model.eval())
    model.merge_and_unload(safe_merge=True).save_pretrained(tmp_path / "merged")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert isinstance(again.transformer.h[0].mlp.c_fc, qt.GgufLinear)
    assert_close(logits(again), expected, rtol=1e-4, atol=1e-4)


def test_adapters_on_fp8_are_floats(dense):
    model = adapted(packed(dense, "fp8"))
    assert all(one.dtype == torch.float32 and one.any() for one in gradients(model).values())


def test_trainer(dense, device, tmp_path):
    model = adapted(prepare_model_for_kbit_training(packed(dense, device=device)))
    before = {name: one.clone() for name, one in model.named_buffers()}
    options = {"max_steps": 6, "save_steps": 3, "learning_rate": 0.02, "logging_steps": 1, "report_to": []}
    arguments = TrainingArguments(tmp_path, use_cpu=device == "cpu", gradient_checkpointing=True, **options)
    examples = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 8
    (trainer := Trainer(model, arguments, train_dataset=examples)).train()
    losses = [one["loss"] for one in trainer.state.log_history if "loss" in one]
    assert losses[-1] < 0.8 * losses[0]
    assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)

    resumed = adapted(packed(dense, device=device))
    Trainer(resumed, arguments, train_dataset=examples).train(str(tmp_path / "checkpoint-3"))
    assert_close(logits(resumed.eval()), logits(model.eval()), rtol=1e-4, atol=1e-4)


def test_compiled_generation_with_a_static_cache(device, tmp_path):
    by_gguf(tiny(tie_word_embeddings=True), tmp_path / "m.gguf", lambda _: "Q8_0")
    model, options = (
        load(tmp_path / "m.gguf", device=device, dtype="float32"),
        {"max_new_tokens": 4, "do_sample": False},
    )
    expected = copy.deepcopy(model).dequantize().generate(TOKENS.to(device), **options)
    assert torch.equal(model.generate(TOKENS.to(device), cache_implementation="static", **options), expected)
    model.forward = torch.compile(model.forward, fullgraph=True, dynamic=False, backend="aot_eager")
    options["disable_compile"] = True
    assert torch.equal(model.generate(TOKENS.to(device), cache_implementation="static", **options), expected)


ENDS = {
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved block": {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "tokens": {"trainable_token_indices": [3, 59]},
    "parameter": {"target_modules": ["q_proj"], "target_parameters": ["up_proj.weight"]},
    "neither": {},
}


def trains_as_its_decoded_twin(opened, folder, **fields):
    """An adapter that is made on either fits the other, and merges."""
    ours, theirs = adapted(opened(), **fields), adapted(opened().dequantize(), **fields)
    assert_close(gradients(ours), gradients(theirs), rtol=1e-3, atol=1e-5)
    expected = logits(theirs.eval())
    for made, base in (ours, opened().dequantize()), (theirs, opened()):
        made.save_pretrained(folder / "adapter")
        assert_close(
            logits(loaded := PeftModel.from_pretrained(base, folder / "adapter")), expected, rtol=1e-4, atol=1e-4
        )
    merged, expected = loaded.merge_and_unload(), logits(theirs.merge_and_unload())
    merged.save_pretrained(folder / "merged")
    assert_close(logits(load(folder / "merged", device=merged.device)), expected, rtol=1e-4, atol=1e-4)
    return ours


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("part", "tied"), [*((part, True) for part in ENDS), ("head", False), ("neither", False)])
def test_adapters_on_a_packed_head_or_embedding(part, tied, device, tmp_path):
    tiny(tie_word_embeddings=tied).save_pretrained(tmp_path / "dense")
    config = QuantplanConfig("q8_0", include=["lm_head", "embed_tokens"])
    opened = partial(load, tmp_path / "dense", device=device, quantization_config=config)
    ours = trains_as_its_decoded_twin(opened, tmp_path, **ENDS[part])
    stays_packed = part in ("saved block", "parameter", "neither") or not tied
    assert isinstance(ours.get_input_embeddings(), qt.PackedEmbedding) == stays_packed


def test_a_saved_conv1d_has_the_dense_models_layout(tmp_path):
    tiny("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).save_pretrained(tmp_path / "dense")
    fields = {"target_modules": ["c_attn"], "modules_to_save": ["c_proj"]}
    trains_as_its_decoded_twin(partial(packed, tmp_path / "dense", "q8_0"), tmp_path, **fields)


@pytest.mark.parametrize(
    "start", [{"loftq_config": LoftQConfig(), "init_lora_weights": "loftq"}, {"init_lora_weights": "pissa"}]
)
def test_a_start_that_changes_the_base_weights_is_refused(start, dense):
    with pytest.raises(qp.UnsupportedError, match=r"q_proj.* is packed"):
        get_peft_model(packed(dense), LoraConfig(**start))


def test_preparing_turns_checkpointing_on(dense):
    model = prepare_model_for_kbit_training(packed(dense).bfloat16())
    assert model.is_gradient_checkpointing
    assert {one.dtype for one in model.parameters()} == {torch.float32}
    assert not model.is_loaded_in_8bit


def test_a_model_with_adapters_in_it_saves_only_those(dense, tmp_path):
    with pytest.raises(qp.InvalidProblemError, match="save the PeftModel"):
        adapted(packed(dense)).get_base_model().save_pretrained(tmp_path)
    (model := packed(dense)).add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(PeftModel.from_pretrained(packed(dense), tmp_path)), logits(model))
