"""A block's scale from its amaxes. A NaN among them makes the scale NaN."""

from quantplan_kernels.dsl.lanes import Lanes
from quantplan_kernels.dsl.primitives import clamp, maximum, minimum, rint, where


def float_scale(amax: Lanes, cap: Lanes, largest: float) -> Lanes:
    return maximum(minimum(amax, cap) / largest, 1 / (512 * largest))


def symmetric_scale(amax: Lanes, cap: Lanes, q_max: Lanes, smallest: float) -> Lanes:
    return _usable(amax, minimum(amax, cap) / q_max, smallest)


def asymmetric_scale(above: Lanes, below: Lanes, q_min: Lanes, q_max: Lanes, smallest: float) -> Lanes:
    return _usable(above + below, (above + below) / (q_max - q_min), smallest)


def zero_point(below: Lanes, scale: Lanes, q_min: Lanes, q_max: Lanes) -> Lanes:
    return rint(clamp(q_min + below / scale, q_min, q_max))


def _usable(reach: Lanes, scale: Lanes, smallest: float) -> Lanes:
    return where(reach == 0, 1, maximum(scale, smallest))
