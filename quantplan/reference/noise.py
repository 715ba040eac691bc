"""The reference for stochastic rounding."""

from math import prod
from typing import Any

import numpy as np

from quantplan.reference import codes
from quantplan.reference.dispatch import Array


def philox(counters: Array, key: int) -> Any:
    """Philox-4×32-7, with a row of four words for each counter."""
    state = np.zeros((len(counters), 4), np.uint64)
    state[:, 0], state[:, 1] = counters % 2**32, counters // 2**32
    for turn in range(7):
        keys = [(key + turn * 0x9E3779B9) % 2**32, (key // 2**32 + turn * 0xBB67AE85) % 2**32]
        products = state[:, [2, 0]] * np.array([0xCD9E8D57, 0xD2511F53], np.uint64)
        state[:, 0::2] = products // 2**32 ^ state[:, 1::2] ^ np.array(keys, np.uint64)
        state[:, 1::2] = products % 2**32
    return state.astype("<u4")


def thresholds(shape: tuple[int, ...], seed: Any) -> Any:
    words = philox(np.arange(-(-prod(shape) // 8), dtype=np.uint64), np.asarray(seed).item() % 2**64)
    return (words.view("<u2").ravel()[: prod(shape)].reshape(shape) + 0.5) / 2**16


def to_whole(x: Array, seed: Any) -> Any:
    (part, whole), threshold = np.modf(x), thresholds(x.shape, seed)
    return whole + (part > threshold) - (part <= threshold - 1)


def to_neighbour(x: Array, dtype: Any, seed: Any) -> Any:
    """One of the two values of a narrow float type around each magnitude. NaN stays NaN."""
    values = codes.finite_values(dtype, x.dtype)
    below = np.minimum(np.searchsorted(values, np.abs(x), "right"), len(values) - 1) - 1
    share = (np.abs(x) - values[below]) / (values[below + 1] - values[below])
    return np.where(np.isnan(x), x, np.copysign(values[below + (share > thresholds(x.shape, seed))], x))
