"""The reference for the unary ops: each function and its derivative in long double, in forms that do not cancel."""

from collections.abc import Callable
from math import factorial
from typing import Any, NamedTuple

import numpy as np

from quantplan.interop.elements import TRAITS, arithmetic_of
from quantplan.ops.unary import Unary, UnaryBackwardDescriptor, UnaryDescriptor
from quantplan.reference import special
from quantplan.reference.accuracy import Truth, truth, widen
from quantplan.reference.dispatch import Array
from quantplan.reference.special import PI, Real

LN2, LN10 = np.log(Real(2)), np.log(Real(10))
SELU_SCALE, SELU_ALPHA = Real("1.0507009873554804934193349852946"), Real("1.6732632423543772848170429916717")
GELU_SCALE, GELU_CUBIC = np.sqrt(8 / PI), Real("0.044715")


class Function(NamedTuple):
    value: Callable[..., Any]
    slope: Callable[..., Any] | None = None
    reads: str = "x"  # what `slope` is a function of
    flat: Callable[..., Any] | None = None  # where the gradient is 0 whatever `dy` is


def finite(x: Array) -> Any:
    """Infinities as numbers far beyond f64, so that a product with 0 gives the limit."""
    return np.clip(x, -np.sqrt(np.finfo(Real).max), np.sqrt(np.finfo(Real).max))


def damped(x: Array, share: Array) -> Any:
    return np.where(x < 0, finite(x), x) * share


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def sigmoid_slope(x: Array) -> Any:
    return sigmoid(x) * sigmoid(-x)


def softplus(x: Array) -> Any:
    return np.logaddexp(x, 0)


def normal_cdf(x: Array) -> Any:
    return special.erfc(-x, 0.5) / 2


def gelu_tanh_argument(x: Array) -> Any:
    return GELU_SCALE * (x + GELU_CUBIC * x * x * x)


def gelu_tanh_slope(x: Array) -> Any:
    x = np.clip(x, -1e6, 1e6)
    u = gelu_tanh_argument(x)
    return sigmoid(u) + x * sigmoid_slope(u) * GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x)


def mish_slope(x: Array) -> Any:
    return np.tanh(softplus(x)) + finite(x) * sigmoid(x) / np.cosh(softplus(x)) ** 2


def tanhshrink(x: Array) -> Any:
    """Near 0, `(x cosh(x) - sinh(x)) / cosh(x)`, by the series of the numerator."""
    near, series = np.clip(x, -1, 1), np.zeros_like(x)
    for n in range(10, 0, -1):
        series = (series + Real(2 * n) / Real(factorial(2 * n)) / (2 * n + 1)) * near * near
    return np.where(np.abs(x) < 1, near * series / np.cosh(near), x - np.tanh(x))


def logit(x: Array) -> Any:
    return np.where(x < 0.25, np.log(x / (1 - x)), 2 * np.arctanh(2 * x - 1))


def keeping_nan(x: Array, y: Any) -> Any:
    return np.where(np.isnan(x), x, y)


def clip(x: Array, low: Any, high: Any) -> Any:
    return np.select([x <= low, x >= high], [low, high], x)


def one(x: Array, *_: Any) -> Any:
    return np.ones_like(x)


def outside(x: Array, low: Any, high: Any) -> Any:
    return (x <= low) | (x >= high)


def within(x: Array, bound: Any) -> Any:
    return np.abs(x) <= bound


