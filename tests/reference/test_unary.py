"""The long double reference against mpmath, the measure of error against known errors, and the fitted polynomials."""

import numpy as np
import pytest
from mpmath import MPContext

import quantplan as qp
from quantplan.reference import evaluate
from quantplan.reference.accuracy import error_shares, truth
from quantplan.verification import samples
from quantplan_kernels.math import coefficients
from tests.support.harness import FLOATS
from tests.support.unary_samples import OPS, PARAMS, ROOTS, unary_problem
from tools import fit_polynomials

mp = MPContext()
mp.dps = 400  # so that the textbook formulas below may cancel as much as they like

SELU_SCALE, SELU_ALPHA = mp.mpf("1.0507009873554804934193349852946"), mp.mpf("1.6732632423543772848170429916717")
TEXTBOOK = {  # where mpmath has no function of the kind's name
    "neg": lambda x: -x,
    "abs": abs,
    "step": lambda x: mp.mpf(x > 0),
    "round": mp.nint,
    "trunc": lambda x: mp.mpf(int(x)),
    "frac": lambda x: x - int(x),
    "square": lambda x: x**2,
    "cube": lambda x: x**3,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "powi": lambda x, n: x**n,
    "exp2": lambda x: 2**x,
    "log2": lambda x: mp.log(x, 2),
    "logit": lambda x: mp.log(x / (1 - x)),
    "lgamma": lambda x: mp.loggamma(x).real,
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: min(max(x, 0), 6),
    "hardtanh": lambda x, low, high: min(max(x, low), high),
    "threshold": lambda x, threshold, value: x if x > threshold else value,
    "leaky_relu": lambda x, slope: max(x, 0) + slope * min(x, 0),
    "hardshrink": lambda x, bound: x * (abs(x) > bound),
    "softshrink": lambda x, bound: max(x - bound, 0) + min(x + bound, 0),
    "hardsigmoid": lambda x: min(max(x / 6 + 0.5, 0), 1),
    "hardswish": lambda x: x * min(max(x / 6 + 0.5, 0), 1),
    "silu": lambda x: x / (1 + mp.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + mp.erf(x / mp.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))),
    "mish": lambda x: x * mp.tanh(mp.log(1 + mp.exp(x))),
    "elu": lambda x, alpha: max(x, 0) + alpha * (mp.exp(min(x, 0)) - 1),
    "selu": lambda x: SELU_SCALE * (max(x, 0) + SELU_ALPHA * (mp.exp(min(x, 0)) - 1)),
    "softplus": lambda x: mp.log(1 + mp.exp(x)),
    "softsign": lambda x: x / (1 + abs(x)),
    "tanhshrink": lambda x: x - mp.tanh(x),
}
INVERSES = {  # from a saved `y` to its `x`
    "exp": mp.log,
    "exp2": lambda y: mp.log(y, 2),
    "expm1": mp.log1p,
    "tanh": mp.atanh,
    "sigmoid": TEXTBOOK["logit"],
    "sqrt": lambda y: y * y if y > 0 else mp.j,
    "rsqrt": lambda y: y**-2 if y > 0 else mp.j,
}
POINTS = [
    1e-20,
    3e-5,
    0.2,
    0.5 + 2**-40,
    1 - 2**-40,
    1 + 2**-40,
    1.41,
    1.42,
    2.001,
    5.3,
    9.9,
    17.01,
    25.7,
    600.1,
    *ROOTS,
]


def exactly(number):
    top, bottom = number.as_integer_ratio()
    return mp.mpf(top) / bottom


@pytest.mark.parametrize(("kind", "backward"), OPS)
def test_true_values_are_within_a_sixteenth_of_an_f64_ulp_of_mpmath(kind, backward):
    huge = [1e22, 6381956970095103 * 2.0**797] if kind in ("sin", "cos", "tan") else []
    points = np.array([sign * point for point in (*POINTS, *huge) for sign in (1, -1)])
    desc, inputs = unary_problem(kind, "f64", backward, points)
    guarantee = qp.select(desc, device="sm_80").precision_guarantee
    with np.errstate(all="ignore"):
        (true,) = truth(desc, **inputs).values()

    def function(x):
        return (TEXTBOOK.get(kind) or getattr(mp, kind))(x, *desc.params)

    compared = 0
    for point, actual in zip(map(mp.mpf, points), true.function, strict=True):
        x = INVERSES[kind](point) if backward and kind in INVERSES else point
        if isinstance(x, mp.mpc) or isinstance(function(x), mp.mpc):
            assert backward or np.isnan(actual), point
            continue
        step = mp.mpf(10) ** -60
        expected = (function(x + step) - function(x - step)) / (2 * step) if backward else function(x)
        expected = float(expected) if kind == "square" and not backward else expected  # which is correctly rounded
        allowed = max(abs(expected) * 2.0**-53, guarantee.max_abs_error, 2.0**-990) / 16
        assert abs(exactly(actual) - expected) <= allowed, point
        compared += 1
    assert compared >= 6


