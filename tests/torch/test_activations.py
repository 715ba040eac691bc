"""`quantize_activations`, and the gradients of a GEMM's gate and of its sum over experts."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import linear, silu

import quantplan as qp
import quantplan.torch as qt
from quantplan.core import plan as plans
from quantplan.runtime import cache
from quantplan.torch.weights.requantizing import fewest_tokens
from quantplan_kernels.dsl.cpu.machine import cpu_has
from tests.support.harness import needs_gpu

N, K = 96, 128


def layer_on(device, seed=0, n=N, k=K, dtype=torch.float32):
    torch.manual_seed(seed)
    return qt.Nf4Linear.from_linear(nn.Linear(k, n, device=device, dtype=dtype))


def experts_on(device):
    parts = [
        [layer_on(device, 3 * expert + part, *shape) for expert in range(4)]
        for part, shape in enumerate([(64, K), (64, K), (K, 64)])
    ]
    return qt.PackedExperts.from_layers(*parts, top_k=2)


def by_hand(layer, x):
    """Both operands in s8, as the spec has it, with the sums in f64."""
    weight = layer.dequantize(torch.float32)
    row_scale, scale = ((one.double().abs().amax(-1, keepdim=True) / 127).float() for one in (weight, x))
    sums = (x / scale).round().double() @ (weight * (1 / row_scale)).round().double().T
    return (sums * scale * row_scale.T + layer.bias).float()


def assert_near(actual, expected, share):
    assert (actual - expected).norm() <= share * expected.norm()


@torch.no_grad()
def test_only_calls_of_enough_tokens_are_quantized(device):
    layer, x = layer_on(device), torch.randn(2, 5, K, device=device)
    floats, few = layer(x), layer(x[0])
    assert qt.quantize_activations(layer, min_tokens=10) is layer
    torch.testing.assert_close(layer(x), by_hand(layer, x), rtol=1e-5, atol=1e-6)
    assert torch.equal(layer(x[0]), few)
    assert torch.equal(qt.packed_linear(x, layer.packed, layer.bias, out=torch.empty_like(floats)), layer(x))
    assert torch.equal(qt.quantize_activations(layer, None)(x), floats)
    assert_near(qt.quantize_activations(layer, "fp8e4m3", min_tokens=0)(x), floats, 0.05)


@pytest.mark.skipif(not cpu_has("avx2"), reason="the CPU's s8 kernel is tuned for AVX2")
@pytest.mark.parametrize(
    ("size", "codes", "fewest"), [(256, "s8", 64), (2048, "s8", 8), (8192, "s8", 2), (8192, "fp8e4m3", 64)]
)
def test_on_the_cpu_a_larger_layer_takes_s8_sooner(size, codes, fewest):
    layer = qt.quantize_activations(qt.Nf4Linear(size, size, device="meta"), codes)
    assert fewest_tokens(layer.packed) == fewest


@needs_gpu
@pytest.mark.parametrize(("size", "takes_s8"), [(1024, False), (2048, True)])
def test_on_a_gpu_small_experts_keep_floats(size, takes_s8):
    stack = qt.quantize_activations(qt.Nf4Linear(size, size, experts=2, device="cuda"))
    assert (fewest_tokens(stack.packed) <= 2**20) == takes_s8


@torch.no_grad()
def test_with_no_threshold_a_token_does_not_depend_on_its_batch(device):
    layer = qt.quantize_activations(layer_on(device, dtype=torch.bfloat16), min_tokens=0)
    x = torch.randn(4096, K, device=device, dtype=torch.bfloat16)
    x[1], x[2, 0], x[3, 0] = 0, 1e4, torch.nan
    whole = layer(x)
    assert all(torch.equal(layer(x[4 : 4 + m]), whole[4 : 4 + m]) for m in (1, 7, 200))
    assert torch.equal(whole[1], layer.bias)
    assert_near(whole[2].float(), 1e4 * layer.dequantize(torch.float32)[:, 0], 0.02)
    assert whole[3].isnan().all()
    assert whole[4:].isfinite().all()


@torch.no_grad()
def test_the_rows_scales_follow_the_weight_and_are_not_stored(device):
    layer, other, x = (
        qt.quantize_activations(layer_on(device), min_tokens=0),
        layer_on(device, 1),
        torch.randn(3, K, device=device),
    )
    assert layer.state_dict().keys() == other.state_dict().keys()
    other.absmax *= 50
    layer.load_state_dict(other.state_dict())
    for change in (lambda: None, lambda: layer.absmax.mul_(0.01), lambda: setattr(layer, "absmax", layer.absmax * 7)):
        change()
        torch.testing.assert_close(layer(x), by_hand(layer, x), rtol=1e-5, atol=1e-5)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).cpu():
        assert torch.equal(twin(x.to(twin.bias.device)).cpu(), layer(x).cpu())


@torch.no_grad()
def test_shards_and_joins_keep_the_setting(device):
    layer, x = qt.quantize_activations(layer_on(device), min_tokens=0), torch.randn(3, K, device=device)
    swapped = qt.PackedLinear.from_packed(qt.PackedWeight.cat([layer.packed.rows(32, N), layer.packed.rows(0, 32)]))
    assert torch.equal(swapped(x), qt.packed_linear(x, layer.packed).roll(-32, -1))
    with pytest.raises(qp.InvalidProblemError, match="quantize their activations alike"):
        qt.PackedWeight.cat([layer.packed, layer_on(device).packed])


@pytest.mark.parametrize("backward", [False, True])
def test_gradients_pass_straight_through(device, backward):
    layer = qt.quantize_activations(layer_on(device), min_tokens=0, backward=backward)
    x, dy = torch.randn(9, K, device=device, requires_grad=True), torch.randn(9, N, device=device)
    layer(x).backward(dy)
    error = (x.grad - dy @ layer.dequantize()).norm() / x.grad.norm()
    assert 1e-3 < error < 2e-2 if backward else error < 1e-4
    torch.testing.assert_close(layer.bias.grad, dy.sum(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_small_gradient_in_sixteen_bits_is_not_lost_under_small_scales(device, dtype):
    dense = nn.Linear(K, N, False, device)
    dense.weight.data *= torch.logspace(-2, 0, N, device=device)[:, None]
    layer = qt.quantize_activations(qt.Nf4Linear.from_linear(dense).to(dtype), min_tokens=0, backward=True)
    x, dy = torch.ones(3, 3, K, device=device, dtype=dtype, requires_grad=True), torch.randn(3, 3, N, device=device)
    layer(x).backward(dy := (dy * 1e-3).to(dtype))
    assert_near(x.grad.float(), dy.float() @ layer.dequantize(torch.float32), 0.025)


@pytest.mark.parametrize("activations", [None, "s8"])
def test_a_layer_takes_only_the_fields_of_a_product(activations):
    with pytest.raises(qp.InvalidProblemError, match="transposed: expected one of gated"):
        qt.quantize_activations(qt.Nf4Linear(64, 64), activations, min_tokens=0)(torch.ones(2, 64), transposed=True)


def test_the_gradient_undoes_a_column_order(device):
    dense = nn.Linear(K, N, device=device)
    plain = qt.AffineLinear.from_linear(dense, quantized="u4", kind="per_group", group_size=32)
    layer = qt.AffineLinear(**plain.settings() | {"column_order": True}, device=device)
    layer.load_state_dict(plain.state_dict() | {"column_order": torch.randperm(K).int(), "layout": layer.layout})
    x, dy = torch.randn(9, K, device=device, requires_grad=True), torch.randn(9, N, device=device)
    (y := qt.quantize_activations(layer, min_tokens=0, backward=True)(x)).backward(dy)
    assert_near(y, linear(x, layer.dequantize(), layer.bias), 0.02)
    assert_near(x.grad, dy @ layer.dequantize(), 0.02)


@pytest.mark.parametrize("trains", [False, True])
def test_one_compiled_graph_serves_both_sides_of_the_threshold(device, trains):
    layer, graphs = qt.quantize_activations(layer_on(device), min_tokens=8, backward=True), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for m in (20, 3):
        x = torch.randn(m, K, device=device, requires_grad=trains)
        with torch.set_grad_enabled(trains):
            results = compiled(x), layer(x)
        assert torch.equal(*results)
        assert not trains or torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results))
    assert len(graphs) == 1


def test_transforms(device):
    layer, x = qt.quantize_activations(layer_on(device), min_tokens=0), torch.randn(3, 2, K, device=device)
    assert torch.equal(torch.func.vmap(layer)(x), layer(x))
    assert_near(torch.func.jacrev(layer)(x[0, 0]), layer.dequantize(), 1e-4)


def test_experts_fused_in_steps_and_with_8_bits(device):
    layer, x = experts_on(device), torch.randn(9, K, device=device)
    routing = torch.randint(-1, 5, (9, 2), device=device), torch.rand(9, 2, device=device)
    in_steps = layer(x.requires_grad_(), *routing)
    (dx,) = torch.autograd.grad(in_steps.sum(), x)
    with torch.no_grad():
        assert_near(layer(x, *routing), in_steps, 1e-4)
        rough = qt.quantize_activations(layer, min_tokens=0)(x, *routing)
    assert 1e-3 < (rough - in_steps).norm() / in_steps.norm() < 0.05
    assert_near(torch.autograd.grad(layer(x, *routing).sum(), x)[0], dx, 0.05)


@pytest.mark.parametrize("activations", [None, "s8"])
@pytest.mark.parametrize("gated", [None, "swiglu"])
def test_the_gradients_of_a_gate_and_of_a_sum(device, gated, activations):
    stack = qt.quantize_activations(experts_on(device).gate_up, activations, min_tokens=0)
    ids = torch.tensor([[0, 3], [2, -1], [1, 1]], device=device, dtype=torch.int32)
    x, weights = (torch.randn(3, width, device=device, requires_grad=True) for width in (K, 2))
    sums = (stack.dequantize()[ids.long()] @ x[:, None, :, None]).squeeze(-1) + stack.bias[ids.long()]
    each = sums[..., :64] * silu(sums[..., 64:]) if gated else sums
    expected = (each * (weights * (ids >= 0))[..., None]).sum(1)
    actual, dy = stack(x, ids, weights, **{"gated": gated} if gated else {}), torch.randn_like(expected)
    found = ([y, *torch.autograd.grad(y, (x, weights, stack.bias), dy)] for y in (actual, expected))
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs, 0.05 if activations else 1e-4)


def test_a_gate_has_its_gradient_in_a_plain_call_and_no_tangent(device):
    layer, x = layer_on(device), torch.randn(3, K, device=device, requires_grad=True)
    gate, up = linear(x, layer.dequantize(), layer.bias).chunk(2, -1)
    results = layer(x, gated="swiglu", gate="first"), silu(gate) * up
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results), 1e-4)
    with pytest.raises(qp.UnsupportedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: layer(x, gated="swiglu"), (x,), (x,))


@torch.no_grad()
@pytest.mark.parametrize("activations", [None, "s8"])
def test_nothing_is_selected_or_loaded_after_warming(device, activations, monkeypatch):
    model = qt.quantize_activations(
        nn.ModuleList([layer_on(device, n=80), experts_on(device)]), activations, min_tokens=9
    )
    qt.warm(model, 24, backward=False)
    compiled, loaded, choose, problems = (
        torch.compile(model[0], backend="eager", dynamic=True),
        len(cache._loaded),
        plans.choose,
        [],
    )
    monkeypatch.setattr(plans, "choose", lambda *arguments: problems.append(arguments[1]) or choose(*arguments))
    for m in range(2, 25):
        compiled(x := torch.randn(m, K, device=device))
        model[1](x, torch.randint(4, (m, 2), device=device), torch.rand(m, 2, device=device))
    assert not problems
    assert len(cache._loaded) == loaded


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (None, {"quantized": "u4"}, "quantized: expected None or one of s8, fp8e4m3"),
        (None, {"min_tokens": -1}, "min_tokens: expected"),
        (nn.Linear(2, 2), {}, "module: expected a packed layer"),
    ],
)
def test_bad_settings_are_refused(module, options, message):
    with pytest.raises(qp.InvalidProblemError, match=message):
        qt.quantize_activations(module or layer_on("cpu"), **options)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_second_derivative_is_the_dense_layers(autocast):
    layer = qt.quantize_activations(qt.Nf4Linear.from_linear(nn.Linear(64, 32)), min_tokens=0, backward=True)
    x, dy = torch.randn(5, 64, requires_grad=True), torch.randn(5, 32, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        y = layer(x)
    (dx,) = torch.autograd.grad(y, x, dy.to(y.dtype), create_graph=True)
    assert torch.equal(dx, torch.autograd.grad(y, x, dy.to(y.dtype), retain_graph=True)[0])
    (second,) = torch.autograd.grad(dx.sum(), dy)
    torch.testing.assert_close(second, layer.dequantize().sum(1).expand(5, 32), atol=0.02, rtol=0.02)
