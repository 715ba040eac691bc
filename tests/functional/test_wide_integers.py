"""An integer that is too wide for its operand never wraps round into the operand's range."""

import jax
import numpy as np
import pytest

import quantplan as qp
import quantplan.jax as qj
from quantplan import functional as F
from tests.support.frameworks import FRAMEWORKS, to_numpy

X, CODES = np.float32([[1, 2] * 16]), np.ones((2, 3, 32), np.int8)


@pytest.fixture(params=[*FRAMEWORKS, "jax", "jax-x64"])
def call(request):
    """Calls a function by its name, from NumPy's arrays to a list."""
    is_jax = request.param.startswith("jax")
    functions, convert = (qj, np.asarray) if is_jax else (F, FRAMEWORKS[request.param]())

    def call(name, **given):
        given = {key: convert(one) if isinstance(one, np.ndarray) else one for key, one in given.items()}
        result = getattr(functions, name)(**given)
        result = result[0] if isinstance(result, tuple) else result
        return (result if is_jax else to_numpy(result)).tolist()

    with jax.enable_x64(request.param == "jax-x64"):
        yield call


@pytest.mark.parametrize(("dtype", "far"), [("i8", 2**32), ("i8", -(2**32)), ("u8", 2**32), ("u8", 2**63 + 1)])
def test_ids_and_columns_stay_out_of_range(call, dtype, far):
    product = {"activation": X, "kind": "per_tensor", "scale": 1.0}
    ids = np.array([[far, 1]], dtype)
    assert call("affine_gemm", **product, weight=CODES, expert_ids=ids) == [[[0] * 3, [48] * 3]]
    order = np.array([far, *range(1, 32)], dtype)
    assert call("affine_gemm", **product, weight=CODES[0], column_order=order) == [[47] * 3]


@pytest.mark.parametrize(
    ("dtype", "far", "code"), [("i8", 2**32, 127), ("i8", -(2**32), -128), ("u4", 2**32 - 1, 127), ("u8", 2**63, 127)]
)
def test_a_zero_point_saturates(call, dtype, far, code):
    assert call("quantize", input=X, scale=1.0, zero_point=np.array([far], dtype)) == [[code] * 32]


@pytest.mark.parametrize(("dtype", "far"), [("i8", 2**32), ("u8", 2**63)])
def test_a_count_saturates(call, dtype, far):
    assert call("compute_scale", input=X, valid_rows=np.array([far], dtype), q_min=-1, q_max=1) == 2


def test_a_seed_keeps_all_its_bits_or_is_refused():
    def codes(functions, seed):
        return functions.quantize(np.full(256, 0.5, "f4"), 1.0, rounding="stochastic", seed=seed).tolist()

    seed = np.array([2**63 + 5], "u8")
    with jax.enable_x64():
        assert codes(F, seed) == codes(qj, seed) == codes(F, 2**63 + 5)
    with pytest.raises(qp.UnsupportedError, match="seed: JAX has uint64 only with jax_enable_x64"):
        codes(qj, seed)


def test_jaxs_gradients_pass_over_what_is_out_of_range():
    ids, order = np.int64([[2**32, 1]]), np.int64([[2**32, *range(1, 32)]] * 2)

    def total(x, bias):
        return qj.affine_gemm(x, CODES, 1.0, bias=bias, kind="per_tensor", expert_ids=ids, column_order=order).sum()

    with jax.enable_x64():
        dx, d_bias = jax.grad(total, (0, 1))(X, np.zeros((2, 3), "f4"))
    assert (dx.tolist(), d_bias.tolist()) == ([[0] + [3] * 31], [[0] * 3, [1] * 3])
