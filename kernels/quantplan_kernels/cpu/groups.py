"""Short blocks several at a time, so that their scales are worked out side by side in one vector."""

from collections.abc import Callable

from quantplan_kernels.cpu.flat import LOOK_AHEAD
from quantplan_kernels.cpu.sweep import alone, fetch_ahead, for_each_item
from quantplan_kernels.jobs.scaling import Peaks, Piece, Scaling, merge, of_lane
from quantplan_kernels.lanes import Lanes, constant, i64, join
from quantplan_kernels.primitives import at_most, branch, higher_peak, loop
from quantplan_kernels.sweeps import sweep_block
from quantplan_kernels.tracing import Arguments


def schedule(job: Scaling, lanes: int, blocks: int) -> Callable[..., None]:
    """Blocks are equally long stretches of whole vectors. The last item may overlap the one before."""

    def side_by_side(peaks: tuple[Lanes, ...]) -> Lanes:
        """A vector of peaks for each block as one lane for each."""
        x = join(peaks)
        while len(x) > blocks:
            x = higher_peak(x[0::2], x[1::2])
        return x

    def together(p: Arguments, first: Lanes) -> None:
        width = p.block_columns.value

        def read(offset: Lanes) -> list[tuple[Piece, Lanes]]:
            pieces = [Piece((first + turn) * width + offset, lanes) for turn in range(blocks)]
            return list(zip(pieces, job.read(p, pieces), strict=True))

        def measure(offset: Lanes, so_far: tuple[Peaks, ...]) -> tuple[Peaks, ...]:
            fetch_ahead(job, p, Piece(first * width + offset * blocks, lanes * blocks), 2 * LOOK_AHEAD)
            return tuple(merge(peaks, job.measure.of(x)) for peaks, (_, x) in zip(so_far, read(offset), strict=True))

        def encode(offset: Lanes, _: None) -> None:
            for turn, (piece, x) in enumerate(read(offset)):
                job.write(p, piece, of_lane(scales, turn), x)

        _, peaks = loop(constant(0, i64), width, lanes, measure, (job.no_peaks(lanes),) * blocks)
        scales = job.settle(p, first, tuple(map(side_by_side, zip(*peaks, strict=True))), True)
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
