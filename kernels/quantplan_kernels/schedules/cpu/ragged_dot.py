"""A GEMM whose rows are not whole vectors: a task is a range of rows, which are decoded weight by weight."""

from collections.abc import Callable

from quantplan_kernels.dsl.lanes import Arguments, Lanes, join
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.float_dots import dots


def schedule(job: Gemm, rows: int, tokens: int) -> Callable[..., None]:
    """Work is counted in `rows` rows. Each weight is decoded once for `tokens` tokens."""
    rows_per_output = job.epilogue.rows_per_output

    @traced
    def multiply(p: Arguments, row: Lanes, first_token: Lanes) -> None:
        tile = [first_token + token for token in range(tokens)]
        acc = dots(job, p, [row + half for half in range(rows_per_output)], tile, SHORTEST_BLOCK)
        for place, token in enumerate(tile):
            job.epilogue.finish(p, token, row, join(acc[place::tokens]))

    def kernel(p: Arguments, start: int, stop: int) -> None:
        for row in range(start * rows, stop * rows, rows_per_output):
            for token in range(0, p.m, tokens):
                multiply(p, row, token)

    return kernel
