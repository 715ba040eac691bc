"""Which elements share a scale. Every `QuantizeKind` comes down to one picture, `ScaleBlocks`."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, Self

from pydantic import model_validator

from quantplan.core.accepts import Accepts, default
from quantplan.core.op import Fields, Like, of_floats
from quantplan.core.schema import FloatElement, Integer, Model, PositiveExtent, Shape
from quantplan.core.vocabulary import QuantizeKind, QuantizeKindLike
from quantplan.runtime.launch import Divisor, divisor

_FIELDS_OF_KIND = {
    QuantizeKind.PER_TENSOR: (),
    QuantizeKind.PER_CHANNEL: ("axis",),
    QuantizeKind.PER_TOKEN: (),
    QuantizeKind.PER_GROUP: ("axis", "group_size"),
    QuantizeKind.PER_BLOCK: ("block_shape",),
}
_LEAST_RANK = {QuantizeKind.PER_TENSOR: 0, QuantizeKind.PER_BLOCK: 2}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class ScaleBlocks(NamedTuple):
    """A batch of matrices, each cut into scale blocks. A *run* is a block's part of one row."""

    batch: int
    rows: int
    columns: int
    block_rows: int
    block_columns: int

    @property
    def elements(self) -> int:
        return self.batch * self.rows * self.columns

    @property
    def down(self) -> int:
        return ceil_div(self.rows, self.block_rows)

    @property
    def across(self) -> int:
        return ceil_div(self.columns, self.block_columns)

    @property
    def scales(self) -> int:
        batch, rows, columns, block_rows, block_columns = self
        return batch * (-rows // block_rows) * (-columns // block_columns)

    @property
    def shortest_run(self) -> int:
        return self.columns % self.block_columns or self.block_columns

    @property
    def block_size(self) -> int:
        return self.block_rows * self.block_columns

    def split_vector(self, lanes: int) -> str | None:
        """Why a vector of `lanes` elements might not lie in one block."""
        run = self.block_columns if self.block_columns % lanes else self.shortest_run
        return f"a run of {run} elements with one scale is not whole vectors of {lanes}" if run % lanes else None

    def arguments(self) -> dict[str, int | Divisor]:
        """The picture as `quantplan_kernels.jobs.granularity` takes it."""
        batch, rows, columns, block_rows, block_columns = self
        count, down, across = self.elements, self.down, self.across
        in_turn = block_rows == 1 or (down == 1 and batch == 1)  # memory meets the scales in their own order
        return {
            "count": count,
            "cyclic": int(in_turn and columns % block_columns == 0 and count < 2**31),  # so one division finds them
            "scales": divisor(batch * down * across or 1),
            "rows": divisor(rows),
            "columns": divisor(columns),
            "block_rows": divisor(block_rows),
            "block_columns": divisor(block_columns),
            "blocks_down": divisor(down),
            "blocks_across": divisor(across),
        }


def cut(batch: int, rows: int, columns: int, block_rows: int, block_columns: int) -> ScaleBlocks:
    """The picture of these blocks that has the longest runs. An empty tensor is a batch of none."""
    if not batch * rows * columns:
        return ScaleBlocks(0, 1, 1, 1, 1)
    block_rows, block_columns = min(block_rows, rows), min(block_columns, columns)
    if block_columns == columns and block_rows > 1:  # whole rows, so a block is one stretch of memory
        return cut(1, batch, rows * columns, 1, block_rows * columns)
    return ScaleBlocks(batch, rows, columns, block_rows, block_columns)


def past_the_end(scales: int) -> tuple[ScaleBlocks, dict[str, int]]:
    """For the scales of an empty tensor: a block for each, and the launch argument that leaves them no elements."""
    return ScaleBlocks(scales, 1, 1, 1, 1), {"count": 0}


class Granularity(Model):
    """The fields of a descriptor that say what the tensor is and which of its elements share a scale."""

    kind: Accepts[QuantizeKindLike, QuantizeKind]
    """Which elements share a scale."""
    element: FloatElement
    """The type of the floats."""
    shape: Shape
    """That of the floats."""
    axis: Integer | None = None
    """The axis of the channels, which `per_channel` needs; or of the groups, -1 unless given."""
    group_size: PositiveExtent | None = None
    """For `per_group`: the neighbours along `axis` that share a scale. The last group may be short."""
    block_shape: Accepts[Sequence[int] | None, tuple[PositiveExtent, PositiveExtent] | None] = default(None)
    """For `per_block`: the rows and columns, of the last two axes, that share a scale."""

    @model_validator(mode="after")
    def _check_granularity(self) -> Self:
        rank = len(self.shape)
        if self.kind is QuantizeKind.PER_GROUP:
            self._default("axis", -1)
        for name in ("axis", "group_size", "block_shape"):
            used, given = name in _FIELDS_OF_KIND[self.kind], getattr(self, name) is not None
            if used != given:
                raise ValueError(f"{self.kind} {'needs' if used else 'does not use'} {name}")
        if rank < _LEAST_RANK.get(self.kind, 1):
            raise ValueError(f"shape {self.shape} has too few axes for {self.kind}")
        if self.axis is not None and not -rank <= self.axis < rank:
            raise ValueError(f"axis {self.axis} is out of range for shape {self.shape}")
        return self


def scale_shape(desc: Granularity) -> tuple[int, ...]:
    shape = desc.shape
    if desc.block_shape:
        return *shape[:-2], *map(ceil_div, shape[-2:], desc.block_shape)
    if desc.axis is None:
        return shape[:-1] if desc.kind is QuantizeKind.PER_TOKEN else ()
    axis = desc.axis % len(shape)
    if desc.group_size:
        return *shape[:axis], ceil_div(shape[axis], desc.group_size), *shape[axis + 1 :]
    return (shape[axis],)


def blocks_of(desc: Granularity) -> ScaleBlocks:
    shape = desc.shape
    if desc.block_shape:
        return cut(prod(shape[:-2]), shape[-2], shape[-1], *desc.block_shape)
    if desc.axis is None:
        rows, width = (prod(shape[:-1]), shape[-1]) if desc.kind is QuantizeKind.PER_TOKEN else (1, prod(shape))
        return cut(1, rows, width, 1, width)
    axis = desc.axis % len(shape)
    before, extent, after = prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])
    if not desc.group_size:
        return cut(1, before, extent * after, before, after)
    return cut(1, before, extent, 1, desc.group_size) if after == 1 else cut(before, extent, after, desc.group_size, 1)


def of_scaled_floats(given: Fields, first: Like, *others: Like | None) -> Fields:
    """A function's fields. With no `kind`, the others tell it."""
    kinds = {"block_shape": "per_block", "group_size": "per_group", "axis": "per_channel"}
    kind = next((kind for field, kind in kinds.items() if given.get(field) is not None), "per_tensor")
    return {"kind": kind, **of_floats(given, first)}
