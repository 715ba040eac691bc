import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import quantplan as qp
from quantplan.reference import evaluate
from quantplan.runtime.threads import thread_count
from quantplan.verification import samples
from tests.support.harness import assert_follows_reference, assert_same_bits, python, run

DESC = qp.QuantizeDescriptor(kind="per_token", element="f32", shape=(1001, 1022), quantized="s4")
INPUTS = samples.exact_inputs(np.random.default_rng(0), DESC)


@pytest.mark.parametrize("threads", ["1", "2", "7"])
def test_results_do_not_depend_on_the_number_of_threads(monkeypatch, threads):
    monkeypatch.setenv("QUANTPLAN_NUM_THREADS", threads)
    assert thread_count() == int(threads)
    assert_follows_reference(DESC, "cpu", **INPUTS)


@pytest.mark.parametrize("threads", ["0", "-1", "many"])
def test_a_bad_number_of_threads(monkeypatch, threads):
    monkeypatch.setenv("QUANTPLAN_NUM_THREADS", threads)
    with pytest.raises(qp.InvalidProblemError, match="QUANTPLAN_NUM_THREADS"):
        run(DESC, "cpu", **INPUTS)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_threads_follow_the_affinity(monkeypatch):
    monkeypatch.delenv("QUANTPLAN_NUM_THREADS", raising=False)
    cores = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(cores)})
        assert thread_count() == 1
    finally:
        os.sched_setaffinity(0, cores)
    assert thread_count() == len(cores)


def test_many_threads_share_a_plan(device):
    expected = evaluate(DESC, **INPUTS)["output"]
    with ThreadPoolExecutor(8) as pool:
        for outputs in pool.map(lambda _: run(DESC, device, **INPUTS), range(32)):
            assert_same_bits(outputs["output"], expected)


def test_a_forked_child_runs_and_compiles_while_the_parent_is_busy():
    script = """
import os, sys, threading, numpy as np, quantplan as qp

def work(element="f32"):
    x, codes = np.full(1 << 22, 3, qp.elements.TRAITS[element].dtype), np.zeros(1 << 22, np.int8)
    plan = qp.select(qp.QuantizeDescriptor(kind="per_tensor", element=element, shape=x.shape), device="cpu")
    plan.run(qp.QuantizeArgs(input=x, scale=0.5, output=codes))
    return (codes == 6).all()

work()
busy = threading.Thread(target=lambda: [work(element) for element in ["f64"] + ["f32"] * 20])
busy.start()
if not os.fork():
    os._exit(0 if work() and work("f16") and threading.active_count() == 3 else 1)
print(os.wait()[1], "cuda.bindings" in sys.modules)
"""
    assert python(script, env=os.environ | {"QUANTPLAN_NUM_THREADS": "3"}).split() == ["0", "False"]


def test_flush_to_zero_in_the_calling_thread_changes_nothing_and_stays_on():
    desc = qp.DequantizeBackwardDescriptor(kind="per_tensor", element="f32", shape=(40,))
    tiny = np.arange(1, 41, dtype=np.uint32)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU has no flush-to-zero mode")
    try:
        doubled = run(desc, "cpu", d_output=tiny.view(np.float32), scale=2)["d_input"]
        flushed = tiny.view(np.float32) * 2
    finally:
        torch.set_flush_denormal(False)
    assert doubled.view(np.uint32).tolist() == (2 * tiny).tolist()
    assert not flushed.any()


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_a_kernel_loads_into_an_address_space_full_of_holes():
    """CUDA leaves one so. A kernel's code and its constants must not end up in holes that are far apart."""
    script = """
import ctypes, mmap, numpy as np, quantplan as qp
from ctypes import c_int, c_long, c_size_t, c_void_p
x, libc = np.arange(40, dtype="f4"), ctypes.CDLL(None)
libc.mmap.restype, libc.mmap.argtypes = c_void_p, [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
def reserve(size):
    return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
qp.functional.unary(x, kind="neg")
wall = reserve(2**38)
for power in range(34, 11, -1):
    while reserve(2**power) > wall:
        pass
for hole in range(wall + 2**32, wall + 2**38, 2**32):
    libc.munmap(c_void_p(hole), c_size_t(mmap.PAGESIZE))
print(qp.functional.fake_quantize(x, 2.0).sum())
"""
    assert qp.functional.fake_quantize(np.arange(40, dtype="f4"), 2.0).sum() == float(python(script)) == 780
