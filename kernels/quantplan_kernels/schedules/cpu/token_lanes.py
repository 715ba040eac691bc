"""Copying activations to the workspace in f32, with a token in each lane: a task is a range of columns."""

from collections.abc import Callable

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cpu.vectors import register_lanes, transposed
from quantplan_kernels.dsl.lanes import Arguments, Lanes
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.weights.format import SHORTEST_BLOCK
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.jobs.gemm.float_dots import activations


def address(p: Arguments, token: Lanes, column: Lanes) -> Lanes:
    """Of a column's register of tokens. It starts at number `token`, counting from `first_token`."""
    place: Lanes = p.workspace + (token * p.k + column * register_lanes()) * 4
    return place


def schedule(job: Gemm) -> Callable[..., None]:
    """Work is counted in `SHORTEST_BLOCK` columns, of the tokens from `first_token` to `m`.

    The last token is repeated, to fill whole pairs of registers.
    """
    width = register_lanes()

    @traced
    def copy_square(p: Arguments, token: Lanes, column: Lanes) -> None:
        starts = [job.activation_address(p, p.first_token + token + lane) for lane in range(width)]
        square = [activations(job, p, start, column, width) for start in starts]
        for further, tokens in enumerate(transposed(square)):
            memory.store(address(p, token, column + further), tokens)

    def kernel(p: Arguments, start: int, stop: int) -> None:
        for token in range(0, (p.m - p.first_token + 2 * width - 1) & -2 * width, width):
            for column in range(start * SHORTEST_BLOCK, stop * SHORTEST_BLOCK, width):
                copy_square(p, token, column)

    return kernel
