"""`device_map`, `tp_plan` and resizing, on packed models."""

import pytest
import torch
from torch import distributed
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, export, load
from tests.support.language_models import TOKENS, logits, tiny
from tests.transformers.test_mixtures import mixture, saved
from tests.transformers.test_saving import quantized

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")


def main_device(device):
    return "cpu" if device == "cpu" else 0


@torch.no_grad()
def logits_of(offloaded):
    """Its `device` may be meta, and accelerate moves the input."""
    return offloaded(TOKENS).logits.cpu()


def is_offloaded(model):
    planes = [one._planes() for one in model.model.layers[-1].modules() if isinstance(one, qt.PackedLinear)]
    return planes and all(one["weight"].is_meta for one in planes)


@pytest.mark.parametrize("source", ["llama", "gpt_oss"])
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_offloading_while_quantizing_and_afterwards(format, source, dense, device, tmp_path):
    folder = dense if source == "llama" else saved(mixture(source), tmp_path / "dense")
    config = QuantplanConfig(format, include=["lm_head", "embed_tokens"])
    expected = logits(whole := load(folder, device=device, quantization_config=config))
    whole.save_pretrained(tmp_path / "packed")
    places = {f"model.{name}": "disk" for name, _ in whole.model.named_children()} | {"model.norm": main_device(device)}
    for path, options in (folder, {"quantization_config": config}), (tmp_path / "packed", {}):
        options |= {"device_map": places | {"lm_head": "disk"}, "offload_folder": tmp_path / f"offload {path.name}"}
        model = AutoModelForCausalLM.from_pretrained(path, **options)
        for _ in range(2):
            assert is_offloaded(model)
            assert torch.equal(logits_of(model), expected)
        assert model.model.embed_tokens.layer.weight.is_meta
        assert model.dtype == whole.dtype
        assert torch.equal(logits(load(saved(model, tmp_path / "again"), device=device)), expected)
    with pytest.raises(qp.UnsupportedError, match="no offloading"):
        export(model, tmp_path / "out")


@pytest.mark.parametrize("source", ["dense", "packed", "exported"])
def test_max_memory(source, device, tmp_path):
    model = quantized(saved(tiny(num_hidden_layers=12, tie_word_embeddings=True), tmp_path / "dense"), "w8a16")
    model.save_pretrained(tmp_path / "packed")
    export(model, tmp_path / "exported")
    path = tmp_path / source
    options = {"quantization_config": QuantplanConfig("nf4")} if source == "dense" else {}
    whole = load(path, device=device, **options)
    limits = {"cpu": "1GB", main_device(device): whole.get_memory_footprint() * 3 // 4}
    model = load(path, device_map="auto", max_memory=limits, offload_folder=tmp_path / "offload", **options)
    assert is_offloaded(model)
    assert model.device.type == device
    assert torch.equal(logits_of(model), logits(whole))


def test_tensor_parallelism_points_to_vllm(dense, tmp_path, monkeypatch):
    quantized(dense, "nf4").save_pretrained(tmp_path)
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with pytest.raises(qp.UnsupportedError, match="vLLM"):
            AutoModelForCausalLM.from_pretrained(tmp_path, tp_plan="auto")
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("tied", [True, False])
def test_resizing_a_packed_embedding(tied, tmp_path):
    tiny(tie_word_embeddings=tied).save_pretrained(tmp_path)
    model = quantized(tmp_path, "q8_0", include=["lm_head", "embed_tokens"])
    expected = logits(model)
    assert isinstance(model.resize_token_embeddings(256), qt.PackedEmbedding)
    model.resize_token_embeddings(260, pad_to_multiple_of=8, mean_resizing=False)
    for one in model, load(saved(model, tmp_path)):
        assert logits(one).shape[-1] == 264
        assert_close(logits(one)[..., :256], expected)
        assert (one.lm_head.weight is one.model.embed_tokens.weight) == tied
