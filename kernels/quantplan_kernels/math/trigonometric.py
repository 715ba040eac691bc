"""Sine and cosine for arguments of any size, and the inverse functions."""

from math import pi

import numpy as np

from quantplan_kernels.dsl.lanes import Lanes, constant, each, unsigned
from quantplan_kernels.dsl.primitives import absolute, branch, fma, multiply_high, rarely, where
from quantplan_kernels.math.arithmetic import HUGE, any_lane, limit, nearest_whole, ratio, tame_sqrt, times_sign
from quantplan_kernels.math.coefficients import ASIN, ATAN, COS, SIN, TWO_OVER_PI
from quantplan_kernels.math.precision import Fits, pieces, polynomial


def _odd(fits: Fits, x: Lanes, square: Lanes) -> Lanes:
    return fma(polynomial(fits, square) * square, x, x)


def _reduce(a: Lanes) -> tuple[Lanes, Lanes]:
    """`k`, in an integer's low bits, and `r` within about ±π/4, such that `a = k π/2 + r`."""
    whole, k = nearest_whole(a, 2 / pi)
    r = a
    for piece in pieces(1 / TWO_OVER_PI, a.dtype, 3):
        r = fma(whole, -piece, r)
    reach = 2.0 ** (np.finfo(a.dtype).nmant * 0.7)

    def mend(a: Lanes, k: Lanes, r: Lanes) -> tuple[Lanes, ...]:
        return a, *each(lambda new, old: where((a > reach) & (a < np.inf), new, old), _reduce_far(a), (k, r))

    k, r = branch(any_lane(a > reach), lambda: rarely(mend, a, k, r)[1:], lambda: (k, r))
    return k, r


def _reduce_far(a: Lanes) -> tuple[Lanes, Lanes]:
    """Payne and Hanek's reduction: `a 2/π` modulo 4 in fixed point, from the only three words of 2/π that matter."""
    info, signed = np.finfo(a.dtype), np.dtype(f"i{a.dtype.itemsize}")
    width = info.bits
    significand = a.bits & (1 << info.nmant) - 1 | 1 << info.nmant
    first, second, third = _window(a)
    partial = significand * second
    low = partial + multiply_high(significand, third)
    high = significand * first + multiply_high(significand, second) + (low < partial).to(low.dtype)
    # `high` has the two bits of k, then the fraction. Read as signed, each word is its distance from the one above.
    top = ((high << 2).view(signed) >> 2) + (low >> width - 1).view(signed)
    coarse = top.to(a.dtype)
    fine = fma(low.view(signed).to(a.dtype), 2.0**-width, (top - coarse.to(signed)).to(a.dtype))
    unit, unit_rest = pieces(4 / TWO_OVER_PI / 2**width, a.dtype, 2)
    return high + (1 << width - 3) >> width - 2, fma(coarse, unit, fma(coarse, unit_rest, fine * unit))


def _window(a: Lanes) -> list[Lanes]:
    """Three words of 2/π, from the bit whose product with the last place of `a` is 2."""
    info = np.finfo(a.dtype)
    width, offset = info.bits, (a.bits >> info.nmant) - (info.maxexp - 1)
    places = [width * (word + 1) - info.nmant - 2 for word in range(info.maxexp // width + 3)]
    words = [constant(int(TWO_OVER_PI * 2**place) % 2**width, unsigned(a.dtype)) for place in places]
    while step := (len(words) - 3) // 2:  # a barrel shifter, as a table would need memory
        skip = offset & step * width != 0
        words = [where(skip, later, word) for word, later in zip(words, words[step:], strict=False)]
    shift = offset & width - 1
    return [words[i] << shift | words[i + 1] >> 1 >> width - 1 - shift for i in range(3)]


def sin_and_cos(x: Lanes) -> tuple[Lanes, Lanes]:
    k, r = _reduce(absolute(x))
    square, swap = r * r, k & 1 != 0
    sine, cosine = _odd(SIN, r, square), fma(polynomial(COS, square), square, 1)
    to_sign = 8 * x.dtype.itemsize - 2  # the shift that takes a half turn to the sign bit
    return (
        times_sign(where(swap, cosine, sine), k << to_sign ^ x.bits),
        times_sign(where(swap, sine, cosine), k + 1 << to_sign),
    )


def sin(x: Lanes) -> Lanes:
    return sin_and_cos(x)[0]


def cos(x: Lanes) -> Lanes:
    return sin_and_cos(x)[1]


def tan(x: Lanes) -> Lanes:
    return ratio(*sin_and_cos(x))


def _arc(a: Lanes) -> Lanes:
    """`asin(a)` up to ½, and `acos(a) / 2` beyond."""
    square = where(a > 0.5, fma(a, -0.5, 0.5), a * a)
    return _odd(ASIN, where(a > 0.5, tame_sqrt(square), a), square)


def asin(x: Lanes) -> Lanes:
    a = absolute(x)
    arc = _arc(a)
    return times_sign(where(a > 0.5, fma(arc, -2, pi / 2), arc), x)


def acos(x: Lanes) -> Lanes:
    a = absolute(x)
    arc = times_sign(_arc(a), x)
    return where(a > 0.5, where(x < 0, fma(arc, 2, pi), arc + arc), pi / 2 - arc)


def atan(x: Lanes) -> Lanes:
    a = limit(absolute(x), high=HUGE)
    slope = where(a > 1, ratio(1, a), a)
    arc = _odd(ATAN, slope, slope * slope)
    return times_sign(where(a > 1, pi / 2 - arc, arc), x)
