"""The GEMM of codes, on every candidate of every back end."""

import numpy as np
import pytest
from pydantic import ValidationError

import quantplan as qp
from quantplan.functional.scaled import scaled_gemm
from quantplan.ops.scaled_gemm import ScaledGemmArgs, ScaledGemmDescriptor
from quantplan.reference import evaluate
from quantplan.reference.scaled_gemm import plausible_inputs, truth, with_single_terms
from quantplan.verification.samples import cast, dtype_of, every_value
from tests.support.harness import assert_follows_reference, assert_same_bits, needs_gpu, pairwise, run, variants

KINDS = {
    "rows": {"activation_kind": "per_token", "weight_kind": "per_channel"},
    "tensors": {"activation_kind": "per_tensor", "weight_kind": "per_tensor"},
    "tokens": {"activation_kind": "per_token", "weight_kind": "per_tensor"},
    "channels": {"activation_kind": "per_tensor", "weight_kind": "per_channel"},
    "groups": {"activation_kind": "per_group", "weight_kind": "per_block"},
}
SHAPES = [(1, 37, 1040), (3, 5, 7), (13, 130, 333), (30, 264, 512), (70, 300, 400), (261, 136, 144)]


def describe(m, n, k, quantized="s8", kinds="rows", element="f32", **more):
    return ScaledGemmDescriptor(element=element, m=m, n=n, k=k, quantized=quantized, **KINDS[kinds], **more)


def inputs_for(desc):
    return plausible_inputs(desc, np.random.default_rng(desc.m + desc.n + desc.k))


def assert_keeps_guarantee(desc, device, preference, inputs, offsets=None):
    guarantee = qp.select(desc, preference, device=device).precision_guarantee
    output = run(desc, device, preference, offsets, **inputs)["output"]
    assert truth(desc, **inputs).error(output) <= guarantee.max_relative_error, preference
    if guarantee.max_ulp == 0:
        assert_same_bits(output, evaluate(desc, **inputs)["output"], preference)
    return output


@pytest.mark.parametrize("case", pairwise(shape=SHAPES, quantized=["s8", "fp8e4m3"], kinds=list(KINDS)))
def test_the_guarantee_at_any_address(device, case):
    element = {"rows": "bf16", "tokens": "f16"}.get(case["kinds"], "f32")
    desc = describe(*case["shape"], case["quantized"], case["kinds"], element)
    inputs = inputs_for(desc)
    for preference in variants(desc, device):
        plan = qp.select(desc, preference, device=device)
        aligned = assert_keeps_guarantee(desc, device, preference, inputs)
        moved = assert_keeps_guarantee(desc, device, preference, inputs, dict.fromkeys(plan.operands, 1))
        assert_keeps_guarantee(desc, device, preference, with_single_terms(inputs, np.random.default_rng(0)))
        if plan.precision_guarantee.bit_stable_at_any_address:
            assert_same_bits(moved, aligned, preference)


WIDE_TILES = {
    "256x128.paired": (250, 16801),
    "224x128.paired": (250, 14337),
    "192x128.paired": (250, 12001),
    "128x128.paired": (250, 8001),
    "256x128": (100, 28001),
    "128x128": (100, 14337),
    "128x64": (50, 14337),
}


@pytest.mark.parametrize("tile", WIDE_TILES)
def test_a_tile_is_chosen_to_fill_one_wave(tile):
    assert qp.select(describe(*WIDE_TILES[tile], 1040), device="sm_90").sku.id.endswith(f".{tile}.wgmma.sm_90a")


def test_a_few_fp8_tokens_are_summed_in_f32_unless_tiles_fill_the_card():
    texts = [qp.select(describe(8, n, 14336, "fp8e4m3"), device="sm_90").explain() for n in (2048, 14336)]
    assert ["promised sums in full f32" in text for text in texts] == [True, False]


@needs_gpu
@pytest.mark.parametrize(("quantized", "kinds"), [("s8", "rows"), ("fp8e4m3", "rows"), ("fp8e4m3", "groups")])
@pytest.mark.parametrize("tile", WIDE_TILES)
def test_wide_tiles_with_ragged_edges(tile, quantized, kinds):
    desc = describe(*WIDE_TILES[tile], 1040, quantized, kinds, "bf16")
    for offsets in ({}, {"weight": 1}):
        assert_keeps_guarantee(desc, "cuda", None, inputs_for(desc), offsets)


def test_s8_is_exact_everywhere_unless_it_is_grouped_or_gated():
    for target in ("cpu", "sm_80", "sm_90"):
        for sku in qp.list_skus(target, op="scaled_gemm", element="bf16"):
            exact = sku.aux_element == "s8" and "grouped" not in sku.id and "swiglu" not in sku.id
            assert (sku.precision_guarantee.max_ulp == 0) is sku.precision_guarantee.bit_exact_across_backends is exact


