"""The shell of a warp-specialised kernel: producer warps fill pipelines of smem stages, and consumer warps multiply."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from numba import cuda

from quantplan_kernels.dsl.cuda import hopper, shared, wgmma
from quantplan_kernels.dsl.cuda.pipeline import fence_barrier_init
from quantplan_kernels.dsl.cuda.ptx import statement
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, i32, u32
from quantplan_kernels.dsl.primitives import at_most, branch
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.formats.half2 import Half2
from quantplan_kernels.jobs.gemm import Gemm
from quantplan_kernels.schedules.cuda.gemm.configs import TABLE_PITCH, VECTOR, WARP
from quantplan_kernels.schedules.cuda.team import barrier, warp_uniform

CONSUMER_BARRIER = 1  # the named barrier of all consumer threads. Mainloops may use those above it


@dataclass(frozen=True)
class Mainloop(ABC):
    """One thread's view of a CTA. The consumers are the first `config.consumers` threads."""

    job: Gemm
    config: Any
    p: Arguments
    cta: Lanes
    thread: Lanes
    warp: Lanes

    @abstractmethod
    def initialise_barriers(self) -> None:
        """The first warp does this, before any other starts."""

    @abstractmethod
    def produce(self, thread: Lanes) -> None:
        """Fill the stages. `thread` counts from the first producer."""

    @abstractmethod
    def consume(self) -> None:
        """Multiply the stages, and store the results."""

    @property
    def cluster(self) -> int:
        return 1

    @property
    def setmaxnreg_counts(self) -> tuple[int, int] | None:
        """The registers of a producer and of a consumer, if they trade by `setmaxnreg`."""
        return None

    @property
    def lane(self) -> Lanes:
        return self.thread & WARP - 1

    @property
    def producer_warp(self) -> Lanes:
        """It counts from the first producer. Roles that branch on it keep their loops in uniform registers."""
        number: Lanes = self.warp - self.config.consumers // WARP
        return number

    def sync_consumers(self) -> None:
        statement(f"bar.sync {CONSUMER_BARRIER}, {self.config.consumers};")

    def fill_lookup_table(self, half2: Half2, start: int) -> None:
        """The consumers write the format's table. An entry's copies go out in an order that avoids bank conflicts."""
        format = self.job.weights

        def write(entry: Lanes) -> None:
            vector = format.table_entry(half2, entry.to(u32))[[0] * 4]
            for copy in range(TABLE_PITCH // VECTOR):
                shared.store(start + entry * TABLE_PITCH + (entry + copy & 7) * VECTOR, vector)

        for first in range(0, format.table_entries, self.config.consumers):
            entry = at_most(self.thread + first, format.table_entries - 1)
            branch(self.thread + first < format.table_entries, partial(write, entry))
        self.sync_consumers()


def empty_barrier_arrivals(by_tma: Lanes | bool, cluster: int = 1) -> Lanes:
    """Return how many threads of a consumer warp release a stage to each CTA.

    One would always do, but racecheck cannot follow that into the `cp.async` that refills the stage.
    """
    return branch(by_tma, lambda: constant(1, i32), lambda: constant(WARP // cluster, i32))


def full_barrier_arrivals(by_tma: Lanes | bool, threads: int) -> Lanes:
    """Return how many producers commit a stage: the one that asks TMA, or all the threads that copy."""
    return branch(by_tma, lambda: constant(1, i32), lambda: constant(threads, i32))


def warp_specialised(mainloop: Callable[..., Mainloop], job: Gemm, config: Any) -> Callable[..., None]:
    """Return the kernel that runs a `Mainloop`. Each role waits for the kernel ahead as late as it can."""

    def initialise(cta: Mainloop) -> None:
        cta.initialise_barriers()
        fence_barrier_init()

    def role(cta: Mainloop, is_consumer: bool) -> None:
        if cta.setmaxnreg_counts:
            wgmma.set_registers(cta.setmaxnreg_counts[is_consumer], more=is_consumer)
        branch(is_consumer, cta.consume, lambda: cta.produce(cta.thread - config.consumers))
        branch(cta.cluster > 1, hopper.cluster_barrier)  # no CTA may exit while a peer can still arrive at its barriers

    @traced
    def run(p: Arguments, index: Lanes, thread: Lanes) -> None:
        hopper.let_the_next_kernel_start()
        cta = mainloop(job, config, p, index.to(i32), thread.to(i32), warp_uniform(thread.to(i32) >> 5))
        branch(cta.thread < WARP, partial(initialise, cta))
        barrier()
        branch(cta.cluster > 1, hopper.cluster_barrier)
        branch(cta.warp < config.consumers // WARP, partial(role, cta, True), partial(role, cta, False))

    def kernel(p: Arguments) -> None:
        run(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
