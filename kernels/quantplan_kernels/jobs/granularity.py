"""Which scale an element has, and which elements a scale has.

Every granularity is one picture: a batch of `rows` × `columns` matrices, cut into blocks of `block_rows` ×
`block_columns` that share a scale. Scales are numbered in row-major order, `blocks_down` × `blocks_across` for each
matrix. A *run* is the part of a row that lies in one block.

Most shapes are `cyclic`: all runs are equally long, they take the `scales` in turn, and indices fit in 31 bits.
"""

from typing import NamedTuple

from quantplan_kernels.dsl.lanes import Arguments, Lanes, i64, u32, u64
from quantplan_kernels.dsl.primitives import at_least, at_most, branch, where
from quantplan_kernels.math.division import divide


class Place(NamedTuple):
    block: Lanes  # the index of the element's scale
    run_left: Lanes  # elements from this one to the end of its run


def locate(p: Arguments, index: Lanes) -> Place:
    """The place of each flat element index, by the shortest way that the shape allows."""

    def in_cycle(n: Lanes) -> Place:
        run, into_run = divide(n, p.block_columns)
        return Place(divide(run, p.scales)[1].to(i64), (p.block_columns.value.to(n.dtype) - into_run).to(i64))

    def in_matrix(n: Lanes) -> Place:
        stacked_row, column = divide(n, p.columns)
        matrix, row = divide(stacked_row, p.rows)
        down, _ = divide(row, p.block_rows)
        across, into_run = divide(column, p.block_columns)
        block = (matrix * p.blocks_down.value.to(n.dtype) + down) * p.blocks_across.value.to(n.dtype) + across
        run_left = at_most(p.block_columns.value.to(n.dtype) - into_run, p.columns.value.to(n.dtype) - column)
        return Place(block.to(i64), run_left.to(i64))

    def in_any_shape() -> Place:
        return branch(p.count < 2**31, lambda: in_matrix(index.to(u32)), lambda: in_matrix(index.to(u64)))

    return branch(p.cyclic.to(u32) != 0, lambda: in_cycle(index.to(u32)), in_any_shape)


class Extent(NamedTuple):
    first: Lanes  # the index of the block's first element
    rows: Lanes  # 0 for a block past the last
    columns: Lanes


def extent_of(p: Arguments, block: Lanes) -> Extent:
    stacked, across = divide(block.to(u64), p.blocks_across)
    matrix, down = divide(stacked, p.blocks_down)
    row, column = down.to(i64) * p.block_rows.value, across.to(i64) * p.block_columns.value
    return Extent(
        (matrix.to(i64) * p.rows.value + row) * p.columns.value + column,
        where(block < p.scales.value, at_most(p.rows.value - row, p.block_rows.value), 0),
        at_most(p.columns.value - column, p.block_columns.value),
    )


def whole_vectors(start: Lanes, end: Lanes, lanes: int) -> tuple[Lanes, Lanes]:
    """The part of a range of indices that is whole, aligned vectors."""
    low = at_most(start + (lanes - 1) & -lanes, end)
    return low, at_least(end & -lanes, low)
