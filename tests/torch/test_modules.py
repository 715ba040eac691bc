"""The modules, their state dicts, and swapping them into a model."""

import copy
from functools import partial

import bitsandbytes
import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.ao.quantization import MovingAveragePerChannelMinMaxObserver

import quantplan as qp
import quantplan.torch as qt

LAYERS = {"nf4": (qt.Nf4Linear, {"block_size": 32}), "gguf": (qt.GgufLinear, {"format": "Q4_0"})}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_survives_safetensors_and_casts(device, name):
    (kind, fields), linear, x = LAYERS[name], nn.Linear(96, 33, device=device), torch.randn(2, 5, 96, device=device)
    layer = kind.from_linear(linear, **fields)
    assert 0 < (layer(x) - linear(x)).norm() < 0.1 * linear(x).norm()
    for empty in (kind(96, 33, **fields), kind(96, 33, **fields, device="meta").to_empty(device="cpu")):
        empty.load_state_dict(load(save(layer.state_dict())))
        assert torch.equal(empty.to(device)(x), layer(x))
    for cast in (
        lambda m: m.to(torch.bfloat16),
        lambda m: m.to("cpu", torch.bfloat16),
        lambda m: m.type(torch.bfloat16),
    ):
        narrow = cast(copy.deepcopy(layer))
        assert narrow.bias.dtype == torch.bfloat16
        torch.testing.assert_close(
            dict(narrow.named_buffers()), dict(layer.named_buffers()), rtol=0, atol=0, check_device=False
        )


def test_the_first_stored_format_still_opens():
    layout = b'{"version": 1, "format": "NF4", "out_features": 1, "in_features": 4, "block_size": 64}'
    layer = qt.Nf4Linear(4, 1)
    state = {"weight": [0x0F, 0x7F], "layout": [*layout]}
    state = {name: torch.tensor(content, dtype=torch.uint8) for name, content in state.items()}
    layer.load_state_dict(state | {"absmax": torch.tensor([2.0]), "bias": torch.tensor([0.5])})
    assert layer(torch.eye(4)).flatten().tolist() == [-1.5, 2.5, 0.5, 2.5]
    state["layout"] = torch.tensor([*layout.replace(b": 1,", b": 2,", 1)], dtype=torch.uint8)
    with pytest.raises(qp.UnsupportedError, match="expected version 1, got 2"):
        layer.load_state_dict(state)


@pytest.mark.parametrize(
    ("layer", "other", "message"),
    [
        (partial(qt.Nf4Linear, 64, 32), partial(qt.Nf4Linear, 32, 64), "expected 32 × 64 NF4 .* got 64 × 32"),
        (
            partial(qt.GgufLinear, 64, 8, format="Q4_0"),
            partial(qt.GgufLinear, 64, 8, format="IQ4_NL"),
            "got 8 × 64 IQ4",
        ),
        (partial(qt.Nf4Linear, 64, 32), partial(nn.Linear, 64, 32), "expected packed u8, got torch.float32"),
    ],
)
def test_bytes_that_only_seem_to_fit_are_refused(layer, other, message):
    layer, state = layer(), other().state_dict()
    state["weight"].fill_(1)
    with pytest.raises(qp.InvalidProblemError, match=message):
        layer.load_state_dict(state)
    assert not layer.weight.any()


@pytest.mark.parametrize("nested", [False, True])
def test_a_bitsandbytes_checkpoint_loads(nested):
    codes, about = bitsandbytes.functional.quantize_4bit(
        torch.randn(300, 128), quant_type="nf4", compress_statistics=nested
    )
    state = {"0.weight": codes, "0.bias": torch.randn(300)}
    state = load(save(state | {f"0.weight.{name}": one for name, one in about.as_dict(packed=True).items()}))
    model = nn.Sequential(qt.Nf4Linear(128, 300))
    model.load_state_dict(state)
    for layer in (model[0], qt.Nf4Linear.from_bitsandbytes(state, "0.")):
        decoded = qt.nf4_dequantize(layer.packed.planes["weight"], layer.absmax, shape=(300, 128))
        assert torch.equal(decoded, bitsandbytes.functional.dequantize_4bit(codes, about))
        assert torch.equal(layer.bias, state["0.bias"])
    with pytest.raises(qp.InvalidProblemError, match=r"1\.weight\.absmax: expected this tensor"):
        qt.Nf4Linear.from_bitsandbytes(state, "1.")
    codes, about = bitsandbytes.functional.quantize_4bit(torch.randn(300, 128), quant_type="fp4")
    with pytest.raises(qp.InvalidProblemError, match=r"expected .* NF4 .*, got .* FP4"):
        model[0].load_state_dict({"weight": codes} | {f"weight.{k}": v for k, v in about.as_dict(packed=True).items()})


