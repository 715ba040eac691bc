"""Dot products on packed weights: a task is a range of rows, each decoded once for a few tokens."""

from collections.abc import Callable
from itertools import product

from quantplan_kernels.dsl.cpu.machine import cpu_has
from quantplan_kernels.dsl.lanes import Arguments, Lanes
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.gemm import Gemm


def schedule(job: Gemm, lanes: int, rows: int, tokens: int) -> Callable[..., None]:
    """Work is counted in tiles of `rows` rows."""
    width = 16 if cpu_has("avx512f") else 8  # sums side by side

    @traced
    def multiply(p: Arguments, first_row: Lanes, first_token: Lanes) -> None:
        tile = [first_row + row for row in range(rows)], [first_token + token for token in range(tokens)]
        for (row, token), total in zip(product(*tile), job.dot(p, *tile, lanes, width), strict=True):
            job.finish(p, token, row, total)

    def kernel(p: Arguments, start: int, stop: int) -> None:
        for tile in range(start, stop):
            for token in range(0, p.m, tokens):
                multiply(p, tile * rows, token)

    return kernel
