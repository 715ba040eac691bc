"""The keywords of `from_pretrained`, which `load` obeys or refuses, and the odd folders that people have."""

import inspect
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, load
from tests.support.language_models import TOKENS, logits, tiny
from tests.transformers.makers import STORED, by_gguf, edited
from tests.transformers.test_formats import distance, projections

GPTQ = STORED / "gptq"
each_route = pytest.mark.parametrize("name", ["gptq", "quantplan"])  # we read one, and transformers the other


@each_route
def test_keywords_are_obeyed(name, written, tmp_path):
    folder = edited(written(name), tmp_path / "sub")
    assert load(folder, torch_dtype=torch.bfloat16).dtype == torch.bfloat16
    expected = logits(load(edited(folder, tmp_path / "edited", rms_norm_eps=0.5)))
    assert not torch.equal(expected, logits(load(folder)))
    config = AutoConfig.from_pretrained(folder, rms_norm_eps=0.5, attn_implementation="eager")
    for options in {"rms_norm_eps": 0.5}, {"config": tmp_path / "edited"}, {"config": tmp_path / "edited/config.json"}:
        assert torch.equal(logits(load(folder, **options)), expected)
    model, report = load(folder, config=config, output_loading_info=True, eos_token_id=9)
    assert (model.config.rms_norm_eps, model.config._attn_implementation) == (0.5, "eager")
    assert (model.generation_config.eos_token_id, report["missing_keys"], config.eos_token_id) == (9, set(), 2)
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    assert torch.equal(logits(load(tmp_path, subfolder="sub", variant="fp16", rms_norm_eps=0.5)), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"torch_dtype": "float16", "dtype": torch.float32},
        {"config": 7},
        {"state_dict": {}},
        {"key_mapping": {"a": "b"}},
        {"ignore_mismatched_sizes": True},
        {"use_safetensors": False},
        {"tp_plan": "auto"},
        {"max_memory": {"cpu": "1MB"}},
        {"load_in_4bit": True},
        {"atn_implementation": "eager"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_keywords_are_refused(options):
    with pytest.raises(qp.QuantPlanError, match=f"^{next(iter(options))}: expected"):
        load(GPTQ, **options)


def test_no_keyword_of_from_pretrained_is_swallowed():
    """A value that means nothing must not load as if it had not been given, unless transformers itself drops it."""
    function = PreTrainedModel.from_pretrained
    popped = re.findall(r'kwargs\.pop\("([a-z]\w+)"', inspect.getsource(function))
    names = {*popped, *list(inspect.signature(function).parameters)[2:-1]}
    of_the_hub = {"cache_dir", "force_download", "local_files_only", "revision", "token", "tqdm_class"}
    flags = {"allow_all_kernels", "disable_mmap", "offload_buffers", "output_loading_info", "use_kernels"}
    needing_others = {"offload_folder", "kernel_config", "kernels_mode"}
    assert len(names) > 30
    for name in sorted(names - of_the_hub - flags - needing_others):
        with pytest.raises((qp.QuantPlanError, AttributeError, TypeError, ValueError)):
            load(GPTQ, **{name: "./nonsense"})


@pytest.mark.parametrize("route", ["gptq", "quantplan", "from_pretrained", "quantizing"])
def test_a_model_does_not_depend_on_its_files(route, written, dense, tmp_path):
    source = {"quantizing": dense, "from_pretrained": written("quantplan")}.get(route) or written(route)
    options = {"quantization_config": QuantplanConfig("nf4")} if route == "quantizing" else {}
    opener = AutoModelForCausalLM.from_pretrained if route == "from_pretrained" else load
    expected = logits(model := opener(edited(source, tmp_path), **options))
    with (path := tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(logits(model), expected)


@each_route
def test_an_empty_generation_config_and_a_padding_id_out_of_range(name, written, tmp_path):
    expected, prompts = logits(load(written(name))), TOKENS.repeat(2, 1)
    for generation in "{}", '{"pad_token_id": 256, "eos_token_id": 2}', '{"pad_token_id": -1, "eos_token_id": 2}':
        (edited(written(name), tmp_path, pad_token_id=256) / "generation_config.json").write_text(generation)
        assert torch.equal(logits(model := load(tmp_path)), expected)
        assert (model.generation_config.eos_token_id, model.generation_config.pad_token_id) == (2, None)
        assert model.generate(prompts, min_new_tokens=2, max_new_tokens=2).shape == (2, 8)


@pytest.mark.parametrize("path", ["models/of/mine", "my model", "absent.safetensors", "./absent"])
def test_a_missing_local_path_gets_one_line(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(qp.InvalidProblemError, match=r"got (none|no such folder)$") as caught:
        load(path)
    assert path in str(caught.value)
    assert not caught.value.__cause__


def test_a_folder_that_holds_one_gguf_file(tmp_path):
    by_gguf(tiny(), tmp_path / "m.gguf", lambda _: "Q8_0")
    (tmp_path / "mmproj-m.gguf").touch()
    assert torch.equal(logits(load(tmp_path)), logits(load(tmp_path / "m.gguf")))
    (tmp_path / "n.gguf").touch()
    with pytest.raises(qp.InvalidProblemError, match=r"gguf_file: expected one of .*: m.gguf, n.gguf"):
        load(tmp_path)


def test_an_adapter_beside_a_model_is_not_passed_over(tmp_path):
    (edited(GPTQ, tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(qp.UnsupportedError, match="adapter"):
        load(tmp_path)


@pytest.mark.parametrize("include", [(), "lm_head"])
def test_the_dense_layers_of_a_partly_merged_model_are_packed(include, dense, tmp_path):
    base = load(dense, quantization_config=QuantplanConfig("nf4", include=include))
    adapter = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (merged := get_peft_model(base, adapter).merge_and_unload()).save_pretrained(tmp_path / "merged")
    load(tmp_path / "merged", quantization_config=QuantplanConfig("Q8_0", include=include)).save_pretrained(tmp_path)
    for name, layer in projections(model := load(tmp_path)).items():
        assert type(layer) is (qt.GgufLinear if name.endswith("q_proj") else qt.Nf4Linear)
    assert isinstance(model.lm_head, qt.Nf4Linear) == bool(include)
    assert distance(logits(model), logits(merged)) < 0.02


def test_the_dense_head_of_another_tools_checkpoint_can_be_packed():
    model = load(GPTQ, dtype="float32", quantization_config=QuantplanConfig("Q8_0", include="lm_head"))
    assert model.lm_head is model.model.embed_tokens.layer
    assert distance(logits(model), logits(load(GPTQ, dtype="float32"))) < 0.02


def test_a_file_whose_header_has_no_padding_can_be_quantized(dense, tmp_path):
    data = (path := edited(dense, tmp_path) / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])
    models = (load(folder, quantization_config=QuantplanConfig("nf4")) for folder in (dense, tmp_path))
    assert torch.equal(*map(logits, models))


def test_packing_nothing_is_an_error(dense):
    with pytest.raises(qp.InvalidProblemError, match="expected dense layers to pack"):
        AutoModelForCausalLM.from_pretrained(dense, quantization_config=QuantplanConfig("nf4", skip="layers"))
