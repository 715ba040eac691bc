"""A counting sort of all the slots by one CTA, into the table that the `SortedInShared` routing reads.

For a few thousand slots, every CTA doing that for itself takes less time than a launch would. A warp takes a *batch*
of 32 slots at a time, and a thread takes an expert. Slots keep their order, so all CTAs make the same table.
"""

from functools import partial
from itertools import accumulate
from typing import Any

from quantplan_kernels.dsl import memory
from quantplan_kernels.dsl.cuda import hopper, shared, tma
from quantplan_kernels.dsl.cuda.ptx import ptx
from quantplan_kernels.dsl.lanes import Lanes, constant, i32, i64, join, u16, u32
from quantplan_kernels.dsl.primitives import at_most, branch, loop, where
from quantplan_kernels.jobs.gemm.routing import MOST_SLOTS_IN_SHARED, SORTED_IN_SHARED
from quantplan_kernels.schedules.cuda.gemm.configs import BATCHES_AT_ONCE, SORT_COUNTS_START, VECTOR, WARP, sort_batches
from quantplan_kernels.schedules.cuda.gemm.pipeline import Mainloop
from quantplan_kernels.schedules.cuda.gemm.sort_experts import NO_EXPERT
from quantplan_kernels.schedules.cuda.team import barrier, from_lane, popcount, warp_total

_TILE = 1 << 16  # a count of tiles shares a word with a count of slots, so that one prefix sum serves both


def sort_in_shared(cta: Mainloop) -> None:
    """Every thread calls this, and a barrier must follow. The counts lie in the stages, which are not yet in use."""
    p, config, experts, slots = cta.p, cta.config, cta.p.experts.to(i32), cta.p.end_slot.to(i32)
    batches = sort_batches(slots)
    own_batches = [cta.warp + first for first in range(0, MOST_SLOTS_IN_SHARED // WARP, config.threads // WARP)]

    def counter(batch: Lanes, expert: Lanes) -> Any:
        """The counters after the last batch's have each expert's first place."""
        return (batch * experts + expert.to(i32)) * 2 + SORT_COUNTS_START

    def load_id(slot: Lanes) -> Lanes:
        load = partial(memory.load, p.expert_ids + 4 * slot.to(i64), u32)
        return branch(slot < slots, load, lambda: constant(NO_EXPERT, u32))

    def count(batch: Lanes, id: Lanes) -> Lanes:
        """Return how many of the batch's earlier slots have the same expert."""
        same = ptx("match.any.sync.b32 $0, $1, -1;", u32, id, volatile=True)
        rank = popcount(same & (1 << cta.lane.to(u32)) - 1)
        branch((rank == 0) & (id < experts.to(u32)), lambda: shared.store(counter(batch, id), popcount(same).to(u16)))
        return rank

    def add_batches(first: Lanes, total: Lanes) -> Lanes:
        """Replace the counts of the thread's expert by the sums of those before them."""
        places = [counter(first + later, cta.thread) for later in range(BATCHES_AT_ONCE)]
        *before, total = accumulate([shared.load(place, u16).to(u32) for place in places], initial=total)
        for place, one in zip(places, before, strict=True):
            shared.store(place, one.to(u16))
        return total

    def place(batch: Lanes, id: Lanes, rank: Lanes) -> None:
        first, earlier = (shared.load(counter(one, id), u16).to(u32) for one in (batches, batch))
        shared.store(SORTED_IN_SHARED.slot_address(p, first + earlier + rank), (batch * WARP + cta.lane).to(u16))

    # Zero the counts, and make each batch's histogram.
    zeros, first, end = constant([0] * 4, u32), SORT_COUNTS_START + cta.thread * VECTOR, counter(batches, batches * 0)
    loop(first, end, config.threads * VECTOR, lambda at, _: shared.store(at, zeros), None)
    barrier()
    hopper.wait_for_the_kernel_ahead()
    ids = [load_id(batch * WARP + cta.lane) for batch in own_batches]
    ranks = [
        branch(batch < batches, partial(count, batch, id), lambda: zeros[0])
        for batch, id in zip(own_batches, ids, strict=True)
    ]
    barrier()
    # Scan down the batches, and then across the experts.
    total = loop(constant(0, i32), where(cta.thread < experts, batches, 0), BATCHES_AT_ONCE, add_batches, zeros[0])[1]
    first_place = _describe_tiles(cta, total)
    branch(cta.thread < experts, lambda: shared.store(counter(batches, cta.thread), first_place.to(u16)))
    barrier()
    # Scatter the slots. The fence is for TMA, which will overwrite the counts.
    for batch, id, rank in zip(own_batches, ids, ranks, strict=True):
        branch(id < experts.to(u32), partial(place, batch, id, rank))
    branch(config.hopper, tma.fence_async_proxy)


def _describe_tiles(cta: Mainloop, slots: Lanes) -> Lanes:
    """Write the entries for the thread's expert, which has so many slots. Return the place of the first of those.

    The last thread writes the number of tiles. `block_m` is a power of two.
    """
    block_m, tile_address = cta.config.block_m, partial(SORTED_IN_SHARED.tile_address, cta.p)
    tiles = slots + block_m - 1 >> block_m.bit_length() - 1
    before = _exclusive_sum(cta, tiles * _TILE + slots)
    first_tile, first_place = before >> 16, before & _TILE - 1
    first_token, end_tile = first_tile * block_m, first_tile + tiles
    entry = join([cta.thread.to(u32) + (first_token + slots << 16), first_token - first_place])
    loop(first_tile, end_tile, 1, lambda tile, _: shared.store(tile_address(tile.to(i32)), entry), None)
    branch(cta.thread == cta.config.threads - 1, lambda: shared.store(tile_address(-1), end_tile))
    return first_place


def _exclusive_sum(cta: Mainloop, x: Lanes) -> Lanes:
    """Return the sum over the CTA's earlier threads."""
    total = x
    for distance in (1, 2, 4, 8, 16):
        total += where(cta.lane >= distance, from_lane(total, (cta.lane - distance).to(u32)), 0)
    branch(cta.lane == WARP - 1, lambda: shared.store(4 * cta.warp, total))
    barrier()
    of_warps = shared.load(4 * at_most(cta.lane, cta.warp), u32)
    return warp_total(where(cta.lane < cta.warp, of_warps, 0)) + total - x
