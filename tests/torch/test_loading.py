"""The ways that a packed layer gets its tensors: on meta, from loaders, from bitsandbytes and from views."""

import json

import bitsandbytes
import pytest
import torch
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import quantplan as qp
import quantplan.torch as qt

LAYERS = {qt.Nf4Linear: {}, qt.GgufLinear: {"format": "Q8_0"}}
STATE = "weight.quant_state.bitsandbytes__nf4"
each_kind = pytest.mark.parametrize("kind", LAYERS)


def set_tensors(layer, state):
    """As accelerate does."""
    for name, tensor in state.items():
        layer._buffers[name] = tensor
    return layer


@each_kind
@pytest.mark.parametrize("built_on", ["meta", "cpu"])
def test_an_empty_layer_that_was_filled_opens(device, garbage, kind, built_on):
    source, x = kind.from_linear(nn.Linear(64, 8, False, device)), torch.randn(4, 64, device=device)
    layer = kind(64, 8, False, device=built_on, **LAYERS[kind]).to_empty(device=device)
    for name, tensor in source.state_dict().items():
        if name != "layout":
            getattr(layer, name).copy_(tensor)
    opened = kind(64, 8, False, device=device, **LAYERS[kind])
    opened.load_state_dict(load(save(layer.state_dict())))
    assert torch.equal(opened(x), source(x))


@each_kind
def test_resetting_gives_a_new_layers_state(kind):
    layer = kind.from_linear(nn.Linear(64, 8))
    layer.layout.zero_()
    layer.reset_parameters()
    assert_close(layer.state_dict(), kind(64, 8, **LAYERS[kind]).state_dict())


@pytest.mark.parametrize("how", ["first call", "after a call", "in place", "compiled"])
def test_another_layers_tensors_are_refused_by_the_next_call(device, how):
    layer, x = qt.Nf4Linear(128, 16, False, device=device), torch.ones(4, 128, device=device)
    state = qt.Nf4Linear(16, 128, False, device=device).state_dict()
    if how == "after a call":
        layer(x), layer(x)
    layer.layout.copy_(state["layout"]) if how == "in place" else set_tensors(layer, state)
    torch.compiler.reset()
    run = torch.compile(layer.to(device), backend="eager", fullgraph=True) if how == "compiled" else layer.to(device)
    with pytest.raises(Exception if how == "compiled" else qp.InvalidProblemError, match=r"16 × 128 .* got 128 × 16"):
        run(x)


def test_the_check_is_no_obstacle_to_tracing(device):
    layer, x = qt.Nf4Linear.from_linear(nn.Linear(64, 8, device=device)), torch.randn(4, 64, device=device)
    torch.compiler.reset()
    checkpointed = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False), backend="eager", fullgraph=True)
    traced = [checkpointed(x), torch.export.export(layer, (x,)).module()(x), torch.jit.trace(layer, -x)(x)]
    traced.append(torch.export.export(layer, (x,), strict=True).module()(x))
    assert_close(traced, [layer(x)] * 4, rtol=0, atol=0)


def test_tensors_of_the_wrong_type_are_refused(device):
    layer, x = qt.Nf4Linear.from_linear(nn.Linear(64, 8, device=device)), torch.randn(4, 64, device=device)
    state, expected = layer.state_dict(), [layer(x), layer(x)][1]
    with pytest.raises(qp.InvalidProblemError, match=r"absmax: expected torch\.float32, got torch\.uint8"):
        layer.load_state_dict(state | {"absmax": state["absmax"].byte()})
    with pytest.raises(qp.InvalidProblemError, match=r"absmax: expected torch\.float32, got torch\.float16"):
        set_tensors(layer, {"absmax": state["absmax"].half()})(x)
    layer.load_state_dict(state, assign=True)
    assert torch.equal(set_tensors(layer, {"layout": torch.zeros_like(layer.layout)})(x), expected)
    layer.weight = nn.Parameter(torch.ones(8, 64, device=device))  # as tie_weights() does
    with pytest.raises(qp.InvalidProblemError, match=r"weight: .* leave a tied layer dense"):
        layer(x)


