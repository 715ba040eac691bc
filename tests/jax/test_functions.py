"""The functions under `jit`, `grad` and `vmap`, against those of `quantplan.torch`."""

import inspect
import pickle
import re
import warnings
from functools import partial

import jax
import numpy as np
import pytest
import torch
from jax import numpy as jnp

import quantplan as qp
import quantplan.jax as qj
import quantplan.torch as qt
from quantplan.core.op import OPS
from quantplan.jax.calls import _scatter_add
from tests.support.frameworks import to_numpy
from tests.support.harness import assert_same_bits
from tests.torch.test_ops import NAMES, calls, draw

FUNCTIONS = {op.name: op.function for op in OPS.values()}
X = np.random.default_rng(0).normal(size=(3, 4, 64)).astype(np.float32)


def to_jax(value):
    return jnp.asarray(to_numpy(value)) if torch.is_tensor(value) else value


def problem(name, device, dtype=torch.float32):
    """A function of tensors by their names, the same for JAX, and those tensors."""
    operands, fields = calls(device, 5)[name]
    given = dict(zip(inspect.signature(getattr(qt, name)).parameters, operands, strict=False)) | fields
    tensors = {key: given.pop(key).detach() for key, one in [*given.items()] if torch.is_tensor(one)}
    floats = {key: one.to(dtype) for key, one in tensors.items() if one.ndim == 3 and one.dtype == torch.float32}
    return partial(getattr(qt, name), **given), partial(getattr(qj, name), **given), tensors | floats


def assert_same(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_same_bits(np.asarray(a), to_numpy(b) if torch.is_tensor(b) else np.asarray(b))


def launches(function, *arrays):
    """How many calls of a plan are in a program, and whether it has a loop."""
    text = jax.jit(function).lower(*arrays).as_text()
    return text.count("@quantplan("), "stablehlo.while" in text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_results_have_torchs_bits(device, name, dtype):
    theirs, ours, tensors = problem(name, device, dtype)
    expected, arrays = theirs(**tensors), jax.tree.map(to_jax, tensors)
    result = (jax.jit(ours) if dtype == torch.bfloat16 else ours)(**arrays)
    assert type(result) is type(expected) if isinstance(expected, tuple) else isinstance(result, jax.Array)
    assert_same(result, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name in NAMES if (one := FUNCTIONS[name].gradient) and not one.result])
def test_gradients_have_torchs_bits(device, name, dtype):
    theirs, ours, tensors = problem(name, device, dtype)
    trained = {key: tensors.pop(key) for key in (FUNCTIONS[name].inputs[0], "bias") if key in tensors}
    tensors |= {key: trained.pop(key) for key, one in [*trained.items()] if one.element_size() == 1}
    y = theirs(**tensors, **{key: one.requires_grad_() for key, one in trained.items()})
    dy = draw(device, *y.shape).mul(64).round().to(y.dtype)  # whole, so that a bias's sum is the same in any order
    expected = dict(zip(trained, torch.autograd.grad(y, [*trained.values()], dy), strict=True))

    def pulled_back(trained, constants, dy):
        return jax.vjp(lambda trained: ours(**trained, **constants), trained)[1](dy)[0]

    assert_same(jax.jit(pulled_back)(*jax.tree.map(to_jax, (trained, tensors, dy))), expected)


def same_gradients(name, device, trained, **given):
    y = getattr(qt, name)(**{key: one.requires_grad_() for key, one in trained.items()}, **given)
    dy = draw(device, *y.shape).mul(4).round()
    expected = dict(zip(trained, torch.autograd.grad(y, [*trained.values()], dy), strict=True))
    ours = partial(getattr(qj, name), **{key: to_jax(one) for key, one in given.items()})
    result, pull_back = jax.vjp(jax.jit(lambda trained: ours(**trained)), jax.tree.map(to_jax, trained))
    assert_same((result, *pull_back(to_jax(dy))), (y, expected))


def test_learnt_scales_have_torchs_gradients(device):
    trained = {"input": draw(device, 3, 64), "scale": draw(device, 3, 1).abs() / 8, "zero_point": draw(device, 3)}
    same_gradients("fake_quantize", device, trained, axis=0, quantized="s4", learnable=True)


