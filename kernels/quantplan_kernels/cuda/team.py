"""Threads that work on one block together, and how they merge their peaks."""

from functools import partial

from llvmlite import ir

from quantplan_kernels.blocks import Divisor, divide
from quantplan_kernels.cuda import hopper
from quantplan_kernels.cuda.ptx import ptx
from quantplan_kernels.cuda.shared import SharedArray
from quantplan_kernels.jobs.scaling import Peaks, merge
from quantplan_kernels.lanes import Lanes, constant, each, f32, i32, i64, u32
from quantplan_kernels.primitives import branch, call, loop, where
from quantplan_kernels.sweeps import Team
from quantplan_kernels.tracing import Arguments

WARP = 32


def barrier() -> None:
    call("llvm.nvvm.barrier0", ir.VoidType())


def exchange(x: Lanes, distance: Lanes) -> Lanes:
    """`x` as the thread has it whose number in the warp differs by the bits of `distance`."""
    return ptx("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", u32, x.view(u32), distance, volatile=True).view(x.dtype)


def join_team(p: Arguments, thread: Lanes, across: Divisor, *, within_warp: bool = False) -> tuple[Lanes, Team]:
    """The number of the thread's team among the `teams` of its block of threads, and its place there.

    A `team` is a power of two of threads up to a warp, or else the whole block, which is whole warps. `across` of
    them share each run: all of them, or a power of two.
    """
    number, member = divide(thread.to(u32), p.team)
    place = (constant(0, u32), member) if across is p.team else divide(member, across)
    row, column, down = (n.to(i64) for n in (*place, divide(p.team.value.to(u32), across)[0]))
    return number.to(i64), Team(row, column, down, across.value, partial(_merge_in_team, p, thread, within_warp))


def join_cluster(p: Arguments, group: Lanes, thread: Lanes, parts: int) -> tuple[Lanes, Team]:
    """The same for a team that is a cluster of `parts` blocks of `team` threads. It must end with a cluster barrier."""
    group, thread, first = group.to(i64), thread.to(i64), constant(0, i64)

    def merge_in_cluster(peaks: Peaks) -> Peaks:
        arrays, other = [SharedArray(peak.dtype, 1) for peak in peaks], thread.to(i32) & parts - 1
        for array, peak in zip(arrays, _merge_in_team(p, thread, False, peaks), strict=True):
            branch(thread == 0, partial(array.__setitem__, first, peak))
        hopper.publish_shared_memory()
        return tuple(_warp_peak(hopper.load_from(other, array.address(first), array.dtype)) for array in arrays)

    member = (group & parts - 1) * p.team.value + thread
    return group >> parts.bit_length() - 1, Team(first, member, first + 1, parts * p.team.value, merge_in_cluster)


def _merge_in_team(p: Arguments, thread: Lanes, within_warp: bool, peaks: Peaks) -> Peaks:
    size, thread = p.team.value.to(u32), thread.to(u32)

    def by_shuffles() -> Peaks:
        def step(bit: Lanes, peaks: Peaks) -> Peaks:
            return merge(peaks, each(lambda peak: exchange(peak, 1 << bit), peaks))

        return loop(constant(0, u32), p.team.shift.to(u32), 1, step, peaks)[1]

    def through_shared_memory() -> Peaks:
        arrays = [SharedArray(peak.dtype, WARP) for peak in peaks]
        for array, peak in zip(arrays, map(_warp_peak, peaks), strict=True):
            branch(thread & WARP - 1 == 0, partial(array.__setitem__, thread >> 5, peak))
        barrier()
        warp = thread & WARP - 1
        return tuple(_warp_peak(array[where(warp * WARP < size, warp, 0)]) for array in arrays)

    return branch(within_warp or size <= WARP, by_shuffles, through_shared_memory)


def merge_down_warps(thread: Lanes, warps: Lanes, most_warps: int, peaks: Peaks) -> Peaks:
    """Lane by lane, among the threads that have the same place in each warp of the block."""
    arrays = [SharedArray(peak.dtype, most_warps * WARP, len(peak)) for peak in peaks]
    for array, peak in zip(arrays, peaks, strict=True):
        array[thread] = peak
    barrier()

    def step(other: Lanes, peaks: Peaks) -> Peaks:
        return merge(peaks, tuple(array[other] for array in arrays))

    return loop(thread & WARP - 1, warps * WARP, WARP, step, peaks)[1]


def _warp_peak(peak: Lanes) -> Lanes:
    if peak.dtype == f32:
        return ptx("redux.sync.max.s32 $0, $1, -1;", i32, peak.view(i32), volatile=True).view(f32)
    for bit in range(5):
        (peak,) = merge((peak,), (exchange(peak, constant(1 << bit, u32)),))
    return peak
