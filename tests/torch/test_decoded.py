"""`layer.weight` has the decoded values, takes no write, and leaves loaders their codes."""

import copy
import pickle
from contextlib import nullcontext

import pytest
import torch
from accelerate import cpu_offload, init_empty_weights, load_checkpoint_in_model
from safetensors.torch import save_file
from torch import nn

import quantplan as qp
import quantplan.torch as qt
from tests.torch.test_packed_weight import assert_equal, layer_of

each_format = pytest.mark.parametrize("name", ["nf4", "act-order", "nvfp4", "w8a8", "fp8 blocks", "Q4_0"])
READS = [
    lambda w: nn.functional.linear(w.new_ones(2, w.shape[1]), w),
    lambda w: w @ torch.ones(w.size(1), 2).to(w.device, w.dtype),
    lambda w: w.float().T[3:9].sum(0),
    lambda w: w.data.to(torch.float64).add_(1),
    lambda w: w.T.contiguous().mul_(2),
    lambda w: w.chunk(2)[1] * 2,
    lambda w: torch.cat([w, w]).norm(dim=1),
    lambda w: w.reshape(-1)[torch.tensor([5, 0])],
    lambda w: w.clone().zero_(),
    lambda w: w.tolist(),
    lambda w: w.cpu().float().numpy(),
    lambda w: w[1, 2].item(),
    lambda w: pickle.loads(pickle.dumps(w)),
    copy.deepcopy,
    lambda w: qt.dynamic_quantize(w).codes,
]
WRITES = [
    lambda w: w.mul_(2),
    lambda w: w.data.add_(1),
    lambda w: w.T[0].zero_(),
    lambda w: w.unbind()[0].zero_(),
    lambda w: w.__setitem__((0, 0), 1.0),
    lambda w: w.copy_(torch.ones(w.shape)),
    lambda w: setattr(w, "data", torch.ones(w.shape)),
    lambda w: torch.add(w, 1, out=w),
    lambda w: torch._foreach_zero_([w]),
    lambda w: w.requires_grad_(),
    nn.init.normal_,
]


@each_format
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_computing_with_it_gives_the_results_of_the_values(name, mode, device):
    layer = layer_of(name, 16, device=device).bfloat16()
    with mode():
        for read in READS:
            assert_equal(read(layer.weight), read(layer.dequantize()))


def test_gradients_pass_through_it_and_it_compiles():
    layer, x = layer_of("nf4", 8), torch.randn(3, 256, requires_grad=True)
    compiled = torch.compile(lambda x: x @ layer.weight.T, fullgraph=True, backend="aot_eager")
    for y in x @ layer.weight.T, compiled(x):
        assert_equal(torch.autograd.grad(y.sum(), x)[0], torch.ones(3, 8) @ layer.dequantize())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_an_error_that_names_the_layer(write, mode):
    model = qt.swap_linears(nn.ModuleDict({"up": nn.Linear(64, 8)}))
    before = model.up.dequantize()
    with mode(), pytest.raises(qp.UnsupportedError, match="up: its weight is packed"):
        write(model.up.weight)
    assert_equal(model.up.dequantize(), before)


@each_format
@pytest.mark.parametrize("empty", [nullcontext, init_empty_weights, lambda: torch.device("meta")])
@torch.no_grad()
def test_accelerate_loads_and_offloads_the_codes(name, empty, tmp_path):
    source = nn.Sequential(layer := layer_of(name, 16))
    x = torch.randn(2, layer.in_features)
    save_file(source.state_dict(), tmp_path / "m.safetensors", {"format": "pt"})
    with empty():
        model = nn.Sequential(type(layer)(**layer.settings()))
    load_checkpoint_in_model(model, str(tmp_path / "m.safetensors"), device_map={"": "cpu"})
    assert_equal(model.state_dict(), source.state_dict())
    cpu_offload(qt.shardable(model), "cpu")
    assert_equal([model(x), model(x)], [source(x)] * 2)
    assert model[0].weight.is_meta
