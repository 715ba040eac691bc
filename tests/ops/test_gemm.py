"""Every candidate of the products against f64 arithmetic on the decoded weights."""

import re
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from pydantic import ValidationError

import quantplan as qp
from quantplan.reference.gemm import truth
from quantplan.verification.findings import gemm_inputs
from quantplan.verification.samples import cast, dtype_of
from quantplan_kernels.dsl.cpu.machine import cpu_has
from tests.support.frameworks import to_numpy, to_torch
from tests.support.harness import HAS_GPU, args_for, assert_same_bits, needs_gpu, pairwise, run, variants
from tests.support.ptx import checked_ptx
from tests.support.weights import GGUF_FORMATS

ELEMENTS = ["bf16", "f16", "f32"]
CEILINGS = {"bf16": 2e-2, "f16": 3e-3, "f32": 1e-4}
FORMATS = ["NF4", *GGUF_FORMATS]
LIBRARY = {"cpu": "blas", "cuda": "cublas"}


def describe(format, element, m, n, k, **more):
    if format == "NF4":
        return qp.Nf4GemmDescriptor(element=element, m=m, n=n, k=k, **more)
    return qp.GgufGemmDescriptor(format=format, element=element, m=m, n=n, k=k, **more)


def block_of(format):
    return 32 if format == "NF4" else qp.GgufBlockFormat(format).block_size


def random_inputs(desc, seed=0, *, bias=True):
    inputs = gemm_inputs(np.random.default_rng(seed), desc)
    return {name: array for name, array in inputs.items() if bias or name != "bias"}


def assert_keeps_guarantee(desc, device, preference, inputs, offsets=None):
    plan = qp.select(desc, preference, device=device)
    output = run(desc, device, preference, offsets, **inputs)["output"]
    bound = plan.precision_guarantee.max_relative_error
    assert truth(desc, **inputs).error(output) <= bound <= CEILINGS[desc.element], f"{plan} for {desc!r}, {offsets}"
    return output


