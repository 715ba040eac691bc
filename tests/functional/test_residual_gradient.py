"""The residual that `rms_norm_quantize` returns is a sum, and carries a model's gradient past the layer."""

import pytest
import torch

import quantplan as qp
import quantplan.torch as qt


def draw(device):
    x, residual, dy = torch.randn(3, 5, 64, generator=torch.Generator().manual_seed(0)).to(device)
    return x, torch.ones(64, device=device), residual, dy


@pytest.mark.parametrize("scale", [None, 0.5, torch.tensor(0.5)], ids=["computed", "number", "tensor"])
@pytest.mark.parametrize("route", ["eager", "compiled", "func"])
def test_both_terms_get_its_gradient(device, route, scale):
    x, weight, residual, dy = draw(device)
    scale = scale.to(device) if torch.is_tensor(scale) else scale

    def loss(x, weight, residual):
        done = qt.rms_norm_quantize(x, weight, residual, scale, kind="per_tensor")
        return (done.residual * dy).sum() + done.scale

    if route == "func":
        found = torch.func.grad(loss, (0, 1, 2))(x, weight, residual)
    else:
        leaves = [one.requires_grad_() for one in (x, weight, residual)]
        run = torch.compile(loss, backend="aot_eager", fullgraph=True) if route == "compiled" else loss
        found = torch.autograd.grad(run(*leaves), leaves, materialize_grads=True)
    assert [*map(torch.equal, found, (dy, 0 * weight, dy))] == [True] * 3


def test_the_codes_and_the_scale_are_constants(device):
    x, weight, residual, dy = draw(device)
    done = qt.rms_norm_quantize(x, weight, residual.requires_grad_(), kind="per_token", quantized="fp8e4m3")
    assert [one.requires_grad for one in done] == [False, False, True]
    assert not qt.rms_norm_quantize(residual, weight, kind="per_token").scale.requires_grad
    assert not torch.func.jvp(lambda x: qt.rms_norm_quantize(x, weight, kind="per_token").scale, (x,), (dy,))[1].any()
    with pytest.raises(qp.UnsupportedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: qt.rms_norm_quantize(x, weight, x, kind="per_token").residual, (x,), (dy,))
