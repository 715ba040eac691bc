"""A packed layer's calls that skip the dispatcher give what the op gives, whatever changes between them."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import quantplan as qp
import quantplan.torch as qt
from quantplan.core.binding import Binder
from quantplan.functional import calls
from quantplan.interop import torch_private
from quantplan.torch.dispatch import calls as torch_calls
from quantplan.torch.nn import linear
from tests.support.harness import needs_gpu

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)
FEW, MANY = 4, 200  # tokens: with no workspace, and with one


def new_layer(device, kind=qt.Nf4Linear, bias=True):
    return kind.from_linear(nn.Linear(64, 32, bias, device))


def codes(layer):
    return layer.get_buffer("weight")


def by_op(layer, x):
    if isinstance(layer, qt.Nf4Linear):
        return torch.ops.quantplan.nf4_gemm(x, codes(layer), layer.absmax, layer.bias)
    return torch.ops.quantplan.gguf_gemm(x, codes(layer), layer.bias, format=layer.format)


def results(function, x, *others):
    y = function(x)
    leaves = [one for one in (x, *others) if one is not None and one.requires_grad]
    return y.detach(), y.requires_grad and torch.autograd.grad(y, leaves, y.detach())


def assert_follows_the_op(layer, x):
    """The first call learns a shortcut, the second finds it, and the third has it at hand."""
    for _ in range(3):
        assert_equal(results(layer, x, layer.bias), results(partial(by_op, layer), x, layer.bias))


@pytest.mark.parametrize("tokens", [FEW, MANY])
@pytest.mark.parametrize("kind", [qt.Nf4Linear, qt.GgufLinear])
def test_a_warm_step_meets_neither_the_dispatcher_nor_the_full_check(device, kind, tokens, monkeypatch):
    layer, x = new_layer(device, kind), torch.randn(2, tokens // 2, 64, device=device, requires_grad=True)
    twin = copy.deepcopy(layer)
    assert_follows_the_op(layer, x)
    expected = results(layer, x)
    monkeypatch.setattr(Binder, "check", None)
    with profile(activities=[ProfilerActivity.CPU]) as seen:
        actual = [results(layer, x), results(twin, x)]
    assert_equal(actual, [expected] * 2)
    assert not [event.name for event in seen.events() if event.name.startswith("quantplan::")]


@pytest.mark.parametrize("bias", [False, True])
def test_each_call_follows_the_modes_and_tensors_that_it_has(device, bias):
    layer, x = new_layer(device, bias=bias), torch.randn(FEW, 64, device=device)
    tracked, narrow = x.clone().requires_grad_(), x.bfloat16().requires_grad_()
    strided = [torch.randn(64, FEW, device=device).T, torch.randn(FEW, 128, device=device)[:, :64]]
    for one in (x, tracked, x[0], x[:0], tracked, *strided, narrow, x):
        assert_follows_the_op(layer, one)
    lower = [partial(torch.autocast, device, dtype) for dtype in (torch.bfloat16, torch.float16)]
    for one in (tracked, narrow):
        for mode in (torch.no_grad, torch.inference_mode, *lower, nullcontext):
            with mode():
                assert_follows_the_op(layer, one)
    for one in (x, tracked):
        assert_follows_the_op(layer.requires_grad_(False), one)


def test_each_call_reads_the_tensors_that_the_layer_has_now(device):
    layer, x = new_layer(device), torch.randn(FEW, 64, device=device)
    for change in (
        lambda other: None,
        lambda other: layer.load_state_dict(other.state_dict()),
        lambda other: layer.load_state_dict(other.state_dict(), assign=True),
        lambda other: setattr(layer, "weight", other.weight),
        lambda other: setattr(layer.absmax, "data", other.absmax),
        lambda other: setattr(layer, "bias", None),
        lambda other: setattr(layer, "bias", other.bias),
        lambda other: layer.to("cpu").to(device),
        lambda other: layer.bfloat16(),
    ):
        change(new_layer(device))
        assert_follows_the_op(layer, x)
    codes(layer).untyped_storage().resize_(0)
    with pytest.raises(qp.InvalidProblemError, match=r"weight: .* freed"):
        layer(x)


@pytest.mark.parametrize(
    "compute",
    [
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
        lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh()),
    ],
)
@torch.no_grad()
def test_a_bias_that_is_computed_is_not_missed(compute):
    layer, x = new_layer("cpu"), torch.randn(FEW, 64)
    assert_follows_the_op(new_layer("cpu", bias=False), x)
    compute(layer)
    assert_follows_the_op(layer, x)


def test_copies_are_their_own_and_nothing_outlives_its_use(device):
    layer, x = new_layer(device), torch.randn(FEW, 64, device=device, requires_grad=True)
    assert_follows_the_op(layer, x)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        other.absmax.mul_(2)
        assert_follows_the_op(other, x)
    gc.disable()
    try:
        used = [weakref.ref(one) for one in (layer, codes(layer), layer(x))]
        del layer
        assert [one() for one in used] == [None] * 3
    finally:
        gc.enable()


def test_weights_that_change_before_the_backward_pass_are_noticed():
    layer, x = new_layer("cpu"), torch.randn(FEW, 64, requires_grad=True)
    y = layer(x)
    layer.load_state_dict(new_layer("cpu").state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_gradients_of_gradients_and_batches_of_them():
    layer, x = new_layer("cpu"), torch.randn(FEW, 64, requires_grad=True)

    def second(function):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        batch = torch.ones(2, FEW, 32)
        return torch.autograd.grad(slope.sum(), x), torch.autograd.grad(function(x), x, batch, is_grads_batched=True)

    torch.testing.assert_close(second(layer), second(layer.to_linear()))


@torch.no_grad()
def test_whatever_watches_a_warm_layer_sees_its_op():
    layer, x, seen = new_layer("cpu"), torch.randn(FEW, 64), []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    def warm():
        assert_follows_the_op(layer, x)
        return layer

    expected = by_op(layer, -x)
    assert_equal(make_fx(warm())(x)(-x), expected)
    assert_equal(torch.jit.trace(warm(), x)(-x), expected)
    assert_equal(torch.fx.symbolic_trace(nn.Sequential(warm()))(-x), expected)
    assert_equal(warm()(TwoTensor(x, -x)).b, expected)
    assert_equal(torch.func.jvp(warm(), (-x,), (x,))[0], expected)
    for mode in (Watcher(), counter := FlopCounterMode(display=False)):
        warm()
        with mode:
            layer(x)
    assert torch.ops.quantplan.nf4_gemm.default in seen
    assert counter.get_total_flops() == 2 * FEW * 32 * 64
    assert warm().to("meta")(x.to("meta")).shape == expected.shape


def test_a_torch_without_the_private_helpers_is_only_slower(monkeypatch):
    monkeypatch.setattr(torch_private, "_helper", lambda path: None)
    monkeypatch.setattr(torch_private, "_known_helper", lambda path: None)
    for module in (linear, torch_calls):
        monkeypatch.setattr(module, "is_watched", torch_private.watch_test())
    layer, x = new_layer("cpu"), torch.randn(3, 1, 1, 64, requires_grad=True)
    torch.testing.assert_close(results(layer, x, layer.bias), results(dense := layer.to_linear(), x, dense.bias))


def test_threads_share_a_layer(device):
    layer = new_layer(device)
    xs = [torch.randn(tokens, 64, device=device, requires_grad=True) for tokens in (2, 3, FEW, MANY)] * 50
    expected = [results(partial(by_op, layer), x) for x in xs[:4]] * 50
    with ThreadPoolExecutor(4) as pool:
        assert_equal([*pool.map(partial(results, layer), xs)], expected)


@torch.no_grad()
def test_new_token_counts_take_only_so_much_memory():
    """Rows of 48 go to the BLAS, whose plans are all of one size."""
    layer, x = qt.Nf4Linear(48, 4), torch.zeros(calls.MOST_PLANS + 400, 48)

    def objects_after(counts):
        for tokens in counts:
            layer(x[:tokens]), layer(x[:tokens])
        for _ in range(8):  # each collection stops tracking one more level of nested tuples
            gc.collect()
        return len(gc.get_objects())

    full, more = objects_after(range(calls.MOST_PLANS + 100)), range(calls.MOST_PLANS + 100, len(x))
    assert objects_after(more) - full < len(more)


@needs_gpu
@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_a_graph_on_another_stream_replays_a_step(tokens):
    layer = new_layer("cuda").bfloat16().requires_grad_(False)
    x, later = (torch.randn(tokens, 64, device="cuda").bfloat16().requires_grad_() for _ in range(2))
    expected, fresh = results(partial(by_op, layer), later), copy.deepcopy(layer)
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert_follows_the_op(layer, x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        captured = [results(layer, x), results(fresh, x)]
    x.detach().copy_(later.detach())
    graph.replay()
    assert_equal(captured, [expected] * 2)
