"""A green context has some of a GPU's SMs, and a default stream that does not wait for the primary context's."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch.cuda import green_contexts

import quantplan as qp
from quantplan.reference.gemm import plausible_weight
from tests.runtime.test_cuda import DESC, LONG_JOB_CYCLES, Exported
from tests.support.frameworks import to_torch
from tests.support.harness import args_for, needs_gpu, variants

pytestmark = needs_gpu


@pytest.fixture(scope="module")
def green():
    if not green_contexts.SUPPORTED:
        pytest.skip("needs a torch that has green contexts")
    torch.cuda.synchronize()
    return green_contexts.GreenContext.create(num_sms=16, device_id=0)


@contextmanager
def within(green):
    torch.cuda.synchronize()
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()
        torch.cuda.synchronize()


def after_a_long_job(target, source, run, output):
    """What torch reads of the output, when it writes the input late and the host waits for nothing."""
    seen = torch.empty_like(output)
    torch.cuda._sleep(LONG_JOB_CYCLES // 10)
    target.copy_(source)
    run()
    return seen.copy_(output)


@pytest.mark.parametrize("route", ["default stream", "side stream", "exported to a side stream", "selected within"])
def test_launches_keep_their_order_with_torchs(green, route):
    x, late = torch.zeros(DESC.shape, device="cuda"), torch.full(DESC.shape, 5.0, device="cuda")
    codes, side, default = torch.zeros_like(x, dtype=torch.int8), torch.cuda.Stream(), torch.cuda.default_stream()
    plan, args = qp.select(DESC, device="cuda"), qp.QuantizeArgs(input=x, scale=0.5, output=codes)

    def run():
        if route != "exported to a side stream":
            return plan.run(args)
        plan.run(qp.QuantizeArgs(input=Exported(x, default), scale=0.5, output=codes), stream=side)
        return default.wait_stream(side)

    with within(green), torch.cuda.stream(side if route == "side stream" else default):
        if route == "selected within":
            plan = qp.select(DESC.model_copy(update={"quantized": "u8", "q_max": 99}), device="cuda")
            args = qp.QuantizeArgs(input=x, scale=0.5, output=codes.view(torch.uint8))
        after_a_long_job(x, x, run, codes)  # a kernel's first launch may wait for the whole GPU
        seen = after_a_long_job(x, late, run, codes)
    assert (seen == 10).all()


@pytest.mark.parametrize("m", [1, 40, 600])
def test_each_gemm_on_fewer_sms_than_it_was_planned_for(green, m):
    """Among them are cuBLAS, clusters, TMA, and CTAs that wait for others' partial sums."""
    desc = qp.Nf4GemmDescriptor(element="bf16", m=m, n=2048, k=4096)
    inputs = {name: to_torch(one, "cuda") for name, one in plausible_weight(desc, np.random.default_rng(0)).items()}
    inputs["activation"] = torch.randn(m, 4096, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()
    late, output = inputs["activation"].clone(), torch.empty(m, 2048, dtype=torch.bfloat16, device="cuda")
    for preference in variants(desc, "cuda"):
        plan = qp.select(desc, preference, device="cuda")
        workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda")
        run = partial(plan.run, args_for(desc, **inputs, output=output), workspace=workspace)
        expected = after_a_long_job(inputs["activation"], late, run, output)
        with within(green):
            after_a_long_job(inputs["activation"], torch.zeros_like(late), run, output)
            seen = after_a_long_job(inputs["activation"], late, run, output)
        if preference.variant == "cublas":  # which may choose its kernel by the number of SMs
            assert (seen - expected).float().norm() < 2**-8 * expected.float().norm()
        else:
            assert torch.equal(seen, expected), preference