@pytest.mark.parametrize("k", [14336, 2**16, 2**17 + 16])
def test_the_largest_s8_sums_are_exact(device, k):
    """Past 2^17 terms they overflow i32, and with a zero point past 2^16."""
    desc = describe(2, 2, k)
    inputs = {
        "activation": np.full((2, k), -128, np.int8),
        "activation_scale": np.ones(2, np.float32),
        "activation_zero_point": np.array([0, 127], np.int32),
        "weight": np.array([[-128], [1]], np.int8).repeat(k, 1),
        "weight_scale": np.ones(2, np.float32),
    }
    for preference in variants(desc, device):
        output = run(desc, device, preference, **inputs)["output"]
        assert output.tolist() == [[128 * 128 * k, -128 * k], [255 * 128 * k, -255 * k]]


def test_a_zero_point_may_be_any_i32(device):
    desc = describe(3, 9, 144)
    inputs = inputs_for(desc) | {"activation_zero_point": np.array([2**31 - 1, -(2**31), 1000], np.int32)}
    for preference in variants(desc, device):
        assert_follows_reference(desc, device, preference, **inputs)


@pytest.mark.parametrize("quantized", ["s8", "fp8e4m3"])
@pytest.mark.parametrize("kinds", ["tensors", "groups"])
def test_long_rows_of_small_whole_numbers_lose_no_column(device, quantized, kinds):
    desc, rng = describe(5, 24, 14336, quantized, kinds), np.random.default_rng(0)
    x, w = rng.integers(0, 4, (5, 14336)), rng.integers(-1, 4, (24, 14336))
    scales = {name: np.ones_like(one) for name, one in inputs_for(desc).items() if name.endswith("scale")}
    for preference in variants(desc, device):
        output = run(desc, device, preference, activation=cast(x, quantized), weight=cast(w, quantized), **scales)
        np.testing.assert_array_equal(output["output"], x @ w.T, str(preference))


@pytest.mark.parametrize("column", [0, 77, 143])
def test_every_pair_of_fp8_codes(device, column):
    desc, codes = describe(256, 256, 144, "fp8e4m3", "tensors"), every_value("fp8e4m3")
    matrix = np.zeros((256, 144), codes.dtype)
    matrix[:, column] = codes
    one = np.ones((), np.float32)
    for preference in variants(desc, device):
        output = run(desc, device, preference, activation=matrix, weight=matrix, activation_scale=one, weight_scale=one)
        np.testing.assert_array_equal(output["output"], np.outer(*[codes.astype(np.float32)] * 2), str(preference))


@pytest.mark.parametrize("small", [2.0**-9, 2.0**-5, 0.029296875, 0.05859375, 0.1171875])
def test_small_fp8_terms_after_a_large_one(device, small):
    """The worst case for a short accumulator, which drops whatever lies far enough below the largest term."""
    desc = describe(64, 64, 8192, "fp8e4m3", "tensors")
    x, w = np.full((64, 8192), small), np.ones((64, 8192))
    x[:, 0] = 256
    inputs = {"activation": cast(x, "fp8e4m3"), "weight": cast(w, "fp8e4m3")}
    inputs |= dict.fromkeys(["activation_scale", "weight_scale"], np.ones((), np.float32))
    for preference in variants(desc, device):
        assert_keeps_guarantee(desc, device, preference, inputs)


@pytest.mark.parametrize("kinds", ["rows", "groups"])
@pytest.mark.parametrize("shape", [(0, 5, 16), (5, 0, 16), (5, 6, 0)])
def test_empty_extents(device, shape, kinds):
    desc = describe(*shape, "s8", kinds)
    assert_follows_reference(desc, device, **inputs_for(desc))


@pytest.mark.parametrize("kinds", ["rows", "groups"])
def test_one_plan_runs_any_rows_at_any_row_stride(kinds):
    plan = qp.select(describe(40, 50, 200, "s8", kinds, variable_m=True), device="cpu")
    assert [sku.id.split(".")[-3] for sku in plan.skus] == ["4x1", "4x4"]
    for m in (0, 1, 6, 40):
        desc = describe(m, 50, 200, "s8", kinds)
        inputs, wide_x, wide_y = inputs_for(desc), np.full((m, 211), 99, np.int8), np.full((m, 57), 7, np.float32)
        wide_x[:, 3:203] = inputs["activation"]
        plan.run(ScaledGemmArgs(**inputs | {"activation": wide_x[:, 3:203]}, output=wide_y[:, 2:52]))
        assert_same_bits(wide_y[:, 2:52], run(desc, "cpu", **inputs)["output"])
        assert (np.delete(wide_y, slice(2, 52), 1) == 7).all()
    with pytest.raises(qp.InvalidProblemError, match="activation: expected at most 40 rows, got 41"):
        plan.run(ScaledGemmArgs(**inputs_for(describe(41, 50, 200, "s8", kinds)), output=np.empty((41, 50), "f4")))


