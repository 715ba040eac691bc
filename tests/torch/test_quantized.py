"""The layers on affine and MX weights, FP4, and the packed embedding."""

import copy
import io
import json
from functools import partial

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load, save
from torch import nn

import quantplan as qp
import quantplan.torch as qt

U4 = partial(qt.AffineLinear.from_linear, quantized="u4", group_size=64)


def reordered(linear):
    layer, order = U4(linear), torch.randperm(linear.in_features, dtype=torch.int32, device=linear.weight.device)
    planes = layer.packed.planes["weight"], layer.scale.half(), layer.zero_point, layer.bias
    return qt.AffineLinear.from_codes(*planes, column_order=order, quantized="u4", group_size=64)


MAKERS = {
    "u4": U4,
    "reordered": reordered,
    "s8": qt.AffineLinear.from_linear,
    "s8 per tensor": partial(qt.AffineLinear.from_linear, kind="per_tensor", mode="asymmetric"),
    "fp8 blocks": partial(qt.AffineLinear.from_linear, quantized="fp8e4m3", block_shape=(16, 64)),
    "mxfp4": partial(qt.MxLinear.from_linear, format="mxfp4"),
    "nvfp4": partial(qt.MxLinear.from_linear, format="nvfp4"),
}
makers = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def dense(device="cpu", k=160):
    torch.manual_seed(0)
    return nn.Linear(k, 37, device=device)


@makers
def test_outputs_and_gradients_are_those_of_the_decoded_weight(device, make):
    linear = dense(device)
    layer, x, dy = make(linear), torch.randn(2, 3, 160, device=device), torch.randn(2, 3, 37, device=device)
    if make is not reordered:
        assert (layer.dequantize() - linear.weight).norm() < 0.15 * linear.weight.norm()
    results = []
    for one in (layer, layer.to_linear()):
        y = one(x.requires_grad_())
        results.append([y, *torch.autograd.grad(y, (x, one.bias), dy)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@makers
def test_saving_and_loading(make):
    layer, x = make(dense()), torch.randn(6, 160)
    twin = type(layer)(**json.loads(json.dumps(layer.settings())), device="meta")
    twin.load_state_dict(load(save(layer.state_dict())), assign=True)
    torch.save(layer, file := io.BytesIO())
    for other in (twin, torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(layer)):
        assert torch.equal(other(x), layer(x))
    assert torch.equal(copy.deepcopy(layer).bfloat16().dequantize(torch.float32), layer.dequantize())


@pytest.mark.parametrize("name", ["u4", "nvfp4"])
def test_a_layer_on_meta_gives_an_empty_one(name):
    empty, layer = MAKERS[name](dense("meta")), MAKERS[name](dense())
    assert empty.weight.is_meta
    empty.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert torch.equal(empty.dequantize(), layer.dequantize())


@pytest.mark.parametrize("name", ["reordered", "fp8 blocks", "nvfp4"])
def test_compiling(device, name):
    layer, x = MAKERS[name](dense(device)), torch.randn(6, 160, device=device, requires_grad=True)
    outputs = [one(x) for one in (torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True), layer)]
    assert torch.equal(*outputs)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in outputs))


def test_the_gradient_of_an_order_with_repeats_and_gaps(device):
    order = torch.tensor([3, 3, -1, 160, 3, *range(5, 160)], dtype=torch.int32, device=device)
    layer, x = U4(dense(device)), torch.randn(6, 160, device=device, requires_grad=True)
    y = qt.affine_gemm(
        x,
        layer.packed.planes["weight"],
        layer.scale,
        layer.zero_point,
        column_order=order,
        quantized="u4",
        group_size=64,
    )
    true = torch.cat([x, x[:, :1] * 0], 1)[:, order.long()] @ layer.dequantize().T
    torch.testing.assert_close([y, *torch.autograd.grad(y.sum(), x)], [true, *torch.autograd.grad(true.sum(), x)])


