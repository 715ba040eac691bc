"""Which elements share a scale, axis by axis."""

from typing import Any

import numpy as np

from quantplan.planning.granularity import Granularity
from quantplan.reference.dispatch import Array


def block_extents(desc: Granularity) -> list[int | None]:
    """How many neighbours along each axis share a scale; `None` where the whole axis does."""
    rank = len(desc.shape)
    extents: list[int | None] = [None if desc.kind in ("per_tensor", "per_channel") else 1] * rank
    if desc.kind == "per_token":
        extents[-1] = None
    if desc.axis is not None:
        extents[desc.axis] = desc.group_size or 1
    if desc.block_shape:
        extents[-2:] = desc.block_shape
    return extents


def spread(per_block: Any, shape: tuple[int, ...], extents: list[int | None]) -> Array:
    """One value for each block as one for each element."""
    counts = [-(-size // extent) if extent else 1 for size, extent in zip(shape, extents, strict=True)]
    values: Array = np.reshape(per_block, counts)
    for axis, (size, extent) in enumerate(zip(shape, extents, strict=True)):
        if extent:
            values = values.take(np.arange(size) // extent, axis)
    return values


def largest(x: Array, extents: list[int | None]) -> Array:
    """Each block's largest element, or 0 if that is more, in the shape of its scales. A NaN wins."""
    return np.asarray(np.maximum(totals(x, extents, np.maximum), 0))


def totals(x: Array, extents: list[int | None], combine: np.ufunc = np.add) -> Array:
    """Of each block, in the shape of its scales."""
    for axis, extent in reversed(list(enumerate(extents))):
        if extent is None:
            x = combine.reduce(x, axis, initial=0)
        elif x.shape[axis]:
            x = combine.reduceat(x, np.arange(0, x.shape[axis], extent), axis)
    return np.asarray(x)