def one_hot(desc, inputs):
    """Each token picks out one weight of each row, so no error can hide in a sum."""
    activation = np.zeros_like(inputs["activation"])
    columns = np.arange(desc.m) * (activation.shape[1] // desc.m | 1) % activation.shape[1]
    activation[np.arange(desc.m), columns] = 1.5
    return {name: value for name, value in inputs.items() if name != "bias"} | {"activation": activation}


@pytest.mark.parametrize("format", FORMATS)
def test_every_weight_of_every_format_arrives(device, format):
    k, element = 768, ELEMENTS[FORMATS.index(format) % 3]
    for one in ELEMENTS if device == "cuda" else [element]:
        desc = describe(format, one, k, 37, k)
        fused = [variant for variant in variants(desc, device) if "blas" not in variant.variant]
        inputs = one_hot(desc, random_inputs(desc))
        assert_keeps_guarantee(desc, device, fused[0], inputs)


@pytest.mark.parametrize(
    "case", pairwise(format=["NF4", "Q4_0", "Q4_K", "Q6_K", "MXFP4"], element=ELEMENTS, m=[1, 5, 16])
)
def test_odd_shapes_and_addresses_in_every_candidate(device, case):
    block = block_of(case["format"])
    for n, k in [(1, block), (45, 9 * block), (131, 4096 + block), (33, 2048)]:
        desc = describe(n=n, k=k, **case)
        inputs, unbiased = random_inputs(desc), random_inputs(desc, 1, bias=False)
        for preference in variants(desc, device):
            first = assert_keeps_guarantee(desc, device, preference, inputs)
            assert_same_bits(run(desc, device, preference, **inputs)["output"], first, "a second run")
            assert_keeps_guarantee(desc, device, preference, one_hot(desc, inputs))
            for offsets in ({"weight": 1}, {"weight": 4, "output": 1}, {"activation": 1, "absmax": 1, "workspace": 3}):
                assert_keeps_guarantee(desc, device, preference, unbiased, offsets)


@pytest.mark.parametrize("block_size", [32, 64, 256, 4096])
def test_nf4_blocks_that_cross_rows(device, block_size):
    for k in (1, 7, 33, 72, 96, 192, 1001, 1120):
        desc = describe("NF4", "bf16", 5, 67, k, block_size=block_size)
        for preference in variants(desc, device):
            for inputs in (random_inputs(desc), one_hot(desc, random_inputs(desc))):
                assert_keeps_guarantee(desc, device, preference, inputs)


@pytest.mark.parametrize(("format", "m", "n"), [("Q4_K", 5, 9001), ("NF4", 16, 9001), ("Q4_0", 70, 4001)])
def test_many_rows_and_tokens(device, format, m, n):
    desc = describe(format, "bf16", m, n, 2816)
    inputs = random_inputs(desc)
    for preference in variants(desc, device):
        assert_keeps_guarantee(desc, device, preference, inputs)


@needs_gpu
@pytest.mark.parametrize("format", ["NF4", "Q4_K", "Q5_0"])
@pytest.mark.parametrize("m", [5, 13, 21, 60])
def test_every_layout_of_the_tensor_core_kernel(format, m):
    for n in (4001, 6001, 14001):
        desc = describe(format, "bf16", m, n, 1280 + 32 * (block_of(format) == 32))
        inputs = random_inputs(desc)
        for allow_sm90a in (True, False):
            assert_keeps_guarantee(desc, "cuda", qp.PlanPreference(variant="mma", allow_sm90a=allow_sm90a), inputs)


@pytest.mark.parametrize("k", [2**16, 2**16 - 1])
@pytest.mark.parametrize("element", ELEMENTS)
def test_long_sums_of_equal_terms(device, element, k):
    """Their roundings all lean the same way."""
    desc = describe("NF4", element, 5, 32, k)
    activation = cast(np.linspace(0.11, 0.93, 5)[:, None].repeat(k, axis=1), element)
    weight, absmax = np.full(16 * k, 0xEE, np.uint8), np.linspace(0.3, 1, 32).astype(np.float32).repeat(1024)
    for preference in variants(desc, device):
        assert_keeps_guarantee(desc, device, preference, {"activation": activation, "weight": weight, "absmax": absmax})


@pytest.mark.parametrize("element", ELEMENTS[:2])
def test_weights_in_which_the_minimum_all_but_cancels(device, element):
    rng, desc = np.random.default_rng(2), describe("Q4_1", element, 32, 4000, 32)
    inputs = one_hot(desc, random_inputs(desc))
    scale = rng.uniform(1, 4, desc.n)
    minimum = -scale * (rng.integers(-2, 40, desc.n) + rng.choice([0, 0.001, -0.01, 0.5], desc.n))
    inputs["weight"][:, :4] = np.stack([scale * rng.choice([1, 1, 0, -1], desc.n), minimum], 1).astype("<f2").view("u1")
    for preference in variants(desc, device):
        assert_keeps_guarantee(desc, device, preference, inputs)


def test_f16_weights_whose_scale_is_too_small_for_f16(device):
    rng, desc = np.random.default_rng(3), describe("Q8_K", "f16", 256, 64, 256)
    inputs = one_hot(desc, random_inputs(desc))
    inputs["weight"][:, :4] = rng.uniform(1e-6, 3e-6, (64, 1)).astype("<f4").view("u1")
    inputs["weight"][:, 4:260] = rng.integers(64, 128, (64, 256))
    assert_keeps_guarantee(desc, device, qp.PlanPreference(max_workspace_bytes=0), inputs)


@pytest.mark.parametrize("format", ["NF4", "Q4_0"])
def test_nan_reaches_only_its_own_row_and_token(device, format):
    desc = describe(format, "bf16", 5, 45, 288)
    inputs, expected = random_inputs(desc), np.zeros((5, 45), bool)
    inputs["activation"][2, 0] = np.nan
    if format == "NF4":
        inputs["absmax"][8 * 288 // 64] = np.nan
    else:
        inputs["weight"][8 * 9, :2] = 0xFF
    expected[2], expected[:, 8] = True, True
    for preference in variants(desc, device):
        assert (np.isnan(run(desc, device, preference, **inputs)["output"]) == expected).all()


@pytest.mark.parametrize("element", ["bf16", "f32"])
@pytest.mark.parametrize(("format", "k"), [("NF4", 1001), ("Q4_K", 2048)])
def test_panels_within_a_small_workspace(device, format, k, element):
    desc = describe(format, element, 150, 333, k)
    preference = qp.PlanPreference(variant=LIBRARY[device], max_workspace_bytes=500_000)
    plan = qp.select(desc, preference, device=device)
    assert 250_000 < plan.workspace_size <= 500_000 < desc.n * k * 2
    for bias in (True, False):
        assert_keeps_guarantee(desc, device, preference, random_inputs(desc, bias=bias))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 32), (5, 0, 32), (5, 7, 0), (500, 7, 0)])