@pytest.mark.parametrize("kinds", KINDS)
def test_the_function_tells_the_kinds_from_the_scales(kinds):
    desc = describe(6, 130, 200, "s8", kinds)
    inputs = {name: cast(one, "bf16") if "scale" in name else one for name, one in inputs_for(desc).items()}
    expected = run(desc, "cpu", **{name: cast(one, "f32") if "scale" in name else one for name, one in inputs.items()})
    for name in inputs:  # leading axes, and a column of scales as checkpoints have it
        if name.startswith("activation") and inputs[name].ndim:
            inputs[name] = inputs[name].reshape(2, 3, -1)
    if inputs["weight_scale"].ndim == 1:
        inputs["weight_scale"] = inputs["weight_scale"][:, None]
    assert_same_bits(scaled_gemm(**inputs, element="f32"), expected["output"].reshape(2, 3, 130))


def test_the_function_takes_numbers_and_gives_bf16():
    output = scaled_gemm(np.int8([5, 7]), np.int8([[3, 1]]), 0.5, 0.25, activation_zero_point=3)
    assert (output.dtype, output.tolist()) == (dtype_of("bf16"), [1.25])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activation_kind": "per_group"}, "activation_kind per_group does not go with weight_kind per_channel"),
        ({"weight_kind": "per_block"}, "activation_kind per_token does not go with weight_kind per_block"),
        ({"activation_kind": "per_channel"}, "activation_kind must be one of .* not per_channel"),
        ({"weight_kind": "per_group"}, "weight_kind must be one of .* not per_group"),
        ({"quantized": "fp8e5m2"}, "quantized must be one of s8, fp8e4m3, not fp8e5m2"),
        ({"n": 2**21, "k": 2**20}, "past the limit"),
    ],
)
def test_descriptors_that_make_no_sense(fields, message):
    with pytest.raises(ValidationError, match=message):
        ScaledGemmDescriptor(**{"element": "f16", "m": 1, "n": 1, "k": 1} | fields)


@pytest.mark.parametrize(
    ("quantized", "kinds", "name", "wrong", "message"),
    [
        ("s8", "rows", "weight_scale", np.ones(129, "f4"), r"weight_scale: expected one scale, 130 .* \(2, 3\)"),
        ("s8", "groups", "weight_scale", np.ones((3, 2), "f4"), r"weight_scale: .* got shape \(3, 2\)"),
        ("s8", "rows", "activation_scale", np.ones(5, "f4"), "activation_scale: expected one scale or 6"),
        ("s8", "rows", "activation_scale", np.ones((6, 3), "f4"), "per_group goes only with a weight_scale per_block"),
        ("s8", "groups", "activation_scale", np.ones(6, "f4"), r"activation_scale: expected shape \(6, 3\)"),
        ("s8", "groups", "activation_scale", np.ones((3, 6), "f4"), r"activation_scale: expected shape \(6, 3\)"),
        ("s8", "rows", "activation_zero_point", np.ones(5, "i4"), "activation_zero_point: expected"),
        ("s8", "tensors", "activation_zero_point", 128, "activation_zero_point: expected an integer from -128 to 127"),
        ("s8", "groups", "activation_zero_point", np.ones((6, 3), "i4"), "activation_zero_point: expected None"),
        ("fp8e4m3", "rows", "activation_zero_point", np.ones(6, "i4"), "activation_zero_point: expected None"),
        ("fp8e4m3", "rows", "weight", np.ones((130, 300), "i1"), "weight: expected fp8e4m3"),
        ("s8", "rows", "weight", np.ones((130, 299), "i1"), r"weight: expected shape \(130, 300\)"),
        ("s8", "rows", "weight", np.ones(130 * 300, "i1"), "weight: expected a matrix"),
        ("s8", "rows", "activation", np.ones((6, 300), "f4"), "activation: expected codes .* got float32"),
        ("s8", "rows", "weight_scale", None, "weight_scale: expected a number or a one-element array, got None"),
    ],
)
def test_what_is_wrong_is_named_and_nothing_is_written(quantized, kinds, name, wrong, message):
    out = np.full((6, 130), 7, np.float32)
    with pytest.raises(qp.InvalidProblemError, match=message):
        scaled_gemm(**inputs_for(describe(6, 130, 300, quantized, kinds)) | {name: wrong}, element="f32", out=out)
    assert (out == 7).all()
