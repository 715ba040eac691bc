"""The unary kernels against their guarantees, and against torch at kinks."""

import numpy as np
import pytest
import torch

import quantplan as qp
from quantplan.interop.copies import copy_on
from quantplan.verification import samples
from quantplan_kernels.formulas.unary import KINDS
from tests.support.harness import FLOATS, args_for, assert_follows_reference, assert_same_bits, run
from tests.support.shapes import granularity, misalign
from tests.support.unary_samples import OPS, arguments, assert_within_guarantee, neighbours, unary_problem


@pytest.mark.parametrize("element", FLOATS)
@pytest.mark.parametrize(("kind", "backward"), OPS)
def test_the_guarantee_holds(device, kind, backward, element):
    desc, inputs = unary_problem(kind, element, backward, arguments(element))
    if qp.select(desc, device=device).precision_guarantee.bit_exact_across_backends:
        assert_follows_reference(desc, device, **inputs)
        outputs = run(desc, device, **inputs)
    else:
        outputs = assert_within_guarantee(desc, device, **inputs)

    # Misaligned, and among other neighbours, a value has the same result.
    picks = np.random.default_rng(0).integers(0, desc.shape[0], 1001)
    few = {name: values[picks] for name, values in inputs.items()}
    for offsets in ({}, dict.fromkeys(outputs, 1)):
        for name, again in run(desc.model_copy(update={"shape": picks.shape}), device, None, offsets, **few).items():
            assert_same_bits(again, outputs[name][picks], name)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("element", FLOATS)
