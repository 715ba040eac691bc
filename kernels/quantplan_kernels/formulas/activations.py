"""The activations that are more than a line, and their slopes."""

from math import pi, sqrt

from quantplan_kernels.dsl.lanes import Lanes, Value
from quantplan_kernels.dsl.primitives import absolute, fma, maximum, minimum, where
from quantplan_kernels.math.arithmetic import limit, ratio, times_sign
from quantplan_kernels.math.exponential import exp, expm1, quick_exp, sigmoid
from quantplan_kernels.math.logarithm import finite_log1p
from quantplan_kernels.math.precision import is_approximate

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_DEPTH = 1.7580993408473768599402175208123  # the scale times alpha

_GELU_LINEAR = 2 * sqrt(2 / pi)  # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_SETTLED = 1000  # beyond this every sigmoid is 0 or 1, even in f64. Stopping there avoids infinity times 0
_MISH_SETTLED = 22

ALPHA_RANGE = 0.001, 1000  # with a smaller one, a large `x` would show what its sigmoid loses to underflow
_SWISH_SETTLED = _SETTLED / ALPHA_RANGE[0]


def relu(x: Lanes) -> Lanes:
    return where(x <= 0, 0, x)


def hardtanh(x: Lanes, low: Value, high: Value) -> Lanes:
    return where(x <= low, low, where(x >= high, high, x))


def hardtanh_gradient(dy: Lanes, x: Lanes, low: Value, high: Value) -> Lanes:
    return where((x <= low) | (x >= high), 0, dy)


def hardsigmoid(x: Lanes) -> Lanes:
    return limit(x + 3, 0, 6) * (1 / 6)


def hardswish(x: Lanes) -> Lanes:
    return limit(x, low=-3) * hardsigmoid(x)


def hardswish_gradient(dy: Lanes, x: Lanes) -> Lanes:
    return where(x <= -3, 0, where(x >= 3, dy, dy * ((x + 1.5) * (1 / 3))))


def softshrink(x: Lanes, threshold: Lanes) -> Lanes:
    return where(absolute(x) <= threshold, 0, where(x < 0, x + threshold, x - threshold))


def shrink_gradient(dy: Lanes, x: Lanes, threshold: Lanes) -> Lanes:
    return where(absolute(x) <= threshold, 0, dy)


def elu(x: Lanes, alpha: Lanes) -> Lanes:
    return where(x > 0, x, alpha * expm1(x))


def elu_slope(x: Lanes, alpha: Lanes) -> Lanes:
    return where(x > 0, 1, alpha * exp(x))


def selu(x: Lanes) -> Lanes:
    return where(x > 0, x * _SELU_SCALE, expm1(x) * _SELU_DEPTH)


def selu_slope(x: Lanes) -> Lanes:
    return where(x > 0, _SELU_SCALE, quick_exp(x) * _SELU_DEPTH)


def softplus(x: Lanes) -> Lanes:
    return limit(x, low=0) + finite_log1p(quick_exp(-absolute(x)))


def softsign(x: Lanes) -> Lanes:
    x = limit(x, -(2.0**60), 2.0**60)
    return ratio(x, 1 + absolute(x))


def _sigmoid_and_slope(x: Lanes, correction: Lanes | None = None) -> tuple[Lanes, Lanes]:
    small = quick_exp(-absolute(x), None if correction is None else times_sign(-correction, x))
    upper = ratio(1, 1 + small)
    lower = small * upper
    return where(x < 0, lower, upper), lower * upper


def sigmoid_slope(x: Lanes) -> Lanes:
    return _sigmoid_and_slope(x)[1]


def silu(x: Lanes) -> Lanes:
    return limit(x, low=-_SETTLED) * sigmoid(x)


def silu_slope(x: Lanes) -> Lanes:
    value, slope = _sigmoid_and_slope(x)
    return fma(limit(x, -_SETTLED, _SETTLED), slope, value)


def _swish_argument(x: Lanes, alpha: Lanes) -> tuple[Lanes, Lanes | None]:
    """`alpha x`, and what its rounding lost where that counts: it would cost 60 ulp in the tail."""
    x = limit(x, -_SWISH_SETTLED, _SWISH_SETTLED)
    product = x * alpha
    return product, None if is_approximate() else fma(x, alpha, -product)


def capped_swish(x: Lanes, alpha: Lanes, cap: Lanes) -> Lanes:
    """`x sigmoid(alpha x)`, with `x` at most `cap`."""
    x = limit(minimum(cap, x), low=-_SWISH_SETTLED)
    share = sigmoid(x * alpha) if is_approximate() else _sigmoid_and_slope(*_swish_argument(x, alpha))[0]
    return x * share


def capped_swish_gradient(dy: Lanes, x: Lanes, alpha: Lanes, cap: Lanes) -> Lanes:
    product, correction = _swish_argument(x, alpha)
    value, slope = _sigmoid_and_slope(product, correction)
    return where(x <= cap, dy * fma(product, slope, value), 0)


def clamped_plus_one(x: Lanes, cap: Lanes) -> Lanes:
    return maximum(-cap, minimum(cap, x)) + 1


def gelu_tanh(x: Lanes) -> Lanes:
    return limit(x, low=-_SETTLED) * sigmoid(x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR))


def gelu_tanh_slope(x: Lanes) -> Lanes:
    x = limit(x, -_SETTLED, _SETTLED)
    square = x * x
    value, slope = _sigmoid_and_slope(x * fma(square, _GELU_CUBIC, _GELU_LINEAR))
    return fma(x * fma(square, 3 * _GELU_CUBIC, _GELU_LINEAR), slope, value)


def _mish_terms(x: Lanes) -> tuple[Lanes, Lanes]:
    """`e^x`, and the `n` for which `tanh(softplus(x)) = n / (n + 2)`."""
    grown = quick_exp(limit(x, high=_MISH_SETTLED))
    return grown, fma(grown, grown, grown + grown)


def mish(x: Lanes) -> Lanes:
    _, n = _mish_terms(x)
    return limit(x, low=-_SETTLED) * ratio(n, n + 2)


def mish_slope(x: Lanes) -> Lanes:
    grown, n = _mish_terms(x)
    rest = ratio(fma(grown, grown, grown), n + 2)
    return ratio(fma(limit(x, -_SETTLED, _MISH_SETTLED) * 4, rest, n), n + 2)
