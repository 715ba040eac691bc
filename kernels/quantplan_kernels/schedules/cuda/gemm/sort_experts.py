"""Sorting the slots from `first_slot` to `end_slot` by expert, into the table that the `Sorted` routing reads.

Each expert has a CTA, which reads every id and so waits for no other. Slots keep their order, so the table is the same
in every run. The CTAs after those write the zeros of the slots that have no expert.
"""

from collections.abc import Callable
from functools import partial

from numba import cuda

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import hopper, shared
from quantplan_kernels.dsl.cuda.ptx import statement_if
from quantplan_kernels.dsl.lanes import Arguments, DType, Lanes, constant, i32, i64, join, u16, u32
from quantplan_kernels.dsl.primitives import at_most, branch, loop, where
from quantplan_kernels.dsl.tracing import traced
from quantplan_kernels.jobs.gemm.routing import SORTED
from quantplan_kernels.math.division import divide
from quantplan_kernels.schedules.cuda.team import WARP, ballot, barrier, popcount, warp_total

_IN_FLIGHT = 8  # ids that a thread loads at once
NO_EXPERT = 2**32 - 1


def _sort(p: Arguments, expert: Lanes, thread: Lanes) -> None:
    """Gather one expert's slots. Smem has each warp's count of them, and then a count for each expert before it."""
    warp, lane, threads = thread >> 5, thread & WARP - 1, p.warps.to(u32) * WARP
    start = p.first_slot + warp.to(i64) * p.warp_slots
    end = at_most(start + p.warp_slots, p.end_slot)

    def counter(number: Lanes) -> Lanes:
        return (number * 4).to(i32)

    def tiles_for(count: Lanes) -> Lanes:
        return divide(count + p.block_m.value.to(u32) - 1, p.block_m)[0]

    def scan(visit: Callable[[Lanes, Lanes, Lanes], Lanes], state: Lanes) -> Lanes:
        def batch(first: Lanes, state: Lanes) -> Lanes:
            slots = first + lane.to(i64) + constant(range(0, _IN_FLIGHT * WARP, WARP), i64)
            ids = where(slots < end, memory.gather(p.expert_ids + 4 * at_most(slots, end - 1), u32), NO_EXPERT)
            for slot, id in zip(slots, ids, strict=True):
                state = visit(slot, id, state)
            return state

        return loop(start, end, _IN_FLIGHT * WARP, batch, state)[1]

    def count(slot: Lanes, id: Lanes, own: Lanes) -> Lanes:
        statement_if(id < expert, "red.shared.add.u32 [$0], 1;", shared.address_of(counter(at_most(id, expert) + WARP)))
        return own + (id == expert).to(u32)

    def place(slot: Lanes, id: Lanes, token: Lanes) -> Lanes:
        own = ballot(id == expert)
        address = SORTED.slot_address(p, (token + popcount(own & (1 << lane) - 1)).to(i64))
        statement_if(id == expert, "st.global.u32 [$0], $1;", address, slot.to(u32))
        return token + popcount(own)

    def add_tiles(other: Lanes, tiles: Lanes) -> Lanes:
        return tiles + tiles_for(shared.load(counter(other + WARP), u32))

    def describe(tile: Lanes, _: None) -> None:
        memory.store(SORTED.tile_address(p, tile.to(i64)), join([expert, first_token + total]))

    loop(thread, expert + WARP, threads, lambda number, _: shared.store(counter(number), constant(0, u32)), None)
    barrier()
    hopper.wait_for_the_kernel_ahead()
    branch(lane == 0, partial(shared.store, counter(warp), warp_total(scan(count, constant(0, u32)))))
    barrier()
    first_tile, counts = (
        warp_total(loop(lane, expert, WARP, add_tiles, constant(0, u32))[1]),
        shared.load(counter(lane), u32),
    )
    first_token, total = first_tile * p.block_m.value.to(u32), warp_total(counts)
    branch(total > 0, lambda: scan(place, first_token + warp_total(where(lane < warp, counts, 0))), lambda: total)
    loop(first_tile + thread, end_tile := first_tile + tiles_for(total), threads, describe, None)
    branch(
        (thread == 0) & (expert == p.experts.to(u32) - 1),
        lambda: memory.store(SORTED.tile_address(p, -1), end_tile.to(i64)),
    )


def zero_invalid_slots(p: Arguments, first: Lanes, stride: Lanes, lane: Lanes) -> None:
    """A warp writes zeros to the output rows whose ids are out of range, among every so many slots from `first` on.

    Each thread tests one slot, and then the whole warp clears each row that was found.
    """

    def zero(start: Lanes, dtype: DType, count: int) -> None:
        size, zeros = dtype.itemsize * count, constant([0] * count, dtype)
        loop(lane.to(i64) * size, p.output_bytes, WARP * size, lambda at, _: memory.store(start + at, zeros), None)

    def clear(slot: Lanes) -> None:
        start = p.output + slot * (p.output_bytes + p.output_padding * p.element_bytes)
        whole = memory.misalignment(start | p.output_bytes, memory.WIDEST) == 0
        branch(whole, partial(zero, start, u32, 4), partial(zero, start, u16, 1))

    def batch(first: Lanes, _: None) -> None:
        def one(other: Lanes, _: None) -> None:
            branch(invalid >> other & 1 != 0, partial(clear, first + other.to(i64) * stride))

        slot = first + lane.to(i64) * stride
        id = memory.load(p.expert_ids + 4 * at_most(slot, p.end_slot - 1), u32)
        invalid = ballot((slot < p.end_slot) & (id.to(i64) >= p.experts))
        loop(constant(0, u32), where(invalid == 0, 0, constant(WARP, u32)), 1, one, None)

    loop(first, p.end_slot, WARP * stride, batch, None)


def schedule(job: None, threads: int, registers: int) -> Callable[..., None]:
    """A launch may have fewer `warps` than `threads` allows. Each has `warp_slots` neighbouring slots."""

    def zero(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        hopper.wait_for_the_kernel_ahead()
        zero_invalid_slots(p, p.first_slot + cta * p.warps + (thread >> 5), p.zeroing_ctas * p.warps, thread & WARP - 1)

    @traced
    def route(p: Arguments, cta: Lanes, thread: Lanes) -> None:
        hopper.let_the_next_kernel_start()
        branch(
            cta.to(i64) < p.experts,
            partial(_sort, p, cta.to(u32), thread.to(u32)),
            lambda: zero(p, cta.to(i64) - p.experts, thread.to(i64)),
        )

    def kernel(p: Arguments) -> None:
        route(p, cuda.blockIdx.x, cuda.threadIdx.x)

    return kernel
