"""What only a GPU can show: streams, graphs, contexts, other frameworks' arrays and huge tensors."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import quantplan as qp
from quantplan.runtime import driver
from tests.support.frameworks import OnlyDlpack
from tests.support.harness import needs_gpu, python

pytestmark = needs_gpu

DESC = qp.QuantizeDescriptor(kind="per_tensor", element="f32", shape=(1 << 16,))
LONG_JOB_CYCLES = 2_000_000_000


@pytest.fixture
def plan():
    return qp.select(DESC, device="cuda")


@pytest.fixture
def args():
    x = torch.full(DESC.shape, 3.0, device="cuda")
    args = qp.QuantizeArgs(
        input=x, scale=torch.full((1,), 0.5, device="cuda"), output=torch.zeros_like(x, dtype=torch.int8)
    )
    torch.cuda.synchronize()
    return args


@pytest.mark.parametrize("named", ["current", "torch", "handle", "accelerator"])
def test_a_side_stream_keeps_its_order_with_no_host_wait(plan, args, named):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG_JOB_CYCLES)
        args.input.fill_(5)
        if named == "current":
            plan.run(args)
        streams = {"torch": side, "handle": side.cuda_stream, "accelerator": torch.accelerator.current_stream()}
    if named != "current":
        plan.run(args, stream=streams[named])
    assert not side.query()
    side.synchronize()
    assert (args.output == 10).all()


class Exported:
    """A tensor as another library's array, whose writes are queued on `stream`."""

    def __init__(self, tensor, stream):
        self.tensor, self.stream = tensor, stream

    @property
    def __cuda_array_interface__(self):
        return {**self.tensor.__cuda_array_interface__, "version": 3, "stream": self.stream.cuda_stream or 1}


@pytest.mark.parametrize(("writes", "reads"), [("side", "side"), ("side", "default"), ("default", "side")])
def test_our_stream_waits_for_the_one_that_an_array_names_and_the_host_does_not(plan, args, writes, reads):
    producer, ours = (torch.cuda.Stream() if one == "side" else torch.cuda.default_stream() for one in (writes, reads))
    exported = qp.QuantizeArgs(input=Exported(args.input, producer), scale=args.scale, output=args.output)
    plan.run(exported, stream=ours)  # a kernel's first launch may wait for the whole GPU
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(LONG_JOB_CYCLES)
        args.input.fill_(5)
    plan.run(exported, stream=ours)
    assert not producer.query()
    ours.synchronize()
    assert (args.output == 10).all()


def test_an_array_that_names_a_stream_can_still_be_captured(plan, args):
    exported = qp.QuantizeArgs(input=Exported(args.input, torch.cuda.Stream()), scale=args.scale, output=args.output)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan.run(exported)
    args.input.fill_(7)
    graph.replay()
    assert (args.output == 14).all()


def test_pinned_memory_through_dlpack_serves_a_plan_for_the_cpu():
    x, codes = torch.full(DESC.shape, 3.0).pin_memory(), np.zeros(DESC.shape, "i1")
    qp.select(DESC, device="cpu").run(qp.QuantizeArgs(input=OnlyDlpack(x), scale=0.5, output=codes))
    assert (codes == 6).all()


def test_a_graph_sees_new_values_and_select_works_during_capture(args):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        qp.select(DESC.model_copy(update={"division": "reciprocal"}), device=args.input.device).run(args)
    assert (args.output == 0).all()
    args.input.fill_(7)
    args.scale.fill_(0.25)
    graph.replay()
    assert (args.output == 28).all()


