"""A save leaves a model that opens: whatever stops it, whatever was in the folder, and however the model was packed."""

import errno
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import warnings
from functools import partial
from itertools import count

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import export, load
from tests.support.language_models import TOKENS, logits, tiny
from tests.support.stopping import WAYS, stopped
from tests.transformers.makers import by_compressed_tensors, edited
from tests.transformers.test_formats import wide
from tests.transformers.test_mixtures import saved
from tests.transformers.test_saving import quantized

WRITERS = {
    "save_pretrained": lambda model, folder, **options: model.save_pretrained(folder, **options),
    "export": export,
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
S8 = partial(qt.AffineLinear.from_linear, quantized="s8", axis=0)


@pytest.fixture(scope="module")
def models(dense):
    return quantized(dense, "w8a16"), quantized(dense, "w4a16", group_size=32)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def as_read(folder):
    """The files that a reader goes by. It takes a single file before an index."""
    files = contents(folder)
    if "model.safetensors" in files:
        files.pop("model.safetensors.index.json", None)
    return {name: one for name, one in files.items() if not name.startswith(".")}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@each_writer
def test_a_save_that_is_stopped_at_any_step_leaves_the_old_model_or_the_new(write, models, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for name, model in zip(("old", "new"), models, strict=True):
        write(model, tmp_path / name)
        (tmp_path / name / "tokenizer.json").write_text("kept")
        assert_close(logits(load(tmp_path / name)), logits(model))
    sides, seen = [contents(tmp_path / name) for name in ("old", "new")], set()
    for step in count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        if stopped(partial(write, models[1], folder), step, WAYS[step % len(WAYS)]) is None:
            break
        seen.add(sides.index(as_read(folder)))
    assert seen == {0, 1}


@each_writer
def test_a_refusal_or_a_full_disk_leaves_the_old_model(write, models, dense, tmp_path):
    write(models[0], tmp_path)
    before, model = contents(tmp_path), quantized(dense, "w4a16", group_size=32)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        with pytest.raises(qp.QuantPlanError, match=f"{tmp_path}: cannot write it: {os.strerror(errno.EFBIG)}"):
            write(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    model.generation_config.temperature = 0.5  # with no sampling
    with pytest.raises(ValueError, match="temperature"):
        write(model, tmp_path)
    assert contents(tmp_path) == before


@each_writer
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_the_targets_of_links_stay_and_a_tilde_is_home(write, link, models, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write(models[0], tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in (before := contents(tmp_path / "blobs")):
        link(tmp_path / "blobs" / name, tmp_path / "snapshot" / name)
    write(models[1], "~/snapshot")
    assert contents(tmp_path / "blobs") == before
    assert_close(logits(load(tmp_path / "snapshot")), logits(models[1]))


def test_shards_take_the_place_of_a_single_file_and_back(models, tmp_path):
    for model, size in (models[0], "1GB"), (models[1], "40KB"), (models[0], "1GB"):
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert torch.equal(logits(load(tmp_path)), logits(model))
    assert {*contents(tmp_path)} == {"config.json", "generation_config.json", "model.safetensors"}


def trained_and_packed(model):
    qt.swap_linears(model, partial(qt.FakeQuantizedLinear.from_linear, weight={}), skip="lm_head", conv1d=True)
    for name, layer in [*model.named_modules()]:
        if isinstance(layer, qt.FakeQuantizedLinear):
            model.set_submodule(name, layer.to_packed())
    return model


@pytest.mark.filterwarnings("ignore:swap_linears unties")
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("pack", [partial(qt.swap_linears, convert=S8, conv1d=True), trained_and_packed])
def test_a_model_that_was_packed_by_hand_comes_back(pack, model_type, tmp_path):
    (model := pack(tiny(model_type, tie_word_embeddings=True))).save_pretrained(tmp_path)
    for again in AutoModelForCausalLM.from_pretrained(tmp_path), load(tmp_path):
        again.tie_weights()
        assert torch.equal(logits(again), logits(model))


@pytest.mark.filterwarnings("ignore:swap_linears unties")
@pytest.mark.parametrize(("kind", "model_type"), [(AutoModelForSeq2SeqLM, "t5"), (AutoModelForMaskedLM, "bert")])
def test_a_swapped_model_keeps_its_other_ties(kind, model_type, tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 64, "d_ff": 64}
    config = AutoConfig.for_model(model_type, vocab_size=256, num_decoder_layers=1, decoder_start_token_id=0, **sizes)
    (model := qt.swap_linears(kind.from_config(config).eval(), S8)).save_pretrained(tmp_path)
    assert torch.equal(
        kind.from_pretrained(tmp_path)(TOKENS, labels=TOKENS).logits, model(TOKENS, labels=TOKENS).logits
    )


def test_swapping_needs_no_import_of_the_adapter(dense, tmp_path):
    program = (
        "import sys, transformers, quantplan.torch as qt;"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]);"
        "qt.swap_linears(model, skip='lm_head').save_pretrained(sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", program, dense, tmp_path], check=True, capture_output=True)
    assert torch.equal(logits(load(tmp_path)), logits(quantized(dense, "nf4")))


def test_nvfp4_siblings_share_a_global_scale(dense, tmp_path):
    export(quantized(dense, "nvfp4"), tmp_path)
    stored, weights = load_file(tmp_path / "model.safetensors"), load_file(dense / "model.safetensors")
    for group in ["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"], ["mlp.down"]:
        names = [f"model.layers.1.{one}_proj.weight" for one in group]
        (divisor,) = {stored[f"{name}_global_scale"].item() for name in names}
        assert divisor == pytest.approx(6 * 448 / max(weights[name].abs().max().item() for name in names))
    apart = qt.swap_linears(tiny(), partial(qt.MxLinear.from_linear, format="nvfp4"), skip="lm_head")
    with pytest.raises(qp.UnsupportedError, match=r"q_proj and .*: expected one global_scale"):
        export(apart, tmp_path)


def opens_in_transformers(model, folder, **options):
    export(model, folder, **options)
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_close(logits(theirs), logits(model), rtol=1e-4, atol=1e-4)
    assert_close(logits(load(folder)), logits(model), rtol=1e-4, atol=1e-4)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.filterwarnings("ignore:swap_linears unties")
def test_exporting_a_packed_head(dense, tmp_path):
    config = opens_in_transformers(quantized(dense, "w8a16", include="lm_head"), tmp_path)
    assert config["ignore"] == ["lm_head"]
    config = opens_in_transformers(qt.swap_linears(tiny(tie_word_embeddings=True), S8), tmp_path)
    assert config["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]


def gemma_3():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny("gemma3_text").config.to_dict()
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    )


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (gemma_3, "vision_tower"),
        (partial(tiny, "gpt_bigcode"), "c_proj"),
        (partial(tiny, "mamba2", num_heads=8, n_groups=1, state_size=16), "out_proj"),
    ],
    ids=["gemma3", "gpt_bigcode", "mamba2"],
)
def test_layers_that_transformers_initialises_are_exported_dense(make, name, tmp_path):
    make().save_pretrained(tmp_path / "dense")
    model = quantized(tmp_path / "dense", "w8a16", include=["vision_tower.*.mlp"] * (name == "vision_tower"))
    with warnings.catch_warnings(record=True) as caught:  # what it initialises differs by version
        warnings.simplefilter("always")
        opens_in_transformers(model, tmp_path / "both")
    is_told = any(re.match(f"export writes .*{name}.* dense", str(one.message)) for one in caught)
    export(model, tmp_path / "vllm", only_vllm=True)
    for folder, expected in ("both", not is_told), ("vllm", True):
        keys = [key for key in load_file(tmp_path / folder / "model.safetensors") if key.endswith("weight_packed")]
        assert keys
        assert any(name in key for key in keys) == expected


def test_scales_that_were_dropped_at_load_are_not_exported_without_a_word(tmp_path):
    by_compressed_tensors(wide(), tmp_path / "w4a4", group=preset_name_to_scheme("NVFP4", ["Linear"]))
    export(quantized(saved(tiny(), tmp_path / "dense"), "w8a16"), tmp_path / "plain")
    cache = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
    scales = {f"model.layers.0.self_attn.{one}_scale": torch.ones(1) for one in "kv"}
    edited(tmp_path / "plain", tmp_path / "cache", tensors=scales, quantization=cache)
    for name, message in ("w4a4", "input_global_scale"), ("cache", "k_scale"):
        for model in (first := load(tmp_path / name)), load(saved(first, tmp_path / "again")):
            with pytest.raises(qp.UnsupportedError, match=message):
                export(model, tmp_path / "out")
