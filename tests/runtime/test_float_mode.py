"""A caller's float mode reaches no result, and no kernel in the cache."""

import ctypes
import os
import platform
import re

import numpy as np
import pytest
import torch
from llvmlite import binding, ir

import quantplan as qp
from quantplan import functional as F
from quantplan_kernels.dsl.cpu import machine, primitives
from quantplan_kernels.dsl.lanes import writing_to
from tests.support.harness import assert_same_bits, python

pytestmark = pytest.mark.skipif(not torch.set_flush_denormal(False), reason="this CPU has no flush-to-zero mode")


def flushing(function):
    torch.set_flush_denormal(True)
    try:
        result = function()
        assert np.float32(2e-38) / np.float32(4) == 0, "the caller's mode must stay on"
        return result
    finally:
        torch.set_flush_denormal(False)


def test_a_kernel_compiled_under_flush_to_zero_is_right_then_and_later(tmp_path):
    encode = "import numpy as np, quantplan as qp; print(*set(qp.functional.nf4_quantize(np.zeros(64, 'f4')).codes))"
    env = os.environ | {"QUANTPLAN_CACHE_DIR": str(tmp_path)}
    scripts = f"import torch; torch.set_flush_denormal(True); {encode}", encode
    assert [python(script, env=env).strip() for script in scripts] == ["119", "119"]


def test_a_subnormal_number_keeps_its_value():
    x, tiny = np.full(4, -1, "f4"), 3 * 2.0**-149
    scaled, sloped = flushing(
        lambda: (F.dequantize(x.astype("i1"), tiny), F.unary(x, kind="leaky_relu", params=[2 * tiny]))
    )
    assert_same_bits(scaled, x * np.float32(tiny))
    assert_same_bits(sloped, x * np.float32(2 * tiny))


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="names glibc's constant")
def test_a_number_is_rounded_to_nearest_whatever_the_callers_rounding():
    codes, libc, downward = np.ones(4, "i1"), ctypes.CDLL(None), 0x400
    assert F.dequantize(codes, 1.0)[0] == 1
    libc.fesetround(downward)
    try:
        values, mode = F.dequantize(codes, 1.1000000123), libc.fegetround()
    finally:
        libc.fesetround(0)
    assert (values[0], mode) == (np.float32(1.1000000123), downward)


def test_a_librarys_step_keeps_subnormals_too():
    weight, x = F.nf4_quantize(np.ones((8, 64), "f4")), np.full((4, 64), 2.0**-140, "f4")
    desc = qp.Nf4GemmDescriptor(element="f32", m=4, n=8, k=64)
    lines = qp.select(desc, device="cpu").explain().splitlines()[1:]
    for variant in (line.split()[0] for line in lines if "chosen" in line or "would serve" in line):
        y = flushing(lambda name=variant: F.nf4_gemm(x, *weight, preference=qp.PlanPreference(variant=name)))
        assert (y == 2.0**-134).all(), variant


def test_a_kernel_for_arm_clears_its_control_register_and_puts_it_back(monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    arm = machine.Cpu("aarch64-unknown-linux-gnu", "generic", "")
    try:
        target = binding.Target.from_triple(arm.triple).create_target_machine(arm.name)
    except RuntimeError:
        pytest.skip("this LLVM cannot compile for Arm")
    monkeypatch.setattr(primitives, "host_cpu", lambda: arm)
    kernel = ir.Function(module := ir.Module(), ir.FunctionType(ir.VoidType(), []), "kernel")
    with writing_to(code := ir.IRBuilder(kernel.append_basic_block())):
        primitives.swap_float_mode(primitives.swap_float_mode())
        code.ret_void()
    text = target.emit_assembly(binding.parse_assembly(str(module)))
    assert re.search(r"(?s)mrs\s+(x\d+), FPCR.*msr\s+FPCR, xzr.*msr\s+FPCR, \1", text), text
