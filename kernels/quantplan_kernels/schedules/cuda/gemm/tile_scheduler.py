"""Dealing out a GEMM's tiles to persistent CTAs, with stream-K (Osama et al., 2023) so that each has as much to do.

A *worker* is a cluster of CTAs. The K tiles of the first `streamed_tiles` output tiles are dealt out in ranges of
`share`, whichever tiles they fall in. The other tiles go whole, in waves. The worker that has a tile's first K tile
owns it, and adds the others' partial accumulators in the order of K, so the result never depends on timing.

With sorted experts only the device knows the number of tiles, and `streamed_tiles` just says whether to stream.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import NamedTuple, TypeVar

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda.pipeline import PipelineState
from quantplan_kernels.dsl.cuda.ptx import statement, statement_if
from quantplan_kernels.dsl.cuda.wgmma import Accumulators
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i32, i64, join
from quantplan_kernels.dsl.primitives import at_least, at_most, branch, loop, where
from quantplan_kernels.jobs.gemm.routing import Sorted
from quantplan_kernels.math.division import divide_i32, split
from quantplan_kernels.schedules.cuda.gemm.configs import FLAG_BYTES, VECTOR, WARP, PersistentConfig
from quantplan_kernels.schedules.cuda.gemm.pipeline import Mainloop
from quantplan_kernels.schedules.cuda.team import warp_uniform

T = TypeVar("T")

# A workspace may be in any state, so a raised flag is 64 bits that mean nothing else: NaNs, in every float type, with a
# payload that no arithmetic makes. Whoever takes a flag lowers it, so none outlasts its launch.
_READY = 0x7FF97FD3_FFB67FA5


class WorkTile(NamedTuple):
    """A range of K tiles of one CTA's output tile."""

    p: Arguments  # as its expert's GEMM has them
    number: Lanes  # among all the output tiles
    m_tile: Lanes
    first_n: Lanes
    k_start: Lanes
    k_end: Lanes


class _Streamed(NamedTuple):
    """A worker's range of the streamed K tiles, the first output tile that it falls in, and how many it meets."""

    start: Lanes
    end: Lanes
    first_tile: Lanes
    tiles: Lanes


