"""Computed scales against the NumPy reference, bit for bit."""

import numpy as np
import pytest

import quantplan as qp
from quantplan.verification import samples
from quantplan.verification.samples import dtype_of
from tests.ops.test_affine import DIVISIONS, describe
from tests.support.harness import FLOATS, assert_follows_reference, assert_same_bits, needs_gpu, pairwise, run, variants
from tests.support.shapes import granularity, misalign

TARGETS = [
    *(f"symmetric {codes}" for codes in ("s8", "s4", "fp8e4m3", "fp8e5m2")),
    *(f"asymmetric {codes}" for codes in ("s8", "u8", "u4")),
]
PROBLEMS = {  # the variant that each is meant for on the GPU, and on the CPU
    "groups": ("groups", "groups", {"kind": "per_group", "shape": (301, 96), "group_size": 48}),
    "short rows": ("rows", "groups", {"kind": "per_token", "shape": (4101, 272)}),
    "rows": ("rows", "sweep", {"kind": "per_token", "shape": (3, 70, 2608)}),
    "long rows": (None, None, {"kind": "per_token", "shape": (3, 40016)}),  # a cluster, on GPUs that have them
    "tiles": ("tiles", "sweep", {"kind": "per_block", "shape": (2, 75, 208), "block_shape": (32, 64)}),
    "ragged": ("ragged", "sweep", {"kind": "per_group", "shape": (37, 1402), "group_size": 698}),
    "columns": ("columns", "columns", {"kind": "per_group", "shape": (2, 83, 296), "axis": 1, "group_size": 40}),
    "sweep": ("sweep", "sweep", {"kind": "per_block", "shape": (2, 21, 310), "block_shape": (9, 134)}),
    "split runs": ("two_pass", "two_pass", {"kind": "per_tensor", "shape": (7, 4102)}),
    "split columns": ("two_pass", "two_pass", {"kind": "per_channel", "shape": (203, 296), "axis": 1}),
}
KERNELS = pairwise(
    op=["ComputeScale", "DynamicQuantize"],
    element=FLOATS,
    target=TARGETS,
    division=DIVISIONS,
    problem=list(PROBLEMS),
    narrow_scale=[False, True],
)


def pinned(problem, device):
    return qp.PlanPreference(variant=PROBLEMS[problem][device == "cpu"])


def kernel_problem(device, op, target, problem, narrow_scale, **fields):
    mode, quantized = target.split()
    fields |= {"mode": mode, "quantized": quantized, "scale_element": fields["element"] if narrow_scale else None}
    return describe(op, **fields, **PROBLEMS[problem][2]), pinned(problem, device)


@pytest.mark.parametrize("case", KERNELS)
def test_each_rule_format_and_schedule(device, case):
    desc, preference = kernel_problem(device, **case)
    x = samples.blocks_of_every_sort(np.random.default_rng(0), desc)
    assert_follows_reference(desc, device, preference, input=x)
    cap = {"scale_ub": 11.5} if desc.mode == "symmetric" else {}
    for name in ("input", "scale", "output", "workspace"):
        assert_follows_reference(desc, device, preference, {name: 1}, input=x, **cap)


@pytest.mark.parametrize(
    ("element", "mode", "quantized"), [("bf16", "symmetric", "fp8e4m3"), ("f32", "asymmetric", "u4")]
)
def test_random_shapes_ranges_and_offsets_in_every_variant(device, element, mode, quantized):
    rng = np.random.default_rng(1)
    for _ in range(120):
        fields = granularity(rng, even=quantized == "u4")
        if quantized == "u4":
            fields["q_min"], fields["q_max"] = sorted(rng.integers(0, 16, 2))
        desc = describe("DynamicQuantize", element=element, mode=mode, quantized=quantized, **fields)
        x = samples.blocks_of_every_sort(rng, desc)
        for preference in variants(desc, device):
            offsets = misalign(rng, ["input", "scale", "zero_point", "output", "workspace"])
            assert_follows_reference(desc, device, preference, offsets, input=x)


