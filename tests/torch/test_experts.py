"""Stacks of packed layers and `PackedExperts`, against a loop over dense experts."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import quantplan as qp
import quantplan.torch as qt

MAKERS = {
    "NF4": qt.Nf4Linear.from_linear,
    "nvfp4": partial(qt.MxLinear.from_linear, format="nvfp4"),
    "w8a8": qt.ScaledLinear.from_linear,
    "static": lambda linear: qt.ScaledLinear.from_linear(linear, activation_scale=0.03 + 0.01 * torch.rand(())),
}
IDS = torch.tensor([[0, 2], [1, 1], [-1, 2], [3, 0]])


def three_experts(make, device="cpu", hidden=64, inner=32):
    torch.manual_seed(0)
    sizes = (hidden, inner), (hidden, inner), (inner, hidden)
    return [[make(nn.Linear(*size, device=device)) for _ in range(3)] for size in sizes]


def looped(gate, up, down, x, ids, weights):
    def row(x, ids, weights):
        present = [(e, w) for e, w in zip(ids.tolist(), weights, strict=True) if 0 <= e < 3]
        return sum(w * down[e](nn.functional.silu(gate[e](x)) * up[e](x)) for e, w in present)

    return torch.stack([row(*each) for each in zip(x, ids, weights, strict=True)])


@pytest.mark.parametrize("format", MAKERS)
def test_results_and_gradients(device, format):
    layers = three_experts(MAKERS[format], device)
    mixture = qt.PackedExperts.from_layers(*layers)
    assert (mixture.gate_up is None) == (format in ("nvfp4", "static"))
    x, weights = (torch.randn(4, size, device=device, requires_grad=True) for size in (64, 2))
    ours, theirs = mixture(x, IDS.to(device), weights), looped(*layers, x, IDS, weights)
    close = partial(assert_close, rtol=1e-3, atol=1e-4)
    close(ours, theirs)
    dy, biases = torch.randn_like(ours), [one.bias for one in layers[2]]
    *expected, first, second, third = torch.autograd.grad(theirs, [x, weights, *biases], dy)
    close(
        torch.autograd.grad(ours, [x, weights, mixture.down.bias], dy), [*expected, torch.stack([first, second, third])]
    )


def test_it_saves_loads_and_compiles():
    mixture = qt.PackedExperts.from_layers(*three_experts(MAKERS["NF4"]))
    inputs = torch.randn(2, 2, 64), IDS.view(2, 2, 2), torch.rand(2, 2, 2)
    empty = [qt.Nf4Linear(**one.settings(), device="meta") for one in mixture.children()]
    loaded = qt.PackedExperts(*empty, **mixture.settings())
    loaded.load_state_dict(mixture.state_dict(), assign=True)
    compiled = torch.compile(mixture, backend="aot_eager", fullgraph=True)
    for other in loaded, copy.deepcopy(mixture), pickle.loads(pickle.dumps(mixture)), compiled:
        assert torch.equal(other(*inputs), mixture(*inputs))


def test_a_stack_gives_its_experts_back():
    layers = three_experts(MAKERS["nvfp4"])[0]
    stack = qt.MxLinear.stack(layers)
    assert torch.equal(stack.dequantize(), torch.stack([one.dequantize() for one in layers]))
    assert_close(stack.expert(2).state_dict(), layers[2].state_dict(), rtol=0, atol=0)


def test_blocks_that_run_on_keep_gate_and_up_apart():
    assert qt.PackedExperts.from_layers(*three_experts(MAKERS["NF4"], hidden=8, inner=6)).gate_up is None


def test_what_does_not_fit_is_named():
    gate, up, down = three_experts(MAKERS["NF4"])
    mixture, x = qt.PackedExperts.from_layers(gate, up, down), torch.ones(4, 64)
    for wrong, message in [
        (lambda: qt.Nf4Linear.stack([gate[0], down[0]]), "layers: expected each to be like"),
        (lambda: qt.PackedExperts.from_layers(gate, up, down[:2]), r"gate_up: expected weights of shape \(2, 64, 64\)"),
        (lambda: qt.PackedExperts(mixture.gate_up, down[0]), "down: expected a stack"),
        (lambda: mixture(x, IDS, torch.ones(4, 3)), "routing_weights: expected the leading axes"),
        (lambda: mixture.gate_up(x), "expert_ids: expected some"),
        (lambda: gate[0](x, IDS), "expert_ids: expected None"),
        (lambda: qt.warm(mixture, 4), "top_k: expected one"),
    ]:
        with pytest.raises(qp.InvalidProblemError, match=message):
            wrong()
