"""8-bit activations on packed weights."""

import ml_dtypes
import numpy as np
import pytest
from pydantic import ValidationError

import quantplan as qp
from quantplan.reference import evaluate
from tests.support.gemms import UNBLOCKED, assert_all_keep_their_guarantees, every_candidate, gemm_of, inputs_of
from tests.support.harness import assert_same_bits, needs_gpu, run
from tests.support.weights import GGUF_FORMATS

S8, FP8 = {"activation_quantized": "s8"}, {"activation_quantized": "fp8e4m3"}


@pytest.mark.parametrize("weight", [*UNBLOCKED, *GGUF_FORMATS])
def test_every_format_follows_the_rule_to_the_bit(device, weight):
    desc = gemm_of(weight, 30, 150, 768, **S8)
    assert qp.select(desc, device="sm_90").precision_guarantee.bit_exact_across_backends
    if device == "cuda" or weight in ("u4", "NF4", "Q4_K", "nvfp4", "s4 by 48"):
        return assert_all_keep_their_guarantees(desc, device)
    inputs = inputs_of(desc)  # the others round as `tiled` does in the rows that saturate
    output = run(desc, device, qp.PlanPreference(variant="tiled"), **inputs)["output"]
    return assert_same_bits(output, evaluate(desc, **inputs)["output"])


@pytest.mark.parametrize("codes", [S8, FP8], ids=["s8", "fp8"])
@pytest.mark.parametrize(
    "more",
    [
        {"k": 771},
        {"transposed": True},
        {"transposed": True, "n": 77, "k": 35},
        {"gated": "swiglu"},
        {"experts": 5, "top_k": 2, "sum_experts": True},
    ],
    ids=str,
)
def test_ragged_rows_the_transpose_a_gate_and_experts(device, codes, more):
    desc = gemm_of("NF4", **{"m": 21, "n": 160, "k": 512, **codes, **more})
    assert_all_keep_their_guarantees(desc, device, offsets={"activation": 1, "weight": 1, "output": 1})


@pytest.mark.parametrize("transposed", [False, True])
def test_panels_and_a_column_order(device, transposed):
    desc = gemm_of("u4", 40, 1100, 1024, **S8, transposed=transposed)
    order = {} if transposed else {"column_order": np.random.default_rng(0).permutation(1025)[1:].astype(np.int32)}
    assert_all_keep_their_guarantees(desc, device, inputs_of(desc) | order, max_workspace_bytes=2**19)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 6, 32), (5, 0, 32), (5, 6, 0)])
def test_empty_problems(device, m, n, k, transposed):
    assert_all_keep_their_guarantees(gemm_of("Q4_0", m, n, k, **S8, transposed=transposed), device)


def test_a_row_has_the_same_bits_alone_and_in_any_batch(device):
    desc = gemm_of("u4", 4096, 96 if device == "cpu" else 4100, 512, **S8, gated="swiglu")
    inputs = inputs_of(desc)
    assert qp.select(desc, device=device).precision_guarantee.batch_invariant
    whole = run(desc, device, **inputs)["output"]
    for m in (1, 3, 17, 100, 257, 1500):
        part = inputs | {name: inputs[name][-m:] for name in ("activation", "activation_scale")}
        assert_same_bits(run(desc.model_copy(update={"m": m}), device, **part)["output"], whole[-m:], f"{m} tokens")
    assert not qp.select(gemm_of("u4", 4, 96, 512, **FP8), device="sm_90").precision_guarantee.batch_invariant


def row_of(weights, scale, row_scale, codes=S8):
    """The results of one row of s8 weights in groups of 32, for a token of ones with a scale of 1."""
    k = len(weights)
    desc = qp.AffineGemmDescriptor(element="f32", m=1, n=1, k=k, kind="per_group", group_size=32, **codes)
    ones = np.ones((1, k), np.int8 if codes is S8 else ml_dtypes.float8_e4m3fn)
    inputs = {"activation": ones, "weight": np.array([weights], np.int8), "scale": np.array([scale], np.float32)}
    return desc, inputs | {"activation_scale": np.ones(1, np.float32), "row_scale": np.array([row_scale], np.float32)}


@pytest.mark.parametrize(
    ("weights", "scale", "row_scale", "expected"),
    [
        ([0] * 32, [1], 0, 0),  # a row of zeros, under a scale of zero
        ([1] * 32, [1], 0, 0),
        ([127] + [0] * 31 + [100] * 32, [1000, 1], 1000, 127000),  # one huge group rounds the others to zero
        ([1, 3, 5] + [0] * 29, [0.5], 1, 4),  # ties go to the even code
        ([127, -128] + [0] * 30, [2], 1, -1),  # codes saturate
        ([1] * 64, [np.nan, 1], 1, 32),  # a NaN weight is the code 0, unless its row's scale is NaN too
        ([1] * 64, [np.nan, 1], np.nan, np.nan),
    ],
)
def test_stated_results(device, weights, scale, row_scale, expected):
    desc, inputs = row_of(weights, scale, row_scale)
    for preference in every_candidate(desc, device):
        np.testing.assert_equal(run(desc, device, preference, **inputs)["output"].item(), expected)


def test_a_nan_weight_stays_nan_in_fp8(device):
    desc, inputs = row_of([1] * 64, [np.nan, 1], 1, FP8)
    assert all(np.isnan(run(desc, device, one, **inputs)["output"].item()) for one in every_candidate(desc, device))


def test_a_sum_past_32_bits_is_still_exact(device):
    desc, inputs = row_of([-128] * 2**18, [1] * 2**13, 1)
    inputs["activation"][:] = -128
    assert all(run(desc, device, one, **inputs)["output"].item() == 2**32 for one in every_candidate(desc, device))


@needs_gpu
@pytest.mark.parametrize("codes", [S8, FP8], ids=["s8", "fp8"])
@pytest.mark.parametrize("m", [13, 31, 61, 127, 190, 255, 700])
def test_every_tile(codes, m):
    for n, k in [(77, 8192), (25400, 1056)]:
        assert_all_keep_their_guarantees(gemm_of("Q4_0", m, n, k, **codes), "cuda")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activation_quantized": "u8"}, "one of s8, fp8e4m3"),
        ({**S8, "transposed": True, "experts": 2}, "takes no activation_quantized"),
    ],
)
def test_what_is_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        gemm_of("NF4", 1, 8, 64, **fields)