@pytest.mark.parametrize(
    "fields",
    [
        *({"kind": "per_token", "shape": (5, width)} for width in (16, 127, 512, 1040, 4099, 32768, 32784, 70001)),
        *({"kind": "per_token", "shape": shape} for shape in ((2, 2**18), (2, 2**18 + 16), (40, 50_016))),
        {"kind": "per_token", "shape": (70_000, 16)},
        {"kind": "per_token", "shape": (600, 11008)},
        {"kind": "per_block", "shape": (300, 400), "block_shape": (128, 128)},
        {"kind": "per_block", "shape": (2, 600, 1024), "block_shape": (512, 512)},
        {"kind": "per_channel", "shape": (700, 64, 3, 3), "axis": 1},
        {"kind": "per_channel", "shape": (3, 5, 90, 101), "axis": 1},
        {"kind": "per_channel", "shape": (70_016, 3), "axis": 1},
        {"kind": "per_channel", "shape": (1000, 1027), "axis": 1},
        {"kind": "per_group", "shape": (2, 333, 70), "axis": 1, "group_size": 1000},
        {"kind": "per_tensor", "shape": ()},
        {"kind": "per_tensor", "shape": (0, 128)},
        {"kind": "per_token", "shape": (0, 128)},
        {"kind": "per_token", "shape": (4, 0)},
        {"kind": "per_channel", "shape": (0, 300), "axis": 1},
        {"kind": "per_group", "shape": (3, 0), "group_size": 4},
        {"kind": "per_block", "shape": (2, 0, 5), "block_shape": (2, 2)},
    ],
    ids=str,
)
def test_sizes_at_the_limits_of_every_variant(device, fields):
    desc = describe("DynamicQuantize", element="bf16", quantized="fp8e4m3", **fields)
    x = samples.blocks_of_every_sort(np.random.default_rng(2), desc)
    for preference in variants(desc, device):
        assert_follows_reference(desc, device, preference, input=x)


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_peak_is_found_wherever_it_lies(device, problem):
    desc = describe("ComputeScale", element="f32", mode="asymmetric", **PROBLEMS[problem][2])
    count = np.prod(desc.shape)
    for place in (0, 1, count - 1, count - 2, *np.random.default_rng(3).integers(count, size=4)):
        x = np.ones(count, np.float32)
        x[place] = -np.nan if place % 3 == 0 else -3 if place % 2 else 3
        assert_follows_reference(desc, device, pinned(problem, device), input=x.reshape(desc.shape))


@pytest.mark.parametrize("case", pairwise(element=["f16", "f32", "f64"], target=TARGETS[::2], narrow=[False, True]))
def test_scales_for_peaks_of_any_size(device, case):
    desc, _ = kernel_problem(device, "DynamicQuantize", case["target"], "rows", case["narrow"], element=case["element"])
    desc = desc.model_copy(update={"shape": (20_000, 16)})
    rng = np.random.default_rng(4)
    peaks = samples.any_bits(rng, (20_000, 1), desc.element)
    with np.errstate(all="ignore"):
        x = samples.cast(peaks * rng.uniform(-1, 1, desc.shape), desc.element)
    assert_follows_reference(desc, device, input=x)
    for cap in [1e-42, 0, -1, np.nan, np.inf] if desc.mode == "symmetric" else []:
        assert_follows_reference(desc, device, input=x, scale_ub=np.float32([cap]))


@pytest.mark.parametrize("shape", [(6, 16), (6, 37), (2, 3, 4800), (6, 0)])
def test_only_valid_rows_count_but_all_are_quantized(device, shape):
    desc = describe("DynamicQuantize", kind="per_tensor", element="f32", shape=shape, quantized="fp8e4m3")
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    x[..., -1:, -1:] = np.nan if len(shape) == 2 else 0
    for preference in variants(desc, device):
        for rows in (-(2**63), -1, 0, 1, 5, 6, 7, 2**63 - 1):
            assert_follows_reference(desc, device, preference, input=x, valid_rows=rows)
            assert_follows_reference(desc, device, preference, input=x, valid_rows=np.int64([rows]))


@pytest.mark.parametrize("allow_sm90a", [True, False])
@pytest.mark.parametrize("quantized", ["fp8e4m3", "fp8e5m2"])
def test_every_finite_16_bit_value(device, quantized, allow_sm90a):
    x = samples.every_value("bf16").reshape(-1, 128).T
    x = np.where(np.isfinite(x), x, x.dtype.type(0)).reshape(-1, 64)
    desc = describe("DynamicQuantize", kind="per_token", element="bf16", shape=x.shape, quantized=quantized)
    assert_follows_reference(desc, device, qp.PlanPreference(allow_sm90a=allow_sm90a), input=x)


