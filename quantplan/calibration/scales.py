"""The search for scales that lose least where it matters, through a format's own encoder."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

import quantplan.torch as qt
from quantplan.torch.formats.gguf import GgufFormat
from quantplan.torch.weights.packed_weight import PackedWeight

Encode: TypeAlias = Callable[[Tensor], PackedWeight]  # rounds a matrix to nearest, or gives an empty one on meta

_SHARES = [1 - step / 40 for step in range(13)]  # of a group's range, to clip it to
_NUDGES = 0.9, 0.95, 1.05, 1.1  # of each end of the best of those


def searched(weight: Tensor, importance: Tensor, encode: Encode) -> PackedWeight:
    """Return the matrix rounded to nearest, under scales that suit the `importance` of each column's squared error."""
    empty = encode(weight.to("meta"))
    if isinstance(empty.format, GgufFormat):
        return replace(empty, planes={"weight": qt.gguf_quantize(weight, importance, format=empty.format.format)})
    n, k = weight.shape
    _, cell, *_ = empty.format.cells(k).values()
    rows, columns = min(cell.rows or n, n), min(cell.columns or k, k)

    def by_cell(matrix: Tensor) -> Tensor:
        whole = pad(matrix, (0, -k % columns, 0, -n % rows)) if k % columns or n % rows else matrix
        return whole.reshape(-1, rows, whole.shape[1] // columns, columns)

    def clipped(bounds: Tensor) -> PackedWeight:
        """An encoder takes a scale from the range of its weights."""
        return encode(cells.clamp(*bounds.to(cells.dtype)).flatten(2).flatten(0, 1)[:n, :k])

    def attempt(bounds: Tensor) -> None:
        squares = clipped(bounds).dequantize(torch.float32).sub_(weight).square_().mul_(importance)
        error = by_cell(squares).sum((1, 3), keepdim=True)
        best.copy_(bounds.where(error < least, best))
        least.copy_(error.fmin(least))

    cells = by_cell(weight)
    ends = torch.stack([cells.amin((1, 3), keepdim=True).clamp(max=0), cells.amax((1, 3), keepdim=True).clamp(min=0)])
    best, least = ends.clone(), torch.full(ends.shape[1:], torch.inf, device=weight.device)
    for share in _SHARES:
        attempt(ends * share)
    for end in range(2):
        middle = best.clone()
        for share in _NUDGES:
            bounds = middle.clone()
            bounds[end] *= share
            attempt(bounds)
    return clipped(best)
