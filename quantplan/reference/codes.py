"""Codes as numbers, and as stored."""

from typing import Any

import ml_dtypes
import numpy as np

from quantplan.interop.elements import TRAITS, ElementKind
from quantplan.reference.dispatch import Array


def finite_values(dtype: Any, wide: Any) -> Any:
    """Those of a narrow float type that are not negative, in order."""
    values = np.arange(2 ** (ml_dtypes.finfo(dtype).bits - 1), dtype=np.uint8).view(dtype).astype(wide)
    return values[np.isfinite(values)]


def nearest(x: Array, dtype: Any) -> Array:
    """The nearest finite value of a narrow float type, ties to the even code, by search. NaN stays NaN."""
    values = finite_values(dtype, x.dtype)
    midpoints = (values[:-1] + values[1:]) / 2
    below, above = (np.searchsorted(midpoints, np.abs(x), side) for side in ("left", "right"))
    return np.where(np.isnan(x), x, np.copysign(values[np.where(below % 2, above, below)], x))


def pack_nibbles(codes: Array) -> Array:
    nibbles = codes.astype(np.int64) % 16
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).astype(np.uint8)


def unpack_nibbles(packed: Array) -> Array:
    return np.stack([packed % 16, packed // 16], axis=-1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def store(codes: Array, quantized: ElementKind) -> Array:
    return pack_nibbles(codes) if TRAITS[quantized].bits == 4 else codes.astype(TRAITS[quantized].dtype)


def load(stored: Array, quantized: ElementKind) -> Array:
    if TRAITS[quantized].bits == 8:
        return stored.astype(np.float32)
    nibbles = unpack_nibbles(stored).astype(np.float32)
    return np.where(nibbles > 7, nibbles - 16, nibbles) if quantized is ElementKind.S4 else nibbles