def test_experts_have_torchs_gradients(device):
    weight, ids = (
        qt.gguf_quantize(draw(device, 3, 10, 64), format="Q8_0"),
        torch.tensor([[2, -1], [0, 2]], device=device),
    )
    trained = {"activation": draw(device, 2, 64), "bias": draw(device, 3, 10)}
    same_gradients("gguf_gemm", device, trained, weight=weight, expert_ids=ids.int(), format="Q8_0")


def test_a_seed_may_be_a_number_an_array_or_a_key(device):
    noisy, key = jax.jit(lambda seed: qj.quantize(X, 0.5, seed=seed, rounding="stochastic")), jax.random.key(1)
    for seed, number in (-3, -3), (key, int(jax.random.bits(key))):
        assert_same(noisy(seed), qt.quantize(torch.from_numpy(X), 0.5, seed=number, rounding="stochastic"))


@pytest.mark.parametrize("kind", ["tanh", "neg", "floor", "frac", "silu"])
def test_each_thing_that_a_unary_gradient_saves(device, kind):
    x = draw(device, 4, 64).requires_grad_()
    qt.unary(x, kind=kind).sum().backward()
    assert_same(jax.grad(lambda x: qj.unary(x, kind=kind).sum())(to_jax(x)), x.grad)


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_is_its_samples(device, name):
    _, ours, tensors = problem(name, device)
    arrays = jax.tree.map(to_jax, tensors)
    for batched in {(FUNCTIONS[name].inputs[0],), (*arrays,), (*arrays,)[-1:]}:
        samples = [{key: np.roll(arrays[key], shift, arrays[key].ndim and 0) for key in batched} for shift in (0, 1)]
        stacked = {key: np.stack([sample[key] for sample in samples], -1) for key in batched}
        result = jax.vmap(lambda sample: ours(**arrays | sample), -1)(stacked)
        expected = jax.tree.map(lambda *results: np.stack(results), *(ours(**arrays | sample) for sample in samples))
        if FUNCTIONS[name].linear:  # more rows may take another kernel
            bound = 2 * jnp.finfo(result.dtype).eps * np.abs(expected).max() * (1 if result.itemsize == 2 else 16)
            assert np.abs(result - expected).max() <= bound
        else:
            assert_same(result, expected)


@pytest.mark.parametrize(
    ("function", "loops"),
    [
        (lambda x: qj.unary(x, kind="tanh"), False),
        (lambda x: qj.gated_activation(x, kind="glu", axis=0), False),
        (lambda x: qj.fake_quantize(x, 0.02), False),
        (lambda x: qj.fake_quantize(x, jnp.abs(X[0, :, 0]), axis=0), False),
        (lambda x: qj.fake_quantize(x, jnp.abs(X[0, :, :2]), group_size=32), False),
        (lambda x: qj.fake_quantize(x, jnp.abs(x[0, 0])), True),
        (lambda x: qj.dynamic_quantize(x, kind="per_token"), False),
        (lambda x: qj.dynamic_quantize(x, block_shape=(3, 48)), False),
        (lambda x: qj.dynamic_quantize(x, valid_rows=3), True),
        (lambda x: qj.dynamic_quantize(x[0], kind="per_token"), False),
        (lambda x: qj.dynamic_quantize(x, axis=0), True),
        (lambda x: qj.dynamic_quantize(x), True),
        (lambda x: qj.nf4_quantize(x[0, :62]), True),
        (lambda x: qj.unary(x.reshape((2,) * 8), kind="neg"), True),
    ],
)
def test_a_batch_is_one_launch_wherever_that_is_the_same_sum(device, function, loops):
    assert launches(jax.vmap(function), X) == (1, loops)
    assert_same(jax.vmap(function)(X), jax.tree.map(lambda *results: np.stack(results), *map(function, X)))


