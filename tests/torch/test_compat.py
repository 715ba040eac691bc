"""The drop-in functions: torch's bits, and FBGEMM's shapes."""

import numpy as np
import pytest
import torch

import quantplan as qp
from quantplan.torch import compat
from quantplan.verification.samples import floats
from tests.support.frameworks import to_numpy, to_torch
from tests.support.harness import assert_same_bits

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize("limits", [(0, 255), (-8, 7), (-(2**15), 2**15 - 1)])
@pytest.mark.parametrize("element", ["f16", "bf16", "f32"])
def test_fake_quantize_is_torchs_bit_for_bit(device, element, limits):
    rng = np.random.default_rng(0)
    x, dy = (to_torch(floats(rng, (5, 6, 67), element, specials), device) for specials in (0, 0.05))
    scale = torch.tensor([0.25, 0.3, 7, 0.01, 0.1, 1 / 3], device=device)
    zero_point = torch.arange(6, dtype=torch.int32, device=device)
    for name, scales in (
        ("fake_quantize_per_tensor_affine", (0.3, 3)),
        ("fake_quantize_per_tensor_affine", (scale[4], zero_point[4])),
        ("fake_quantize_per_channel_affine", (scale, zero_point, 1)),
    ):
        outputs = [getattr(module, name)(x.requires_grad_(), *scales, *limits) for module in (compat, torch)]
        assert_same_bits(*map(to_numpy, outputs), name)
        assert_same_bits(*(to_numpy(torch.autograd.grad(y, x, dy)[0]) for y in outputs), f"the gradient of {name}")


def test_fake_quantize_compiles():
    x = torch.linspace(-3, 3, 25, requires_grad=True)
    compiled = torch.compile(compat.fake_quantize_per_tensor_affine, backend="aot_eager", fullgraph=True)
    results = [f(x, 0.25, 0, -8, 7) for f in (compiled, torch.fake_quantize_per_tensor_affine)]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), x)) for y in results), rtol=0, atol=0)


@pytest.fixture
def x(device):
    return to_torch(floats(np.random.default_rng(1), (3, 4, 64), "bf16", specials=0), device)


def test_int8(x):
    flat = x.flatten()
    assert torch.equal(compat.per_tensor_quantize_i8(flat, 0.5), (2 * flat).round().clamp(-128, 127).char())
    codes, scale = compat.per_tensor_dynamic_quantize_i8(flat)
    torch.testing.assert_close(scale, flat.abs().max() / 127, rtol=0, atol=0)
    assert torch.equal(codes, (flat.float() * (1 / scale.float())).round().clamp(-128, 127).char())
    expected = (torch.nn.functional.silu(x[0].double()) * x[1] / 8).round().clamp(-128, 127).char()
    torch.testing.assert_close(compat.silu_mul_quantize_i8(x[0], x[1], 8), expected, rtol=0, atol=1)


def test_fp8(x):
    size, two, cap = x.float().abs(), torch.tensor([2], device=x.device), torch.tensor([20.0], device=x.device)

    def assert_quantized(result, peak, spread=lambda scale: scale, dtype=E4M3):
        largest = torch.tensor(torch.finfo(dtype).max, device=x.device)
        codes = (x.float() / spread(peak / largest)).clamp(-largest, largest).to(dtype)
        assert isinstance(result, list)
        for actual, expected in zip(result, (codes, peak / largest), strict=True):
            assert_same_bits(to_numpy(actual), to_numpy(expected))

    assert_quantized(compat.quantize_fp8_per_tensor(x), size.max()[None])
    assert_quantized(compat.quantize_fp8_per_tensor(x, two), size[0, :2].max()[None])
    assert_quantized(compat.quantize_fp8_per_tensor(x, scale_ub=cap), cap)
    scale = compat.get_fp8_per_tensor_scale(x, two)
    assert_quantized([compat.quantize_fp8_per_tensor_fixed_scale(x, scale), scale], size[:2].max()[None])
    assert_quantized(compat.quantize_fp8_per_col(x), size.amax(0))
    for dtype in (E4M3, torch.float8_e5m2):
        rows = compat.quantize_fp8_per_row(x, None, 3 * cap, dtype)
        assert_quantized(rows, size.amax(2).minimum(3 * cap), lambda scale: scale[..., None], dtype)


@pytest.mark.parametrize("axis", [None, 1, -1])
@pytest.mark.parametrize("view", [lambda x: x.permute(0, 3, 1, 2), lambda x: x.permute(0, 3, 1, 2)[:, :, ::2]])
def test_fake_quantize_keeps_torchs_layout(device, view, axis):
    x = view(torch.randn(2, 4, 3, 3, device=device)).requires_grad_()
    name, scales = "fake_quantize_per_tensor_affine", (0.3, 1)
    if axis:
        name = "fake_quantize_per_channel_affine"
        scales = torch.tensor([0.1, 0.2, 0.3], device=device), torch.arange(3, device=device).int(), axis % 4
    ours, theirs = (getattr(module, name) for module in (compat, torch))
    outputs = [ours(x, *scales[:2], *[axis] * bool(axis), -8, 7), theirs(x, *scales, -8, 7)]
    torch.testing.assert_close(*outputs, rtol=0, atol=0, check_stride=True)
    assert torch.equal(*(torch.autograd.grad(y.relu_(), x, x)[0] for y in outputs))
    if not axis:
        torch.compiler.reset()
        compiled = torch.compile(ours, backend="eager", fullgraph=True, dynamic=True)
        assert compiled(x, *scales, -8, 7).stride() == outputs[1].stride()


def test_fbgemms_last_argument(x):
    for function, arguments in (
        (compat.quantize_fp8_per_tensor, (x, None, None)),
        (compat.quantize_fp8_per_row, (x, None, None, None)),
        (compat.quantize_fp8_per_tensor_fixed_scale, (x, torch.ones(1, device=x.device), None)),
    ):
        for result in (function(*arguments, False), function(*arguments, stochastic_rounding=False)):
            assert_same_bits(to_numpy(result[0]), to_numpy(function(*arguments)[0]))
        first, second, nearest = (
            function(*arguments, noisy)[0].view(torch.uint8).int() for noisy in (True, True, False)
        )
        assert (first != second).any()
        assert (first - nearest).abs().max() == 1


def test_an_axis_that_the_input_lacks():
    with pytest.raises(qp.InvalidProblemError, match="input: expected a tensor with at least one axis"):
        compat.quantize_fp8_per_col(torch.tensor(1.0))
    with pytest.raises(qp.InvalidProblemError, match="input: expected an axis 1"):
        compat.fake_quantize_per_channel_affine(torch.ones(2), torch.ones(2), torch.zeros(2).int(), 1, -8, 7)
