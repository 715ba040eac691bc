"""A ring of stages in shared memory, which producers fill and consumers empty. Each has two mbarriers."""

from typing import Any, NamedTuple, TypeAlias

from quantplan_kernels.dsl.cuda import shared
from quantplan_kernels.dsl.cuda.ptx import ptx, statement, statement_if
from quantplan_kernels.dsl.lanes import Lanes, constant, i32, unify
from quantplan_kernels.dsl.primitives import where
from quantplan_kernels.dsl.target import target

BARRIER_BYTES, MOST_STAGES = 16, 32  # for each stage; and as many as one warp initialises

Size: TypeAlias = Any  # an int, or `Lanes` where it is a launch argument


class PipelineState(NamedTuple):
    """The stage that a producer or a consumer takes next, and the parity of its lap around the ring."""

    stage: Lanes
    phase: Lanes

    @classmethod
    def first(cls) -> "PipelineState":
        return cls(constant(0, i32), constant(0, i32))


class Pipeline(NamedTuple):
    """Places are byte offsets into shared memory."""

    start: Size
    stage_bytes: Size
    num_stages: Size
    barriers: int
    cluster: int = 1  # CTAs whose stages a multicast fills together

    def buffer(self, state: PipelineState) -> Lanes:
        place: Lanes = state.stage * self.stage_bytes + self.start
        return place

    def advance(self, state: PipelineState) -> PipelineState:
        wraps = state.stage == self.num_stages - 1
        return PipelineState(where(wraps, 0, state.stage + 1), where(wraps, state.phase ^ 1, state.phase))

    def initialise(self, lane: Lanes, producer_arrivals: Size, consumer_arrivals: Size) -> None:
        """One warp sets how many arrivals fill a stage, and how many from each CTA empty it."""
        counts = producer_arrivals, consumer_arrivals * self.cluster
        for barrier, count in zip((self._full(lane), self._empty(lane)), counts, strict=True):
            statement_if(lane < self.num_stages, "mbarrier.init.shared::cta.b64 [$0], $1;", *unify(barrier, count))

    def producer_acquire(self, state: PipelineState) -> None:
        _wait(self._empty(state.stage), state.phase ^ 1)

    def producer_commit(self, state: PipelineState) -> None:
        statement("mbarrier.arrive.shared::cta.b64 _, [$0];", self._full(state.stage))

    def commit_after_copies(self, state: PipelineState) -> None:
        """Arrive once this thread's `cp.async` copies so far have landed."""
        statement("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self._full(state.stage))

    def expect_bytes(self, state: PipelineState, size: Size, *, arrive: bool = True) -> Lanes:
        """Make the stage wait for so many bytes from TMA, and return the barrier on which TMA counts them off."""
        full, text = (
            self._full(state.stage),
            "arrive.expect_tx.shared::cta.b64 _," if arrive else "expect_tx.shared::cta.b64",
        )
        statement(f"mbarrier.{text} [$0], $1;", *unify(full, size))
        return full

    def consumer_wait(self, state: PipelineState) -> None:
        _wait(self._full(state.stage), state.phase)

    def consumer_release(self, stage: Lanes, lane: Lanes, arrivals: Size) -> None:
        """A whole warp calls this, and so many of its threads arrive at each CTA. A negative stage is none."""
        statement("bar.warp.sync -1;")
        barrier, space = self._empty(stage), "cta"
        if self.cluster > 1:
            barrier, space = (
                ptx("mapa.shared::cluster.u32 $0, $1, $2;", i32, barrier, lane & self.cluster - 1),
                "cluster",
            )
        arrives = (lane < arrivals * self.cluster) & (stage >= 0)
        statement_if(arrives, f"mbarrier.arrive.shared::{space}.b64 _, [$0];", barrier)

    def _full(self, stage: Lanes) -> Lanes:
        return shared.address_of(stage * BARRIER_BYTES + self.barriers)

    def _empty(self, stage: Lanes) -> Lanes:
        return self._full(stage) + 8


def fence_barrier_init() -> None:
    if target().sm >= 90:
        statement("fence.mbarrier_init.release.cluster;")


def _wait(barrier: Lanes, phase: Lanes) -> None:
    test = "wait.parity.shared::cta.b64 done, [$0], $1;"
    attempt = f"mbarrier.try_{test}" if target().sm >= 90 else f"mbarrier.test_{test} @!done nanosleep.u32 20;"
    statement(f"{{.reg .pred done; AGAIN: {attempt} @!done bra AGAIN;}}", barrier, phase)
