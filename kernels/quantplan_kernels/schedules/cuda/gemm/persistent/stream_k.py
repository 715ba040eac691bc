"""Sharing out a GEMM's tiles so that every SM has as much to do (Osama et al., "Stream-K", 2023).

A *worker* is a cluster of CTAs. The steps of the first tiles, `shared_steps` in all, are dealt out in stretches of
`share`, whatever tiles they fall in. The other tiles go whole, in waves. The worker that has a tile's first step owns
it, and adds the others' partial sums in the order of their steps, so the result never depends on timing.

With experts, only the device knows how many tiles there are. There, `shared_tiles` only says whether to share any.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import NamedTuple, TypeVar

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda.ptx import statement, statement_if
from quantplan_kernels.dsl.cuda.ring import Turn
from quantplan_kernels.dsl.cuda.wgmma import Sums
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, f32, i32, i64, join, u32
from quantplan_kernels.dsl.primitives import at_least, at_most, branch, loop, where
from quantplan_kernels.jobs import experts
from quantplan_kernels.math.division import Divisor, divide
from quantplan_kernels.schedules.cuda.gemm.persistent.config import FLAG_BYTES, PersistentConfig
from quantplan_kernels.schedules.cuda.gemm.streaming import split

T = TypeVar("T")

# A workspace may be in any state, so a raised flag is 64 bits that mean nothing else: NaNs, in every float type, with a
# payload that no arithmetic makes. Whoever takes a flag lowers it, so none outlasts its launch.
_READY = 0x7FF97FD3_FFB67FA5


def _divmod(n: Lanes, divisor: Divisor) -> tuple[Lanes, Lanes]:
    whole, left = divide(n.to(u32), divisor)
    return whole.to(i32), left.to(i32)


class Segment(NamedTuple):
    """Some steps of one CTA's tile."""

    p: Arguments  # as its expert's GEMM has them
    tile: Lanes
    first_output: Lanes
    token_tile: Lanes
    first_step: Lanes
    end_step: Lanes


