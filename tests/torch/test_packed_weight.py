"""Shards and joins have exactly the values of the whole, and `packed_linear` is the layer's product."""

import random
import re
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code

import quantplan as qp
import quantplan.torch as qt
from quantplan.torch import PackedLinear, PackedWeight, packed_linear

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
AFFINE, SCALED = qt.AffineLinear.from_linear, qt.ScaledLinear.from_linear


def act_order(linear):
    codes, scale, zero_point = AFFINE(linear, quantized="u4", group_size=32).packed.planes.values()
    order = torch.randperm(linear.in_features, generator=torch.Generator().manual_seed(0)).to(scale.device, torch.int32)
    return qt.AffineLinear.from_codes(codes, scale, zero_point, column_order=order, quantized="u4", group_size=32)


def random_blocks(format, linear):
    """Bytes below 64 make every f16 scale finite."""
    layer = qt.GgufLinear(linear.in_features, linear.out_features, False, format=format, device=linear.weight.device)
    layer.packed.planes["weight"].random_(64)
    return layer


# For each format: how to make it, its columns, and the multiples at which rows and columns may be cut.
FORMATS = {
    "nf4": (qt.Nf4Linear.from_linear, 256, 1, 64),
    "nf4 across rows": (qt.Nf4Linear.from_linear, 81, 64, 81),
    "u4": (partial(AFFINE, quantized="u4", group_size=32), 144, 1, 32),
    "s4 rows": (partial(AFFINE, quantized="s4"), 96, 1, 2),
    "u8 tensor": (partial(AFFINE, quantized="u8", kind="per_tensor"), 33, 1, 1),
    "fp8 blocks": (partial(AFFINE, quantized="fp8e4m3", block_shape=(16, 32)), 112, 16, 32),
    "act-order": (act_order, 128, 1, 128),
    "mxfp8": (partial(qt.MxLinear.from_linear, format="mxfp8"), 112, 1, 32),
    "mxfp4": (partial(qt.MxLinear.from_linear, format="mxfp4"), 128, 1, 32),
    "nvfp4": (partial(qt.MxLinear.from_linear, format="nvfp4"), 80, 1, 16),
    "w8a8": (SCALED, 96, 1, 1),
    "w8a8 static": (partial(SCALED, weight_kind="per_tensor", activation_scale=0.1, activation_zero_point=3), 96, 1, 1),
    "fp8 w8a8 blocks": (partial(SCALED, quantized="fp8e4m3", weight_kind="per_block"), 384, 128, 128),
    "Q4_0": (partial(random_blocks, "Q4_0"), 128, 1, 32),
}
BLOCKS = {str(one): qt.GgufLinear(256, 1, format=one).block_size for one in qp.GgufBlockFormat}
EVERY_FORMAT = FORMATS | {name: (partial(random_blocks, name), 768, 1, size) for name, size in BLOCKS.items()}


def layer_of(name, n=300, experts=None, device="cpu"):
    make, k, *_ = EVERY_FORMAT[name]
    layers = [make(nn.Linear(k, n, device=device)) for _ in range(experts or 1)]
    return PackedLinear.stack(layers) if experts else layers[0]


def cuts(rng, extent, step):
    inner = range(step, extent, step)
    return [*pairwise([0, *sorted(rng.sample(inner, min(len(inner), 3))), extent])]


@pytest.mark.parametrize("experts", [None, 2])
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_shards_and_joins_have_the_values_of_the_whole(name, experts):
    rng, (_, k, row_step, column_step) = random.Random(name), EVERY_FORMAT[name]
    layer = layer_of(name, 300 if row_step > 1 else 11, experts)
    whole, values = layer.packed, layer.dequantize()
    assert whole.shape == values.shape
    assert whole.nbytes == sum(one.nbytes for key, one in layer.named_buffers() if key != "layout")
    assert all(one.data_ptr() == layer.state_dict()[key].data_ptr() for key, one in whole.planes.items())
    for left, right in cuts(rng, k, column_step):
        rows = cuts(rng, layer.out_features, row_step)
        shards = [whole.columns(left, right).rows(*one) for one in rows]
        for shard, (top, bottom) in zip(shards, rows, strict=True):
            assert_equal(PackedLinear.from_packed(shard).dequantize(), values[..., top:bottom, left:right])
        assert_equal(PackedWeight.cat(shards).planes, whole.columns(left, right).planes)
    if experts:
        assert_equal(PackedWeight.stack([whole.expert(1), whole.expert(0)]).dequantize(), values.flip(0))


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_through_a_block_says_where_cuts_may_fall(name):
    weight, (*_, row_step, column_step) = layer_of(name).packed, FORMATS[name]
    for cut, step in (weight.rows, row_step), (weight.columns, column_step):
        for start, stop in [(1, step), (0, step - 1)] * (step > 1):
            with pytest.raises(qp.InvalidProblemError, match=f"multiples of {step} or at the end"):
                cut(start, stop)
        for start, stop in (-1, 1), (0, 0), (0, 10**6):
            with pytest.raises(qp.InvalidProblemError, match="expected 0 <= start < stop"):
                cut(start, stop)