def test_another_layers_state_is_refused():
    state, layer = U4(dense()).state_dict(), U4(dense())
    for other in (partial(U4, quantized="s4", mode="asymmetric"), partial(U4, group_size=60), reordered):
        with pytest.raises(qp.InvalidProblemError, match="weight: expected 37 × 160"):
            other(dense()).load_state_dict(state)
    narrow = qt.AffineLinear(**layer.settings() | {"scale_element": "bf16"})
    with pytest.raises(qp.InvalidProblemError, match=r"scale: expected torch\.bfloat16, got torch\.float32"):
        narrow.load_state_dict(state)


def test_planes_that_do_not_go_together_are_named():
    layer, mx = U4(dense()), MAKERS["mxfp4"](dense())
    with pytest.raises(qp.InvalidProblemError, match=r"scale: expected shape \(37, 5\), got \(37, 3\)"):
        qt.AffineLinear.from_codes(layer.packed.planes["weight"], layer.scale, quantized="u4", group_size=32)
    with pytest.raises(qp.InvalidProblemError, match="zero_point: expected none, as fp8e4m3"):
        qt.AffineLinear(8, 8, quantized="fp8e4m3", zero_point=True)
    with pytest.raises(qp.InvalidProblemError, match="global_scale: expected None, as mxfp4"):
        qt.MxLinear.from_codes(mx.packed.planes["weight"], mx.scale, 2.0, format="mxfp4")
    with pytest.raises(ValidationError, match="channels are rows"):
        qt.AffineLinear.from_linear(dense(), axis=1)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
def test_bitsandbytes_fp4(storage):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(dense(k=192).weight.detach(), quant_type="fp4", quant_storage=storage)
    tensors = {"weight": codes, **{f"weight.{name}": one for name, one in state.as_dict(packed=True).items()}}
    layer, x = qt.Nf4Linear.from_bitsandbytes(tensors), torch.randn(6, 192)
    assert layer.settings()["levels"] == "fp4"
    assert torch.equal(layer.dequantize(), dequantize_4bit(codes, state))
    torch.testing.assert_close(layer(x), x @ layer.dequantize().T)
    with pytest.raises(qp.InvalidProblemError, match=r"expected 37 × 192 NF4 .* got 37 × 192 FP4"):
        qt.Nf4Linear(192, 37, False).load_state_dict(tensors)


TABLES = {
    **{name: (make, 160) for name, make in MAKERS.items()},
    "nf4": (qt.Nf4Linear.from_linear, 192),
    "nf4 across rows": (qt.Nf4Linear.from_linear, 99),
    "q8_0": (qt.GgufLinear.from_linear, 160),
}


@pytest.mark.parametrize(("make", "k"), TABLES.values(), ids=TABLES)
def test_an_embedding_gives_the_rows_of_its_table(device, make, k):
    embedding = qt.PackedEmbedding.from_embedding(nn.Embedding(37, k, 1, device=device), make)
    ids = torch.tensor([[36, 0, 17], [17, 15, 16]], device=device)
    assert torch.equal(embedding(ids), embedding.to_embedding()(ids))
    assert embedding(ids[:0]).shape == (0, 3, k)
    for wrong in (37, -1) if device == "cpu" else ():
        with pytest.raises((IndexError, RuntimeError), match=r"out of|out_of"):
            embedding(torch.tensor([wrong]))


def test_a_tied_head_shares_the_table():
    embedding = qt.PackedEmbedding(head := U4(nn.Linear(160, 37, False)))
    model, ids = nn.Sequential(embedding, head), torch.arange(6)
    torch.testing.assert_close(model(ids), head.dequantize()[ids] @ head.dequantize().T)
    assert torch.equal(torch.compile(embedding, backend="aot_eager", fullgraph=True)(ids), embedding(ids))
    assert len([*model.buffers()]) == len([*head.buffers()])
