"""Stochastic rounding: its bits, and what they are like."""

import numpy as np
import pytest
import torch

import quantplan as qp
from quantplan import functional as F
from quantplan.reference.noise import philox, thresholds
from quantplan.verification import samples
from tests.support.harness import HAS_GPU, assert_follows_reference, needs_gpu, run, variants
from tests.support.ptx import checked_ptx

COPIES = 2**20
ROWS = {"kind": "per_token", "shape": (9, 570)}
CASES = [
    qp.QuantizeDescriptor(element="bf16", quantized="u4", rounding="stochastic", **ROWS),
    qp.QuantizeDescriptor(element="f64", quantized="fp8e5m2", rounding="stochastic", **ROWS),
    qp.DynamicQuantizeDescriptor(element="f32", quantized="fp8e4m3", rounding="stochastic", **ROWS),
    qp.DynamicQuantizeDescriptor(element="f16", kind="per_channel", axis=1, shape=(20, 98), rounding="stochastic"),
    qp.MxQuantizeDescriptor(format="nvfp4", element="bf16", shape=(9, 96), rounding="stochastic"),
    qp.MxQuantizeDescriptor(format="mxfp8", element="f32", shape=(9, 93), rounding="stochastic"),
]


def rounded(value, device, seed=0, quantized="s8"):
    desc = qp.QuantizeDescriptor(
        kind="per_tensor", element="f32", shape=(COPIES,), quantized=quantized, rounding="stochastic"
    )
    return run(desc, device, input=np.full(COPIES, value, np.float32), scale=1.0, seed=seed)["output"].astype(float)


def test_the_generator_gives_random123s_answer():
    assert philox(np.zeros(1, np.uint64), 0).tolist() == [[0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]]


@pytest.mark.parametrize("desc", CASES, ids=lambda desc: f"{type(desc).__name__}-{desc.element}")
def test_every_candidate_has_the_references_bits(device, desc):
    inputs = samples.exact_inputs(np.random.default_rng(0), desc)
    for preference in variants(desc, device) if HAS_GPU else [None]:
        assert_follows_reference(desc, device, preference, **inputs)
        assert_follows_reference(desc, device, preference, {"input": 1}, **inputs | {"seed": 2**64 - 5})


@pytest.mark.parametrize(("quantized", "place"), [("fp8e4m3", 2.0**-9), ("fp8e5m2", 2.0**-16)])
def test_a_fraction_at_its_threshold_goes_down_and_the_next_float_up(device, quantized, place):
    """From zero, and from each code up to the smallest normal ones, which are all a `place` apart."""
    shape = 8, 64
    desc = qp.QuantizeDescriptor(
        kind="per_tensor", element="f32", shape=shape, quantized=quantized, rounding="stochastic"
    )
    below, signs = np.arange(8)[:, None], np.resize([1, -1, -1], shape)
    x = ((below + thresholds(shape, 3)) * place * signs).astype(np.float32)
    for input, expected in (x, below), (np.nextafter(x, 2 * x), below + 1):
        codes = run(desc, device, input=input, scale=1.0, seed=3)["output"]
        np.testing.assert_array_equal(codes.astype(float), expected * place * signs)


def test_fp4_at_its_thresholds_past_its_largest_value_and_beside_nan(device):
    desc = qp.MxQuantizeDescriptor(format="mxfp4", element="f32", shape=(9, 32), rounding="stochastic")
    levels, noise = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 8]), thresholds(desc.shape, 3)
    x = (levels[:-1, None] + np.diff(levels)[:, None] * noise[:8]) * np.resize([1, -1, -1], (8, 32))
    x = np.float32([*x, np.resize([np.nan, -1], 32)])
    x[:, 0] = 4  # which makes the scale 1
    for input in x, np.nextafter(x, 2 * x):
        assert_follows_reference(desc, device, input=input, seed=np.array([3]))


def test_the_threshold_of_a_negative_value_is_exact(device):
    desc = qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=(512,), rounding="stochastic")
    x = (thresholds((512,), 3) - 1).astype(np.float32)
    for input, expected in (x, -1), (np.nextafter(x, np.float32(0)), 0):
        assert (run(desc, device, input=input, scale=1.0, seed=3)["output"] == expected).all()


def test_it_is_unbiased_and_leaves_codes_alone(device):
    for code in 3, -128, 0:
        assert (rounded(code, device) == code).all()
    assert (rounded(18, device, quantized="fp8e4m3") == 18).all()
    assert (rounded(2.0**-18, device) == 0).all()  # below the resolution
    for value in 0.25, -100.9, 0.003:
        assert rounded(value, device).mean() == pytest.approx(
            value, abs=4 * (value % 1 * (1 - value % 1) / COPIES) ** 0.5
        )
    values, counts = np.unique(rounded(17, device, quantized="fp8e4m3"), return_counts=True)
    assert values.tolist() == [16, 18]
    assert counts[0] / COPIES == pytest.approx(0.5, abs=0.002)


def test_neighbours_and_seeds_are_uncorrelated(device):
    coins = rounded(0.5, device)
    others = [np.roll(coins, lag) for lag in (*range(1, 10), 16, 32, 1024)]
    others += [rounded(0.5, device, seed) for seed in (1, 2, 2**32, -1)]
    assert max(abs(np.corrcoef(coins, other)[0, 1]) for other in others) < 4 / COPIES**0.5


def test_a_seed_goes_with_stochastic_rounding_alone():
    x = np.ones(8, np.float32)
    for fields, message in [
        ({"rounding": "stochastic"}, "seed: expected a number or a one-element array, got None"),
        ({"rounding": "stochastic", "seed": 0.5}, "seed: expected an integer"),
        ({"seed": 1}, "seed: expected None"),
    ]:
        with pytest.raises(qp.InvalidProblemError, match=message):
            F.quantize(x, 1.0, **fields)


@needs_gpu
def test_a_graph_draws_new_noise_at_each_replay():
    x, seed, graph = torch.full((4096,), 0.5, device="cuda"), torch.tensor(7, device="cuda"), torch.cuda.CUDAGraph()
    F.quantize(x, 1.0, seed=seed, rounding="stochastic")
    with torch.cuda.graph(graph):
        codes = F.quantize(x, 1.0, seed=seed.add_(1), rounding="stochastic")
    for expected in 8, 9:
        graph.replay()
        assert torch.equal(codes.cpu(), F.quantize(x.cpu(), 1.0, seed=expected, rounding="stochastic"))


@pytest.mark.parametrize(("desc", "sm"), [(CASES[0], 80), (CASES[4], 90)], ids=["u4", "nvfp4"])
def test_the_kernels_compile(desc, sm):
    checked_ptx(desc, None, sm)