@pytest.mark.parametrize("format", ["NF4", "Q4_0"])
def test_empty_problems(device, format, m, n, k):
    desc = describe(format, "bf16", m, n, k)
    for bias in (True, False):
        assert_keeps_guarantee(desc, device, None, random_inputs(desc, bias=bias))


def test_cpu_results_do_not_depend_on_the_threads(monkeypatch):
    desc = describe("Q4_K", "bf16", 5, 1001, 1024)
    outputs = []
    for threads in "13":
        monkeypatch.setenv("QUANTPLAN_NUM_THREADS", threads)
        outputs.append(run(desc, "cpu", **random_inputs(desc))["output"])
    assert_same_bits(*outputs)


@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_blas_allocates_nothing_large(element):
    desc = describe("Q4_K", element, 600, 1000, 1024)
    plan = qp.select(desc, qp.PlanPreference(variant="blas", max_workspace_bytes=3_000_000), device="cpu")
    args = qp.GgufGemmArgs(**random_inputs(desc), output=np.empty((600, 1000), dtype_of(element)))
    workspace = np.empty(plan.workspace_size, np.uint8)
    tracemalloc.start()
    plan.run(args, workspace=workspace)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.sku.variant == "blas"
    assert peak < 200_000


@needs_gpu
@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_graphs_replay_on_new_values(element):
    on_gpu = partial(to_torch, device="cuda")
    desc = describe("NF4", element, 5, 131, 2048)
    for preference in variants(desc, "cuda"):
        plan, later = qp.select(desc, preference, device="cuda"), random_inputs(desc, 1)
        tensors = {name: on_gpu(array) for name, array in random_inputs(desc).items()}
        output = on_gpu(np.zeros((5, 131), dtype_of(element)))
        workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            plan.run(qp.Nf4GemmArgs(**tensors, output=output), workspace=workspace)
        for name, array in later.items():
            tensors[name].copy_(on_gpu(array))
        graph.replay()
        assert_same_bits(to_numpy(output), assert_keeps_guarantee(desc, "cuda", preference, later))


@pytest.mark.parametrize(
    ("device", "element", "m", "k", "preference", "variant", "backend"),
    [
        ("sm_90", "bf16", 1, 4096, {}, "mma", "cuda"),
        ("sm_90", "bf16", 1, 4099, {}, "dot", "cuda"),
        ("sm_90", "f32", 1, 4096, {}, "dot", "cuda"),
        ("sm_90", "f16", 128, 4096, {}, "wgmma", "cuda"),
        ("sm_90", "f32", 64, 4096, {}, "wgmma", "cuda"),
        ("sm_90", "f16", 64, 4096, {"allow_sm90a": False}, "persistent_mma", "cuda"),
        ("sm_80", "f16", 64, 4096, {}, "persistent_mma", "cuda"),
        ("sm_120", "f16", 64, 4096, {}, "persistent_mma", "cuda"),
        ("sm_90", "f16", 8192, 4096, {}, "cublas", "cublas"),
        ("sm_90", "f32", 2048, 4099, {}, "cublas", "cublas"),
        ("sm_90", "f16", 2048, 4096, {"max_workspace_bytes": 2**24}, "cublas", "cublas"),
        ("sm_90", "f16", 2048, 4096, {"max_workspace_bytes": 0}, "mma", "cuda"),
        ("sm_90", "f16", 2048, 4096, {"prefer_backend": "cuda"}, "wgmma", "cuda"),
        ("sm_90", "f16", 1, 4096, {"prefer_backend": "cublas"}, "cublas", "cublas"),
        ("cpu", "bf16", 1, 4096, {}, "dot", "cpu"),
        ("cpu", "bf16", 1, 4099, {}, "blas", "cpu"),
        ("cpu", "f32", 2048, 4096, {}, "tiled" if cpu_has("avx2") else "blas", "cpu"),
        ("cpu", "bf16", 2048, 4096, {"max_workspace_bytes": 0}, "dot", "cpu"),
    ],
)
def test_choices(device, element, m, k, preference, variant, backend):
    plan = qp.select(describe("NF4", element, m, 4096, k), qp.PlanPreference(**preference), device=device)
    assert (plan.sku.variant, plan.sku.backend, plan.sku.category) == (variant, backend, "gemm")
    assert plan.workspace_size <= preference.get("max_workspace_bytes", 2**30)
    assert bool(plan.workspace_size) == (variant not in ("mma", "dot"))
    assert plan.precision_guarantee.math_precision == ("f32" if variant in ("dot", "tiled", "blas") else element)
    assert len(plan.explain().splitlines()) == (4 if device == "cpu" else 6)