def test_a_product_takes_nested_batches_as_rows_with_their_gradients(device):
    weight, bias = qj.nf4_quantize(X[0]), X[1, 0, :4]

    def layer(x, bias):
        return qj.nf4_gemm(x, *weight, bias)

    nested = jax.vmap(jax.vmap(layer, (0, None)), (0, None))
    assert launches(nested, X, bias) == (1, False)
    assert_same(nested(X, bias), layer(X, bias))
    dense = np.asarray(qj.nf4_dequantize(*weight, shape=(4, 64)))
    each = jax.vmap(jax.grad(lambda x, bias: (layer(x, bias) ** 2).sum() / 2, (0, 1)), (0, None))(X, bias)
    y = X @ dense.T + bias
    np.testing.assert_allclose(each[0], y @ dense, atol=1e-3)
    np.testing.assert_allclose(each[1], y.sum(1), atol=1e-3)
    np.testing.assert_allclose(jax.jacrev(layer)(X[0, 0], bias), dense, atol=1e-6)


def test_scan_checkpoint_and_disable_jit(device):
    def step(x, _):
        return qj.unary(qj.fake_quantize(x, 0.02), kind="tanh"), None

    expected = jax.grad(lambda x: step(step(x, 0)[0], 0)[0].sum())(X)
    scanned = jax.grad(lambda x: jax.lax.scan(jax.checkpoint(step), x, length=2)[0].sum())
    assert_same(jax.jit(scanned)(X), expected)
    with jax.disable_jit():
        assert_same(scanned(X), expected)


def test_scales_from_the_input_are_constants_and_codes_pass_no_gradient(device):
    def loss(x):
        codes, scale, _ = qj.dynamic_quantize(x, quantized="fp8e4m3")
        return qj.fake_quantize(x, qj.compute_scale(x).scale).sum() + qj.dequantize(codes, scale).sum()

    with warnings.catch_warnings(action="error"):
        assert (jax.jit(jax.grad(loss))(X) == 1).all()


@pytest.mark.parametrize("function", [partial(qj.fake_quantize, X), partial(qj.dequantize, X.astype(np.int8))])
def test_a_scale_that_will_not_train_is_named(function):
    with pytest.warns(UserWarning, match="scale is differentiated, but is a constant here"):
        assert jax.grad(lambda scale: function(scale).sum())(0.5) == 0


def test_a_derivative_that_is_not_there_is_never_zero():
    tanh = partial(qj.unary, kind="tanh")
    with pytest.raises(qp.UnsupportedError, match="no gradients of their own"):
        jax.grad(jax.grad(tanh))(0.5)
    with pytest.raises(qp.UnsupportedError, match="lgamma has no gradient"):
        jax.grad(partial(qj.unary, kind="lgamma"))(0.5)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(tanh, (0.5,), (1.0,))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda F, x: F.quantize(x, x[0, 0, :5], axis=1),
        lambda F, x: F.quantize(x, -1.0),
        lambda F, x: F.quantize(x, None),
        lambda F, x: F.quantize(x, [0.5] * 4, axis=1),
        lambda F, x: F.quantize(x, 0.5, x[0, 0, 0, ...]),
        lambda F, x: F.quantize(x, 0.5, 300),
        lambda F, x: F.quantize(x, 0.5, 1, quantized="fp8e4m3"),
        lambda F, x: F.quantize(x, x[0, :, 0] > 0, axis=1),
        lambda F, x: F.unary(x, kind="neg", element="f16"),
        lambda F, x: F.unary(x.astype(np.int32), kind="neg"),
        lambda F, x: F.unary(x, kind="neg", preference="fast"),
        lambda F, x: F.gated_activation(x, kind="glu", axis=0),
        lambda F, x: F.gated_quantize(x, x[0]),
        lambda F, x: F.nf4_gemm(x, x[0].astype(np.uint8), x[0, 0, :7]),
        lambda F, x: F.gguf_dequantize(x.astype(np.uint8), format="Q8_0"),
    ],
)
def test_a_bad_operand_fails_while_tracing_as_it_does_elsewhere(wrong):
    with pytest.raises((qp.QuantPlanError, ValueError)) as elsewhere:
        wrong(qp.functional, X)
    with pytest.raises(elsewhere.type, match=re.escape(str(elsewhere.value))):
        jax.eval_shape(partial(wrong, qj), X)


