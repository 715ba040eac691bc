"""What a server needs of a GEMM: any number of rows, row strides, and kernels that are ready beforehand."""

import pickle

import pytest
import torch

import quantplan as qp
from quantplan.interop import devices
from quantplan.reference.gemm import truth
from quantplan.runtime import cache, cuda
from quantplan.runtime.launch import launches_in
from tests.ops.test_gemm import describe, random_inputs
from tests.support.frameworks import to_numpy, to_torch
from tests.support.harness import args_for, assert_same_bits, variants


def multiply(plan, inputs, output):
    workspace = torch.full((plan.workspace_size,), 0xFF, dtype=torch.uint8, device=output.device)
    plan.run(args_for(plan.descriptor, **inputs, output=output), workspace=workspace)
    return to_numpy(output.contiguous())


def on(device, arrays):
    return {name: to_torch(array, device) for name, array in arrays.items()}


def nans(*shape, device):
    return torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)


def test_a_variable_plan_runs_any_number_of_rows_and_loads_nothing(device):
    desc = describe("Q4_0", "bf16", 300, 4100, 1056, variable_m=True)
    plan, arrays = qp.select(desc, device=device), random_inputs(desc)
    inputs, loaded = on(device, arrays), len(cache._loaded)
    for m in (0, 1, 2, 5, 16, 17, 33, 65, 128, 129, 257, 300):
        output = multiply(plan, inputs | {"activation": inputs["activation"][:m]}, nans(m, 4100, device=device))
        fixed = qp.select(desc.model_copy(update={"m": m, "variable_m": False}), device=device)
        error = truth(desc, **arrays | {"activation": arrays["activation"][:m]}).error(output)
        assert error <= fixed.precision_guarantee.max_relative_error
        assert not m or fixed.sku in plan.skus
    assert len(cache._loaded) == loaded
    assert pickle.loads(pickle.dumps(plan)).skus == plan.skus


@pytest.mark.parametrize("card", ["sm_80", "sm_89", "sm_90", "sm_100"])
@pytest.mark.parametrize("limit", [None, 0, 2**24])
def test_a_variable_plan_covers_every_fixed_one(card, limit):
    preference = qp.PlanPreference(max_workspace_bytes=limit)
    for format, element, n, k in [("NF4", "bf16", 17408, 5120), ("Q6_K", "f16", 1000, 512), ("NF4", "f32", 512, 77)]:
        plan = qp.select(describe(format, element, 1500, n, k, variable_m=True), preference, device=card)
        for m in (*range(1, 70, 3), *range(70, 1501, 55)):
            fixed = qp.select(describe(format, element, m, n, k), preference, device=card)
            assert fixed.sku in plan.skus
            assert fixed.workspace_size <= plan.workspace_size
            assert fixed.precision_guarantee.max_relative_error <= plan.precision_guarantee.max_relative_error


def test_too_many_rows_and_overlapping_rows_are_refused(device):
    desc = describe("Q4_0", "bf16", 4, 70, 288, variable_m=True)
    plan, inputs = qp.select(desc, device=device), on(device, random_inputs(desc))
    x, output = inputs["activation"], nans(5, 70, device=device)
    for activation, rows, error, message in [
        (torch.cat([x, x[:1]]), output, qp.InvalidProblemError, "activation: expected at most 4 rows, got 5"),
        (x, output, qp.InvalidProblemError, r"output: expected shape \(4, 70\)"),
        (x, output.as_strided((4, 70), (69, 1)), qp.UnsupportedError, "output: expected dense rows"),
        (x.as_strided((4, 288), (0, 1)), output[:4], qp.UnsupportedError, "activation: expected dense rows"),
    ]:
        with pytest.raises(error, match=message):
            multiply(plan, inputs | {"activation": activation}, rows)
    assert output.isnan().all()


