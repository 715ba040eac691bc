"""Every unary kind and every gate, a row each: formula, gradient, what the gradient reads, and error bounds.

The host reads these tables too, so nothing here imports numba.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from quantplan_kernels.dsl.lanes import Lanes, f64
from quantplan_kernels.dsl.primitives import absolute, fma, is_nan, rint, where
from quantplan_kernels.formulas import activations
from quantplan_kernels.math import exponential, logarithm, special, trigonometric
from quantplan_kernels.math.arithmetic import HUGE, ceil, divide, floor, ratio, rsqrt, sqrt, tame_sqrt, trunc
from quantplan_kernels.math.powers import cbrt, powi
from quantplan_kernels.math.precision import good_to

Formula: TypeAlias = Callable[..., Lanes]


class Bound(NamedTuple):
    """A result is within `ulp` of the true value, or else within `epsilons` of the arithmetic's epsilon."""

    ulp: int  # in f32 and f64; a 16-bit result is never more than 1 away
    epsilons: int = 0


class Parameter(NamedTuple):
    name: str
    default: float | None = None
    domain: Literal["any", "finite", "not negative", "whole", "not below the last"] = "any"


class Kind(NamedTuple):
    forward: Formula  # of `x` and the parameters
    forward_bound: Bound
    gradient: Formula | None = None  # of `dy`, the saved tensor and the parameters
    gradient_bound: Bound = Bound(0)
    saves: Literal["x", "y"] | None = "x"
    parameters: tuple[Parameter, ...] = ()


def _slope(derivative: Formula) -> Formula:
    return lambda dy, *saved: dy * derivative(*saved)


def _over(denominator: Formula) -> Formula:
    return lambda dy, saved: divide(dy, denominator(saved))


def _over_square(dy: Lanes, x: Lanes) -> Lanes:
    """`dy / x^2`, with no square to overflow."""
    inverse = divide(1, x)
    return dy * inverse * inverse


def _square(x: Lanes) -> Lanes:
    return x * x


def _leg(x: Lanes, offset: float) -> Lanes:
    """`sqrt(x^2 + offset)`, with no square to overflow."""
    return where(absolute(x) > HUGE, absolute(x), tame_sqrt(fma(x, x, offset)))


def _step(x: Lanes) -> Lanes:
    return where(x > 0, 1, where(is_nan(x), x, 0))


def _powi_gradient(dy: Lanes, x: Lanes, n: Lanes) -> Lanes:
    return where(n == 0, 0, dy * (powi(x, n - 1) * n))


EXACT = Bound(0)
_LAMBDA = (Parameter("lambda", 0.5, "not negative"),)

