"""The functions and layers under `torch.func`, forward mode and the flop counter."""

import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional as nn_functional
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import quantplan as qp
import quantplan.torch as qt
from tests.torch.test_ops import NAMES, assert_same, calls, draw


def pair(name, device):
    """Our function of one tensor, and torch's."""
    if name == "layer":
        torch.manual_seed(0)
        layer = qt.Nf4Linear.from_linear(nn.Linear(64, 10, device=device))
        weight = qt.nf4_dequantize(layer.packed.planes["weight"], layer.absmax, shape=(10, 64))
        return layer, lambda x: nn_functional.linear(x, weight, layer.bias)

    def straight_through(x):
        code = (x / 0.125).round().detach()
        return code.clamp(-8, 7) * 0.125 + (x - x.detach()) * ((code >= -8) & (code <= 7))

    return {
        "neg": (lambda x: qt.unary(x, kind="neg"), torch.neg),
        "tanh": (lambda x: qt.unary(x, kind="tanh"), torch.tanh),
        "floor": (lambda x: qt.unary(x, kind="floor"), torch.floor),
        "glu": (lambda x: qt.gated_activation(x, kind="glu"), nn_functional.glu),
        "fake_quantize": (lambda x: qt.fake_quantize(x, 0.125, quantized="s4"), straight_through),
        "compat": (lambda x: qt.compat.fake_quantize_per_tensor_affine(x, 0.125, 0, -8, 7), straight_through),
    }[name]


@pytest.mark.parametrize("name", ["neg", "tanh", "floor", "glu", "fake_quantize", "compat", "layer"])
def test_grad_and_vmap(device, name):
    x = draw(device, 2, 3, 64)

    def results(f):
        slope = func.grad(lambda x: f(x).square().sum())
        return slope(x), func.vmap(f, 1)(x), func.vmap(slope)(x), func.jacrev(f)(x[0, 0])

    assert_close(*map(results, pair(name, device)))


@pytest.mark.parametrize("name", ["neg", "tanh", "floor", "fake_quantize", "layer"])
def test_tangents(device, name):
    x, tangent = draw(device, 2, 2, 64), draw(device, 4, 64).view(2, 2, 64)

    def results(f):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(f(forward_ad.make_dual(x, tangent)))
        return *dual, *func.jvp(f, (x,), (tangent,)), *func.jvp(func.vmap(f), (x,), (tangent,))

    assert_close(*map(results, pair(name, device)))


def test_transforms_that_take_no_derivative_and_a_compiled_one_that_does():
    (ours, theirs), x = pair("tanh", "cpu"), draw("cpu", 4, 64)
    torch.compiler.reset()
    assert_close(func.functionalize(ours)(x), theirs(x))
    assert_close(torch.compile(func.vmap(ours), backend="eager", fullgraph=True)(x), theirs(x))
    assert_close(torch.compile(func.grad(lambda x: ours(x).sum()), backend="aot_eager")(x), 1 - theirs(x).square())


def test_the_tangent_of_a_bias():
    (layer, _), x, tangent = pair("layer", "cpu"), draw("cpu", 4, 64), draw("cpu", 10)
    _, found = func.jvp(lambda bias: func.functional_call(layer, {"bias": bias}, x), (layer.bias,), (tangent,))
    assert torch.equal(found, tangent.expand(4, 10))


def test_a_tangent_is_never_silently_zero():
    x = draw("cpu", 4, 64)
    with pytest.raises(qp.UnsupportedError, match="gated_activation has no forward-mode derivative"):
        func.jvp(pair("glu", "cpu")[0], (x,), (x,))
    with pytest.raises(qp.UnsupportedError, match="forward-mode derivatives need the function"):
        func.jvp(lambda x: torch.ops.quantplan.unary(x, kind="neg"), (x,), (x,))
    compiled = torch.compile(lambda: func.jvp(lambda x: qt.unary(x, kind="neg"), (x,), (x,)), backend="aot_eager")
    assert torch.equal(compiled()[1], -x)


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("name", NAMES)
def test_vmap_gives_each_samples_result(device, name):
    (first, *others), fields = calls(device, 5)[name]
    samples = [first, first.flip(0)]

    def function(first):
        return [one for one in tree_leaves(getattr(qt, name)(first, *others, **fields)) if one is not None]

    expected = [torch.stack(results) for results in zip(*map(function, samples), strict=True)]
    actual = func.vmap(function)(torch.stack(samples))
    (assert_close if name.endswith("gemm") else assert_same)(actual, expected)


@pytest.mark.parametrize("kind", [qt.Nf4Linear, qt.GgufLinear])
def test_a_layer_counts_its_operations_and_takes_an_activation_in_place(device, kind):
    layer, x = kind.from_linear(nn.Linear(64, 10, device=device)), draw(device, 2, 2, 64).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
        assert counter.get_total_flops() == 2 * 4 * 10 * 64
        y.sum().backward()
        assert counter.get_total_flops() == 2 * (2 * 4 * 10 * 64)
    weight = (layer(torch.eye(64, device=device)) - layer.bias).detach().T
    outputs = layer(x), nn_functional.linear(x, weight, layer.bias)
    assert_close(*(torch.autograd.grad(y.relu_().sum(), (x, layer.bias)) for y in outputs))


@pytest.mark.parametrize("number", [np.float16, np.float32, np.float64, ml_dtypes.bfloat16])
def test_numpys_numbers_serve_as_pythons(device, number):
    x = draw(device, 4, 64).requires_grad_()

    def results(real, whole):
        ys = [
            qt.fake_quantize(x, real(0.125), whole(2), quantized="s4", q_max=whole(6)),
            qt.compat.fake_quantize_per_tensor_affine(x, real(0.125), whole(2), whole(-8), whole(7)),
            qt.unary(x, kind="elu", params=[real(0.5)]),
        ]
        return ys, [torch.autograd.grad(y, x, x) for y in ys], qt.compute_scale(x, real(1.5), whole(2)).scale

    assert_same(results(number, np.int32), results(float, int))


def test_a_scale_that_would_never_train_gets_a_warning_whose_advice_works():
    x, scale = torch.tensor([0.3, 3.4, 5, -5]), nn.Parameter(torch.tensor(0.5))
    for function in (
        lambda: qt.fake_quantize(x, scale),
        lambda: qt.dequantize(x.char(), scale),
        lambda: qt.compat.fake_quantize_per_tensor_affine(x, scale, 0, -8, 7),
        torch.compile(lambda: qt.fake_quantize(x, scale), backend="eager", fullgraph=True),
    ):
        with pytest.warns(UserWarning, match=r"will not train.*fake_quantize\(learnable=True\)"):
            function()
    with warnings.catch_warnings(action="error"):
        with torch.no_grad():
            expected = qt.fake_quantize(x, scale, quantized="s4")
        y = qt.fake_quantize(x, scale, learnable=True, quantized="s4")
    assert_close((y, *torch.autograd.grad(2 * y.sum(), scale)), (expected, torch.tensor(-0.8)))
