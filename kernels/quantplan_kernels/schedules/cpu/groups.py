"""Short blocks several at a time, so that their scales are worked out side by side in one vector."""

from collections.abc import Callable

from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i64, join
from quantplan_kernels.dsl.primitives import at_most, branch, larger_amax, loop
from quantplan_kernels.jobs.scaling import Amaxes, Piece, Scaling, merge, of_lane
from quantplan_kernels.schedules.cpu.flat import LOOK_AHEAD
from quantplan_kernels.schedules.cpu.sweep import alone, fetch_ahead, for_each_item
from quantplan_kernels.schedules.sweeps import sweep_block


def schedule(job: Scaling, lanes: int, blocks: int) -> Callable[..., None]:
    """Blocks are equally long stretches of whole vectors. The last item may overlap the one before."""

    def side_by_side(amaxes: tuple[Lanes, ...]) -> Lanes:
        """Reduce each block's vector to its amax, and give those as the lanes of one vector."""
        x = join(amaxes)
        while len(x) > blocks:
            x = larger_amax(x[0::2], x[1::2])
        return x

    def together(p: Arguments, first: Lanes) -> None:
        width = p.block_columns.value

        def read(offset: Lanes) -> list[tuple[Piece, Lanes]]:
            pieces = [Piece((first + turn) * width + offset, lanes) for turn in range(blocks)]
            return list(zip(pieces, job.read(p, pieces), strict=True))

        def measure(offset: Lanes, so_far: tuple[Amaxes, ...]) -> tuple[Amaxes, ...]:
            fetch_ahead(job, p, Piece(first * width + offset * blocks, lanes * blocks), 2 * LOOK_AHEAD)
            return tuple(merge(amaxes, job.measure.of(x)) for amaxes, (_, x) in zip(so_far, read(offset), strict=True))

        def encode(offset: Lanes, _: None) -> None:
            for turn, (piece, x) in enumerate(read(offset)):
                job.write(p, piece, of_lane(scales, turn), x)

        _, amaxes = loop(constant(0, i64), width, lanes, measure, (job.no_amaxes(lanes),) * blocks)
        scales = job.settle(p, first, tuple(map(side_by_side, zip(*amaxes, strict=True))), True)
        if job.output:
            loop(constant(0, i64), width, lanes, encode, None)

    def work(p: Arguments, item: Lanes) -> None:
        first = at_most(item * blocks, p.scales.value - blocks)
        branch(
            job.aligned(p, lanes),
            lambda: together(p, first),
            lambda: loop(first, first + blocks, 1, lambda block, _: sweep_block(job, p, block, alone()), None)[1],
        )

    return for_each_item(work)
