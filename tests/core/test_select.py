import itertools
import pickle

import numpy as np
import pytest
import torch

import quantplan as qp
from tests.ops.test_affine import CODES, DIVISIONS, OPS, PROBLEMS, describe, kernel_problem
from tests.support.harness import FLOATS, HAS_GPU, python

DESC = qp.QuantizeDescriptor(kind="per_channel", element="bf16", shape=(64, 96), axis=0, quantized="s4")


def test_a_plan_says_what_it_needs_and_promises(device):
    plan = qp.select(DESC, device=device)
    assert type(plan) is qp.QuantizePlan
    assert dict(plan.operands) == {
        "input": qp.Operand((64, 96), "bf16", "input"),
        "scale": qp.Operand((64,), "f32", "input"),
        "zero_point": qp.Operand((64,), "i32", "input", optional=True),
        "output": qp.Operand((64, 48), "u8", "output"),
    }
    assert plan.cost.bytes_moved == 64 * (96 * 2 + 4 + 48)
    assert (plan.sku.op, plan.sku.element, plan.sku.aux_element, plan.sku.backend) == ("quantize", "bf16", "s4", device)
    assert (plan.precision_guarantee.max_ulp, plan.precision_guarantee.math_precision, plan.workspace_size) == (
        0,
        "f32",
        0,
    )


def test_an_f64_plan_says_f64():
    guarantee = qp.select(DESC.model_copy(update={"element": "f64"}), device="sm_80").precision_guarantee
    assert (guarantee.math_precision, guarantee.accumulator) == ("f64", "f64")


LOOKUPS = PROBLEMS | {"ragged": {"kind": "per_token", "shape": (700, 9)}, "wide_ragged": PROBLEMS["ragged"]}


@pytest.mark.parametrize("variant", LOOKUPS)
def test_the_cheapest_lookup_wins_and_every_other_has_a_reason(variant):
    plan = qp.select(describe("Quantize", element="bf16", **LOOKUPS[variant]), device="sm_90")
    verdicts = {line.split()[0]: line.split("): ")[1] for line in plan.explain().splitlines()[1:]}
    assert plan.sku.variant == variant
    assert verdicts.keys() == LOOKUPS.keys()
    assert [name for name, verdict in verdicts.items() if verdict == "chosen"] == [variant]


def test_two_kernels_never_share_an_id():
    recipes = {}
    for op, variant, narrow, element, quantized, division, arch in itertools.product(
        OPS, PROBLEMS, [False, True], FLOATS, CODES, DIVISIONS, ["sm_80", "sm_90"]
    ):
        problem = kernel_problem(op, variant, narrow, element=element, quantized=quantized, division=division)
        plan = qp.select(*problem, device=arch)
        kernel = plan.sku, plan._program.launches[0].recipe
        assert recipes.setdefault(plan.sku.id, kernel) == kernel


@pytest.mark.parametrize(
    ("arch", "allow", "expected"),
    [("sm_80", True, "sm_80"), ("sm_86", True, "sm_80"), ("sm_90a", True, "sm_89"), ("sm_90", False, "sm_80")],
)
def test_fp8_uses_newer_instructions_only_where_allowed(arch, allow, expected):
    desc = DESC.model_copy(update={"quantized": "fp8e4m3"})
    assert qp.select(desc, qp.PlanPreference(allow_sm90a=allow), device=arch).sku.arch == expected


@pytest.mark.parametrize(
    ("preference", "device", "message"),
    [
        ({"variant": "columns"}, "sm_90", "columns: neighbours share a scale"),
        ({"variant": "warp9"}, "cpu", "pins the variant 'warp9'"),
        ({"prefer_backend": "cpu"}, "sm_90", "the preference is cpu"),
        ({"prefer_backend": "cuda"}, "cpu", "the preference is cuda"),
        ({}, "sm_75", "need 8.0 or later"),
        ({}, "cuda:99", "there is no cuda:99" if HAS_GPU else "install|nvidia-smi"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(preference, device, message):
    with pytest.raises(qp.UnsupportedError, match=message):
        qp.select(DESC, qp.PlanPreference(**preference), device=device)


@pytest.mark.parametrize("device", ["gpu", "cuda:-1", "mps", "", 0, None, torch.device("meta")])
def test_unknown_devices(device):
    with pytest.raises(qp.InvalidProblemError, match="device: expected"):
        qp.select(DESC, device=device)


def test_arguments_of_the_wrong_type():
    with pytest.raises(qp.InvalidProblemError, match="expected a descriptor, got dict"):
        qp.select(DESC.model_dump(), device="cpu")
    with pytest.raises(qp.InvalidProblemError, match="expected a descriptor for DequantizePlan"):
        qp.DequantizePlan.select(DESC, device="cpu")
    with pytest.raises(qp.InvalidProblemError, match="expected a PlanPreference"):
        qp.select(DESC, "cpu", device="cpu")


def test_arrays_name_their_device():
    devices = np.zeros(1).device, torch.zeros(1).device, "CPU"
    assert {qp.QuantizePlan.select(DESC, device=device).device for device in devices} == {"cpu"}


def test_plans_are_immutable_and_pickle(device):
    plan = qp.select(DESC, qp.PlanPreference(variant="gather"), device=device)
    copy = pickle.loads(pickle.dumps(plan))
    assert (copy.sku, copy.descriptor, copy.device) == (plan.sku, DESC, plan.device)
    with pytest.raises(AttributeError, match="immutable"):
        plan.workspace_size = 1
    with pytest.raises(TypeError):
        plan.operands["input"] = None


def test_a_plan_for_an_architecture_imports_no_compiler_and_cannot_run():
    script = """
import sys, quantplan as qp
plan = qp.select(qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=(4,)), device="sm_90")
plan.explain()
try:
    plan.run(qp.QuantizeArgs(input=None, scale=1, output=None))
except qp.UnsupportedError as error:
    print(error, sorted({"numba", "torch", "cuda.bindings"} & set(sys.modules)))
"""
    assert python(script).strip() == 'a plan for sm_90 can only be inspected: select for "cuda" to run one []'
