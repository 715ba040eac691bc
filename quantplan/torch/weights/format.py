"""What a weight format says about itself. Sharding, joining, saving and multiplying all follow from that."""

import dataclasses
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from quantplan.core.op import Fields, Op
from quantplan.interop.allocation import torch_type
from quantplan.planning.granularity import ceil_div
from quantplan.torch.weights.input_quantizer import InputQuantizer
from quantplan.torch.weights.layout import Layout

if TYPE_CHECKING:
    from quantplan.torch.weights.packed_weight import PackedWeight

FORMATS: dict[str, type["Format"]] = {}  # by `key`, for the compiler's sake: it takes literals, and no objects


class Cell(NamedTuple):
    """A plane is a row-major grid of cells, each of which has `items` elements for `rows` × `columns` weights.

    An extent of `None` means that the whole axis shares the cell, and so does any shard of it.
    """

    rows: int | None = 1
    columns: int | None = 1
    items: int = 1

    def width(self, k: int) -> int:
        """Return the elements in a row of cells that spans `k` columns."""
        return (ceil_div(k, self.columns) if self.columns else 1) * self.items


class Format(ABC):
    """A subclass is a frozen dataclass, whose fields are its layer's keywords."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    op: ClassVar[Op]  # the GEMM, whose inputs have the names of the planes
    key: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.key = f"{cls.__module__}.{cls.__qualname__}"
        FORMATS[cls.key] = cls

    @abstractmethod
    def cells(self, k: int) -> dict[str, Cell]:
        """Return the cell of each plane, for rows of `k` weights. The first plane is `weight`, the codes."""

    @abstractmethod
    def layout(self, n: int, k: int) -> Layout:
        """Return what a state dict records, so that it never loads into a layer of another format."""

    @abstractmethod
    def decode(self, weight: "PackedWeight", dtype: torch.dtype) -> Any:
        """Return the `(n, k)` values of one matrix."""

    def decode_rows(self, weight: "PackedWeight", ids: Tensor, dtype: torch.dtype) -> Any:
        """Return `decode(weight, dtype)[ids]`, with no other row decoded."""
        return (rows := weight.gather(ids)).format.decode(rows, dtype)

    def settings(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self)]  # torch 2.11's compiler cannot trace `vars`
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def gemm_fields(self) -> Fields:
        """Return the fields of the GEMM's descriptor that name this format."""
        return self.settings()

    def by_row(self) -> Self:
        """Return the format that gives each row its own copy of the scales that rows share in this one."""
        return self

    @property
    def quantizer(self) -> InputQuantizer | None:
        """How the input is quantized before it meets the weight, if it is."""
        return None

    def weight_only(self, weight: "PackedWeight") -> "PackedWeight":
        """Return the same values in a format that leaves the input as it is."""
        return weight

    def empty_planes(self, shape: tuple[int, ...]) -> dict[str, Tensor]:
        """Return planes on the meta device for a matrix or a stack. A shape that the format cannot have is an error."""
        *experts, n, k = shape
        sizes = {"element": "f32", "m": 1, "n": n, "k": k, "experts": experts[0] if experts else None}
        operands = self.op.operands(self.op.descriptor(**sizes, **self.gemm_fields()))
        return {
            name: torch.empty(operands[name].shape or experts, dtype=torch_type(operands[name].element), device="meta")
            for name in self.cells(k)
        }
