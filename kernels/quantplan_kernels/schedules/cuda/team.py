"""Threads that work on one scale block together, and how they merge their amaxes or their sums."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from llvmlite import ir

from quantplan_kernels.dsl.cuda import hopper
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.cuda.shared import SharedArray
from quantplan_kernels.dsl.lanes import Arguments, Lanes, constant, each, f32, i32, i64, u32
from quantplan_kernels.dsl.primitives import branch, call, loop, where
from quantplan_kernels.jobs.scaling import Amaxes, merge
from quantplan_kernels.jobs.summing import Sums, add
from quantplan_kernels.math.division import Divisor, divide
from quantplan_kernels.schedules.sweeps import Team

WARP = 32
Combine: TypeAlias = Callable[[tuple[Lanes, ...], tuple[Lanes, ...]], tuple[Lanes, ...]]


def barrier() -> None:
    call("llvm.nvvm.barrier0", ir.VoidType())


def exchange(x: Lanes, distance: Lanes) -> Lanes:
    """`x` as the thread has it whose number in the warp differs by the bits of `distance`."""
    return ptx("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", u32, x.view(u32), distance, volatile=True).view(x.dtype)


def from_lane(x: Lanes, lane: Lanes) -> Lanes:
    """`x` as that thread of the warp has it."""
    return ptx("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", x.dtype, x, lane, volatile=True)


def warp_uniform(x: Lanes) -> Lanes:
    """An i32 that is the same throughout a warp, in a form that lets the compiler know it."""
    return from_lane(x, constant(0, u32))


def warp_total(x: Lanes) -> Lanes:
    """Return the sum of a u32 over the warp."""
    return ptx("redux.sync.add.u32 $0, $1, -1;", u32, x, volatile=True)


def ballot(condition: Lanes) -> Lanes:
    text = "{.reg .pred vote; setp.ne.u32 vote, $1, 0; vote.sync.ballot.b32 $0, vote, -1;}"
    return ptx(text, u32, condition.to(u32), volatile=True)


def popcount(x: Lanes) -> Lanes:
    return ptx("popc.b32 $0, $1;", u32, x)


def join_team(p: Arguments, thread: Lanes, across: Divisor, *, within_warp: bool = False) -> tuple[Lanes, Team]:
    """The number of the thread's team among the `teams` of its CTA, and its place there.

    A `team` is a power of two of threads up to a warp, or else the whole CTA, which is whole warps. `across` of
    them share each run: all of them, or a power of two.
    """
    number, member = divide(thread.to(u32), p.team)
    place = (constant(0, u32), member) if across is p.team else divide(member, across)
    row, column, down = (n.to(i64) for n in (*place, divide(p.team.value.to(u32), across)[0]))
    return number.to(i64), Team(row, column, down, across.value, partial(_merge_in_team, p, thread, within_warp))


def join_cluster(p: Arguments, cta: Lanes, thread: Lanes, parts: int) -> tuple[Lanes, Team]:
    """The same for a team that is a cluster of `parts` CTAs of `team` threads. It must end with a cluster barrier."""
    cta, thread, first = cta.to(i64), thread.to(i64), constant(0, i64)

    def merge_in_cluster(amaxes: Amaxes) -> Amaxes:
        arrays, other = [SharedArray(amax.dtype, 1) for amax in amaxes], thread.to(i32) & parts - 1
        for array, amax in zip(arrays, _merge_in_team(p, thread, False, amaxes), strict=True):
            branch(thread == 0, partial(array.__setitem__, first, amax))
        hopper.publish_shared_memory()
        return tuple(_warp_amax(hopper.load_from(other, array.address(first), array.dtype)) for array in arrays)

    member = (cta & parts - 1) * p.team.value + thread
    return cta >> parts.bit_length() - 1, Team(first, member, first + 1, parts * p.team.value, merge_in_cluster)


def butterfly(combine: Combine, values: tuple[Lanes, ...], halvings: Lanes) -> tuple[Lanes, ...]:
    """Combined among each `2 ** halvings` threads of a warp, neighbours first."""

    def step(bit: Lanes, values: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        return combine(values, each(lambda one: exchange(one, 1 << bit), values))

    return loop(constant(0, u32), halvings, 1, step, values)[1]


def add_in_team(p: Arguments, thread: Lanes, sums: Sums) -> Sums:
    """Gives each member of a team the totals, added pairwise from neighbouring members up."""
    size, thread = p.team.value.to(u32), thread.to(u32)

    def through_shared_memory() -> Sums:
        arrays, warp = [SharedArray(one.dtype, WARP) for one in sums], thread & WARP - 1
        for array, total in zip(arrays, map(_warp_sum, sums), strict=True):
            branch(warp == 0, partial(array.__setitem__, thread >> 5, total))
        barrier()
        exists = warp * WARP < size
        return tuple(_warp_sum(where(exists, array[where(exists, warp, 0)], 0)) for array in arrays)

    return branch(size <= WARP, lambda: butterfly(add, sums, p.team.shift.to(u32)), through_shared_memory)


def _merge_in_team(p: Arguments, thread: Lanes, within_warp: bool, amaxes: Amaxes) -> Amaxes:
    size, thread = p.team.value.to(u32), thread.to(u32)

    def by_shuffles() -> Amaxes:
        return butterfly(merge, amaxes, p.team.shift.to(u32))

    def through_shared_memory() -> Amaxes:
        arrays = [SharedArray(amax.dtype, WARP) for amax in amaxes]
        for array, amax in zip(arrays, map(_warp_amax, amaxes), strict=True):
            branch(thread & WARP - 1 == 0, partial(array.__setitem__, thread >> 5, amax))
        barrier()
        warp = thread & WARP - 1
        return tuple(_warp_amax(array[where(warp * WARP < size, warp, 0)]) for array in arrays)

    return branch(within_warp or size <= WARP, by_shuffles, through_shared_memory)


def merge_down_warps(adds: bool, thread: Lanes, warps: Lanes, most_warps: int, amaxes: Amaxes) -> Amaxes:
    """Lane by lane, among the threads that have the same place in each warp of the CTA."""
    arrays = [SharedArray(amax.dtype, most_warps * WARP, len(amax)) for amax in amaxes]
    for array, amax in zip(arrays, amaxes, strict=True):
        array[thread] = amax
    barrier()

    def step(other: Lanes, amaxes: Amaxes) -> Amaxes:
        return (add if adds else merge)(amaxes, tuple(array[other] for array in arrays))

    first = thread & WARP - 1
    return loop(first + WARP, warps * WARP, WARP, step, tuple(array[first] for array in arrays))[1]


def _warp_amax(amax: Lanes) -> Lanes:
    if amax.dtype == f32:
        return ptx("redux.sync.max.s32 $0, $1, -1;", i32, amax.view(i32), volatile=True).view(f32)
    for bit in range(5):
        (amax,) = merge((amax,), (exchange(amax, constant(1 << bit, u32)),))
    return amax


def _warp_sum(x: Lanes) -> Lanes:
    for bit in range(5):
        x += exchange(x, constant(1 << bit, u32))
    return x