# fmt: off
KINDS = {
    # Signs and roundings
    "neg": Kind(lambda x: -x, EXACT, lambda dy: -dy, EXACT, saves=None),
    "abs": Kind(absolute, EXACT, lambda dy, x: where(x == 0, 0, where(x < 0, -dy, dy)), EXACT),
    "sign": Kind(lambda x: where(x < 0, -1, _step(x)), EXACT),
    "step": Kind(_step, EXACT),
    "floor": Kind(floor, EXACT),
    "ceil": Kind(ceil, EXACT),
    "round": Kind(rint, EXACT),
    "trunc": Kind(trunc, EXACT),
    "frac": Kind(lambda x: x - trunc(x), EXACT),

    # Powers
    "square": Kind(_square, EXACT, lambda dy, x: dy * x * 2, Bound(1)),
    "cube": Kind(lambda x: x * x * x, Bound(2), lambda dy, x: dy * x * x * 3, Bound(3)),
    "reciprocal": Kind(lambda x: divide(1, x), Bound(1), lambda dy, x: _over_square(-dy, x), Bound(4)),
    "sqrt": Kind(sqrt, Bound(1), _over(lambda y: y + y), Bound(1), saves="y"),
    "rsqrt": Kind(rsqrt, Bound(2), lambda dy, y: dy * (y * -0.5) * y * y, Bound(3), saves="y"),
    "cbrt": Kind(cbrt, Bound(2), _over(lambda x: _square(cbrt(x)) * 3), Bound(6)),
    "powi": Kind(powi, Bound(1), _powi_gradient, Bound(3), parameters=(Parameter("n", None, "whole"),)),

    # Exponentials and logarithms
    "exp": Kind(exponential.exp, Bound(2), lambda dy, y: dy * y, Bound(1), saves="y"),
    "exp2": Kind(exponential.exp2, Bound(2), _slope(lambda y: y * math.log(2)), Bound(2), saves="y"),
    "expm1": Kind(exponential.expm1, Bound(3), _slope(lambda y: y + 1), Bound(2), saves="y"),
    "log": Kind(logarithm.log, Bound(2), divide, Bound(1)),
    "log2": Kind(lambda x: logarithm.log(x, 2), Bound(3), _slope(lambda x: divide(1 / math.log(2), x)), Bound(2)),
    "log10": Kind(lambda x: logarithm.log(x, 10), Bound(3), _slope(lambda x: divide(math.log10(math.e), x)), Bound(3)),
    "log1p": Kind(logarithm.log1p, Bound(2), _over(lambda x: 1 + x), Bound(2)),
    "logit": Kind(logarithm.logit, Bound(3),
                  _over(lambda x: where((x < 0) | (x > 1), math.nan, fma(-x, x, x))), Bound(2)),

    # Circular and hyperbolic functions
    "sin": Kind(trigonometric.sin, Bound(2), _slope(trigonometric.cos), Bound(4)),
    "cos": Kind(trigonometric.cos, Bound(2), _slope(lambda x: -trigonometric.sin(x)), Bound(4)),
    "tan": Kind(trigonometric.tan, Bound(4), _slope(lambda x: ratio(1, _square(trigonometric.cos(x)))), Bound(7)),
    "asin": Kind(trigonometric.asin, Bound(3), _slope(lambda x: rsqrt(fma(-x, x, 1))), Bound(4)),
    "acos": Kind(trigonometric.acos, Bound(2), _slope(lambda x: -rsqrt(fma(-x, x, 1))), Bound(4)),
    "atan": Kind(trigonometric.atan, Bound(3), _over(lambda x: fma(x, x, 1)), Bound(2)),
    "sinh": Kind(exponential.sinh, Bound(3), _slope(exponential.cosh), Bound(4)),
    "cosh": Kind(exponential.cosh, Bound(2), _slope(exponential.sinh), Bound(4)),
    "tanh": Kind(exponential.tanh, Bound(2), _slope(lambda y: fma(-y, y, 1)), Bound(2), saves="y"),
    "asinh": Kind(logarithm.asinh, Bound(3), _over(lambda x: _leg(x, 1)), Bound(2)),
    "acosh": Kind(logarithm.acosh, Bound(3), _over(lambda x: _leg(x, -1)), Bound(2)),
    "atanh": Kind(logarithm.atanh, Bound(3), _over(lambda x: fma(-x, x, 1)), Bound(2)),

    # Special functions
    "erf": Kind(special.erf, Bound(2), _slope(special.erf_slope), Bound(4)),
    "erfc": Kind(special.erfc, Bound(6), _slope(lambda x: -special.erf_slope(x)), Bound(4)),
    "lgamma": Kind(special.lgamma, Bound(6, 8)),

    # Activations made of straight lines and parabolas
    "relu": Kind(activations.relu, EXACT, lambda dy, x: where(x <= 0, 0, dy), EXACT),
    "relu6": Kind(lambda x: activations.hardtanh(x, 0, 6), EXACT,
                  lambda dy, x: activations.hardtanh_gradient(dy, x, 0, 6), EXACT),
    "hardtanh": Kind(activations.hardtanh, EXACT, activations.hardtanh_gradient, EXACT,
                     parameters=(Parameter("min", -1), Parameter("max", 1, "not below the last"))),
    "threshold": Kind(lambda x, threshold, value: where(x <= threshold, value, x), EXACT,
                      lambda dy, x, threshold, _: where(x <= threshold, 0, dy), EXACT,
                      parameters=(Parameter("threshold"), Parameter("value"))),
    "leaky_relu": Kind(lambda x, slope: where(x > 0, x, x * slope), Bound(1),
                       lambda dy, x, slope: where(x > 0, dy, dy * slope), Bound(1),
                       parameters=(Parameter("slope", 0.01, "finite"),)),
    "hardshrink": Kind(lambda x, threshold: where(absolute(x) <= threshold, 0, x), EXACT,
                       activations.shrink_gradient, EXACT, parameters=_LAMBDA),
    "softshrink": Kind(activations.softshrink, Bound(1), activations.shrink_gradient, EXACT, parameters=_LAMBDA),
    "hardsigmoid": Kind(activations.hardsigmoid, Bound(2),
                        lambda dy, x: activations.hardtanh_gradient(dy * (1 / 6), x, -3, 3), Bound(2)),
    "hardswish": Kind(activations.hardswish, Bound(4), activations.hardswish_gradient, Bound(4)),

    # Smooth activations
    "sigmoid": Kind(exponential.sigmoid, Bound(3), _slope(lambda y: y * (1 - y)), Bound(3), saves="y"),
    "silu": Kind(activations.silu, Bound(4), _slope(activations.silu_slope), Bound(7, 2)),
    "gelu": Kind(special.gelu, Bound(7), _slope(special.gelu_slope), Bound(7, 1)),
    "gelu_tanh": Kind(activations.gelu_tanh, Bound(4, 2), _slope(activations.gelu_tanh_slope), Bound(6, 2)),
    "mish": Kind(activations.mish, Bound(5), _slope(activations.mish_slope), Bound(6, 2)),
    "elu": Kind(activations.elu, Bound(4), _slope(activations.elu_slope), Bound(4),
                parameters=(Parameter("alpha", 1, "finite"),)),
    "selu": Kind(activations.selu, Bound(4), _slope(activations.selu_slope), Bound(4)),
    "softplus": Kind(activations.softplus, Bound(3), _slope(exponential.sigmoid), Bound(4)),
    "softsign": Kind(activations.softsign, Bound(2), lambda dy, x: _over_square(dy, 1 + absolute(x)), Bound(6)),
    "tanhshrink": Kind(exponential.tanhshrink, Bound(5), _slope(lambda x: _square(exponential.tanh(x))), Bound(6)),
}
# fmt: on