@pytest.mark.parametrize("m", [5, 70])
def test_row_strides_in_every_candidate(device, m):
    desc = describe("Q4_0", "bf16", m, 70, 288)
    arrays = random_inputs(desc)
    inputs = on(device, arrays)
    for preference in variants(desc, device):
        plan = qp.select(desc, preference, device=device)
        dense = multiply(plan, inputs, nans(m, 70, device=device))
        for gap in (1, 2, 8, 3000):
            wide, result = nans(m, 288 + gap, device=device), nans(m, 70 + gap, device=device)
            wide[:, :288] = inputs["activation"]
            output = multiply(plan, inputs | {"activation": wide[:, :288]}, result[:, :70])
            assert truth(desc, **arrays).error(output) <= plan.precision_guarantee.max_relative_error, (plan, gap)
            assert result[:, 70:].isnan().all()
            if plan.precision_guarantee.bit_stable_at_any_address:
                assert_same_bits(output, dense)


@pytest.mark.parametrize(("sm", "sm_counts"), [(86, [28, 82, 84]), (90, [78, 114, 132])])
def test_warming_an_architecture_serves_all_its_cards(sm, sm_counts, monkeypatch):
    warmed = set()
    monkeypatch.setattr(cuda, "cubin", lambda recipe, *others: warmed.add(recipe))
    typical = devices.open_device(f"sm_{sm}")
    for m, n in [(1, 4096), (16, 14336), (40, 6144), (200, 17408)]:
        desc = describe("NF4", "bf16", m, n, 4096)
        qp.select(desc, device=f"sm_{sm}")._compile_for_the_cache()
        for sm_count in sm_counts:
            with monkeypatch.context() as patch:
                patch.setattr(
                    "quantplan.core.plan.open_device", lambda name, count=sm_count: typical._replace(sm_count=count)
                )
                steps = qp.Nf4GemmPlan(desc, None, f"sm_{sm}")._program.launches
            assert {launch.recipe for launch in launches_in(steps)} <= warmed


def test_a_run_with_no_workspace_is_refused_and_a_preference_does_without(device):
    desc = describe("NF4", "bf16", 100, 14336, 1024)
    arrays, plan = random_inputs(desc), qp.select(desc, device=device)
    args = args_for(desc, **on(device, arrays), output=nans(100, 14336, device=device))
    with pytest.raises(qp.WorkspaceTooSmallError):
        plan.run(args)
    assert args.output.isnan().all()
    (plan := qp.select(desc, qp.PlanPreference(max_workspace_bytes=0), device=device)).run(args)
    assert truth(desc, **arrays).error(to_numpy(args.output)) <= plan.precision_guarantee.max_relative_error


def test_a_variable_plan_needs_its_workspace_for_any_number_of_rows(device):
    desc = describe("Q4_0", "bf16", 64, 4096, 4096, variable_m=True)
    plan, inputs = qp.select(desc, device=device), on(device, random_inputs(desc))
    args = args_for(desc, **inputs | {"activation": inputs["activation"][:1]}, output=nans(1, 4096, device=device))
    with pytest.raises(qp.WorkspaceTooSmallError):
        plan.run(args)


@pytest.mark.parametrize("variant", ["wgmma", "cublas"])
def test_a_variable_plan_can_be_pinned(variant):
    desc = describe("NF4", "bf16", 512, 4096, 4096, variable_m=True)
    assert {sku.variant for sku in qp.select(desc, qp.PlanPreference(variant=variant), device="sm_90").skus} == {
        variant
    }


@pytest.mark.parametrize(
    ("card", "m", "n", "k", "limit"), [("sm_80", 256, 1024, 4104, 2**22), ("sm_90", 4096, 4096, 4100, 2**20)]
)
def test_ragged_rows_in_little_workspace_round_no_weight(card, m, n, k, limit):
    plan = qp.select(describe("NF4", "f16", m, n, k), qp.PlanPreference(max_workspace_bytes=limit), device=card)
    assert plan.precision_guarantee.max_relative_error == 0.00059


@pytest.mark.parametrize("card", ["cpu", "sm_80", "sm_90"])
@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_the_gradient_through_a_large_head_fits_the_functions_workspace(card, element):
    desc = describe("Q4_K", element, 2048, 2**19, 2560, transposed=True)
    assert qp.select(desc, qp.PlanPreference(max_workspace_bytes=2**28), device=card).workspace_size <= 2**28
