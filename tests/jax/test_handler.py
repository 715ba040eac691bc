"""XLA's side of a call: its structures, its errors, its threads, its devices, and programs that outlive a process."""

import ctypes
import os
import re
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import quantplan as qp
import quantplan.jax as qj
from quantplan.jax import handler, xla
from tests.support.harness import python

X = np.arange(8, dtype=np.float32)


def call_of(name, run):
    xla.register(name, "cpu", run)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.ffi.ffi_call(name, X)(X, call="text").block_until_ready()


def test_the_functions_lie_where_the_header_has_them():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    names = re.findall(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", header)
    offsets = [getattr(xla._Api, name).offset for name in ("error_create", "stream_get", "device_ordinal_get")]
    places = [(offset - offsets[0]) // ctypes.sizeof(ctypes.c_void_p) for offset in offsets]
    assert [names[place] for place in places] == ["Error_Create", "Stream_Get", "DeviceOrdinal_Get"]


def test_xla_understands_the_questions_that_a_gpu_call_asks():
    seen = []

    def ask(frame):
        seen.append((frame.text(), frame.device_ordinal()))
        frame.stream()

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"DriverError: XLA gave no stream: .*GPU"):
        call_of("quantplan_asks", ask)
    assert seen == [(b"text", 0)]


def test_an_interrupt_fails_the_computation():
    def interrupt(frame):
        raise KeyboardInterrupt

    with pytest.raises(jax.errors.JaxRuntimeError, match="CANCELLED: quantplan: interrupted"):
        call_of("quantplan_interrupted", interrupt)


def test_a_gpu_call_gets_xlas_stream_device_and_buffers(monkeypatch):
    desc, launched = qp.DynamicQuantizeDescriptor(kind="per_tensor", element="f32", shape=(2**20,)), []

    def plan(self, device):
        inspected = qp.DynamicQuantizePlan(self.descriptor, None, "sm_90")
        vars(inspected)["_execute"] = lambda *call: launched.append((device, *call))
        return inspected

    monkeypatch.setattr(handler.Problem, "plan", plan)
    traced = jax.jit(partial(qj.dynamic_quantize, scale_ub=1.0)).trace(jax.ShapeDtypeStruct(desc.shape, np.float32))
    program = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    (call,) = [one for one in program.body.operations[0].body.blocks[0] if "custom_call" in one.operation.name]
    assert call.results[2].type.shape == [qp.select(desc, device="sm_90").workspace_size]

    class Frame:
        text = call.attributes["mhlo.backend_config"]["call"].value.encode
        device_ordinal, stream, addresses = lambda: 3, lambda: 77, lambda: [1000, 2000, 3000, 4097]

    handler._run(True, Frame)
    ((device, words, stream, _),) = launched
    names = qp.core.binding.word_names(qp.select(desc, device="sm_90").operands)
    assert (device, stream) == ("cuda:3", 77)
    assert {name: word for name, word in zip(names, words, strict=False) if word} == {
        "input": 1000,
        "output": 2000,
        "scale": 3000,
        "workspace": 4352,
        "scale_ub_value": 0x3F800000,
        "valid_rows_value": 2**62,
    }


_PREAMBLE = """
import sys
sys.modules["torch"] = None
import jax, numpy as np, quantplan.jax as qj
from jax.sharding import PartitionSpec as P
x = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
"""


def on_the_cpu(script, *arguments):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    return python(_PREAMBLE + script, *arguments, env=os.environ | settings)


def test_a_compiled_program_runs_in_another_process_which_then_ends_with_work_under_way(tmp_path):
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(partial(qj.unary, kind="neg")).lower(X).as_text()
    script = """
from jax.extend.backend import get_backend
backend = get_backend()
program = backend.compile_and_load(sys.argv[1], backend.devices()[:1])
print(program.execute([jax.device_put(np.arange(8, dtype=np.float32))])[0].tolist()[-1])
endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0] != 0, lambda x: qj.unary(x, kind="neg"), (x @ x)[0]))
endless(np.ones((512, 512), np.float32))  # XLA runs a program that seems cheap on the caller's own thread
"""
    assert on_the_cpu(script, text) == "-7.0\n"


def test_shards():
    script = """
weight, bias = qj.nf4_quantize(x), x[0, :4]
layer = lambda x, bias: qj.unary(qj.nf4_gemm(x, *map(np.asarray, weight), bias), kind="tanh")
gradients = lambda f: jax.jit(jax.value_and_grad(lambda *a: f(*a).sum(), (0, 1)))
expected = jax.tree.leaves(gradients(layer)(x / 8, bias))
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (kind,))):
        by_shards = jax.shard_map(layer, in_specs=(P("rows"), P()), out_specs=P("rows"))
        for f in (layer, jax.vmap(layer, (0, None)), by_shards):
            found = jax.tree.leaves(gradients(f)(jax.device_put(x / 8, P("rows")), bias))
            print(all(np.allclose(a, b, atol=1e-5) for a, b in zip(found, expected, strict=True)))
"""
    assert on_the_cpu(script).split() == ["True"] * 6
