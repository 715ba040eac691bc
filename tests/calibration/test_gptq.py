"""Codebooks, Hessians, GPTQ and stochastic rounding, on single matrices."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import quantplan as qp
import quantplan.torch as qt
from quantplan.calibration.codebooks import codebook_of
from quantplan.calibration.gptq import gptq
from quantplan.calibration.hessian import Hessian
from quantplan.calibration.scales import searched
from quantplan.calibration.stochastic import rounded_stochastically
from quantplan.reference import gguf
from quantplan.torch.formats import encoder
from quantplan.torch.formats.gguf import GgufFormat
from quantplan.torch.nn.linear import linear_with

FORMATS = {
    "u4": ("w4a16", {}),
    "s4 in short groups": ("w4a16", {"mode": "symmetric", "group_size": 96}),
    "s8 by row": ("w8a8", {}),
    "fp8 in blocks": ("fp8", {"weight_kind": "per_block"}),
    **{name: (name, {}) for name in ("nf4", "mxfp4", "mxfp8", "nvfp4", "Q4_0", "Q4_K", "IQ4_XS")},
}


def encoding(name, fields):
    pack = encoder(name, **fields)
    return lambda weight: pack(linear_with(weight)).packed


def normal(*shape, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def inputs(tokens, k, device="cpu"):
    """Features that are correlated, and of very different sizes."""
    return (
        normal(tokens, 32, device=device) @ normal(32, k, device=device) / 4 + normal(tokens, k, device=device) / 3
    ) * normal(k, device=device).mul(0.5).exp()


def hessian_of(x):
    hessian = Hessian(x.shape[1], x.device)
    for part in x.split(1000):
        hessian.add(part)
    return hessian


def loss(packed, weight, x):
    return float((x @ (packed.dequantize(torch.float32) - weight).T).square().mean())


@pytest.mark.parametrize("format", FORMATS)
def test_gptq_beats_its_own_scales_on_inputs_that_it_has_not_seen(format, device):
    encode, weight = encoding(*FORMATS[format]), normal(40, 512, device=device)
    seen, unseen = inputs(5000, 512, device).split(4000)
    ours, nearest = gptq(weight, hessian_of(seen), encode), encode(weight)
    weighted = searched(weight, seen.square().mean(0), encode)
    assert (ours.format, ours.shape, ours.nbytes) == (nearest.format, nearest.shape, nearest.nbytes)
    assert loss(ours, weight, unseen) < 0.4 * min(loss(one, weight, unseen) for one in (nearest, weighted))


@pytest.mark.parametrize("format", ["u4", "nf4", "nvfp4"])
def test_the_search_for_scales_beats_the_range(format, device):
    encode, weight, importance = (
        encoding(*FORMATS[format]),
        normal(40, 256, device=device),
        normal(256, device=device).exp(),
    )
    ours, plain = (
        loss(one, weight, importance.sqrt().diag()) for one in (searched(weight, importance, encode), encode(weight))
    )
    assert ours < 0.92 * plain


def test_small_gguf_blocks_keep_the_gain_of_their_search(device, monkeypatch):
    """Weak correlations give feedback little to gain, though it still moves weights off the scales that suited them."""
    encode, weight = encoding("IQ4_NL", {}), normal(64, 512, device=device)
    x = normal(4000, 512, device=device) + normal(4000, 128, device=device) @ normal(128, 512, device=device) / 11
    ours = loss(gptq(weight, hessian_of(x), encode), weight, x)
    monkeypatch.setattr("quantplan.calibration.gptq._SMALL_BLOCK", 0)
    assert ours < 0.97 * loss(gptq(weight, hessian_of(x), encode), weight, x)


def test_a_format_of_grid_points_feeds_errors_from_block_to_block(device):
    encode, weight = encoding("IQ3_S", {}), normal(8, 1024, device=device)
    seen, unseen = inputs(5000, 1024, device).split(4000)
    ours, weighted = gptq(weight, hessian_of(seen), encode), searched(weight, seen.square().mean(0), encode)
    assert loss(ours, weight, unseen) < 0.5 * loss(weighted, weight, unseen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_factor_is_that_of_the_damped_hessian(dtype, device):
    x = inputs(1500, 1100, device).to(dtype)
    order, feedback, importance = hessian_of(x).factor()
    true = x[:, order].double().T @ x[:, order].double()
    assert (true.diagonal().diff() <= 1e-5 * true.diagonal()[1:]).all()
    damping = (feedback.T * importance).double() @ feedback.double() - true / true.max()
    assert damping.diagonal().min() > 0
    assert damping.fill_diagonal_(0).abs().max() < 1e-5
    assert_close(feedback.triu(), torch.eye(1100, device=device))


@pytest.mark.parametrize("case", ["one token", "one token again and again", "dead features", "huge", "tiny"])
def test_a_poor_hessian_gives_a_sound_matrix(case, device):
    encode, weight, x = encoding("w4a16", {}), normal(40, 256, device=device), inputs(600, 256, device)
    x = {
        "one token": x[:1],
        "one token again and again": x[:1].expand(20000, -1),
        "dead features": x * (torch.arange(256, device=device) % 8 == 0),
        "huge": x * 1e15,
        "tiny": x * 1e-18,
    }[case]
    plain = torch.eye(256, device=device)
    assert loss(gptq(weight, hessian_of(x), encode), weight, plain) < 3 * loss(encode(weight), weight, plain)


@pytest.mark.parametrize(
    ("name", "count"), [("Q8_0", 255), ("Q5_1", 32), ("Q3_K", 8), ("Q6_K", 64), ("TQ2_0", 3), ("MXFP4", 15)]
)
def test_new_codes_in_gguf_blocks_are_what_gguf_decodes(name, count, device):
    packed = qt.GgufLinear.from_linear(linear_with(normal(3, 512, device=device)), format=name).packed
    codebook = codebook_of(packed.format)
    assert len(codebook.levels) == count
    ranks = torch.randint(count, (3, 512), generator=torch.Generator().manual_seed(0))
    scale, offset = (one.cpu() for one in codebook.scales_and_offsets(packed))
    blocks = codebook.recoded(packed, ranks.to(device)).planes["weight"].cpu().numpy()
    np.testing.assert_allclose(
        gguf.decode(name, blocks), (codebook.levels[ranks] * scale + offset).flatten(), atol=1e-5
    )


@pytest.mark.parametrize("name", ["IQ3_S", "TQ1_0", "Q8_1"])
def test_where_codes_are_shared_or_summed_there_is_no_codebook(name):
    assert codebook_of(GgufFormat(qp.GgufBlockFormat(name))) is None


def act_order(weight):
    order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)).int().to(weight.device)
    planes = encoding("w4a16", {})(weight[:, order]).planes
    return qt.AffineLinear.from_codes(**planes, column_order=order, quantized="u4", group_size=128).packed


@pytest.mark.parametrize("format", [*FORMATS, "act-order", "nf4 with rows that run on"])
def test_stochastic_rounding_keeps_a_small_change_and_makes_none_of_its_own(format, device):
    encode = act_order if format == "act-order" else encoding(*FORMATS.get(format, ("nf4", {})))
    weight = normal(*(255, 257) if "run on" in format else (256, 256), device=device)
    values = (packed := encode(weight)).dequantize()
    assert torch.equal(rounded_stochastically(values, packed, 0).dequantize(), values)
    change = normal(2, *weight.shape, device=device)[0] * (values - weight).std() * 0.2
    kept = rounded_stochastically(values + change, packed, 0).dequantize() - values
    assert float((kept * change).sum() / change.square().sum()) == pytest.approx(0.97, abs=0.12)
