"""The torch ops: their registration, their gradients, and life under compile, autocast and graphs."""

import numpy as np
import pytest
import torch
from torch.nn import functional as nn_functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import quantplan as qp
import quantplan.torch as qt
from quantplan.reference.gguf import plausible_blocks
from tests.support.frameworks import to_numpy, to_torch
from tests.support.harness import assert_same_bits, needs_gpu


def draw(device, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def calls(device, rows):
    """For each function, its operands and its fields."""
    x, weight = draw(device, rows, 3, 64), qt.nf4_quantize(draw(device, 10, 64))
    scales = torch.full((3,), 0.02, device=device), torch.ones(3, dtype=torch.int64, device=device)
    blocks = to_torch(plausible_blocks(np.random.default_rng(0), qp.GgufBlockFormat.Q8_0, 20).reshape(10, -1), device)
    tokens, rows_of_s8 = (qt.dynamic_quantize(one, kind="per_token") for one in (x, draw(device, 10, 64)))
    u4 = {"quantized": "u4", "group_size": 32}
    return {
        "quantize": ((x, *scales), {"axis": 1, "quantized": "u4"}),
        "dequantize": ((qt.quantize(x, 0.5, quantized="u4"), 0.5, 3), {"quantized": "u4", "element": torch.float16}),
        "fake_quantize": ((x.transpose(0, 1), *scales), {"kind": qp.QuantizeKind.PER_CHANNEL, "axis": 0}),
        "compute_scale": ((x, 1.5, 2), {}),
        "dynamic_quantize": ((x,), {"block_shape": (2, 48), "mode": "asymmetric", "quantized": torch.uint8}),
        "gated_quantize": (x.chunk(2, -1), {"kind": "per_token"}),
        "mx_quantize": ((x,), {"format": "mxfp4"}),
        "mx_fake_quantize": ((x,), {"format": "mxfp4"}),
        "mx_dequantize": ((*qt.mx_quantize(x, format="mxfp4"),), {"format": "mxfp4"}),
        "unary": ((x,), {"kind": "leaky_relu", "params": (0.25,)}),
        "gated_activation": ((x,), {"kind": "swiglu"}),
        "nf4_quantize": ((x,), {}),
        "nf4_dequantize": (weight, {"shape": (10, 64)}),
        "nf4_gemm": ((x, *weight, draw(device, 10)), {}),
        "gguf_quantize": ((x, draw(device, 64).abs()), {"format": "Q4_0"}),
        "gguf_dequantize": ((blocks,), {"format": "Q8_0"}),
        "gguf_gemm": ((x, blocks), {"format": qp.GgufBlockFormat.Q8_0}),
        "affine_gemm": ((x, *qt.dynamic_quantize(draw(device, 10, 64), **u4, mode="asymmetric"), draw(device, 10)), u4),
        "mx_gemm": ((x, *qt.mx_quantize(draw(device, 10, 64), format="mxfp4")), {"format": "mxfp4"}),
        "scaled_gemm": ((tokens.codes, rows_of_s8.codes, tokens.scale, rows_of_s8.scale, draw(device, 10)), {}),
        "rms_norm_quantize": ((x, draw(device, 64), x.flip(0)), {"kind": "per_token"}),
    }


NAMES = [name for name in qp.functional.__all__ if name.islower()]
DIFFERENTIABLE = (
    "fake_quantize",
    "mx_fake_quantize",
    "unary",
    "gated_activation",
    *(name for name in NAMES if name.endswith("gemm")),
)


def assert_same(actual, expected):
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(b, torch.Tensor):
            assert_same_bits(to_numpy(a), to_numpy(b))
        else:
            assert a == b


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.last = op, kwargs
        return op(*args, **kwargs)


@pytest.mark.parametrize("name", NAMES)
def test_each_op_is_the_function_and_passes_opcheck(device, name):
    operands, fields = calls(device, 5)[name]
    with Recorder() as recorder:
        result = getattr(qt, name)(*operands, **fields)
    expected = getattr(qp.functional, name)(*operands, **fields)
    assert type(result) is type(expected)
    assert_same(result, expected)
    assert_same(getattr(qt, name)(*operands, **fields), expected)  # which, unwatched, may skip the dispatcher

    op, keywords = recorder.last
    tensors = [
        one.detach().requires_grad_(one.is_floating_point()) if torch.is_tensor(one) else None for one in operands
    ]
    tensors += [None] * (sum(not one.kwarg_only for one in op._schema.arguments) - len(tensors))
    if name not in (*DIFFERENTIABLE, "rms_norm_quantize"):
        assert not any(one.requires_grad for one in tree_leaves(op(*tensors, **keywords)))
    for tensor in filter(torch.is_tensor, tensors[name in DIFFERENTIABLE : 3]):
        tensor.requires_grad_(False)
    torch.library.opcheck(op, tuple(tensors), keywords)


@pytest.mark.parametrize("name", NAMES)
def test_one_graph_serves_every_batch(device, name):
    fields, graphs = calls(device, 5)[name][1], []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    def function(*operands):
        return getattr(qt, name)(*operands, **fields)

    torch.compiler.reset()
    compiled, counts = torch.compile(function, backend=backend, fullgraph=True, dynamic=True), []
    for rows in (5, 7, 40):
        operands = calls(device, rows)[name][0]
        assert_same(compiled(*operands), function(*operands))
        counts.append(len(graphs))
    assert counts[0] == counts[-1]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: qt.unary(x, kind="gelu"), nn_functional.gelu),
        (lambda x: qt.unary(x, kind="tanh"), torch.tanh),
        (lambda x: qt.unary(x, kind="neg"), torch.neg),
        (lambda x: qt.unary(x, kind="elu", params=[0.5]), lambda x: nn_functional.elu(x, 0.5)),
        (lambda x: qt.unary(x, kind="floor"), torch.floor),
        (lambda x: qt.unary(x, kind="frac"), torch.frac),
        (lambda x: qt.gated_activation(x, kind="glu", axis=0), lambda x: nn_functional.glu(x, 0)),
        (
            lambda x: qt.fake_quantize(x, 0.125, 2, quantized="s4"),
            lambda x: torch.fake_quantize_per_tensor_affine(x, 0.125, 2, -8, 7),
        ),
    ],
)
def test_gradients_are_autograds(device, ours, theirs):
    x = draw(device, 6, 33).requires_grad_()
    dy = draw(device, 33, theirs(x).shape[0]).T
    torch.testing.assert_close(*((f(x), *torch.autograd.grad(f(x), x, dy)) for f in (ours, theirs)))


