"""A torch that lacks its private helpers gives the same results, and the same errors."""

from itertools import count
from operator import attrgetter

import numpy as np
import pytest
import torch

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
    """Takes helpers out of torch. Plans and functions keep those that they have found, so the shape is a new one."""
    for name in request.param:
        owner, _, helper = HELPERS[name].rpartition(".")
        monkeypatch.delattr(attrgetter(owner)(torch), helper, raising=False)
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
    assert callable(attrgetter(HELPERS[name])(torch))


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