def test_a_thread_with_no_context_is_left_with_none(plan, args):
    def work():
        plan.run(args, stream=0)
        qp.select(DESC.model_copy(update={"quantized": "u4"}), device="cuda")
        return int(driver.call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == 0
    assert (args.output == 6).all()


def test_another_current_context_is_neither_used_nor_disturbed(plan, args):
    create_parameters = [None] * (driver.api().CUDA_VERSION >= 13000)
    other = driver.call("cuCtxCreate", *create_parameters, 0, driver.call("cuDeviceGet", 0))
    try:
        plan.run(args, stream=0)
        assert int(driver.call("cuCtxGetCurrent")) == int(other)
    finally:
        driver.call("cuCtxDestroy", other)
    assert (args.output == 6).all()


def test_in_place():
    x = torch.arange(100_003, dtype=torch.bfloat16, device="cuda")
    expected = ((x.float() / 1024).round() * 1024).bfloat16()
    desc = qp.FakeQuantizeDescriptor(kind="per_tensor", element=x.dtype, shape=x.shape)
    qp.select(desc, device=x.device).run(qp.FakeQuantizeArgs(input=x, scale=1024, output=x))
    assert torch.equal(x, expected)


def test_host_memory_and_nonsense_streams_are_refused(plan, args):
    for stream in ("default", -1, 1.0, True):
        with pytest.raises(qp.InvalidProblemError, match="stream: expected"):
            plan.run(args, stream=stream)
    for host in (args.input.cpu(), args.input.cpu().numpy()):
        with pytest.raises(qp.InvalidProblemError, match="input: expected an array on cuda:0, got cpu"):
            plan.run(qp.QuantizeArgs(input=host, scale=1, output=args.output))


def test_a_failed_driver_call_names_its_error():
    with pytest.raises(qp.DriverError, match="cuDeviceGet failed with CUDA_ERROR_INVALID_DEVICE"):
        driver.call("cuDeviceGet", 99)


def test_cupy_arrays_and_streams():
    cupy = pytest.importorskip("cupy")
    x, codes = cupy.zeros(DESC.shape, "f4"), cupy.zeros(DESC.shape, "i1")
    plan, args = qp.select(DESC, device=x.device), qp.QuantizeArgs(input=x, scale=0.5, output=codes)
    x.fill(1)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(LONG_JOB_CYCLES)
        x.fill(5)
        plan.run(args)
        assert (codes == 10).all()
        x.fill(6)
    plan.run(args, stream=side)
    side.synchronize()
    assert (codes == 12).all()
    with pytest.raises(qp.UnsupportedError, match="dense"):
        plan.run(qp.QuantizeArgs(input=x[::-1], scale=0.5, output=codes))


def test_numba_arrays_and_streams_without_torch():
    script = f"""
import sys, numpy as np, quantplan as qp
from numba import cuda
plan = qp.select(qp.QuantizeDescriptor.model_validate_json({DESC.model_dump_json()!r}), device="cuda")
stream = cuda.stream()
x, codes = cuda.to_device(np.full({DESC.shape}, 3, "f4"), stream), cuda.device_array({DESC.shape}, "i1")
plan.run(qp.QuantizeArgs(input=x, scale=0.5, output=codes), stream=stream)
stream.synchronize()
print(set(codes.copy_to_host().tolist()), "torch" in sys.modules)
"""
    assert python(script).strip() == "{6} False"


def test_a_jax_array_is_an_input_but_no_output(args):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jnp = pytest.importorskip("jax.numpy")
    plan = qp.select(DESC.model_copy(update={"element": "bf16"}), device="cuda")
    x = jnp.full(DESC.shape, 4, jnp.bfloat16)
    plan.run(qp.QuantizeArgs(input=x, scale=args.scale, output=args.output))
    assert (args.output == 8).all()
    with pytest.raises(qp.InvalidProblemError, match="read-only"):
        plan.run(qp.QuantizeArgs(input=x, scale=1, output=jnp.zeros(DESC.shape, jnp.int8)))


@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize(("axis", "columns"), [(0, 65536), (0, 65537), (1, 65536), (1, 65537)])
def test_more_than_2_to_the_32_elements(axis, columns):
    shape = 65539, columns
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of GPU memory")
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda").uniform_(-100, 100)
    scale = torch.from_numpy(np.random.default_rng(0).uniform(1, 4, shape[axis]).astype("f4")).cuda()
    codes = torch.zeros(shape, dtype=torch.int8, device="cuda")
    desc = qp.QuantizeDescriptor(kind="per_channel", element="bf16", shape=shape, axis=axis)
    qp.select(desc, device="cuda").run(qp.QuantizeArgs(input=x, scale=scale, output=codes))
    for start in range(0, shape[0], 2048):
        rows = slice(start, start + 2048)
        assert torch.equal(codes[rows], (x[rows] / (scale if axis else scale[rows, None])).round().to(torch.int8))
    del x, codes
    torch.cuda.empty_cache()
