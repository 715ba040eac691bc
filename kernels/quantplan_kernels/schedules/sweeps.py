"""Walks that go over a block once for its amaxes, and once more, through the cache, to encode it.

They serve both back ends: on the CPU, a team is one thread.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from quantplan_kernels.dsl.lanes import Arguments, Lanes, i64, u64
from quantplan_kernels.dsl.primitives import at_least, at_most, branch, loop, where
from quantplan_kernels.dsl.target import target
from quantplan_kernels.jobs.granularity import extent_of, whole_vectors
from quantplan_kernels.jobs.scaling import Amaxes, Piece, Scaling
from quantplan_kernels.math.division import divide

Visit: TypeAlias = Callable[[Sequence[Piece], Any], Any]  # takes some pieces and a state, and returns the next state
Walk: TypeAlias = Callable[[Visit, Any], Any]  # visits a thread's share of a block, from a first state


class Team(NamedTuple):
    """The threads that share a block, as a grid of `down` × `across`, and this thread's place in it."""

    row: Lanes
    column: Lanes
    down: Lanes
    across: Lanes
    merge: Callable[[Amaxes], Amaxes]  # gives each member the amaxes of the whole team
    look_ahead: Callable[[Piece, bool], None] = lambda piece, encoding: None


def sweep_block(job: Scaling, p: Arguments, block: Lanes, team: Team, lanes: int = 1, steps: int = 1) -> None:
    """A block of any shape. Each run is taken as aligned vectors, and what is left at its ends element by element."""
    extent, unit = extent_of(p, block), job.unit

    def walk(count: Lanes, visit: Visit, state: Any) -> Any:
        def walk_run(row: Lanes, state: Any) -> Any:
            start = extent.first + row * p.columns.value
            low = high = end = at_least(at_most(start + extent.columns, count), start)
            if lanes > 1:
                low, high = (where(job.aligned(p, lanes), bound, end) for bound in whole_vectors(start, end, lanes))
                state = _strided(
                    Piece(low + team.column * lanes, lanes), high, team.across * lanes, steps, visit, state
                )

            def visit_end(index: Lanes, state: Any) -> Any:
                return visit([Piece(where(index < low, index, index + (high - low)), unit, aligned=False)], state)

            return loop(start + team.column * unit, end - (high - low), team.across * unit, visit_end, state)[1]

        return loop(team.row, extent.rows, team.down, walk_run, state)[1]

    counted = partial(walk, job.counted(p) if job.counted else p.count)  # a tensor of no elements may yet have blocks
    held = 1 if job.adds and target().backend == "cuda" else lanes  # two sums for each lane would spill
    amaxes = job.across_lanes(_measure(job, p, team, counted, job.context(p, extent.first, 1), held))
    leads = (team.row == 0) & (team.column == 0) & (extent.rows > 0)
    _encode(job, p, team, partial(walk, p.count), job.settle(p, block, team.merge(amaxes), leads))


def sweep_columns(job: Scaling, p: Arguments, strip: Lanes, team: Team, lanes: int, steps: int) -> None:
    """A strip of neighbouring blocks that are one column wide, a lane for each. A team merges down its columns."""
    band, across = (n.to(i64) for n in divide(strip.to(u64), p.strips))
    wanted, pitch = (across * team.across + team.column) * lanes, p.columns.value
    block = band * pitch + at_most(wanted, pitch - lanes)  # the last vector may overlap the one before
    extent = extent_of(p, block)
    rows = where(wanted < pitch, extent.rows, 0)

    def walk(visit: Visit, state: Any) -> Any:
        def down(aligned: bool) -> Any:
            first, end = Piece(extent.first + team.row * pitch, lanes, True, aligned), extent.first + rows * pitch
            return _strided(first, end, team.down * pitch, steps if aligned else 1, visit, state)

        return branch(job.aligned(p, lanes, pitch), partial(down, True), partial(down, False))

    amaxes = team.merge(_measure(job, p, team, walk, job.context(p, extent.first, lanes), lanes))
    _encode(job, p, team, walk, job.settle(p, block, amaxes, (team.row == 0) & (rows > 0)))


def _strided(first: Piece, end: Lanes, stride: Lanes, steps: int, visit: Visit, state: Any) -> Any:
    """Visit pieces a stride apart, `steps` at a time for as long as that many are left."""

    def several(count: int, index: Lanes, state: Any) -> Any:
        return visit([first._replace(start=index + step * stride) for step in range(count)], state)

    index = first.start
    for count in dict.fromkeys((steps, 1)):
        index, state = loop(index, end - (count - 1) * stride, count * stride, partial(several, count), state)
    return state


def _measure(job: Scaling, p: Arguments, team: Team, walk: Walk, context: Any, lanes: int) -> Amaxes:
    def visit(pieces: Sequence[Piece], amaxes: Amaxes) -> Amaxes:
        for piece, x in zip(pieces, job.read(p, pieces), strict=True):
            team.look_ahead(piece, False)
            amaxes = job.absorb(p, piece, x, context, amaxes)
        return amaxes

    result: Amaxes = walk(visit, job.no_amaxes(lanes))
    return result


def _encode(job: Scaling, p: Arguments, team: Team, walk: Walk, scales: Any) -> None:
    def visit(pieces: Sequence[Piece], _: None) -> None:
        for piece, x in zip(pieces, job.read(p, pieces), strict=True):
            team.look_ahead(piece, True)
            job.write(p, piece, scales, x)

    if job.output:
        walk(visit, None)
