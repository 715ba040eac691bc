"""RMS normalization, with its sum in one fixed order, so that no schedule changes a result.

A row is cut into `LEAF`s of neighbours, whose squares are added pairwise. Leaf `i` is added to sum `i % SUMS`, and at
the end the sums are added pairwise too. On a GPU a leaf is a vector, and a sum belongs to a thread.
"""

from quantplan_kernels.dsl.lanes import Lanes
from quantplan_kernels.math.arithmetic import sqrt
from quantplan_kernels.math.precision import good_to

LEAF, SUMS = 8, 256


def pairwise(x: Lanes, left: int = 1) -> Lanes:
    """Neighbouring lanes added, again and again, until so many are left."""
    while len(x) > left:
        x = x[0::2] + x[1::2]
    return x


def leaves(h: Lanes) -> Lanes:
    return pairwise(h * h, len(h) // LEAF)


def inverse_rms(squares: Lanes, width: Lanes, eps: Lanes) -> Lanes:
    with good_to(53):
        return 1 / sqrt(squares / width + eps)


def normalize(h: Lanes, inverse: Lanes, weight: Lanes) -> Lanes:
    return h * inverse * weight
