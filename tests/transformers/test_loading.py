"""`load` on whole checkpoints: shards, options and errors."""

import gc
import json
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import quantplan as qp
from quantplan.transformers import QuantplanConfig, load
from tests.support.language_models import logits
from tests.transformers.makers import STORED, edited

GPTQ, UP = STORED / "gptq", "model.layers.0.mlp.up_proj"


def sharded(folder):
    """Every layer has its tensors in both shards."""
    shutil.copy(GPTQ / "config.json", folder)
    state = load_file(GPTQ / "model.safetensors")
    files = {key: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(sorted(state))}
    for file in {*files.values()}:
        save_file({key: one for key, one in state.items() if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder / "model-00002-of-00002.safetensors"


def opened(folder):
    return logits(load(folder, dtype=torch.float32))


def test_shards(tmp_path):
    second = sharded(tmp_path)
    assert torch.equal(opened(tmp_path), opened(GPTQ))
    second.write_bytes(second.read_bytes()[:-1])
    with pytest.raises(qp.InvalidProblemError, match=f"{second.name}: expected a whole safetensors file"):
        load(tmp_path)
    second.unlink()
    with pytest.raises(qp.InvalidProblemError, match=f"{second.name}: expected this file"):
        load(tmp_path)


def test_an_index_names_only_files_of_its_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    sharded(folder).rename(tmp_path / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../outside.safetensors"}}))
    with pytest.raises(qp.InvalidProblemError, match=r"outside.safetensors: expected a file within"):
        load(folder)


def test_an_early_gptq_checkpoint(tmp_path):
    """Its settings are in a file of their own, and it has tensors that mean nothing."""
    extras = {f"{UP}.bias": torch.zeros(128).half(), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edited(
        GPTQ, tmp_path, tensors=extras | {"model.layers.0.self_attn.k_scale": torch.ones(1)}, quantization_config=None
    )
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}', "utf-8-sig")
    assert torch.equal(opened(tmp_path), opened(GPTQ))


def test_options_and_the_generation_config(tmp_path):
    (edited(GPTQ, tmp_path) / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    model = load(str(tmp_path), attn_implementation="eager", use_cache=False, local_files_only=True)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.generation_config.eos_token_id == [2, 7]
    assert (model.dtype, model.training, model.name_or_path) == (torch.float16, False, str(tmp_path))


def test_a_dense_checkpoint_opens_as_it_is(dense):
    model = load(dense)
    assert torch.equal(logits(model), logits(AutoModelForCausalLM.from_pretrained(dense)))
    assert not hasattr(model, "hf_quantizer")


def test_deleting_the_model_frees_its_weights():
    gc.disable()
    try:
        model = load(GPTQ)
        weight = weakref.ref(model.get_submodule(UP).packed.planes["weight"])
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": {"quant_method": "aqlm"}}, "quantization_config: quant_method: expected .* awq or .* 'aqlm'"),
        ({"quantization": {"bits": 5}}, "quantization_config: bits: expected 2 or 3 or 4 or 8, got 5"),
        ({"quantization": {"bits": "four"}}, "quantization_config: bits: Input should be a valid integer"),
        ({"quantization": {"checkpoint_format": "marlin"}}, "checkpoint_format: expected gptq or gptq_v2"),
        ({"quantization": {"quant_method": "awq", "version": "GEMV"}}, "version: expected gemm, got 'gemv'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "weight_block_size: expected"),
        ({"quantization_config": {"quant_method": "fp8"}}, r"_proj.weight: expected this tensor"),
        ({"quantization": {"group_size": 64}}, r"_proj.scales: expected shape \(2, 64\), got \(4, 64\)"),
        ({"quantization_config": None}, "_proj: expected floats, as the config has no quantization_config"),
        ({"tensors": {f"{UP}.qzeros": None}}, f"{UP}.qzeros: expected this tensor"),
        ({"tensors": lambda state: {key: None for key in state if UP in key}}, f"{UP}.weight: expected this tensor"),
        ({"tensors": {"model.norm.weight": None}}, "model.norm.weight: expected this tensor"),
        ({"tensors": {"model.layers.0.self_attn.q_proj.bias": None}}, "q_proj: expected a bias"),
        ({"tensors": {f"{UP}.bias": torch.ones(128)}}, f"{UP}: expected no bias"),
        (
            {"tensors": {"model.norm.weight": torch.ones(64).int()}},
            "norm.weight: expected torch.float16, got torch.int32",
        ),
        ({"tensors": {"model.layers.1.mlp.up_proj.scales": torch.ones(1)}}, "layers.1.mlp.up_proj.scales: expected no"),
        ({"intermediate_size": 256}, r"down_proj: expected weights of the config's shape \(64, 256\), got \(64, 128\)"),
        ({"vocab_size": 300}, r"(embed_tokens|lm_head).weight: expected the config's shape \(300, 64\)"),
        ({"hidden_size": "wide"}, "config.json: "),
        ({"model_type": "t5"}, "expected this tensor"),
    ],
)
def test_errors_name_the_layer_and_the_cause(changes, message, tmp_path):
    with pytest.raises(qp.QuantPlanError, match=message):
        load(edited(GPTQ, tmp_path, **changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device: expected"),
        ({"device": "sm_90"}, "device: expected the CPU or a GPU"),
        ({"dtype": "int8"}, "dtype: expected"),
        ({"gguf_file": "absent.gguf"}, "absent.gguf: expected this file"),
        ({"trust_remote_code": True}, "trust_remote_code: expected False"),
        ({"quantization_config": QuantplanConfig("nf4")}, "expected dense layers to pack"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(qp.QuantPlanError, match=message):
        load(GPTQ, **options)


def test_missing_files(tmp_path):
    for path, message in [
        (tmp_path, "config.json: expected this file"),
        (tmp_path / "a/b", "a/b: expected a model with config.json, got no such folder"),
        (tmp_path / "m.gguf", "m.gguf: expected this file"),
    ]:
        with pytest.raises(qp.InvalidProblemError, match=message):
            load(path)


def test_a_folder_that_is_absent_or_holds_an_adapter(tmp_path):
    with pytest.raises(qp.InvalidProblemError, match="no such folder"):
        load("./absent")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(qp.InvalidProblemError, match="got an adapter"):
        load(tmp_path)


def test_nothing_in_a_checkpoint_is_run(tmp_path):
    mark = tmp_path / "mark"
    edited(GPTQ, tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    (tmp_path / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    with pytest.raises(qp.UnsupportedError, match=r"config.json: expected a model_type"):
        load(tmp_path)
    assert not mark.exists()

    torch.save(load_file(edited(GPTQ, tmp_path) / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(qp.InvalidProblemError, match=r"model.safetensors: expected this file"):
        load(tmp_path)
