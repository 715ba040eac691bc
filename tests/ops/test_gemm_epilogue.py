"""`gated` and `sum_experts` on every GEMM, whether its kernel does them or a pass after it."""

import numpy as np
import pytest
from pydantic import ValidationError

import quantplan as qp
from tests.support.gemms import assert_all_keep_their_guarantees, every_candidate, gemm_of, inputs_of
from tests.support.harness import assert_same_bits, needs_gpu, pairwise, run

ROUTED = {"experts": 5, "top_k": 3}


@pytest.mark.parametrize(
    "case", pairwise(weight=["u4", "NF4", "Q6_K", "w8a8", "fp8 blocks"], gate=["first", "second", "even"])
)
def test_a_gate_in_each_place_on_each_kind_of_weight(device, case):
    for m, n in [(3, 256), (40, 300)]:
        assert_all_keep_their_guarantees(gemm_of(case["weight"], m, n, 512, gated="swiglu", gate=case["gate"]), device)


@pytest.mark.parametrize("kind", qp.GatedActivationKind)
def test_every_kind_of_gate(device, kind):
    own = {"alpha": 1.1, "limit": 2.5} if kind == "swiglu_clamped" else {}
    desc = gemm_of("NF4", 3, 38, 256, "f32" if kind in ("swiglu", "geglu") else "f16", gated=kind, **own)
    assert_all_keep_their_guarantees(desc, device, offsets={"output": 1, "activation": 1})


def test_the_gate_sees_the_sums_before_they_are_rounded(device):
    """The sum for `up` is 257, which bf16 would round to 256. Times the gate's 3, it rounds to 772 and not to 768."""
    desc, weight = gemm_of("s8", 1, 2, 32, gated="reglu"), np.zeros((2, 32), np.int8)
    weight[0, :3], weight[1, 0] = [127, 127, 3], 3
    inputs = {
        "activation": np.ones((1, 32), inputs_of(desc)["activation"].dtype),
        "weight": weight,
        "scale": np.ones(2, np.float32),
    }
    for preference in every_candidate(desc, device):
        assert run(desc, device, preference, **inputs)["output"].item() == (
            768 if "blas" in preference.variant else 772
        )


@pytest.mark.parametrize("case", pairwise(weight=["u4", "mxfp4", "w8a8"], m=[1, 40], shared_activation=[True, False]))
def test_experts_are_summed_under_their_weights(device, case):
    assert_all_keep_their_guarantees(gemm_of(n=70, k=256, **case, **ROUTED, sum_experts=True), device)


def test_a_gate_comes_before_the_sum(device):
    assert_all_keep_their_guarantees(gemm_of("u4", 4, 70, 256, **ROUTED, gated="swiglu", sum_experts=True), device)


def test_the_weight_of_an_id_out_of_range_is_never_used(device):
    desc = gemm_of("u4", 1, 70, 256, **ROUTED, sum_experts=True)
    inputs = inputs_of(desc) | {"expert_ids": np.array([[-1, 2, 5]], np.int32)}
    for preference in every_candidate(desc, device):
        results = [
            run(desc, device, preference, **inputs | {"routing_weights": np.array([[one, 0.5, one]], np.float32)})
            for one in (0, np.nan)
        ]
        assert_same_bits(results[0]["output"], results[1]["output"])


def test_a_pass_takes_the_tokens_in_batches_where_the_workspace_is_small(device):
    summed = gemm_of("w8a8", 301, 2048, 64, **ROUTED, shared_activation=False, sum_experts=True)
    for desc in summed, gemm_of("u4", 301, 2048, 128, gated="swiglu"):
        limit, inputs = desc.m * desc.top_k * desc.n * 2 - 1, inputs_of(desc)  # which the pass's whole input exceeds
        if desc.gated:
            inputs["column_order"] = np.random.default_rng(0).permutation(desc.k).astype(np.int32)
        assert_all_keep_their_guarantees(
            desc, device, inputs, max_workspace_bytes=limit * (2 if device == "cpu" and desc.experts else 1)
        )


def test_batches_keep_the_precision_that_the_whole_is_promised():
    desc, limits = gemm_of("NF4", 512, 4096, 1024, experts=8, top_k=2, sum_experts=True), (None, 2**22)
    plans = [qp.select(desc, qp.PlanPreference(max_workspace_bytes=limit), device="sm_90") for limit in limits]
    assert plans[0].precision_guarantee.max_relative_error >= plans[1].precision_guarantee.max_relative_error


def test_the_workspace_for_a_sum_grows_no_faster_than_the_slots():
    sizes = [
        qp.select(gemm_of("u4", m, 2048, 768, experts=128, top_k=8, sum_experts=True), device="sm_90").workspace_size
        for m in (4096, 16384)
    ]
    assert sizes[1] <= 4 * sizes[0]


@pytest.mark.parametrize(("m", "n", "k"), [(0, 6, 32), (5, 0, 32), (5, 6, 0)])
def test_empty_problems(device, m, n, k):
    for more in {"gated": "swiglu"}, {**ROUTED, "sum_experts": True}:
        assert_all_keep_their_guarantees(gemm_of("Q4_0", m, n, k, **more), device)


@needs_gpu
@pytest.mark.parametrize("weight", ["u4", "w8a8"])
@pytest.mark.parametrize("m", [1, 90, 700])
def test_gates_on_many_tiles(weight, m):
    assert_all_keep_their_guarantees(gemm_of(weight, m, 9002, 2048, gated="swiglu", gate="first"), "cuda")
    assert_all_keep_their_guarantees(gemm_of(weight, m, 1536, 1024, **ROUTED, gated="swiglu"), "cuda")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gated": "swiglu", "n": 7}, "n must be even"),
        ({"gate": "first"}, "gate needs gated"),
        ({"limit": 3}, "a GEMM with no gate does not use limit"),
        ({"gated": "swiglu", "alpha": 1}, "swiglu does not use alpha"),
        ({"gated": "swiglu", "transposed": True}, "does not go with transposed"),
        ({"sum_experts": True}, "need experts"),
        ({"experts": 4, "top_k": 1025, "sum_experts": True}, "limit of 1024"),
    ],
)
def test_fields_that_do_not_go_together(fields, message):
    with pytest.raises(ValidationError, match=message):
        gemm_of("NF4", **{"m": 1, "n": 8, "k": 64, **fields})
