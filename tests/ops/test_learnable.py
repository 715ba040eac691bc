"""The gradients of learnt scales, against sums in f64."""

import numpy as np
import pytest

import quantplan as qp
from quantplan.verification.findings import trial
from quantplan.verification.running import outputs_of
from tests.support.harness import HAS_GPU, assert_follows_reference, assert_same_bits, run, variants
from tests.support.ptx import checked_ptx

describe = qp.LearnableFakeQuantizeBackwardDescriptor
GRANULARITIES = [
    {"kind": "per_tensor", "shape": (301, 1001)},
    {"kind": "per_token", "shape": (37, 575)},
    {"kind": "per_channel", "shape": (1500, 98), "axis": 1},
    {"kind": "per_channel", "shape": (300, 6), "axis": 1},
    {"kind": "per_channel", "shape": (40, 6, 9), "axis": 1},
    {"kind": "per_group", "shape": (19, 66), "group_size": 5},
    {"kind": "per_group", "shape": (70, 66), "group_size": 16, "axis": 0},
    {"kind": "per_block", "shape": (2, 70, 600), "block_shape": (32, 300)},
    {"kind": "per_token", "shape": (3, 0)},
]
TYPES = [{"element": "f32", "quantized": "s4"}, {"element": "bf16", "quantized": "fp8e4m3", "division": "reciprocal"}]


@pytest.mark.parametrize("types", TYPES if HAS_GPU else TYPES[:1], ids=lambda one: one["element"])
def test_every_candidate_at_every_granularity(device, types):
    for desc in (describe(**one, **types) for one in GRANULARITIES):
        for plan in (qp.select(desc, one, device=device) for one in variants(desc, device)):

            def twice(inputs, plan=plan):
                first, second = (outputs_of(plan, inputs, {}) for _ in range(2))
                assert_same_bits(first["d_scale"], second["d_scale"])
                return first

            for way in twice, lambda inputs, plan=plan: outputs_of(plan, inputs, {"input": 1, "d_scale": 1}):
                assert trial(plan, np.random.default_rng(0), way).share <= 1, (plan, desc)


def test_a_worked_example(device):
    desc, x = describe(kind="per_tensor", element="f32", shape=(4,), quantized="s4"), np.float32([0.3, 3.4, 5, -5])
    got = run(desc, device, input=x, scale=0.5, d_output=np.full(4, 2, np.float32))
    assert got["d_input"].tolist() == [2, 2, 0, 0]
    assert (got["d_scale"], got["d_zero_point"]) == (pytest.approx(-0.8, abs=1e-6), -2)
    x[1] = np.nan
    assert np.isnan(run(desc, device, input=x, scale=0.5, d_output=np.ones(4, np.float32))["d_scale"])


def test_a_learnt_zero_point_is_rounded_and_clamped(device):
    desc = qp.FakeQuantizeDescriptor(kind="per_token", element="f32", shape=(4, 32), quantized="u4", learnable=True)
    inputs = {"input": np.full((4, 32), -99, np.float32), "scale": np.ones(4, np.float32)}
    inputs["zero_point"] = np.float32([2.5, 3.5, -7, 40])
    assert run(desc, device, **inputs)["output"][:, 0].tolist() == [-2, -4, 0, -15]
    assert_follows_reference(desc, device, **inputs)


def test_the_kernels_compile():
    checked_ptx(describe(element="bf16", kind="per_channel", axis=1, shape=(8192, 4096)), None, 80)
