"""GEMMs with `experts`, under every sort of routing."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError

import quantplan as qp
from quantplan import functional as F
from quantplan.reference import gemm, scaled_gemm
from quantplan.runtime.launch import launches_in
from quantplan.verification.findings import gemm_inputs
from tests.ops.test_gemm_tiles import persistent, serving
from tests.support.frameworks import to_numpy, to_torch
from tests.support.harness import HAS_GPU, args_for, assert_same_bits, needs_gpu, run, variants
from tests.support.ptx import checked_ptx

GROUPS = {"activation_kind": "per_group", "weight_kind": "per_block"}
FORMATS = {
    "NF4": (qp.Nf4GemmDescriptor, {}),
    "Q4_0": (qp.GgufGemmDescriptor, {"format": "Q4_0"}),
    "u4": (qp.AffineGemmDescriptor, {"kind": "per_group", "group_size": 128, "quantized": "u4"}),
    "nvfp4": (qp.MxGemmDescriptor, {"format": "nvfp4"}),
    "s8": (qp.ScaledGemmDescriptor, {}),
    "fp8 blocks": (qp.ScaledGemmDescriptor, {"quantized": "fp8e4m3", **GROUPS}),
}
SM80 = qp.PlanPreference(allow_sm90a=False)


def describe(format, m, n, k, experts=5, top_k=3, element="bf16", **more):
    kind, fields = FORMATS[format]
    return kind(element=element, m=m, n=n, k=k, experts=experts, top_k=top_k, **fields, **more)


def random_inputs(desc):
    rng = np.random.default_rng(1)
    if isinstance(desc, qp.ScaledGemmDescriptor):
        return scaled_gemm.plausible_inputs(desc, rng)
    inputs = gemm_inputs(rng, desc)
    if isinstance(desc, qp.AffineGemmDescriptor) and not desc.transposed and desc.top_k % 2:
        inputs["column_order"] = np.stack([rng.permutation(desc.k) for _ in range(desc.experts)]).astype(np.int32)
    return inputs


def routings(desc):
    rng, shape = np.random.default_rng(2), (desc.m, desc.top_k)
    beyond = [-1, desc.experts, 2**31 - 1, -(2**31)]
    yield rng.choice([*range(desc.experts), *beyond], shape).astype(np.int32)  # with repeats in a row
    yield np.full(shape, desc.experts - 1, np.int32)
    yield rng.choice(beyond, shape).astype(np.int32)


def assert_keeps_guarantee(desc, device, preference, inputs, offsets=None):
    truth = scaled_gemm.truth if isinstance(desc, qp.ScaledGemmDescriptor) else gemm.truth
    plan = qp.select(desc, preference, device=device)
    output = run(desc, device, preference, offsets, **inputs)["output"]
    assert truth(desc, **inputs).error(output) <= plan.precision_guarantee.max_relative_error, (plan, desc, offsets)
    return output


def candidates(desc, device):
    on_sm80 = [SM80] if device == "cuda" else []
    return [*variants(desc, device), *on_sm80]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("m", [1, 23, 150] if HAS_GPU else [1])
def test_any_routing_in_every_candidate(device, format, m):
    for shared, n, k in (True, 200, 512), (False, 37, 288):
        desc = describe(format, m, n, k, top_k=3 + shared, shared_activation=shared)
        inputs = random_inputs(desc)
        for preference in candidates(desc, device):
            for ids in routings(desc):
                routed = inputs | {"expert_ids": ids}
                output = assert_keeps_guarantee(desc, device, preference, routed)
                assert_same_bits(run(desc, device, preference, **routed)["output"], output)
            assert_keeps_guarantee(desc, device, preference, inputs, dict.fromkeys([*inputs, "output"], 1))


@pytest.mark.parametrize(
    ("format", "fields"),
    [("NF4", {"k": 45}), ("NF4", {"k": 45, "transposed": True})]
    + [(one, {"transposed": True}) for one in ("NF4", "u4", "nvfp4") if HAS_GPU]
    + [("u4", {"element": "f32", "transposed": one}) for one in (False, True) if HAS_GPU],
)
def test_ragged_rows_f32_and_the_transposed_weight(device, format, fields):
    desc = describe(format, **{"m": 70 if device == "cuda" else 1, "n": 301, "k": 512, **fields})
    for preference in candidates(desc, device):
        assert_keeps_guarantee(desc, device, preference, random_inputs(desc))


@pytest.mark.parametrize("format", ["Q4_0", "s8"])
def test_many_experts_and_many_rounds(device, format):
    """On a GPU the workspace holds a part of the slots, and on the CPU the busy expert has several batches."""
    desc = describe(format, 1100 if device == "cuda" else 150, 40, 256, experts=300, top_k=7)
    inputs, tight = random_inputs(desc), qp.PlanPreference(max_workspace_bytes=2**21)
    inputs["expert_ids"][:, 2] = 7
    for preference in None, tight:
        assert_keeps_guarantee(desc, device, preference, inputs)


@needs_gpu
@persistent
@pytest.mark.parametrize(("m", "experts", "top_k"), [(128, 384, 16), (97, 300, 5), (33, 33, 1), (100, 511, 9)])
def test_a_cta_sorts_up_to_its_limits(m, experts, top_k, preference):
    desc = describe("u4", m, 40, 256, experts=experts, top_k=top_k)
    assert ("gathering" in serving(desc, preference).sku.id) == (experts <= 384 or preference.allow_sm90a)
    inputs = random_inputs(desc)
    for ids in routings(desc):
        output = assert_keeps_guarantee(desc, "cuda", preference, inputs | {"expert_ids": ids})
        assert_same_bits(run(desc, "cuda", preference, **inputs | {"expert_ids": ids})["output"], output)


def test_an_expert_of_codes_with_few_tokens_gets_a_narrow_tile():
    """Threads copy a tile's tokens whether or not they exist, so a wider one took three times as long."""
    desc = describe("s8", 64, 4096, 14336, experts=8, top_k=2)
    assert "x64." in qp.select(desc, qp.PlanPreference(variant="wgmma"), device="sm_90").sku.id


