"""The affine kernels against the NumPy reference, bit for bit."""

import numpy as np
import pytest

import quantplan as qp
from quantplan.verification import samples
from quantplan.verification.samples import dtype_of
from tests.support.harness import FLOATS, assert_follows_reference, assert_same_bits, needs_gpu, pairwise, run, variants
from tests.support.shapes import granularity, misalign

OPS = ["Quantize", "Dequantize", "FakeQuantize", "QuantizeBackward", "DequantizeBackward", "FakeQuantizeBackward"]
CODES = ["s8", "u8", "s4", "u4", "fp8e4m3", "fp8e5m2"]
DIVISIONS = ["exact", "reciprocal"]
PROBLEMS = {  # each is more than one block of threads, and has a tail where it can
    "tensor": {"kind": "per_tensor", "shape": (3, 7010)},
    "runs": {"kind": "per_block", "shape": (2, 37, 288), "block_shape": (5, 64)},
    "columns": {"kind": "per_group", "shape": (3, 44, 160), "axis": 1, "group_size": 8},
    "ragged": {"kind": "per_channel", "shape": (3, 391, 18), "axis": 1},
    "repeating": {"kind": "per_channel", "shape": (75, 274), "axis": 1},
    "gather": {"kind": "per_group", "shape": (601, 34), "group_size": 3},
}
KERNELS = pairwise(
    op=OPS, element=FLOATS, quantized=CODES, division=DIVISIONS, variant=list(PROBLEMS), narrow_scale=[False, True]
)


def describe(op, **fields):
    return getattr(qp, f"{op}Descriptor")(**fields)


def kernel_problem(op, variant, narrow_scale, **fields):
    desc = describe(op, scale_element=fields["element"] if narrow_scale else None, **fields, **PROBLEMS[variant])
    return desc, qp.PlanPreference(variant=variant)


@pytest.mark.parametrize("case", KERNELS)
def test_each_formula_format_and_lookup(device, case):
    if device == "cpu" and case["variant"] == "repeating":
        case = {**case, "variant": "gather"}
    desc, preference = kernel_problem(**case)
    inputs = samples.exact_inputs(np.random.default_rng(0), desc)
    assert_follows_reference(desc, device, preference, **inputs)
    inputs.pop("zero_point", None)
    for name in qp.select(desc, device=device).operands:
        assert_follows_reference(desc, device, preference, {name: 1}, **inputs)


@needs_gpu
@pytest.mark.parametrize("case", pairwise(op=OPS, element=FLOATS, shape=[(67, 4099), (1001, 127), (4001, 3, 3)]))
def test_rows_of_odd_length_that_share_their_scales(case):
    desc = describe(kind="per_channel", axis=1, quantized="s8", **case)
    inputs = samples.exact_inputs(np.random.default_rng(0), desc)
    for offsets in ({}, {"scale": 1}, {"output": 1, "d_input": 1}):
        assert_follows_reference(desc, "cuda", qp.PlanPreference(variant="repeating"), offsets, **inputs)


@needs_gpu
@pytest.mark.parametrize("case", pairwise(element=["f16", "bf16"], quantized=CODES, division=DIVISIONS))
def test_vectors_of_sixteen_that_meet_two_scales(case):
    for width in 16, 18, 126, 4098:
        desc = describe("Quantize", kind="per_token", shape=(70001 // width, width), **case)
        inputs = samples.exact_inputs(np.random.default_rng(0), desc)
        for offsets in ({}, {"output": 1}):
            assert_follows_reference(desc, "cuda", qp.PlanPreference(variant="wide_ragged"), offsets, **inputs)


@pytest.mark.parametrize(
    ("op", "element", "quantized"),
    [
        ("Quantize", "bf16", "s8"),
        ("Quantize", "f32", "u4"),
        ("Dequantize", "f16", "s4"),
        ("FakeQuantizeBackward", "f64", "u8"),
    ],
)
def test_random_shapes_ranges_and_offsets_in_every_variant(device, op, element, quantized):
    rng = np.random.default_rng(1)
    for _ in range(60):
        whole = describe(op, element=element, quantized=quantized, **granularity(rng, even="4" in quantized))
        q_min, q_max = sorted(rng.integers(whole.q_min, whole.q_max + 1, 2))
        desc = whole.model_copy(update={"q_min": q_min, "q_max": q_max}) if rng.random() < 0.5 else whole
        inputs = samples.exact_inputs(rng, desc)
        for preference in variants(desc, device):
            offsets = misalign(rng, qp.select(desc, device=device).operands)
            assert_follows_reference(desc, device, preference, offsets, **inputs)


@pytest.mark.parametrize(
    "case",
    pairwise(
        op=["Quantize", "FakeQuantize"],
        element=["f16", "bf16"],
        quantized=["s8", "fp8e4m3", "fp8e5m2"],
        division=DIVISIONS,
    ),
)
def test_every_16_bit_value(device, case):
    scale = np.float32([1, 7, 0.3, 1 / 127, 3e-5, 1e-30, 1e30, 1e-42, 3e38])
    x = np.tile(samples.every_value(case["element"]), (len(scale), 1))
    desc = describe(kind="per_token", shape=x.shape, **case)
    assert_follows_reference(desc, device, input=x, scale=scale)


@pytest.mark.parametrize("allow_sm90a", [True, False])
@pytest.mark.parametrize("quantized", ["fp8e4m3", "fp8e5m2"])
@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_fp8_casts_are_those_of_ml_dtypes(device, element, quantized, allow_sm90a):
    fields = {"kind": "per_tensor", "element": element, "quantized": quantized}
    preference = qp.PlanPreference(allow_sm90a=allow_sm90a)
    x, codes = samples.every_value(element), samples.every_value(quantized)
    largest = {"fp8e4m3": 448, "fp8e5m2": 57344}[quantized]
    for offsets in ({}, {"input": 1}):
        got = run(describe("Quantize", shape=x.shape, **fields), device, preference, offsets, input=x, scale=1)
        assert_same_bits(got["output"], samples.cast(np.clip(samples.cast(x, "f32"), -largest, largest), quantized))
        got = run(describe("Dequantize", shape=(256,), **fields), device, preference, offsets, input=codes, scale=1)
        assert_same_bits(got["output"], samples.cast(samples.cast(codes, "f32"), element))


@pytest.mark.parametrize("element", ["f32", "f64"])
@pytest.mark.parametrize("quantized", ["i32", "fp8e4m3"])
def test_quotients_at_and_beside_ties_for_scales_of_any_size_and_sign(device, element, quantized):
    rng = np.random.default_rng(2)
    scale = samples.any_bits(rng, (4000,), element)
    ties = (rng.integers(8, 16, (4000, 64)) + 0.5) * 2.0 ** rng.integers(-12, 6, (4000, 64))
    if quantized == "i32":
        ties = rng.integers(-(2 ** rng.integers(1, 23, (4000, 64))), 2 ** rng.integers(1, 23, (4000, 64))) + 0.5
    with np.errstate(all="ignore"):
        x = samples.cast(ties * scale[:, None], element)
        x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)], axis=1)
    desc = describe("FakeQuantize", kind="per_token", element=element, shape=x.shape, quantized=quantized)
    assert_follows_reference(desc, device, input=x, scale=scale)


