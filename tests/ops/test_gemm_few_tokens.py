"""The GPU's kernel for a few tokens: every way in which it cuts up a problem, and its early start."""

import numpy as np
import pytest
import torch

import quantplan as qp
from quantplan.core.op import op_of
from quantplan.core.selection import SelectContext
from quantplan.interop.devices import open_device
from quantplan.ops.gemm.heuristics import few_tokens
from quantplan.reference.gemm import truth
from quantplan.verification.running import outputs_of
from tests.support.frameworks import to_torch
from tests.support.gemms import UNBLOCKED, gemm_of, inputs_of
from tests.support.harness import args_for, assert_same_bits, needs_gpu, run
from tests.support.ptx import checked_ptx
from tests.support.weights import GGUF_FORMATS

MMA, OLDER = qp.PlanPreference(variant="mma"), qp.PlanPreference(variant="mma", allow_sm90a=False)
both = pytest.mark.parametrize("preference", [MMA, OLDER], ids=["newest", "sm_80"])


def choices_for(desc, preference, device):
    return [*few_tokens.choices(op_of(desc).make_problem(desc, SelectContext(open_device(device), preference)).largest)]


@needs_gpu
@both
@pytest.mark.parametrize(
    ("weight", "m", "k"),
    [
        ("u4", 1, 4096),
        ("nvfp4", 2, 2080),
        ("Q8_0", 2, 800),
        ("Q4_K", 1, 768),
        ("Q6_K", 5, 2304),
        ("NF4", 13, 2080),
        ("mxfp4", 70, 2880),
    ],
)
def test_every_tiling(weight, m, k, preference, monkeypatch):
    desc = gemm_of(weight, m, 9001, k)
    inputs, choices = inputs_of(desc), choices_for(desc, preference, "cuda:0")
    expected = truth(desc, **inputs)
    assert len(choices) > 2
    for choice in choices:
        monkeypatch.setattr(few_tokens, "choose", lambda problem, choice=choice: choice)
        plan = op_of(desc).plan(desc, preference, "cuda:0")
        first, moved = (outputs_of(plan, inputs, offsets)["output"] for offsets in ({}, dict.fromkeys(inputs, 1)))
        assert expected.error(first) <= plan.precision_guarantee.max_relative_error, choice
        assert_same_bits(moved, first, str(choice))


@needs_gpu
@pytest.mark.parametrize("ahead", ["a quantizer", "itself"])
def test_a_weight_that_the_kernel_ahead_writes_is_read_rightly(ahead):
    """The kernel ahead lets this one start at once, and writes the weight, or its scales, as its last act."""
    desc, stream = gemm_of("s8", 1, 4096, 4096, scale_element="bf16"), torch.cuda.Stream()
    plan, inputs = (
        qp.select(desc, MMA, device="cuda"),
        {name: to_torch(one, "cuda") for name, one in inputs_of(desc).items()},
    )
    output, floats = torch.empty(1, 4096, dtype=torch.bfloat16, device="cuda"), torch.randn(4096, 4096, device="cuda")
    if ahead == "itself":
        scale, source = inputs["scale"].view(1, -1), inputs | {"scale": inputs["scale"].clone()}
        written, writer, its_args = scale, plan, args_for(desc, **source, output=scale)
    else:
        writer = qp.select(qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=(4096, 4096)), device="cuda")
        written, its_args = inputs["weight"], qp.QuantizeArgs(input=floats, scale=0.03, output=inputs["weight"])
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph, stream=stream):
        written.zero_()
        writer.run(its_args)
        plan.run(args_for(desc, **inputs, output=output))
    for _ in range(20):
        graph.replay()
        results.append(output.clone())
    torch.cuda.synchronize()
    plan.run(args_for(desc, **inputs, output=output))
    assert all(torch.equal(one, output) for one in results)
    assert not torch.equal(output[0], inputs["bias"])


@pytest.mark.parametrize("m", [1, 40])
def test_the_promise_of_a_constant_weight_changes_no_bit_of_a_kernel(device, m):
    desc = gemm_of("u4", m, 300, 1024)
    preference, inputs = MMA if device == "cuda" else None, inputs_of(desc)
    promised = run(desc.model_copy(update={"constant_weight": True}), device, preference, **inputs)["output"]
    assert_same_bits(promised, run(desc, device, preference, **inputs)["output"])


@pytest.mark.parametrize("card", ["sm_80", "sm_86", "sm_90", "sm_120"])
def test_every_format_has_a_tiling_within_shared_memory(card):
    rng = np.random.default_rng(0)
    for weight in (*UNBLOCKED, *GGUF_FORMATS):
        for m in (1, 8, 16, 32, 100):
            desc = gemm_of(weight, m, int(rng.integers(1, 40000)), 768 * int(rng.integers(1, 20)))
            (launch,) = qp.select(desc, MMA, device=card)._program.launches
            assert launch.shared_bytes <= open_device(card).shared_bytes


@pytest.mark.parametrize(
    ("sm", "more"), [(90, {"gated": "swiglu"}), (86, {"experts": 4, "top_k": 2, "sum_experts": True})]
)
def test_it_compiles(sm, more):
    (text,) = checked_ptx(gemm_of("u4", 1, 4096, 4096, **more), MMA, sm)
    assert ("cp.async.bulk.tensor" in text) == (sm == 90)