@pytest.mark.parametrize("m", [1, 16, 128])
def test_a_layer_that_is_generating_launches_its_two_gemms_and_at_most_their_sum(m):
    routing = {"experts": 128, "top_k": 8}
    gate_up = describe("u4", m, 1536, 2048, **routing, gated="swiglu")
    down = describe("u4", m, 2048, 768, **routing, shared_activation=False, sum_experts=True)
    counts = [len([*launches_in(qp.select(desc, device="sm_90")._program.launches)]) for desc in (gate_up, down)]
    assert counts == [1, 1 + (m > 1)]


@needs_gpu
@pytest.mark.parametrize("preference", [None, SM80])
@pytest.mark.parametrize("format", ["Q4_0", "u4"])
@pytest.mark.parametrize(("m", "n"), [(2, 301), (9, 9001)])
def test_workers_share_the_tiles_of_any_routing(format, m, n, preference):
    """There are fewer tiles than workers, more, or none."""
    desc = describe(format, m, n, 4096, top_k=4)
    preference = (preference or qp.PlanPreference()).model_copy(
        update={"variant": "persistent_mma" if preference else "wgmma"}
    )
    assert serving(desc, preference)._program.launches[-1].constants["streamed_tiles"]
    inputs = random_inputs(desc)
    for routed in (inputs | {"expert_ids": ids} for ids in routings(desc)):
        output = assert_keeps_guarantee(desc, "cuda", preference, routed)
        assert_same_bits(run(desc, "cuda", preference, **routed)["output"], output)


def test_rows_with_no_expert_are_zeros(device):
    blocks = F.gguf_quantize(np.ones((3, 1, 32), np.float32) * np.float32([[[1]], [[2]], [[3]]]), format="Q4_0")
    x, ids, out = np.ones((2, 32), np.float32), np.int32([[0, -1], [3, 2]]), np.full((2, 2, 1), np.nan, np.float32)
    x, blocks, ids, out = (to_torch(one).to(device) for one in (x, blocks, ids, out))
    F.gguf_gemm(x, blocks, expert_ids=ids.long(), format="Q4_0", out=out)
    assert out.flatten().tolist() == [32, 0, 0, 96]