@pytest.mark.parametrize(
    ("kind", "choices"),
    [
        ("powi", [(n,) for n in (*range(-8, 9), 63, -255, 256, 1023, -4099, 2**20 - 1, -(2**20))]),
        ("leaky_relu", [(0,), (-0.3,), (1e30,)]),
        ("elu", [(0,), (-0.3,), (1e6,)]),
        ("hardshrink", [(0,), (0.3,), (np.inf,)]),
        ("softshrink", [(0,), (0.3,), (1e5,)]),
        ("hardtanh", [(0.1, 0.1), (-np.inf, 0.3), (-1e5, 1e300)]),
        ("threshold", [(0.3, -np.inf), (-1e5, 0.1)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_params_need_no_other_kernel(device, kind, choices, element, backward):
    values = np.concatenate([arguments(element)[::13], neighbours([0.1, 0.3, 1, 1.01], element, 200)])
    kernels = set()
    for params in choices:
        desc, inputs = unary_problem(kind, element, backward, values, params)
        assert_within_guarantee(desc, device, **inputs)
        plan = qp.select(desc, device=device)
        kernels.add((plan.sku, plan._program.launches[0].recipe))
    assert len(kernels) == 1


@pytest.mark.parametrize("element", FLOATS)
@pytest.mark.parametrize(
    ("kind", "params", "kinks"),
    [
        ("abs", None, [0]),
        ("relu", None, [0]),
        ("relu6", None, [0, 6]),
        ("hardtanh", None, [1]),
        ("hardtanh", (-2, 0.5), [2, 0.5]),
        ("threshold", (0.25, 3), [0.25]),
        ("leaky_relu", (0.25,), [0]),
        ("hardshrink", None, [0.5]),
        ("hardshrink", (0,), [0]),
        ("softshrink", (2,), [2]),
        ("hardsigmoid", None, [3]),
        ("hardswish", None, [3]),
        ("elu", (0.5,), [0]),
        ("selu", None, [0]),
        ("softsign", None, [0]),
        ("powi", (0,), [0]),
        ("powi", (1,), [0]),
    ],
    ids=str,
)
def test_gradients_at_and_beside_kinks_are_autograds(device, kind, params, kinks, element):
    x = neighbours(kinks, element, 2)
    desc = qp.UnaryBackwardDescriptor(kind=kind, element=element, shape=x.shape, params=params)
    leaf = torch.tensor(x.astype(np.float64), requires_grad=True)
    function = {"abs": torch.abs, "powi": torch.pow}.get(kind) or getattr(torch.nn.functional, kind)
    function(leaf, *desc.params).backward(torch.full_like(leaf, 3))
    dx = run(desc, device, dy=samples.cast(np.full(x.shape, 3), element), x=x)["dx"]
    expected = samples.cast(leaf.grad.numpy(), element)
    # torch's hardsigmoid has 1/6 in f32 whatever the data. The two sides of any kink differ by far more than this.
    np.testing.assert_allclose(dx.astype(np.float64), expected.astype(np.float64), rtol=2**-22, atol=0)


@pytest.mark.parametrize("element", FLOATS)
def test_odd_functions_keep_the_sign_of_zero(device, element):
    zeros = samples.cast([0.0, -0.0], element)
    kinds = "sqrt cube cbrt expm1 log1p sin tan asin atan sinh tanh asinh atanh erf softsign silu gelu gelu_tanh mish"
    for kind in kinds.split():
        desc = qp.UnaryDescriptor(kind=kind, element=element, shape=(2,))
        assert_same_bits(run(desc, device, x=zeros)["y"], zeros, kind)


@pytest.mark.parametrize("element", ["f32", "f64"])
def test_whole_results_come_out_whole(device, element):
    n = np.arange(-20.0, 21)
    for kind, x, y in [("exp2", n, 2**n), ("log2", 2**n, n), ("cbrt", n**3, n), ("lgamma", [1, 2], [0, 0])]:
        desc = qp.UnaryDescriptor(kind=kind, element=element, shape=(len(x),))
        assert (run(desc, device, x=samples.cast(x, element))["y"] == y).all(), kind


@pytest.mark.parametrize("element", FLOATS)
def test_random_shapes_and_offsets(device, element):
    rng = np.random.default_rng(1)
    shapes = [(), (0,), (3, 0, 2), (2, 1, 2, 3, 1, 2, 2, 3), (2**21 + 4099,)]
    for shape in [*shapes, *(granularity(rng)["shape"] for _ in range(20))]:
        for backward in (False, True):
            desc, inputs = unary_problem("hardtanh", element, backward, samples.floats(rng, shape, element), (-9, 7))
            assert_follows_reference(desc, device, None, misalign(rng, ["x", "y", "dy", "dx"]), **inputs)


@pytest.mark.parametrize(("backward", "shared"), [(False, "x"), (True, "x"), (True, "dy")])
def test_in_place(device, backward, shared):
    desc, inputs = unary_problem("gelu", "f32", backward, arguments("f32"))
    ((output, expected),) = run(desc, device, **inputs).items()
    memory = np.stack(list(inputs.values()))
    with copy_on(device, memory.ravel().view(np.uint8)) as address:
        size = memory[0].nbytes
        refs = {
            n: qp.TensorRef(address + i * size, size, desc.shape, None, "f32", device) for i, n in enumerate(inputs)
        }
        qp.select(desc, device=device).run(args_for(desc, **refs, **{output: refs[shared]}))
    assert_same_bits(memory[list(inputs).index(shared)], expected)


@pytest.mark.parametrize("kind", [kind for kind, row in KINDS.items() if row.gradient and row.saves])
def test_a_missing_saved_tensor_is_named_and_a_spare_one_is_ignored(kind):
    saved, spare = ("y", "x") if kind in ("exp", "expm1", "exp2", "tanh", "sigmoid", "sqrt", "rsqrt") else ("x", "y")
    desc, inputs = unary_problem(kind, "f32", True, np.float32([0.5, 2]))
    plan, dx = qp.select(desc, device="cpu"), np.float32([7, 7])
    for call in (plan.can_implement, plan.run):
        with pytest.raises(qp.InvalidProblemError, match=f"^{saved}: expected an array of shape .*, got None"):
            call(qp.UnaryBackwardArgs(dy=inputs["dy"], dx=dx, **{spare: inputs[saved]}))
    assert (dx == 7).all()
    plan.run(qp.UnaryBackwardArgs(**inputs, dx=dx, **{spare: np.zeros(5)}))
    assert_same_bits(dx, run(desc, "cpu", **inputs)["dx"])