def test_gradients_that_do_not_exist_are_refused():
    x = torch.rand(4, requires_grad=True)
    with pytest.raises(qp.UnsupportedError, match="lgamma has no gradient kernel"):
        qt.unary(x, kind="lgamma").sum().backward()
    (slope,) = torch.autograd.grad(qt.unary(x, kind="silu").sum(), x, create_graph=True)
    with pytest.raises(qp.UnsupportedError, match="no gradients of their own"):
        slope.sum().backward()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["nf4", "gguf"])
def test_products_and_their_gradients_are_linears(device, family, autocast):
    every = calls(device, 5)
    (packed, about), ((x, *_), fields) = every[f"{family}_dequantize"], every[f"{family}_gemm"]
    dense, bias = getattr(qt, f"{family}_dequantize")(*packed, **about), draw(device, 10).requires_grad_()
    with torch.autocast(device, torch.bfloat16, autocast):
        ours = getattr(qt, f"{family}_gemm")(x.requires_grad_(), *packed, bias, **fields)
        theirs = nn_functional.linear(x, dense, bias)
    dy = draw(device, *ours.shape, dtype=ours.dtype)
    for a, b in zip(*((y, *torch.autograd.grad(y, (x, bias), dy)) for y in (ours, theirs)), strict=True):
        assert a.dtype == b.dtype
        assert (a - b).norm() < (1e-2 if autocast else 1e-5) * b.norm()


def network(device):
    torch.manual_seed(0)
    first, second = torch.nn.Linear(64, 128, device=device), torch.nn.Linear(64, 32, device=device)
    layers = qt.Nf4Linear.from_linear(first), qt.FakeQuantize(kind="per_token"), qt.GgufLinear.from_linear(second)

    def forward(x):
        with torch.autocast(device, torch.bfloat16):
            return layers[2](layers[1](qt.gated_activation(layers[0](x), kind="swiglu")))

    return forward


def assert_trains_alike(compiled, forward, x):
    results = []
    for function in (compiled, forward):
        y = function(x.requires_grad_())
        results.append((y.detach().clone(), torch.autograd.grad(y, x, torch.ones_like(y))[0].clone()))
    torch.testing.assert_close(*results, rtol=2e-2, atol=2e-3)


def test_a_network_compiles_whole(device):
    torch.compiler.reset()
    forward = network(device)
    backend = "inductor" if device == "cuda" else "aot_eager"  # which needs no C++ compiler
    compiled = torch.compile(forward, backend=backend, fullgraph=True, dynamic=True)
    for rows in (3, 200):
        assert_trains_alike(compiled, forward, draw(device, rows, 64))


@needs_gpu
@pytest.mark.parametrize("rows", [3, 200])
def test_cuda_graphs(rows):
    torch.compiler.reset()
    forward = network("cuda")
    compiled = torch.compile(forward, fullgraph=True, mode="reduce-overhead")
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_trains_alike(compiled, forward, draw("cuda", rows, 64) + step)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