@pytest.mark.parametrize("format", ["Q4_0", "s8"])
def test_one_plan_takes_any_rows_at_any_stride(device, format):
    most = describe(format, 9, 24, 64, shared_activation=False, variable_m=True)
    plan = qp.select(most, device=device)
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    for m in 0, 1, 9:
        desc = most.model_copy(update={"m": m, "variable_m": False})
        inputs = random_inputs(desc)
        tensors = {name: to_torch(one).to(device) for name, one in inputs.items()}
        tensors["activation"] = torch.cat([tensors["activation"]] * 2, -1)[..., :64]
        wide = torch.ones(m, 3, 27, dtype=torch.bfloat16, device=device)
        plan.run(args_for(desc, **tensors, output=wide[..., :24]), workspace=workspace)
        assert_same_bits(to_numpy(wide[..., :24].contiguous()), run(desc, device, **inputs)["output"])
        assert (wide[..., 24:] == 1).all()


@needs_gpu
@pytest.mark.parametrize("format", ["u4", "s8"])
@pytest.mark.parametrize("m", [1, 40])
def test_a_graph_replays_with_other_ids(format, m):
    desc = describe(format, m, 200, 512, top_k=4)
    inputs, plan, graph = random_inputs(desc), qp.select(desc, device="cuda"), torch.cuda.CUDAGraph()
    tensors = {name: to_torch(one).cuda() for name, one in inputs.items()}
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda")
    every = [*routings(desc)]
    ids, outputs = to_torch(np.stack(every)).cuda(), torch.empty(3, m, 4, 200, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.graph(graph):
        for own, output in zip(ids, outputs, strict=True):
            plan.run(args_for(desc, **tensors | {"expert_ids": own}, output=output), workspace=workspace)
    for _ in every:
        ids.copy_(ids.roll(1, 0))
        graph.replay()
        for own, output in zip(ids, outputs, strict=True):
            assert_same_bits(to_numpy(output), run(desc, "cuda", **inputs | {"expert_ids": to_numpy(own)})["output"])


@needs_gpu
@pytest.mark.parametrize("m", [1, 20])
def test_a_stack_of_over_four_gibibytes(m):
    weight = torch.zeros(70, 8192, 8192, dtype=torch.int8, device="cuda")
    weight[69].random_(-1, 2)
    x, ids = torch.randint(-1, 2, (m, 8192), device="cuda"), torch.full((m, 1), 69, dtype=torch.int32, device="cuda")
    expected = (x.double() @ weight[69].double().T).half()[:, None]
    assert torch.equal(F.affine_gemm(x.half(), weight, 1.0, expert_ids=ids), expected)
    assert torch.equal(F.scaled_gemm(x.to(torch.int8), weight, 1.0, 1.0, expert_ids=ids, element="f16"), expected)


def test_the_workspace_grows_as_the_slots_do():
    for m in 2, 16, 128, 4096:
        partial_sums = 132 * (2**13 + 128) if m <= 16 else 0  # of small tiles, on so many SMs
        plan = qp.select(describe("u4", m, 1536, 2048, experts=128, top_k=8), device="sm_90")
        assert plan.workspace_size <= 16 * m * 8 * (2 * 2048 + 12) + 512 + partial_sums


@pytest.mark.parametrize(
    ("format", "m", "sm", "fields"),
    [
        ("u4", 1, 90, {}),
        ("u4", 9, 90, {}),
        ("NF4", 300, 90, {}),
        ("nvfp4", 9, 80, {"transposed": True}),
        ("fp8 blocks", 300, 90, {}),
    ],
)
def test_the_kernels_compile(format, m, sm, fields):
    checked_ptx(describe(format, m, 512, 1024, **fields), None, sm)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"experts": None}, "top_k and shared_activation need experts"),
        ({"experts": 4097}, "less than or equal to 4096"),
        ({"m": 2**25}, "past the limit of 2\\^26"),
    ],
)
def test_descriptors_that_make_no_sense(fields, message):
    with pytest.raises(ValidationError, match=message):
        describe("NF4", **{"m": 1, "n": 8, "k": 64, **fields})


def test_ids_that_do_not_fit_are_named():
    x, weight = np.ones((2, 32), np.float32), np.zeros((3, 1, 18), np.uint8)
    with pytest.raises(qp.InvalidProblemError, match="expert_ids: expected the activation's leading axes"):
        F.gguf_gemm(x, weight, expert_ids=np.zeros((3, 2), np.int32), format="Q4_0")
    with pytest.raises(qp.InvalidProblemError, match="expert_ids: expected i32"):
        F.gguf_gemm(x, weight, expert_ids=np.zeros((2, 2), np.float32), format="Q4_0")
