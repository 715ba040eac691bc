"""A GEMM of codes, as dot products with a few columns in each lane. A task is a range of rows."""

from collections.abc import Callable

from quantplan_kernels.dsl.cpu.vectors import register_count, register_lanes
from quantplan_kernels.dsl.lanes import Arguments, Lanes
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.code_dots import CodeDots

_BLOCK = 64  # rows, which stay in L2 while every token meets them
_CHAIN = 4096


def schedule(job: Gemm, rows: int, tokens: int) -> Callable[..., None]:
    """Work is counted in `rows` rows. Each weight is loaded once for `tokens` tokens."""
    tile_rows, width = min(rows, register_count() // (2 * tokens)), register_lanes()

    @traced
    def multiply(p: Arguments, token: Lanes, row: Lanes) -> None:
        dots = CodeDots(job, p, [token + i for i in range(tokens)], [row + i for i in range(tile_rows)], width, width)
        dots.finish(dots.accumulate(_CHAIN))

    def kernel(p: Arguments, start: int, stop: int) -> None:
        for block in range(start * rows, stop * rows, _BLOCK):
            for token in range(0, p.m, tokens):
                for row in range(block, min(block + _BLOCK, stop * rows), tile_rows):
                    multiply(p, token, row)

    return kernel