def test_no_workspace_gives_the_same_bits(device):
    desc = describe("DynamicQuantize", kind="per_tensor", element="bf16", shape=(300, 1001))
    x = samples.floats(np.random.default_rng(5), desc.shape, "bf16", specials=0)
    frugal = qp.PlanPreference(max_workspace_bytes=0)
    assert qp.select(desc, device=device).workspace_size > qp.select(desc, frugal, device=device).workspace_size == 0
    usual = run(desc, device, input=x)
    for name, values in run(desc, device, frugal, input=x).items():
        assert_same_bits(values, usual[name], name)


@pytest.mark.parametrize(
    ("fields", "variant", "reason"),
    [
        ({"kind": "per_group", "group_size": 32}, "groups", "rows (a row in the registers of one team): would serve"),
        ({"kind": "per_token"}, "rows", "more than a warp's 512 elements"),
        ({"kind": "per_token", "shape": (4096, 4099)}, "ragged", "a run of 4099 elements"),
        ({"kind": "per_block", "block_shape": (128, 128)}, "tiles", "not equally long stretches"),
        ({"kind": "per_token", "shape": (64, 2**19)}, "cluster", "more than the 65536 that registers hold"),
        ({"kind": "per_token", "shape": (64, 2**20)}, "two_pass", "more than the 524288 that registers hold"),
        ({"kind": "per_token", "shape": (64, 2**18), "element": "f32"}, "cluster", "more than the 32768 that"),
        ({"kind": "per_token", "shape": (64, 2**19), "element": "f32"}, "two_pass", "more than the 262144 that"),
        ({"kind": "per_channel", "axis": 1}, "two_pass", "4096 rows are too many for one team"),
    ],
)
def test_the_choice_and_its_reasons(fields, variant, reason):
    plan = qp.select(describe("DynamicQuantize", **{"element": "bf16", "shape": (4096, 8192)} | fields), device="sm_90")
    assert plan.sku.variant == variant
    assert reason in plan.explain()
    reads, size = 2 if variant == "two_pass" else 1, 4 if fields.get("element") == "f32" else 2
    assert plan.cost.bytes_moved == np.prod(plan.descriptor.shape) * (size * reads + 1) + plan.operands["scale"].nbytes


@needs_gpu
@pytest.mark.parametrize("rows", [4, 400])
def test_a_captured_graph_sees_a_new_cap_and_new_valid_rows(rows):
    import torch

    desc = describe("DynamicQuantize", kind="per_tensor", element="f32", shape=(rows, 1024), quantized="fp8e4m3")
    plan = qp.select(desc, device="cuda")
    tensors = {
        name: torch.zeros(o.shape, dtype=getattr(torch, dtype_of(o.element).name), device="cuda")
        for name, o in plan.operands.items()
    }
    workspace, graph = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plan.run(qp.DynamicQuantizeArgs(**tensors), workspace=workspace)
    tensors["input"].copy_(448 * torch.arange(1, rows + 1)[:, None])
    for cap, valid_rows, scale in ((1e9, rows, rows), (1e9, 3, 3), (896, 3, 2)):
        tensors["scale_ub"].fill_(cap)
        tensors["valid_rows"].fill_(valid_rows)
        graph.replay()
        assert tensors["scale"].item() == scale
        assert tensors["output"][scale - 1 :].float().eq(448).all()


@needs_gpu
def test_rows_of_fp8_go_straight_into_a_scaled_product():
    import torch

    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 tensor cores")

    def quantized(x):
        desc = describe("DynamicQuantize", kind="per_token", element=x.dtype, shape=x.shape, quantized="fp8e4m3")
        codes, scale = torch.empty_like(x, dtype=torch.float8_e4m3fn), torch.empty(len(x), 1, device="cuda")
        qp.select(desc, device=x.device).run(qp.DynamicQuantizeArgs(input=x, scale=scale, output=codes))
        return codes, scale

    torch.manual_seed(0)
    x, w = (
        (torch.randn(n, 1024, device="cuda") * 10 ** torch.randn(n, 1, device="cuda")).bfloat16() for n in (64, 256)
    )
    (a, a_scale), (b, b_scale) = quantized(x), quantized(w)
    product = torch._scaled_mm(a, b.T, a_scale, b_scale.T, out_dtype=torch.bfloat16).double()
    sizes = x.double().norm(dim=1)[:, None] * w.double().norm(dim=1)
    assert ((product - (a.double() * a_scale) @ (b.double() * b_scale).T).abs() / sizes).max() < 1e-3
    assert ((product - x.double() @ w.double().T).abs() / sizes).max() < 1e-2
