"""A torch that lacks any of its optional private helpers gives the same results, and the same errors."""

import inspect
import re
import sys
from functools import cache
from itertools import count
from operator import attrgetter

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import quantplan as qp
import quantplan.torch as qt
from quantplan.interop import torch_private
from quantplan.reference import evaluate
from tests.support.frameworks import to_numpy, to_torch
from tests.support.harness import assert_same_bits, needs_gpu

HELPERS = {name: path for name, path in vars(torch_private).items() if name.isupper()}
_ROWS = count(1009)


@pytest.fixture(params=[*([name] for name in HELPERS), list(HELPERS)], ids="+".join)
def desc(request, monkeypatch):
    """Hides helpers from us, though not from torch, which needs them. Plans keep theirs, so the shape is a new one."""
    hidden, find = {HELPERS[name] for name in request.param}, torch_private._helper
    monkeypatch.setattr(torch_private, "_helper", lambda path: None if path in hidden else find(path))
    monkeypatch.setattr(torch_private, "_known_helper", cache(torch_private._helper))
    remade = {"is_watched": torch_private.watch_test(), "may_autocast": torch_private.autocast_test()}
    for module in [one for name, one in sys.modules.items() if name.startswith("quantplan.torch.")]:
        for name in remade.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, remade[name])
    return qp.DynamicQuantizeDescriptor(kind="per_token", element="f32", shape=(next(_ROWS), 96))


def problems(desc, device):
    """Several, since calls after the first may take a shortcut."""
    for x in np.random.default_rng(0).normal(size=(3, *desc.shape)).astype(np.float32):
        yield to_torch(x, device), evaluate(desc, input=x)


def assert_results(codes, scale, expected):
    assert_same_bits(to_numpy(codes), expected["output"])
    assert_same_bits(to_numpy(scale), expected["scale"])


@pytest.mark.parametrize("name", HELPERS)
def test_the_pinned_torch_has_each_helper(name):
    if name == "STREAM" and not torch.version.cuda:
        pytest.skip("needs a torch that is built for CUDA")
    assert attrgetter(HELPERS[name])(torch) is not None


def test_every_optional_helper_has_a_constant_and_so_is_hidden_in_turn():
    asked = re.findall(r"_helper[(,] ?\(?([^)]*)\)", inspect.getsource(torch_private))
    assert {name for names in asked for name in names.split(", ")} - {"path: str"} == HELPERS.keys()


@pytest.mark.parametrize("functions", [qp.functional, qt], ids=["functional", "torch"])
def test_functions(functions, desc, device):
    for x, expected in problems(desc, device):
        codes, scale, _ = functions.dynamic_quantize(x, kind="per_token")
        assert codes.device == scale.device == x.device
        assert_results(codes, scale, expected)


def test_plans(desc, device):
    plan = qp.select(desc, device=device)
    codes, scale = torch.empty(desc.shape, dtype=torch.int8, device=device), torch.empty(desc.shape[0], device=device)
    for x, expected in problems(desc, device):
        plan.run(qp.DynamicQuantizeArgs(input=x, scale=scale, output=codes))
        assert_results(codes, scale, expected)
    with pytest.raises(qp.InvalidProblemError, match="input: expected shape"):
        plan.run(qp.DynamicQuantizeArgs(input=x[1:], scale=scale, output=codes))


def test_layers_under_autograd_autocast_transforms_and_tracers(desc):
    """The weights are whole numbers that each type holds, so every route is exact."""
    weight = torch.arange(-64.0, 64).reshape(4, 32)
    layer = qt.AffineLinear.from_codes(weight.to(torch.int8), torch.ones(4), kind="per_channel")
    x, slope = torch.eye(32)[:2], weight.sum(0).expand(2, 32)
    for _ in range(3):  # later calls may take a shortcut
        assert torch.equal(layer(x), x @ weight.T)
    assert torch.equal(torch.autograd.grad(layer(leaf := x.clone().requires_grad_()).sum(), leaf)[0], slope)
    assert torch.equal(torch.func.grad(lambda x: layer(x).sum())(x), slope)
    assert torch.equal(torch.func.vmap(layer)(x), x @ weight.T)
    with torch.autograd.forward_ad.dual_level():
        dual = layer(torch.autograd.forward_ad.make_dual(x, 2 * x))
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(dual).tangent, 2 * x @ weight.T)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    for traced in make_fx(layer)(x), torch.jit.trace(layer, x, check_trace=False):
        assert torch.equal(traced(-x), -x @ weight.T)


@needs_gpu
def test_work_goes_on_the_current_stream(desc):
    """A graph replays only what was launched on the stream that captured it."""
    (x, _), (later, expected), _ = problems(desc, "cuda")
    qp.functional.dynamic_quantize(x, kind="per_token")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        codes, scale, _ = qp.functional.dynamic_quantize(x, kind="per_token")
    x.copy_(later)
    graph.replay()
    assert_results(codes, scale, expected)
