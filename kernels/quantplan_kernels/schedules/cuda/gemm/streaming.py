"""Streaming the rows of a matrix into shared memory, a few columns at each step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.ptx import keep
from quantplan_kernels.dsl.lanes import Arguments, Lanes, builder, constant, i32, i64, u32, unify
from quantplan_kernels.dsl.primitives import at_most, branch, clamp, loop, where
from quantplan_kernels.formats.half2 import Half2
from quantplan_kernels.formats.weights.format import WeightFormat
from quantplan_kernels.formats.weights.row_scaled import RowScaled, Scale, StoredScales
from quantplan_kernels.schedules.cuda.gemm.mma_config import PIECE, SPAN, TABLE_PITCH

Routes: TypeAlias = tuple[tuple[Lanes, Lanes], ...]  # a thread's pieces: where they start out, and where they go
Copy: TypeAlias = Callable[[], None]  # begins one asynchronous copy

_WIDEST_PITCH = 2**23  # below it, a stage's rows are within 2^31 bytes
NOWHERE = -(2**30)  # a stage or a destination that makes a copy do nothing


def split(n: Lanes, divisor: Lanes | int) -> tuple[Lanes, Lanes]:
    """The quotient and remainder of an i32 that is not negative."""
    whole = Lanes(builder().udiv(n.ir, unify(n, divisor)[1].ir), i32)
    return whole, n - whole * divisor


def find_unstaged(weights: WeightFormat, p: Arguments, rows: Lanes) -> Lanes:
    """Where each row's scales start, for those that no stage has. A row past the last stands for the last."""
    rows = at_most(rows.to(u32), p.n.to(u32) - 1)
    return weights.row_starts(p, rows) if isinstance(weights, RowScaled) else rows


def load_unstaged(weights: WeightFormat, p: Arguments, starts: Lanes, column: Lanes) -> StoredScales:
    """Those for a span of each row."""
    return weights.load_span_scales(p, starts, column, SPAN) if isinstance(weights, RowScaled) else ()


def decode_unstaged(weights: WeightFormat, stored: StoredScales, rows: int) -> Sequence[Sequence[Scale]]:
    return weights.span_scales(stored, rows, SPAN) if isinstance(weights, RowScaled) else [()] * rows


class Stream(NamedTuple):
    """The rows of an operand that a CTA reads, and where a step's part of them goes in a stage."""

    address: Lanes
    rows: Lanes
    row_bytes: Lanes
    pitch: Lanes  # an i64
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

    @property
    def aligned(self) -> Lanes:
        return (self.address & PIECE - 1 | self.pitch & (self.alignment - 1 | -_WIDEST_PITCH)) == 0

    def routes(self, thread: Lanes) -> Routes:
        def route(row: Lanes, piece: Lanes) -> tuple[Lanes, Lanes]:
            wanted = (row < self.rows) & (piece * PIECE < self.reach)
            destination = where(wanted, shared.address_of(self.place(row, piece)), NOWHERE)
            return keep(row * self.pitch.to(i32) + piece * PIECE), keep(destination)

        firsts = range(0, self.most_rows * self.row_pieces, self.threads)
        return tuple(route(*split(thread + first, self.row_pieces)) for first in firsts)

    def copies(self, thread: Lanes, routes: Routes, step: Lanes, stage: Lanes, wanted: Lanes) -> list[Copy]:
        """The thread's copies for a step. A misaligned or short step begins at once, and leaves them nothing to do.

        Columns past the end become zeros. Rows past the end are left as they are, and reach no stored result.
        """
        done = step * self.step_bytes
        regular = self.aligned & (done + self.reach <= self.row_bytes)
        routed_stage = where(wanted & regular, stage, NOWHERE)

        def by_route(start: Lanes, destination: Lanes) -> None:
            source = start + done if self.alignment == PIECE else start + done & -PIECE
            shared.start_copy(routed_stage + destination, self.address + source.to(u32).to(i64), PIECE)

        branch(wanted & ~regular, lambda: self.copy_with_care(thread, step, stage))
        return [partial(by_route, *route) for route in routes]

    def copy_with_care(self, thread: Lanes, step: Lanes, stage: Lanes) -> None:
        """For any alignment, and any end of a row."""
        done = step * self.step_bytes

        def one(number: Lanes, _: None) -> None:
            row, piece = split(number, self.row_pieces)
            start, place = done - self.skew(row, step) + piece * PIECE, stage + self.place(row, piece)
            offset, present = row.to(i64) * self.pitch + start.to(i64), clamp(self.row_bytes - start, 0, PIECE)
            source, end = self.address + offset, (self.rows - 1).to(i64) * self.pitch + self.row_bytes.to(i64)
            stays_inside = (offset + PIECE <= end) | (present == 0)
            branch(
                self.aligned & stays_inside,
                lambda: shared.start_copy(shared.address_of(place), source, PIECE, present),
                lambda: shared.copy_bytes(place, source, PIECE, present),
            )

        loop(thread, self.rows * self.row_pieces, self.threads, one, None)


def fill_table(format: WeightFormat, half2: Half2, start: int, thread: Lanes, threads: int) -> None:
    """Each entry's copies go out in an order that puts neighbouring threads in other banks."""
    for first in range(0, format.table_entries, threads):
        entry = at_most(thread + first, format.table_entries - 1)
        piece = format.table_entry(half2, entry.to(u32))[[0] * 4]

        def put(entry: Lanes = entry, piece: Lanes = piece) -> None:
            for copy in range(TABLE_PITCH // PIECE):
                shared.store(start + entry * TABLE_PITCH + (entry + copy & 7) * PIECE, piece)

        branch(thread + first < format.table_entries, put)