def worst_share(desc, inputs, output):
    guarantee = qp.select(desc, device="sm_80").precision_guarantee
    (name,) = evaluate(desc, **inputs)
    return error_shares(desc, guarantee, inputs, {name: samples.cast([output], desc.element)})[name].max()


@pytest.mark.parametrize("element", FLOATS)
def test_errors_are_counted_in_last_places_of_the_output(element):
    desc = qp.UnaryDescriptor(kind="exp2", element=element, shape=(1,))
    limit = qp.select(desc, device="sm_80").precision_guarantee.max_ulp
    ulp = 2.0 ** (3 - {"f16": 10, "bf16": 7, "f32": 23, "f64": 52}[element])
    for ulps in range(4):
        assert worst_share(desc, {"x": samples.cast([3], element)}, 8 + ulps * ulp) == ulps / limit


@pytest.mark.parametrize(
    ("kind", "inputs", "accepted", "refused"),
    [
        ("relu", {"x": 1}, [1], [1 + 2**-23, np.nan, np.inf]),
        ("log", {"x": -1}, [np.nan], [0, -np.inf]),
        ("log", {"x": 0}, [-np.inf], [np.inf, np.nan, -3.4e38]),
        ("exp", {"x": 100}, [np.inf], [3.4e38, -np.inf, np.nan]),
        ("exp", {"x": 88}, [1.6516363e38], [np.inf]),
        ("exp", {"x": -80}, [0, 2**-101], [2**-99]),
        ("exp", {"x": -60}, [8.7565108e-27], [0]),
        ("gelu_tanh", {"x": -6}, [0, 2e-7], [3e-7]),
        ("silu", {"x": -1.2784646, "dy": 1000}, [0, 2e-4], [3e-4]),
        ("sin", {"x": 1.5707964, "dy": 1}, [-4.371139e-8], [0]),
        ("reciprocal", {"x": 1e-30, "dy": 1e-30}, [-1e30, -np.inf], []),
        ("reciprocal", {"x": 1e-18, "dy": 1e-30}, [-1e6], [-np.inf]),
    ],
)
def test_the_exemptions_reach_no_further_than_the_spec_says(kind, inputs, accepted, refused):
    descriptor = qp.UnaryBackwardDescriptor if "dy" in inputs else qp.UnaryDescriptor
    desc = descriptor(kind=kind, element="f32", shape=(1,), params=PARAMS.get(kind))
    arrays = {name: np.float32([value]) for name, value in inputs.items()}
    assert all(worst_share(desc, arrays, output) <= 1 for output in accepted)
    assert all(worst_share(desc, arrays, output) > 1 for output in refused)


def test_a_gates_bound_is_scaled_by_the_other_half():
    desc = qp.GatedActivationDescriptor(kind="glu", element="f32", shape=(2,))
    ulps = qp.select(desc, device="sm_80").precision_guarantee.max_ulp + 1
    assert worst_share(desc, {"x": np.float32([8, 0])}, 4 + ulps * 2**-21) == 1
    assert worst_share(desc, {"x": np.float32([8, 0])}, 4 + (ulps + 1) * 2**-21) > 1


@pytest.mark.parametrize(("name", "bits"), [("EXP", 53), ("SIN", 24), ("ERFC", 11), ("LOG_NORMAL_TAIL", 8)])
def test_the_fitting_tool_reproduces_the_coefficients(name, bits):
    assert fit_polynomials.entry(name, bits) in fit_polynomials.OUTPUT.read_text()
    assert getattr(coefficients, name)[bits].end == fit_polynomials.fits(bits)[name].interval[1]