@dataclass(frozen=True)
class PersistentMainloop(Mainloop):
    """A mainloop whose CTA stays on its SM, and takes tile after tile."""

    config: PersistentConfig

    def __post_init__(self) -> None:
        """With sorted experts, work out the stream-K schedule here, from the table's count of tiles."""
        if isinstance(routing := self.job.routing, Sorted):
            p, workers = self.p, self.p.workers.value.to(i32)
            tiles = warp_uniform((routing.m_tiles(p) * p.n_tiles.value).to(i32))
            left = divide_i32(tiles, p.workers)[1]
            streamed = where((left > 0) & (p.streamed_tiles > 0), at_most(left + workers, tiles), 0)
            share = divide_i32(streamed * p.k_tiles.value.to(i32) + workers - 1, p.workers)[0]
            vars(self)["p"] = p._replace(tiles=tiles, streamed_tiles=streamed, share=share)

    @property
    def cluster(self) -> int:
        return self.config.cluster

    @property
    def setmaxnreg_counts(self) -> tuple[int, int] | None:
        return self.config.setmaxnreg_counts if self.config.hopper else None

    @property
    def rank(self) -> Lanes:
        """The CTA's place in its cluster."""
        return split(self.cta, self.cluster)[1]

    @property
    def worker(self) -> Lanes:
        """Workers are numbered backwards, so that an owner waits only for CTAs that started before it."""
        number: Lanes = self.p.workers.value.to(i32) - 1 - split(self.cta, self.cluster)[0]
        return number

    def initialise_barriers(self) -> None:
        self.config.handoff.initialise(self.lane, self.config.consumers, self.config.consumers)

    def each_work_tile(self, visit: Callable[[WorkTile, T], T], state: T) -> T:
        whole = (self.p.tiles - self.p.streamed_tiles).to(i32) + self.p.workers.value.to(i32) - 1 - self.worker
        count = self._streamed().tiles + divide_i32(whole, self.p.workers)[0]
        return loop(constant(0, i32), count, 1, lambda number, state: visit(self.work_tile(number), state), state)[1]

    def work_tile(self, number: Lanes) -> WorkTile:
        """Return the worker's `number`th: its streamed ones come first."""
        p, streamed, k_tiles = self.p, self._streamed(), self.p.k_tiles.value.to(i32)
        whole = p.streamed_tiles.to(i32) + (number - streamed.tiles) * p.workers.value.to(i32) + self.worker
        index = where(is_streamed := number < streamed.tiles, streamed.first_tile + number, whole)
        k_start = where(is_streamed, at_least(streamed.start - index * k_tiles, 0), 0)
        k_end = where(is_streamed, at_most(streamed.end - index * k_tiles, k_tiles), k_tiles)
        coordinates = zip(self.rasterise(index), self.config.cluster_shape, strict=True)
        m_tile, n_tile = (tile * ctas + (self.rank & ctas - 1) for tile, ctas in coordinates)
        own = self.job.routing.tile_arguments(p, m_tile)
        return WorkTile(own, index, m_tile, n_tile * self.config.block_n, k_start, k_end)

    def rasterise(self, index: Lanes) -> tuple[Lanes, Lanes]:
        """Return the M and N coordinates of a cluster's tile. By default N runs fastest."""
        return divide_i32(index, self.p.n_tiles)

    def reduce_or_hand_over(
        self,
        work: WorkTile,
        acc: Accumulators,
        store: Callable[[Accumulators], None],
        has_signaller: Lanes | bool = True,
    ) -> None:
        """The tile's owner stores the total. Any other worker leaves its accumulators in the workspace.

        With no producer warp to `signal_handoff`, the consumers raise their own flags.
        """

        def hand_over() -> None:
            for first, address in enumerate(self._partial_addresses(self.worker, len(acc))):
                memory.store(address, join(acc[4 * first : 4 * first + 4]))
            branch(has_signaller, partial(self.config.handoff.producer_commit, PipelineState.first()), raise_flag)

        def raise_flag() -> None:
            statement("bar.warp.sync -1;")
            self._raise_flag(self.lane == 0, self.warp)

        branch(work.k_start == 0, lambda: store(self._reduce(work, acc)), hand_over)

    def signal_handoff(self) -> None:
        """Raise the flags of what is handed over. A producer warp does it, as the fence can last microseconds."""

        def once_written() -> None:
            self.config.handoff.consumer_wait(PipelineState.first())
            self._raise_flag(self.lane < self.config.consumers // WARP, self.lane)

        start, end, first_tile, _ = self._streamed()
        branch((start < end) & (start > first_tile * self.p.k_tiles.value.to(i32)), once_written)

    def _raise_flag(self, condition: Lanes, warp: Lanes) -> None:
        statement_if(condition, f"st.release.gpu.global.u64 [$0], {_READY};", self._flag_address(self.worker, warp))

    def _reduce(self, work: WorkTile, acc: Accumulators) -> Accumulators:
        """Add to an owner's accumulators those of the workers that follow it in its tile."""
        k_tiles, in_flight, dtype = self.p.k_tiles.value.to(i32), self.config.partials_in_flight, acc[0].dtype
        last = branch(
            work.k_end < k_tiles,
            lambda: split((work.number + 1) * k_tiles - 1, self.p.share.to(i32))[0],
            lambda: constant(0, i32),
        )

        def take_flag(other: Lanes, _: None) -> None:
            poll = f"ld.acquire.gpu.global.u64 flag, [$0]; setp.ne.u64 unset, flag, {_READY}; @unset bra AGAIN;"
            text = f"{{.reg .u64 flag; .reg .pred unset; AGAIN: {poll} st.relaxed.gpu.global.u64 [$0], 0;}}"
            statement(text, self._flag_address(other, self.warp))

        def load(other: Lanes) -> Accumulators:
            return tuple(one for at in self._partial_addresses(other, len(acc)) for one in memory.load(at, dtype, 4))

        def add_next(first: Lanes, acc: Accumulators) -> Accumulators:
            zeros, others = (constant(-0.0, dtype),) * len(acc), [first + later for later in range(1, in_flight)]
            loaded = [load(first), *(branch(one <= last, partial(load, one), lambda: zeros) for one in others)]
            return tuple(reduce(add, parts) for parts in zip(acc, *loaded, strict=True))

        loop(self.worker + 1 + self.lane, last + 1, WARP, take_flag, None)
        statement("bar.warp.sync -1;")
        return loop(self.worker + 1, last + 1, in_flight, add_next, acc)[1]

    def _streamed(self) -> _Streamed:
        p, share = self.p, self.p.share.to(i32)
        start = self.worker * share
        end = at_most(start + share, p.streamed_tiles.to(i32) * p.k_tiles.value.to(i32))
        first = divide_i32(start, p.k_tiles)[0]
        return _Streamed(start, end, first, where(start < end, divide_i32(end - 1, p.k_tiles)[0] + 1 - first, 0))

    def _flag_address(self, worker: Lanes, warp: Lanes) -> Lanes:
        offset = (worker * self.cluster + self.rank) * FLAG_BYTES + warp * 8
        address: Lanes = self.p.workspace + self.p.flags_start + offset.to(i64)
        return address

    def _partial_addresses(self, worker: Lanes, count: int) -> list[Lanes]:
        """Return where this thread's twin in a worker leaves each four of its `count` accumulators."""
        offset = (worker * self.cluster + self.rank) * self.config.partial_bytes + self.thread * VECTOR
        start = self.p.workspace + self.p.partials_start + offset.to(i64)
        return [start + vector * VECTOR * self.config.consumers for vector in range(count // 4)]
