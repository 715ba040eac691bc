"""NF4 as bitsandbytes stores it: two indices into one code book a byte, the first in the high nibble."""

import numpy as np

from quantplan_kernels.lanes import Lanes, constant, f32, join, u32
from quantplan_kernels.primitives import call, where
from quantplan_kernels.target import Primitive
from quantplan_kernels.weights.bytewise import cpu_has, look_up

SHORTEST_BLOCK = 32
# Quantiles of the normal distribution, scaled to ±1 (Dettmers et al., "QLoRA", 2023).
CODE_BOOK = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    f32,
)


def indices(words: Lanes, count: int) -> Lanes:
    """The first `count` indices of some u32 words, each in the low four bits of a lane, under whatever lay above it."""
    shifts = constant([4 * (lane ^ 1) for lane in range(min(count, 8))], u32)
    return join([word >> shifts for word in words])


@Primitive
def levels(index: Lanes) -> Lanes:
    """The code book's entries for what `indices` gives."""
    return join([look_up(CODE_BOOK, one & 15) for one in index])


@levels.overload("cpu")
def _levels_by_permuting(index: Lanes) -> Lanes | None:
    if len(index) % 8 or not cpu_has("avx2"):
        return None
    halves = [constant(half.tolist(), f32).ir for half in CODE_BOOK.reshape(2, 8)]

    def eight(index: Lanes) -> Lanes:
        low, high = (Lanes(call("llvm.x86.avx2.permps", half.type, half, index.ir), f32) for half in halves)
        return where(index << 28 >= 2**31, high, low)

    return join([eight(index[start : start + 8]) for start in range(0, len(index), 8)])
