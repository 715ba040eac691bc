"""Arrays that are not what they seem, and arrays and streams of the less usual kinds."""

import json
import os
import tomllib
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from packaging.requirements import Requirement

import quantplan as qp
from quantplan import functional as F
from quantplan.interop.arrays import framework_of
from quantplan.runtime import driver
from tests.support.frameworks import OnlyDlpack
from tests.support.harness import ROOT, python

NEG = qp.UnaryDescriptor(kind="neg", element="f32", shape=(4, 4))

HOLLOW = """
import json, sys, torch, quantplan as qp
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor

device = sys.argv[1]
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
def dense(rows=4):
    return torch.ones(rows, 4, device=device)
def resized(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor
hollow = {
    "DTensor": DTensor.from_local(dense(8), init_device_mesh(device, (1,)), [Replicate()])[4:],
    "FakeTensor": FakeTensorMode().from_tensor(dense(8)[4:]),
    "wrapper": TwoTensor(dense(8), dense(8))[4:],
    "freed": resized(dense(8)[4:], 0),
    "shrunk": resized(dense(), 60),
    "shrunk to a slice's size": resized(dense(8)[4:], 64),
    "strided and shrunk": resized(dense(8)[::2], 64),
    "nested": torch.nested.nested_tensor([*dense()]),
    "sparse": dense().to_sparse_csr(),
}
plan = qp.select(qp.UnaryDescriptor(kind="neg", element="f32", shape=(4, 4)), device=device)
x, y = dense(), dense()
calls = {
    "x: run": lambda tensor: plan.run(qp.UnaryArgs(x=tensor, y=y)),
    "y: run": lambda tensor: plan.run(qp.UnaryArgs(x=x, y=tensor)),
    "x: function": lambda tensor: qp.functional.unary(tensor, kind="neg"),
    "y: function": lambda tensor: qp.functional.unary(x, kind="neg", out=tensor),
}
def refusal(call, tensor):
    y.fill_(7)
    try:
        call(tensor)
    except qp.QuantPlanError as error:
        return str(error) if (y == 7).all() else "wrote"
    return "ran"

found, sound = {}, []  # these stay alive, so that no storage is shrunk into the very place of one
for label, call in calls.items():
    for state in ("cold", "warm"):
        found |= {f"{label}, {state}, {name}": refusal(call, tensor) for name, tensor in hollow.items()}
        sound.append(dense())
        call(sound[-1])
    found[f"{label}, shrunk since"] = refusal(call, resized(sound[-1], 8))
print(json.dumps(found))
"""


def test_a_tensor_whose_elements_are_not_at_its_address_is_refused_cold_or_warm(device):
    found = json.loads(python(HOLLOW, device).splitlines()[-1])
    assert len(found) == 4 * (2 * 9 + 1)
    assert {case: said for case, said in found.items() if not said.startswith(f"{case[0]}: expected ")} == {}


def test_a_subclass_with_memory_of_its_own_is_read():
    class Tagged(torch.Tensor):
        pass

    for _ in range(2):
        assert F.unary(torch.ones(8, 4).as_subclass(Tagged)[4:], kind="neg").sum() == -16


def test_a_mask_is_refused_unless_it_hides_nothing():
    x, y = np.ma.ones((4, 4), "f4"), np.zeros((4, 4), "f4")
    assert F.unary(x, kind="neg").sum() == -16
    x[1, 2] = np.ma.masked
    for call in (
        lambda: F.unary(x, kind="neg"),
        lambda: F.unary(x.T, kind="neg"),
        lambda: qp.select(NEG, device="cpu").run(qp.UnaryArgs(x=x, y=y)),
    ):
        with pytest.raises(qp.UnsupportedError, match="x: a mask would be ignored"):
            call()
    assert not y.any()


def test_dlpack_memory_that_is_pinned_is_the_hosts():
    class Pinned(OnlyDlpack):
        def __dlpack_device__(self):
            return 3, 0

    y = np.zeros((4, 4), "f4")
    qp.select(NEG, device="cpu").run(qp.UnaryArgs(x=Pinned(np.ones_like(y)), y=y))
    assert (y == -1).all()


@pytest.mark.parametrize("extra", ["cu12", "cu13"])
def test_no_extra_admits_a_cuda_core_that_ignores_dlpacks_byte_offset(extra):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    (core,) = (one for one in map(Requirement, listed) if one.name == "cuda-core")
    assert [*core.specifier.filter(["1.0.0", "1.1.1", "1.2.0"])] == ["1.2.0"]


class LikeJax(OnlyDlpack):
    """It exports bf16 by DLPack, which NumPy cannot import, and as ml_dtypes' type by `__array__`."""

    def __array__(self, dtype=None, copy=None):
        return self.array.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


@pytest.mark.parametrize("library", ["like jax", "jax"])
def test_a_bf16_array_on_the_cpu_by_dlpack(library):
    y = np.zeros((4, 4), ml_dtypes.bfloat16)
    if library == "jax":
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        jax = pytest.importorskip("jax")
        x = jax.device_put(np.ones_like(y), jax.devices("cpu")[0])
    else:
        x = LikeJax(torch.ones(4, 4, dtype=torch.bfloat16))
    qp.select(NEG.model_copy(update={"element": "bf16"}), device="cpu").run(qp.UnaryArgs(x=x, y=y))
    assert (y == -1).all()


@pytest.mark.parametrize(
    ("named", "ours", "capturing", "waits"),
    [
        (40, 50, [], [(50, 40)]),
        (40, 0, [], [(1, 40)]),
        (1, 0, [], []),
        (None, 50, [], []),
        (40, 50, [50], []),
        (40, 50, [40, 50], [(50, 40)]),
    ],
)
def test_which_stream_waits_for_a_cuda_arrays(named, ours, capturing, waits, monkeypatch):
    """With a stand-in for the driver, whose event is the stream that it was recorded on."""
    bindings, event, waited = pytest.importorskip("cuda.bindings.driver"), SimpleNamespace(), []
    answers = {
        "cuStreamIsCapturing": lambda stream: int(stream) in capturing,
        "cuEventCreate": lambda flags: event,
        "cuEventRecord": lambda event, stream: setattr(event, "stream", int(stream)),
        "cuStreamWaitEvent": lambda stream, event, flags: waited.append((int(stream), event.stream)),
    }
    monkeypatch.setattr(driver, "api", lambda: bindings)
    monkeypatch.setattr(driver, "gpu", lambda index: SimpleNamespace(context=None))
    monkeypatch.setattr(driver, "call", lambda name, *given: answers.get(name, lambda *given: 0)(*given))
    interface = {"version": 3, "shape": (4,), "typestr": "<f4", "data": (4096, False), "stream": named}
    kind = type("Array", (), {"__cuda_array_interface__": interface})
    assert framework_of(kind).view(kind(), ours)[0] == 4096
    assert waited == waits
