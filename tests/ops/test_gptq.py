import numpy as np
import pytest
from pydantic import ValidationError

import quantplan as qp
from quantplan.reference.gptq import plausible_inputs
from tests.support.harness import assert_follows_reference, run
from tests.support.ptx import checked_ptx


@pytest.mark.parametrize(
    ("n", "k", "level_count"),
    [(1, 1, 2), (31, 9, 3), (64, 128, 16), (1001, 23, 255), (70, 40, 256), (0, 5, 4), (5, 0, 4)],
)
@pytest.mark.parametrize("offset", [0, 1])
def test_it_follows_the_reference(device, n, k, level_count, offset):
    desc = qp.GptqDescriptor(element="f32", n=n, k=k, level_count=level_count)
    inputs = plausible_inputs(desc, np.random.default_rng(n))
    assert_follows_reference(desc, device, offsets=dict.fromkeys([*inputs, "output", "error"], offset), **inputs)


def test_it_is_optimal_brain_surgery_on_each_column_in_turn(device):
    """The textbook's form: in f64, with the inverse Hessian of the columns that remain."""
    rng, n, k = np.random.default_rng(0), 40, 24
    x = rng.normal(size=(200, k)) @ rng.normal(size=(k, k))
    hessian, weight = x.T @ x + 10 * np.eye(k), rng.normal(0, 2, (k, n)).astype(np.float32)
    moved, expected = weight.astype(np.float64), np.empty((k, n))
    for j in range(k):
        inverse, expected[j] = np.linalg.inv(hessian[j:, j:]), np.clip(np.rint(moved[j]), -8, 7)
        moved[j:] -= np.outer(inverse[0] / inverse[0, 0], moved[j] - expected[j])

    upper = np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    feedback, zeros = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32), np.zeros_like(weight)
    grid = {"levels": np.arange(-8, 8, dtype=np.float32), "scale": zeros + 1, "offset": zeros}
    got = run(
        qp.GptqDescriptor(element="f32", n=n, k=k), device, input=weight, carried=zeros, feedback=feedback, **grid
    )
    assert (got["output"] == expected + 8).all()
    assert (expected != np.rint(weight)).mean() > 0.2


@pytest.mark.parametrize("fields", [{"element": "bf16"}, {"level_count": 1}, {"level_count": 257}])
def test_what_it_cannot_do_is_refused(fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        qp.GptqDescriptor(**{"element": "f32", "n": 4, "k": 4, **fields})


@pytest.mark.parametrize("sm", [80, 90])
def test_the_kernel_compiles_and_fuses_nothing(sm):
    (text,) = checked_ptx(qp.GptqDescriptor(element="f32", n=4096, k=128), None, sm, wide=False)
    assert "div.rn.f32" in text
    for unwanted in "fma.", "mul.f32", "ld.global.nc", ".ftz":  # it reads back the errors that it writes
        assert unwanted not in text
