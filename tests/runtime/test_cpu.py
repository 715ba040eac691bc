import os
import platform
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
def test_threads_follow_the_affinity(monkeypatch, tmp_path):
    monkeypatch.delenv("QUANTPLAN_NUM_THREADS", raising=False)
    monkeypatch.setattr("quantplan.runtime.threads._CGROUP", tmp_path, raising=False)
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
    x, codes = np.full(1 << 22, 3, qp.interop.elements.TRAITS[element].dtype), np.zeros(1 << 22, np.int8)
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


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_threads_follow_a_containers_quota(files, threads, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("QUANTPLAN_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr("quantplan.runtime.threads._CGROUP", tmp_path, raising=False)
    assert thread_count() == threads


def test_nothing_is_written_after_an_interrupted_run_has_raised():
    """In the later rounds the alarm rings every 2 ms for as long as the run lasts, like an impatient user."""
    script = """
import signal, time, numpy as np, quantplan as qp
x, y = np.ones(1 << 25, "f4"), np.zeros(1 << 25, "f4")
plan = qp.select(qp.UnaryDescriptor(kind="gelu", element="f32", shape=x.shape), device="cpu")
args = qp.UnaryArgs(x=x, y=y)
plan.run(args)
def interrupt(number, frame):
    if frame.f_code.co_filename.endswith(("threads.py", "cpu.py")):
        raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
for again in (0, 0, 0.002, 0.002):
    y[:] = 0
    signal.setitimer(signal.ITIMER_REAL, 0.003, again)
    try:
        plan.run(args)
    except KeyboardInterrupt:
        written = np.count_nonzero(y[::4096])
        signal.setitimer(signal.ITIMER_REAL, 0)
        time.sleep(0.1)
        print(np.count_nonzero(y[::4096]) - written)
signal.setitimer(signal.ITIMER_REAL, 0)
plan.run(args)
print(np.count_nonzero(y == 0))
"""
    *written_late, left_out = python(script, env=os.environ | {"QUANTPLAN_NUM_THREADS": "3"}).split()
    assert set(written_late) == {left_out} == {"0"}


def test_a_second_ctrl_c_that_is_pending_as_the_first_is_raised_does_not_cut_the_wait_short():
    """The helper goes on pressing it while the caller waits."""
    script = """
import _thread, functools, operator, signal, threading, time
from quantplan.runtime.threads import share_out
started, done, main = threading.Event(), [], threading.get_ident()
def interrupt(number, frame):
    if frame.f_code.co_filename.endswith("threads.py"):
        raise KeyboardInterrupt
def task(start, stop):
    if threading.get_ident() == main:
        started.wait()
        [*map(operator.call, [_thread.interrupt_main, functools.partial(signal.default_int_handler, 2, None)])]
    started.set()
    for _ in range(10):
        time.sleep(0.02)
        signal.pthread_kill(main, signal.SIGINT)
    done.append(start)
signal.signal(signal.SIGINT, interrupt)
try:
    share_out(task, 2, 2)
except KeyboardInterrupt:
    print(len(done))
"""
    assert python(script, env=os.environ | {"QUANTPLAN_NUM_THREADS": "2"}).strip() == "1"


@pytest.mark.parametrize("busy", ["select", "build_a_descriptor"])
def test_a_child_forked_while_another_thread_is_halfway_does_not_hang(busy):
    script = """
import os, signal, sys, threading, time, typing, pydantic, quantplan as qp
halfway = threading.Event()
def dawdle():
    if threading.current_thread() is other and not halfway.is_set():
        halfway.set()
        time.sleep(0.3)
def select(size=1):
    return qp.select(qp.UnaryDescriptor(kind="neg", element="f32", shape=(size,)), device="cpu")
def build_a_descriptor():
    class Slow(qp.PlanPreference):
        field: typing.Annotated[int, pydantic.GetPydanticSchema(lambda kind, make: dawdle() or make(kind))] = 0
    Slow()
qp.Operand.nbytes = property(lambda operand, size=qp.Operand.nbytes.fget: dawdle() or size(operand))
other = threading.Thread(target=globals()[sys.argv[1]])
other.start()
assert halfway.wait(60)
if not os.fork():
    signal.alarm(30)
    os._exit(select(2).cost.bytes_moved)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(script, busy).strip() == "16"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 CPUs")
@pytest.mark.parametrize("cpu", ["sandybridge", "x86-64"])
def test_a_cpu_that_leaves_fma_or_rounding_to_libm(cpu):
    script = """
import numpy as np, quantplan as qp
print(*qp.functional.unary(np.linspace(-4, 4, 41, dtype="f4"), kind="gelu").view("u4"))
"""
    expected = qp.functional.unary(np.linspace(-4, 4, 41, dtype="f4"), kind="gelu")
    found = np.array(python(script, env=os.environ | {"NUMBA_CPU_NAME": cpu}).split(), "u4")
    assert_same_bits(found.view("f4"), expected)