@pytest.mark.parametrize(
    ("quantized", "q_min", "q_max"), [("s8", -100, 127), ("u8", 0, 200), ("s4", -8, 5), ("u4", 2, 15)]
)
def test_codes_are_exact_beside_zero_points_that_f16_cannot_hold(device, quantized, q_min, q_max):
    zero_point = np.int32([0, 2049, -2051, 65521, -70001, 2**23 + 1, -(2**24) - 2, 2**31 - 1])
    x = np.float32(np.arange(-256, 256) - zero_point[:, None].astype(float))
    fields = {"quantized": quantized, "q_min": q_min, "q_max": q_max}
    desc = describe("Quantize", kind="per_token", element="f32", shape=x.shape, **fields)
    assert_follows_reference(desc, device, input=x, scale=np.ones(8, np.float32), zero_point=zero_point)


@pytest.mark.parametrize("case", pairwise(op=OPS, quantized=["s8", "fp8e5m2"], division=DIVISIONS))
def test_any_values_in_tensors_follow_the_rules(device, case):
    rng = np.random.default_rng(3)
    desc = describe(kind="per_token", element="f32", shape=(600, 48), **case)
    operands = qp.select(desc, device=device).operands
    inputs = {name: samples.any_bits(rng, o.shape, o.element) for name, o in operands.items() if o.role == "input"}
    specials = samples.cast(samples.SPECIALS, "f32")
    inputs["scale"][: len(specials)] = specials
    if case["op"] != "Dequantize":
        inputs.get("input", inputs.get("d_output"))[:, : len(specials)] = specials
    if "zero_point" in inputs:
        inputs["zero_point"][:300] >>= 25
    assert_follows_reference(desc, device, **inputs)


@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_results_round_once_to_16_bits(device, element):
    rng = np.random.default_rng(4)
    dy = np.tile(samples.every_value(element), (8, 1))
    scale = np.float32([1, 1.5, 1 + 2**-11, 1 + 2**-8, 2**-10, *rng.uniform(0, 4, 3)])
    desc = describe("DequantizeBackward", kind="per_token", element=element, shape=dy.shape)
    assert_follows_reference(desc, device, d_output=dy, scale=scale)
    assert_follows_reference(desc, device, None, {"d_input": 1}, d_output=dy, scale=scale)


@pytest.mark.parametrize("element", FLOATS)
def test_python_numbers_equal_one_element_tensors(device, element):
    x = samples.floats(np.random.default_rng(5), (1000,), element)
    desc = describe("Quantize", kind="per_tensor", element=element, shape=x.shape, scale_element=element)
    tensors = run(desc, device, input=x, scale=samples.cast([0.3], element), zero_point=np.int32([[-5]]))
    assert_same_bits(run(desc, device, input=x, scale=0.3, zero_point=-5)["output"], tensors["output"])
    numpy_scalars = {"scale": dtype_of(element).type(0.3), "zero_point": np.int64(-5)}
    assert_same_bits(run(desc, device, input=x, **numpy_scalars)["output"], tensors["output"])


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "per_tensor", "shape": ()},
        {"kind": "per_tensor", "shape": (0, 128)},
        {"kind": "per_token", "shape": (0, 128)},
        {"kind": "per_token", "shape": (4, 0)},
        {"kind": "per_channel", "shape": (0, 3), "axis": 1},
        {"kind": "per_group", "shape": (3, 0), "group_size": 4},
        {"kind": "per_group", "shape": (3, 10), "group_size": 2**40},
        {"kind": "per_block", "shape": (2, 0, 5), "block_shape": (2, 2)},
        {"kind": "per_channel", "shape": (2, 1, 2, 3, 1, 2, 2, 3), "axis": 3},
        {"kind": "per_token", "shape": (70_000, 16)},
    ],
    ids=str,
)
def test_extreme_shapes(device, fields):
    desc = describe("Quantize", element="bf16", **fields)
    assert_follows_reference(desc, device, **samples.exact_inputs(np.random.default_rng(6), desc))
