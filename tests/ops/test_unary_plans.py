"""What unary and gated plans accept and promise, and what their GPU kernels are made of."""

import pickle
import re

import numpy as np
import pytest
from pydantic import ValidationError

import quantplan as qp
from quantplan_kernels.formulas.unary import GATES, KINDS
from tests.support.harness import FLOATS, ROOT, pairwise, python
from tests.support.ptx import checked_ptx
from tests.support.unary_samples import OPS, PARAMS

MAY_CANCEL = {"lgamma", "gelu", "gelu_tanh", "geglu", "geglu_tanh"} | {
    f"{kind}_backward"
    for kind in ("gelu", "gelu_tanh", "silu", "mish", "erf", "erfc", "geglu", "geglu_tanh", "swiglu", "swiglu_clamped")
}


def describe(kind, backward, element, shape=(8, 256)):
    stem, fields = ("GatedActivation", {}) if kind in GATES else ("Unary", {"params": PARAMS.get(kind)})
    return getattr(qp, f"{stem}{'Backward' * backward}Descriptor")(kind=kind, element=element, shape=shape, **fields)


def test_every_kernel_has_its_own_name_and_stays_under_the_ceilings():
    assert (len(qp.UnaryKind), len(OPS)) == (58, 58 + 50)
    assert list(qp.GatedActivationKind) == list(GATES)
    ops = [*(op.values for op in OPS), *((kind, backward) for kind in GATES for backward in (False, True))]
    skus = [qp.select(describe(*op, element), device="sm_90").sku for op in ops for element in FLOATS]
    assert len({sku.id for sku in skus}) == len(skus)
    for sku in skus:
        guarantee, wide = sku.precision_guarantee, sku.element == "f64"
        assert guarantee.math_precision == guarantee.accumulator == ("f64" if wide else "f32")
        assert guarantee.max_ulp <= (1 if "16" in sku.element else 8)
        epsilons = (16 if sku.op == "lgamma" else 4) * (sku.op in MAY_CANCEL)
        assert guarantee.max_abs_error <= epsilons * 2.0 ** (-52 if wide else -23)


def test_the_spec_lists_the_table():
    def bound(ulp, epsilons):
        return f"{ulp} or {epsilons}ε" if epsilons else str(ulp)

    def cells(row):
        params = ", ".join(one.name + ("" if one.default is None else f" = {one.default}") for one in row.parameters)
        gradient = [row.saves or "nothing", bound(*row.gradient_bound)] if row.gradient else ["", ""]
        return [params, bound(*row.forward_bound), *gradient]

    lines = re.findall(r"^\| `(\w+)` \|[^|]*\|((?:[^|\n]*\|){4})$", (ROOT / "specs/unary.md").read_text(), re.MULTILINE)
    listed = [(kind, [cell.strip() for cell in rest.split("|")[:-1]]) for kind, rest in lines]
    assert listed == [(kind, cells(row)) for kind, row in (KINDS | GATES).items()]


def test_plans_are_inspected_without_numba():
    script = """
import sys, quantplan as qp
qp.select(qp.UnaryBackwardDescriptor(kind="gelu", element="bf16", shape=(8,)), device="sm_90").explain()
qp.select(qp.GatedActivationDescriptor(kind="geglu", element="bf16", shape=(8,)), device="sm_90").explain()
print("numba" in sys.modules)
"""
    assert python(script) == "False\n"


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        ("swish", None, "kind"),
        ("relu", (1,), "relu takes no params"),
        ("powi", None, r"powi takes params \(n\)"),
        ("threshold", (1,), r"threshold takes params \(threshold, value\)"),
        ("leaky_relu", (), r"leaky_relu takes params \(slope\)"),
        ("leaky_relu", (1e39,), "slope of leaky_relu must be finite in f32"),
        ("threshold", (0, np.nan), "value of threshold must be a number"),
        ("softshrink", (-1,), "lambda of softshrink must be at least 0"),
        ("hardtanh", (1, -1), "max of hardtanh must be at least 1"),
        ("powi", (0.5,), "n of powi must be an integer"),
        ("powi", (np.inf,), "n of powi must be an integer"),
        ("powi", (2**20 + 1,), "n of powi must be an integer within ±1048576"),
    ],
)
def test_senseless_params(kind, params, message):
    with pytest.raises(ValidationError, match=message):
        qp.UnaryDescriptor(kind=kind, element="f32", shape=(4,), params=params)


