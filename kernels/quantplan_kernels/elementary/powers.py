"""Cube roots, and whole powers whose exponent is known only at launch."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from quantplan_kernels.elementary.arithmetic import ratio, times_sign
from quantplan_kernels.elementary.exponential import exp2
from quantplan_kernels.elementary.logarithm import log
from quantplan_kernels.elementary.precision import ROUGH_BITS, good_to, is_rough
from quantplan_kernels.lanes import Lanes, builder, constant, each, f32, u32
from quantplan_kernels.primitives import absolute, branch, fma, is_nan, where

T = TypeVar("T")


def cbrt(x: Lanes) -> Lanes:
    a = absolute(x)
    with good_to(ROUGH_BITS):
        guess = root = exp2(log(a, 2) * (1 / 3))
    if not is_rough():
        for _ in range(1 if x.dtype == f32 else 2):  # each of Newton's steps doubles the 14 bits of the guess
            root = fma(ratio(a, root * root) - root, 1 / 3, root)
        root = where((a > 0) & (a < np.inf), root, guess)
    return times_sign(root, x)


class _Product(NamedTuple):
    """A rounded product and what the roundings have lost, which would otherwise grow with the exponent."""

    value: Lanes
    lost: Lanes

    def times(self, other: "_Product") -> "_Product":
        value = self.value * other.value
        lost = fma(self.lost, other.value, fma(self.value, other.value, -value))
        return _Product(value, fma(self.value, other.lost, lost))


def powi(x: Lanes, n: Lanes) -> Lanes:
    """`x^n` by squaring, for one whole float `n`."""

    def inverted() -> _Product:
        inverse = 1 / x
        return _Product(inverse, fma(-inverse, x, 1) * inverse)

    base = branch(n < 0, inverted, lambda: _Product(x, constant([0] * len(x), x.dtype)))
    count = absolute(n).to(u32)
    highest_bit = (absolute(n).bits & -1 << np.finfo(n.dtype).nmant).view(n.dtype).to(u32)

    def step(bit: Lanes, power: _Product) -> _Product:
        square = power.times(power)
        return branch(count & bit != 0, lambda: square.times(base), lambda: square)

    value, lost = _for_lower_bits(highest_bit, step, base)
    if not is_rough():
        value = where(absolute(lost) < absolute(value), value + lost, value)  # but for zeros and infinities
    return branch(n == 0, lambda: where(is_nan(x), x, 1), lambda: value)


def _for_lower_bits(bit: Lanes, step: Callable[[Lanes, T], T], first: T) -> T:
    """A loop that takes `first` through `step` for each power of two below `bit`, downwards."""
    code = builder()
    before, head, body, after = code.block, *(code.append_basic_block() for _ in range(3))
    code.branch(head)
    code.position_at_end(head)
    state = each(lambda start: Lanes(code.phi(start.ir.type), start.dtype), (bit, first))
    each(lambda phi, start: phi.ir.add_incoming(start.ir, before), state, (bit, first))
    lower = state[0] >> 1
    code.cbranch((lower != 0).ir, body, after)
    code.position_at_end(body)
    following = lower, step(lower, state[1])
    each(lambda phi, value: phi.ir.add_incoming(value.ir, code.block), state, following)
    code.branch(head)
    code.position_at_end(after)
    result: T = state[1]
    return result