@pytest.mark.parametrize("experts", [None, 2])
@pytest.mark.parametrize("name", FORMATS)
def test_unrelated_weights_are_joined_exactly_or_not_at_all(name, experts):
    weights = [layer_of(name, n, experts).packed for n in (24, 40)]
    if name in ("nf4 across rows", "nvfp4", "fp8 w8a8 blocks"):
        with pytest.raises(qp.QuantPlanError, match=r"values would change|cannot be taken singly"):
            PackedWeight.cat(weights)
    else:
        assert_equal(PackedWeight.cat(weights).dequantize(), torch.cat([one.dequantize() for one in weights], -2))


def test_unlike_weights_are_not_joined():
    q4, q6 = (layer_of(name, 2).packed for name in ("Q4_K", "Q6_K"))
    for join in PackedWeight.cat, PackedWeight.stack:
        for weights in [q4, q6], [q4, q4.columns(0, 256)], [], [q4.dequantize()]:
            with pytest.raises(qp.InvalidProblemError, match="weights: expected"):
                join(weights)


@pytest.mark.parametrize("experts", [None, 3])
@pytest.mark.parametrize("name", FORMATS)
@torch.no_grad()
def test_the_product_is_the_layers_and_can_fill_a_slice(name, experts, device):
    layer = layer_of(name, 40, experts, device)
    x, ids = torch.randn(5, layer.in_features, device=device), None
    if experts:
        ids = torch.randint(experts, (5, 2), dtype=torch.int32, device=device)
    expected = layer(x, ids)
    assert_equal(packed_linear(x, layer.packed, layer.bias, expert_ids=ids), expected)
    wide = torch.full((*expected.shape[:-1], 56), 7.0, device=device)
    assert packed_linear(x, layer.packed, layer.bias, expert_ids=ids, out=(out := wide[..., 8:48])) is out
    assert_equal(wide, nn.functional.pad(expected, (8, 8), value=7))


@pytest.mark.parametrize("name", ["nf4", "w8a8"])
def test_a_gradient_is_never_lost_through_out(name):
    weight = layer_of(name, 8).packed
    with pytest.raises(qp.InvalidProblemError, match="requires grad"):
        packed_linear(torch.ones(2, weight.shape[1], requires_grad=True), weight, out=torch.empty(2, 8))


@torch.no_grad()
def test_formats_fill_one_tensor_with_no_copy_when_compiled(device):
    q, k, v = (layer_of(name, 16, device=device).packed for name in ("Q4_K", "Q4_K", "Q6_K"))
    qk = PackedWeight.cat([q, k])

    def project(x):
        qkv = x.new_empty(x.shape[0], 48)
        packed_linear(x, qk, out=qkv[:, :32])
        packed_linear(x, v, out=qkv[:, 32:])
        return qkv

    torch.compiler.reset()
    compiled, x = torch.compile(project, fullgraph=True), torch.randn(5, 768, device=device)
    torch._dynamo.mark_dynamic(x, 0)
    result, (code,) = run_and_get_code(compiled, x)
    assert_equal(result, torch.cat([packed_linear(x, one) for one in (qk, v)], 1))
    assert len(re.findall(r"= empty_strided_\w+\(", code)) == 1
    assert not re.search("cpp_fused|triton_poi|copy_", code)
    assert_equal(compiled(x[:3].clone()), project(x[:3]))


def test_a_compiled_layer_is_guarded_by_one_tuple_that_tells_formats_apart():
    """A guard for each setting took longer than the GEMMs of a step."""
    dense, x = nn.Linear(64, 8), torch.randn(2, 64)
    layers = [
        qt.AffineLinear.from_linear(dense, quantized=one, kind="per_group", group_size=32) for one in ("s4", "u4")
    ]
    compiled = torch.compile(lambda layer: layer(x), backend="eager", fullgraph=True)
    assert all(torch.equal(compiled(layer), layer(x)) for layer in layers)
    guarded = [guard.name for guard in torch._dynamo.explain(layers[0])(x).out_guards]
    assert any("_literals" in name for name in guarded)
    assert not [name for name in guarded if re.search(r"\._types|\._layout|\._format\.group_size|\.default$", name)]
