"""Stages of shared memory that a producer fills and consumers empty in turn, each under a pair of mbarriers."""

from typing import NamedTuple

from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.ptx import ptx, statement, statement_if
from quantplan_kernels.dsl.lanes import Lanes, constant, i32, unify
from quantplan_kernels.dsl.primitives import where
from quantplan_kernels.dsl.target import target

BARRIER_BYTES = 16  # for each stage


class Turn(NamedTuple):
    """A place in a ring."""

    slot: Lanes
    parity: Lanes  # of the lap

    @classmethod
    def first(cls) -> "Turn":
        return cls(constant(0, i32), constant(0, i32))


class Ring(NamedTuple):
    start: int
    stage_bytes: int
    stages: int
    barriers: int  # where they start
    cluster: int = 1  # CTAs whose stages are filled together

    @property
    def end(self) -> int:
        return self.start + self.stages * self.stage_bytes

    def stage(self, turn: Turn) -> Lanes:
        return turn.slot * self.stage_bytes + self.start

    def after(self, turn: Turn) -> Turn:
        wraps = turn.slot == self.stages - 1
        return Turn(where(wraps, 0, turn.slot + 1), where(wraps, turn.parity ^ 1, turn.parity))

    def initialise(self, lane: Lanes, producers: Lanes, releases: Lanes) -> None:
        """For one warp: how many arrivals fill a stage, and how many empty it. `publish_barriers` must follow."""
        for barrier, count in ((self._full(lane), producers), (self._empty(lane), releases * self.cluster)):
            statement_if(lane < self.stages, "mbarrier.init.shared::cta.b64 [$0], $1;", barrier, count)

    def wait_until_empty(self, turn: Turn) -> None:
        _wait(self._empty(turn.slot), turn.parity ^ 1)

    def wait_until_full(self, turn: Turn) -> None:
        _wait(self._full(turn.slot), turn.parity)

    def filled(self, turn: Turn) -> None:
        statement("mbarrier.arrive.shared::cta.b64 _, [$0];", self._full(turn.slot))

    def filled_once_copied(self, turn: Turn) -> None:
        """The same, when the thread's `cp.async` copies so far have ended."""
        statement("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self._full(turn.slot))

    def filled_by_tma(self, turn: Turn, size: Lanes | int) -> Lanes:
        """The same, when TMA has brought so many bytes. It counts them off on the barrier that this returns."""
        full = self._full(turn.slot)
        statement("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", *unify(full, size))
        return full

    def release(self, slot: Lanes, lane: Lanes, voices: Lanes) -> None:
        """For a whole warp, of which so many threads tell each CTA of the cluster. A negative slot is none."""
        statement("bar.warp.sync -1;")
        barrier, space = self._empty(slot), "cta"
        if self.cluster > 1:
            barrier, space = (
                ptx("mapa.shared::cluster.u32 $0, $1, $2;", i32, barrier, lane & self.cluster - 1),
                "cluster",
            )
        statement_if(
            (lane < voices * self.cluster) & (slot >= 0), f"mbarrier.arrive.shared::{space}.b64 _, [$0];", barrier
        )

    def _full(self, slot: Lanes) -> Lanes:
        return shared.address_of(slot * BARRIER_BYTES + self.barriers)

    def _empty(self, slot: Lanes) -> Lanes:
        return self._full(slot) + 8


def publish_barriers() -> None:
    if target().sm >= 90:
        statement("fence.mbarrier_init.release.cluster;")


def _wait(barrier: Lanes, parity: Lanes) -> None:
    test = "wait.parity.shared::cta.b64 done, [$0], $1;"
    attempt = f"mbarrier.try_{test}" if target().sm >= 90 else f"mbarrier.test_{test} @!done nanosleep.u32 20;"
    statement(f"{{.reg .pred done; AGAIN: {attempt} @!done bra AGAIN;}}", barrier, parity)
