"""`scaled_gemm` beside torch's own GEMMs, and `ScaledLinear`."""

import copy

import pytest
import safetensors.torch
import torch
from compressed_tensors.quantization import QuantizationArgs, dequantize
from pydantic import ValidationError
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import quantplan as qp
import quantplan.torch as qt
from quantplan.torch import scaled_gemm
from quantplan.torch.formats.scaled import ScaledLinear

FP8 = torch.float8_e4m3fn
SCHEMES = {
    "w8a8": {},
    "asymmetric": {"mode": "asymmetric", "weight_kind": "per_tensor"},
    "static": {"activation_scale": 0.01, "activation_zero_point": -3},
    "fp8": {"quantized": "fp8e4m3", "activation_kind": "per_tensor"},
    "blocks": {"quantized": "fp8e4m3", "weight_kind": "per_block"},
}


def layer_of(scheme, device="cpu", k=272, n=144):
    return ScaledLinear.from_linear(nn.Linear(k, n, device=device), **SCHEMES[scheme])


def fake_quantized(layer, x):
    """The input's values as the layer sees them, with `fake_quantize`'s gradient."""
    settings = layer.settings()
    fields = {"quantized": settings["quantized"], "kind": settings["activation_kind"]}
    fields |= {"group_size": 128} if fields["kind"] == "per_group" else {}
    if not settings["dynamic"]:
        return qt.fake_quantize(x, layer.activation_scale, layer.activation_zero_point, **fields)
    values = qt.dequantize(*qt.dynamic_quantize(x.detach(), mode=settings["mode"], **fields), **fields)
    return values + (x - x.detach())


def assert_near(actual, expected, device):
    """A GPU's FP8 tensor cores are coarser than f32."""
    assert (actual - expected).norm() <= (1e-5 if device == "cpu" else 1e-3) * expected.norm()


def test_s8_sums_are_torchs(device):
    x, w = (torch.randint(-128, 128, (rows, 512), dtype=torch.int8, device=device) for rows in (40, 72))
    assert torch.equal(scaled_gemm(x, w, 1.0, 1.0, element="f32"), torch._int_mm(x, w.T).float())


@pytest.mark.parametrize("rowwise", [False, True])
def test_fp8_agrees_with_torchs(device, rowwise):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("torch has no FP8 GEMM for this card")
    if device == "cpu" and rowwise and torch.__version__ < "2.12":
        pytest.skip("this torch has no scales by row on a CPU")
    x, w = (torch.randn(rows, 512, device=device).mul(50).to(FP8) for rows in (48, 80))
    of_x, of_w = (torch.rand((rows, 1) if rowwise else (), device=device) / 100 for rows in (48, 80))
    bias = torch.randn(80, device=device, dtype=torch.bfloat16)
    theirs = torch._scaled_mm(x, w.T, of_x, of_w.t(), bias, out_dtype=torch.bfloat16).float()
    assert (scaled_gemm(x, w, of_x, of_w, bias) - theirs).norm() <= 2**-8 * theirs.norm()


def test_the_op_keeps_torchs_rules():
    x, w = torch.randn(2, 3, 64).to(FP8), torch.randn(5, 64).to(FP8)
    operands = x, w, torch.rand(2, 3), torch.rand(5), torch.randn(5, requires_grad=True), None
    checks = "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"  # the other needs FP8 sums
    torch.library.opcheck(torch.ops.quantplan.scaled_gemm.default, operands, {"element": "f32"}, test_utils=checks)
    with torch.autocast("cpu", torch.bfloat16), FlopCounterMode(display=False) as counter:
        output = scaled_gemm(*operands[:5], element="f32")
    assert torch.equal(output, scaled_gemm(*operands[:5], element="f32"))
    assert counter.get_total_flops() == 2 * 6 * 5 * 64
    assert torch.autograd.grad(output.sum(), operands[4])[0].tolist() == [6] * 5
    batched = torch.vmap(lambda one: scaled_gemm(one, w, operands[2][0], operands[3], element="f32"))(x)
    assert torch.equal(batched[1], scaled_gemm(x[1], w, operands[2][0], operands[3], element="f32"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_is_the_dense_one_on_quantized_values(device, scheme):
    layer, x = layer_of(scheme, device), torch.randn(2, 5, 272, device=device, requires_grad=True)
    dense, dy = layer.to_linear(), torch.randn(2, 5, 144, device=device)
    ours, theirs = layer(x).mul_(2), dense(fake_quantized(layer, x)) * 2
    assert_near(ours, theirs, device)
    expected = torch.autograd.grad(theirs, (x, dense.bias), dy)
    for actual, one in zip(torch.autograd.grad(ours, (x, layer.bias), dy), expected, strict=True):
        assert_near(actual, one, device)
    assert bool((expected[0] == 0).any()) is (scheme == "static")
    assert torch.equal(torch.autograd.grad(layer(x.detach()), layer.bias, dy)[0], dy.sum((0, 1)))
    assert_near(layer(x[0, 0]), dense(fake_quantized(layer, x[0, 0])), device)
    assert layer(x[:0]).shape == (0, 5, 144)


@pytest.mark.parametrize(("scheme", "most"), [("w8a8", 0.005), ("blocks", 0.04)])
def test_the_weight_is_near_the_dense_one(scheme, most):
    dense = nn.Linear(272, 144)
    assert (ScaledLinear.from_linear(dense, **SCHEMES[scheme]).dequantize() - dense.weight).norm() < most * 48**0.5


@pytest.mark.parametrize(
    ("dtype", "shape", "strategy"),
    [(torch.int8, (256, 1), "channel"), (FP8, (1,), "tensor"), (FP8, (2, 3), "block")],
)
def test_a_checkpoints_tensors_are_shared_and_mean_what_compressed_tensors_says(dtype, shape, strategy):
    weight, scale = torch.randn(256, 384).mul(30).to(dtype), torch.rand(shape).bfloat16()
    layer = ScaledLinear.from_codes(weight, scale)
    about = {"type": "float" if dtype is FP8 else "int", "block_structure": [128, 128] if strategy == "block" else None}
    theirs = dequantize(weight, scale.float(), args=QuantizationArgs(num_bits=8, strategy=strategy, **about))
    assert torch.equal(layer.dequantize(), theirs)
    assert layer.packed.planes["weight"].data_ptr() == weight.data_ptr()
    assert layer.settings()["weight_kind"] == f"per_{strategy}"


@pytest.mark.parametrize("scheme", ["static", "blocks"])
@pytest.mark.usefixtures("garbage")
def test_it_saves_loads_and_builds_on_meta(scheme, tmp_path):
    layer, x = layer_of(scheme), torch.randn(3, 272)
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    filled, assigned = ScaledLinear(**layer.settings(), device="meta").to_empty(device="cpu"), layer_of(scheme, "meta")
    assert assigned(x.to("meta")).shape == (3, 144)
    torch.save(layer, tmp_path / "layer.pt")
    filled.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    for other in (filled, assigned, copy.deepcopy(layer), torch.load(tmp_path / "layer.pt", weights_only=False)):
        assert torch.equal(other(x), layer(x))
    with pytest.raises(qp.InvalidProblemError, match="weight: expected 144 × 272 s8 per_tensor weights"):
        layer_of("asymmetric").load_state_dict(state)


def test_casts_and_autocast_leave_the_codes_and_scales():
    layer, x = layer_of("fp8"), torch.randn(3, 272)
    with torch.autocast("cpu", torch.bfloat16):
        lowered = layer(x)
    layer.bfloat16()
    assert (layer.packed.planes["weight"].dtype, layer.weight_scale.dtype) == (FP8, torch.float32)
    assert torch.equal(lowered, layer(x.bfloat16()))


@pytest.mark.parametrize("scheme", ["w8a8", "static", "blocks"])
def test_it_compiles_whole_for_any_rows(device, scheme):
    torch.compiler.reset()
    layer = layer_of(scheme, device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for rows in (3, 5, 9):
        x = torch.randn(2, rows, 272, device=device, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 9 else "default"):
            outputs = [one(x) for one in (compiled, layer)]
        assert torch.equal(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), (x, layer.bias)) for y in outputs))


