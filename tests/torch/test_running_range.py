"""`FakeQuantize` with a momentum: under checkpointing, narrow types, bad batches and empty memory."""

import copy
import pickle
from contextlib import contextmanager
from functools import partial
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import quantplan as qp
import quantplan.torch as qt


@contextmanager
def default_type(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def started(device):
    module = qt.FakeQuantize(momentum=0.5).to(device)
    module(torch.tensor([-1.0, 1], device=device))
    return module


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "aot_eager", "aot_eager_decomp_partition"])
def test_checkpointing_observes_once(device, how):
    module, x = started(device), torch.tensor([-1, 2.25, 3], device=device, requires_grad=True)

    def step(x):
        return checkpoint(module, x, use_reentrant=how == "reentrant")

    torch.compiler.reset()
    (torch.compile(step, backend=how, fullgraph=True) if "aot" in how else step)(x).sum().backward()
    assert (module.range.tolist(), x.grad.tolist()) == ([[-1, 2]], [1, 0, 0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_call_that_is_run_again_has_its_own_range(device, reentrant):
    def results(run):
        module = started(device)
        xs = [torch.tensor([-1, 2.25, peak], device=device, requires_grad=True) for peak in (3, 9, 30)]
        sum(run(lambda x: module(x).square(), x).sum() for x in xs).backward()
        return module.range, [x.grad for x in xs]

    assert_close(results(partial(checkpoint, use_reentrant=reentrant)), results(lambda f, x: f(x)), rtol=0, atol=0)


def test_the_range_is_f32_under_a_narrow_default_type():
    with default_type(torch.bfloat16):
        module = qt.FakeQuantize(momentum=0.01)
    pickled, assigned, set_by_loader = (copy.deepcopy(module) for _ in range(3))
    pickled.range = set_by_loader.range = module.range.bfloat16()
    assigned.load_state_dict(pickled.state_dict(), assign=True)
    for one in (module, assigned, pickle.loads(pickle.dumps(pickled))):
        for peak in [1] + [1.25] * 300:
            one(torch.tensor([0.0, peak]))
        assert_close(one.range, torch.tensor([[0, 1.25 - 0.25 * 0.99**300]]))
    with pytest.raises(qp.InvalidProblemError, match=r"range: expected torch\.float32, got torch\.bfloat16"):
        set_by_loader(torch.ones(2))


@pytest.mark.parametrize("bad", [-inf, inf, nan])
def test_only_finite_values_count(device, bad):
    module = qt.FakeQuantize(momentum=0.01).to(device)
    for _ in range(3):
        module(torch.tensor([bad, -8, 0.25], device=device))
    assert module.range.tolist() == [[-8, 0.25]]


def test_each_channel_starts_from_its_first_finite_values(device):
    first, second = (qt.FakeQuantize(momentum=0.25, axis=0, channels=3).to(device) for _ in range(2))
    for _ in range(2):
        first(torch.tensor([[-1, 1], [nan, nan], [-0.0, -0.0]], device=device))
    second.load_state_dict(first.state_dict())
    second(torch.tensor([[-4.0, 4]] * 3, device=device))
    assert second.range.tolist() == [[-1.75, 1.75], [-4, 4], [-1, 1]]


def test_an_empty_range_is_not_an_observed_one(device, garbage):
    with torch.device("meta"):
        module = qt.FakeQuantize(momentum=0.01)
    module.to_empty(device=device)(torch.tensor([-1.0, 2], device=device))
    assert module.range.tolist() == [[-1, 2]]
    module.reset_parameters()
    module(torch.tensor([-3.0, 4], device=device))
    assert module.range.tolist() == [[-3, 4]]
    assert qt.FakeQuantize(momentum=0.01, device="meta").range.is_meta


def test_one_made_under_inference_mode_trains():
    with torch.inference_mode():
        module = qt.FakeQuantize(momentum=0.01)
    module(torch.tensor([-1.0, 2]))
    assert module.range.tolist() == [[-1, 2]]


@pytest.mark.parametrize(
    "fields",
    [{"axis": 1, "momentum": 0.1, "channels": 4}, {"axis": -2}, {"axis": 1, "group_size": 2}, {"block_shape": (2, 2)}],
)
def test_an_axis_that_the_input_lacks(fields):
    with pytest.raises(qp.InvalidProblemError, match=r"input: expected 2 or more axes for .*, got shape \(4,\)"):
        qt.FakeQuantize(**fields)(torch.ones(4))