FUNCTIONS = {
    "neg": Function(np.negative, lambda dy: -one(dy), "dy"),
    "abs": Function(np.abs, lambda x: np.where(x < 0, -1, one(x)), flat=lambda x: x == 0),
    "sign": Function(lambda x: np.sign(x) + 0),
    "step": Function(lambda x: keeping_nan(x, x > 0)),
    "floor": Function(np.floor),
    "ceil": Function(np.ceil),
    "round": Function(np.rint),
    "trunc": Function(np.trunc),
    "frac": Function(lambda x: x - np.trunc(x)),
    # The product of two f64 would be rounded twice on its way through long double.
    "square": Function(lambda x: widen(np.square(x.astype(np.float64))), lambda x: 2 * x),
    "cube": Function(lambda x: x * x * x, lambda x: 3 * x * x),
    "reciprocal": Function(lambda x: 1 / x, lambda x: -1 / (x * x)),
    "sqrt": Function(np.sqrt, lambda y: 0.5 / y, "y"),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), lambda y: -0.5 * y * y * y, "y"),
    "cbrt": Function(np.cbrt, lambda x: 1 / (3 * np.cbrt(x) ** 2)),
    "powi": Function(
        lambda x, n: keeping_nan(x, x**n), lambda x, n: keeping_nan(x, n * x ** (n - 1)), flat=lambda x, n: n == 0
    ),
    "exp": Function(np.exp, lambda y: y, "y"),
    "exp2": Function(np.exp2, lambda y: y * LN2, "y"),
    "expm1": Function(np.expm1, lambda y: y + 1, "y"),
    "log": Function(np.log, lambda x: 1 / x),
    "log2": Function(np.log2, lambda x: 1 / (x * LN2)),
    "log10": Function(np.log10, lambda x: 1 / (x * LN10)),
    "log1p": Function(np.log1p, lambda x: 1 / (1 + x)),
    "logit": Function(logit, lambda x: np.where((x < 0) | (x > 1), np.nan, 1 / (x * (1 - x)))),
    "sin": Function(np.sin, np.cos),
    "cos": Function(np.cos, lambda x: -np.sin(x)),
    "tan": Function(np.tan, lambda x: 1 + np.tan(x) ** 2),
    "asin": Function(np.arcsin, lambda x: 1 / np.sqrt((1 - x) * (1 + x))),
    "acos": Function(np.arccos, lambda x: -1 / np.sqrt((1 - x) * (1 + x))),
    "atan": Function(np.arctan, lambda x: 1 / (1 + x * x)),
    "sinh": Function(np.sinh, np.cosh),
    "cosh": Function(np.cosh, np.sinh),
    "tanh": Function(np.tanh, lambda y: (1 - y) * (1 + y), "y"),
    "asinh": Function(np.arcsinh, lambda x: 1 / np.hypot(x, 1)),
    "acosh": Function(np.arccosh, lambda x: 1 / np.sqrt(np.abs(x) - 1) / np.sqrt(np.abs(x) + 1)),
    "atanh": Function(np.arctanh, lambda x: 1 / ((1 - x) * (1 + x))),
    "erf": Function(special.erf, lambda x: 2 / np.sqrt(PI) * special.gaussian(x, 1)),
    "erfc": Function(special.erfc, lambda x: -2 / np.sqrt(PI) * special.gaussian(x, 1)),
    "lgamma": Function(special.lgamma),
    "relu": Function(lambda x: clip(x, 0, np.inf), one, flat=lambda x: x <= 0),
    "relu6": Function(lambda x: clip(x, 0, 6), one, flat=lambda x: outside(x, 0, 6)),
    "hardtanh": Function(clip, one, flat=outside),
    "threshold": Function(lambda x, at, value: np.where(x <= at, value, x), one, flat=lambda x, at, _: x <= at),
    "leaky_relu": Function(lambda x, slope: np.where(x > 0, x, x * slope), lambda x, slope: np.where(x > 0, 1, slope)),
    "hardshrink": Function(lambda x, bound: np.where(within(x, bound), 0, x), one, flat=within),
    "softshrink": Function(lambda x, bound: np.where(within(x, bound), 0, x - np.sign(x) * bound), one, flat=within),
    "hardsigmoid": Function(lambda x: clip(x + 3, 0, 6) / 6, lambda x: one(x) / 6, flat=lambda x: outside(x, -3, 3)),
    "hardswish": Function(
        lambda x: damped(x, clip(x + 3, 0, 6) / 6),
        lambda x: np.where(x >= 3, 1, (2 * x + 3) / 6),
        flat=lambda x: x <= -3,
    ),
    "sigmoid": Function(sigmoid, lambda y: y * (1 - y), "y"),
    "silu": Function(lambda x: damped(x, sigmoid(x)), lambda x: sigmoid(x) + finite(x) * sigmoid_slope(x)),
    "gelu": Function(
        lambda x: damped(x, normal_cdf(x)),
        lambda x: normal_cdf(x) + np.clip(x, -100, 100) * special.gaussian(x, 0.5) / np.sqrt(2 * PI),
    ),
    "gelu_tanh": Function(lambda x: damped(x, sigmoid(gelu_tanh_argument(x))), gelu_tanh_slope),
    "mish": Function(lambda x: damped(x, np.tanh(softplus(x))), mish_slope),
    "elu": Function(
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x))
    ),
    "selu": Function(
        lambda x: SELU_SCALE * np.where(x > 0, x, SELU_ALPHA * np.expm1(x)),
        lambda x: SELU_SCALE * np.where(x > 0, 1, SELU_ALPHA * np.exp(x)),
    ),
    "softplus": Function(softplus, sigmoid),
    "softsign": Function(lambda x: finite(x) / (1 + np.abs(finite(x))), lambda x: 1 / (1 + np.abs(x)) ** 2),
    "tanhshrink": Function(tanhshrink, lambda x: np.tanh(x) ** 2),
}


def gradient(function: Function, dy: Array, saved: Array, *params: Any) -> Truth:
    assert function.slope is not None
    flat = function.flat(saved, *params) if function.flat else False
    slope = np.where(flat, 0, function.slope(saved, *params))
    return Truth(np.where(flat, 0, dy * slope), slope, dy, is_slope=True)


def _params(desc: Unary) -> Array:
    return widen(np.array(desc.params, TRAITS[arithmetic_of(desc.element)].dtype))


@truth.register
def _(desc: UnaryDescriptor, x: Array) -> dict[str, Truth]:
    value = FUNCTIONS[desc.kind].value(widen(x).ravel(), *_params(desc)).reshape(desc.shape)
    return {"y": Truth(value, value)}


@truth.register
def _(desc: UnaryBackwardDescriptor, **inputs: Array) -> dict[str, Truth]:
    function = FUNCTIONS[desc.kind]
    dy, saved = (np.atleast_1d(widen(inputs[name])) for name in ("dy", function.reads))
    value, slope, *_ = gradient(function, dy, saved, *_params(desc))
    return {"dx": Truth(value.reshape(desc.shape), slope.reshape(desc.shape), dy.reshape(desc.shape), is_slope=True)}