@pytest.mark.parametrize("scheme", ["w8a8", "static"])
def test_transforms(scheme):
    layer, x, tangent = layer_of(scheme), torch.randn(3, 272), torch.randn(3, 272)
    dense = layer.to_linear()
    for transform in (
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).square().sum()))(x),
        lambda f: torch.func.jvp(f, (x,), (tangent,))[1],
    ):
        expected = transform(lambda x: dense(fake_quantized(layer, x)))
        assert_near(transform(layer), expected, "cpu")


CODES = torch.zeros(4, 8, dtype=torch.int8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ScaledLinear.from_codes(CODES.float(), 1.0), "weight: expected a matrix of int8 or float8_e4m3fn"),
        (lambda: ScaledLinear.from_codes(CODES, torch.ones(8)), "weight_scale: expected one scale, 4 for the channels"),
        (lambda: ScaledLinear.from_codes(CODES, 1.0, weight_kind="per_channel"), r"weight_scale: expected shape \(4,"),
        (lambda: ScaledLinear.from_codes(CODES, 1.0, quantized="fp8e4m3"), "weight: expected packed fp8e4m3"),
        (lambda: ScaledLinear.from_codes(CODES, 1.0, activation_scale=torch.ones(2)), "activation_scale: expected one"),
        (lambda: ScaledLinear.from_codes(CODES, 1.0, activation_zero_point=1), "expected an activation_scale too"),
        (lambda: ScaledLinear.from_codes(CODES, 1.0, activation_scale=1, dynamic=True), "activation_scale: .* None"),
        (lambda: ScaledLinear.from_linear(nn.Linear(8, 4), dynamic=False), "activation_scale: expected one"),
        (lambda: ScaledLinear(8, 4, dynamic=False, activation_kind="per_token"), "a static scale is per_tensor"),
        (lambda: ScaledLinear(8, 4, quantized="fp8e4m3", mode="asymmetric"), "activation_zero_point needs s8"),
        (lambda: ScaledLinear(8, 4, activation_kind="per_group"), "per_group does not go with weight_kind per_channel"),
        (lambda: ScaledLinear(8, 4)(torch.ones(2, 9)), r"input: expected 8 features, got shape \(2, 9\)"),
    ],
)
def test_what_is_wrong_is_named(make, message):
    with pytest.raises((qp.InvalidProblemError, ValidationError), match=message):
        make()


@pytest.mark.parametrize("fields", [{}, {"mode": "asymmetric"}, {"activation_scale": 0.02}], ids=str)
def test_inference_on_the_plans_that_it_holds(device, fields):
    layer = qt.ScaledLinear.from_linear(nn.Linear(64, 24, device=device), **fields)
    inputs = [torch.randn(rows, 64, device=device) for rows in (1, 1, 1, 1, 5, 1)]
    expected = [layer(x) for x in inputs]
    with torch.no_grad():
        assert all(torch.equal(layer(x), y) for x, y in zip(inputs, expected, strict=True))
        layer.weight_scale = layer.weight_scale.bfloat16()
        with pytest.raises(qp.InvalidProblemError, match=r"weight_scale: expected torch\.float32"):
            layer(inputs[0])
