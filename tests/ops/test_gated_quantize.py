"""The fused activation, product and quantization."""

import numpy as np
import pytest

import quantplan as qp
from quantplan.interop.copies import copy_on
from quantplan.reference import evaluate
from quantplan.verification import samples
from quantplan.verification.findings import ranks
from tests.ops.test_dynamic import PROBLEMS, pinned
from tests.support.harness import FLOATS, assert_follows_reference, assert_same_bits, pairwise, run, variants
from tests.support.shapes import granularity

KERNELS = pairwise(
    activation=["silu", "gelu", "gelu_tanh", "relu"],
    element=FLOATS,
    quantized=["s8", "fp8e4m3", "fp8e5m2", "s4"],
    problem=["groups", "rows", "ragged", "columns", "split runs"],
    dynamic=[False, True],
)
ONE_BYTE_VECTORS = {"activation": "relu", "element": "f64", "quantized": "s4", "dynamic": True}


def kernel_problem(device, problem, **fields):
    desc = qp.GatedQuantizeDescriptor(**fields, **PROBLEMS[problem][2])
    return desc, pinned(problem, device) if desc.dynamic else None


def draw(rng, desc):
    inputs = {name: samples.cast(rng.normal(0, 3, desc.shape), desc.element) for name in ("gate", "up")}
    if not desc.dynamic:
        inputs["scale"] = samples.scales(
            rng, qp.select(desc, device="sm_80").operands["scale"].shape, desc.scale_element
        )
    return inputs


@pytest.mark.parametrize("case", KERNELS)
def test_codes_are_within_one_of_the_truth_and_nearly_all_equal(device, case):
    desc, preference = kernel_problem(device, **case)
    inputs = draw(np.random.default_rng(0), desc)
    got = run(desc, device, preference, **inputs)
    true = evaluate(desc, **{"scale": got.get("scale")} | inputs)
    if desc.dynamic:
        np.testing.assert_allclose(got["scale"], true["scale"], rtol=1e-5)
    error = np.abs(ranks(got["output"], desc.quantized) - ranks(true["output"], desc.quantized))
    assert error.max() <= qp.select(desc, device=device).precision_guarantee.max_ulp == 1
    assert error.mean() < 2e-3
    assert_same_bits(run(desc, device, preference, {"up": 1}, **inputs)["output"], got["output"])


@pytest.mark.parametrize("problem", ["columns", "sweep"])
def test_vectors_that_make_one_byte_of_codes(device, problem):
    desc, preference = kernel_problem(device, problem, **ONE_BYTE_VECTORS)
    for offsets in ({}, {"gate": 1}, {"up": 2, "output": 1}):
        assert_follows_reference(desc, device, preference, offsets, **draw(np.random.default_rng(0), desc))


@pytest.mark.parametrize("dynamic", [False, True])
def test_relu_is_exact_in_every_variant(device, dynamic):
    rng = np.random.default_rng(1)
    for _ in range(25):
        fields = {"element": "bf16", "activation": "relu", "dynamic": dynamic, **granularity(rng)}
        desc = qp.GatedQuantizeDescriptor(**fields)
        inputs = draw(rng, desc) | {"gate": samples.floats(rng, desc.shape, "bf16", specials=0.001)}
        for preference in variants(desc, device):
            assert_follows_reference(desc, device, preference, **inputs, **({"scale_ub": 40} if dynamic else {}))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", ["per_tensor", "per_token", "per_channel"])
@pytest.mark.parametrize(("width", "pitch"), [(64, 128), (4096, 8192), (40, 80), (33, 66), (64, 131)])
def test_halves_of_one_tensor(device, dynamic, kind, width, pitch):
    shape, axis = (3, 5, width), -1 if kind == "per_channel" else None
    desc = qp.GatedQuantizeDescriptor(
        kind=kind, element="bf16", shape=shape, axis=axis, activation="relu", dynamic=dynamic
    )
    inputs = draw(np.random.default_rng(2), desc)
    fused = samples.cast(np.full((3, 5, pitch), np.nan), "bf16")
    fused[..., :width], fused[..., -width:] = inputs["gate"], inputs["up"]
    with copy_on(device, fused.view(np.uint8).ravel()) as address:
        halves = {
            name: qp.TensorRef(address + start, fused.nbytes - start, shape, (5 * pitch, pitch, 1), "bf16", device)
            for name, start in (("gate", 0), ("up", 2 * (pitch - width)))
        }
        for preference in variants(desc, device):
            got = run(desc, device, preference, **inputs | halves)
            assert_same_bits(got["output"], evaluate(desc, **inputs)["output"], preference)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("width", [64, 37, 4096])
def test_one_row_of_gates_may_stand_for_all(device, dynamic, width):
    shape = 3, 5, width
    desc = qp.GatedQuantizeDescriptor(kind="per_token", element="bf16", shape=shape, activation="relu", dynamic=dynamic)
    inputs = draw(np.random.default_rng(2), desc)
    inputs["gate"][:] = row = inputs["gate"][0, 0].copy()
    with copy_on(device, row.view(np.uint8)) as address:
        repeated = {"gate": qp.TensorRef(address, row.nbytes, shape, (0, 0, 1), "bf16", device)}
        for preference in variants(desc, device):
            got = run(desc, device, preference, **inputs | repeated)
            assert_same_bits(got["output"], evaluate(desc, **inputs)["output"], preference)


def test_strides_that_are_no_row_stride_and_overlaps_are_refused():
    import torch

    plan = qp.select(qp.GatedQuantizeDescriptor(kind="per_tensor", element="f32", shape=(2, 4, 8)), device="cpu")
    fused, output = torch.ones(2, 4, 16), torch.zeros(2, 4, 8, dtype=torch.int8)
    gate, up = fused.chunk(2, -1)
    for _ in range(2):  # the second call takes the shortcut
        plan.run(qp.GatedQuantizeArgs(gate=gate, up=up, scale=0.01, output=output.zero_()))
        assert (output == 73).all()
    for bad in (fused[..., ::2], torch.ones(2, 5, 8)[:, :4], torch.ones(4, 8).expand(2, 4, 8)):
        with pytest.raises(qp.UnsupportedError, match="gate: expected dense rows a fixed distance apart"):
            plan.can_implement(qp.GatedQuantizeArgs(gate=bad, up=up, scale=1, output=output))
    with pytest.raises(qp.UnsupportedError, match="up: expected dense rows a fixed distance apart"):
        plan.can_implement(qp.GatedQuantizeArgs(gate=gate, up=torch.ones(8).expand(2, 4, 8), scale=1, output=output))
    last_row = fused.view(torch.int8)[1, 3].view(2, 4, 8)
    with pytest.raises(qp.InvalidProblemError, match="output: expected to lie apart from gate"):
        plan.can_implement(qp.GatedQuantizeArgs(gate=gate, up=up, scale=1, output=last_row))
    short = qp.TensorRef(fused.data_ptr(), 256, (2, 4, 8), (64, 16, 1), "f32", "cpu")
    with pytest.raises(qp.BufferTooSmallError, match="at least 480 bytes"):
        plan.can_implement(qp.GatedQuantizeArgs(gate=short, up=up, scale=1, output=output))
