"""The gated kernels against their guarantees, and against torch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import quantplan as qp
from quantplan.torch import gated_activation
from quantplan.verification import samples
from tests.support.harness import FLOATS, assert_same_bits, pairwise, run, variants
from tests.support.shapes import granularity, misalign
from tests.support.unary_samples import arguments, assert_within_guarantee, factors

GATES = {"glu": torch.sigmoid, "reglu": functional.relu, "swiglu": functional.silu, "geglu": functional.gelu}
GATES["geglu_tanh"] = lambda x: functional.gelu(x, approximate="tanh")
KINDS, PLACES = [*GATES, "swiglu_clamped"], ["second", "first", "even"]


def joined(a, b, axis, gate):
    axis %= a.ndim
    if gate == "even":
        return np.stack([b, a], axis + 1).reshape(*a.shape[:axis], 2 * a.shape[axis], *a.shape[axis + 1 :])
    return np.concatenate([a, b] if gate == "second" else [b, a], axis)


def gated_problem(kind, element, backward, b, axis=-1, gate="second", **fields):
    rng = np.random.default_rng(0)
    x = joined(factors(rng, b.shape, element), b, axis, gate)
    descriptor = qp.GatedActivationBackwardDescriptor if backward else qp.GatedActivationDescriptor
    inputs = {"x": x} | ({"dy": factors(rng, b.shape, element)} if backward else {})
    return descriptor(kind=kind, element=element, shape=x.shape, axis=axis, gate=gate, **fields), inputs


@pytest.mark.parametrize("element", FLOATS)
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_guarantee_holds(device, kind, backward, element):
    b = np.resize(arguments(element), (-(-len(arguments(element)) // 256), 256))
    desc, inputs = gated_problem(kind, element, backward, b)
    assert qp.select(desc, device=device).sku.variant == "vectors"
    assert_within_guarantee(desc, device, **inputs)


@pytest.mark.parametrize(("alpha", "limit"), [(0.001, np.inf), (1000, 0.3), (0.37, 1e30)])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("element", ["bf16", "f32"])
def test_the_guarantee_holds_for_any_alpha_and_limit(device, element, backward, alpha, limit):
    tail = samples.cast(np.linspace(-90, 20, 2**14) / alpha, element)
    b = np.resize(np.concatenate([tail, arguments(element)]), (340, 256))
    desc, inputs = gated_problem("swiglu_clamped", element, backward, b, alpha=alpha, limit=limit)
    assert_within_guarantee(desc, device, **inputs)


@pytest.mark.parametrize("case", pairwise(kind=KINDS, element=FLOATS, backward=[False, True], gate=PLACES))
def test_any_axis_shape_offset_and_variant(device, case):
    rng = np.random.default_rng(1)
    for shape in [(0,), (1,), (3, 0), (0, 4), (70, 127), *(granularity(rng)["shape"] for _ in range(12))]:
        axis = -1 if shape == (70, 127) else int(rng.integers(-len(shape), len(shape)))
        desc, inputs = gated_problem(**case, b=samples.floats(rng, shape, case["element"]), axis=axis)
        ((name, expected),) = assert_within_guarantee(desc, device, **inputs).items()
        for preference in variants(desc, device):
            offsets = misalign(rng, ["x", "y", "dy", "dx"])
            assert_same_bits(run(desc, device, preference, offsets, **inputs)[name], expected, str(preference))


@pytest.mark.parametrize(("width", "gate"), [(4096, "second"), (4099, "second"), (4099, "even")])
@pytest.mark.parametrize("backward", [False, True])
def test_an_output_larger_than_the_caches(device, backward, width, gate):
    row = samples.floats(np.random.default_rng(2), (1, width), "f32")
    desc, inputs = gated_problem("swiglu", "f32", backward, row, gate=gate)
    ((name, expected),) = assert_within_guarantee(desc, device, **inputs).items()
    tall = desc.model_copy(update={"shape": (1100, 2 * width)})
    actual = run(tall, device, **{key: np.tile(value, (1100, 1)) for key, value in inputs.items()})[name]
    assert_same_bits(actual, np.tile(expected, (1100, 1)))


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("kind", GATES)
def test_halves_and_kinks_are_those_of_torch(device, kind, axis):
    rng = np.random.default_rng(3)
    x = rng.integers(-6, 7, (4, 6, 64)) / 2
    leaf = torch.tensor(x, requires_grad=True)
    a, b = leaf.chunk(2, axis)
    y = functional.glu(leaf, axis) if kind == "glu" else a * GATES[kind](b)
    dy = rng.normal(size=y.shape)
    y.backward(torch.tensor(dy))
    fields = {"kind": kind, "element": "f64", "shape": x.shape, "axis": axis}
    np.testing.assert_allclose(run(qp.GatedActivationDescriptor(**fields), device, x=x)["y"], y.detach(), rtol=1e-12)
    dx = run(qp.GatedActivationBackwardDescriptor(**fields), device, dy=dy, x=x)["dx"]
    np.testing.assert_allclose(dx, leaf.grad, rtol=1e-12)


@pytest.mark.parametrize(("gate", "axis"), [("even", -1), ("even", 1), ("first", 0)])
def test_the_clamped_gate_and_its_kinks_are_those_of_torch(device, gate, axis):
    rng = np.random.default_rng(4)
    a, b = (torch.tensor(rng.choice([*range(-9, 10), np.nan], (4, 6, 64)), requires_grad=True) for _ in "ab")
    capped, dy = b.clamp(max=7), rng.normal(size=a.shape)
    y = (a.clamp(-7, 7) + 1) * capped * torch.sigmoid(1.702 * capped)
    y.backward(torch.tensor(dy))
    x = joined(a.detach().numpy(), b.detach().numpy(), axis, gate)
    fields = {"kind": "swiglu_clamped", "element": "f64", "shape": x.shape, "axis": axis, "gate": gate}
    np.testing.assert_allclose(run(qp.GatedActivationDescriptor(**fields), device, x=x)["y"], y.detach(), rtol=1e-12)
    dx = run(qp.GatedActivationBackwardDescriptor(**fields), device, dy=dy, x=x)["dx"]
    np.testing.assert_allclose(dx, joined(a.grad.numpy(), b.grad.numpy(), axis, gate), rtol=1e-12)


def test_the_torch_function_passes_the_new_fields_to_its_gradient(device):
    x = torch.tensor([[9.0, 8, 2, -1.5]], device=device, requires_grad=True)
    y = gated_activation(x, kind="swiglu_clamped", gate="even", alpha=100, limit=3)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([[12, -1]], [[0, 0, -0.5, 2]])


def test_no_product_overflows_on_the_way_to_a_finite_gradient(device):
    x, dy = np.float32([[1e30] * 32 + [-60] * 32]), np.full((1, 32), 1e30, np.float32)
    desc = qp.GatedActivationBackwardDescriptor(kind="glu", element="f32", shape=x.shape)
    np.testing.assert_allclose(run(desc, device, dy=dy, x=x)["dx"][0, 32:], 1e60 * np.exp(-60), rtol=1e-6)


@pytest.mark.parametrize("gate", ["second", "even"])
def test_the_gradient_may_replace_x_but_y_may_not_overlap_it(gate):
    b = np.linspace(-5, 5, 300, dtype=np.float32).reshape(3, 100)
    desc, inputs = gated_problem("swiglu", "f32", True, b, gate=gate)
    expected, x = run(desc, "cpu", **inputs)["dx"], inputs["x"]
    qp.select(desc, device="cpu").run(qp.GatedActivationBackwardArgs(**inputs, dx=x))
    assert_same_bits(x, expected)
    forward = qp.select(qp.GatedActivationDescriptor(**desc.model_dump()), device="cpu")
    with pytest.raises(qp.InvalidProblemError, match="y: expected to lie apart from x"):
        forward.run(qp.GatedActivationArgs(x=x, y=x.ravel()[:300].reshape(3, 100)))
