"""The edges of the CPU's blocks, spans and registers, and the CPUs that this one can stand in for."""

import mmap
import os
import platform
import threading
from ctypes import CDLL, c_size_t, c_void_p

import numpy as np
import pytest

import quantplan as qp
from quantplan.reference.gemm import decoded_weight, truth
from quantplan_kernels.dsl.cpu.machine import cpu_has
from tests.ops.test_gemm import assert_keeps_guarantee, describe, one_hot, random_inputs
from tests.support.gemms import gemm_of, inputs_of
from tests.support.harness import args_for, assert_follows_reference, assert_same_bits, python, run

OURS = [qp.PlanPreference(variant=variant) for variant in ("dot", "tiled")]
S8 = {"activation_quantized": "s8"}
each_kernel = pytest.mark.parametrize("preference", OURS, ids=lambda preference: preference.variant)


@each_kernel
def test_the_last_of_each_block_span_and_register(preference):
    shapes = (5, 1, 32), (17, 95, 256 + 224), (33, 97, 1024 + 32), (128, 129, 64), (129, 208, 4096 + 32), (300, 17, 96)
    for desc in (describe("Q4_0", "bf16", *shape) for shape in shapes):
        inputs = random_inputs(desc)
        assert_keeps_guarantee(desc, "cpu", preference, inputs)
        assert_keeps_guarantee(desc, "cpu", preference, one_hot(desc, inputs))


@each_kernel
def test_bits_depend_on_neither_threads_nor_other_tokens(preference, monkeypatch):
    desc = describe("Q4_0", "bf16", 140, 1001, 1280)
    inputs, outputs = random_inputs(desc), []
    for threads in "137":
        monkeypatch.setenv("QUANTPLAN_NUM_THREADS", threads)
        outputs.append(run(desc, "cpu", preference, **inputs)["output"])
        assert_same_bits(outputs[-1], outputs[0])
    fewer = inputs | {"activation": inputs["activation"][101:]}
    assert_same_bits(
        run(describe("Q4_0", "bf16", 39, 1001, 1280), "cpu", preference, **fewer)["output"], outputs[0][101:]
    )


@pytest.mark.parametrize(("weight", "more"), [("Q4_0", S8), ("Q8_0", S8), ("u4", S8), ("nvfp4", S8), ("w8a8", {})])
def test_the_last_of_each_tile_span_and_block_in_s8(weight, more):
    for shape in (1, 1, 32), (3, 23, 2048 + 256 + 96), (131, 9, 4096):
        desc = gemm_of(weight, *shape, **more)
        assert qp.select(desc, device="cpu").sku.variant == "tiled" or (weight, desc.m <= 4) == ("w8a8", True)
        assert_follows_reference(desc, "cpu", OURS[1], **inputs_of(desc))


@pytest.mark.parametrize("format", ["Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_K"])
def test_s8_follows_the_rule_under_any_scales(format):
    """Random bytes hold NaN, infinite and subnormal scales. A row has its usual `row_scale`, or one far from that."""
    desc, rng = gemm_of(format, 2, 3000, 256, **S8), np.random.default_rng(0)
    inputs = inputs_of(desc)
    inputs["weight"] = rng.integers(0, 256, inputs["weight"].shape, np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(decoded_weight(desc, inputs["weight"]).reshape(desc.n, desc.k)).max(1)
        inputs["row_scale"] = np.nan_to_num(largest / 127, nan=1) * rng.choice(np.float32([1, -1, 1e-12, 64]), desc.n)
        assert_follows_reference(desc, "cpu", OURS[1], **inputs | {"bias": None})


def before_a_guard_page(array):
    """A copy, after whose last byte any access is a fault."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert CDLL(None).mprotect(c_void_p(pages.ctypes.data + size), c_size_t(mmap.PAGESIZE), 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    ("preference", "more"), [(OURS[0], {}), (OURS[1], {}), (OURS[1], S8)], ids=["dot", "tiled", "s8"]
)
@pytest.mark.parametrize("format", ["NF4", "Q4_0"])
def test_nothing_past_an_operand_is_touched_and_a_small_stack_serves(format, preference, more):
    desc = gemm_of(format, 5, 37, 256 + 96, **more)
    plan, inputs = qp.select(desc, preference, device="cpu"), inputs_of(desc)
    expected = run(desc, "cpu", preference, **inputs)["output"]
    assert truth(desc, **inputs).error(expected) <= plan.precision_guarantee.max_relative_error
    operands = {name: before_a_guard_page(one) for name, one in (inputs | {"output": np.zeros_like(expected)}).items()}
    workspace = before_a_guard_page(np.full(plan.workspace_size, 0xFF, np.uint8))
    usual = threading.stack_size(2**17)
    try:
        thread = threading.Thread(target=lambda: plan.run(args_for(desc, **operands), workspace=workspace))
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert_same_bits(operands["output"], expected)


def test_many_tokens_need_no_more_workspace_than_one_block_of_them():
    sizes = [
        qp.select(describe("Q4_0", "bf16", m, 64, 1024), OURS[1], device="cpu").workspace_size for m in (128, 5000)
    ]
    assert sizes[0] == sizes[1] < 128 * 1024 * 4 + 256


@pytest.mark.skipif(platform.machine() != "x86_64" or not cpu_has("avx2"), reason="runs the code of older x86 CPUs")
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c", ""], ids=["avx2", "sse2"])
def test_narrower_registers(features):
    script = """
import numpy as np, quantplan as qp
from quantplan.reference.gemm import truth
from quantplan.verification.findings import gemm_inputs
from quantplan.verification.running import outputs_of
floats = ("Q4_K", "dot", None, 1, 37, 4096 + 256), ("Q4_0", "tiled", None, 37, 101, 256 + 96)
for format, variant, codes, m, n, k in *floats, ("Q4_0", "tiled", "s8", 3, 37, 2048 + 96):
    desc = qp.GgufGemmDescriptor(format=format, element="f32", m=m, n=n, k=k, activation_quantized=codes)
    plan = qp.select(desc, qp.PlanPreference(variant=variant), device="cpu")
    inputs = gemm_inputs(np.random.default_rng(0), desc)
    error = truth(desc, **inputs).error(outputs_of(plan, inputs, {})["output"])
    assert error <= plan.precision_guarantee.max_relative_error, plan
print("kept")
"""
    assert python(script, env=os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}) == "kept\n"
