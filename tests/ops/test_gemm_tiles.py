"""The GEMMs' schedules where work is cut up and summed again: many tiles, long rows, and the transposed weight."""

import re

import numpy as np
import pytest

import quantplan as qp
from quantplan.reference.gemm import truth
from quantplan.verification.samples import cast
from tests.ops.test_gemm import FORMATS, assert_keeps_guarantee, block_of, describe, one_hot, random_inputs
from tests.support.harness import assert_same_bits, needs_gpu, run, variants
from tests.support.ptx import checked_ptx

PERSISTENT = [qp.PlanPreference(variant="wgmma"), qp.PlanPreference(variant="persistent_mma", allow_sm90a=False)]
persistent = pytest.mark.parametrize("preference", PERSISTENT, ids=lambda one: one.variant)


def serving(desc, preference):
    try:
        return qp.select(desc, preference, device="cuda")
    except qp.UnsupportedError:
        pytest.skip(f"this card has no {preference.variant}")


def whole_numbers(desc):
    """Weights from -8 to 7 in Q4_0, or of -1, 0 and 1 in NF4, and activations of -1, 0 and 1."""
    rng, inputs = np.random.default_rng(4), random_inputs(desc, bias=False)
    inputs["activation"] = cast(rng.integers(-1, 2, inputs["activation"].shape), desc.element)
    if "absmax" in inputs:
        inputs["absmax"][:] = 1
        inputs["weight"] = rng.choice(np.array([0x00, 0x07, 0x7F, 0xF0, 0xFF], np.uint8), inputs["weight"].shape)
    else:
        inputs["weight"] = rng.integers(0, 256, inputs["weight"].shape, np.uint8)
        inputs["weight"][:, :2] = np.array([1], "<f2").view("u1")
    return inputs


def assert_exact(desc, device, preference):
    inputs = whole_numbers(desc)
    expected = cast(truth(desc, **inputs).value, desc.element)
    assert np.array_equal(run(desc, device, preference, **inputs)["output"], expected), (desc, preference)


@pytest.mark.parametrize(("m", "transposed"), [(5, False), (70, False), (70, True)])
def test_long_rows_of_whole_numbers_sum_exactly_in_every_candidate(device, m, transposed):
    desc = describe("Q4_0", "bf16", m, *((14336 + 37, 288) if transposed else (150, 14336 + 32)), transposed=transposed)
    for preference in variants(desc, device):
        assert_exact(desc, device, preference)


@needs_gpu
@persistent
@pytest.mark.parametrize("format", ["NF4", "Q4_0"])
@pytest.mark.parametrize("m", [3, 13, 21, 31, 45, 61, 90, 127, 150, 190, 220, 255, 700])
def test_every_tile_of_the_persistent_kernel(format, m, preference):
    """Tiles that many workers share, that two do, and whole ones in waves."""
    for n, k in [(77, 8192), (4097, 2048), (17408, 1024), (40001, 288)]:
        serving(desc := describe(format, "f16", m, n, k), preference)
        assert_exact(desc, "cuda", preference)


@needs_gpu
@persistent
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("m", "transposed"), [(13, False), (250, False), (250, True)])
def test_every_format_in_the_persistent_kernel(format, m, transposed, preference):
    element = ["bf16", "f16"][(FORMATS.index(format) + transposed) % 2]
    serving(desc := describe(format, element, m, 301, 2048, transposed=transposed), preference)
    inputs = random_inputs(desc)
    assert_keeps_guarantee(desc, "cuda", preference, one_hot(desc, inputs))
    by_tma = assert_keeps_guarantee(desc, "cuda", preference, inputs)
    assert_same_bits(assert_keeps_guarantee(desc, "cuda", preference, inputs, dict.fromkeys(inputs, 1)), by_tma)


@needs_gpu
@persistent
@pytest.mark.parametrize("format", ["NF4", "Q4_0", "Q6_K"])
@pytest.mark.parametrize(("m", "transposed"), [(21, False), (90, False), (250, False), (90, True)])
def test_odd_shapes_and_addresses_in_the_persistent_kernel(format, m, transposed, preference):
    for n, k in [(1, block_of(format)), (131, 9 * block_of(format)), (400, 1280)]:
        serving(desc := describe(format, "bf16", m, n, k, transposed=transposed), preference)
        inputs = random_inputs(desc)
        first = assert_keeps_guarantee(desc, "cuda", preference, inputs)
        for offsets in ({}, {"weight": 4, "output": 1}, {"activation": 1, "absmax": 1, "workspace": 3}):
            assert_same_bits(run(desc, "cuda", preference, offsets, **inputs)["output"], first, str(offsets))


@pytest.mark.parametrize("element", ["bf16", "f32"])
@pytest.mark.parametrize(("format", "k"), [("NF4", 1001), ("Q4_K", 2048)])
def test_the_transposed_weight_whole_and_in_panels(device, format, k, element):
    desc = describe(format, element, 21, 1700, k, transposed=True)
    for limit in (None, 2_500_000, 700_000):
        preference = qp.PlanPreference(variant="cublas" if device == "cuda" else "blas", max_workspace_bytes=limit)
        assert_keeps_guarantee(desc, device, preference, random_inputs(desc, bias=not limit))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 32), (5, 0, 32), (5, 7, 0)])
def test_empty_transposed_problems(device, m, n, k):
    desc = describe("Q4_0", "bf16", m, n, k, transposed=True)
    assert_keeps_guarantee(desc, device, None, random_inputs(desc))


def test_a_stage_of_weights_is_released_only_after_its_last_use():
    """Earlier, TMA could refill it under a load that was still queued."""
    text = checked_ptx(describe("Q4_0", "bf16", 16, 14336, 4096), PERSISTENT[0], 90)[-1]
    order = re.findall(r"wgmma\.mma_async|mbarrier\.arrive\.shared|wait_group\.sync\.aligned 0", text)
    last = len(order) - 1 - order[::-1].index("wgmma.mma_async")
    assert order[last + 1] == "mbarrier.arrive.shared"


@pytest.mark.parametrize(
    ("format", "m", "transposed", "sm"),
    [("NF4", 16, False, 90), ("Q4_K", 200, False, 90), ("Q4_0", 64, True, 90), ("NF4", 100, False, 86)],
)
def test_the_persistent_kernel_compiles(format, m, transposed, sm):
    desc = describe(format, "bf16", m, 14336, 4096, transposed=transposed)
    text = checked_ptx(desc, PERSISTENT[sm != 90], sm)[-1]
    assert (
        ("wgmma.mma_async" in text)
        == ("cp.async.bulk.tensor" in text)
        == (sm == 90)
        != ("mma.sync.aligned.m16" in text)
    )
