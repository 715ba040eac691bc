"""A file's tensors, and others that are made from them. None is read until its values are asked for."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from quantplan.interop.allocation import torch_type
from quantplan.interop.gguf_files import FLOATS, StoredTensor
from quantplan.runtime.errors import InvalidProblemError
from quantplan.torch import PackedWeight
from quantplan.torch.formats.gguf import GgufFormat
from quantplan.torch.formats.mx import MxFormat
from quantplan.torch.weights.format import Format


class View(NamedTuple):
    """A tensor that stays packed for as long as what is done to it can be done to its bytes."""

    shape: tuple[int, ...]
    format: Format | None  # None if it is dense
    read: Callable[[], Tensor | PackedWeight]

    def values(self) -> Tensor:
        return found if isinstance(found := self.read(), Tensor) else found.dequantize()

    def packed(self) -> PackedWeight:
        found = self.read()
        assert isinstance(found, PackedWeight)
        return found

    def decoded(self, change: Callable[[Tensor], Tensor] = lambda values: values) -> "View":
        """Return its values after a change that keeps their shape."""
        return View(self.shape, None, lambda: change(self.values().float()))

    def reshaped(self, *shape: int) -> "View":
        return View(shape, None, lambda: self.values().reshape(shape))

    def rows(self, ids: Tensor) -> "View":
        """Return a copy of these rows of a matrix, or of these elements of a vector."""

        def read() -> Tensor | PackedWeight:
            whole = self.read()
            return whole[ids] if isinstance(whole, Tensor) else whole.gather(ids.to(whole.device))

        if len(self.shape) > 2:
            raise InvalidProblemError(f"expected a matrix or a vector, got shape {self.shape}")
        return View((len(ids), *self.shape[1:]), self.format, read)

    def columns(self, runs: Tensor) -> "View":
        """Return a matrix with its columns cut into equal runs, and those put in this order."""
        if len(self.shape) != 2 or self.shape[1] % len(runs):
            raise InvalidProblemError(f"expected a matrix with {len(runs)} equal runs of columns, got {self.shape}")
        rows, columns = self.shape
        cells = self.format.cells(columns) if self.format else {}

        def reordered(plane: Tensor) -> Tensor:
            return plane.view(rows, len(runs), -1)[:, runs].reshape(plane.shape)

        def read() -> PackedWeight:
            whole = self.packed()
            planes = {name: reordered(whole.planes[name]) for name, cell in cells.items() if cell.columns}
            return replace(whole, planes={**whole.planes, **planes})

        if not cells or any(columns // len(runs) % (cell.columns or 1) for cell in cells.values()):
            return self.decoded(reordered)
        return View(self.shape, self.format, read)

    def scaled(self, scale: "View") -> "View":
        """Return its product with one factor, or with one for each expert."""
        if len(self.shape) < 2 or scale.shape != (self.shape[:-2] or (1,)):
            raise InvalidProblemError(f"expected one factor for each matrix of {self.shape}, got shape {scale.shape}")
        if self.format != GgufFormat("NVFP4"):
            return self.decoded(lambda values: values * scale.values().view(*self.shape[:-2], 1, 1))
        return View(self.shape, MxFormat("nvfp4"), lambda: _with_global_scale(self.packed(), scale.values().float()))


Views: TypeAlias = dict[str, View]


def joined(*parts: View) -> View:
    """Return the rows of each matrix in turn. They stay packed if they are of one of GGUF's own formats."""
    if any(len(one.shape) != 2 or one.shape[1] != parts[0].shape[1] for one in parts):
        raise InvalidProblemError(
            f"expected matrices of one width, got {' and '.join(str(one.shape) for one in parts)}"
        )
    shape, format = (sum(one.shape[0] for one in parts), parts[0].shape[1]), parts[0].format
    if isinstance(format, GgufFormat) and all(one.format == format for one in parts):
        return View(shape, format, lambda: PackedWeight.cat([one.packed() for one in parts]))
    return View(shape, None, lambda: torch.cat([one.values().float() for one in parts]))


def stored_view(stored: StoredTensor, device: torch.device) -> View:
    """What it reads is a copy, so a model never depends on its file."""
    if not 1 <= len(shape := stored.shape) <= 3 or 0 in shape:
        raise InvalidProblemError(f"expected a vector, a matrix or a stack of them, got shape {shape}")

    def read(*leading: int) -> Tensor:
        data = stored.read() if device.type == "cpu" else stored.mapped.data.view(np.uint8)
        return torch.from_numpy(data).to(device).view(*leading, -1)

    if element := FLOATS.get(stored.kind):
        return View(shape, None, lambda: read(*shape[:-1]).view(torch_type(element)))
    format, matrix = GgufFormat(stored.kind), shape if len(shape) > 1 else (1, *shape)
    view = View(matrix, format, lambda: PackedWeight(format, matrix, {"weight": read(*matrix[:-1])}))
    return view if len(shape) > 1 else view.reshaped(*shape)


def _with_global_scale(weight: PackedWeight, scale: Tensor) -> PackedWeight:
    """Move NVFP4's codes and scales out of ggml's blocks, which have no room for a global scale.

    A block has four E4M3 scales, and then eight bytes for each. Those hold codes `i` and `i + 8` in byte `i`.
    """
    blocks = weight.planes["weight"].unflatten(-1, (-1, 36))
    scales, runs = blocks[..., :4], blocks[..., 4:].unflatten(-1, (4, 8))
    codes = torch.cat([runs & 15, runs >> 4], -1).flatten(-3)
    planes = {
        "weight": codes[..., 0::2] | codes[..., 1::2] << 4,
        "scale": torch.where(scales == 0x7F, 0, scales & 0x7F),
        "global_scale": scale,
    }
    empty = (format := MxFormat("nvfp4")).empty_planes(weight.shape)
    planes = {name: one.view(empty[name].dtype).reshape(empty[name].shape) for name, one in planes.items()}
    return PackedWeight(format, weight.shape, planes)