class Worker(NamedTuple):
    config: PersistentConfig
    p: Arguments
    number: Lanes
    rank: Lanes  # of the CTA in its cluster

    @classmethod
    def of(cls, config: PersistentConfig, p: Arguments, cta: Lanes) -> "Worker":
        """Numbered backwards, so that an owner waits only for CTAs that started before it, and never for ever."""
        (cluster, rank), workers = split(cta, config.cluster), p.workers.value.to(i32)
        if experts.is_routed(p):
            tiles = (experts.tile_count(p) * p.output_tiles.value).to(i32)
            left = _divmod(tiles, p.workers)[1]
            shared = where((left > 0) & (p.shared_tiles > 0), at_most(left + workers, tiles), 0)
            share = _divmod(shared * p.steps.value.to(i32) + workers - 1, p.workers)[0]
            p = p._replace(tiles=tiles, shared_tiles=shared, share=share)
        return cls(config, p, workers - 1 - cluster, rank)

    def segment(self, turn: Lanes) -> Segment:
        config, p, number, rank = self
        steps, (start, end, first_tile, shared) = p.steps.value.to(i32), self._stretch()
        in_stretch, whole = turn < shared, p.shared_tiles.to(i32) + (turn - shared) * p.workers.value.to(i32) + number
        tile = where(in_stretch, first_tile + turn, whole)
        token_tile, output_tile = _divmod(tile, p.output_tiles)
        first = where(in_stretch, at_least(start - tile * steps, 0), 0)
        last = where(in_stretch, at_most(end - tile * steps, steps), steps)
        first_output = (output_tile * config.cluster + rank) * config.block_n
        return Segment(experts.of_tile(p, token_tile), tile, first_output, token_tile, first, last)

    @property
    def segments(self) -> Lanes:
        _, p, number, _ = self
        whole = (p.tiles - p.shared_tiles).to(i32)
        return self._stretch()[3] + _divmod(whole + p.workers.value.to(i32) - 1 - number, p.workers)[0]

    def each_segment(self, visit: Callable[[Segment, T], T], state: T) -> T:
        return loop(constant(0, i32), self.segments, 1, lambda turn, state: visit(self.segment(turn), state), state)[1]

    def hand_over(self, thread: Lanes, sums: Sums) -> None:
        """A worker does so at most once, for its first segment."""
        for address, first in self._places(self.number, thread):
            memory.store(address, join(sums[first : first + 4]))
        self.config.rings.partial_sums.filled(Turn.first())

    def announce(self, lane: Lanes) -> None:
        """Raise the flags of what is handed over. It takes a warp of its own, as the fence can last microseconds."""

        def once_written() -> None:
            self.config.rings.partial_sums.wait_until_full(Turn.first())
            text = f"st.release.gpu.global.u64 [$0], {_READY};"
            statement_if(lane < self.config.consumers // 32, text, self._flag(self.number, lane))

        start, end, first_tile, _ = self._stretch()
        branch((start < end) & (start > first_tile * self.p.steps.value.to(i32)), once_written)

    def gather(self, segment: Segment, thread: Lanes, sums: Sums) -> Sums:
        """An owner's sums with those of the workers that follow it in its tile."""
        steps, at_once = self.p.steps.value.to(i32), self.config.gathered
        last = branch(
            segment.end_step < steps,
            lambda: split((segment.tile + 1) * steps - 1, self.p.share.to(i32))[0],
            lambda: constant(0, i32),
        )

        def take_flag(other: Lanes, _: None) -> None:
            poll = f"ld.acquire.gpu.global.u64 flag, [$0]; setp.ne.u64 unset, flag, {_READY}; @unset bra AGAIN;"
            text = f"{{.reg .u64 flag; .reg .pred unset; AGAIN: {poll} st.relaxed.gpu.global.u64 [$0], 0;}}"
            statement(text, self._flag(other, thread >> 5))

        def sums_of(other: Lanes) -> Sums:
            return tuple(one for address, _ in self._places(other, thread) for one in memory.load(address, f32, 4))

        def add_next(first: Lanes, sums: Sums) -> Sums:
            zeros = (constant(-0.0, f32),) * len(sums)
            others = [first + later for later in range(1, at_once)]
            loaded = [sums_of(first), *(branch(one <= last, partial(sums_of, one), lambda: zeros) for one in others)]
            return tuple(reduce(add, terms) for terms in zip(sums, *loaded, strict=True))

        loop(self.number + 1 + (thread & 31), last + 1, 32, take_flag, None)
        statement("bar.warp.sync -1;")
        return loop(self.number + 1, last + 1, at_once, add_next, sums)[1]

    def _stretch(self) -> tuple[Lanes, Lanes, Lanes, Lanes]:
        """Its first shared step and the end of those, its first tile, and how many it meets."""
        p, share = self.p, self.p.share.to(i32)
        start = self.number * share
        end = at_most(start + share, p.shared_tiles.to(i32) * p.steps.value.to(i32))
        first = _divmod(start, p.steps)[0]
        return start, end, first, where(start < end, _divmod(end - 1, p.steps)[0] + 1 - first, 0)

    def _flag(self, worker: Lanes, warp: Lanes) -> Lanes:
        address: Lanes = self.p.workspace + self.p.flags_start + (self._cta(worker) * FLAG_BYTES + warp * 8).to(i64)
        return address

    def _places(self, worker: Lanes, thread: Lanes) -> list[tuple[Lanes, int]]:
        config, p = self.config, self.p
        start = p.workspace + p.partials_start + (self._cta(worker) * config.partial_bytes + thread * 16).to(i64)
        return [(start + first * 4 * config.consumers, first) for first in range(0, config.block_m // 2, 4)]

    def _cta(self, worker: Lanes) -> Lanes:
        return worker * self.config.cluster + self.rank