@each_kind
@pytest.mark.parametrize("how", ["packed", "assigned", "moved"])
def test_a_layer_made_under_inference_mode_trains(device, kind, how):
    linear, x = nn.Linear(64, 8, device=device), torch.randn(4, 64, device=device, requires_grad=True)
    usual, layer = kind.from_linear(linear), kind(64, 8, False, device="meta", **LAYERS[kind])
    with torch.inference_mode():
        state = {name: tensor.clone() for name, tensor in usual.named_buffers()}
        if how == "packed":
            layer = kind.from_linear(linear)
        elif how == "assigned":
            layer.load_state_dict(state, assign=True)
        else:
            layer.to_empty(device=device).load_state_dict(state)
    assert not any(tensor.is_inference() for tensor in layer.state_dict().values())
    assert torch.equal(*(torch.autograd.grad(one(x).sum(), x)[0] for one in (layer, usual)))


def test_a_layer_built_from_a_strided_view_saves():
    blocks = qt.GgufLinear.from_linear(nn.Linear(128, 8)).packed.planes["weight"]
    assert torch.equal(
        load(save(qt.GgufLinear.from_blocks(blocks[:, :68], format="Q8_0").state_dict()))["weight"], blocks[:, :68]
    )
    assert qt.GgufLinear.from_blocks(blocks, format="Q8_0").packed.planes["weight"].data_ptr() == blocks.data_ptr()
    layer = qt.Nf4Linear.from_linear(nn.Linear(64, 8))
    state = layer.state_dict()
    layer.load_state_dict(
        {name: torch.stack([one, one], -1)[..., 0] if name != "bias" else one for name, one in state.items()},
        assign=True,
    )
    assert_close(load(save(layer.state_dict())), state)


def saying(**changes):
    def change(state):
        about = json.loads(bytes(state[STATE].tolist())) | changes
        return {STATE: torch.tensor([*json.dumps(about).encode()], dtype=torch.uint8)}

    return change


def altering(name, change):
    return lambda state: {name: change(state[name])}


@pytest.mark.parametrize(
    ("nested", "change", "message"),
    [
        (False, saying(shape=[2, 4, 64]), "the shape of a matrix"),
        (False, saying(shape=512), "the shape of a matrix"),
        (False, saying(shape=[8, "64"]), "the shape of a matrix"),
        (False, saying(blocksize=48), "in blocks of 48"),
        (False, altering("weight", lambda codes: codes.float()), "weight: expected 256 elements"),
        (False, altering("weight.absmax", lambda absmax: absmax[1:]), "absmax: expected 8 elements"),
        (False, altering("weight.absmax", lambda absmax: absmax.byte()), "absmax: expected floats"),
        (True, altering("weight.absmax", lambda codes: codes.float()), "absmax: expected the u8 codes"),
        (True, altering("weight.absmax", lambda codes: codes.long() + 256), "absmax: expected the u8 codes"),
        (True, altering("weight.nested_absmax", lambda scales: scales[:0]), "nested_absmax: expected 1 floats"),
        (True, altering("weight.nested_quant_map", lambda levels: levels[:16]), "expected 256 floats"),
        (True, saying(nested_blocksize=0), "expected numbers"),
        (True, saying(nested_offset=None), "expected numbers"),
    ],
)
def test_a_malformed_bitsandbytes_state_is_refused(nested, change, message):
    codes, about = bitsandbytes.functional.quantize_4bit(
        torch.randn(8, 64), quant_type="nf4", compress_statistics=nested
    )
    state = {"weight": codes} | {f"weight.{name}": one for name, one in about.as_dict(packed=True).items()}
    layer = qt.Nf4Linear(64, 8, False)
    for read in (qt.Nf4Linear.from_bitsandbytes, layer.load_state_dict):
        with pytest.raises(qp.InvalidProblemError, match=message):
            read(state | change(state))
    assert not layer.weight.any()
