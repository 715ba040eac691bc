"""Signs, limits, roundings, quotients and square roots."""

from operator import or_

import numpy as np

from quantplan_kernels.dsl.cuda.ptx import instruction
from quantplan_kernels.dsl.lanes import Lanes, Value, constant, f32, unify
from quantplan_kernels.dsl.primitives import fma, fold, llvm_math, maximum, minimum, where
from quantplan_kernels.dsl.target import Primitive
from quantplan_kernels.math.precision import is_approximate, rough_on_gpu

HUGE = 2.0**60  # 1 is nothing beside it even in f64, and its square fits f32


def choose(condition: Lanes, if_true: float, if_false: float, like: Lanes) -> Lanes:
    """`where` for two plain numbers, which take the type of `like`."""
    return where(condition, constant(if_true, like.dtype), if_false)


def any_lane(condition: Lanes) -> Lanes:
    return fold(or_, condition)


def limit(x: Lanes, low: float | None = None, high: float | None = None) -> Lanes:
    """Unlike `clamp`, this keeps NaN."""
    x = x if low is None else maximum(constant(low, x.dtype), x)
    return x if high is None else minimum(constant(high, x.dtype), x)


def times_sign(y: Lanes, x: Lanes) -> Lanes:
    """`y`, negated where the sign bit of `x` is set."""
    return (y.bits ^ x.bits & 1 << 8 * x.dtype.itemsize - 1).view(y.dtype)


def nearest_whole(x: Lanes, factor: float) -> tuple[Lanes, Lanes]:
    """A small `x * factor`, rounded: as a float, and in the low bits of an integer. No conversion is needed."""
    shifter = 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    shifted = fma(x, factor, shifter)
    return shifted - shifter, shifted.bits


def _rounding(name: str, gpu_mode: str) -> Primitive[[Lanes], Lanes]:
    primitive: Primitive[[Lanes], Lanes] = Primitive(lambda x: llvm_math(name, x))
    primitive.overload("cuda")(lambda x: instruction(f"cvt.{gpu_mode}.f{8 * x.dtype.itemsize}", x))
    return primitive


floor, ceil, trunc = _rounding("floor", "rmi"), _rounding("ceil", "rpi"), _rounding("trunc", "rzi")


@Primitive
def divide(a: Value, b: Lanes) -> Lanes:
    """`a / b`, for any operands."""
    return a / b


@rough_on_gpu(divide)
def _divide(a: Value, b: Lanes) -> Lanes:
    return instruction("div.full", *unify(a, b))


@Primitive
def ratio(a: Value, b: Lanes) -> Lanes:
    """`a / b` where that is finite and `b` lies within 2^±120, which spares the GPU its checks."""
    return a / b


@ratio.overload("cuda")
def _ratio(a: Value, b: Lanes) -> Lanes | None:
    if b.dtype != f32:
        return None
    inverse = instruction("rcp.approx.ftz", b)
    guess = inverse if isinstance(a, int) and a == 1 else inverse * a
    return guess if is_approximate() else fma(-fma(guess, b, -a), inverse, guess)  # in this order, -0 keeps its sign


@Primitive
def sqrt(x: Lanes) -> Lanes:
    return llvm_math("sqrt", x)


@sqrt.overload("cuda")
def _sqrt(x: Lanes) -> Lanes:
    return instruction("sqrt.approx" if x.dtype == f32 and is_approximate() else "sqrt.rn", x)


@Primitive
def tame_sqrt(x: Lanes) -> Lanes:
    """`sqrt(x)` for a finite `x` that is 0 or at least 2^-90 in size, which spares the GPU its checks."""
    return sqrt(x)


@tame_sqrt.overload("cuda")
def _tame_sqrt(x: Lanes) -> Lanes | None:
    if x.dtype != f32:
        return None
    if is_approximate():
        return instruction("sqrt.approx.ftz", x)
    inverse = instruction("rsqrt.approx.ftz", x + 2.0**-120)
    guess = x * inverse
    return fma(fma(-guess, guess, x), inverse * 0.5, guess)


@Primitive
def rsqrt(x: Lanes) -> Lanes:
    return 1 / sqrt(x)


@rsqrt.overload("cuda")
def _rsqrt(x: Lanes) -> Lanes:
    return instruction("rsqrt.approx", x)  # as close as a root and a division, in f64 too
