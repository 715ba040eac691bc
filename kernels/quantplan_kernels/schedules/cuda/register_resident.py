"""A team of threads keeps a scale block in registers while its scale is computed, so that memory is read once."""

from collections.abc import Callable
from functools import reduce
from itertools import chain

from numba import cuda

from quantplan_kernels.dsl.cuda import hopper
from quantplan_kernels.dsl.cuda.ptx import keep
from quantplan_kernels.dsl.lanes import Arguments, Lanes, i32, i64, join, u16, u32
from quantplan_kernels.dsl.primitives import branch, clamp, lane_numbers, loop, where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.half2 import Half2
from quantplan_kernels.jobs.granularity import extent_of, whole_vectors
from quantplan_kernels.jobs.scaling import Amaxes, Piece, Scaling, across_lanes, merge
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.team import join_cluster, join_team
from quantplan_kernels.schedules.sweeps import Team, sweep_block


def _rows(p: Arguments, block: Lanes, offsets: list[Lanes], member: Lanes, lanes: int, unit: int) -> list[Piece]:
    """Blocks are equally long stretches of whole vectors."""
    width = p.block_columns.value
    left = where(block < p.scales.value, width, 0).to(u32)
    return [Piece(block * width + offset.to(i64), lanes, offset < left) for offset in offsets]


def _tiles(p: Arguments, block: Lanes, offsets: list[Lanes], member: Lanes, lanes: int, unit: int) -> list[Piece]:
    """Runs are whole vectors."""
    first, rows, columns = extent_of(p, block)
    places = [[n.to(i64) for n in divide(offset, p.block_columns)] for offset in offsets]
    return [Piece(first + r * p.columns.value + c, lanes, (r < rows) & (c < columns)) for r, c in places]


def _ragged(p: Arguments, block: Lanes, offsets: list[Lanes], member: Lanes, lanes: int, unit: int) -> list[Piece]:
    """A block is one run that starts and ends anywhere. Beside its vectors, a thread takes a `unit` of each end."""
    start, rows, columns = extent_of(p, block)
    end = start + rows * columns
    low, high = whole_vectors(start, end, lanes)
    vectors = [Piece(low + offset.to(i64), lanes, offset < (high - low).to(u32)) for offset in offsets]
    into_end, ends = (member * unit).to(u32), ((start, low), (high, end))
    return vectors + [Piece(a + into_end.to(i64), unit, into_end < (b - a).to(u32), aligned=False) for a, b in ends]


_SHAPES = {"rows": _rows, "tiles": _tiles, "ragged": _ragged}


def schedule(
    job: Scaling, threads: int, shape: str, lanes: int, steps: int, blocks: int = 1, parts: int = 1, registers: int = 0
) -> Callable[..., None]:
    """A thread holds up to `steps` vectors of each of `blocks` blocks. Misaligned ones are swept element by element.

    With several `blocks`, teams are within a warp. With several `parts`, a team is a cluster of that many.
    """

    source = job.source
    half2 = Half2.of(source.inputs[0].format) if len(source.inputs) == 1 else None  # such elements stay in pairs

    def amaxes_of(p: Arguments, pieces: list[Piece], held: list[Lanes]) -> Amaxes:
        if job.counted:
            count = job.counted(p)
            held = [_leading(x, count - piece.start) for piece, x in zip(pieces, held, strict=True)]
        if half2:
            pairs = join([(x if len(x) > 1 else x[[0, 0]]).view(u32) for x in held])
            held = [source.decode([half2.extremes(pairs, signed=job.measure.amaxes > 1).view(u16)])]
        return reduce(merge, [across_lanes(job.measure.of(x)) for x in held], job.no_amaxes(1))

    def hold(p: Arguments, mine: list[Lanes], team: Team) -> None:
        def pieces_of(column: Lanes) -> list[list[Piece]]:
            offsets = [(column + step * team.across.to(u32)) * lanes for step in range(steps)]
            return [_SHAPES[shape](p, block, offsets, team.column, lanes, job.unit) for block in mine]

        pieces = pieces_of(team.column.to(u32))
        loaded = source.load(p, [*chain(*pieces)])
        held = _split([raw[0] if half2 else source.decode(raw) for raw in loaded], blocks)
        own = [amaxes_of(p, *of_block) for of_block in zip(pieces, held, strict=True)]
        amaxes = team.merge((*map(join, zip(*own, strict=True)),))
        if half2 and shape == "rows" and steps > 1:  # there are no registers to keep their places in
            pieces = pieces_of(keep(team.column.to(u32)))
        stores = [(team.column == 0) & (block < p.scales.value) for block in mine]
        for turn, scales in enumerate(job.settle_each(p, mine, amaxes, stores)):
            for piece, x in zip(pieces[turn], held[turn], strict=True):
                job.write(p, piece, scales, source.decode([x]) if half2 else x)

    @traced
    def work(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        hopper.start_early()
        if parts > 1:
            first, team = join_cluster(p, cta, thread, parts)
        else:
            number, team = join_team(p, thread, p.team, within_warp=blocks > 1)
            first = cta.to(i64) * blocks * p.teams + number
        branch(
            job.aligned(p, lanes),
            lambda: hold(p, [first + turn * p.teams for turn in range(blocks)], team),
            lambda: loop(first, first + blocks * p.teams, p.teams, lambda b, _: sweep_block(job, p, b, team), None)[1],
        )
        branch(parts > 1, hopper.cluster_barrier)

    def kernel(p: Arguments) -> None:
        work(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel


def _leading(x: Lanes, count: Lanes) -> Lanes:
    return where(lane_numbers(len(x), i32) < clamp(count, 0, len(x)).to(i32), x, 0)


def _split(items: list[Lanes], parts: int) -> list[list[Lanes]]:
    size = len(items) // parts
    return [items[start : start + size] for start in range(0, len(items), size)]
