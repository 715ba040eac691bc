"""Learnt scales beside torch's, and the way from a trained layer to a packed one."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchao.prototype.mx_formats.mx_tensor import MXTensor

import quantplan as qp
import quantplan.torch as qt
from quantplan.torch import compat


@pytest.mark.parametrize("axis", [(), (1,)], ids=["tensor", "channel"])
def test_gradients_are_those_of_torchs_learnable_ops(device, axis):
    torch.manual_seed(0)
    name, count = f"_fake_quantize_learnable_per_{'channel' if axis else 'tensor'}_affine", 6 if axis else 1
    inputs = torch.randn(40, 6, 9) * 3, torch.rand(count) / 4 + 0.2, torch.rand(count) * 6 + 4
    inputs, dy = [one.to(device).requires_grad_() for one in inputs], torch.randn(40, 6, 9, device=device)
    ours, theirs = (getattr(module, name)(*inputs, *axis, 0, 15, 0.5) for module in (compat, torch))
    assert torch.equal(ours, theirs)
    assert_close(torch.autograd.grad(ours, inputs, dy), torch.autograd.grad(theirs, inputs, dy), rtol=1e-4, atol=1e-4)


def test_a_scale_learns_beside_an_integer_zero_point_and_when_compiled():
    x, scale = torch.tensor([0.3, 3.4, 5, -5]), torch.tensor([0.5], requires_grad=True)
    rounded = partial(qt.fake_quantize, quantized="s4", learnable=True)
    for function in rounded, torch.compile(rounded, backend="aot_eager", fullgraph=True):
        (gradient,) = torch.autograd.grad(2 * function(x, scale, torch.tensor(0)).sum(), scale)
        assert gradient.tolist() == [pytest.approx(-0.8, abs=1e-6)]


@pytest.mark.parametrize(("format", "codes"), [("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)])
def test_mx_fake_quantize_is_torchaos_and_passes_gradients(device, format, codes):
    x = torch.randn(9, 96, device=device, dtype=torch.bfloat16, requires_grad=True)
    y, dy = qt.mx_fake_quantize(x, format=format), torch.randn_like(x)
    assert torch.equal(y, MXTensor.to_mx(x.detach(), codes, 32).dequantize(x.dtype))
    assert torch.equal(torch.autograd.grad(y, x, dy)[0], dy)


def test_the_module_starts_from_its_first_batch_and_stays_positive(device):
    module = qt.FakeQuantize(learnable=True, quantized="u4", mode="asymmetric", device=device)
    x = torch.tensor([-1, 0.3, 2, torch.inf], device=device)
    (checkpoint(module, x, use_reentrant=False)[:3].sum() + module(3 * x[:3]).sum()).backward()
    assert (module.scale.item(), module.zero_point.item()) == (pytest.approx(0.2), 5)
    assert module.scale.grad != 0 != module.zero_point.grad
    loaded = qt.FakeQuantize(learnable=True, quantized="u4", mode="asymmetric")
    loaded.load_state_dict(module.bfloat16().state_dict())
    assert torch.equal(loaded(5 * x.cpu()), module(5 * x).cpu())
    module.scale.data -= 1
    module(x)
    assert (module.scale.item(), module.scale.dtype, module.scale.grad.dtype) == (
        pytest.approx(0.8),
        *[torch.float32] * 2,
    )


def test_lsqs_factor_and_a_compiled_module():
    x, fields = torch.randn(4, 50), {"learnable": True, "quantized": "s4", "axis": 0, "channels": 4}
    plain, lsq = qt.FakeQuantize(**fields), qt.FakeQuantize(**fields, gradient_factor="lsq")
    for module in plain, torch.compile(lsq, backend="aot_eager", fullgraph=True):
        for _ in range(2):
            module(x).sum().backward()
    assert_close(lsq.scale.grad, plain.scale.grad / (50 * 7) ** 0.5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"momentum": 0.1}, "momentum: expected None"),
        ({"axis": 0}, "channels: expected a number"),
        ({"group_size": 8}, "shape: expected that of the input"),
        ({"gradient_factor": -1}, "gradient_factor: expected"),
    ],
)
def test_what_cannot_be_learnt_is_named(fields, message):
    with pytest.raises(qp.InvalidProblemError, match=message):
        qt.FakeQuantize(learnable=True, **fields)


@pytest.mark.parametrize(
    ("weight", "activation", "packed"),
    [
        ({"quantized": "u4", "group_size": 32, "learnable": True}, None, qt.AffineLinear),
        ({"format": "nvfp4"}, None, qt.MxLinear),
        ({"quantized": "s4", "learnable": True}, {}, qt.ScaledLinear),
        ({}, {"learnable": True, "mode": "asymmetric"}, qt.ScaledLinear),
        ({}, {"momentum": 0.5}, qt.ScaledLinear),
    ],
)
def test_a_trained_layer_packs_to_just_its_codes(device, weight, activation, packed):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 24, device=device)), torch.randn(1, 64, device=device)
    start = copy.deepcopy(model[0].weight)
    (layer,) = qt.swap_linears(model, partial(qt.FakeQuantizedLinear.from_linear, weight=weight, activation=activation))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(3):
        model(torch.randn(8, 64, device=device)).square().sum().backward()
        optimizer.step()
    assert not torch.equal(layer.weight, start)
    served = layer.eval().to_packed()
    assert type(served) is packed
    assert torch.equal(served.dequantize(), layer.weight_quantizer(layer.weight))
    assert_close(served(x), layer(x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("weight", "activation", "message"),
    [
        ({}, {"quantized": "s4"}, "activation: expected all of s8"),
        ({"quantized": "u8"}, {}, "weight: expected symmetric s8"),
        ({"group_size": 32}, {}, "weight: expected symmetric s8"),
        ({"format": "mxfp4"}, {"format": "mxfp8"}, "no packed layer has an MX format"),
    ],
)
def test_what_no_packed_layer_can_do_is_named(weight, activation, message):
    with pytest.raises(qp.UnsupportedError, match=message):
        qt.FakeQuantizedLinear(64, 8, weight=weight, activation=activation).to_packed()


@pytest.mark.parametrize("fields", [{"quantized": "s8"}, {"quantized": "u4", "mode": "asymmetric", "group_size": 8}])
def test_learnt_scales_start_when_a_weight_of_zeros_has_moved(fields, device):
    layer = qt.FakeQuantizedLinear(16, 4, False, weight={**fields, "learnable": True}, device=device)
    nn.init.zeros_(layer.weight)
    x = torch.randn(64, 16).to(device)
    target = x @ (0.05 * torch.randn(16, 4).to(device) * torch.tensor([1, 1, 1, 0], device=device))
    optimizer = torch.optim.Adam(
        [{"params": [layer.weight], "lr": 5e-3}, {"params": layer.weight_quantizer.parameters()}]
    )
    for _ in range(80):
        optimizer.zero_grad()
        (loss := (layer(x) - target).square().mean()).backward()
        optimizer.step()
    assert loss < 0.05 * target.square().mean()
    assert_close(layer.to_packed()(x), layer(x))


@pytest.mark.parametrize(
    ("weight", "activation"),
    [({}, {"momentum": 0.5}), ({}, {"learnable": True}), ({"momentum": 0.5, "channels": 8}, None)],
)
def test_scales_that_have_met_nothing_are_not_packed(weight, activation):
    layer = qt.FakeQuantizedLinear(64, 8, weight=weight, activation=activation)
    layer.train(bool(activation))(torch.zeros(1, 64))
    with pytest.raises(qp.InvalidProblemError, match="train on a batch first"):
        layer.to_packed()


@pytest.mark.parametrize("prepare", [lambda model: model, qt.shardable])
def test_an_average_leaves_packed_weights_as_they_are(prepare):
    makers = qt.Nf4Linear.from_linear, partial(qt.ScaledLinear.from_linear, quantized="fp8e4m3")
    model = prepare(nn.Sequential(*(make(nn.Linear(64, 64)) for make in makers), qt.FakeQuantize(learnable=True)))
    model(torch.randn(4, 64))
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    expected = copy.deepcopy(model.state_dict())
    for _ in range(2):
        averaged.update_parameters(model)
        model[0].bias.data += 1
    assert_close(averaged.module[0].bias, expected.pop("0.bias") + 0.1)
    assert_close({key: averaged.module.state_dict()[key] for key in expected}, expected, rtol=0, atol=0)