GATES = {
    "glu": KINDS["sigmoid"]._replace(gradient=_slope(activations.sigmoid_slope), gradient_bound=Bound(6), saves="x"),
    "reglu": KINDS["relu"],
    "swiglu": KINDS["silu"],
    "geglu": KINDS["gelu"],
    "geglu_tanh": KINDS["gelu_tanh"],
    "swiglu_clamped": Kind(
        activations.capped_swish,
        Bound(6),
        activations.capped_swish_gradient,
        Bound(8, 3),
        parameters=(Parameter("alpha", 1.702), Parameter("limit", 7)),
    ),
}


class Up(NamedTuple):
    """What a gated kind does to the half that is not the gate. The kind's bounds allow for it."""

    forward: Formula = lambda a: a  # of `a` and the kind's parameters
    gradient: Formula = lambda dy, a: dy


UPS = {
    "swiglu_clamped": Up(
        lambda a, _, limit: activations.clamped_plus_one(a, limit),
        lambda dy, a, _, limit: where(absolute(a) <= limit, dy, 0),
    )
}


def at_precision(formula: Formula, precision_bits: int) -> Formula:
    """`formula` for a result whose significand has `precision_bits` bits. f64 lanes always get all of theirs."""

    def evaluate(*operands: Lanes) -> Lanes:
        with good_to(53 if operands[0].dtype == f64 else min(precision_bits, 24)):
            return formula(*operands)

    return evaluate