@pytest.mark.skipif(HAS_GPU, reason="cuBLAS is here")
def test_a_missing_cublas_is_named():
    from quantplan.runtime.cublas import absence

    assert re.match(r"cuBLAS is not installed \(.+\): install quantplan", absence())


@pytest.mark.parametrize(("sm", "kib"), [(80, 163), (86, 99), (89, 99), (90, 227), (120, 99)])
def test_stages_fit_every_gpu(sm, kib):
    for format in FORMATS:
        for m, n in [(1, 100), (16, 4096), (32, 30000), (64, 4096), (256, 30000)]:
            desc = describe(format, "f16", m, n, 4096)
            for preference in variants(desc, f"sm_{sm}"):
                if "mma" in preference.variant:
                    launch = qp.select(desc, preference, device=f"sm_{sm}")._program.launches[-1]
                    assert 0 < launch.shared_bytes <= 1024 * kib


def test_bad_problems_say_why():
    with pytest.raises(qp.UnsupportedError, match="products are in f16, bf16 or f32, not f64"):
        qp.select(describe("NF4", "f64", 1, 8, 64), device="sm_90")
    with pytest.raises(ValidationError, match="a row of 576 weights is not whole Q4_K blocks"):
        describe("Q4_K", "f16", 1, 8, 576)
    with pytest.raises(ValidationError, match=r"past the limit of 2\^40"):
        describe("NF4", "f16", 1, 2**21, 2**20)
    preference = qp.PlanPreference(prefer_backend="cublas", max_workspace_bytes=1000)
    with pytest.raises(qp.UnsupportedError, match=r"cublas: it needs a workspace of \d+ bytes"):
        qp.select(describe("NF4", "f16", 500, 64, 64), preference, device="sm_90")


@pytest.mark.parametrize(
    ("format", "element", "m", "sm"),
    [("NF4", "bf16", 1, 80), ("Q4_0", "f16", 16, 90), ("Q4_K", "bf16", 32, 80), ("IQ3_S", "f16", 1, 90)],
)
def test_tensor_core_ptx(format, element, m, sm):
    (text,) = checked_ptx(describe(format, element, m, 4096, 4096), qp.PlanPreference(variant="mma"), sm)
    assert f"mma.sync.aligned.m16n8k16.row.col.f32.{element}" in text
    assert ("griddepcontrol.wait" in text) == (sm == 90)


@pytest.mark.parametrize(("format", "m", "sm"), [("NF4", 1, 80), ("Q6_K", 4, 90)])
def test_dot_products_use_no_tensor_cores(format, m, sm):
    (text,) = checked_ptx(describe(format, "f32", m, 4096, 4096), qp.PlanPreference(variant="dot"), sm)
    assert "mma" not in text


@needs_gpu
@pytest.mark.parametrize("format", ["NF4", "Q4_K"])
@pytest.mark.parametrize("m", [1, 16, 40, 300])
def test_a_product_that_starts_early_waits_for_its_input(format, m):
    """Each reads the output of the one before, and overwrites that one's input."""
    desc = describe(format, "bf16", m, 4096, 4096)
    plan, inputs = qp.select(desc, device="cuda"), random_inputs(desc, bias=False)
    tensors = {name: to_torch(array, "cuda") for name, array in inputs.items()}
    first, results = tensors.pop("activation") * 2.0**-60, []
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda")
    for wait in (torch.cuda.synchronize, lambda: None):
        x, y = first.clone(), torch.empty_like(first)
        torch.cuda._sleep(20_000_000)  # so that all are queued before any starts
        for _ in range(8):
            plan.run(args_for(desc, activation=x, output=y, **tensors), workspace=workspace)
            x, y = y, x
            wait()
        results.append(x)
    assert results[0].isfinite().all()
    assert torch.equal(*results)