@pytest.mark.parametrize(
    ("shape", "axis", "message"),
    [((), -1, "has no axis -1"), ((4, 4), 2, "has no axis 2"), ((4, 4), -3, "no axis"), ((3, 4), 0, "must be even")],
)
def test_senseless_axes(shape, axis, message):
    with pytest.raises(ValidationError, match=message):
        qp.GatedActivationDescriptor(kind="glu", element="f32", shape=shape, axis=axis)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "swiglu", "alpha": 1.702}, "swiglu does not use alpha"),
        ({"kind": "glu", "limit": 7}, "glu does not use limit"),
        ({"gate": "odd"}, "'second', 'first' or 'even'"),
        *(({"alpha": alpha}, "alpha") for alpha in (0, -1, 1001, np.nan)),
        *(({"limit": limit}, "limit") for limit in (0, -7, np.nan)),
    ],
)
def test_senseless_gates(fields, message):
    with pytest.raises(ValidationError, match=message):
        qp.GatedActivationDescriptor(**{"kind": "swiglu_clamped", "element": "f32", "shape": (4,), **fields})


def test_a_clamped_gate_is_saved_with_its_defaults_or_with_no_limit():
    usual = describe("swiglu_clamped", False, "f32")
    assert (usual.gate, usual.alpha, usual.limit) == ("second", 1.702, 7)
    endless = usual.model_copy(update={"limit": np.inf, "gate": "Even"})
    assert qp.read_descriptor(endless.model_dump_json()) == endless


@pytest.mark.parametrize("kind", ["sign", "step", "floor", "ceil", "round", "trunc", "frac", "lgamma"])
def test_a_kind_with_no_gradient_says_so(kind):
    with pytest.raises(qp.UnsupportedError, match=f"{kind} has no gradient"):
        qp.select(describe(kind, True, "f32"), device="cpu")


@pytest.mark.parametrize(("params", "stored"), [(None, (-1, 1)), ((-0.0, np.inf), (0, np.inf))])
def test_descriptors_and_plans_survive_a_round_trip(params, stored):
    desc = qp.UnaryDescriptor(kind="HardTanh", element="f32", shape=(4,), params=params)
    assert desc.kind is qp.UnaryKind.HARDTANH
    assert np.array(desc.params).tobytes() == np.array(stored, float).tobytes()
    assert qp.UnaryDescriptor.model_validate_json(desc.model_dump_json()) == desc
    assert pickle.loads(pickle.dumps(qp.select(desc, device="sm_80"))).descriptor == desc


# Between them these call every elementary function that has a form of its own on the GPU.
@pytest.mark.parametrize(
    ("kind", "backward", "element", "sm"),
    [
        pytest.param(kind, backward, element, (80, 90)[(i + j) % 2], id=f"{kind}-{backward}-{element}")
        for i, (kind, backward) in enumerate(
            [("gelu", True), ("tan", False), ("cbrt", True), ("asinh", False), ("selu", False), ("powi", False)]
        )
        for j, element in enumerate([("bf16", "f16")[i % 2], "f32", "f64"])
    ]
    + [("floor", False, "f16", 80), ("rsqrt", False, "f64", 90), ("sqrt", False, "f32", 80)],
)
def test_unary_ptx(kind, backward, element, sm):
    (text,) = checked_ptx(describe(kind, backward, element), None, sm)
    assert "16" in element or "ex2.approx" not in text or kind == "cbrt", "22 bits are too few for this type"


@pytest.mark.parametrize("case", pairwise(kind=["swiglu", "geglu"], backward=[False, True], element=["bf16", "f32"]))
def test_gated_ptx(case):
    (text,) = checked_ptx(describe(**case), None, 90)
    assert ("ex2.approx" in text) == (case["element"] == "bf16")


@pytest.mark.parametrize("case", pairwise(gate=["first", "even"], backward=[False, True], element=["bf16", "f64"]))
def test_clamped_ptx(case):
    desc = describe("swiglu_clamped", case["backward"], case["element"]).model_copy(update={"gate": case["gate"]})
    checked_ptx(desc, None, 80 if case["backward"] else 90)
