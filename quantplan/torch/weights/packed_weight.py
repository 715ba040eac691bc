"""`PackedWeight`, which can be decoded, cut and joined whatever its format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

import torch
from torch import Tensor

from quantplan.planning.granularity import ceil_div
from quantplan.runtime.errors import InvalidProblemError, UnsupportedError
from quantplan.torch.weights.format import Cell, Format


@dataclass(frozen=True)
class Activations:
    """What `quantize_activations` has set for one weight."""

    quantized: str
    min_tokens: int | None
    backward: bool
    text: str  # all of it, and the weight's format and shape, as a compiled graph holds them


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A format and its planes: a matrix of `(n, k)` weights, or a stack of `(experts, n, k)`."""

    format: Format
    """How the planes hold the weights. Two weights with equal formats and columns can be joined."""
    shape: tuple[int, ...]
    """That of the values."""
    planes: Mapping[str, Tensor]
    """The codes, the scales and whatever else the format stores, named as in a state dict."""
    dtype: torch.dtype = torch.float32
    """The type that it decodes to unless it is given another."""
    activations: Activations | None = None
    """Its layer's setting from `quantize_activations`, which its shards keep."""

    @property
    def gemm_fields(self) -> dict[str, Any]:
        """The fields of the GEMM's descriptor that follow from the weight."""
        return {"n": self.shape[-2], "k": self.shape[-1], **self.format.gemm_fields()}

    @property
    def device(self) -> torch.device:
        """Where the planes are."""
        return self.planes["weight"].device

    @property
    def nbytes(self) -> int:
        """The size of all the planes."""
        return sum(plane.nbytes for plane in self.planes.values())

    def _quantizing(self, quantized: str, min_tokens: int | None, backward: bool) -> "PackedWeight":
        """Return it with the setting of `quantize_activations`."""
        described = self.format.key, self.format.settings(), self.shape, [*self.planes]
        text = repr((*described, quantized, min_tokens, backward))
        return replace(self, activations=Activations(quantized, min_tokens, backward, text))

    def _like(self, shape: tuple[int, ...], planes: Mapping[str, Tensor]) -> "PackedWeight":
        weight, setting = PackedWeight(self.format, shape, planes, self.dtype), self.activations
        return (
            weight if setting is None else weight._quantizing(setting.quantized, setting.min_tokens, setting.backward)
        )

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the values."""
        if len(self.shape) == 3:
            values_only = PackedWeight(self.format, self.shape, self.planes, self.dtype)
            return torch.stack([values_only.expert(number).dequantize(dtype) for number in range(self.shape[0])])
        values: Tensor = self.format.decode(self, dtype or self.dtype)
        return values

    def to(self, device: Any, *, copy: bool = False) -> "PackedWeight":
        """Return it on another device. With `copy`, a shard no longer keeps the memory of the whole alive."""
        planes = {name: plane.to(device, copy=copy) for name, plane in self.planes.items()}
        return replace(self, planes=planes)

    def expert(self, number: int) -> "PackedWeight":
        """Return one matrix of a stack, on the stack's memory."""
        if not 0 <= number < (count := self.shape[0] if len(self.shape) == 3 else 0):
            raise InvalidProblemError(f"number: expected one of this layer's {count} experts, got {number}")
        planes = {name: plane.detach()[number] for name, plane in self.planes.items()}
        return self._like(self.shape[1:], planes)

    def rows(self, start: int, stop: int) -> "PackedWeight":
        """Return the shard with these output features. That of a matrix is on the matrix's memory."""
        *stack, n, k = self.shape

        def cut(plane: Tensor, cell: Cell, cells: range) -> Tensor:
            return plane.flatten(len(stack))[..., cells.start * cell.width(k) : cells.stop * cell.width(k)]

        return self._with((*stack, stop - start, k), self._cut("rows", start, stop, n, cut))

    def columns(self, start: int, stop: int) -> "PackedWeight":
        """Return the shard with these input features. An act-order weight has none but the whole."""
        *stack, n, k = self.shape

        def cut(plane: Tensor, cell: Cell, cells: range) -> Tensor:
            return plane.reshape(*stack, -1, cell.width(k))[..., cells.start * cell.items : cells.stop * cell.items]

        return self._with((*stack, n, stop - start), self._cut("columns", start, stop, k, cut))

    def _cut(
        self, axis: str, start: int, stop: int, extent: int, cut: Callable[[Tensor, Cell, range], Tensor]
    ) -> dict[str, Tensor]:
        if not 0 <= start < stop <= extent:
            raise InvalidProblemError(f"{axis}: expected 0 <= start < stop <= {extent}, got {start} and {stop}")
        planes, cells = {**self.planes}, self.format.cells(self.shape[-1])
        sizes = {name: size for name, cell in cells.items() if (size := getattr(cell, axis))}
        if start % (step := lcm(*sizes.values())) or (stop % step and stop < extent):
            raise InvalidProblemError(
                f"{axis}: expected cuts at multiples of {step} or at the end, as {self} cannot be cut elsewhere, "
                f"got {start} and {stop}"
            )
        for name, size in sizes.items() if stop - start < extent else ():
            planes[name] = cut(planes[name], cells[name], range(start // size, ceil_div(stop, size)))
        return planes

    def gather(self, ids: Tensor) -> "PackedWeight":
        """Return a copy of the rows of a matrix that a vector of ids names."""
        (n, k), format, planes = self.shape, self.format.by_row(), {**self.planes}
        for (name, cell), own in zip(self.format.cells(k).items(), format.cells(k).values(), strict=True):
            if own.rows not in (1, None):
                raise UnsupportedError(f"the rows of {self} cannot be taken singly")
            if own.rows:
                grid = planes[name].reshape(ceil_div(n, cell.rows or n), cell.width(k))
                planes[name] = _select_rows(grid, ids if cell.rows == 1 else ids // (cell.rows or n))
        return PackedWeight(format, (ids.shape[0], k), planes, self.dtype)

    @staticmethod
    def cat(weights: Sequence["PackedWeight"]) -> "PackedWeight":
        """Return one weight with a copy of the rows of each. It is an error if that would change a value."""
        first = _first_of_alike(weights, lambda shape: (shape[:-2], shape[-1]))
        *stack, _, k = first.shape
        planes = {}
        for name, cell in first.format.cells(k).items():
            parts = [weight.planes[name] for weight in weights]
            if cell.rows and not any(weight.shape[-2] % cell.rows for weight in weights[:-1]):
                planes[name] = torch.cat([part.flatten(len(stack)) for part in parts], -1)
            elif not cell.rows and all(part.is_meta or torch.equal(part, parts[0]) for part in parts):
                planes[name] = parts[0].clone()
            elif first.format.by_row() != first.format:
                return PackedWeight.cat([weight._by_row() for weight in weights])
            else:
                need = f"whole blocks of {cell.rows} rows" if cell.rows else "the same one"
                raise InvalidProblemError(f"{name}: expected each weight to have {need}, or their values would change")
        return first._with((*stack, sum(weight.shape[-2] for weight in weights), k), planes)

    @staticmethod
    def stack(weights: Sequence["PackedWeight"]) -> "PackedWeight":
        """Return a stack with a copy of each matrix as an expert."""
        if len((first := _first_of_alike(weights, tuple)).shape) == 3:
            raise InvalidProblemError(f"weights: expected matrices, none of which is a stack, got {first}")
        planes = {name: torch.stack([weight.planes[name] for weight in weights]) for name in first.planes}
        return first._with((len(weights), *first.shape), planes)

    def _by_row(self) -> "PackedWeight":
        if len(self.shape) == 3:
            return self.stack([self.expert(number)._by_row() for number in range(self.shape[0])])
        own = self.gather(torch.arange(self.shape[0], device=self.device))
        return replace(self, format=own.format)._like(self.shape, own.planes)

    def _with(self, shape: tuple[int, ...], planes: Mapping[str, Tensor]) -> "PackedWeight":
        empty = self.format.empty_planes(shape)
        planes = {name: plane.detach().reshape(empty[name].shape).contiguous() for name, plane in planes.items()}
        return self._like(shape, planes)

    def __repr__(self) -> str:
        *stack, n, k = self.shape
        return f"PackedWeight({''.join(f'{experts} × ' for experts in stack)}{self.format.layout(n, k)})"


def _first_of_alike(weights: Sequence[PackedWeight], extents: Callable[[tuple[int, ...]], object]) -> PackedWeight:
    if not weights or not all(isinstance(weight, PackedWeight) for weight in weights):
        raise InvalidProblemError("weights: expected one or more of PackedWeight")
    for number, weight in enumerate(weights):
        if len({one.activations and one.activations.quantized for one in (weight, weights[0])}) > 1:
            raise InvalidProblemError(
                f"weights: expected all to quantize their activations alike, but not number {number}"
            )
        if len({(one.format, extents(one.shape), one.device) for one in (weight, weights[0])}) > 1:
            first, other = (f"{one.shape} of {one.format} on {one.device}" for one in (weights[0], weight))
            raise InvalidProblemError(f"weights: expected each to be like {first}, got {other} as number {number}")
    return weights[0]


def _select_rows(plane: Tensor, ids: Tensor) -> Tensor:
    """Narrow types go as bytes, since torch indexes few of them."""
    if plane.element_size() > 1:
        return plane.index_select(0, ids)
    return plane.view(torch.uint8).index_select(0, ids).view(plane.dtype)
