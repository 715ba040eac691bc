"""What every function takes beside its operands and fields, and the workspace that it finds for itself."""

import inspect

import numpy as np
import pytest
import torch

import quantplan as qp
from quantplan import functional as F
from quantplan.core.binding import Binder
from quantplan.functional import calls
from tests.support.frameworks import FRAMEWORKS, to_numpy
from tests.support.harness import assert_same_bits

X = np.random.default_rng(0).normal(size=(3, 4, 64)).astype("f2")
BIG = 600, 1024  # a per-tensor scale of so many needs a workspace


@pytest.fixture(params=FRAMEWORKS)
def place(request):
    return FRAMEWORKS[request.param]()


@pytest.fixture
def full_checks(monkeypatch):
    """The plans whose calls took no shortcut."""
    checked, check = [], Binder.check
    monkeypatch.setattr(Binder, "check", lambda self, *given: checked.append(self) or check(self, *given))
    return checked


def test_every_function_takes_both():
    functions = [one for name in F.__all__ if inspect.isfunction(one := getattr(F, name))]
    assert len(functions) >= 15
    assert [one for one in functions if not {"out", "preference"} <= {*inspect.signature(one).parameters}] == []


CALLS = {
    "one": lambda x, **more: F.unary(x, kind="neg", **more),
    "symmetric": lambda x, **more: F.dynamic_quantize(x, axis=-1, **more),
    "asymmetric": lambda x, **more: F.dynamic_quantize(x, group_size=32, mode="asymmetric", **more),
    "computed scale": lambda x, **more: F.gated_quantize(x, x, activation="relu", **more),
    "given scale": lambda x, **more: F.gated_quantize(x, x, 8.0, activation="relu", **more),
    "nf4": F.nf4_quantize,
}


@pytest.mark.parametrize("name", CALLS)
def test_an_earlier_result_serves_as_out(place, name):
    def parts(result):
        return result if isinstance(result, tuple) else (result,)

    out = CALLS[name](place(X))
    for x in (place(X * 2), place(X[::-1] * 3), place(X * 4)):
        for got, given, expected in zip(*map(parts, (CALLS[name](x, out=out), out, CALLS[name](x))), strict=True):
            assert got is given
            if hasattr(got, "shape"):
                assert_same_bits(to_numpy(got), to_numpy(expected))


def test_what_out_leaves_as_none_is_allocated():
    x, scale = torch.full((4, 64), 254.0).half(), torch.zeros(())
    for _ in range(2):
        codes, found, _ = F.gated_quantize(x, torch.ones_like(x), activation="relu", out=(None, scale))
        assert (found is scale, scale.item(), codes.unique().tolist()) == (True, 2, [127])
        given = F.gated_quantize(x, torch.ones_like(x), scale.fill_(127), activation="relu")
        assert (scale.item(), given.codes.unique().tolist()) == (127, [2])


def test_out_may_be_the_input_but_not_overlap_it():
    memory = torch.arange(9.0)
    for _ in range(3):
        F.unary(memory[:8], kind="neg", out=memory[:8])
    with pytest.raises(qp.InvalidProblemError, match="y: expected to lie apart from x"):
        F.unary(memory[:8], kind="neg", out=memory[1:])
    assert memory.tolist() == [*range(0, -8, -1), 8]


