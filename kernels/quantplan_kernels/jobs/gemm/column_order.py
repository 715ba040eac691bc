"""A GEMM's `column_order`: the weight's column `j` meets the activation's column `column_order[j]`."""

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, i32, i64
from quantplan_kernels.dsl.primitives import at_least, at_most, branch, lane_numbers, where
from quantplan_kernels.jobs.gemm import Gemm


def is_reordered(job: Gemm, p: Arguments) -> Lanes | bool:
    return bool(job.format) and job.weights.reorders and p.column_order != 0


def source_columns(p: Arguments, columns: Lanes) -> Lanes:
    """Return the activation's column, as an i32, for each of the weight's. It is negative where there is none."""
    found = memory.gather(p.column_order + 4 * at_most(columns, p.k - 1), i32)
    return where((columns < p.k) & (found.to(i64) < p.k), found, -1)


def gather_columns(row: Lanes, columns: Lanes, dtype: DType) -> Lanes:
    """Load some columns of the token at the address `row`. A negative column gives a zero."""
    return where(columns < 0, 0, memory.gather(row + at_least(columns, 0).to(i64) * dtype.itemsize, dtype))


def load_activations(job: Gemm, p: Arguments, row: Lanes, column: Lanes, lanes: int) -> Lanes:
    """Load the bits that meet some neighbouring columns of the weight, from the token at the address `row`."""
    dtype = job.activation_format.storage
    return branch(
        is_reordered(job, p),
        lambda: gather_columns(row, source_columns(p, column + lane_numbers(lanes, i64)), dtype),
        lambda: memory.load(row + column * dtype.itemsize, dtype, lanes),
    )
