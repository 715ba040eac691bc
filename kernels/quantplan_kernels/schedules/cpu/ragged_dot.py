"""A GEMM whose rows are not whole vectors: a task is a range of rows, which are decoded weight by weight."""

from collections.abc import Callable

from quantplan_kernels.dsl.lanes import Arguments, Lanes
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK
from quantplan_kernels.jobs.gemm import Gemm


def schedule(job: Gemm, rows: int, tokens: int) -> Callable[..., None]:
    """Work is counted in `rows` rows. Each weight is decoded once for `tokens` tokens."""

    @traced
    def multiply(p: Arguments, row: Lanes, first_token: Lanes) -> None:
        tile = [first_token + token for token in range(tokens)]
        for token, total in zip(tile, job.dot(p, [row], tile, SHORTEST_BLOCK), strict=True):
            job.finish(p, token, row, total)

    def kernel(p: Arguments, start: int, stop: int) -> None:
        for row in range(start * rows, stop * rows):
            for token in range(0, p.m, tokens):
                multiply(p, row, token)

    return kernel