def test_autograd_learns_that_out_was_written():
    weight, out = torch.ones(8, requires_grad=True), torch.ones(8)
    for _ in range(2):
        loss = (weight * out).sum()
        F.unary(torch.ones(8), kind="neg", out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert F.unary(torch.ones(8), kind="neg", out=torch.empty(8)).sum() == -8


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("one", {"out": np.empty(X.size, "f2")}, r"out: expected shape \(3, 4, 64\) for y"),
        ("one", {"out": np.empty(X.shape, "f4")}, "y: expected f16"),
        ("one", {"out": np.empty(X.shape, "f2", order="F")}, "y: expected a dense row-major array"),
        ("one", {"out": (np.empty_like(X),)}, "out: expected a NumPy, torch or CuPy array for y"),
        ("one", {"out": torch.empty(X.shape).half().requires_grad_()}, "y: .* does not require grad"),
        ("symmetric", {"out": np.empty(X.shape, "i1")}, "out: expected a tuple"),
        ("symmetric", {"out": (None, None, np.empty(64, "i4"))}, "out: expected None for zero_point"),
        ("given scale", {"out": (None, np.empty((), "f4"))}, "out: expected None for scale, which this call is given"),
        ("nf4", {"out": (None, None, X)}, "out: expected a tuple"),
        ("one", {"preference": {"variant": "flat"}}, "preference: expected a PlanPreference"),
        ("one", {"preference": qp.PlanPreference(variant="none")}, "the preference pins the variant 'none'"),
    ],
)
def test_bad_keywords_say_why(name, more, message):
    with pytest.raises(qp.QuantPlanError, match=message):
        CALLS[name](X, **more)


def test_a_preference_is_obeyed_after_a_call_without_it():
    x = torch.ones(8)
    assert F.unary(x, kind="neg").sum() == -8
    with pytest.raises(qp.UnsupportedError, match="the preference is cublas"):
        F.unary(x, kind="neg", preference=qp.PlanPreference(prefer_backend="cublas"))


@pytest.mark.parametrize("limit", [None, 2**40])
def test_a_large_head_takes_no_more_than_256_mib_unless_allowed(limit, monkeypatch):
    class Selected(Exception):
        pass

    def select(desc, preference=None, *, device):
        head = qp.Nf4GemmDescriptor(element="bf16", m=4096, n=128256, k=4096)
        raise Selected(qp.select(head, preference, device="sm_90").workspace_size)

    monkeypatch.setattr(qp.core.warming, "select", select)
    preference = qp.PlanPreference(variant="cublas", max_workspace_bytes=limit)
    with pytest.raises(Selected) as caught:
        F.unary(X, kind="neg", preference=preference)
    assert (0 < caught.value.args[0] <= 2**28) == (limit is None)
    assert calls.frugal(None).max_workspace_bytes == 2**28


def test_a_function_with_a_workspace_takes_the_shortcut(device, full_checks):
    x = torch.zeros(BIG, device=device)
    scales = [F.compute_scale(x.fill_(127 * times)).scale.item() for times in (1, 2, 3)]
    assert scales == [1, 2, 3]
    assert len(full_checks) <= 1


@pytest.mark.parametrize("kind", ["torch", "other"])
def test_a_plan_with_a_workspace_takes_the_shortcut_and_still_checks_it(device, kind, full_checks):
    desc = qp.ComputeScaleDescriptor(kind="per_tensor", element="f32", shape=BIG)
    plan = qp.select(desc, qp.PlanPreference(variant="two_pass"), device=device)
    size, x, scale = plan.workspace_size, torch.zeros(BIG, device=device), torch.zeros((), device=device)
    args, memory = qp.ComputeScaleArgs(input=x, scale=scale), torch.empty(size + 3, dtype=torch.uint8, device=device)

    def run(tensor):
        ref = qp.TensorRef(tensor.data_ptr(), len(tensor), tensor.shape, None, "u8", tensor.device)
        plan.run(args, workspace=tensor if kind == "torch" else ref)

    for offset in (1, 2, 3):
        x.fill_(127 * offset)
        run(memory[offset:][:size])
        assert scale.item() == offset
    assert len(full_checks) <= 1
    with pytest.raises(qp.WorkspaceTooSmallError, match=f"got {size - 1}"):
        run(memory[: size - 1])
    with pytest.raises(qp.WorkspaceTooSmallError, match="got 0"):
        plan.run(args)
    with pytest.raises(qp.InvalidProblemError, match="workspace: expected to lie apart from input"):
        run(x.view(-1).view(torch.uint8)[:size])
    plan.can_implement(args)
