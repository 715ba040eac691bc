"""A task is a range of blocks of any shape and size."""

from collections.abc import Callable

from quantplan_kernels.dsl.cpu.primitives import prefetch
from quantplan_kernels.dsl.lanes import Arguments, Lanes, Value, constant, i64
from quantplan_kernels.dsl.primitives import where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.scaling import Piece, Scaling
from quantplan_kernels.schedules.cpu.flat import LOOK_AHEAD
from quantplan_kernels.schedules.sweeps import Team, sweep_block

_ROWS_AHEAD = 6


def fetch_ahead(job: Scaling, p: Arguments, piece: Piece, distance: Value) -> None:
    for tensor in job.source.inputs:
        prefetch(tensor.address(p, piece.start + distance), piece.lanes * tensor.format.bits // 8)


def alone() -> Team:
    zero, one = constant(0, i64), constant(1, i64)
    return Team(zero, zero, one, one, lambda amaxes: amaxes)


def for_each_item(work: Callable[[Arguments, Lanes], None]) -> Callable[..., None]:
    do = traced(work)

    def kernel(p: Arguments, start: int, stop: int) -> None:
        for item in range(start, stop):
            do(p, item)

    return kernel


def looking_ahead(job: Scaling, p: Arguments) -> Team:
    """Down a block, the next rows are fetched. Encoding a single run leaves memory free to bring in the next."""

    def look_ahead(piece: Piece, encoding: bool) -> None:
        along = p.block_columns.value if encoding else LOOK_AHEAD
        fetch_ahead(job, p, piece, where(p.block_rows.value > 1, _ROWS_AHEAD * p.columns.value, along))

    return alone()._replace(look_ahead=look_ahead)


def schedule(job: Scaling, lanes: int, steps: int) -> Callable[..., None]:
    return for_each_item(lambda p, block: sweep_block(job, p, block, looking_ahead(job, p), lanes, steps))