def test_a_layer_from_a_files_blocks():
    kind = gguf.GGMLQuantizationType.Q5_1
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(7, 64)).astype("f4"), kind)
    layer = qt.GgufLinear.from_blocks(blocks, format=kind)
    assert np.array_equal(layer(torch.eye(64)).T, gguf.dequantize(blocks, kind))


def test_a_layer_is_encoded_to_any_format():
    dense, importance = nn.Linear(256, 8), torch.arange(256.0) ** 4
    plain, weighted = (qt.GgufLinear.from_linear(dense, format="Q4_K", importance=one) for one in (None, importance))
    errors = [(one.dequantize() - dense.weight).square() for one in (plain, weighted)]
    assert errors[0].sum() < 0.08**2 * dense.weight.square().sum()
    assert (errors[1] @ importance).sum() < (errors[0] @ importance).sum()


def test_swapping():
    shared = nn.Linear(32, 32).requires_grad_(False)
    inner = nn.Sequential(shared, nn.Linear(32, 33), nn.Linear(33, 32), shared)
    model = nn.ModuleDict({"inner": inner, "attention": nn.MultiheadAttention(32, 2), "head": nn.Linear(32, 4)}).eval()
    with pytest.raises(ValueError, match=r"(?s)not whole Q8_0 blocks.*while converting inner\.2"):
        qt.swap_linears(model, qt.GgufLinear.from_linear)
    with pytest.raises(qp.InvalidProblemError, match="none matches 'lm_head'"):
        qt.swap_linears(model, skip="lm_head")
    assert inner[0] is shared
    assert qt.swap_linears(model, skip=["head", "*.2"]) is model
    assert [type(layer) for layer in inner] == [qt.Nf4Linear, qt.Nf4Linear, nn.Linear, qt.Nf4Linear]
    assert inner[0] is inner[3]
    assert (inner[0].training, inner[0].bias.requires_grad, inner[1].bias.requires_grad) == (False, False, True)
    assert isinstance(model["attention"].out_proj, nn.Linear)
    assert type(model["head"]) is nn.Linear


def test_fake_quantize_with_scales_of_each_input(device):
    x = torch.randn(4, 64, device=device, requires_grad=True)
    groups = x.detach().view(4, 2, 32)
    scale = groups.abs().amax(2, keepdim=True) / torch.tensor(7.0, device=device)
    y = qt.FakeQuantize(group_size=32, quantized="s4")(x)
    assert torch.equal(y, ((groups / scale).round() * scale).view(4, 64))
    assert torch.equal(torch.autograd.grad(y, x, x)[0], x)


def test_fake_quantize_with_a_running_range(device):
    make = partial(qt.FakeQuantize, momentum=0.25, channels=3, axis=1, mode="asymmetric", quantized="u8")
    module, observer = make().to(device), MovingAveragePerChannelMinMaxObserver(0.25, ch_axis=1).to(device)
    for size in (1, 3, 2):
        module(observer(x := size * torch.randn(50, 3, 2, device=device)))
    module(torch.full_like(x, torch.inf))
    restored = make().to(device, torch.bfloat16).eval()
    restored.load_state_dict(load(save(module.state_dict())))
    expected = torch.fake_quantize_per_channel_affine(9 * x, *observer.calculate_qparams(), 1, 0, 255)
    torch.testing.assert_close(restored(9 * x), expected)
    assert torch.equal(restored.range, module.range)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"momentum": 0}, "momentum: expected a number"),
        ({"momentum": 0.1, "kind": "per_token"}, "per_token keeps no running range"),
        ({"momentum": 0.1, "axis": 0}, "channels: expected a number"),
        ({"quantized": "u8"}, "needs a signed type"),
    ],
)
def test_bad_settings_say_why(fields, message):
    with pytest.raises(ValueError, match=message):
        qt.FakeQuantize(**fields)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_turns_back_into_a_dense_one(device, name, bias):
    (kind, fields), x = LAYERS[name], torch.randn(5, 96, device=device)
    layer = kind.from_linear(nn.Linear(96, 33, bias, device).eval(), **fields)
    dense = layer.to_linear()
    assert (type(dense), dense.training, dense.weight.requires_grad) == (nn.Linear, False, True)
    assert torch.equal(dense.weight, layer.dequantize())
    torch.testing.assert_close(dense(x), layer(x))
    assert not bias or dense.bias.data_ptr() != layer.bias.data_ptr()
    for narrow in (layer.to_linear(torch.bfloat16), layer.bfloat16().to_linear()):
        torch.testing.assert_close(narrow.state_dict(), copy.deepcopy(dense).bfloat16().state_dict(), rtol=0, atol=0)
    assert kind.from_linear(narrow, **fields).dequantize().dtype == torch.bfloat16