def test_what_jax_cannot_take():
    with pytest.raises(qp.InvalidProblemError, match="out: expected None, as JAX's arrays"):
        qj.unary(X, kind="neg", out=X)
    with pytest.raises(qp.InvalidProblemError, match="scale: expected a JAX or NumPy array, got Tensor"):
        qj.quantize(X, torch.ones(()))
    with pytest.raises(qp.InvalidProblemError, match="x: expected a JAX or NumPy array, got list"):
        qj.unary([1.0], kind="neg")
    with pytest.raises(qp.UnsupportedError, match="x: a mask would be ignored"):
        qj.unary(np.ma.masked_less(X, 0), kind="neg")
    with pytest.raises(qp.UnsupportedError, match="output: JAX has float64 only with jax_enable_x64"):
        qj.dequantize(X.astype(np.int8), 0.5, element="f64")
    with pytest.raises(qp.UnsupportedError, match="not on tpu"):
        jax.jit(partial(qj.unary, kind="neg")).trace(X).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize("wide", [False, True])
def test_a_count_on_the_device_with_or_without_64_bits(device, wide):
    scale_of = jax.jit(lambda rows: qj.compute_scale(X.reshape(12, 64), valid_rows=rows).scale)
    with jax.enable_x64(wide):
        for rows in (2, -1, np.uint32(2**32 - 1), np.int8(1), *[2**32 + 1] * wide):
            assert_same(scale_of(rows), qp.functional.compute_scale(X.reshape(12, 64), valid_rows=rows).scale)


def test_f64_subnormals_and_empty_arrays(device):
    tiny = np.float32([1e-40, -3e-42])  # XLA's threads flush these
    assert_same(qj.unary(tiny, kind="neg"), -tiny)
    assert jax.vmap(partial(qj.dynamic_quantize, kind="per_token"))(X[:, :0]).codes.shape == (3, 0, 64)
    assert jax.vmap(partial(qj.unary, kind="neg"))(X[:0]).shape == (0, 4, 64)
    with jax.enable_x64():
        assert_same(qj.unary(X.astype(np.float64) / 3, kind="neg"), X.astype(np.float64) / -3)


def test_a_preference_is_obeyed_and_the_workspace_is_xlas(device):
    x, weight = np.tile(X, (8, 1, 1)), qj.nf4_quantize(X[0])
    roomy = qp.PlanPreference(variant="cublas" if device == "cuda" else None)
    assert qp.select(qp.Nf4GemmDescriptor(element="f32", m=96, n=4, k=64), roomy, device=device).workspace_size
    for preference in (roomy, qp.PlanPreference(max_workspace_bytes=0)):
        product = jax.jit(partial(qj.nf4_gemm, preference=preference))
        text = product.lower(x, *weight).as_text()
        assert (":2 = stablehlo.custom_call" in text) == (preference is roomy)
        np.testing.assert_allclose(
            product(x, *weight), x @ np.asarray(qj.nf4_dequantize(*weight)).reshape(4, 64).T, atol=1e-4
        )
    with pytest.raises(qp.UnsupportedError, match="nonesuch"):
        qj.unary(X, kind="neg", preference=qp.PlanPreference(variant="nonesuch"))


def test_a_scatter_drops_indices_out_of_range():
    x, index = jnp.float32([[1, 2, 4, 8], [16, 32, 64, 128]]), jnp.int32([2, -1, 2, 4])
    assert _scatter_add(x, index).tolist() == [[0, 0, 5, 0], [0, 0, 80, 0]]


def test_the_functions_are_functionals_and_pickle():
    assert qj.__all__ == qp.functional.__all__
    assert all(pickle.loads(pickle.dumps(getattr(qj, name))) is getattr(qj, name) for name in NAMES)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [None, 0.5])
def test_the_residual_has_the_sums_gradient(device, scale):
    def loss(x, weight, residual):
        done = qj.rms_norm_quantize(x, weight, residual, scale, kind="per_tensor")
        return (done.residual * X[::-1]).sum() + jnp.sum(done.scale)

    weight = np.ones(64, "f4")
    assert_same(jax.jit(jax.grad(loss, (0, 1, 2)))(X, weight, 2 * X), (X[::-1], 0 * weight, X[::-1]))
    _, tangent = jax.jvp(lambda x: qj.rms_norm_quantize(x, weight, kind="per_token").scale, (X,), (X,))
    assert not tangent.any()
