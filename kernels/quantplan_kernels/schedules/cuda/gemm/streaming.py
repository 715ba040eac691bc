"""Streaming the rows of a matrix into shared memory, a few columns at each step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Lanes, builder, constant, i32, i64, u32
from quantplan_kernels.dsl.primitives import branch, clamp, loop, where
from quantplan_kernels.schedules.cuda.gemm.mma_config import PIECE

Routes: TypeAlias = tuple[tuple[Lanes, Lanes], ...]  # a thread's pieces: where they start out, and where they go
Copy: TypeAlias = Callable[[], None]  # begins one asynchronous copy

NOWHERE = -(2**30)  # a stage or a destination that makes a copy do nothing


def split(n: Lanes, divisor: int) -> tuple[Lanes, Lanes]:
    """The quotient and remainder of an i32 that is not negative."""
    whole = Lanes(builder().udiv(n.ir, constant(divisor, i32).ir), i32)
    return whole, n - whole * divisor


def keep(x: Lanes) -> Lanes:
    """`x`, hidden from the compiler, which would rather work it out again in every turn of a loop than hold it."""
    return ptx(f"mov.b{8 * x.dtype.itemsize} $0, $1;", x.dtype, x, volatile=True)


class Stream(NamedTuple):
    """The rows of an operand that a CTA reads, and where a step's part of them goes in a stage."""

    address: Lanes
    rows: Lanes
    row_bytes: Lanes
    step_bytes: int
    alignment: int  # that readers of the stage rely on; below it, the copy shifts the bytes into place
    most_rows: int
    row_pieces: int
    threads: int
    place: Callable[[Lanes, Lanes], Lanes]  # of a row's piece

    def skew(self, row: Lanes, step: Lanes) -> Lanes:
        """How far into its first piece a step of a row starts."""
        return row * self.row_bytes + step * self.step_bytes & PIECE - self.alignment

    @property
    def reach(self) -> Lanes:
        """The bytes of a row's pieces for one step. Where nothing is ever skewed, that may be a piece less."""
        skewed = (self.row_bytes | self.step_bytes) & PIECE - 1 != 0
        return where(skewed, constant(self.row_pieces * PIECE, i32), self.step_bytes)

    def routes(self, thread: Lanes) -> Routes:
        def route(row: Lanes, piece: Lanes) -> tuple[Lanes, Lanes]:
            wanted = (row < self.rows) & (piece * PIECE < self.reach)
            destination = where(wanted, shared.address_of(self.place(row, piece)), NOWHERE)
            return keep(row * self.row_bytes + piece * PIECE), keep(destination)

        firsts = range(0, self.most_rows * self.row_pieces, self.threads)
        return tuple(route(*split(thread + first, self.row_pieces)) for first in firsts)

    def copies(self, thread: Lanes, routes: Routes, step: Lanes, stage: Lanes, wanted: Lanes) -> list[Copy]:
        """The thread's copies for a step. A misaligned or short step begins at once, and leaves them nothing to do.

        Columns past the end become zeros. Rows past the end are left as they are, and reach no stored result.
        """
        done = step * self.step_bytes
        aligned = self.address.to(i32) & PIECE - 1 | self.row_bytes & self.alignment - 1 == 0
        regular = aligned & (done + self.reach <= self.row_bytes)
        routed_stage = where(wanted & regular, stage, NOWHERE)

        def by_route(start: Lanes, destination: Lanes) -> None:
            source = start + done if self.alignment == PIECE else start + done & -PIECE
            shared.start_copy(routed_stage + destination, self.address + source.to(u32).to(i64), PIECE)

        def with_care(number: Lanes, _: None) -> None:
            row, piece = split(number, self.row_pieces)
            start, place = done - self.skew(row, step) + piece * PIECE, stage + self.place(row, piece)
            offset, present = row * self.row_bytes + start, clamp(self.row_bytes - start, 0, PIECE)
            source = self.address + offset.to(u32).to(i64)
            stays_inside = (offset + PIECE <= self.rows * self.row_bytes) | (present == 0)
            branch(
                aligned & stays_inside,
                lambda: shared.start_copy(shared.address_of(place), source, PIECE, present),
                lambda: shared.copy_bytes(place, source, PIECE, present),
            )

        def piece_by_piece() -> None:
            loop(thread, self.rows * self.row_pieces, self.threads, with_care, None)

        branch(wanted & ~regular, piece_by_piece)
        return [partial(by_route, *route) for route in routes]
