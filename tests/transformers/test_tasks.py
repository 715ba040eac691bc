"""Models other than causal language models: their classes, their towers and their heads."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, export, load
from tests.support.language_models import TOKENS, logits
from tests.transformers.makers import edited
from tests.transformers.test_formats import distance
from tools.small_models import output_of, small_models
from tools.sweep_models import results_of


def small(name, folder):
    (model := next(small_models(getattr(transformers, name)))()).save_pretrained(folder)
    return model


def packed_names(model):
    return [name for name, one in model.named_modules() if isinstance(one, qt.PackedLinear)]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "BertModel"),
        ("openai/whisper-tiny", "WhisperForConditionalGeneration"),
        ("google/flan-t5-small", "T5ForConditionalGeneration"),
        ("google/vit-base-patch16-224", "ViTForImageClassification"),
    ],
)
def test_a_real_model_is_quantized_saved_and_exported(name, kind, tmp_path):
    try:
        folder = snapshot_download(name, allow_patterns=["config.json", "generation_config.json", "model.safetensors"])
    except OSError:
        pytest.skip("the hub is out of reach")
    expected = output_of(dense := getattr(transformers, kind).from_pretrained(folder))
    model = load(folder, quantization_config=QuantplanConfig("w8a16", group_size=64))
    assert type(model).__name__ == kind
    assert len(packed_names(model)) >= 36
    for groups in (dense.get_submodule(name).weight.data.view(-1, 64) for name in packed_names(model)):
        step = groups.abs().amax(1, keepdim=True) / 127
        groups.copy_((groups / step).round().nan_to_num() * step)
    got, rounded = output_of(model), output_of(dense)
    assert distance(got, rounded) < distance(rounded, expected) / 10  # all but a tenth of the error is the format's
    model.save_pretrained(tmp_path / "saved")
    export(model, tmp_path / "exported", only_vllm="T5" in kind)  # for transformers, its layers would be decoded
    for again in load(tmp_path / "saved"), load(tmp_path / "exported"):
        assert (type(again), packed_names(again)) == (type(model), packed_names(model))
        assert torch.equal(output_of(again), got)


def test_a_vision_language_model_sees_its_images(tmp_path):
    dense = small("Qwen3VLForConditionalGeneration", tmp_path / "dense")
    config, vision = dense.config, dense.config.vision_config
    tokens = torch.tensor([[5, config.vision_start_token_id, config.image_token_id, config.vision_end_token_id, 6]])
    images = torch.randn(2, 4, 3 * vision.temporal_patch_size * vision.patch_size**2)
    inputs = {"image_grid_thw": torch.tensor([[1, 2, 2]]), "mm_token_type_ids": tokens.eq(config.image_token_id).int()}

    def answers(model):
        return torch.stack([model(tokens, pixel_values=image, **inputs).logits[0, -1].detach() for image in images])

    expected = answers(dense)
    assert distance(*expected) > 0.1
    for include in (), "visual.blocks":
        model = load(tmp_path / "dense", quantization_config=QuantplanConfig("w8a16", include=include))
        assert {name.split(".")[1] for name in packed_names(model)} == {"language_model", *["visual"] * bool(include)}
        model.save_pretrained(tmp_path / "saved")
        export(model, tmp_path / "exported")
        for one in model, load(tmp_path / "saved"), load(tmp_path / "exported"):
            assert packed_names(one) == packed_names(model)
            assert_close(answers(one), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "dense"),
    [
        ("BertForSequenceClassification", ["bert.pooler.dense", "classifier"]),
        ("T5ForQuestionAnswering", ["qa_outputs"]),
        ("WhisperForConditionalGeneration", ["proj_out"]),
    ],
)
def test_only_task_heads_stay_dense(kind, dense, tmp_path):
    small(kind, tmp_path)
    model = load(tmp_path, quantization_config=QuantplanConfig("w8a16"))
    assert type(model).__name__ == kind
    assert [name for name, one in model.named_modules() if type(one) is torch.nn.Linear and name[-3:] != ".wo"] == dense


def test_the_heads_of_pretraining_are_spare_but_a_tower_is_not(tmp_path):
    small("BertForPreTraining", tmp_path / "bert")
    assert (
        type(load(edited(tmp_path / "bert", tmp_path / "a", architectures=["BertForMaskedLM"]))).__name__[-2:] == "LM"
    )
    small("Qwen3VLForConditionalGeneration", tmp_path / "vl")
    with pytest.raises(qp.InvalidProblemError, match=r"audio_tower\.weight: expected no such tensor"):
        load(edited(tmp_path / "vl", tmp_path / "b", tensors={"model.audio_tower.weight": torch.ones(2)}))


def test_a_speech_model_may_lack_what_only_training_uses(tmp_path):
    theirs = small("Wav2Vec2ForCTC", tmp_path / "whole")
    folder = edited(tmp_path / "whole", tmp_path / "tuned", tensors={"wav2vec2.masked_spec_embed": None})
    assert torch.equal(output_of(load(folder)), output_of(theirs))


def test_a_packed_weight_that_transformers_would_split_is_named(tmp_path):
    small("NomicBertModel", tmp_path / "dense")

    def in_fp8(state):
        key = next(key for key in state if key.endswith("Wqkv.weight"))
        return {key: state[key].to(torch.float8_e4m3fn), f"{key}_scale": torch.tensor(2.0)}

    with pytest.raises(qp.UnsupportedError, match="Wqkv: transformers splits"):
        load(edited(tmp_path / "dense", tmp_path / "fp8", tensors=in_fp8, quantization_config={"quant_method": "fp8"}))


def test_an_adapter_for_the_language_model_alone_is_an_error_until_it_is_renamed(tmp_path):
    small("Qwen3_5ForConditionalGeneration", tmp_path / "dense")
    text = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")  # what `load` gave in 0.2.0
    before = logits(text)
    tuned = get_peft_model(text, LoraConfig(target_modules=["up_proj", "q_proj"], init_lora_weights=False))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    assert distance(logits(tuned), before) > 0.01

    def adapted():
        return PeftModel.from_pretrained(
            load(tmp_path / "dense", quantization_config=QuantplanConfig("w8a16")), adapter
        )

    with pytest.raises(qp.InvalidProblemError, match=r"got those of its language model alone"):
        adapted()
    with pytest.raises(qp.InvalidProblemError, match=r"got those of its language model alone"):
        (whole := load(tmp_path / "dense")).load_adapter(str(adapter))
    assert_close(logits(whole), before)
    state = load_file(path := adapter / "adapter_model.safetensors")
    save_file({key.replace(".layers.", ".language_model.layers."): one.clone() for key, one in state.items()}, path)
    assert_close(adapted()(input_ids=TOKENS).logits, logits(tuned), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "kind", ["AlbertModel", "AriaTextForCausalLM", "HYV4ForCausalLM", "Qwen3OmniMoeThinkerForConditionalGeneration"]
)
def test_architectures_with_unusual_names_or_experts(kind, tmp_path):
    assert [*results_of(kind, tmp_path)][-1]["outcome"] == "runs"


def test_the_sweep_tells_right_from_wrong(monkeypatch, tmp_path):
    assert [*results_of("LlamaForCausalLM", tmp_path)][-1] == {"outcome": "runs", "exports": True}
    monkeypatch.setattr(qt.PackedLinear, "forward", lambda layer, x: x @ layer.dequantize().T * 1.01)
    assert [*results_of("LlamaForCausalLM", tmp_path)][-1] == {"outcome": "wrong", "why": "quantizing"}
