"""Mixtures of experts, against transformers' own dense experts holding the decoded weights."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, StaticCache

import quantplan as qp
import quantplan.torch as qt
from quantplan.transformers import QuantplanConfig, load
from tests.support.harness import needs_gpu
from tests.support.language_models import TOKENS, logits, tiny
from tests.transformers.makers import by_gguf, edited

ARCHITECTURES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}
each_architecture = pytest.mark.parametrize("model_type", ARCHITECTURES)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXPERTS = "model.layers.0.mlp.experts"


def mixture(model_type):
    return tiny(model_type, num_experts_per_tok=2, **ARCHITECTURES[model_type])


def agree(ours, theirs):
    assert isinstance(ours.get_submodule(EXPERTS), qt.PackedExperts)
    assert_close(logits(ours), logits(theirs), rtol=1e-3, atol=1e-4)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


@each_architecture
def test_quantizing_while_loading_saving_and_decoding(model_type, device, tmp_path):
    dense = mixture(model_type)
    ours = load(saved(dense, tmp_path / "dense"), quantization_config=QuantplanConfig("Q8_0"), device=device)
    again = AutoModelForCausalLM.from_pretrained(saved(ours, tmp_path / "packed"), device_map=device)
    assert torch.equal(logits(again), logits(ours))
    assert ours.num_parameters() == dense.num_parameters()
    decoded = again.dequantize()
    agree(ours, decoded)
    assert_close(
        decoded.get_submodule(EXPERTS).cpu().state_dict(), dense.get_submodule(EXPERTS).state_dict(), rtol=0, atol=4e-3
    )


def gguf_tensors(model):
    layer, experts = model.model.layers[0], model.get_submodule(EXPERTS)
    rows = {"weight": (experts.gate_up_proj.data, experts.down_proj.data)}
    tensors = {"blk.0.ffn_gate_up_exps.weight": None, "blk.0.ffn_gate_up_exps": None, "blk.0.ffn_down_exps": None}
    if model.config.model_type == "gpt_oss":
        rows = {
            "weight": [one.mT for one in rows["weight"]],
            "bias": (experts.gate_up_proj_bias.data, experts.down_proj_bias.data),
        }
        tensors |= {"blk.0.attn_sinks": None, "blk.0.attn_sinks.weight": layer.self_attn.sinks.data}
        tensors |= {
            "blk.0.ffn_norm.weight": None,
            "blk.0.post_attention_norm.weight": layer.post_attention_layernorm.weight.data,
        }
    else:
        tensors["blk.0.ffn_gate_inp.weight"] = layer.mlp.gate.weight.data
    for end, (both, down) in rows.items():
        gate, up = (both[:, 0::2], both[:, 1::2]) if len(rows) > 1 else both.chunk(2, 1)
        tensors |= {f"blk.0.ffn_{name}_exps.{end}": one for name, one in (("gate", gate), ("up", up), ("down", down))}
    return tensors


def as_gguf(model_type, path, format):
    name = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}[model_type]
    sizes = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
    if model_type == "gpt_oss":
        sizes |= {"expert_feed_forward_length": 128, "attention.sliding_window": 128}
    metadata = {f"{name}.{key}": value for key, value in sizes.items()}
    return by_gguf(
        mixture(model_type),
        path,
        format if callable(format) else lambda key: format if "exps" in key else "F32",
        tensors=gguf_tensors,
        metadata=metadata,
    )


@each_architecture
def test_gguf(model_type, device, tmp_path):
    theirs = as_gguf(model_type, tmp_path / "packed.gguf", "Q8_0")
    agree(load(tmp_path / "packed.gguf", device=device, dtype=torch.float32), theirs)
    theirs = as_gguf(model_type, tmp_path / "dense.gguf", "F16")
    assert_close(logits(load(tmp_path / "dense.gguf")), logits(theirs))


def in_mxfp4(folder, **changes):
    dense, tensors = mixture("gpt_oss"), {}
    for name in "gate_up_proj", "down_proj":
        weight = dense.get_parameter(key := f"{EXPERTS}.{name}").data.mT
        blocks = torch.randint(256, (*weight.shape[:2], weight.shape[2] // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        levels = E2M1[torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()]
        weight.copy_((levels * 2 ** (scales[..., None] - 127.0)).flatten(2))
        tensors |= {key: None, f"{key}_blocks": blocks, f"{key}_scales": scales}
    tensors |= {f"{EXPERTS}.{name}": one for name, one in changes.items()}
    edited(
        saved(dense, folder / "dense"),
        folder / "packed",
        tensors=tensors,
        quantization_config={"quant_method": "mxfp4"},
    )
    return dense


def test_gpt_oss_in_mxfp4(device, tmp_path):
    theirs = in_mxfp4(tmp_path)
    agree(ours := load(tmp_path / "packed", device=device), theirs)
    agree(load(saved(ours, tmp_path / "again")), theirs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"down_proj_blocks": None, "down_proj_scales": None, "down_proj_bias": None}, "got gate_up$"),
        ({"down_proj_bias": None}, "down: expected a bias"),
        ({"down_proj_scales": torch.ones(4, 64, 3, dtype=torch.uint8)}, r"scales: expected shape \(64, 4\)"),
        ({"down_proj_scales": torch.ones(3, 64, 4, dtype=torch.uint8)}, "a leading axis of 4 experts"),
    ],
)
def test_experts_that_do_not_fit_are_named(changes, message, tmp_path):
    in_mxfp4(tmp_path, **changes)
    with pytest.raises(qp.InvalidProblemError, match=f"{EXPERTS}.*{message}"):
        load(tmp_path / "packed")


@pytest.mark.parametrize(("model_type", "stacked"), [("mixtral", False), ("qwen3_moe", False), ("qwen3_moe", True)])
def test_compressed_tensors_for_each_expert_or_stacked(model_type, stacked, device, tmp_path):
    source, codes, values = saved(mixture(model_type), tmp_path / "dense", save_original_format=not stacked), {}, {}
    for key, weight in load_file(source / "model.safetensors").items():
        if ".experts." in key:
            codes[key] = torch.randint(-127, 128, weight.shape, dtype=torch.int8)
            codes[f"{key}_scale"] = torch.rand(*weight.shape[:-1], 1) / 400
            values[key] = codes[key] * codes[f"{key}_scale"]
    assert len(values) == (2 if stacked else 12)
    group = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": True}}
    config = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all": group}}
    ours = load(edited(source, tmp_path / "packed", tensors=codes, quantization_config=config), device=device)
    agree(ours, AutoModelForCausalLM.from_pretrained(edited(source, tmp_path / "decoded", tensors=values)))
    assert ours.get_submodule(EXPERTS).gate_up is not None


@needs_gpu
@each_architecture
@torch.no_grad()
def test_generating_under_a_graph(model_type, tmp_path):
    options = {"device": "cuda", "attn_implementation": "eager", "quantization_config": QuantplanConfig("nf4")}
    model, prompt = load(saved(mixture(model_type), tmp_path), **options), TOKENS.cuda()
    expected = model.generate(prompt, min_new_tokens=6, max_new_tokens=6, do_sample=False, suppress_tokens=[2])[0, 6:]
    token, place, graph = (
        prompt[:, :1].clone(),
        torch.zeros(1, 1, dtype=torch.long, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    model.config.layer_types = ["full_attention"]  # a window longer than the text, whose cache counts on the host
    cache = StaticCache(model.config, 16)

    def step():
        mask = torch.where(torch.arange(16, device="cuda") <= place, 0, -1e9).view(1, 1, 1, 16)
        masks = dict.fromkeys(["full_attention", "sliding_attention"], mask) if model_type == "gpt_oss" else mask
        scores = model(token, attention_mask=masks, position_ids=place, past_key_values=cache).logits
        scores[..., 2].fill_(-torch.inf)
        token.copy_(scores.argmax(-1))
        place.add_(1)

    step()
    with torch.cuda.graph(graph):
        step()
    generated = []
    for given in [*prompt[0, 1:], *[None] * 5]:
        token.copy_(token if given is None else given)
        graph.replay()
        generated.append(token.item())
    assert generated[4:] == expected.tolist()
